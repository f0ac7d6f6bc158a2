"""Class weights, built in or from an input."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters.ops import Ops

# A weight of up to this leaves room in float16 for its product with a cost.
LIGHT_WEIGHT = 16.0


class Weights(NamedTuple):
    """The weights over their unit. That unit is 1 if it is None, and `known_unit` if the weights are built in."""

    values: ir.Value | None = None
    unit: ir.Value | None = None
    known_unit: float = 1.0


def class_weights(op: Ops, config: Configuration, given: ir.Value | None, caller_restores_unit: bool) -> Weights:
    """Weights go into the unit that suits the device wherever it cancels, as it does in most means."""
    loss, dtype = config.loss, config.working_dtype
    if loss.weight is None:
        return Weights()
    any_unit = loss.ignores_weight_scale or caller_restores_unit
    if given is not None:
        return Weights(*op.in_own_unit(op.cast(given, dtype))) if any_unit else Weights(op.cast(given, dtype))
    assert isinstance(loss.weight, tuple)
    unit = op.unit_of(loss.weight) if any_unit else 1.0
    values = op.constant(np.divide(loss.weight, unit), dtype, "class_weights")
    return Weights(values, op.constant(unit, dtype) if unit != 1 else None, unit)
