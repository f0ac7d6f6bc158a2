"""Holding one output to the tolerance."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxce.configuration import Configuration
from onnxce.dtypes import ROW_TOLERANCES, TOLERANCES, Array, largest
from onnxce.numpy_reference import gradient_scales
from onnxce.rounding import least_row_scale, scale_that_suffices
from onnxce.targets import Target

# What a device without infinities may give in place of one.
_AS_GOOD_AS_INFINITE = 10_000
_ROUNDINGS = 4  # A device that computes in float16 rounds a gradient about this often.


@dataclass(frozen=True)
class Check:
    """The worst element of one output on one family of inputs.

    `ratio` is `|got - want| / (atol + rtol·|want|)`, so the check holds at 1 or below. Where a whole row is
    worse than any element, `row_error` is its `Σ|got - want|`, and `got` and `want` are its sums of sizes.
    """

    family: str
    output: str
    ratio: float
    got: float | None = None
    want: float | None = None
    note: str = ""
    row_error: float | None = None

    @property
    def passed(self) -> bool:
        return self.ratio <= 1

    @property
    def error(self) -> float | None:
        if self.got is None or self.want is None:
            return None
        return self.row_error or (abs(self.got - self.want) if self.ratio else 0.0)


def unit_of(config: Configuration, output: str) -> float:
    """What multiplies a gradient multiplies its error."""
    return max(config.grad_scale / config.loss.temperature, 1.0) if output == "grad" else 1.0


@dataclass(frozen=True)
class Comparator:
    """What a graph of type `dtype` is held to on `device`."""

    dtype: str
    device: Target

    @property
    def precision(self) -> str:
        """The looser of the graph's type and the type that the device really computes in."""
        return max(self.dtype, self.device.precision, key=list(TOLERANCES).index)

    def compare(
        self, family: str, output: str, got: Array, want: Array, due_as: str = "float64", unit: float = 1.0
    ) -> Check:
        """`due_as` is the type that this output should have; overflowing that is no fault. `unit` is atol's."""
        if got.shape != want.shape:
            return Check(family, output, math.inf, note=f"has shape {got.shape}, not {want.shape}")
        if got.size == 0:
            return Check(family, output, 0.0)
        stored_as = got.dtype.name
        got, want = got.astype(np.float64).ravel(), want.ravel()
        rtol, atol = TOLERANCES[self.precision]
        with np.errstate(all="ignore"):
            ratio = np.abs(got - want) / (atol * unit + rtol * np.abs(want))
        odd = ~np.isfinite(ratio)
        ratio[odd] = np.where(self._agrees_beyond_range(got[odd], want[odd], due_as), 0.0, math.inf)
        worst = int(np.argmax(ratio))
        check = (family, output, float(ratio[worst]), float(got[worst]), float(want[worst]))
        return Check(*check, note=self._range_note(float(want[worst]), stored_as, ratio[worst] <= 1))

    def is_refusal(self, got: Array) -> Array:
        """Which values nobody would take for a loss."""
        with np.errstate(invalid="ignore"):
            huge = self.device.has("no_infinity") & (np.abs(got) >= _AS_GOOD_AS_INFINITE)
        return np.asarray(~np.isfinite(got) | huge)

    def _agrees_beyond_range(self, got: Array, want: Array, due_as: str) -> Array:
        wrong_sign = np.sign(got) == -np.sign(want)
        infinite = np.isinf(want) & self.is_refusal(got) & ~np.isnan(got) & ~wrong_sign
        overflowed = np.isfinite(want) & (np.abs(want) > largest(due_as)) & ~np.isnan(got) & ~wrong_sign
        return np.asarray((np.isnan(want) & self.is_refusal(got)) | infinite | overflowed)

    def _range_note(self, want: float, stored_as: str, passed: bool) -> str:
        if not math.isfinite(want):
            return ""
        if abs(want) > largest(stored_as):
            return f"{want:,.0f} is above {largest(stored_as):,.0f}: a {stored_as} output cannot hold it"
        limit = largest(self.device.precision)
        if abs(want) <= limit:
            return ""
        above = f"{want:,.0f} is above {limit:,.0f}"
        if passed:
            return f"{above}, which pure {self.device.precision} cannot hold; this device widened the last step"
        return f"{above}: this device computes in {self.device.precision} and cannot hold it"


def compare_output(
    config: Configuration,
    comparator: Comparator,
    family: str,
    output: str,
    inputs: Mapping[str, Array],
    got: Array,
    want: Array,
) -> Check:
    """The worse of an output's worst element and its worst row."""
    check = comparator.compare(family, output, got, want, config.output(output)[0], unit_of(config, output))
    if output not in ("grad", "softmax") or got.shape != want.shape or not want.size:
        return check
    is_grad, axis, tolerance = output == "grad", config.axis, ROW_TOLERANCES[comparator.precision]
    with np.errstate(all="ignore"):
        size = np.abs(want).sum(axis)
        scale = np.maximum(gradient_scales(config.loss, inputs, config.grad_scale) if is_grad else 1.0, size / 2)
        error = np.abs(got.astype(np.float64) - want).sum(axis) / scale
        rounding = np.abs(want.astype(config.dtype).astype(np.float64) - want).sum(axis) / scale
    judged = np.isfinite(error + rounding)  # The rule for elements has judged the others.
    if not judged.any():
        return check
    # A device that computes in float16 loses the same whatever the output's type, so neither excuses the loss.
    excused = 0.0 if is_grad and comparator.device.precision == "float16" else rounding
    beyond = np.where(judged, error - excused, 0.0)
    worst, lossiest = int(np.argmax(beyond)), int(np.argmax(np.where(judged, rounding, 0.0)))

    def remedy(row: int) -> str:
        length, row_scale = want.shape[axis], float(np.ravel(scale)[row])
        if not is_grad or comparator.precision != "float16" or row_scale >= _ROUNDINGS * least_row_scale(length):
            return ""
        suffices = scale_that_suffices(row_scale / config.grad_scale, length)
        return f", since its values are too small for float16; grad_scale {suffices} would keep them"

    note = check.note
    if np.ravel(beyond)[worst] > tolerance:
        note = f"a whole row is off by {np.ravel(error)[worst]:.1%} of its scale{remedy(worst)}"
    elif judged.flat[lossiest] and (cost := np.ravel(rounding)[lossiest]) > tolerance:
        note = f"rounding alone costs a row {cost:.1%} of its scale{remedy(lossiest)}"
    if (ratio := float(np.ravel(beyond)[worst]) / tolerance) <= check.ratio:
        return replace(check, note=note if check.passed else check.note or note)
    sums = float(np.ravel(np.abs(got.astype(np.float64)).sum(axis))[worst]), float(np.ravel(size)[worst])
    off = float(np.ravel(error * scale)[worst])
    return Check(family, output, ratio, *sums, note=note or "the sum of a row's sizes", row_error=off)
