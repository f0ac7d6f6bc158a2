"""The rules for values that float16 cannot hold."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxce.dtypes import Array, is_float, largest
from onnxce.exporters.ops import Ops
from onnxce.graph.activations import first_axis
from onnxce.graph.builder import dtype_of, is_standard, operand
from onnxce.graph.host import REARRANGING, is_used
from onnxce.rewrites import Match, Replacement
from onnxce.rewrites.remedy import Measurements, Remedy, holds_floats, repeated, sizes_of
from onnxce.targets import Target

# A tensor's peak is brought between these. The top is a quarter of float16's range, for data that was not measured.
TOP, _BOTTOM = 2.0**14, 2.0**-10
_LONGEST_STEP = 14  # So that float16 holds the factor itself.
_MOST_COPIED_BYTES = 2**20
_LARGEST_MASK = 2.0**26  # A larger one would count as no number, and not be rescaled.
_SATURATED = 64.0  # Beyond it, Tanh and its like are flat, and a Softmax gives 0.

# f(s·x) = s·f(x), in the first operand or in all of them.
_LINEAR_IN_FIRST = (
    *("Abs", "AveragePool", "Cast", "CumSum", "Expand", "Gather", "GlobalAveragePool", "GlobalMaxPool", "Identity"),
    *("LeakyRelu", "MaxPool", "Neg", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Relu", "Tile", *REARRANGING),
)
_LINEAR_IN_ALL = ("Add", "Clip", "Concat", "Max", "Min", "Sub", "Sum", "Where")
_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "Mul")
_POWERS: dict[str, Sequence[float]] = {"Div": [1, -1], "Reciprocal": [-1], "Sqrt": [0.5]}
_POWERS |= dict.fromkeys(_PRODUCTS, (1, 1))
_NORMS = ("InstanceNormalization", "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")


def lacks_room(measured: Measurements, value: ir.Value | None) -> bool:
    """Whether it is too near an end of float16's range. A tiny constant only matters as a factor."""
    if value is None or not holds_floats(value) or not (peak := measured.peak(value)) > 0 or _BOTTOM <= peak <= TOP:
        return False
    is_factor = all(node.op_type in _POWERS and place < 2 for node, place in value.uses())
    return peak > TOP or is_factor or not measured.is_constant(value)


class SmallerMask(Remedy):
    name, does = "smaller_mask", "a mask's constant becomes just large enough for the scores that it hides"
    exact, spans_nodes = False, True

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        if not is_standard(node, "Add", "Mul", "Where", "Expand", "Max"):
            return None
        arrays = {value: self.measured.constant(value) for value in node.inputs if value and value.dtype}
        masks = {value: each for value, each in arrays.items() if each is not None and _masked(each).any()}
        return Match([node], masks) if masks else None

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        size = 2.0 ** math.ceil(math.log2(8 * max(self._hidden_peaks(match), default=0) + _SATURATED))
        smaller = {}
        for value, array in match.found.items():  # One that is still too large is rescaled with its scores.
            own = min(size, TOP) if array.dtype == np.float16 or size <= 4 * TOP else min(size, _LARGEST_MASK)
            smaller[value] = op.constant(np.where(_masked(array), -own, array), dtype_of(value), "mask")
        return Replacement([repeated(op, match.node, [smaller.get(value, value) for value in match.node.inputs])])

    def _hidden_peaks(self, match: Match) -> Iterator[float]:
        """Of all that meets the mask. What becomes of an output is unknown, so it gets the largest mask."""
        nodes, masked = [match.node], set(match.found)
        for node in nodes:
            masked.update(node.outputs)
            for value in node.outputs:
                if self.measured.has_mask(value) or self.measured.peak(value) > TOP:
                    yield TOP / 8 * value.is_graph_output()
                    nodes += [user for user in value.consumers() if user not in nodes]
        met = (value for node in nodes for value in node.inputs if value and holds_floats(value))
        yield from (self.measured.peak(value) for value in met if value not in masked)


def _masked(array: Array) -> Array:
    return np.asarray(array <= -largest("float16")) if is_float(array.dtype) else np.zeros(1, bool)


class _Scaled(NamedTuple):
    """`value` times 2 to the `exponent` is the tensor that it stands for."""

    value: ir.Value
    exponent: int


