"""Outputs that are quantised integers."""

import onnx_ir as ir

from onnxce.graph.builder import Builder
from onnxce.graph.host import origin
from onnxce.graph.model_files import opset_of

_TYPES = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)
# Which of an operator's inputs is the scale of its result. The zero point follows it.
_SCALE_INPUT = {
    "QLinearConcat": 0,
    "QuantizeLinear": 1,
    **dict.fromkeys(("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearSigmoid", "QLinearSoftmax"), 3),
    **dict.fromkeys(("QLinearAdd", "QLinearConv", "QLinearMatMul", "QLinearMul"), 6),
    "QGemm": 7,
}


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
    model.graph.append(
        ir.node("DequantizeLinear", inputs, attributes if is_per_axis else {}, domain=domain, outputs=[real], name=name)
    )
    return real
