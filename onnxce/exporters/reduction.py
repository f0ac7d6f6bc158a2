"""From rows to `loss` and `total_weight`."""

import math
from functools import cached_property

import onnx_ir as ir

from onnxce.exporters.arithmetic import or_one
from onnxce.exporters.rows import Rows
from onnxce.exporters.sums import block_size, block_sums, sum_of_all
from onnxce.graph.builder import Builder, shape_of

# In float16, sums are kept this much smaller until the last step, which a device may do in float32.
_HEADROOM = 4096


class Reduction:
    """Totals have shape (1, 1) until `scalar` is applied."""

    def __init__(self, op: Builder, rows: Rows) -> None:
        self.op = op.section("reduction")
        self._rows = rows
        self._target = rows.config.target
        self._narrow = self._target.has("float16_range")

    @cached_property
    def total_weight(self) -> ir.Value:
        share, unit = self._rows.share, self._rows.weight_unit
        return self._restored(self._scaled_sum(share if unit is None else self.op.Mul(share, unit, name="share")))

    def sum(self) -> ir.Value:
        return self._restored(self._infinite_if_any_row_is(self._scaled_sum(self._rows.loss)))

    def mean(self) -> ir.Value:
        if self._narrow:
            total, weight, _ = self._rescaled
        else:
            total, weight = self._scaled_sum(self._rows.loss), self.total_weight
        op = self.op
        ratio = self._infinite_if_any_row_is(op.Div(total, weight, name="ratio"))
        return op.Where(op.Equal(weight, 0.0, name="nothing_counts"), 0.0, ratio, name="mean")

    def per_unit_weight(self, values: ir.Value) -> ir.Value:
        """`values / total_weight`, or zero when there is no weight."""
        op = self.op
        weight, divisors = self._rescaled[1:] if self._narrow else (self.total_weight, [])
        for divisor in [*divisors, or_one(op, weight)]:
            values = op.Div(values, divisor, name="per_unit_weight")
        return op.Where(op.Equal(weight, 0.0, name="nothing_counts"), 0.0, values, name="zero_if_nothing_counts")

    def scalar(self, total: ir.Value) -> ir.Value:
        return self.op.Squeeze(total, axes=[0, 1], name="scalar")

    def _scaled_sum(self, values: ir.Value) -> ir.Value:
        return sum_of_all(self.op, self._target, values, 1 / _HEADROOM if self._narrow else 1.0)

    def _restored(self, total: ir.Value) -> ir.Value:
        return self.op.Mul(total, _HEADROOM, name="restored") if self._narrow else total

    @cached_property
    def _rescaled(self) -> tuple[ir.Value, ir.Value, list[ir.Value]]:
        """Both totals over one common factor, and that factor's parts.

        No fixed scale suits both 100,000 rows that all count and one that counts among them. So after each
        level of blocks, both are divided by the largest block weight.
        """
        op = self.op
        total, weight = (op.Reshape(rows, [1, -1], name="line") for rows in (self._rows.loss, self._rows.share))
        divisors: list[ir.Value] = []
        while not divisors or shape_of(total)[1] != 1:
            unit = or_one(op, op.ReduceMax(op.Abs(weight), axes=[1], name="heaviest"))
            block = block_size(self._target, shape_of(total))
            total, weight = (
                block_sums(op, self._target, op.Mul(op.Div(values, unit), 1 / block, name="scaled"))
                for values in (total, weight)
            )
            divisors += [unit, op.constant(block, self._rows.config.working_dtype)]
        return total, weight, divisors

    def _infinite_if_any_row_is(self, total: ir.Value) -> ir.Value:
        if not self._target.has("no_infinity"):
            return total
        op = self.op
        worst = op.ReduceMax(op.Abs(op.Reshape(self._rows.loss, [1, -1], name="line")), axes=[1], name="worst")
        return op.Where(op.Less(worst, math.inf, name="all_finite"), total, math.inf, name="infinite_if_any")