@dataclass
class Rescale(Remedy):
    """Each tensor that lacks room is computed divided by a power of two, which later nodes carry on or cancel.

    That serves a norm's squares, products, sums and a residual stream alike. A match is a node where it ends.
    """

    name, does = "rescale", "values beyond float16's range are scaled by powers of two"
    spans_nodes = True

    _scaled: dict[ir.Value, _Scaled] = field(default_factory=dict)

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        result = node.outputs[0]
        if any(map(is_used, node.outputs[1:])) or not any(lacks_room(self.measured, each) for each in node.inputs):
            return None
        if self._is_scaled(result) and not result.is_graph_output():
            return None
        nodes = [node]
        for later in nodes:
            makers = (each.producer() for each in later.inputs if each and self._is_scaled(each))
            nodes += [maker for maker in dict.fromkeys(makers) if maker is not None and maker not in nodes]
        return Match(sorted(nodes, key={each: place for place, each in enumerate(model.graph)}.__getitem__))

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        *earlier, node = match.nodes
        for each in (each for each in earlier if each.outputs[0] not in self._scaled):
            self._scaled[each.outputs[0]] = self._carried(op.before(each), each)
        if self._is_homogeneous(node):
            return Replacement([_moved(op, self._carried(op, node), 0)])
        inputs, (first, exponent) = list(node.inputs), self._own(op, operand(node))
        attributes = {}
        if node.op_type in _NORMS:
            inputs[0], attributes["epsilon"] = first, node.attributes.get_float("epsilon", 1e-5) / 4.0**exponent
        elif is_standard(node, "Log"):
            return Replacement([op.Add(op.Log(first), exponent * math.log(2))])
        elif is_standard(node, "Softmax", "Tanh", "Sigmoid", "Erf") and exponent > 0:
            if node.op_type == "Softmax":
                axis, rank = first_axis(node, op.opset) % len(sizes_of(first)), len(sizes_of(first))
                first = op.Sub(first, op.ReduceMax(first, axes=[axis] if op.opset >= 13 else list(range(axis, rank))))
            reach = _SATURATED / 2**exponent
            inputs[0] = _moved(op, _Scaled(op.Clip(first, min=-reach, max=reach), exponent), 0)
        else:
            inputs = [self._at(op, each, 0) if each and self._is_scaled(each) else each for each in inputs]
        return Replacement([repeated(op, node, inputs, **attributes)])

    def _is_scaled(self, value: ir.Value) -> bool:
        """Whether the nodes that compute it are."""
        node = value.producer()
        is_computed = node is not None and lacks_room(self.measured, value) and not self.measured.is_constant(value)
        return is_computed and node is not None and self._is_homogeneous(node)

    def _is_homogeneous(self, node: ir.Node) -> bool:
        result, is_linear = node.outputs[0], is_standard(node, *_LINEAR_IN_FIRST, *_LINEAR_IN_ALL)
        return holds_floats(result) and len(node.outputs) == 1 and bool(is_linear or self._powers(node))

    def _powers(self, node: ir.Node) -> dict[ir.Value, float]:
        """The result is a product of its first operands to these powers. A further operand is added."""
        powers = _POWERS.get(node.op_type, ()) if is_standard(node) else ()
        if node.op_type == "Einsum" and len(node.inputs) != 2:
            return {}
        if is_standard(node, "Pow") and (power := self.measured.constant(node.inputs[1])) is not None:
            powers = [power.item()] if power.size == 1 and (2 * power.item()) % 1 == 0 else []
        summed: dict[ir.Value, float] = defaultdict(float)
        for place, each in enumerate(powers):
            summed[operand(node, place)] += each
        return summed if all(summed.values()) else {}

    def _carried(self, op: Ops, node: ir.Node) -> _Scaled:
        """The node on scaled operands."""
        result, powers = node.outputs[0], self._powers(node)
        scaled: list[int | None]  # The exponent of each operand.
        if powers:
            exponents = {value: self._own(op, value).exponent for value in powers}
            natural = sum(powers[value] * exponents[value] for value in powers)
            change = self._fitting(result, math.ceil(natural)) - natural
            # The largest operand can best be made smaller, and the smallest larger.
            sizes = {value: self.measured.peak(value) / 2.0 ** exponents[value] for value in powers}
            chosen = max(powers, key=lambda value: (powers[value] > 0, sizes[value] * change))
            step = change / powers[chosen]
            exponents[chosen] += int(math.copysign(math.ceil(abs(step)), step))
            exponents[chosen] += powers[chosen] * exponents[chosen] % 1 > 0  # A root needs an even exponent.
            exponent = round(sum(powers[value] * exponents[value] for value in powers))
            scaled = [exponents[operand(node, place)] for place in range(len(_POWERS.get(node.op_type, [1])))]
            scaled += [exponent] if node.op_type in _PRODUCTS else []
        else:
            data = node.inputs[: None if node.op_type in _LINEAR_IN_ALL else 1]
            floats = [each for each in data if each and holds_floats(each)]
            exponent = self._fitting(result, max((self._own(op, each).exponent for each in floats), default=0))
            exponent = max([exponent, *(_least_exponent(self.measured.peak(each)) for each in floats)]) if floats else 0
            scaled = [exponent if each in floats else None for each in data]
        inputs = list(node.inputs)
        for place, (value, own) in enumerate(zip(inputs, scaled, strict=False)):
            if value is not None and own is not None:
                inputs[place] = self._at(op, value, own)
        return _Scaled(repeated(op, node, inputs), exponent)

    def _fitting(self, value: ir.Value, exponent: int) -> int:
        """The nearest at which the tensor neither overflows, nor is made so small that it loses digits."""
        if not (peak := self.measured.peak(value)):
            return exponent
        most = math.floor(math.log2(peak)) if peak < _BOTTOM else max(math.floor(math.log2(peak)), 0)
        return max(min(exponent, most), _least_exponent(peak))

    def _own(self, op: Ops, value: ir.Value) -> _Scaled:
        if self.measured.is_constant(value) and lacks_room(self.measured, value):
            exponent = self._fitting(value, 0)
            return _Scaled(self._at(op, value, exponent), exponent)
        return self._scaled.get(value, _Scaled(value, 0))

    def _at(self, op: Ops, value: ir.Value, exponent: int) -> ir.Value:
        array = self.measured.constant(value) if exponent else None
        # A large weight stays in its file, and ONNX Runtime folds the factor in.
        if array is not None and array.nbytes <= _MOST_COPIED_BYTES:
            return op.constant(np.ldexp(array, -exponent), dtype_of(value), "scaled")
        return _moved(op, self._scaled.get(value, _Scaled(value, 0)), exponent)


def _least_exponent(peak: float) -> int:
    return math.ceil(math.log2(peak / TOP)) if peak else -(2**10)


def _moved(op: Ops, scaled: _Scaled, exponent: int) -> ir.Value:
    value, left = scaled.value, scaled.exponent - exponent
    while left:
        step = max(min(left, _LONGEST_STEP), -_LONGEST_STEP)
        value, left = op.Mul(value, 2.0**step, name="scaled"), left - step
    return value
