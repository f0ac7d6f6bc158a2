"""The rules that compute a node in a type that the device has, between Casts."""

from typing import ClassVar

import ml_dtypes
import onnx
import onnx_ir as ir

from onnxce.exporters.ops import Ops
from onnxce.graph.builder import dtype_of, is_standard, operand, opset_of
from onnxce.rewrites import Match, Replacement
from onnxce.rewrites.labels import type_names
from onnxce.rewrites.remedy import Remedy
from onnxce.targets import Target


class _OtherType(Remedy):
    """Indices, shapes and conditions keep their types."""

    types: ClassVar[dict[str, str]]

    def _largest_integer(self, target: Target) -> float:
        return 2**31 - 1

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        if not (is_standard(node) and onnx.defs.has(node.op_type, opset_of(model))) or node.op_type == "Cast":
            return None
        kinds, _ = type_names(node, opset_of(model))
        data = [place for place, kind in enumerate(kinds) if kind == kinds[node.op_type == "Where"]]
        given = [value for place in data if (value := node.inputs[place]) is not None]
        if not (given and given[0].dtype and dtype_of(given[0]) in self.types):
            return None
        integers = (value for value in (*given, *node.outputs) if value.dtype and value.dtype.is_integer())
        fits = all(self.measured.peak(value) <= self._largest_integer(target) for value in integers)
        return Match([node], data) if fits else None

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        node = match.node
        inputs = [
            op.cast(value, self.types[dtype_of(value)]) if place in match.found and value is not None else value
            for place, value in enumerate(node.inputs)
        ]
        return Replacement(op.node(node.op_type, inputs, [node.op_type] * len(node.outputs), **node.attributes))


class BooleansAsIntegers(_OtherType):
    name, does = "booleans_as_integers", "a node on booleans computes in int32"
    types: ClassVar = {"bool": "int32"}


class NarrowType(_OtherType):
    name, does, exact = "narrow_type", "a node computes in 32 bits in place of 64", False
    types: ClassVar = {"int64": "int32", "float64": "float32"}

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        if is_standard(node, "Cast") and is_standard(widening := operand(node).producer(), "Cast"):
            return Match([widening, node]) if dtype_of(operand(node)) in self.types else None
        return super().match(node, model, target)

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        if match.node.op_type == "Cast":
            return Replacement([op.cast(operand(match.nodes[0]), self.types[dtype_of(operand(match.node))])])
        return super().replace(match, model, op)


class IntegersAsFloats(_OtherType):
    name, does, exact = "integers_as_floats", "a node on integers or booleans computes in floats", False
    types: ClassVar = dict.fromkeys(("bool", "int32", "int64"), "float32")

    def _largest_integer(self, target: Target) -> float:
        return 2.0 ** (ml_dtypes.finfo(target.precision).nmant + 1)

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        return None if node.op_type == "Div" else super().match(node, model, target)  # It would not round.
