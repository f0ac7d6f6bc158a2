"""The rules that give a formula, written out by hand, a form that is stable in float16."""

import math

import onnx_ir as ir

from onnxce.dtypes import smallest
from onnxce.exporters.ops import Ops
from onnxce.graph.builder import is_standard, operand
from onnxce.rewrites import Match, Replacement
from onnxce.rewrites.operators import reduced_axes
from onnxce.rewrites.remedy import Remedy, is_static, repeated
from onnxce.targets import Target


class _Pattern(Remedy):
    def _number(self, value: ir.Value | None) -> float | None:
        array = self.measured.constant(value)
        return float(array.item()) if array is not None and array.size == 1 else None

    def _plus_number(self, value: ir.Value) -> tuple[ir.Value, float]:
        """The value as another, plus a constant that may be 0."""
        if is_standard(node := value.producer(), "Add"):
            for first, second in (0, 1), (1, 0):
                if (number := self._number(node.inputs[second])) is not None:
                    return operand(node, first), number
        return value, 0.0


class NormByLargest(_Pattern):
    """`sqrt(mean(x²) + ε)`, where the rows differ in size by more than any one scale allows."""

    name, does = "norm_by_largest", "a norm divides each row by its largest value before it squares it"

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        if not is_standard(node, "Sqrt"):
            return None
        total, epsilon = self._plus_number(operand(node))
        if not (is_standard(mean := total.producer(), "ReduceMean", "ReduceSum") and is_static(mean.inputs[0])):
            return None
        square = operand(mean).producer()
        is_square = is_standard(square, "Pow") and self._number(square.inputs[1]) == 2
        is_square |= is_standard(square, "Mul") and square.inputs[0] is square.inputs[1]
        keeps_axes = mean.attributes.get_int("keepdims", 1)
        return Match([square, mean, node], epsilon) if square and is_square and keeps_axes and epsilon >= 0 else None

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        (square, mean, _), floor = match.nodes, math.sqrt(match.found)
        largest = op.ReduceMax(op.Abs(x := operand(square)), axes=reduced_axes(mean))
        largest = op.Max(largest, max(floor, smallest("float16")), name="largest")
        unit, least = op.Div(x, largest), op.Div(floor, largest)
        total = op.Add(repeated(op, mean, [op.Mul(unit, unit), *mean.inputs[1:]]), op.Mul(least, least))
        return Replacement([op.Mul(op.Sqrt(total), largest)])


class StableExp(_Pattern):
    name, does = "stable_exp", "a softplus, softmax or log-sum-exp that is written with Exp gets a stable form"

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        if not is_standard(node, "Log", "Div"):
            return None
        inner, added = self._plus_number(operand(node, len(node.inputs) - 1))
        if is_standard(node, "Log") and added == 1 and is_standard(exp := inner.producer(), "Exp"):
            return Match([exp, node])
        if added or not (is_standard(total := inner.producer(), "ReduceSum") and is_static(total.inputs[0])):
            return None
        is_softmax = node.inputs[0] is total.inputs[0] and total.attributes.get_int("keepdims", 1) == 1
        is_exp = is_standard(exp := operand(total).producer(), "Exp")
        return Match([exp, total, node]) if exp and is_exp and (node.op_type == "Log" or is_softmax) else None

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        x, total = operand(match.nodes[0]), match.nodes[1]
        if total is match.node:
            return Replacement([op.Softplus(x)])
        axes, keepdims = reduced_axes(total), total.attributes.get_int("keepdims", 1)
        if match.node.op_type == "Log":
            return Replacement([op.ReduceLogSumExp(x, axes=axes, keepdims=keepdims)])
        raised = op.exp(op.Sub(x, op.ReduceMax(x, axes=axes)), "raised")
        return Replacement([op.Div(raised, op.ReduceSum(raised, axes=axes))])
