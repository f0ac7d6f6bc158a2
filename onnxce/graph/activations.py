"""What a model's last nodes show of its scores: the Softmax, LogSoftmax or Sigmoid that made them, or linear layers."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxce.graph.builder import Builder, fixed, is_standard, operand, opset_of, shape_of
from onnxce.graph.host import REARRANGING, origin
from onnxce.graph.own_loss import LoweringRecord
from onnxce.loss import Shape

GIVES = {"Softmax": "probs", "Sigmoid": "probs", "LogSoftmax": "log_probs"}
_MATRIX_PRODUCTS = ("FusedMatMul", "Gemm", "MatMul", "MatMulInteger", "MatMulNBits", "QGemm", "QLinearMatMul")
_LINEAR = (*_MATRIX_PRODUCTS, "Conv", "ConvInteger", "ConvTranspose", "QLinearConv")
_SQUASHING = ("Clip", "Exp", "HardSigmoid", "LpNormalization", "Normalizer", "QLinearSoftmax", "Sigmoid", "Softmax")
_OF_SIZES = ("DynamicQuantizeLinear", "Shape", "Size")  # They give a scale or a shape, not the scores.


class Activation(NamedTuple):
    """`steps` lead from its result to the tensor in question. `axis` is where its classes end up, if on one axis."""

    op_type: str
    logits: ir.Value
    axis: int | None
    steps: Sequence[ir.Node]


def activation_behind(model: ir.Model, value: ir.Value) -> Activation | None:
    """It may be a node, or one that `lower` has replaced."""
    record = LoweringRecord.of(model.metadata_props)
    replaced = {each["result"]: each for each in (record.replaced if record else ()) if "activation" in each}
    source, steps = way_back(value, stop=replaced)
    if entry := replaced.get(source.name):
        values = (*model.graph.inputs, *(each for node in model.graph for each in node.outputs))
        logits = next((each for each in values if each.name == entry["scores"]), None)
        op_type, axis = entry["activation"], entry["axis"]
    elif is_standard(node := source.producer(), *GIVES):
        logits, op_type = operand(node), node.op_type
        axis = None if op_type == "Sigmoid" else class_axis(node, opset_of(model))
    else:
        return None
    for step in steps:
        axis = None if axis is None else _axis_after(step, axis)
    return None if logits is None else Activation(op_type, logits, axis, steps)


def way_back(value: ir.Value, stop: Collection[str | None] = ()) -> tuple[ir.Value, list[ir.Node]]:
    """The tensor that this one was rearranged from, and the steps. Copies and floating-point casts do not count."""
    steps: list[ir.Node] = []
    while value.name not in stop and is_standard(node := value.producer(), "Cast", "Identity", *REARRANGING):
        source = operand(node)
        are_floats = all(each.dtype and each.dtype.is_floating_point() for each in (source, value))
        if node.op_type == "Cast" and not are_floats:
            break
        if node.op_type in REARRANGING:
            steps.insert(0, node)
        value = source
    return value, steps


def rearranged(op: Builder, value: ir.Value, steps: Sequence[ir.Node]) -> ir.Value:
    """Another tensor, taken through the same steps."""
    for step in steps:
        value, kind = op.replay(step, [value, *step.inputs[1:]]), value.type
        value.type, value.shape = kind, step.outputs[0].shape
    return value


def first_axis(node: ir.Node, opset: int) -> int:
    """Before opset 13, Softmax and LogSoftmax work on this axis and all later ones together."""
    return int(node.attributes.get_int("axis", -1 if opset >= 13 else 1))


def class_axis(node: ir.Node, opset: int) -> int | None:
    """Counted from the back. None where a Softmax or LogSoftmax may work on several axes."""
    axis, known = first_axis(node, opset), next((each for each in (operand(node), *node.outputs) if each.shape), None)
    if known is None:
        return axis if axis == -1 or (axis < 0 and opset >= 13) else None
    shape = shape_of(known)
    axis %= len(shape)
    return axis - len(shape) if opset >= 13 or set(shape[axis + 1 :]) <= {1} else None


def _axis_after(step: ir.Node, axis: int) -> int | None:
    """Where a step leaves an axis whole. Both count from the back."""
    if not (operand(step).shape and step.outputs[0].shape):
        return None
    before, after = shape_of(operand(step)), shape_of(step.outputs[0])
    if step.op_type == "Transpose":
        order = list(step.attributes.get_ints("perm", range(len(before))[::-1]))
        return order.index(axis + len(before)) - len(before)
    if step.op_type == "Slice":
        return axis if before[axis] is not None and before[axis] == after[axis] else None
    same = (each for each in range(-len(after), 0) if after[each] == before[axis] and after[each] is not None)
    return next((each for each in same if _stride(after, each) == _stride(before, axis)), None)


def _stride(shape: Shape, axis: int) -> tuple[int, list[object]]:
    later = shape[axis:][1:]
    return math.prod(fixed(size) or 1 for size in later), [size or object() for size in later if not fixed(size)]


class Tail(NamedTuple):
    """The nodes after the model's last linear layers.

    It `is_linear` if the scores come from such layers alone, and so are no probabilities. It `squashes` if it has a
    node that could make probabilities. `classes_are_last` says that a matrix product has put them on the last axis.
    """

    is_linear: bool
    squashes: bool
    classes_are_last: bool


def tail_of(model: ir.Model, scores: ir.Value) -> Tail:
    operators, has_input, seen, waiting = set[str](), False, set[ir.Value](), [scores]
    while waiting:
        if (value := waiting.pop()) in seen:
            continue
        seen.add(value)
        if (node := value.producer()) is None:
            has_input |= not value.is_initializer()
            continue
        divides = node.op_type == "Div" and node.inputs[1] and ir.convenience.get_const_tensor(node.inputs[1]) is None
        operators.add("Normalizer" if divides else node.op_type)
        # A product of probabilities may only merge classes.
        is_layer = node.op_type in _LINEAR and origin(model, node.inputs[0], ["Softmax"]) is None
        if not (is_layer or node.op_type in _OF_SIZES):
            waiting += filter(None, node.inputs)
    squashes = not operators.isdisjoint(_SQUASHING)
    are_last = not operators.isdisjoint(_MATRIX_PRODUCTS) and "Transpose" not in operators
    return Tail(not (squashes or has_input), squashes, are_last)
