"""Cross-entropy over classes: the class weights, each position's loss and weight, and the gradient."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters.losses.labels import LabelDistribution, LabelGuard
from onnxce.exporters.ops import ClassAxis, Ops, is_finite, weighted
from onnxce.exporters.ops.totals import Totals, reduced_slope
from onnxce.exporters.schedule.layout import Layout
from onnxce.exporters.schedule.plan import Schedule, is_matrix, tile_elements
from onnxce.exporters.softmax import distribution_of
from onnxce.exporters.softmax.distribution import Distribution
from onnxce.graph.head import Head
from onnxce.rounding import magnifies_rounding

# A weight of up to this leaves room in float16 for its product with a cost.
LIGHT_WEIGHT = 16.0
Measurement = Callable[[Distribution, Sequence[ir.Value]], ir.Value]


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


class Extras(NamedTuple):
    """More figures for each position, computed in the same tiles as its loss.

    Each measurement is given the distribution and `inputs`, which are arranged as the scores are.
    """

    measurements: Mapping[str, Measurement]
    inputs: Sequence[ir.Value] = ()


class Positions:
    """Values are in the layout's arrangement and the working type.

    `source` holds the scores, or with a `head` the hidden states that the head turns into scores.
    """

    def __init__(
        self,
        op: Ops,
        config: Configuration,
        source: ir.Value,
        label: ir.Value,
        weight: ir.Value | None,
        head: Head | None,
        extras: Extras | None,
    ) -> None:
        self.op = op.section("positions")
        self.config = config
        self._head, self._extras = head, extras
        self._tile = tile_elements(config, extras is not None)
        self.layout = Layout(op, config, source, as_matrix=head is not None or is_matrix(config, extras is not None))
        self._source = self.layout.enter(source)
        label = self.layout.enter(label) if config.loss.soft_label else self.layout.enter_positions(label)
        self.classes = ClassAxis(op.section("classes"), config, self._source, self.layout.axis)
        self.guard = LabelGuard(op, config, self.classes, label)
        self._weight, self.weight_unit, self.loss_unit = class_weights(self.op, config, weight, extras is not None)
        self.labels = LabelDistribution(op, config, self.classes, self.guard.safe)
        self._excess = None  # One position's weighted loss can overflow where the mean does not.
        loss = config.loss
        if self.class_weight is not None and loss.reduction == "mean" and not (loss.ignores_weight_scale or extras):
            self._excess = self.op.excess_of(self.class_weight, LIGHT_WEIGHT)

    @cached_property
    def distribution(self) -> Distribution:
        return distribution_of(self.op, self.config, self._source, self.layout.axis, self.guard.safe)

    @property
    def class_weight(self) -> ir.Value | None:
        """Weights that apply inside the sum over classes."""
        return self._weight if self.config.loss.convention == "torch" and self.config.loss.spreads_label else None

    @cached_property
    def position_weight(self) -> ir.Value | None:
        """`Σ w·q'`, where it multiplies a position's whole loss."""
        if self._weight is None or self.class_weight is not None:
            return None
        return self.labels.expect_weight(self._weight)

    @cached_property
    def loss(self) -> ir.Value:
        op, plain = self.op, self._measured[0]
        if self.position_weight is None:
            return self.guard.settle(plain)
        loss = op.Mul(self.position_weight, plain, name="product")
        loss = op.restore(loss, math.inf, unless=lambda: is_finite(op, plain))
        absent = op.Equal(self.position_weight, 0.0, name="absent")
        return self.guard.settle(op.Where(absent, 0.0, loss, name="weighted"))

    def full_size(self, total: ir.Value) -> ir.Value:
        """A total of `loss`, with what was taken from heavy weights."""
        return total if self._excess is None else self.op.Mul(total, self._excess, name="full_size")

    @cached_property
    def share(self) -> ir.Value:
        op = self.op
        if self.position_weight is not None:
            return self.guard.settle(self.position_weight)
        if self.class_weight is not None and not self.config.loss.soft_label:
            return self.guard.settle(op.look_up(self.class_weight, self.guard.safe, "label_weight"))
        return self.guard.counts(lambda: self.loss)

    @property
    def share_unit(self) -> float:
        """Soft labels under PyTorch's convention have a share of 1, whatever the weights."""
        return 1.0 if self.class_weight is not None and self.config.loss.soft_label else self.loss_unit

    def gradient(self, totals: Totals) -> ir.Value:
        """With `a` the coefficient of each `-log p`: `p·Σa - a` for logits, `-a/p` for probs, `-a` for log_probs."""
        op, loss, labels, weight = self.op.section("gradient"), self.config.loss, self.labels, self.class_weight
        lift, scale = op.lift if loss.input_kind == "probs" else 1.0, self.config.grad_scale / loss.temperature
        early, rest = op.in_two_parts(scale) if lift == 1 else (1.0, scale)

        if weight is not None and isinstance(loss.weight, tuple) and not loss.ignores_weight_scale:
            excess = max(op.unit_of(loss.weight) / LIGHT_WEIGHT, 1.0)  # It would overflow before a mean made it small.
            weight, rest = op.times(weight, 1 / excess), rest * excess

        coefficient = labels.dense(lift)
        if loss.input_kind == "probs":
            early_divisor, divisor = op.lifted_divisors(self.distribution.scores)
            coefficient = coefficient if early_divisor is None else op.Div(coefficient, early_divisor)
        if weight is not None:
            coefficient = op.Mul(coefficient, self.classes.spread(weight), name="coefficient")
        if loss.input_kind == "logits":
            mass = labels.mass() if weight is None else labels.expect_weight(weight)
            softmax = self.distribution.softmax
            if magnifies_rounding(self.config):
                slope = _without_cancelling(op, self.classes, softmax, mass, coefficient)
            else:
                slope = op.Sub(softmax if mass is None else op.Mul(softmax, mass), coefficient, name="slope")
        else:
            slope = op.Neg(coefficient, name="slope")

        slope = op.times(slope, early)
        if self.position_weight is not None:
            slope = weighted(op, self.position_weight, slope)
        slope = reduced_slope(totals, loss.reduction, slope, rest)
        if loss.input_kind == "probs":
            quotient = self.distribution.minus_infinity_if_unbounded(op.Div(slope, divisor, name="over_prob"))
            slope = op.Where(op.Equal(slope, 0.0, name="absent"), 0.0, quotient, name="slope")
        return self.guard.settle(slope)

    @property
    def extras(self) -> dict[str, ir.Value]:
        """The measurements. They are arbitrary at ignored positions."""
        return dict(zip(self._extras.measurements, self._measured[1:], strict=True)) if self._extras else {}

    @cached_property
    def _measured(self) -> list[ir.Value]:
        """Each position's cross-entropy, and then the extras."""
        others = self._extras.inputs if self._extras else ()
        if self._head is None and self._tile is None:
            return self._measure(self.distribution, others, self.labels)
        tensors = [self._source, self.guard.safe, *others]
        schedule = Schedule(self.config, self.layout.axis, tensors, self._measure, self._extras is not None)
        if self._head is not None:
            return schedule.with_head(self.op, self._head, self.guard.ignored)
        return schedule.in_tiles(self.op)

    def _measure(
        self, predicted: Distribution, others: Sequence[ir.Value], labels: LabelDistribution | None = None
    ) -> list[ir.Value]:
        labels = labels or LabelDistribution(predicted.op, self.config, predicted.classes, predicted.label)
        extras = [measure(predicted, others) for measure in self._extras.measurements.values()] if self._extras else []
        weight = self.class_weight if self._excess is None else predicted.op.Div(self.class_weight, self._excess)
        return [cross_entropy(predicted, labels, weight), *extras]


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


def _without_cancelling(op: Ops, classes: ClassAxis, p: ir.Value, mass: ir.Value | None, a: ir.Value) -> ir.Value:
    """`p·Σa - a` as `p·(Σa - a) - a·(1 - p)`, where `1 - p` of a likely class is the sum of the others."""
    is_likely = op.Greater(p, 0.75, name="likely")
    miss = op.Where(is_likely, classes.sum(op.Where(is_likely, 0.0, p, name="unlikely")), op.Sub(1.0, p), name="miss")
    return op.Sub(op.Mul(p, op.Sub(1.0 if mass is None else mass, a)), op.Mul(a, miss), name="slope")
