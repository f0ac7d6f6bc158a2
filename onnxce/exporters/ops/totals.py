"""Sums of shape (1, 1) over all positions, and their mean: `Σ loss / Σ share`, or zero when nothing counts."""

import math
from functools import cached_property
from typing import Protocol

import onnx_ir as ir

from onnxce.exporters.ops.elementwise import or_one
from onnxce.exporters.ops.safe import Ops
from onnxce.exporters.ops.sums import block_size
from onnxce.graph.builder import shape_of


class Terms(Protocol):
    """What is summed. Both are in units of `weight_unit`, if there is one."""

    @property
    def loss(self) -> ir.Value: ...

    @property
    def share(self) -> ir.Value: ...

    @property
    def weight_unit(self) -> ir.Value | None: ...


def totals_of(op: Ops, terms: Terms) -> "Totals":
    return (_Float16Totals if op.target.has("float16_range") else Totals)(op.section("reduction"), terms)


class Totals:
    _headroom = 1  # Sums are kept this much smaller until the last step.

    def __init__(self, op: Ops, terms: Terms) -> None:
        self.op = op
        self._terms = terms

    @cached_property
    def weight(self) -> ir.Value:
        share, unit = self._terms.share, self._terms.weight_unit
        return self._full_size(self._sum(share if unit is None else self.op.Mul(share, unit, name="share")))

    def loss(self) -> ir.Value:
        return self._full_size(self.infinite_if_any_loss_is(self._sum(self._terms.loss)))

    def numerator(self) -> ir.Value:
        """The total loss, over the same factor as `denominator`."""
        return self._sum(self._terms.loss)

    def denominator(self) -> ir.Value:
        """The total weight over some factor."""
        return self.weight

    def per_unit_weight(self, values: ir.Value, scale: float) -> ir.Value:
        """`scale·values` over the total weight, or over 1 if that is 0."""
        return self.op.times(self.op.Div(values, or_one(self.op, self.weight), name="per_unit_weight"), scale)

    def infinite_if_any_loss_is(self, total: ir.Value) -> ir.Value:
        op = self.op

        def all_finite() -> ir.Value:
            worst = op.ReduceMax(op.Abs(op.Reshape(self._terms.loss, [1, -1], name="line")), axes=[1], name="worst")
            return op.Less(worst, math.inf, name="all_finite")

        return op.restore(total, math.inf, unless=all_finite)

    def _sum(self, values: ir.Value) -> ir.Value:
        return self.op.sum_of_all(values, 1 / self._headroom)

    def _full_size(self, total: ir.Value) -> ir.Value:
        return self.op.times(total, self._headroom, "full_size")


class _Float16Totals(Totals):
    _headroom = 4096  # A device may do that last step in float32.

    def numerator(self) -> ir.Value:
        return self._rescaled[0]

    def denominator(self) -> ir.Value:
        return self._rescaled[1]

    def per_unit_weight(self, values: ir.Value, scale: float) -> ir.Value:
        """Each level divides by its count of positions, so no value is ever smaller than it ends up."""
        op, (_, weight, levels) = self.op, self._rescaled
        units = [*(unit for unit, _ in levels), or_one(op, weight)]
        values, step = op.Div(values, units[0], name="per_heaviest"), max(scale, 1) ** (1 / len(levels))
        for unit, (_, block) in zip(units[1:], levels, strict=True):
            values = op.Div(values, op.Mul(unit, block / step, name="count"), name="per_unit_weight")
        return op.times(values, min(scale, 1))

    @cached_property
    def _rescaled(self) -> tuple[ir.Value, ir.Value, list[tuple[ir.Value, int]]]:
        """Both totals over one common factor, and that factor's two parts at each level.

        No fixed scale suits both 100,000 positions that all count and one that counts among them. So after
        each level of blocks, both are divided by the largest block weight.
        """
        op = self.op
        total, weight = (op.Reshape(terms, [1, -1], name="line") for terms in (self._terms.loss, self._terms.share))
        levels: list[tuple[ir.Value, int]] = []
        while not levels or shape_of(total)[1] != 1:
            unit = or_one(op, op.heaviest(weight, axis=1))
            block = block_size(op.target, shape_of(total))
            total, weight = (
                op.block_sums(op.Mul(op.Div(values, unit), 1 / block, name="scaled")) for values in (total, weight)
            )
            levels.append((unit, block))
        return total, weight, levels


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
