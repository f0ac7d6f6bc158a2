"""Holding the rows of `grad` and `softmax` to the tolerance as wholes, since all their values may lie below atol."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from onnxce.configuration import Configuration
from onnxce.dtypes import ROW_TOLERANCES, Array
from onnxce.numpy_reference import gradient_scales
from onnxce.rounding import least_row_scale, scale_that_suffices
from onnxce.verification.comparison import Check, Comparator, unit_of

_ROUNDINGS = 4  # A device that computes in float16 rounds a gradient about this often.


def compare_output(
    config: Configuration,
    comparator: Comparator,
    family: str,
    output: str,
    inputs: Mapping[str, Array],
    got: Array,
    want: Array,
) -> Check:
    check = comparator.compare(family, output, got, want, config.output(output)[0], unit_of(config, output))
    return with_whole_rows(check, config, comparator, inputs, got, want)


def with_whole_rows(
    check: Check, config: Configuration, comparator: Comparator, inputs: Mapping[str, Array], got: Array, want: Array
) -> Check:
    """The worse of an output's worst element, `check`, and its worst row."""
    if check.output not in ("grad", "softmax") or got.shape != want.shape or not want.size:
        return check
    is_grad, axis, tolerance = check.output == "grad", config.axis, ROW_TOLERANCES[comparator.precision]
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
    return Check(check.family, check.output, ratio, *sums, note=note or "the sum of a row's sizes", row_error=off)
