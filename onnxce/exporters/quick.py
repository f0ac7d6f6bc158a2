"""A quicker way to the loss of many logits with hard labels, which the graph checks before it trusts.

The usual way makes four passes over the logits and a dozen over the labels, mostly to guard against what seldom
happens. This one takes each position's odds, `Σ exp(x - x[label])`, in one or two, and lets whatever would need a
guard spoil a checksum: an overflow, a NaN, or a label that is no class. The usual way then runs instead.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters.losses.categorical import class_weights
from onnxce.exporters.ops import Ops, is_finite
from onnxce.exporters.ops.sums import MOST_ON_INNER_AXIS, divisor_of
from onnxce.exporters.schedule import tiling
from onnxce.exporters.schedule.layout import Layout
from onnxce.exporters.schedule.plan import if_large, tile_elements
from onnxce.graph.builder import declare, fixed, resized, shape_of
from onnxce.rounding import magnifies_rounding

_EXACT_IN_FLOAT32 = 2**24
# With the label's logit this near 0, a term that underflows is below e^-47 of the sum.
_NEAR_ZERO = 40.0
# Softmax is one fused pass, but pays for each block, and its sum drifts in a long one.
_LEAST_BLOCK, _LONGEST_BLOCK = 64, 2048
_LEAST_PROBABILITY = math.exp(-60)
_MOST_ELEMENTS_UNCUT = 2**24  # An example of up to this size is a tile as it lies, with no copy.


def suits(op: Ops, config: Configuration) -> bool:
    loss, target = config.loss, config.target
    is_plain = not (loss.binary or loss.spreads_label or magnifies_rounding(config)) and loss.temperature == 1
    if not is_plain or not op.is_faultless or config.dtype == "float64" or tile_elements(config, False) is None:
        return False
    return (
        abs(loss.ignore_index) < _EXACT_IN_FLOAT32
        and (loss.reduction != "none" or config.outputs == ("loss",))
        and (config.axis in (1, len(config.shape) - 1) or (config.classes or 0) > MOST_ON_INNER_AXIS)
        and all(map(target.supports, ("Clip", "MatMul", "Softmax", "GatherElements", "GatherND")))
        and "float64" in target.types
    )


def quick_or(
    op: Ops, config: Configuration, scores: ir.Value, label: ir.Value, weight: ir.Value | None, usual: tiling.Branch
) -> list[ir.Value]:
    """The values of `config.outputs`."""
    op, classes, is_reduced = op.section("quick"), config.classes or 0, config.loss.reduction != "none"
    elements = tile_elements(config, False) or 1  # Doubled below, since half as many tensors of that size are alive.

    def attempt(op: Ops) -> list[ir.Value]:
        as_matrix = config.axis == len(config.shape) - 1 or classes > MOST_ON_INNER_AXIS
        layout = Layout(op, config, scores, as_matrix=as_matrix)
        tensors = layout.enter(scores), layout.enter_positions(label)
        example = math.prod(fixed(size) or math.inf for size in shape_of(tensors[0])[1:])
        function = partial(_tile, config, class_weights(op, config, weight, False).values)
        axis = 0 if example <= _MOST_ELEMENTS_UNCUT else 2
        loss, *share = tiling.over_tiles(op, tensors, function, axis, 2 * elements, summed=is_reduced)
        if not is_reduced:
            return [op.ReduceSum(loss, keepdims=0, name="checksum"), layout.leave_positions(loss)]
        is_empty = op.Equal(share[0], 0.0, name="nothing_counts")
        mean = op.Where(is_empty, 0.0, op.Div(loss, share[0]), name="mean")
        values = {"loss": mean if config.loss.reduction == "mean" else loss, "total_weight": share[0]}
        return [loss, *(values[name] for name in config.outputs)]

    def nothing(op: Ops) -> list[ir.Value]:
        nan = op.constant(math.nan, "float32")
        return [nan] * (1 + len(config.outputs)) if is_reduced else [nan, op.cast(label, "float32")]

    checksum, *values = if_large(op, scores, elements, attempt, nothing)
    fits = op.Equal(op.Mul(tiling.size_of(op, label), classes), tiling.size_of(op, scores), name="labels_fit")
    is_sound = op.And(is_finite(op, checksum), fits, name="sound")
    return tiling.branch(op, is_sound, "checked", lambda _: values, usual)


def _tile(config: Configuration, weights: ir.Value | None, op: Ops, tiles: Sequence[ir.Value]) -> list[ir.Value]:
    """Each position's loss, or the totals of loss and share. Labels are floats, whose operators are the quickest."""
    scores, label = (op.cast(each, "float32") for each in tiles)
    shape = shape_of(tiles[1])

    def spread(values: ir.Value) -> ir.Value:
        """An operator is slow on a column."""
        return op.Reshape(values, [1, -1], name="line") if len(shape) == 2 else values

    def upright(values: ir.Value) -> ir.Value:
        return op.Reshape(values, [-1, 1], name="column") if len(shape) == 2 else values

    label = spread(label)
    share = op.Clip(op.Abs(op.Sub(label, config.loss.ignore_index)), 0.0, 1.0, name="counts")
    label = op.Mul(label, share, name="counted_label")
    safe = op.Clip(label, 0.0, (config.classes or 0) - 1, name="safe")
    is_valid = op.Equal(op.ReduceMax(op.Abs(op.Sub(label, safe)), keepdims=0, name="stray"), 0.0, name="valid")
    index = op.cast(safe, "int32")
    if weights is not None:
        share = op.Mul(share, op.look_up(weights, index, "label_weight"), name="share")
    loss = op.Mul(op.Log(spread(_odds(op, scores, upright(index), _block(config))), name="nll"), share, name="loss")
    spoilt = op.Where(is_valid, op.constant(0.0, "float32"), math.nan, name="nan_if_invalid")
    if config.loss.reduction == "none":
        return [declare(upright(op.Add(loss, spoilt)), "float32", shape)]
    sums = (op.Reshape(op.sum(each, len(shape) - 1), [1, -1], name="line") for each in (loss, share))
    return [op.Add(op.sum(each, 1), spoilt, name="total") for each in sums]


