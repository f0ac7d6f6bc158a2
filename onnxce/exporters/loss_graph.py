"""Adding a loss to a graph: the one path behind both `export` and `attach`."""

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters.conformance import check_inputs, check_nodes
from onnxce.exporters.gradient import gradient
from onnxce.exporters.reduction import Reduction
from onnxce.exporters.rows import Rows
from onnxce.graph.builder import Builder, declare


def add_label_inputs(op: Builder, config: Configuration) -> tuple[ir.Value, ir.Value | None]:
    """Add `label`, and `weight` if the loss takes it at run time."""
    inputs = config.inputs()
    label = op.input("label", *inputs["label"])
    return label, op.input("weight", *inputs["weight"]) if "weight" in inputs else None


def add_outputs(op: Builder, rows: Rows) -> None:
    """Add the configuration's outputs, and check all that was added against the target."""
    config, reduction = rows.config, Reduction(op, rows)
    values = {name: _output(op, name, rows, reduction) for name in config.outputs}
    for name, value in values.items():
        dtype, shape = config.output(name)
        declare(op.output(op.cast(value, dtype), name), dtype, shape)
    op.drop_unused()
    check_nodes(config.target, op.added)
    check_inputs(config.target, op.graph)


def _output(op: Builder, name: str, rows: Rows, reduction: Reduction) -> ir.Value:
    config, layout = rows.config, rows.layout
    if name == "loss":
        if config.loss.reduction == "none":
            return layout.leave_rows(rows.loss)
        return reduction.scalar(reduction.mean() if config.loss.reduction == "mean" else reduction.sum())
    if name == "total_weight":
        return reduction.scalar(reduction.total_weight)
    if name == "grad":
        return layout.leave(gradient(op, rows, reduction))
    if name == "softmax":
        return layout.leave(rows.distribution.softmax)
    log_prob = rows.distribution.log_prob
    if config.target.has("no_infinity"):
        log_prob = rows.distribution.minus_infinity_if_unbounded(log_prob)
    return layout.leave(log_prob)
