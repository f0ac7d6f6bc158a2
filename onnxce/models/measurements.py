"""What a metric can ask of the graph. Each function adds the nodes for one figure at every position.

`baseline` holds the baseline's log-probabilities, when there is a baseline to compare with.
"""

from collections.abc import Sequence

import onnx_ir as ir

from onnxce.exporters.ops import weighted
from onnxce.exporters.softmax.distribution import Distribution, Primitive


def prediction(predicted: Distribution, _: Sequence[ir.Value]) -> ir.Value:
    """The likeliest class. Ties go to the lower one."""
    return predicted.op.arg_max(predicted.scores, predicted.classes.axis)


def peak(predicted: Distribution, _: Sequence[ir.Value]) -> ir.Value:
    """The largest score, which shows an overflow."""
    return predicted.peak


def confidence(predicted: Distribution, _: Sequence[ir.Value]) -> ir.Value:
    """The probability of the likeliest class."""
    assert isinstance(predicted, Primitive)
    op, kind = predicted.op, predicted.config.loss.input_kind
    if kind == "probs":
        return predicted.peak
    return op.exp(op.Neg(predicted.log_sum) if kind == "logits" else predicted.peak, "confidence")


def rank(predicted: Distribution, _: Sequence[ir.Value], up_to: int | None = None) -> ir.Value:
    """How many classes come before the label, or before the likeliest class of a soft one. Ties go to the lower.

    It is quicker to count only `up_to` some number. A higher rank may then come out as anything from that on.
    """
    op, classes, scores, label = predicted.op, predicted.classes, predicted.scores, predicted.label
    dtype, is_soft = predicted.config.working_dtype, predicted.config.loss.soft_label
    if is_soft:
        label = op.ArgMax(op.cast(label, dtype), axis=classes.axis, name="likeliest_label")
    label = op.cast(label, "int32")
    picked = classes.pick(scores, label) if is_soft else predicted.picked
    scores, numbers = (scores, None) if up_to is None else op.with_highest(scores, classes.axis, up_to)
    above, tied = op.Greater(scores, picked, name="above"), op.Equal(scores, picked, name="tied")
    earlier = op.Less(classes.numbers("int32") if numbers is None else numbers, label, name="earlier")
    if op.target.supports("And") and op.target.supports("Or"):  # Several times quicker than Where on the CPU.
        return classes.sum(op.cast(op.Or(above, op.And(tied, earlier), name="ahead"), dtype))
    ones = op.cast(above, dtype)
    return classes.sum(op.Where(earlier, op.Where(tied, 1.0, ones, name="not_below"), ones, name="ahead"))


def margin(predicted: Distribution, _: Sequence[ir.Value]) -> ir.Value:
    """Of two classes, a score that rises with the second's probability. That itself would round to 1 too soon."""
    op, classes, config = predicted.op, predicted.classes, predicted.config
    if config.classes != 2:
        return predicted.peak
    signs = op.constant([0 if config.loss.input_kind == "probs" else -1, 1], config.working_dtype)
    return classes.sum(op.Mul(predicted.scores, classes.spread(signs), name="signed"))


def mass(predicted: Distribution, _: Sequence[ir.Value]) -> ir.Value:
    """The sum of the given probabilities, or of the logits. It shows when one kind is taken for another."""
    is_log = predicted.config.loss.input_kind == "log_probs"
    return predicted.classes.sum(predicted.softmax if is_log else predicted.scores)


def kl(predicted: Distribution, baseline: Sequence[ir.Value]) -> ir.Value:
    """`Σ p·(log p - log q)`, where `p` is the baseline's distribution and `q` the model's."""
    op, (log_p,) = predicted.op, baseline
    log_ratio = op.Sub(log_p, predicted.log_prob, name="log_ratio")
    return predicted.classes.sum(weighted(op, op.exp_down_to_zero(log_p, "baseline_prob"), log_ratio))


def log_prob(predicted: Distribution, _: Sequence[ir.Value]) -> ir.Value:
    """One value for each class, for comparing two models or two devices."""
    if predicted.config.loss.input_kind == "probs":
        return predicted.minus_infinity_if_unbounded(predicted.log_prob)
    return predicted.log_prob
