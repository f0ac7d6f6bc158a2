"""What a lowering provides: the model's distribution over classes. All else is shared."""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters.arithmetic import choice, is_finite
from onnxce.exporters.class_axis import ClassAxis
from onnxce.graph.builder import Builder

# Far from both ends of float16: it survives a product with the least probability, and a mean over classes.
_MARK = 1024.0
# Some devices return nonsense for Exp below -88. At -40 a term is already too small to change a sum.
EXP_FLOOR = -40.0


class Distribution(ABC):
    """Each property adds its nodes when first read, so a graph holds only what is used.

    `label` is safe to index with. Values are in the working type.
    """

    def __init__(self, op: Builder, config: Configuration, source: ir.Value, axis: int, label: ir.Value) -> None:
        self.op = op.section(config.lowering)
        self.config = config
        self.source = source
        self.label = label
        self.classes = ClassAxis(op.section("classes"), config, source, axis)

    @classmethod
    def refusal(cls, config: Configuration) -> str | None:
        """Why this lowering cannot express the loss, if it cannot."""
        return None

    @property
    @abstractmethod
    def log_prob(self) -> ir.Value:
        """`log p`, for every class."""

    @property
    @abstractmethod
    def surprise(self) -> ir.Value:
        """`-log p` of each row's hard label."""

    @cached_property
    def scores(self) -> ir.Value:
        return self.op.cast(self.source, self.config.working_dtype)

    @cached_property
    def row_max(self) -> ir.Value:
        return self.classes.max(self.scores)

    @cached_property
    def softmax(self) -> ir.Value:
        if self.config.loss.input_kind == "probs":
            return self.scores
        floored = self.above_exp_floor(self.log_prob)
        softmax = self.exp(floored, "softmax")
        if not self.config.target.has("no_infinity"):
            return softmax
        sound = self._row_is_finite if self.config.loss.input_kind == "logits" else is_finite(self.op, floored)
        return self.op.Where(sound, softmax, math.nan, name="nan_if_broken")

    def given_log_prob(self) -> ir.Value:
        """`log p` for an input that is not logits."""
        if self.config.loss.input_kind == "probs":
            return self.op.Log(self.scores, name="log_prob")
        return self.scores

    def exp(self, values: ir.Value, name: str) -> ir.Value:
        return self._with_nan_of(values, self.op.Exp(values, name=name))

    def above_exp_floor(self, values: ir.Value) -> ir.Value:
        if not self.config.target.has("exp_underflow"):
            return values
        return self._with_nan_of(values, self.op.Max(values, EXP_FLOOR, name="floored"))

    def _with_nan_of(self, source: ir.Value, result: ir.Value) -> ir.Value:
        if not self.config.target.has("drops_nan"):
            return result
        # Times zero, because a device without NaN finds -inf unequal to itself too, and must keep `result`.
        op = self.op
        spoilt = op.Add(op.Mul(source, 0.0, name="nan_or_zero"), result, name="spoilt")
        return op.Where(op.Equal(source, source, name="is_number"), result, spoilt, name="nan_kept")

    @cached_property
    def _row_is_finite(self) -> ir.Value:
        return is_finite(self.op, self.row_max)

    @cached_property
    def picked(self) -> ir.Value:
        """The input at each row's hard label."""
        return self.op.cast(self.classes.pick(self.source, self.label), self.config.working_dtype)

    @cached_property
    def unbounded(self) -> ir.Value:
        return self.unbounded_among(self.scores)

    def unbounded_among(self, scores: ir.Value) -> ir.Value:
        """Positive where the `log p` of these scores is not finite, and zero elsewhere.

        A device without infinities computes a large number there, which a mean would make plausible.
        """
        op, kind = self.op, self.config.loss.input_kind
        marks = choice(op, is_finite(op, scores), 0.0, _MARK, scores, "unbounded")
        if kind == "log_probs":
            return marks
        usable = self._row_is_finite if kind == "logits" else op.Greater(scores, 0.0, name="possible")
        return op.Where(usable, marks, _MARK, name="unbounded")

    def minus_infinity_if_unbounded(self, values: ir.Value) -> ir.Value:
        marked = self.op.Greater(self.unbounded, 0.0, name="is_unbounded")
        return self.op.Where(marked, -math.inf, values, name="minus_infinity_if_unbounded")
