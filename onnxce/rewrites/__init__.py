"""Rules that replace some nodes of a model by others, and the one function that applies them."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import onnx_ir as ir

from onnxce.errors import blaming
from onnxce.exporters.ops import Ops
from onnxce.graph.builder import dtype_of, operand, opset_of, shape_of
from onnxce.graph.host import drop_unused, is_used
from onnxce.loss import Shape
from onnxce.targets import Target


class Match(NamedTuple):
    """The outputs of the last of the `nodes` are replaced. The earlier ones go too, unless something else reads them.

    `found` is what `replace` needs beside them.
    """

    nodes: Sequence[ir.Node]
    found: Any = None

    @property
    def node(self) -> ir.Node:
        return self.nodes[-1]


class Replacement(NamedTuple):
    """The new values for the outputs of a match, and what to record of the change.

    Unless the record has a `shape`, it gets that of the match's first input.
    """

    values: Sequence[ir.Value | None]
    record: Mapping[str, Any] = {}


class Rewrite(Protocol):
    @abstractmethod
    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        """The nodes that end in this one, if the rule applies to them."""

    @abstractmethod
    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        """`op` adds nodes in front of the match's last."""


def rewritten(model: ir.Model, rules: Sequence[Rewrite], target: Target) -> tuple[ir.Model, list[dict[str, Any]]]:
    """A copy of the model, which shares its weights, and a record of each change in the graph's order.

    Each node gets the first rule that matches. They are taken from the end, so that the longest match wins: a loss
    takes over the LogSoftmax before it, and no other rule replaces that.
    """
    model, changes = model.clone(), []
    op = Ops(model.graph, opset_of(model), target.at_any_opset())
    for node in reversed(list(model.graph.all_nodes())):
        name = node.name or str(node.outputs[0].name)
        with blaming(f"the {'loss' if node.domain.startswith('onnxce') else node.op_type} node {name!r}"):
            for rule in rules:
                if any(map(is_used, node.outputs)) and (match := rule.match(node, model, op.target)) is not None:
                    here = op.before(node, f"{name}/")
                    values, record = rule.replace(match, model, here)
                    record = {**record, "shape": record.get("shape") or _input_shape(match)}
                    _put_in_place(node, values, here)
                    changes.append({"node": name, "operators": [each.op_type for each in match.nodes], **record})
                    break
    drop_unused(model)
    return model, changes[::-1]


def _input_shape(match: Match) -> Shape | None:
    first = operand(match.nodes[0])
    return None if first.shape is None else shape_of(first)


def _put_in_place(node: ir.Node, values: Sequence[ir.Value | None], op: Ops) -> None:
    """Each new value takes the type, name and shape of the output that it stands for."""
    for old, new in zip(node.outputs, values, strict=False):
        if new is None or not old.name:  # An optional output that nothing reads.
            continue
        new = op.cast(new, dtype_of(old))
        if not op.made(new):
            new = op.Identity(new)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name, old.name = old.name, new.name
        if old.shape is not None:
            new.shape = old.shape
    assert node.graph is not None
    node.graph.remove(node, safe=True)
