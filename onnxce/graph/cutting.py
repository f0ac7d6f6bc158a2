"""Some nodes of a model, as a model of their own."""

from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnxce.graph.host import within


class Part(NamedTuple):
    """`nodes` are in the model's order."""

    nodes: list[ir.Node]
    inputs: list[ir.Value]
    weights: list[ir.Value]
    outputs: list[ir.Value]


def operands(node: ir.Node) -> Iterator[ir.Value]:
    """With those that its bodies take from the node's own graph."""
    return (value for inner in within(node) for value in inner.inputs if value and value.graph is node.graph)


def depending_on(values: Iterable[ir.Value], nodes: Iterable[ir.Node]) -> list[ir.Node]:
    """Those of some nodes, which are in order, whose results vary with these values."""
    varying, found = set(values), []
    for node in nodes:
        if any(value in varying for value in operands(node)):
            found.append(node)
            varying.update(node.outputs)
    return found


class Cutter:
    """For a model whose functions are inlined. A part takes time in proportion to its own size."""

    def __init__(self, model: ir.Model) -> None:
        model.graph.sort()
        self._model = model
        self._order = {node: number for number, node in enumerate(model.graph)}

    def part(self, outputs: Iterable[ir.Value], given: Container[ir.Value]) -> Part:
        """What computes `outputs` from the model's inputs and from those other values that are `given`."""
        wanted = list(outputs)
        nodes: set[ir.Node] = set()
        ends = dict.fromkeys(value for value in wanted if value.producer() is None)
        waiting = [node for value in wanted if (node := value.producer()) is not None]
        while waiting:
            if (node := waiting.pop()) not in nodes:
                nodes.add(node)
                for value in operands(node):
                    if (maker := value.producer()) is None or value in given:
                        ends[value] = None
                    else:
                        waiting.append(maker)
        outer = [value for value in ends if value.producer() not in nodes]
        weights = [value for value in outer if value.is_initializer()]
        inputs = [value for value in outer if not value.is_initializer()]
        return Part(sorted(nodes, key=self._order.__getitem__), inputs, weights, wanted)

    def model_of(self, part: Part) -> ir.Model:
        """It shares the weights, and has none of the metadata, which describes the whole."""
        opsets = dict(self._model.opset_imports)
        view = ir.GraphView(
            part.inputs, part.outputs, nodes=part.nodes, initializers=part.weights, opset_imports=opsets, name="part"
        )
        return ir.Model(view.clone(), ir_version=max(self._model.ir_version, 4), producer_name="onnxce")
