"""The rules that move values about by other operators: simpler gathers, fewer axes, and no broadcasting."""

import math

import numpy as np
import onnx_ir as ir

from onnxce.exporters.ops import Ops
from onnxce.graph.builder import is_standard, operand
from onnxce.rewrites import Match, Replacement
from onnxce.rewrites.remedy import Remedy, is_static, repeated, sizes_of
from onnxce.targets import Target

_BROADCASTING = ("Add", "And", "Div", "Equal", "Greater", "Less", "Max", "Min", "Mul", "Or", "Sub", "Where")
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


class FewerAxes(Remedy):
    """As where an image is cut into windows or patches."""

    name, does = "fewer_axes", "a Transpose of many axes between two Reshapes becomes Transposes of four"

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        if not (is_standard(node, "Reshape") and is_standard(transpose := operand(node).producer(), "Transpose")):
            return None
        split = operand(transpose)
        if not (is_standard(first := split.producer(), "Reshape") and is_static(split, node.outputs[0])):
            return None
        return Match([first, transpose, node]) if len(sizes_of(split)) > _SURE_RANK else None

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        first, transpose, last = match.nodes
        values, sizes = operand(first), sizes_of(operand(transpose))
        order = list(range(len(sizes)))
        for place, axis in enumerate(transpose.attributes.get_ints("perm", order[::-1])):
            now = order.index(axis)
            groups = order[:place], order[place:now], [axis], order[now + 1 :]
            shape = [math.prod(sizes[each] for each in group) for group in groups]
            if shape[1] > 1 and shape[2] > 1:
                values = op.Transpose(op.Reshape(values, shape), perm=[0, 2, 1, 3])
            order.insert(place, order.pop(now))
        return Replacement([op.Reshape(values, sizes_of(last.outputs[0]))])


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
