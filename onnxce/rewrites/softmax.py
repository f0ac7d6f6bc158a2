"""The rules that write Softmax and its relatives out, where a target lacks them or gets them wrong."""

import math

import onnx_ir as ir

from onnxce.dtypes import HALF_TYPES
from onnxce.exporters.lowering import scores_of
from onnxce.exporters.ops import Ops, is_finite
from onnxce.exporters.ops.limits import has_static_classes_only
from onnxce.exporters.schedule.layout import Layout
from onnxce.exporters.softmax.distribution import Primitive
from onnxce.exporters.softmax.sigmoid import Sigmoid
from onnxce.findings import Finding, note, report
from onnxce.graph.activations import class_axis, first_axis, rearranged, way_back
from onnxce.graph.builder import declare, dtype_of, fixed, is_standard, operand, opset_of, shape_of
from onnxce.graph.shapes import small_constant
from onnxce.loss import Loss
from onnxce.rewrites import Match, Replacement
from onnxce.rewrites.losses import configuration_in, lowered
from onnxce.rewrites.operators import checked_axis, reduced_axes, wide
from onnxce.targets import Target


class LowerSoftmax:
    """Every LogSoftmax, and each Softmax that is unsafe on the target."""

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        is_unsafe = is_standard(node, "Softmax") and not _is_safe(node, opset_of(model), target)
        return Match([node]) if is_unsafe or is_standard(node, "LogSoftmax") else None

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        """Its record lets `attach` and `eval` still find the logits."""
        node = match.node
        record = {"activation": node.op_type, "scores": operand(node).name, "result": node.outputs[0].name}
        values, shape = _distribution(op, model, node, "softmax" if node.op_type == "Softmax" else "log_prob")
        return Replacement(values, {**record, "axis": class_axis(node, op.opset), **shape})


def _is_safe(node: ir.Node, opset: int, target: Target) -> bool:
    scores = operand(node)
    if not target.supports("Softmax", None if scores.dtype is None else dtype_of(scores)):
        return False
    is_half = target.precision == "float16" or scores.dtype is None or dtype_of(scores) in HALF_TYPES
    if not (is_half and target.longest_softmax):
        return True
    sizes = shape_of(scores)[checked_axis(first_axis(node, opset), scores) :] if scores.shape else [None]
    length = math.prod(fixed(size) or math.inf for size in sizes[: 1 if opset >= 13 else None])
    if length == math.inf and has_static_classes_only(target):
        found = f"on target {target.name!r} it is right up to a length of {target.longest_softmax:,}"
        remedy = "Fix the sizes with --dim to have longer ones replaced"
        note("softmax_stays", f"a Softmax over an axis of unknown length stays; {found}. {remedy}")
        return True
    return length <= target.longest_softmax


def _distribution(op: Ops, model: ir.Model, activation: ir.Node, output: str) -> Replacement:
    """`softmax` or `log_prob` over the classes of a Softmax or LogSoftmax node."""
    scores = operand(activation)
    shape, axis = shape_of(scores), checked_axis(first_axis(activation, op.opset), scores)
    if len(shape) > 1 and (op.opset >= 13 or set(shape[axis + 1 :]) <= {1}):
        return Replacement(lowered(op, model, Loss(axis=axis), scores, [output], {}))
    matrix = op.Flatten(scores, axis=axis, name="matrix")
    (flat,) = lowered(op, model, Loss(), matrix, [output], {})
    sizes = [fixed(size) or -1 for size in shape]
    result = op.Reshape(flat, sizes if sizes.count(-1) <= 1 else op.Shape(scores), name="unflattened")
    return Replacement([declare(result, dtype_of(scores), shape)], {"shape": shape_of(matrix)})


class LogOfProbability:
    """The Log of a Softmax, a Sigmoid or 1 - Sigmoid. After an underflow it is infinite, or on QNN a plausible -7.6."""

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        if not is_standard(node, "Log"):
            return None
        source, steps = way_back(operand(node))
        if (subtracted := _subtracted_from_one(source)) is not None:
            source, before = way_back(subtracted)
            steps = before + steps
        earlier = source.producer()
        if not (is_standard(earlier, "Sigmoid") or (is_standard(earlier, "Softmax") and subtracted is None)):
            return None
        scores, result = operand(earlier), node.outputs[0]
        if scores.shape is None and not steps:  # As after an operator that ONNX does not know.
            scores.type, scores.shape = scores.type or result.type, result.shape
        if scores.shape is not None:
            return Match([earlier, node], (steps, subtracted is None))
        has_float16 = any(each.dtype == ir.DataType.FLOAT16 for each in (scores, result, *model.graph.outputs))
        found = f"the Log of a {earlier.op_type} is wrong for small probabilities in float16, and cannot be replaced"
        message = f"{found}, because the shape of {scores.name!r} is unknown; add it to the value_info"
        report(Finding("log_stays", "wrong" if has_float16 or target.precision == "float16" else "note", message))
        return None

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        earlier, (steps, is_of_yes) = match.nodes[0], match.found
        if earlier.op_type == "Softmax":
            (logarithm,), record = _distribution(op, model, earlier, "log_prob")
        else:
            cost = Sigmoid(op, wide(op, operand(earlier))).cost(is_of_yes)
            logarithm, record = op.Neg(cost, name="log_sigmoid"), {}
        assert logarithm is not None
        return Replacement([rearranged(op, logarithm, steps)], record)


def _subtracted_from_one(value: ir.Value) -> ir.Value | None:
    """The `p` of `1 - p`, which exporters also write as `-p + 1`."""
    node = value.producer()
    if not is_standard(node, "Sub", "Add"):
        return None
    first, second = operand(node), operand(node, 1)
    pairs = [(first, second)]
    if node.op_type == "Add":
        makers = ((first, second.producer()), (second, first.producer()))
        pairs = [(one, operand(maker)) for one, maker in makers if is_standard(maker, "Neg")]
    for one, rest in pairs:
        constant = small_constant(one)
        keeps_rank = constant is not None and len(constant.shape) <= len(rest.shape or ())
        if constant is not None and keeps_rank and constant.numpy().ravel().tolist() == [1]:
            return rest
    return None


class LowerLogSumExp:
    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        return Match([node]) if is_standard(node, "ReduceLogSumExp") else None

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        node, values = match.node, operand(match.node)
        axes = reduced_axes(node, may_have_none=True)
        for axis in axes:
            values = _log_sum_exp(op, model, values, axis)
        if axes and not node.attributes.get_int("keepdims", 1):
            values = op.Squeeze(values, axes=axes)
        return Replacement([values])


def _log_sum_exp(op: Ops, model: ir.Model, values: ir.Value, axis: int) -> ir.Value:
    """In the working type. The axis is kept."""
    if len(shape_of(values)) == 1:
        return op.Squeeze(_log_sum_exp(op, model, op.Unsqueeze(values, axes=[0]), 1), axes=[0])
    config = configuration_in(op, model, Loss(axis=axis, keepdims=True, reduction="none"), values, ["loss"])
    layout = Layout(op, config, values)
    terms = Primitive(op, config, layout.enter(scores_of(op, config, model, values, None)), layout.axis, None)
    total = op.Where(is_finite(op, terms.peak), op.Add(terms.peak, terms.log_sum), terms.peak, name="log_sum_exp")
    return declare(layout.leave_positions(total), config.working_dtype, config.output("loss")[1])
