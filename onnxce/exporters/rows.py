"""Each row's loss and share, from any lowering."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters.arithmetic import filled_like, is_finite, weighted
from onnxce.exporters.class_axis import ClassAxis
from onnxce.exporters.distribution import Distribution
from onnxce.exporters.labels import LabelGuard, TargetDistribution
from onnxce.exporters.layout import Layout
from onnxce.exporters.lowerings import DISTRIBUTIONS
from onnxce.exporters.schedule import Schedule, tile_elements
from onnxce.exporters.weights import class_weights
from onnxce.graph.builder import Builder
from onnxce.graph.head import Head


class Probe(Protocol):
    """More figures for each row, computed beside its loss. `inputs` are matrices of rows."""

    @property
    def inputs(self) -> Sequence[ir.Value]: ...

    def measure(self, distribution: Distribution, inputs: Sequence[ir.Value]) -> list[ir.Value]: ...


class Rows:
    """The loss before reduction, in the layout's arrangement and the working type.

    `source` holds the scores, or with a `head` the hidden rows that the head turns into scores.
    """

    def __init__(
        self,
        op: Builder,
        config: Configuration,
        source: ir.Value,
        label: ir.Value,
        weight: ir.Value | None = None,
        head: Head | None = None,
        probe: Probe | None = None,
    ) -> None:
        self.op = op.section("rows")
        self.config = config
        self._head, self._probe, self._tile = head, probe, tile_elements(config)
        tiled_last = self._tile is not None and config.axis == len(config.shape) - 1
        self.layout = Layout(op, config, source, as_rows=tiled_last or head is not None or probe is not None)
        self._source = self.layout.enter(source)
        label = self.layout.enter(label) if config.loss.soft_label else self.layout.enter_rows(label)
        self.classes = ClassAxis(op.section("classes"), config, self._source, self.layout.axis)
        self.guard = LabelGuard(op, config, self.classes, label)
        self._weight, self.weight_unit = class_weights(self.op, config, weight, may_rescale=probe is None)
        self.target = TargetDistribution(op, config, self.classes, self.guard.safe)

    @cached_property
    def distribution(self) -> Distribution:
        lowering = DISTRIBUTIONS[self.config.lowering]
        return lowering(self.op, self.config, self._source, self.layout.axis, self.guard.safe)

    @cached_property
    def class_weight(self) -> ir.Value | None:
        """Weights that apply inside the sum over classes."""
        return self._weight if self.config.loss.convention == "torch" and self.config.loss.spreads_target else None

    @cached_property
    def row_weight(self) -> ir.Value | None:
        """`Σ w·q'`, where it multiplies the whole row."""
        if self._weight is None or self.class_weight is not None:
            return None
        return self.target.expect_weight(self._weight)

    @cached_property
    def loss(self) -> ir.Value:
        loss = self._measured[0]
        if self.row_weight is not None:
            op, plain = self.op, loss
            loss = op.Mul(self.row_weight, plain, name="product")
            if self.config.target.has("no_infinity"):  # A light weight would make its stand-in plausible.
                loss = op.Where(is_finite(op, plain), loss, math.inf, name="still_infinite")
            loss = op.Where(op.Equal(self.row_weight, 0.0, name="absent"), 0.0, loss, name="weighted")
        return self.guard.settle(loss)

    @cached_property
    def share(self) -> ir.Value:
        op = self.op
        if self.row_weight is not None:
            return self.guard.settle(self.row_weight)
        if self.class_weight is not None and not self.config.loss.soft_label:
            return self.guard.settle(self.classes.look_up(self.class_weight, self.guard.safe, "label_weight"))
        if self.guard.ignored is not None:
            return op.Sub(1.0, op.cast(self.guard.ignored, self.config.working_dtype), name="share")
        return filled_like(op, self.loss, 1.0)

    @property
    def probed(self) -> list[ir.Value]:
        """What the probe measured. It is arbitrary in ignored rows."""
        return self._measured[1:]

    @cached_property
    def _measured(self) -> list[ir.Value]:
        """Each row's cross-entropy, and then the probe's figures."""
        if self._head is None and self._tile is None:
            return self._measure(self.distribution, self._probe.inputs if self._probe else (), self.target)
        tensors = [self._source, self.guard.safe, *(self._probe.inputs if self._probe else ())]
        schedule = Schedule(self.config, self.layout.axis, tensors, self._measure, only_loss=self._probe is None)
        if self._head is not None:
            return schedule.with_head(self.op, self._head, self.guard.ignored)
        return schedule.in_tiles(self.op)

    def _measure(
        self, distribution: Distribution, others: Sequence[ir.Value], target: TargetDistribution | None = None
    ) -> list[ir.Value]:
        target = target or TargetDistribution(distribution.op, self.config, distribution.classes, distribution.label)
        probed = self._probe.measure(distribution, others) if self._probe else []
        return [self._cross_entropy(distribution, target), *probed]

    def _cross_entropy(self, distribution: Distribution, target: TargetDistribution) -> ir.Value:
        """`-Σ q'·log p`, with class weights inside the sum where the convention has them there."""
        op, loss = distribution.op, self.config.loss
        weight = None if self.class_weight is None else distribution.classes.spread(self.class_weight)
        if not self.config.loss.spreads_target:
            result = distribution.surprise
        else:
            cost = op.Neg(distribution.log_prob, name="cost")
            cost = cost if weight is None else weighted(op, weight, cost)
            at_label = None if loss.soft_label else distribution.surprise
            if at_label is not None and self.class_weight is not None:
                label_weight = distribution.classes.look_up(self.class_weight, distribution.label, "label_weight")
                at_label = weighted(op, label_weight, at_label)
            result = target.expect(cost, at_label)
        if self.config.target.has("no_infinity"):
            if self.config.loss.spreads_target:
                marks = distribution.unbounded
                if weight is not None:
                    marks = op.Where(op.Equal(weight, 0.0, name="absent"), 0.0, marks, name="unbounded")
                marks = target.expect(marks)
            else:
                marks = distribution.unbounded_among(distribution.picked)
            reached = op.Greater(marks, 0.0, name="reaches_unbounded")
            result = op.Where(reached, math.inf, result, name="infinite_if_unbounded")
        return result
