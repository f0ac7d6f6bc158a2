"""The mean over positions: `Σ loss / Σ share`, and zero when nothing counts."""

import onnx_ir as ir

from onnxce.exporters.ops.totals import Totals


def mean(totals: Totals) -> ir.Value:
    op, total, weight = totals.op, totals.numerator(), totals.denominator()
    ratio = totals.infinite_if_any_loss_is(op.Div(total, weight, name="ratio"))
    return op.Where(op.Equal(weight, 0.0, name="nothing_counts"), 0.0, ratio, name="mean")


def reduced_slope(totals: Totals, reduction: str, slope: ir.Value, scale: float) -> ir.Value:
    """`scale` times the gradient of the reduced loss, from that of each position's own."""
    op = totals.op
    if reduction != "mean":
        return op.times(slope, scale)
    weight, slope = totals.denominator(), op.still_overflowed(slope, totals.per_unit_weight(slope, scale))
    return op.Where(op.Equal(weight, 0.0, name="nothing_counts"), 0.0, slope, name="zero_if_nothing_counts")
