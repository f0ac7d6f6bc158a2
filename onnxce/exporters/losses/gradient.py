"""The gradient of `grad_scale·loss.sum()` with respect to the input."""

import onnx_ir as ir

from onnxce.exporters.losses.positions import Positions
from onnxce.exporters.losses.reduction import reduced_slope
from onnxce.exporters.losses.weights import LIGHT_WEIGHT
from onnxce.exporters.ops import ClassAxis, Ops, weighted
from onnxce.exporters.ops.totals import Totals
from onnxce.rounding import magnifies_rounding


def gradient(op: Ops, positions: Positions, totals: Totals) -> ir.Value:
    """With `a` the coefficient of each `-log p`: `p·Σa - a` for logits, `-a/p` for probs, `-a` for log_probs."""
    op, loss, labels, weight = op.section("gradient"), positions.config.loss, positions.labels, positions.class_weight
    lift, scale = op.lift if loss.input_kind == "probs" else 1.0, positions.config.grad_scale / loss.temperature
    early, rest = op.in_two_parts(scale) if lift == 1 else (1.0, scale)

    if weight is not None and isinstance(loss.weight, tuple) and not loss.ignores_weight_scale:
        excess = max(op.unit_of(loss.weight) / LIGHT_WEIGHT, 1.0)  # It would overflow before a mean made it small.
        weight, rest = op.times(weight, 1 / excess), rest * excess

    coefficient = labels.dense(lift)
    if loss.input_kind == "probs":
        early_divisor, divisor = op.lifted_divisors(positions.distribution.scores)
        coefficient = coefficient if early_divisor is None else op.Div(coefficient, early_divisor)
    if weight is not None:
        coefficient = op.Mul(coefficient, positions.classes.spread(weight), name="coefficient")
    if loss.input_kind == "logits":
        mass = labels.mass() if weight is None else labels.expect_weight(weight)
        softmax = positions.distribution.softmax
        if magnifies_rounding(positions.config):
            slope = _without_cancelling(op, positions.classes, softmax, mass, coefficient)
        else:
            slope = op.Sub(softmax if mass is None else op.Mul(softmax, mass), coefficient, name="slope")
    else:
        slope = op.Neg(coefficient, name="slope")

    slope = op.times(slope, early)
    if positions.position_weight is not None:
        slope = weighted(op, positions.position_weight, slope)
    slope = reduced_slope(totals, loss.reduction, slope, rest)
    if loss.input_kind == "probs":
        quotient = positions.distribution.minus_infinity_if_unbounded(op.Div(slope, divisor, name="over_prob"))
        slope = op.Where(op.Equal(slope, 0.0, name="absent"), 0.0, quotient, name="slope")
    return positions.guard.settle(slope)


def _without_cancelling(op: Ops, classes: ClassAxis, p: ir.Value, mass: ir.Value | None, a: ir.Value) -> ir.Value:
    """`p·Σa - a` as `p·(Σa - a) - a·(1 - p)`, where `1 - p` of a likely class is the sum of the others."""
    is_likely = op.Greater(p, 0.75, name="likely")
    miss = op.Where(is_likely, classes.sum(op.Where(is_likely, 0.0, p, name="unlikely")), op.Sub(1.0, p), name="miss")
    return op.Sub(op.Mul(p, op.Sub(1.0 if mass is None else mass, a)), op.Mul(a, miss), name="slope")
