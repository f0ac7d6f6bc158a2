"""How far one tensor is from another."""

import math
from typing import NamedTuple

import numpy as np

from onnxce.dtypes import Array, is_float, largest, smallest

# At or below this, a value masks something, and any device's way of saying so will do.
MASK = -1e8
_AS_GOOD_AS_MASKED = -1e4
_ELEMENTS_AT_ONCE = 2**20


class Gap(NamedTuple):
    """For each example, `‖got - want‖ / ‖want‖`. A tensor without a batch axis counts as one example."""

    by_example: Array

    @property
    def error(self) -> float:
        return float(self.by_example.max())


def are_indices(values: Array) -> bool:
    """Such as class numbers, which are right or wrong. Narrower integers are quantised sizes."""
    return not is_float(values.dtype) and (values.dtype == bool or values.dtype.itemsize > 2)


def gap(
    got: Array,
    want: Array,
    examples: int,
    slack: float = 0.0,
    least_size: float = smallest("float16"),
    mask: float = MASK,
) -> Gap:
    """A difference counts beyond `slack`. Values count as no smaller than `least_size`, or than the batch's own."""
    if got.shape != want.shape:
        return Gap(np.array([math.inf]))
    if not want.size:
        return Gap(np.zeros(1))
    is_batched = want.shape[:1] == (examples,) or (want.ndim == 2 and len(want) % examples == 0)
    got, want = (each.reshape(examples if is_batched else 1, -1) for each in (got, want))
    if are_indices(want):
        return Gap((got != want).mean(keepdims=True).ravel())
    step = max(_ELEMENTS_AT_ONCE // len(want), 1)
    with np.errstate(all="ignore"):
        starts = range(0, want.shape[1], step)
        errors, sizes = np.sum(
            [_squares(got[:, at : at + step], want[:, at : at + step], slack, mask) for at in starts], 0
        )
    return Gap(np.sqrt(errors / np.maximum(sizes, max(sizes.mean(), want.shape[1] * least_size**2))))


def _squares(got: Array, want: Array, slack: float, mask: float) -> Array:
    got, want = got.astype(np.float64), want.astype(np.float64)
    if not (np.isfinite(got.sum() + want.sum()) and want.min() > mask):
        alike = (
            np.isnan(want)
            | ((want <= mask) & (got <= _AS_GOOD_AS_MASKED))
            | (np.isposinf(want) & (got >= largest("float16")))
        )
        spoilt = ~alike & ~(np.isfinite(got) & np.isfinite(want) & (want > mask))
        got, want = np.where(spoilt, np.inf, np.where(alike, 0, got)), np.where(alike | spoilt, 0, want)
    difference = np.maximum(np.abs(got - want) - slack, 0) if slack else got - want
    return np.array([np.einsum("ij,ij->i", each, each) for each in (difference, want)])


def peak_of(values: Array) -> float:
    """The largest size among the finite values that mask nothing. Float16's own +inf counts, as it is an overflow."""
    if not (is_float(values.dtype) and values.size):
        return 0.0
    low, high = float(values.min()), float(values.max())
    if values.dtype == np.float16 and np.isposinf(values).any():
        return math.inf
    if low > MASK and high < math.inf:
        return max(-low, high)
    with np.errstate(over="ignore"):
        return float(np.abs(values[np.isfinite(values) & (values > MASK)]).max(initial=0))
