"""From one score to a distribution over no and yes."""

import math
from functools import cached_property

import onnx_ir as ir

from onnxce.exporters.ops import Ops, is_finite


class Sigmoid:
    """Of logits. `yes` chooses the side: `p` or `1 - p`. Each is as accurate when it is tiny as when it is not."""

    def __init__(self, op: Ops, scores: ir.Value, temperature: float = 1.0) -> None:
        self.op = op.section("sigmoid")
        self.scores = scores
        self._temperature = temperature

    def cost(self, yes: bool) -> ir.Value:
        """`-log p = max(-z, 0) + log(1 + exp(-|z|))`, and its mirror image."""
        return self.op.Add(self.op.Where(self._is_against(yes), self._size, 0.0), self._tail, name="cost")

    def without_cancelling(self, labels: list[ir.Value]) -> list[ir.Value]:
        """Labels of no and yes whose slopes have the same difference, with less rounding."""
        return labels

    def before_weights(self, yes: bool, label: ir.Value) -> ir.Value:
        """Any part of `slope` that keeps a weighted label from overflowing."""
        return label

    def slope(self, yes: bool, coefficient: ir.Value) -> ir.Value:
        """`coefficient` times the size of the cost's derivative, which is the other side's probability."""
        op = self.op
        other = op.Div(op.Where(self._is_against(yes), 1.0, self._odds), op.Add(self._odds, 1.0), name="other_side")
        return op.still_overflowed(coefficient, op.Mul(coefficient, other, name="slope"))

    def infinite_if_impossible(self, yes: bool, values: ir.Value) -> ir.Value:
        op = self.op
        return op.restore(values, math.inf, unless=lambda: is_finite(op, op.Where(self._is_against(yes), self._far, 0)))

    def _is_against(self, yes: bool) -> ir.Value:
        return (self.op.Less if yes else self.op.Greater)(self._sign, 0.0, name="against")

    @cached_property
    def _sign(self) -> ir.Value:
        return self.op.comparable(self.scores)

    @cached_property
    def _size(self) -> ir.Value:
        return self.op.times(self.op.Abs(self.scores), 1 / self._temperature, "tempered")

    @cached_property
    def _far(self) -> ir.Value:
        """A temperature can bring a device's stand-in for infinity down to a plausible number."""
        return self.scores if self._temperature > 1 else self._size

    @cached_property
    def _odds(self) -> ir.Value:
        return self.op.exp(self.op.Neg(self._size), "odds")

    @cached_property
    def _tail(self) -> ir.Value:
        return self.op.log1p(self._odds)


class GivenProbability(Sigmoid):
    """Of scores that are `p` already."""

    def cost(self, yes: bool) -> ir.Value:
        op = self.op
        return op.Neg(op.log_near_one(self.scores) if yes else op.log1p(op.Neg(self.scores)), name="cost")

    def without_cancelling(self, labels: list[ir.Value]) -> list[ir.Value]:
        """`(1 - y)/(1 - p) - y/p` is `(p - y)/(1 - p) + (p - y)/p`, unless a side has no label."""
        op, (no, yes) = self.op, labels
        gap = op.Where(op.Less(yes, 0.5), op.Sub(self.scores, yes), op.Sub(no, self._side(False)), name="gap")
        is_hard = op.Equal(op.Mul(no, yes), 0.0, name="hard")
        return [op.Where(is_hard, no, gap), op.Where(is_hard, yes, op.Neg(gap))]

    def before_weights(self, yes: bool, label: ir.Value) -> ir.Value:
        early_divisor = self._divisors[yes][0]
        return label if early_divisor is None else self.op.Div(label, early_divisor)

    def slope(self, yes: bool, coefficient: ir.Value) -> ir.Value:
        """`coefficient` comes multiplied by `op.lift`."""
        return self.infinite_if_impossible(yes, self.op.Div(coefficient, self._divisors[yes][1], name="slope"))

    @cached_property
    def _divisors(self) -> list[tuple[ir.Value | None, ir.Value]]:
        return [self.op.lifted_divisors(self._side(yes)) for yes in (False, True)]

    def infinite_if_impossible(self, yes: bool, values: ir.Value) -> ir.Value:
        return self.op.restore(values, math.inf, unless=lambda: self.op.Greater(self._side(yes), 0.0, name="possible"))

    def _side(self, yes: bool) -> ir.Value:
        return self.scores if yes else self.op.Sub(1.0, self.scores, name="complement")
