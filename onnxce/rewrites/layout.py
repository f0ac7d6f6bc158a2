"""The rules that move values about by other operators: simpler gathers, fewer axes, and no broadcasting."""

import math
from itertools import groupby

import numpy as np
import onnx_ir as ir

from onnxce.exporters.ops import Ops
from onnxce.graph.builder import is_standard, operand
from onnxce.rewrites import Match, Replacement
from onnxce.rewrites.operators import reduced_axes
from onnxce.rewrites.remedy import Remedy, is_static, repeated, sizes_of
from onnxce.targets import Target

_BROADCASTING = ("Add", "And", "Div", "Equal", "Greater", "Less", "Max", "Min", "Mul", "Or", "Sub", "Where")
_REDUCING = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")
_ELEMENTWISE = ("Abs", "Exp", "Neg", "Relu", "Sigmoid", "Sqrt", "Tanh")
_SURE_RANK = 4
_MOST_FOLDED_BYTES = 2**28


class FoldConstant(Remedy):
    name, does = "fold_constant", "a constant is computed once, and stored"

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        arrays = [self.measured.constant(value) for value in node.outputs]
        is_small = all(each is not None and each.nbytes <= _MOST_FOLDED_BYTES for each in arrays)
        return Match([node], arrays) if is_small and node.op_type != "Constant" else None

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        return Replacement([op.constant(array, array.dtype.name, "folded") for array in match.found])


class PlainGather(Remedy):
    """transformers reads its attention mask with a GatherND that is only a Reshape."""

    name, does = "plain_gather", "a gather with constant indices becomes a Reshape, or a Gather along one axis"

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        is_along_first = not (node.attributes.get_int("batch_dims") or node.attributes.get_int("axis"))
        if not (is_standard(node, "Gather", "GatherND") and is_along_first and is_static(node.inputs[0])):
            return None
        if (indices := self.measured.constant(node.inputs[1])) is None:
            return None
        indices = indices if node.op_type == "GatherND" else indices[..., None]
        outer = sizes_of(operand(node))[: indices.shape[-1]]
        rows = np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), outer, mode="wrap")
        keeps_order = np.array_equal(np.ravel(rows), np.arange(math.prod(outer)))
        return Match([node], (len(outer), rows, keeps_order)) if keeps_order or node.op_type == "GatherND" else None

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        data, (depth, rows, keeps_order) = operand(match.node), match.found
        inner = sizes_of(data)[depth:]
        if not keeps_order:
            data = op.Gather(op.Reshape(data, [-1, *inner]), op.constant(np.ravel(rows), "int64", "rows"))
        return Replacement([op.Reshape(data, op.constant([*np.shape(rows), *inner], "int64", "shape"))])


class PositiveIndices(Remedy):
    name, does = "positive_indices", "a gather's negative indices are counted from the start"

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        if not (is_standard(node, "Gather", "GatherElements") and is_static(node.inputs[0])):
            return None
        indices = self.measured.constant(node.inputs[1])
        return Match([node]) if indices is None or (indices < 0).any() else None

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        node, indices = match.node, op.cast(operand(match.node, 1), "int32")
        length = sizes_of(operand(node))[node.attributes.get_int("axis", 0)]
        positive = op.Where(op.Less(indices, 0), op.Add(indices, length), indices)
        return Replacement([repeated(op, node, [operand(node), positive])])


class FewerAxes(Remedy):
    """As where an image is cut into windows. Between two such nodes, ONNX Runtime merges the Reshapes that meet."""

    name, does = "fewer_axes", "a node on many axes works on fewer, between Reshapes"

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        inner = _before_reshapes(operand(node)).producer() if is_standard(node, "Reshape") else node
        if not is_standard(inner, "Transpose", *_BROADCASTING, *_REDUCING, *_ELEMENTWISE):
            return None
        if not is_static(*inner.inputs, *inner.outputs, *node.outputs):
            return None
        rank = max(len(sizes_of(value)) for value in (operand(inner), *inner.outputs))
        return Match(list(dict.fromkeys([inner, node])), rank) if rank > _SURE_RANK else None

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        inner = match.nodes[0]
        result = _transposed(op, inner) if inner.op_type == "Transpose" else _on_merged_axes(op, inner, match.found)
        return Replacement([_reshaped(op, result, sizes_of(match.node.outputs[0]))])


def _before_reshapes(value: ir.Value) -> ir.Value:
    while is_standard(node := value.producer(), "Reshape"):
        value = operand(node)
    return value


def _reshaped(op: Ops, value: ir.Value, shape: list[int]) -> ir.Value:
    return op.Reshape(_before_reshapes(value), op.constant(shape, "int64", "shape"))


def _transposed(op: Ops, node: ir.Node) -> ir.Value:
    """One axis at a time."""
    values, sizes = operand(node), sizes_of(operand(node))
    order = list(range(len(sizes)))
    for place, axis in enumerate(node.attributes.get_ints("perm", order[::-1])):
        now = order.index(axis)
        groups = order[:place], order[place:now], [axis], order[now + 1 :]
        shape = [math.prod(sizes[each] for each in group) for group in groups]
        if shape[1] > 1 and shape[2] > 1:
            values = op.Transpose(_reshaped(op, values, shape), perm=[0, 2, 1, 3])
        order.insert(place, order.pop(now))
    return values


def _on_merged_axes(op: Ops, node: ir.Node, rank: int) -> ir.Value:
    """Neighbouring axes become one where the same operands are broadcast, or all are reduced."""
    reduced = reduced_axes(node) if node.op_type in _REDUCING else []
    data = list(filter(None, node.inputs[: 1 if reduced else None]))
    shapes = [[1] * (rank - len(sizes_of(value))) + sizes_of(value) for value in data]
    roles = {axis: (axis in reduced, *(shape[axis] > 1 for shape in shapes)) for axis in range(rank)}
    groups = [list(axes) for _, axes in groupby((axis for axis in roles if any(roles[axis])), roles.get)] or [[]]
    merged = [[math.prod(shape[axis] for axis in group) for group in groups] for shape in shapes]
    inputs = [_reshaped(op, value, shape) for value, shape in zip(data, merged, strict=True)]
    axes = {"axes": [place for place, group in enumerate(groups) if group[0] in reduced]} if reduced else {}
    return op.node(node.op_type, inputs, [node.op_type], **axes)[0]


class ExpandOperand(Remedy):
    """QNN gets some broadcasts wrong, such as that of an Add before a LayerNormalization."""

    name, does = "expand_operand", "a broadcast operand is expanded to the full shape"

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        if not (is_standard(node, *_BROADCASTING) and is_static(*node.inputs, *node.outputs)):
            return None
        whole = math.prod(sizes_of(node.outputs[0]))
        narrow = [value for value in node.inputs if value is not None and 1 < math.prod(sizes_of(value)) < whole]
        return Match([node], narrow) if narrow else None

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        node, shape = match.node, sizes_of(match.node.outputs[0])
        inputs = [op.Expand(value, shape) if value in match.found else value for value in node.inputs]
        return Replacement([repeated(op, node, inputs)])
