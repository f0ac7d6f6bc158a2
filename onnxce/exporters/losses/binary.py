"""Binary cross-entropy: `-w·(pos_weight·y'·log p + (1 - y')·log(1 - p))` for every element."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, reduce

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters.losses.categorical import LIGHT_WEIGHT, Extras
from onnxce.exporters.losses.labels import LabelGuard
from onnxce.exporters.ops import Ops, filled_like
from onnxce.exporters.ops.totals import Totals, reduced_slope
from onnxce.exporters.schedule.layout import ElementLayout
from onnxce.exporters.softmax.distribution import Primitive
from onnxce.exporters.softmax.sigmoid import GivenProbability, Sigmoid
from onnxce.graph.builder import shape_of
from onnxce.loss import Loss

_OfSide = Callable[[bool, ir.Value], ir.Value]


class Elements:
    """A binary loss's `Positions`. `loss` is in units of `loss_unit`, and of large run-time weights.

    A given weight is a vector along the axis, or has another rank and broadcasts as it is.
    """

    weight_unit, share_unit = None, 1.0

    def __init__(
        self,
        op: Ops,
        config: Configuration,
        source: ir.Value,
        label: ir.Value,
        given: dict[str, ir.Value | None],
        extras: Extras | None,
    ) -> None:
        self.op = op = op.section("elements")
        self.config, self._extras = config, extras
        loss, dtype = config.loss, config.working_dtype
        source = op.cast(source, dtype)
        self.layout = ElementLayout(op, config, source)
        label = op.cast(label, dtype) if loss.soft_label else label
        self._guard = LabelGuard(op, config, None, self.layout.enter(label))
        kind = Sigmoid if loss.input_kind == "logits" else GivenProbability
        self.scores = self.layout.enter(source)
        self._predicted = kind(op, self.scores, loss.temperature)
        weights = {name: op.constant(values, dtype, name) for name, values in loss.weight_lists.items()}
        weights |= {name: op.cast(value, dtype) for name, value in given.items() if value is not None}
        self._weights = {name: self.layout.enter_weights(value) for name, value in weights.items()}
        heaviest = math.prod(op.unit_of(values) for values in loss.weight_lists.values())
        self.loss_unit = max(heaviest / LIGHT_WEIGHT, 1.0) if loss.reduction != "none" else 1.0
        at_run_time = (weights[name] for name, value in given.items() if value is not None and loss.reduction != "none")
        self._excesses = list(filter(None, (op.excess_of(each, LIGHT_WEIGHT) for each in at_run_time)))

    @cached_property
    def loss(self) -> ir.Value:
        op, predicted = self.op, self._predicted

        def term(yes: bool, coefficient: ir.Value) -> ir.Value:
            return predicted.infinite_if_impossible(yes, op.Mul(coefficient, predicted.cost(yes), name="term"))

        def in_units(_: bool, label: ir.Value) -> ir.Value:
            return reduce(op.Div, self._excesses, op.times(label, 1 / self.loss_unit))

        return self._guard.settle(op.Add(*self._terms(term, in_units, self._labels), name="loss"))

    def full_size(self, total: ir.Value) -> ir.Value:
        """A total of `loss`, out of its units."""
        return self.op.times(reduce(self.op.Mul, self._excesses, total), self.loss_unit, "full_size")

    @cached_property
    def share(self) -> ir.Value:
        return self._guard.counts(lambda: self.scores)

    def gradient(self, totals: Totals) -> ir.Value:
        op, loss = self.op.section("gradient"), self.config.loss
        scale = self.config.grad_scale / loss.temperature
        is_logits = loss.input_kind == "logits"
        early = (op.in_two_parts(scale)[0] if is_logits else op.lift) / self.loss_unit
        rest = scale * (1 if is_logits else op.lift) / early

        def slope(yes: bool, coefficient: ir.Value) -> ir.Value:
            return self._predicted.slope(yes, reduced_slope(totals, loss.reduction, coefficient, rest))

        labels = self._labels
        if loss.spreads_label and "pos_weight" not in self._weights and op.rounds_coarsely:
            labels = self._predicted.without_cancelling(labels)
        no, yes = self._terms(slope, lambda yes, y: self._predicted.before_weights(yes, op.times(y, early)), labels)
        difference = op.still_overflowed(no, op.Sub(no, yes, name="slope"))
        return self._guard.settle(op.still_overflowed(op.Neg(yes), difference))

    @cached_property
    def _labels(self) -> list[ir.Value]:
        """`1 - y'` and `y'`."""
        op, smoothing = self.op, self.config.loss.label_smoothing
        label = op.cast(self._guard.safe, self.config.working_dtype)
        labels = [op.Sub(1.0, label, name="label_no"), label]
        if smoothing:
            return [op.Add(op.Mul(each, 1 - smoothing), smoothing / 2, name="smoothed") for each in labels]
        return labels

    def _terms(self, term: _OfSide, scaled: _OfSide, labels: list[ir.Value]) -> list[ir.Value]:
        """`term` for no and for yes, given what multiplies that side's cost. Where that is 0, so is the term."""
        op, terms = self.op, []
        for yes, label in zip((False, True), labels, strict=True):
            coefficient = scaled(yes, label)
            for name, weight in self._weights.items():
                if yes or name == "weight":
                    coefficient = op.Mul(coefficient, weight, name="coefficient")
            value = op.with_nan_of(self.scores, term(yes, coefficient))
            terms.append(op.Where(op.Equal(coefficient, 0.0, name="absent"), 0.0, value, name="term"))
        return terms

    @property
    def extras(self) -> dict[str, ir.Value]:
        """The measurements, of a matrix that has each element's two classes in a row."""
        assert self._extras is not None
        op, loss = self.op, self.config.loss
        scores, label = (op.Reshape(each, [-1, 1], name="column") for each in (self.scores, self._guard.safe))
        no = filled_like(op, scores, 0.0) if loss.input_kind == "logits" else op.Sub(1.0, scores)
        pairs = op.Concat(no, scores, axis=1, name="no_and_yes")
        label = op.cast(op.Greater(label, 0.5), "int32") if loss.soft_label else label
        config = replace(self.config, loss=Loss(loss.input_kind, temperature=loss.temperature), shape=shape_of(pairs))
        predicted = Primitive(op, config, pairs, 1, label)
        return {name: measure(predicted, self._extras.inputs) for name, measure in self._extras.measurements.items()}
