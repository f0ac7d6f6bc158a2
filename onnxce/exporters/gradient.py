"""The gradient of `loss.sum()` with respect to the input."""

import onnx_ir as ir

from onnxce.exporters.arithmetic import weighted
from onnxce.exporters.reduction import Reduction
from onnxce.exporters.rows import Rows
from onnxce.graph.builder import Builder

# Float16 has no reciprocal for its smallest probabilities, so both sides of `q / p` are lifted by this.
_LIFT = 512.0


def gradient(op: Builder, rows: Rows, reduction: Reduction) -> ir.Value:
    """With `a` the coefficient of each `-log p`: `p·Σa - a` for logits, `-a/p` for probs, `-a` for log_probs."""
    op, config = op.section("gradient"), rows.config
    kind = config.loss.input_kind
    lift = _LIFT if kind == "probs" and config.target.has("float16_range") else 1.0

    coefficient = rows.target.dense(lift)
    if rows.class_weight is not None:
        coefficient = op.Mul(coefficient, rows.classes.spread(rows.class_weight), name="coefficient")
    if kind == "logits":
        mass = rows.target.mass() if rows.class_weight is None else rows.target.expect_weight(rows.class_weight)
        softmax = rows.distribution.softmax
        slope = op.Sub(softmax if mass is None else op.Mul(softmax, mass), coefficient, name="slope")
    else:
        slope = op.Neg(coefficient, name="slope")

    if rows.row_weight is not None:
        slope = weighted(op, rows.row_weight, slope)
    if config.loss.reduction == "mean":
        slope = reduction.per_unit_weight(slope)
    if kind == "probs":
        prob = rows.distribution.scores
        quotient = op.Div(slope, prob if lift == 1 else op.Mul(prob, lift, name="lifted"), name="over_prob")
        if config.target.has("no_infinity"):
            quotient = rows.distribution.minus_infinity_if_unbounded(quotient)
        slope = op.Where(op.Equal(slope, 0.0, name="absent"), 0.0, quotient, name="slope")
    return rows.guard.settle(slope)
