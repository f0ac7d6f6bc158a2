"""The figures that an evaluation takes from each row, inside the graph."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxce.exporters.arithmetic import weighted
from onnxce.exporters.distribution import EXP_FLOOR, Distribution
from onnxce.exporters.primitive import Primitive


@dataclass(frozen=True)
class RowProbe:
    """`inputs` holds the baseline's log-probabilities, when there is a baseline to compare with."""

    top_k: int
    give_log_prob: bool
    inputs: Sequence[ir.Value] = ()

    @property
    def names(self) -> list[str]:
        optional = {"kl": bool(self.inputs), "log_prob": self.give_log_prob}
        return ["prediction", "confidence", "in_top_k", "mass", *filter(optional.get, optional)]

    def measure(self, distribution: Distribution, inputs: Sequence[ir.Value]) -> list[ir.Value]:
        assert isinstance(distribution, Primitive)
        op = distribution.op.section("figures")
        prediction, in_top_k = self._ranking(distribution)
        figures = [prediction, _confidence(distribution), in_top_k, _mass(distribution)]
        if inputs:
            baseline = inputs[0]
            prob = distribution.exp(distribution.above_exp_floor(baseline), "baseline_prob")
            if distribution.config.target.has("exp_underflow"):  # The floor must not give a masked class weight.
                prob = op.Where(op.Greater(baseline, EXP_FLOOR), prob, 0.0)
            gap = op.Sub(baseline, distribution.log_prob, name="log_ratio")
            figures.append(distribution.classes.sum(weighted(op, prob, gap)))
        if self.give_log_prob:
            figures.append(distribution.log_prob)
        return figures

    def _ranking(self, distribution: Distribution) -> tuple[ir.Value, ir.Value]:
        """The likeliest class, and 1 where the label is among the k likeliest. Ties go to the lower class."""
        op, config, classes = distribution.op.section("figures"), distribution.config, distribution.classes
        scores, label = distribution.scores, distribution.label
        if config.loss.soft_label:
            label = op.ArgMax(op.cast(label, config.working_dtype), axis=1, name="likeliest_label")
        if config.target.supports("TopK", "int64"):
            _, best = op.node("TopK", [scores, [min(self.top_k, config.classes or 1)]], ["top_scores", "top"], axis=1)
            hits = op.cast(op.Equal(best, op.cast(label, "int64")), config.working_dtype)
            return op.Slice(best, [0], [1], [1], name="prediction"), op.ReduceSum(hits, axes=[1], name="in_top_k")
        label = op.cast(label, "int32")
        picked = classes.pick(scores, label) if config.loss.soft_label else distribution.picked
        above = op.cast(op.Greater(scores, picked, name="above"), config.working_dtype)
        not_below = op.Where(op.Equal(scores, picked, name="tied"), 1.0, above, name="not_below")
        ahead = op.Where(op.Less(classes.numbers("int32"), label, name="earlier"), not_below, above, name="ahead")
        in_top_k = op.cast(op.Less(classes.sum(ahead), self.top_k - 0.5), config.working_dtype)
        return op.ArgMax(scores, axis=1, name="prediction"), in_top_k


def _mass(distribution: Primitive) -> ir.Value:
    """The sum of the given probabilities, or of the logits. It shows when one kind is taken for another."""
    is_log = distribution.config.loss.input_kind == "log_probs"
    return distribution.classes.sum(distribution.softmax if is_log else distribution.scores)


def _confidence(distribution: Primitive) -> ir.Value:
    """The probability of the likeliest class."""
    kind = distribution.config.loss.input_kind
    if kind == "probs":
        return distribution.row_max
    top = distribution.op.Neg(distribution.log_sum) if kind == "logits" else distribution.row_max
    return distribution.exp(distribution.above_exp_floor(top), "confidence")
