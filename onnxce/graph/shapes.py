"""Working out the shapes inside a model, also where it computes them itself, as exported transformers do."""

import math
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from onnxce.dtypes import Array
from onnxce.errors import UnsupportedError
from onnxce.graph.builder import (
    LONGEST_SHAPE_CONSTANT,
    all_values,
    inferred_types,
    is_standard,
    operand,
    opset_of,
    shape_of,
)

_Constants = dict[ir.Value, ir.TensorProtocol]


def infer_shapes(model: ir.Model) -> None:
    """What follows from the inputs takes the place of a declaration, which may be stale."""
    for value in all_values(model.graph):
        if value.shape is not None and -1 in value.shape.dims:  # As some exporters write "unknown".
            value.shape = ir.Shape(shape_of(value))
    for is_last in (False, True):
        if is_last:  # Only ONNX's own inference enters bodies and follows symbolic sizes; only ours, all fixed ones.
            if all(each.shape is not None and each.shape.is_static() for each in all_values(model.graph) if each.name):
                return
            ShapeInferencePass(check_type=False, strict_mode=False)(model)
        tensors = {value: small_constant(value) for value in all_values(model.graph)}
        constants = {value: tensor for value, tensor in tensors.items() if tensor is not None}
        for node in model.graph.all_nodes():
            _infer(node, opset_of(model), constants)


def small_constant(value: ir.Value) -> ir.TensorProtocol | None:
    """A constant that may be a shape or a list of axes. Of external data, only integers are taken for one."""
    tensor = None if value.is_graph_input() else ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.size > LONGEST_SHAPE_CONSTANT:
        return None
    if isinstance(tensor, ir.ExternalTensor):
        return ir.tensor(tensor.numpy().copy()) if tensor.dtype == ir.DataType.INT64 else None
    return tensor


def _infer(node: ir.Node, opset: int, constants: _Constants) -> None:
    operands = [value for value in node.inputs if value is not None]
    has_body = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
    if has_body or not (is_standard(node) and onnx.defs.has(node.op_type, opset) and all(v.type for v in operands)):
        return
    try:
        inferred = inferred_types(node, opset, constants)
    except UnsupportedError:  # As PyTorch's loss with soft labels is. Its declaration stays.
        return
    for value in node.outputs:
        if (proto := inferred.get(str(value.name))) is not None:
            value.type = value.type or ir.serde.deserialize_type_proto_for_type(proto)
            value.shape = _merged(value.shape, ir.serde.deserialize_type_proto_for_shape(proto))
    result = node.outputs[0]
    if result.shape is None or result.shape.is_dynamic() or math.prod(result.shape.numpy()) > LONGEST_SHAPE_CONSTANT:
        return
    if node.op_type == "Shape":
        sizes = list(operand(node).shape or [None])[node.attributes.get_int("start") : node.attributes.get_int("end")]
        if all(isinstance(size, int) for size in sizes):
            constants[result] = ir.tensor(np.array(sizes, np.int64))
    elif operands and all(value in constants for value in operands):
        with suppress(Exception):  # ONNX's evaluator lacks some operators, and fails in ways of its own.
            constants[result] = _evaluated(node, opset, {str(each.name): constants[each].numpy() for each in operands})


def _evaluated(node: ir.Node, opset: int, inputs: dict[str, Array]) -> ir.TensorProtocol:
    from onnx.reference import ReferenceEvaluator  # Slow to import, and most models compute no shape.

    (result,) = ReferenceEvaluator(ir.serde.serialize_node(node), opsets={"": opset}).run(None, inputs)
    return ir.tensor(np.asarray(result))


def _merged(declared: ir.Shape | None, inferred: ir.Shape | None) -> ir.Shape | None:
    if declared is None or inferred is None or len(declared) != len(inferred):
        return declared if inferred is None else inferred

    def better(stated: int | ir.SymbolicDim, found: int | ir.SymbolicDim) -> int | ir.SymbolicDim:
        return found if isinstance(found, int) or (isinstance(stated, int) and found.value) else stated

    return ir.Shape(list(map(better, declared, inferred)))
