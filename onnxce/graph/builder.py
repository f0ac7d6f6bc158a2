"""A graph builder that checks each node against its schema as it is added."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeGuard

import numpy as np
import onnx
import onnx_ir as ir

from onnxce.errors import UnsupportedError
from onnxce.loss import Dimension, Shape

# Shape inference reads constants no longer than a list of pads.
LONGEST_SHAPE_CONSTANT = 64
_BROADCASTING = {"Add", "Div", "Equal", "Greater", "Less", "Max", "Mul", "Sub", "Where"}


def element_type(name: str) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(name))


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", 0))


def is_standard(node: ir.Node | None, *operators: str) -> TypeGuard[ir.Node]:
    """Whether this is a node of ONNX's own domain, and of one of these operators if any are named."""
    return node is not None and node.domain in ("", "ai.onnx") and (not operators or node.op_type in operators)


def is_any(node: ir.Node | None, *operators: str) -> TypeGuard[ir.Node]:
    """Of any domain, since Microsoft's has the quantisers too."""
    return node is not None and node.op_type in operators


def optional(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def operand(node: ir.Node, position: int = 0) -> ir.Value:
    if (value := optional(node, position)) is None:
        raise UnsupportedError(f"the {node.op_type} node {node.name!r} lacks its input {position}")
    return value


def dtype_of(value: ir.Value) -> str:
    if value.dtype is None:
        raise UnsupportedError(f"the model does not declare the type of {value.name!r}")
    return value.dtype.numpy().name


def shape_of(value: ir.Value) -> Shape:
    if value.shape is None:
        raise UnsupportedError(f"the model does not declare the shape of {value.name!r}; add it to the value_info")
    sizes = (size if isinstance(size, int) else size.value for size in value.shape)
    return tuple(None if size in (-1, "?", "") else size for size in sizes)  # As some exporters write "unknown".


def fixed(size: Dimension) -> int | None:
    """A size that can be written into the graph. Zero cannot: to Reshape it means "copy"."""
    return size if isinstance(size, int) and size > 0 else None


def may_be_same(one: Shape, other: Shape) -> bool:
    sizes = zip(one, other, strict=False)
    return len(one) == len(other) and all(a == b or not (fixed(a) and fixed(b)) for a, b in sizes)


def fed_inputs(graph: ir.Graph) -> list[ir.Value]:
    """Old exporters list weights as inputs too."""
    return [value for value in graph.inputs if not value.is_initializer()]


def resized(shape: Shape, axis: int, size: Dimension) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def declare(value: ir.Value, dtype: str, shape: Sequence[Dimension]) -> ir.Value:
    value.dtype, value.shape = element_type(dtype), ir.Shape(shape)
    return value


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Every value of a graph and of its subgraphs."""
    for scope in (graph, *graph.subgraphs()):
        yield from scope.inputs
        yield from scope.initializers.values()
        for node in scope:
            yield from node.outputs


class Builder:
    """Adds nodes to a graph, as in `op.Sub(x, op.ReduceMax(x, axes=[1]), name="shifted")`.

    Numbers and lists become constants of the type that the schema asks for. A keyword goes in as
    an attribute or as an input, whichever the opset has. Names never clash with the host graph's.
    """

    def __init__(self, graph: ir.Graph, opset: int, prefix: str = "", reserved: Sequence[str] = ()) -> None:
        self.graph = graph
        self.opset = opset
        self.added: list[ir.Node] = []
        self._prefix = prefix
        self._section = ""
        self._next: ir.Node | None = None
        self._constants: dict[tuple[str, tuple[int, ...], bytes], ir.Value] = {}
        self._taken = {value.name for value in all_values(graph)} | {node.name for node in graph.all_nodes()}
        self._taken.update(reserved)

    def section(self, name: str) -> Self:
        """A view of this builder whose nodes are named `name/...`, which viewers show as a group."""
        view = copy.copy(self)
        view._section = f"{name}/"
        return view

    def subgraph(self, name: str) -> Self:
        """A builder for the body of a control-flow node."""
        body = copy.copy(self)
        body.graph = ir.Graph([], [], nodes=[], name=self.unique(name))
        body._next, body._constants = None, {}
        return body

    def before(self, node: ir.Node, prefix: str = "") -> Self:
        """A builder that adds its nodes in front of one of the host's, which may be in a subgraph."""
        assert node.graph is not None
        view = copy.copy(self)
        view.graph, view._next, view._constants, view.added = node.graph, node, {}, []
        view._prefix += prefix
        return view

    def unique(self, stem: str) -> str:
        name = base = f"{self._prefix}{self._section}{stem}"
        count = 1
        while name in self._taken:
            count += 1
            name = f"{base}_{count}"
        self._taken.add(name)
        return name

    def input(self, name: str, dtype: str, shape: Sequence[Dimension]) -> ir.Value:
        value = declare(ir.Value(name=name), dtype, shape)
        self._taken.add(name)
        self.graph.inputs.append(value)
        return value

    def made(self, value: ir.Value) -> bool:
        """Whether the value comes from a node that was added to this very graph."""
        return value.graph is self.graph and value.producer() in self.added

    def output(self, value: ir.Value, name: str) -> ir.Value:
        if not self.made(value) or value.is_graph_output():
            value = self.Identity(value, name=name)
        value.name = name
        self._taken.add(name)
        self.graph.outputs.append(value)
        return value

    def drop_unused(self, keep: Collection[ir.Value] = ()) -> None:
        """Remove the nodes and constants added to this graph that neither an output nor `keep` needs."""
        for node in reversed(self.added):
            is_needed = any(value.uses() or value.is_graph_output() or value in keep for value in node.outputs)
            if node.graph is self.graph and not is_needed:
                self.graph.remove(node, safe=True)
        self.added[:] = [node for node in self.added if node.graph is not None]
        for key, value in list(self._constants.items()):
            if not value.uses():
                del self.graph.initializers[str(value.name)], self._constants[key]

    def constant(self, numbers: Any, dtype: str, name: str | None = None) -> ir.Value:
        array = np.asarray(numbers, dtype=np.dtype(dtype))
        key = (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            name = self.unique(name or "const_" + "_".join(f"{float(number):g}" for number in array.flat[:8]))
            value = declare(ir.Value(name=name, const_value=ir.tensor(array, name=name)), dtype, array.shape)
            self.graph.register_initializer(value)
            self._constants[key] = value
        return self._constants[key]

    def own_copy(self, value: ir.Value) -> ir.Value:
        """One of the host's weights as a constant of this graph, sharing its data."""
        same = ir.Value(name=self.unique("weight"), type=value.type, shape=value.shape, const_value=value.const_value)
        self.graph.initializers.add(same)
        return same

    def cast(self, value: ir.Value, dtype: str) -> ir.Value:
        if dtype_of(value) == dtype:
            return value
        return self.Cast(value, to=element_type(dtype).value, name=f"to_{dtype}")

    def with_size(self, value: ir.Value, axis: int, size: int) -> ir.Value:
        """Fail at run time unless this axis really has this size. A model's declarations can be stale."""
        shape = resized(shape_of(value), axis, size)
        held = self.Reshape(value, [size if index == axis else 0 for index in range(len(shape))], name="class_count")
        return declare(held, dtype_of(value), shape)

    def replay(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Value:
        """Repeat one of the host's nodes on other inputs. It may be of any domain, so it is not checked."""
        return self._add(node.op_type, inputs, [node.op_type], dict(node.attributes), node.domain).outputs[0]

    def _add(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        names: Sequence[str],
        attributes: dict[str, Any],
        domain: str = "",
    ) -> ir.Node:
        outputs = [ir.Value(name=self.unique(name)) for name in names]
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=outputs[0].name)
        if self._next is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self._next, node)
        return node

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return partial(self._single, op_type)

    def _single(self, op_type: str, *inputs: Any, name: str | None = None, **keywords: Any) -> ir.Value:
        return self.node(op_type, inputs, [name or op_type], **keywords)[0]

    def node(self, op_type: str, inputs: Sequence[Any], names: Sequence[str], **keywords: Any) -> list[ir.Value]:
        """Add a node with one output for each of `names`."""
        if not onnx.defs.has(op_type, self.opset):
            raise UnsupportedError(f"there is no operator {op_type} in opset {self.opset}")
        schema = onnx.defs.get_schema(op_type, self.opset)
        operands = list(inputs)
        for position, formal in enumerate(schema.inputs):
            if formal.name in keywords:
                operands += [None] * (position - len(operands)) + [keywords.pop(formal.name)]
        node = self._add(op_type, self._as_values(schema, operands), names, keywords)
        self.added.append(node)
        self._check_and_infer(node)
        return list(node.outputs)

    def _as_values(self, schema: onnx.defs.OpSchema, operands: list[Any]) -> list[ir.Value | None]:
        kinds = [schema.inputs[min(index, len(schema.inputs) - 1)].type_str for index in range(len(operands))]
        pairs = list(zip(kinds, operands, strict=True))
        bound = {kind: dtype_of(each) for kind, each in pairs if isinstance(each, ir.Value)}
        # ONNX Runtime takes twenty times as long to combine a column with a scalar as with a 1 x 1 matrix.
        shapes = [each.shape for each in operands if isinstance(each, ir.Value) and each.shape]
        rank = max((len(shape) for shape in shapes if shape[-1] == 1), default=0) if schema.name in _BROADCASTING else 0
        return [
            each
            if each is None or isinstance(each, ir.Value)
            else self.constant(np.array(each, ndmin=rank), bound.get(kind, "int64"))
            for kind, each in pairs
        ]

    def _check_and_infer(self, node: ir.Node) -> None:
        if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
            return  # The body's nodes were checked one by one; the caller declares the outputs.
        constants = {value: value.const_value for value in node.inputs if value and value.const_value is not None}
        inferred = inferred_types(node, self.opset, constants)
        for output in node.outputs:
            output.type = ir.serde.deserialize_type_proto_for_type(inferred[str(output.name)])
            output.shape = ir.serde.deserialize_type_proto_for_shape(inferred[str(output.name)])


def inferred_types(
    node: ir.Node, opset: int, constants: Mapping[ir.Value, ir.TensorProtocol]
) -> dict[str, onnx.TypeProto]:
    """The types and shapes of a standard node's outputs, by name."""
    operands = [value for value in node.inputs if value is not None]
    types = {str(value.name): ir.serde.serialize_value(value).type for value in operands}
    known = {value: constants[value] for value in operands if value in constants}
    short = {value: tensor for value, tensor in known.items() if tensor.size <= LONGEST_SHAPE_CONSTANT}
    data = {str(value.name): ir.serde.serialize_tensor(tensor) for value, tensor in short.items()}
    schema, opsets = onnx.defs.get_schema(node.op_type, opset), [onnx.helper.make_opsetid("", opset)]
    try:
        return onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, data, opset_imports=opsets
        )
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedError(f"{node.op_type} is not valid here at opset {opset}: {error}") from None
