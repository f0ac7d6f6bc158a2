"""What a lowering provides: the model's distribution over classes. `Primitive` makes it of elementary operators."""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters.ops import ClassAxis, Ops, choice, is_finite
from onnxce.rounding import magnifies_rounding

# Far from both ends of float16: it survives a product with the least probability, and a mean over classes.
_MARK = 1024.0


class Distribution(ABC):
    """Each property adds its nodes when first read, so a graph holds only what is used.

    A `label` is safe to index with; only `nll` and `picked` need one. Values are in the working type.
    """

    def __init__(self, op: Ops, config: Configuration, source: ir.Value, axis: int, label: ir.Value | None) -> None:
        self.op = op.section(config.lowering)
        self.config = config
        self.source = source
        self._label = label
        self.classes = ClassAxis(op.section("classes"), config, source, axis)

    @property
    def label(self) -> ir.Value:
        assert self._label is not None
        return self._label

    @classmethod
    def refusal(cls, config: Configuration) -> str | None:
        """Why this lowering cannot express the loss, if it cannot."""
        return None

    @property
    @abstractmethod
    def _log_softmax(self) -> ir.Value:
        """`log_prob` of logits."""

    @property
    @abstractmethod
    def nll(self) -> ir.Value:
        """`-log p` of each position's hard label."""

    @cached_property
    def scores(self) -> ir.Value:
        return self.op.cast(self.source, self.config.working_dtype)

    @cached_property
    def peak(self) -> ir.Value:
        return self.classes.max(self.scores)

    @cached_property
    def shifted(self) -> ir.Value:
        return self.tempered(self.op.Sub(self.scores, self.peak, name="shifted"))

    def tempered(self, gaps: ir.Value) -> ir.Value:
        """Differences of logits over the temperature. Dividing large logits themselves would round those away."""
        return self.op.times(gaps, 1 / self.config.loss.temperature, "tempered")

    @cached_property
    def log_prob(self) -> ir.Value:
        """`log p`, for every class."""
        kind = self.config.loss.input_kind
        if kind == "logits":
            return self._log_softmax
        return self.op.Log(self.scores, name="log_prob") if kind == "probs" else self.scores

    @cached_property
    def softmax(self) -> ir.Value:
        if self.config.loss.input_kind == "probs":
            return self.scores
        is_logits = self.config.loss.input_kind == "logits"
        return self.op.probability(self.log_prob, (lambda: self._peak_is_finite) if is_logits else None)

    def refined(self, cost: ir.Value, of_label: bool) -> ir.Value:
        """`-log p`, with its own digits where `p` is near 1, if weights would bring their loss to light."""
        op, kind = self.op, self.config.loss.input_kind
        if kind == "log_probs" or not magnifies_rounding(self.config):
            return cost
        if kind == "probs":
            return op.Neg(op.log_near_one(self.picked if of_label else self.scores), name="refined")
        return op.Where(op.Less(op.Abs(cost), 0.5, name="likely"), self._cost_of_peak, cost, name="refined")

    @cached_property
    def _cost_of_peak(self) -> ir.Value:
        op = self.op
        others = op.Where(op.Less(self.shifted, 0.0), op.exp(self.shifted, "exp"), 0.0, name="below_peak")
        return op.log1p(self.classes.sum(others))

    @cached_property
    def _peak_is_finite(self) -> ir.Value:
        return is_finite(self.op, self.peak)

    @cached_property
    def picked(self) -> ir.Value:
        """The input at each position's hard label."""
        return self.op.cast(self.classes.pick(self.source, self.label), self.config.working_dtype)

    @cached_property
    def unbounded(self) -> ir.Value:
        return self.unbounded_among(self.scores)

    def unbounded_among(self, scores: ir.Value) -> ir.Value:
        """Positive where the `log p` of these scores is not finite, and zero elsewhere.

        A device without infinities computes a large number there, which a mean would make plausible.
        """
        op, kind = self.op, self.config.loss.input_kind
        if self.config.loss.temperature < 1:
            scores = self.tempered(op.Sub(scores, self.peak, name="shifted"))
        marks = choice(op, is_finite(op, scores), 0.0, _MARK, scores, "unbounded")
        if kind == "log_probs":
            return marks
        usable = self._peak_is_finite if kind == "logits" else op.Greater(scores, 0.0, name="possible")
        return op.Where(usable, marks, _MARK, name="unbounded")

    def minus_infinity_if_unbounded(self, values: ir.Value) -> ir.Value:
        op = self.op
        return op.restore(values, -math.inf, where=lambda: op.Greater(self.unbounded, 0.0, name="is_unbounded"))


class Primitive(Distribution):
    """`log p = (x - max x) - log Σ exp(x - max x)`."""

    @property
    def _log_softmax(self) -> ir.Value:
        return self.op.Sub(self.shifted, self.log_sum, name="log_prob")

    @cached_property
    def nll(self) -> ir.Value:
        op, kind, picked = self.op, self.config.loss.input_kind, self.picked
        if kind == "logits":
            return op.Add(self.tempered(op.Sub(self.peak, picked, name="gap")), self.log_sum, name="nll")
        return op.Neg(op.Log(picked, name="log_prob") if kind == "probs" else picked, name="nll")

    @cached_property
    def log_sum(self) -> ir.Value:
        """`log Σ exp(x - max x)`, which is `-log p` of the likeliest class."""
        return self.op.log_sum_exp(self.shifted, self.classes.axis)
