"""Finding one's way in a user's model, and making room in it."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, ShapeInferencePass

from onnxce.dtypes import Array
from onnxce.errors import InputError, whole_number
from onnxce.graph.builder import Builder, all_values, declare, dtype_of, fed_inputs, fixed, is_standard, shape_of
from onnxce.graph.signature import TensorSpec, named_sizes

_MANY_EXAMPLES = 2**20  # So that tensors computed from the weights alone hardly count.
REARRANGING = ("Flatten", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
# Operators that pass values on much as they are.
_CARRIERS = ("Cast", "Clip", "DequantizeLinear", "Identity", "MaxPool", "QuantizeLinear", *REARRANGING)


def origin(model: ir.Model, value: ir.Value | None, operators: Collection[str]) -> ir.Node | None:
    """The node of one of these operators whose values `value` carries, if there is one."""
    while value is not None and (node := value.producer()) is not None:
        if node.op_type in operators:
            return node
        if (function := model.functions.get(node.op_identifier())) is not None:
            value = function.outputs[value.index() or 0]
        else:
            value = node.inputs[0] if node.op_type in _CARRIERS else None
    return None


def readers_of(value: ir.Value) -> Iterator[ir.Node]:
    """The nodes whose first input it is, as it is or rearranged."""
    for node in (node for node in value.consumers() if node.inputs[0] is value):
        yield node
        if is_standard(node, "Identity", *REARRANGING):
            yield from readers_of(node.outputs[0])


def within(node: ir.Node) -> Iterator[ir.Node]:
    """The node, and every node of its bodies."""
    yield node
    for body in bodies(node):
        yield from body.all_nodes()


def bodies(node: ir.Node) -> list[ir.Graph]:
    return [each.as_graph() for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]


def upstream(values: Iterable[ir.Value]) -> set[ir.Value]:
    """These values, and all that they are computed from."""
    found, waiting = set(), list(values)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            if (node := value.producer()) is not None and node.graph is not None:
                waiting += [each for inner in within(node) for each in inner.inputs if each is not None]
    return found


def inline_functions_with(model: ir.Model, operators: Collection[str]) -> None:
    """Spell out each call that leads to one of these operators, since shapes and types differ from call to call."""

    def leads_to_one(function: ir.Function) -> bool:
        called = (model.functions.get(node.op_identifier()) for node in function.all_nodes())
        has_one = any(node.op_type in operators for node in function.all_nodes())
        return has_one or any(each is not None and leads_to_one(each) for each in called)

    try:
        if any(map(leads_to_one, model.functions.values())):
            InlinePass(leads_to_one)(model)
    except (RecursionError, ValueError, ir.passes.PassError) as error:
        raise InputError(f"the model's local functions cannot be expanded: {error}") from None


def shielded(op: Builder, model: ir.Model, logits: ir.Value) -> ir.Value:
    """Quantised logits behind a node that changes nothing, and that ONNX Runtime's QDQ rewrites stop at.

    Reaching into the loss, they abort the process at an `If`, or pick another integer kernel for the model.
    """
    if origin(model, logits, ["DequantizeLinear"]) is None:
        return logits
    same = declare(op.Max(logits, -math.inf, name="dequantised"), dtype_of(logits), shape_of(logits))
    if logits in op.graph.outputs:  # A second use of the DequantizeLinear would change the kernel too.
        op.graph.outputs[op.graph.outputs.index(logits)] = same
        logits.name, same.name = same.name, logits.name
    return same


def fix_dimensions(model: ir.Model, sizes: Mapping[str, int]) -> None:
    """Give sizes to the symbolic dimensions of the model's inputs, wherever they appear."""
    known = {size for value in model.graph.inputs if value.shape is not None for size in shape_of(value)}
    for name, size in sizes.items():
        whole_number(f"the dimension {name!r}", size, 0)
        if name not in known:
            names = sorted(size for size in known if isinstance(size, str))
            raise InputError(f"the model's inputs have no dimension {name!r}; they have {names}")
    for value in all_values(model.graph) if sizes else ():
        if value.shape is not None:
            shape = [sizes.get(size, size) if isinstance(size, str) else size for size in shape_of(value)]
            value.shape = ir.Shape(shape)


def fix_shapes(model: ir.Model, specs: Mapping[str, TensorSpec], inputs: Mapping[str, Array]) -> None:
    """Make the model take just the shapes of these inputs."""
    fix_dimensions(model, named_sizes(specs, inputs))
    for value in model.graph.inputs:
        if value.name in inputs:
            value.shape = ir.Shape(inputs[str(value.name)].shape)


