"""The rules that write an operator out in simpler ones."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate, pairwise

import numpy as np
import onnx
import onnx_ir as ir

from onnxce.dtypes import working_type
from onnxce.errors import UnsupportedError
from onnxce.exporters.ops import Ops
from onnxce.exporters.softmax.sigmoid import Sigmoid
from onnxce.graph.builder import dtype_of, is_standard, operand, opset_of, optional, shape_of
from onnxce.graph.host import is_used
from onnxce.graph.shapes import small_constant
from onnxce.rewrites import Match, Replacement
from onnxce.rewrites.remedy import Remedy, is_static, sizes_of
from onnxce.targets import Target

# erf x is the tanh of this odd polynomial to 4e-5, up to where both are 1.
_ERF_TERMS, _ERF_REACH = (1.12812, 0.104136, -0.0018139), 4.0
_CUBE_REACH = 10.0


def wide(op: Ops, values: ir.Value) -> ir.Value:
    """In float32, which helps on a device that has it."""
    return op.cast(values, working_type(dtype_of(values)))


def _plus(op: Ops, values: ir.Value, bias: ir.Value | None) -> ir.Value:
    return values if bias is None else op.Add(values, bias)


def _normalised(op: Ops, node: ir.Node, values: ir.Value, scale: int, bias: ir.Value | None) -> ir.Value:
    """ONNX's own function subtracts the mean's square from the mean square, which float16 cannot bear."""
    rank, values = len(sizes_of(values)), wide(op, values)
    axes = list(range(node.attributes.get_int("axis", -1) % rank, rank))
    if node.op_type in ("LayerNormalization", "SkipLayerNormalization"):
        values = op.Sub(values, op.ReduceMean(values, axes=axes), name="centred")
    epsilon = node.attributes.get_float("epsilon", 1e-12 if node.op_type.startswith("Skip") else 1e-5)
    variance = op.Add(op.ReduceMean(op.Mul(values, values, name="squares"), axes=axes), epsilon, name="variance")
    gain = operand(node, scale)
    return _plus(op, op.Mul(op.cast(op.Div(values, op.Sqrt(variance)), dtype_of(gain)), gain), bias)


def _norm(op: Ops, node: ir.Node) -> list[ir.Value]:
    return [_normalised(op, node, operand(node), 1, optional(node, 2))]


def _skip_norm(op: Ops, node: ir.Node) -> list[ir.Value | None]:
    """Its fourth output is the sum."""
    is_centred = node.op_type == "SkipLayerNormalization"
    total = _plus(op, op.Add(operand(node), operand(node, 1)), optional(node, 4 if is_centred else 3))
    return [_normalised(op, node, total, 2, optional(node, 3) if is_centred else None), None, None, total]


def _gelu(op: Ops, node: ir.Node) -> list[ir.Value]:
    x = _plus(op, operand(node), optional(node, 1))
    if node.op_type == "FastGelu" or node.attributes.get_string("approximate") == "tanh":
        near = op.Clip(x, min=-_CUBE_REACH, max=_CUBE_REACH)  # Beyond it the tanh is 1, and the cube overflows.
        step = op.Tanh(op.Mul(op.Mul(near, math.sqrt(2 / math.pi)), op.Add(op.Mul(op.Mul(near, near), 0.044715), 1.0)))
    else:
        step = op.Erf(op.Div(x, math.sqrt(2)))
    return [op.Mul(op.Mul(x, op.Add(step, 1.0)), 0.5)]


def _rotary(op: Ops, node: ir.Node) -> list[ir.Value]:
    x, positions, cosines, sines = (operand(node, place) for place in range(4))
    shape, half = sizes_of(x), sizes_of(cosines)[-1]
    if node.attributes.get_int("interleaved") or node.attributes.get_int("is_packed_batching"):
        raise UnsupportedError("it is interleaved or packed")
    if len(shape) == 3:
        heads = node.attributes.get_int("num_heads") or shape[2] // (2 * half)
        x = op.Reshape(x, [*shape[:2], heads, shape[2] // heads])
    if len(sizes_of(positions)) < 2:  # Where the positions start.
        positions = op.Add(positions, op.constant([np.arange(shape[-2])], "int64", "steps"))
    head_axis = 2 if len(shape) == 3 else 1
    cos, sin = (op.Unsqueeze(op.Gather(table, positions), axes=[head_axis]) for table in (cosines, sines))
    first, second = (op.Slice(x, [start], [start + half], [3]) for start in (0, half))
    parts = [op.Sub(op.Mul(first, cos), op.Mul(second, sin)), op.Add(op.Mul(second, cos), op.Mul(first, sin))]
    if 2 * half < (width := sizes_of(x)[3]):
        parts.append(op.Slice(x, [2 * half], [width], [3]))
    return [op.Reshape(op.Concat(*parts, axis=3), shape)]


def checked_axis(axis: int, values: ir.Value) -> int:
    rank = len(shape_of(values))
    if not -rank <= axis < rank:
        raise UnsupportedError(f"axis {axis} is out of range for an input of shape {shape_of(values)}")
    return axis % rank


def reduced_axes(node: ir.Node, may_have_none: bool = False) -> list[int]:
    """That a reduction works along."""
    rank = len(shape_of(operand(node)))
    axes = node.attributes.get_ints("axes", ())
    if (given := optional(node, 1)) is not None:
        if (tensor := small_constant(given)) is None:
            raise UnsupportedError("its axes are not a constant")
        axes = tensor.numpy().ravel().tolist()
    if not axes and not node.attributes.get_int("noop_with_empty_axes"):
        return list(range(2 if node.op_type == "GlobalAveragePool" else 0, rank))
    if not (axes or may_have_none):
        raise UnsupportedError("it has no axes")
    return sorted({checked_axis(axis, operand(node)) for axis in axes})


def _size(op: Ops, node: ir.Node) -> list[ir.Value]:
    x = wide(op, operand(node))
    if node.op_type != "ReduceLogSum":
        x = op.Abs(x) if node.op_type == "ReduceL1" else op.Mul(x, x, name="squares")
    total = op.ReduceSum(x, axes=reduced_axes(node), keepdims=node.attributes.get_int("keepdims", 1))
    return [op.Sqrt(total) if node.op_type == "ReduceL2" else total]


def _mean(op: Ops, node: ir.Node) -> list[ir.Value]:
    """It divides as it adds, so that the sum stays in range."""
    values, shape, axes = wide(op, operand(node)), sizes_of(operand(node)), reduced_axes(node)
    order, count = [axis for axis in range(len(shape)) if axis not in axes] + axes, math.prod(shape[i] for i in axes)
    rows = op.Reshape(values if order == sorted(order) else op.Transpose(values, perm=order), [-1, count])
    return [op.Reshape(op.sum(rows, 1, 1 / count), op.constant(sizes_of(node.outputs[0]), "int64", "shape"))]


def _triangle(op: Ops, node: ir.Node) -> list[ir.Value]:
    ones = op.constant(np.ones(sizes_of(operand(node))[-2:]), "bool", "ones")
    kept = op.Trilu(ones, *node.inputs[1:], **node.attributes)
    return [op.And(kept, operand(node)) if dtype_of(operand(node)) == "bool" else op.Where(kept, operand(node), 0)]


def _split(op: Ops, node: ir.Node) -> list[ir.Value]:
    axis = node.attributes.get_int("axis", 0)
    bounds = accumulate((sizes_of(value)[axis] for value in node.outputs), initial=0)
    return [op.Slice(operand(node), [start], [stop], [axis]) for start, stop in pairwise(bounds)]


def _gemm(op: Ops, node: ir.Node) -> list[ir.Value]:
    given, bias = node.attributes, optional(node, 2)
    sides = zip(node.inputs, ("transA", "transB"), strict=False)
    product = op.MatMul(*(op.Transpose(value, perm=[1, 0]) if given.get_int(flag) else value for value, flag in sides))
    bias = bias and op.times(bias, given.get_float("beta", 1.0))
    return [_plus(op, op.times(product, given.get_float("alpha", 1.0)), bias)]


def _quick_gelu(op: Ops, node: ir.Node) -> list[ir.Value]:
    return [op.Mul(operand(node), op.Sigmoid(op.Mul(operand(node), node.attributes.get_float("alpha", 1.702))))]


_Formula = Callable[[Ops, ir.Node], Sequence[ir.Value | None]]
_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
# For those that ONNX has no function for, or none that is right in float16.
_FORMULAS: dict[str, _Formula] = {
    **dict.fromkeys(_NORMS, _norm),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_norm),
    **dict.fromkeys(("Gelu", "FastGelu", "BiasGelu"), _gelu),
    **dict.fromkeys(("ReduceMean", "GlobalAveragePool"), _mean),
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSumSquare"), _size),
    "QuickGelu": _quick_gelu,
    "Split": _split,
    "Gemm": _gemm,
    "ReduceLogSum": lambda op, node: [op.Log(*_size(op, node))],
    "Trilu": _triangle,
    "IsNaN": lambda op, node: [op.Not(op.Equal(operand(node), operand(node)))],
    "Softplus": lambda op, node: [Sigmoid(op, wide(op, operand(node))).cost(False)],
    "Sum": lambda op, node: [reduce(op.Add, filter(None, node.inputs))],
}


class WriteOut(Remedy):
    name, does = "write_out", "an operator is written out in simpler ones"

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        if not is_static(*filter(None, node.inputs), *node.outputs[:1]):
            return None
        formula = _FORMULAS.get(node.op_type) if is_standard(node) or node.domain == "com.microsoft" else None
        if (node.domain, node.op_type) == ("com.microsoft", "RotaryEmbedding"):
            formula = _rotary
        gives_statistics = node.op_type.endswith("Normalization") and any(map(is_used, node.outputs[1:3]))
        if formula is not None and not gives_statistics:
            return Match([node], formula)
        function = _function_of(node, opset_of(model))
        return None if function is None else Match([node], lambda op, node: _inlined(op, node, function))

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        return Replacement(match.found(op, match.node))


def _function_of(node: ir.Node, opset: int) -> onnx.FunctionProto | None:
    """ONNX's own definition of the operator, for the nearest opset."""
    if not (is_standard(node) and onnx.defs.has(node.op_type, opset)):
        return None
    schema = onnx.defs.get_schema(node.op_type, opset)
    plain, by_context = schema.function_opset_versions, schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    if not (plain or by_context):
        return None
    version = min([*plain, *by_context], key=lambda version: (version > opset, abs(version - opset)))
    if version in plain:
        body = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        types = [ir.serde.serialize_value(each).type.SerializeToString() if each else b"" for each in node.inputs]
        called = ir.serde.serialize_node(node).SerializeToString()
        body = schema.get_context_dependent_function_with_opset_version(version, called, types)  # type: ignore[attr-defined]
    return onnx.FunctionProto.FromString(body) if body else None


