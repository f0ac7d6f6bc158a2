"""Class weights, built in or from an input."""

import numpy as np
import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters.arithmetic import choice, or_one
from onnxce.graph.builder import Builder

_LARGE = 256.0


def class_weights(
    op: Builder, config: Configuration, given: ir.Value | None, may_rescale: bool
) -> tuple[ir.Value | None, ir.Value | None]:
    """The weights, and the unit that they are in if they were rescaled.

    A mean does not depend on the weights' scale. So in float16, where a large weight overflows its row
    and a small one vanishes, the heaviest is made 1.
    """
    loss, dtype = config.loss, config.working_dtype
    if loss.weight is None:
        return None, None
    scale_cancels = loss.reduction == "mean" and not (loss.soft_label and loss.convention == "torch")
    rescale = may_rescale and scale_cancels and config.target.has("float16_range")
    if given is None:
        heaviest = float(np.abs(loss.weight).max() or 1) if rescale else 1.0
        weight = op.constant(np.divide(loss.weight, heaviest), dtype, "class_weights")
        return weight, op.constant(heaviest, dtype) if heaviest != 1 else None
    weight = op.cast(given, dtype)
    if not rescale:
        return weight, None
    unit = or_one(op, op.ReduceMax(op.Abs(weight), axes=[0], name="heaviest"))
    # The reciprocal of a large number is flushed to zero, so both sides shrink first.
    step = choice(op, op.Greater(unit, _LARGE), 1 / _LARGE, 1.0, unit, "step")
    return op.Div(op.Mul(weight, step), op.Mul(unit, step), name="class_weights"), unit
