"""Labels: making hard ones safe to index with, and weighing values by their distribution."""

import math
from collections.abc import Callable
from functools import cached_property

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.dtypes import can_hold
from onnxce.exporters.ops import ClassAxis, Ops, filled_like, weighted
from onnxce.graph.builder import dtype_of


class LabelGuard:
    """Keeps ignored and invalid labels away from every gather, and settles their positions afterwards."""

    def __init__(self, op: Ops, config: Configuration, classes: ClassAxis | None, label: ir.Value) -> None:
        """A binary loss has no `classes`."""
        self.op = op.section("labels")
        self._config = config
        self._classes = classes
        self._label = label

    @cached_property
    def safe(self) -> ir.Value:
        """The labels, with a real class in place of any that is not one."""
        op, label, config = self.op, self._label, self._config
        dtype = dtype_of(label)
        if self._classes is None:
            return op.Where(op.Greater(label, 1, name="above"), 1, op.Where(op.Less(label, 0), 0, label), name="safe")
        if config.loss.soft_label:
            return label
        if config.classes is not None and op.opset >= 12 and config.target.supports("Clip", dtype):
            return op.Clip(label, 0, config.classes - 1, name="safe")
        not_negative = op.Where(op.Less(label, 0, name="negative"), 0, label, name="not_negative")
        return op.Where(op.Less(label, self._classes.count(dtype), name="below"), not_negative, 0, name="safe")

    @cached_property
    def ignored(self) -> ir.Value | None:
        """Which positions are ignored; None when no label can be."""
        loss = self._config.loss
        if loss.soft_label or not can_hold(dtype_of(self._label), loss.ignore_index):
            return None
        return self.op.is_ignored(self._label, loss.ignore_index)

    @cached_property
    def _valid(self) -> ir.Value:
        return self.op.Equal(self._label, self.safe, name="valid")

    def settle(self, values: ir.Value) -> ir.Value:
        """Zero at ignored positions, whatever they held, and NaN at those with an invalid label."""
        if self.safe is not self._label:
            values = self.op.Where(self._valid, values, math.nan, name="nan_if_invalid")
        if self.ignored is not None:
            values = self.op.Where(self.ignored, 0.0, values, name="zero_if_ignored")
        return values

    def counts(self, like: Callable[[], ir.Value]) -> ir.Value:
        """1 at the positions that count, and 0 at the others."""
        if self.ignored is None:
            return filled_like(self.op, like(), 1.0)
        return self.op.Sub(1.0, self.op.cast(self.ignored, self._config.working_dtype), name="share")


class LabelDistribution:
    """`q' = (1 - ε)·q + ε/C`. The two terms stay apart, since `ε/C` can be too small for float16."""

    def __init__(self, op: Ops, config: Configuration, classes: ClassAxis, label: ir.Value) -> None:
        self.op = op.section("label_distribution")
        self._soft = config.loss.soft_label
        self._smoothing = config.loss.label_smoothing
        self._dtype = config.working_dtype
        self._classes = classes
        self._given = label

    @cached_property
    def _label(self) -> ir.Value:
        return self.op.cast(self._given, self._dtype) if self._soft else self._given

    def expect(self, values: ir.Value, at_label: ir.Value | None = None) -> ir.Value:
        """`Σ q'·values`. `at_label` saves picking each position's value at its hard label."""
        exact = self._under_label(values) if at_label is None else at_label
        return self._smoothed(exact, self._classes.mean(values)) if self._smoothing else exact

    def expect_weight(self, weight: ir.Value) -> ir.Value:
        """`Σ q'·w`, for a vector of class weights."""
        if self._soft:
            exact = self._under_label(self._classes.spread(weight))
        else:
            exact = self.op.look_up(weight, self._label, "label_weight")
        return self._smoothed(exact, self._classes.mean(weight)) if self._smoothing else exact

    def _under_label(self, values: ir.Value) -> ir.Value:
        if self._soft:
            return self._classes.sum(weighted(self.op, self._label, values))
        return self._classes.pick(values, self._label)

    def _smoothed(self, exact: ir.Value, mean: ir.Value) -> ir.Value:
        op, rest = self.op, 1 - self._smoothing
        # With no weight left on the label, an infinite value there must not turn into NaN.
        part = op.Mul(exact, rest, name="label_part") if rest else filled_like(op, exact, 0.0)
        return op.Add(part, op.Mul(mean, self._smoothing, name="uniform_part"), name="smoothed")

    def mass(self) -> ir.Value | None:
        """`Σ q'`; None when that is 1."""
        if not self._soft:
            return None
        total = self._classes.sum(self._label)
        if not self._smoothing:
            return total
        return self.op.Add(self.op.Mul(total, 1 - self._smoothing), self._smoothing, name="mass")

    def dense(self, scale: float = 1.0) -> ir.Value:
        """`scale·q'`, with the input's shape."""
        op = self.op
        dense = self._label if self._soft else op.cast(self._classes.is_label(self._label), self._dtype)
        if scale * (1 - self._smoothing) != 1:
            dense = op.Mul(dense, scale * (1 - self._smoothing), name="label_part")
        if self._smoothing:
            dense = op.Add(dense, self._classes.per_class(scale * self._smoothing), name="smoothed")
        return dense
