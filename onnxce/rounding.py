"""When a gradient is too small for float16, and which `grad_scale` keeps it; and when weights make it coarse."""

import math
from collections.abc import Iterator

from onnxce.configuration import Configuration
from onnxce.dtypes import ROW_TOLERANCES, smallest
from onnxce.findings import Finding
from onnxce.weights import heaviest

_SYMBOLIC_SIZE = 1024  # What the symbolic dimensions together are taken to come to.
# Float16's small values are multiples of 2^-24, so rounding costs each of them up to half of that.
_ROUNDING = 2.0**-25
_SAFE_SCALE = 2**15  # Up to here, the gradient of a lone position that counts still fits.
_SHORT_INNER_AXIS = 32  # Along an inner axis, values are added one by one.


def least_row_scale(row_length: int) -> float:
    """Below this, rounding to float16 may cost a row more than its tolerance."""
    return row_length * _ROUNDING / ROW_TOLERANCES["float16"]


def scale_that_suffices(row_scale: float, row_length: int) -> int:
    """For rows that have `row_scale` without any: a power of two that gives their values all of float16's digits."""
    enough, needed = row_length * smallest("float16") * 16 / row_scale, 2 * least_row_scale(row_length) / row_scale
    return 1 << max(math.ceil(math.log2(max(min(enough, _SAFE_SCALE), needed))), 1)


def underflow(config: Configuration) -> Iterator[Finding]:
    """It is certain where the fixed sizes suffice for it. Else `Session` judges the sizes that it is given."""
    loss = config.loss
    if "grad" not in config.outputs or "float16" not in (config.dtype, config.target.precision):
        return
    sizes = loss.position_shape(config.shape)
    is_mean = loss.reduction == "mean"
    count = max(math.prod(size for size in sizes if isinstance(size, int)), 1) if is_mean else 1
    growth = _SYMBOLIC_SIZE if is_mean and not all(isinstance(size, int) for size in sizes) else 1
    weights = loss.weight_lists.get("weight", [1])
    weight = 1 if loss.ignores_weight_scale else sum(map(abs, weights)) / len(weights)
    row_scale = weight / loss.temperature / count
    # The gradient of hard labels has a value for every class only where a softmax spreads it.
    is_dense = not loss.binary and (loss.input_kind == "logits" or loss.spreads_label)
    least_length, length = (config.classes or 1, config.classes or _SYMBOLIC_SIZE) if is_dense else (1, 1)
    if not 0 < row_scale / growth * config.grad_scale < least_row_scale(length):
        return
    is_certain = row_scale * config.grad_scale < least_row_scale(least_length)
    positions = f"as many as {count * growth:,}" if growth > 1 else f"{count:,}"
    over = f" for a mean over {positions} positions" if is_mean else ""
    found = f"grad would lose its small values in float16{over}"
    scale = scale_that_suffices(row_scale / growth, length)
    remedy = f"set grad_scale to {scale} (--grad-scale), and divide the step by it"
    yield Finding("grad_underflow", "wrong" if is_certain else "warning", f"{found}; {remedy}")


def _harmless_weight(config: Configuration) -> float:
    """What may multiply the rounding of a number near 1. A 16-bit graph computed in float32 has ample room."""
    if config.target.precision == "float16":
        return 2
    return 16 if config.dtype == "float32" else math.inf


def magnifies_rounding(config: Configuration) -> bool:
    """Whether formulas must keep the digits of `1 - p`: for heavy or unknown weights, or a sum that gathers drift."""
    loss = config.loss
    drifts = config.axis != len(config.shape) - 1 and (config.classes or math.inf) > _SHORT_INNER_AXIS
    if drifts and loss.reduction == "sum" and config.dtype == "float32":
        return True
    if loss.weight is None or loss.ignores_weight_scale:
        return False
    if isinstance(loss.weight, tuple):
        return any(2 * abs(weight) > _harmless_weight(config) for weight in loss.weight)
    return _harmless_weight(config) < math.inf


def cancellation_weight(config: Configuration) -> float:
    """What multiplies the two sides of the difference that the gradient of a soft or smoothed label is."""
    loss = config.loss
    is_difference = loss.spreads_label and (loss.binary or loss.input_kind == "logits")
    if "grad" not in config.outputs or not is_difference or loss.ignores_weight_scale:
        return 0.0
    is_count_known = loss.reduction == "mean" and loss.soft_label  # Any number of hard labels may be ignored.
    sizes = loss.position_shape(config.shape) if is_count_known else ()
    weight = math.prod(map(heaviest, loss.weight_lists.values()))
    return weight / math.prod(size for size in sizes if isinstance(size, int) and size)


def cancellation(config: Configuration) -> Iterator[Finding]:
    if (weight := cancellation_weight(config)) > _harmless_weight(config):
        found = (
            f"with soft or smoothed labels, grad is a difference, whose rounding a weight of {weight:.3g} multiplies"
        )
        effect = "its values near 0 may miss the tolerance by up to that factor"
        yield Finding("coarse_grad", "warning", f"{found}; so {effect}")
