"""A quicker `-log p[label]` for logits of ordinary size, which the graph checks before it trusts.

Subtracting each position's maximum takes two of the four passes over the logits, and only guards against
overflow and underflow. `log(Σ exp(x) / exp(x[label]))` is as accurate whenever neither happens.
"""

import math

import onnx_ir as ir

from onnxce.exporters.ops import Ops
from onnxce.exporters.schedule.tiling import Branch, branch
from onnxce.exporters.softmax.distribution import Distribution
from onnxce.graph.builder import shape_of

# With the label's logit above -60, a term that underflows is below e^-27 of the sum.
_LEAST_LABEL_LOGIT = -60.0
_USUAL_SIZE = 50.0


def exponentials(distribution: Distribution) -> list[ir.Value]:
    """`Σ exp(x)` and `exp(x[label])` for each position."""
    exp = distribution.op.section("unshifted").Exp(distribution.scores, name="exp")
    return [distribution.classes.sum(exp), distribution.classes.pick(exp, distribution.label)]


def nll_unless_extreme(op: Ops, source: ir.Value, axis: int, quick: Branch, stable: Branch) -> list[ir.Value]:
    """`quick` gives the `exponentials` of all positions. `stable` runs instead if any is beyond their range."""
    op = op.section("unshifted")

    def attempt(op: Ops) -> list[ir.Value]:
        total, at_label = quick(op)
        nll = op.Log(op.Div(total, at_label, name="odds"), name="nll")
        # An overflow or a NaN in any position reaches this sum.
        finite = op.Less(op.ReduceSum(nll, keepdims=0, name="checksum"), math.inf, name="finite")
        least = op.ReduceMin(at_label, keepdims=0, name="least")
        sound = op.And(finite, op.Greater(least, math.exp(_LEAST_LABEL_LOGIT), name="precise"), name="sound")
        return branch(op, sound, "checked", lambda _: [nll], stable)

    # The first position only saves a doomed attempt, on a model whose logits all lie far from zero.
    others = [other for other in range(len(shape_of(source))) if other != axis]
    first = op.cast(op.Slice(source, [0] * len(others), [1] * len(others), others, name="first"), "float32")
    size = op.Abs(op.ReduceMax(first, keepdims=0), name="first_size")
    return branch(op, op.Less(size, _USUAL_SIZE, name="hopeful"), "attempt", attempt, stable)