def fold_empty_inputs(model: ir.Model) -> None:
    """Make constants of them, and leave them out of each Concat. QNN's compiler divides by their size, and crashes."""
    graph = model.graph
    for value in [value for value in graph.inputs if value.shape is not None and value.shape.is_static()]:
        if 0 not in shape_of(value) or value.is_initializer():
            continue
        graph.inputs.remove(value)
        empty = np.zeros([size or 0 for size in map(fixed, shape_of(value))], dtype_of(value))
        value.const_value = ir.tensor(empty, name=value.name)
        graph.register_initializer(value)
        for node in value.consumers():
            if is_standard(node, "Concat") and (others := [each for each in node.inputs if each is not value]):
                node.resize_inputs(len(others))
                for position, other in enumerate(others):
                    node.replace_input_with(position, other)


def forget_shapes(model: ir.Model) -> list[ir.Value]:
    """Of every computed tensor, since a declaration may be stale. Returns those tensors."""
    computed = [value for node in model.graph.all_nodes() for value in node.outputs if value.name]
    for value in computed:
        value.shape = None
    return computed


def widest_tensor(model: ir.Model) -> int | None:
    """The most numbers that any tensor holds for one example, if every size can be inferred. It edits the model."""
    drop_unused(model)
    computed = forget_shapes(model)
    for value in model.graph.inputs:
        if value.shape and not value.is_initializer():
            value.shape = ir.Shape([_MANY_EXAMPLES, *value.shape[1:]])
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    shapes = [value.shape for value in computed]
    if model.functions or any(shape is None or shape.is_dynamic() for shape in shapes):
        return None
    return max((math.prod(shape.numpy()) for shape in shapes if shape), default=0) // _MANY_EXAMPLES


def free_names(model: ir.Model, names: Iterable[str]) -> None:
    """Rename inner tensors that have one of these names. The model's inputs and outputs keep theirs."""
    values = list(all_values(model.graph))
    taken = {value.name for value in values}
    for name in set(names) & taken:
        renamed = f"model/{name}"
        while renamed in taken:
            renamed += "_"
        for value in values:
            if value.name != name:
                continue
            if value in model.graph.outputs:
                raise InputError(f"the model has an output named {name!r} already; --loss-only drops its outputs")
            if value in model.graph.inputs and not value.is_initializer():
                raise InputError(f"the model has an input named {name!r} already")
            value.name = renamed


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def drop_unused(model: ir.Model, keep: Collection[ir.Value] = ()) -> None:
    """Remove the nodes and weights that neither an output nor `keep` needs. Nodes that stay keep all their outputs."""

    def prune(graph: ir.Graph) -> None:
        for node in reversed(graph):
            if any(is_used(value) or value in keep for value in node.outputs):
                for body in bodies(node):
                    prune(body)
                continue
            for inner in within(node):
                for position in range(len(inner.inputs)):
                    inner.replace_input_with(position, None)
            graph.remove(node)
        for name, value in list(graph.initializers.items()):
            if not (is_used(value) or value.is_graph_input() or value in keep):
                del graph.initializers[name]

    prune(model.graph)


def drop_unused_inputs(model: ir.Model) -> list[str]:
    """Returns the inputs that are left. With an unused one, OpenVINO binds the others by their old positions."""
    drop_unused(model)
    fed = fed_inputs(model.graph)
    unused = [value for value in fed if not is_used(value)]
    for value in unused:
        model.graph.inputs.remove(value)
    return [str(value.name) for value in fed if value not in unused]


def take_branch(model: ir.Model, switch: str, condition: bool) -> None:
    """For every `If` of the main graph that the input `switch` decides. Its results keep their names and types."""
    graph = model.graph
    for node in [node for node in graph if is_standard(node, "If") and node.inputs[0] in graph.inputs]:
        if node.inputs[0] is None or node.inputs[0].name != switch:
            continue
        body = node.attributes["then_branch" if condition else "else_branch"].as_graph()
        nodes, weights, results = list(body), list(body.initializers.values()), list(body.outputs)
        body.outputs.clear()
        body.initializers.clear()
        body.remove(nodes)
        for inner in within(node):  # The other branch lets go of the weights.
            for position in range(len(inner.inputs)):
                inner.replace_input_with(position, None)
        node.attributes.clear()
        taken = {value.name for value in all_values(graph)}
        for value in (*weights, *(value for inner in nodes for value in inner.outputs)):
            while value.name and value.name in taken:
                value.name += "_inner"
        for weight in weights:
            graph.register_initializer(weight)
        copies = [ir.node("Identity", [result]) for result in results]
        graph.insert_before(node, nodes)
        new = [copy.outputs[0] for copy in copies]
        ir.convenience.replace_nodes_and_values(graph, node, [node], copies, node.outputs, new)
