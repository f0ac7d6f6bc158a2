"""Joining the lowering's values to a graph: its inputs, its outputs, and a host model's logits."""

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters.lowering import Lowered
from onnxce.exporters.ops import Ops
from onnxce.exporters.ops.limits import check_inputs
from onnxce.graph.builder import fixed, shape_of
from onnxce.graph.head import Head
from onnxce.graph.host import shielded


def add_label_inputs(op: Ops, config: Configuration) -> tuple[ir.Value, ir.Value | None]:
    """Add `label`, and `weight` if the loss takes it at run time."""
    inputs = config.inputs()
    label = op.input("label", *inputs["label"])
    return label, op.input("weight", *inputs["weight"]) if "weight" in inputs else None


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
