"""Where a graph can be cut without changing what a device makes of it, and how far one tensor is from another."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxce.dtypes import Array, is_float, largest, smallest
from onnxce.graph.builder import dtype_of, is_any, is_standard, operand
from onnxce.graph.cutting import Part, depending_on

_QUANTISED = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)
_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
NUMERIC = (*_QUANTISED, *_FLOATS, ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64)
# At or below this, a value masks something, and any device's way of saying so will do.
MASK = -1e8
_AS_GOOD_AS_MASKED = -1e4
_ELEMENTS_AT_ONCE = 2**20


def is_cut_point(value: ir.Value) -> bool:
    """Masks and indices are not: each part computes them anew. Nor is anything inside a quantised operator."""
    if value.is_graph_output():
        return True
    if value.dtype not in (*_FLOATS, *_QUANTISED) or value.shape is None or 0 in value.shape:
        return False
    return not (is_any(value.producer(), "DequantizeLinear") or _is_only_quantised(value))


def _is_only_quantised(value: ir.Value) -> bool:
    others = [user for user in value.consumers() if not is_any(user, "QuantizeLinear")]
    if others and not _is_dequantising(value.producer()):
        return False
    return all(is_standard(user, "Relu", "Clip") and not is_cut_point(user.outputs[0]) for user in others)


def _is_dequantising(node: ir.Node | None) -> bool:
    return node is not None and any(each and is_any(each.producer(), "DequantizeLinear") for each in node.inputs)


def _describe(node: ir.Node) -> dict[str, str]:
    return {"node": node.name or str(node.outputs[0].name), "op_type": node.op_type}


def describe_nodes(part: Part) -> list[dict[str, str]]:
    """Without the quantisers around them, or the nodes that only make constants."""
    nodes = depending_on(part.inputs, part.nodes)
    main = [node for node in nodes if node.op_type not in ("DequantizeLinear", "QuantizeLinear")]
    return list(map(_describe, main or nodes))


@dataclass(frozen=True)
class CutPoint:
    """A quantised tensor stands for the real values that went into it."""

    value: ir.Value

    @cached_property
    def _quantiser(self) -> ir.Node | None:
        return self.value.producer() if is_any(self.value.producer(), "QuantizeLinear") else None

    @cached_property
    def _grid(self) -> tuple[float, float] | None:
        """The scale and the zero point, where the tensor has just one of each."""
        if self._quantiser is None:
            return None
        tensors = [ir.convenience.get_const_tensor(each) for each in self._quantiser.inputs[1:] if each]
        numbers = [float(each.numpy().item()) for each in tensors if each is not None and each.size == 1]
        return (numbers[0], [*numbers, 0.0][1]) if len(numbers) == len(tensors) else None

    @property
    def step(self) -> float:
        """By how much two right answers may differ."""
        return self._grid[0] if self._grid else float(self.value.dtype in _QUANTISED)

    @property
    def names(self) -> list[str]:
        """Those that it may have in the model before quantising."""
        if self._quantiser is None or self._grid is None:
            return [str(self.value.name)]
        after = [user.outputs[0] for user in self.value.consumers() if is_any(user, "DequantizeLinear")]
        return [str(each.name) for each in (operand(self._quantiser), *after, self.value)]

    def describe(self) -> dict[str, str]:
        """A quantised tensor is put down to the node before the quantiser."""
        value = self.value if self._quantiser is None else operand(self._quantiser)
        node = value.producer() or self.value.producer()
        assert node is not None
        return _describe(node) | {"tensor": str(value.name)}

    def real(self, stored: Array) -> Array:
        return stored if self._grid is None else (stored.astype(np.float32) - self._grid[1]) * self._grid[0]

    def stored(self, real: Array) -> Array:
        dtype = np.dtype(dtype_of(self.value))
        if self._grid is not None:
            real = np.clip(np.rint(real / self._grid[0]) + self._grid[1], np.iinfo(dtype).min, np.iinfo(dtype).max)
        with np.errstate(all="ignore"):
            return np.asarray(real).astype(dtype, copy=False)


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
        pieces = [_squares(got[:, at : at + step], want[:, at : at + step], slack, mask) for at in starts]
        errors, sizes = np.sum(pieces, 0)
    return Gap(np.sqrt(errors / np.maximum(sizes, max(sizes.mean(), want.shape[1] * least_size**2))))


def _squares(got: Array, want: Array, slack: float, mask: float) -> Array:
    got, want = got.astype(np.float64), want.astype(np.float64)
    if not (np.isfinite(got.sum() + want.sum()) and want.min() > mask):
        both_masked = (want <= mask) & (got <= _AS_GOOD_AS_MASKED)
        both_infinite = np.isposinf(want) & (got >= largest("float16"))
        alike = np.isnan(want) | both_masked | both_infinite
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
