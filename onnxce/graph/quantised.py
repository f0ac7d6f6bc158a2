"""Inputs and outputs that are quantised integers."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxce.dtypes import Array
from onnxce.graph.builder import Builder, fed_inputs, opset_of
from onnxce.graph.host import origin, readers_of

_TYPES = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)
# Which of an operator's inputs is the scale of its result. The zero point follows it.
_SCALE_INPUT = {
    "QLinearConcat": 0,
    "QuantizeLinear": 1,
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearSigmoid", "QLinearSoftmax"), 3),
    **dict.fromkeys(("QLinearAdd", "QLinearConv", "QLinearMatMul", "QLinearMul"), 6),
    "QGemm": 7,
}


class Grid(NamedTuple):
    """The integer `q` stands for `(q - zero_point) · scale`."""

    scale: Array
    zero_point: Array

    def steps(self, real: Array) -> Array:
        """As QuantizeLinear rounds them, before it clips them to its type."""
        return np.asarray(np.rint(real.astype(np.float32) / self.scale) + self.zero_point)


def input_grids(model: ir.Model) -> dict[str, Grid]:
    """Of the inputs that the model reads as quantised numbers."""
    inputs = [value for value in fed_inputs(model.graph) if value.dtype in _TYPES]
    grids = {}
    for value in inputs:
        for node in readers_of(value):
            is_reader = node.op_type in ("DequantizeLinear", "QGemm") or node.op_type.startswith("QLinear")
            tensors = [ir.convenience.get_const_tensor(each) for each in node.inputs[1:3] if each and is_reader]
            numbers = [each.numpy().astype(np.float32) for each in tensors if each is not None]
            if not numbers or len(numbers) < len(tensors):
                continue
            if numbers[0].size > 1:  # One for each place along an axis.
                if node.inputs[0] is not value or numbers[0].ndim > 1 or value.shape is None:
                    continue
                later = len(value.shape) - 1 - node.attributes.get_int("axis", 1) % len(value.shape)
                numbers = [each.reshape(-1, *[1] * later) for each in numbers]
            grids[str(value.name)] = Grid(*[*numbers, np.zeros((), np.float32)][:2])
    return grids


def dequantised(model: ir.Model, value: ir.Value) -> ir.Value | None:
    """Add the node that gives the real numbers behind these integers, if the model holds their scale."""
    maker = origin(model, value, _SCALE_INPUT) if value.dtype in _TYPES else None
    if maker is None or maker.graph is not model.graph:
        return None
    scale, *zero_point = maker.inputs[_SCALE_INPUT[maker.op_type] :][:2]
    attributes = {name: maker.attributes[name] for name in ("axis", "block_size") if name in maker.attributes}
    is_quantiser = maker.op_type == "QuantizeLinear"
    is_per_axis = scale is not None and any(size != 1 for size in scale.shape or ())
    if scale is None or (is_per_axis and not (is_quantiser and maker is value.producer())):
        return None
    name = Builder(model.graph, opset_of(model)).unique(f"{value.name}/dequantised")
    real = ir.Value(name=name, type=ir.TensorType(scale.dtype or ir.DataType.FLOAT), shape=value.shape)
    inputs, domain = [value, scale, *zero_point], maker.domain if is_quantiser else ""
    attributes = attributes if is_per_axis else {}
    model.graph.append(ir.node("DequantizeLinear", inputs, attributes, domain=domain, outputs=[real], name=name))
    return real
