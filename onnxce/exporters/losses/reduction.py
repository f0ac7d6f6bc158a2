"""The mean over positions: `Σ loss / Σ share`, and zero when nothing counts."""

import onnx_ir as ir

from onnxce.exporters.ops import or_one
from onnxce.exporters.ops.totals import Totals


def mean(totals: Totals) -> ir.Value:
    op, total, (weight, _) = totals.op, totals.numerator(), totals.denominator()
    ratio = totals.infinite_if_any_loss_is(op.Div(total, weight, name="ratio"))
    return op.Where(op.Equal(weight, 0.0, name="nothing_counts"), 0.0, ratio, name="mean")


def per_unit_weight(totals: Totals, values: ir.Value) -> ir.Value:
    op, (weight, divisors) = totals.op, totals.denominator()
    for divisor in [*divisors, or_one(op, weight)]:
        values = op.Div(values, divisor, name="per_unit_weight")
    return op.Where(op.Equal(weight, 0.0, name="nothing_counts"), 0.0, values, name="zero_if_nothing_counts")