def _block(config: Configuration) -> int | None:
    """How many classes one Softmax takes, if the odds are to come from that."""
    classes = config.classes or 0
    longest = [config.target.sum_block] + [_LONGEST_BLOCK] * (config.opset >= 12)  # GatherND's batch_dims came then.
    sizes = (divisor_of(classes, most, _LEAST_BLOCK) for most in longest)
    return next(filter(None, sizes), None) if classes > MOST_ON_INNER_AXIS else None


def _odds(op: Ops, scores: ir.Value, index: ir.Value, block: int | None) -> ir.Value:
    shape = shape_of(scores)
    picked = declare(op.GatherElements(scores, index, axis=1, name="at_label"), "float32", resized(shape, 1, 1))
    by_exponentials = partial(_by_exponentials, scores=scores, picked=picked)
    if block is None:
        return by_exponentials(op)[0]
    # A block's first probability gives the block's sum: `Σ exp(x) = exp(x[0]) / p[0]`.
    blocks = op.Reshape(scores, [0, int(shape[1] or 0) // block, block], name="blocks")
    prob = op.Softmax(blocks, axis=2, name="within_block")
    first, first_prob = (op.Gather(each, 0, axis=2, name="first") for each in (blocks, prob))
    odds = op.sum(op.Div(op.Exp(op.Sub(first, picked)), first_prob, name="block_odds"), 1)
    if block > op.target.sum_block:  # Its drift shows only where the label outweighs all else, and so in that block.
        own = op.GatherND(prob, op.Div(op.cast(index, "int64"), block), batch_dims=1, name="own_block")
        total = op.ReduceSum(op.cast(own, "float64"), axes=[1], name="own_total")
        odds = op.Mul(odds, op.cast(total, "float32"), name="without_drift")
    is_precise = op.Greater(op.ReduceMin(first_prob, keepdims=0), _LEAST_PROBABILITY, name="precise")
    return tiling.branch(op, is_precise, "odds", lambda _: [odds], by_exponentials)[0]


def _by_exponentials(op: Ops, scores: ir.Value, picked: ir.Value) -> list[ir.Value]:
    shape = shape_of(scores)
    classes = fixed(shape[1]) or 0

    def sum_of_exp(op: Ops, values: ir.Value) -> ir.Value:
        exp = op.Exp(values, name="exp")
        if classes > MOST_ON_INNER_AXIS:
            return op.sum(exp, 1)
        if len(shape) == 2:  # A product is several times quicker than a ReduceSum this short.
            return op.MatMul(exp, op.constant(np.ones((classes, 1)), "float32"), name="sum")
        total = op.MatMul(op.constant(np.ones((1, classes)), "float32"), op.Reshape(exp, [0, 0, -1]), name="sum")
        return declare(op.Reshape(total, op.Shape(picked)), "float32", shape_of(picked))

    def unshifted(op: Ops) -> list[ir.Value]:
        return [op.Div(sum_of_exp(op, scores), op.Exp(picked), name="odds")]

    is_near = op.Less(op.ReduceMax(op.Abs(picked), keepdims=0), _NEAR_ZERO, name="near_zero")
    return tiling.branch(op, is_near, "odds", unshifted, lambda op: [sum_of_exp(op, op.Sub(scores, picked))])
