"""Joining the lowering's values to a graph: its inputs, its outputs, and a host model's logits."""

from typing import Any

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters.lowering import Lowered
from onnxce.exporters.ops import Ops
from onnxce.exporters.ops.limits import check_inputs
from onnxce.graph.builder import fixed, shape_of
from onnxce.graph.head import Head
from onnxce.graph.host import shielded


def add_label_inputs(op: Ops, config: Configuration) -> dict[str, Any]:
    """Add `label`, and the weights that the loss takes at run time."""
    return {name: op.input(name, *spec) for name, spec in config.inputs().items() if name != "input"}


def add_outputs(op: Ops, lowered: Lowered) -> None:
    for name, value in lowered.values.items():
        op.output(value, name)
    check_inputs(op.target, op.graph)


def scores_of(op: Ops, config: Configuration, model: ir.Model, logits: ir.Value, head: Head | None) -> ir.Value:
    """What the lowering reads from a model: the head's input, or the logits, held to their number of classes."""
    if head is not None:
        return head.hidden
    scores = shielded(op, model, logits)
    if config.classes is None or all(map(fixed, shape_of(logits))):
        return scores
    return op.with_size(scores, config.axis, config.classes)