def _inlined(op: Ops, node: ir.Node, function: onnx.FunctionProto) -> list[ir.Value | None]:
    declared = onnx.defs.get_schema(node.op_type, op.opset).attributes.values()
    given = {each.name: each.default_value for each in declared if each.default_value.name}
    given |= {each.name: each for each in ir.serde.serialize_node(node).attribute}
    values = dict(zip(function.input, node.inputs, strict=False))
    for inner in function.node:
        found = {each.name: given.get(each.ref_attr_name) if each.ref_attr_name else each for each in inner.attribute}
        attributes = {name: ir.serde.deserialize_attribute(each).value for name, each in found.items() if each}
        inputs = list(map(values.get, inner.input))
        if inner.op_type == "CastLike":  # Older opsets lack it.
            source, like = filter(None, inputs)
            values[inner.output[0]] = op.cast(source, dtype_of(like))
            continue
        values.update(zip(inner.output, op.node(inner.op_type, inputs, list(inner.output), **attributes), strict=True))
    return list(map(values.get, function.output))


class ApproximateErf(Remedy):
    name, does, exact = "approximate_erf", "Erf becomes the Tanh of a polynomial, which is within 4e-5 of it", False

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        return Match([node]) if is_standard(node, "Erf") else None

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        x = op.Clip(operand(match.node), min=-_ERF_REACH, max=_ERF_REACH)
        square, (first, third, fifth) = op.Mul(x, x), _ERF_TERMS
        return Replacement([op.Tanh(op.Mul(x, op.Add(op.Mul(square, op.Add(op.Mul(square, fifth), third)), first)))])
