"""Cross-entropy over classes."""

import math

import onnx_ir as ir

from onnxce.exporters.losses.labels import LabelDistribution
from onnxce.exporters.ops import weighted
from onnxce.exporters.softmax.distribution import Distribution


def cross_entropy(predicted: Distribution, labels: LabelDistribution, class_weight: ir.Value | None) -> ir.Value:
    """`-Σ w·q'·log p` at each position. `class_weight` is given where the convention has it inside the sum."""
    op, loss, classes = predicted.op, predicted.config.loss, predicted.classes
    unit = None
    if class_weight is not None and not loss.ignores_weight_scale:  # A term could overflow, and `q'` then hide that.
        class_weight, unit = op.in_own_unit(class_weight)
    weight = None if class_weight is None else classes.spread(class_weight)
    if not loss.spreads_label:
        result = predicted.refined(predicted.nll, of_label=True)
    else:
        cost = predicted.refined(op.Neg(predicted.log_prob, name="cost"), of_label=False)
        cost = cost if weight is None else weighted(op, weight, cost)
        at_label = None if loss.soft_label else predicted.refined(predicted.nll, of_label=True)
        if at_label is not None and class_weight is not None:
            at_label = weighted(op, op.look_up(class_weight, predicted.label, "label_weight"), at_label)
        result = labels.expect(cost, at_label)
        result = result if unit is None else op.Mul(result, unit, name="full_size")

    def reaches_unbounded() -> ir.Value:
        if loss.spreads_label:
            marks = predicted.unbounded
            if weight is not None:
                marks = op.Where(op.Equal(weight, 0.0, name="absent"), 0.0, marks, name="unbounded")
            marks = labels.expect(marks)
        else:
            marks = predicted.unbounded_among(predicted.picked)
        return op.Greater(marks, 0.0, name="reaches_unbounded")

    return op.restore(result, math.inf, where=reaches_unbounded)
