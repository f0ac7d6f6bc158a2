"""Replacing an `If` by the branch that it is known to take."""

import onnx_ir as ir

from onnxce.graph.builder import all_values, is_standard
from onnxce.graph.host import within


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
