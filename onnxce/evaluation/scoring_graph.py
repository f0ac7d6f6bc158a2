"""A model with its outputs replaced by a few figures for each row."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.evaluation.probe import RowProbe
from onnxce.exporters.attach import check_host
from onnxce.exporters.rows import Rows
from onnxce.exporters.schedule import choose_head
from onnxce.graph.builder import Builder, declare, dtype_of
from onnxce.graph.host import find_logits, shielded
from onnxce.graph.model_files import ModelLike, opset_of, read_model
from onnxce.loss import Loss
from onnxce.targets import Target


@dataclass(frozen=True)
class Scoring:
    """How rows are scored. It is the same for a model and its baseline."""

    loss: Loss
    target: Target
    logits: str | None
    baseline_logits: str | None
    fuse: bool
    top_k: int

    def open(self, source: ModelLike, as_baseline: bool = False) -> tuple[ir.Model, ir.Value]:
        """A model and its logits."""
        model = read_model(source)
        check_host(model)
        name, flag = (self.baseline_logits, "--baseline-logits") if as_baseline else (self.logits, "--logits")
        return model, find_logits(model, name, self.loss.input_kind, flag)


@dataclass(frozen=True)
class ScoringGraph:
    """The names of the inputs and outputs that were added, and whether the head was fused."""

    config: Configuration
    head: str
    label: str
    baseline: str | None
    outputs: dict[str, str]


def add_scoring(
    model: ir.Model,
    logits: ir.Value,
    actual: tuple[int, ...],
    scoring: Scoring,
    baseline_dtype: str | None,
    give_log_prob: bool,
) -> ScoringGraph:
    """`actual` is the logits' shape for one batch. `baseline_dtype` adds an input for a baseline's `log p`."""
    static, axis = scoring.target.static_shapes, scoring.loss.axis % len(actual)
    shape = [size if static or index == axis else f"onnxce_rows_{index}" for index, size in enumerate(actual)]
    config = Configuration.of(scoring.loss, shape, dtype_of(logits), None, scoring.target, "primitive", opset_of(model))
    declare(logits, config.dtype, shape)
    head, path = choose_head(config, logits, scoring.fuse)
    op = Builder(model.graph, config.opset, "onnxce/")
    label = op.input(op.unique("label"), *config.inputs()["label"])
    others = []
    if baseline_dtype is not None:
        rows_shape = (math.prod(actual) // actual[axis] if static else None, actual[axis])
        others.append(op.input(op.unique("baseline"), baseline_dtype, rows_shape))
    probe = RowProbe(scoring.top_k, give_log_prob, [op.cast(other, config.working_dtype) for other in others])
    source = head.hidden if head else shielded(op, model, logits)
    if not head and not static:
        source = op.with_size(source, axis, actual[axis])
    rows = Rows(op, config, source, label, head=head, probe=probe)
    values = {"loss": rows.loss, "share": rows.share, **dict(zip(probe.names, rows.probed, strict=True))}
    if len(actual) > 2 and not static:  # Rows are flattened, so labels of another shape could pass unnoticed.
        values["grid"] = op.Slice(source, [0], [1], [axis], name="one_class")
    outputs = {name: str(op.output(value, op.unique(name)).name) for name, value in values.items()}
    return ScoringGraph(config, path, str(label.name), str(others[0].name) if others else None, outputs)
