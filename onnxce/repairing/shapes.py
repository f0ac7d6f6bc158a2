"""A model at the shape that it is deployed in."""

import math
from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir

from onnxce.dtypes import Array
from onnxce.findings import note
from onnxce.graph.builder import declare, fed_inputs, is_standard, operand, opset_of
from onnxce.graph.cutting import Cutter, depending_on
from onnxce.graph.host import drop_unused, fix_shapes, fold_empty_inputs, forget_shapes, is_used, take_branch
from onnxce.graph.shapes import infer_shapes
from onnxce.models.cache import CACHE_SWITCH
from onnxce.repairing.running import computed
from onnxce.rewrites.remedy import is_static, sizes_of

_RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


def varying_nodes(model: ir.Model) -> list[ir.Node]:
    """Those whose results are no constants."""
    random = [node for node in model.graph if node.op_type in _RANDOM]
    return random + depending_on([*fed_inputs(model.graph), *(node.outputs[0] for node in random)], model.graph)


def deploy(model: ir.Model, inputs: Mapping[str, Array]) -> list[str]:
    """Make it take just the shapes of these inputs. Returns the names of the nodes that only computed shapes."""
    graph = model.graph
    take_branch(model, CACHE_SWITCH, False)  # The cache is empty.
    declared = fed_inputs(graph)
    fix_shapes(model, {}, inputs)
    fold_empty_inputs(model)
    for place, value in enumerate(declared):
        if value.is_initializer():  # It stays an input, which nothing reads.
            note("empty_cache", "the output takes an empty cache only, so it reads a prompt and cannot go on from it")
            name, value.name = value.name, f"{value.name}/empty"
            graph.inputs.insert(place, ir.Value(name=name, type=value.type, shape=value.shape))
    output_shapes = [value.shape for value in graph.outputs]
    forget_shapes(model)
    folded = fold_shapes(model, inputs)
    for value, shape in zip(graph.outputs, output_shapes, strict=True):
        value.shape = shape if value.shape is None else value.shape
    return folded


def fold_shapes(model: ir.Model, inputs: Mapping[str, Array]) -> list[str]:
    """Declare every shape, and store what follows from shapes alone. A shape that depends on values stays open."""
    drop_unused(model)
    graph, names = model.graph, [str(node.name) for node in model.graph if node.op_type != "Constant"]
    opaque = (node for node in graph if not _has_inference(node, opset_of(model)))
    unknown = [value for node in opaque for value in node.outputs if is_used(value) and not is_static(value)]
    for value, array in computed(Cutter(model), unknown, inputs).items():
        declare(value, array.dtype.name, array.shape)
    infer_shapes(model)
    while readers := [node for node in graph if is_standard(node, "Shape", "Size") and is_static(node.inputs[0])]:
        shapes = [_store(node.outputs[0], _shape_read_by(node)) for node in readers]
        graph.remove(readers, safe=True)
        constant = set(depending_on(shapes, graph)).difference(varying_nodes(model))
        made = (value for node in graph if node in constant for value in node.outputs)
        read = [value for value in made if value.is_graph_output() or not constant.issuperset(value.consumers())]
        read = [value for value in read if isinstance(value.type, ir.TensorType | None)]
        for value, array in computed(Cutter(model), read, inputs).items():
            _store(value, array)
        drop_unused(model)
        infer_shapes(model)  # What was folded may settle further shapes.
    left = {node.name for node in graph}
    return [name for name in names if name not in left]


def _has_inference(node: ir.Node, opset: int) -> bool:
    """An If counts as having none, since its branches may differ in rank."""
    return is_standard(node) and onnx.defs.has(node.op_type, opset) and node.op_type != "If"


def _shape_read_by(node: ir.Node) -> Array:
    sizes = sizes_of(operand(node))[node.attributes.get_int("start") : node.attributes.get_int("end")]
    return np.array(sizes if node.op_type == "Shape" else math.prod(sizes), np.int64)


def _store(value: ir.Value, array: Array) -> ir.Value:
    """A constant takes the value's place and name."""
    graph, name = value.graph, value.name
    assert graph is not None
    constant = declare(ir.Value(name=name, const_value=ir.tensor(array, name=name)), array.dtype.name, array.shape)
    value.name = f"{name}/computed"
    graph.register_initializer(constant)
    value.replace_all_uses_with(constant, replace_graph_outputs=True)
    return constant
