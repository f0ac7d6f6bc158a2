"""Each position's loss and share, before any reduction."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters.losses.categorical import cross_entropy
from onnxce.exporters.losses.labels import LabelDistribution, LabelGuard
from onnxce.exporters.losses.weights import LIGHT_WEIGHT, class_weights
from onnxce.exporters.ops import ClassAxis, Ops, is_finite
from onnxce.exporters.schedule.layout import Layout
from onnxce.exporters.schedule.plan import Schedule, is_matrix, tile_elements
from onnxce.exporters.softmax import distribution_of
from onnxce.exporters.softmax.distribution import Distribution
from onnxce.graph.head import Head

Measurement = Callable[[Distribution, Sequence[ir.Value]], ir.Value]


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
