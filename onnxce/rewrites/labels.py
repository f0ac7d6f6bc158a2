"""What carries a model's labels to its loss: changing its type, and the rules for nodes that cannot take integers."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from onnxce.dtypes import LABEL_TYPES, can_hold
from onnxce.exporters.ops import Ops
from onnxce.graph.builder import (
    Builder,
    dtype_of,
    element_type,
    fed_inputs,
    is_standard,
    operand,
    opset_of,
    resized,
    shape_of,
)
from onnxce.graph.host import bodies
from onnxce.graph.shapes import small_constant
from onnxce.rewrites import Match, Replacement
from onnxce.rewrites.remedy import is_static
from onnxce.targets import Target

# Operators that move, compare or offset labels, and so give the same in either type.
_INDIFFERENT = (
    *("Compress", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Pad", "Reshape"),
    *("ScatterND", "Shape", "Size", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"),
    *("Add", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Sub"),
)


@dataclass
class PadLabels:
    """Hugging Face's models shift their labels with a Pad, which QNN cannot do to integers. `labels` are names."""

    labels: Collection[str | None]

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        if not is_standard(node, "Pad") or target.supports("Pad") or node.outputs[0].name not in self.labels:
            return None
        given = [small_constant(each) for each in node.inputs[1:] if each is not None]
        constants = [each.numpy().ravel().tolist() for each in given if each is not None]
        is_plain = node.attributes.get_string("mode", "constant") == "constant" and not any(node.inputs[3:])
        is_known = len(constants) == len(given) > 0 and is_static(operand(node))
        return Match([node], constants) if is_plain and is_known and min(constants[0]) >= 0 else None

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        values, pads = operand(match.node), match.found[0]
        shape, filler = shape_of(values), match.found[1][0] if len(match.found) > 1 else 0

        def filling(axis: int, count: int) -> list[ir.Value]:
            sizes = np.array(resized(shape_of(values), axis, count))
            return [op.constant(np.full(sizes, filler), dtype_of(values), "filler")] if count else []

        for axis, (before, after) in enumerate(zip(pads, pads[len(shape) :], strict=False)):
            if before or after:
                values = op.Concat(*filling(axis, before), values, *filling(axis, after), axis=axis, name="padded")
        return Replacement([values])


@dataclass
class SliceLabels:
    """For a target that slices integers wrongly. `labels` are names."""

    labels: Collection[str | None]

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        if not is_standard(node, "Slice") or node.outputs[0].name not in self.labels or operand(node).dtype is None:
            return None
        return Match([node]) if Ops(model.graph, opset_of(model), target).slices_as_float(operand(node)) else None

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        return Replacement([op.slice_labels(operand(match.node), *match.node.inputs[1:])])


def retype_labels(op: Builder, readers: Iterable[ir.Node], dtype: str) -> list[str]:
    """Give the second input of each reader this type, and return the names of the model's inputs that changed.

    Any other node that cannot take the new type gets a Cast back.
    """
    readers = set(readers)
    way = way_to_labels(op, readers)
    inputs = [value for value in fed_inputs(op.graph) if value in way]
    former = {value: dtype_of(value) for value in inputs if dtype_of(value) in LABEL_TYPES}
    for value in former:
        value.dtype = element_type(dtype)
    changed = [str(value.name) for value, was in former.items() if was != dtype]

    for node in list(op.graph.all_nodes()):
        here, result = op.before(node), node.outputs[0]
        if node in readers:
            node.replace_input_with(1, _converted(here, node.inputs[1], dtype))
        elif is_standard(node, "Cast"):
            if result in way and dtype_of(result) in LABEL_TYPES and not result.is_graph_output():
                former[result], result.dtype = dtype_of(result), element_type(dtype)
                node.attributes["to"] = ir.AttrInt64("to", element_type(dtype).value)
        elif any(value in former for value in node.inputs):
            _pass_on(here, node, former, dtype)
    return changed


def way_to_labels(op: Builder, readers: Iterable[ir.Node]) -> set[ir.Value]:
    """The readers' labels, and the tensors that they are taken from."""
    outer: dict[ir.Value, ir.Value | None] = {}  # What each input of a body is given.
    for owner in op.graph.all_nodes():
        for body in bodies(owner):
            outer.update(zip(body.inputs[::-1], owner.inputs[::-1], strict=False))
    way, waiting = set(), [node.inputs[1] for node in readers]
    while waiting:
        if (value := waiting.pop()) is None or value in way:
            continue
        way.add(value)
        node = value.producer()
        if is_standard(node, "Cast"):
            waiting += node.inputs
        elif is_standard(node, *_INDIFFERENT):
            kinds, (result_kind, *_) = type_names(node, op.opset)
            waiting += [each for each, kind in zip(node.inputs, kinds, strict=True) if kind == result_kind]
        else:
            waiting.append(outer.get(value))
    return way


def _pass_on(op: Builder, node: ir.Node, former: dict[ir.Value, str], dtype: str) -> None:
    """Let the node work in the new type wherever its schema allows."""
    kinds, result_kinds = type_names(node, op.opset) if is_standard(node, *_INDIFFERENT) else ([], [])
    for position, value in enumerate(node.inputs):
        if value not in former or dtype_of(value) != dtype:
            continue
        was, kind = former[value], kinds[position] if kinds else ""
        peers = [index for index, other in enumerate(kinds) if other == kind and node.inputs[index] is not None]
        results = [each for each, other in zip(node.outputs, result_kinds, strict=False) if other == kind]
        is_free = kinds and not kind.startswith("tensor(") and not any(each.is_graph_output() for each in results)
        if is_free and all(_fits(node.inputs[index], dtype) for index in peers):
            for index in peers:
                node.replace_input_with(index, _converted(op, node.inputs[index], dtype))
            for each in results:
                former[each], each.type = was, ir.TensorType(element_type(dtype))
        else:
            node.replace_input_with(position, op.cast(value, was))


def type_names(node: ir.Node, opset: int) -> tuple[list[str], list[str]]:
    """The schema's name for the type of each input and output. Those of one name have one type."""
    schema = onnx.defs.get_schema(node.op_type, opset)
    inputs, outputs = (
        [formal[min(index, len(formal) - 1)].type_str for index in range(len(actual))]
        for formal, actual in ((schema.inputs, node.inputs), (schema.outputs, node.outputs))
    )
    return inputs, outputs


def _fits(value: ir.Value | None, dtype: str) -> bool:
    assert value is not None
    constant = small_constant(value)
    numbers = () if constant is None else constant.numpy().flat
    return value.dtype is not None and all(can_hold(dtype, number) for number in numbers)


def _converted(op: Builder, value: ir.Value | None, dtype: str) -> ir.Value:
    assert value is not None
    if dtype_of(value) != dtype and (constant := small_constant(value)) is not None:
        return op.constant(constant.numpy(), dtype)
    return op.cast(value, dtype)
