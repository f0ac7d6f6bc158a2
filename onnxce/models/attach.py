"""A loss added to a user's model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
import onnx_ir as ir

from onnxce.configuration import EXPORT_KEYS, METADATA_KEY, Configuration, checked_outputs
from onnxce.errors import InputError, UnsupportedError, from_keywords
from onnxce.exporters.export import report_known_faults, wrong_lowering
from onnxce.exporters.lowering import add_label_inputs, add_outputs, lower, scores_of, settled
from onnxce.exporters.ops import Ops
from onnxce.exporters.schedule.plan import choose_head
from onnxce.files import PathLike
from onnxce.findings import note, report, stop
from onnxce.graph.builder import declare, dtype_of, fixed, opset_of, resized, shape_of
from onnxce.graph.classical import note_if_unzipped
from onnxce.graph.host import drop_unused, fix_dimensions, free_names
from onnxce.graph.model_files import ModelLike, files_of_model, finished, read_model, remove_source_traces
from onnxce.graph.own_loss import label_inputs, loss_outputs, remove_own_loss
from onnxce.graph.own_options import losses_of, own_options
from onnxce.graph.precompiled import warn_if_precompiled
from onnxce.graph.scores import ScoredTensor, find_scores, own_activation, what_was_taken
from onnxce.graph.signature import input_specs
from onnxce.loss import Loss, describe_options, require_loss
from onnxce.models.score_kind import made_up_inputs, needs_a_run, settled_by_a_run, what_the_run_showed
from onnxce.runtime.providers import Provider
from onnxce.targets import TargetLike
from onnxce.targets.target import FIRST_OPSET

HEAD_KEY = f"{METADATA_KEY}.head"


@dataclass(frozen=True)
class Attachment:
    """The options of `attach`, which docs/reference.md explains. Those that `export` has too mean the same."""

    logits: str | None = None
    shift: bool | None = None
    loss_only: bool = False
    fuse: bool = True
    dims: Mapping[str, int] = field(default_factory=dict)
    check: bool = True
    label_dtype: Any = None
    target: TargetLike = "onnx"
    lowering: str = "auto"
    outputs: Sequence[str] = ("loss",)
    name: str | None = None
    grad_scale: float = 1.0


def attach(
    model: ModelLike, loss: Loss | None = None, output: PathLike | None = None, **options: Any
) -> onnx.ModelProto:
    """Add a `label` input and a `loss` output to a model, at its own opset. The source is not changed.

    Args:
        model: An `onnx.ModelProto` or a path.
        loss: By default the model's own, or else the mean cross-entropy.
        output: Where to save the result. External weights are then copied to `OUTPUT.data` and never loaded.
        options: `logits`, `shift`, `loss_only`, `fuse`, `dims`, `check`, and `export`'s `label_dtype`, `target`,
            `lowering`, `outputs`, `name` and `grad_scale`.
    """
    opened = read_model(model)
    sources = files_of_model(model, opened)
    attach_to(opened, Loss() if loss is None else loss, from_keywords(Attachment, options))
    return finished(opened, output, sources)


def check_host(model: ir.Model) -> None:
    if opset_of(model) < FIRST_OPSET:
        found = f"the model has opset {opset_of(model)}, and onnxce needs {FIRST_OPSET} or later"
        raise UnsupportedError(f"{found}; convert it with onnx.version_converter")
    model.ir_version = max(model.ir_version, 4)  # Before that, every constant had to be an input too.


def attach_to(model: ir.Model, loss: Loss, options: Attachment) -> tuple[Configuration, str]:
    """Edit `model` in place. Returns the configuration of the loss that it now has, and the tensor that it reads."""
    require_loss(loss)
    check_host(model)
    warn_if_precompiled(model)
    note_if_unzipped(model)
    fix_dimensions(model, options.dims)
    loss, scores = _settled_scores(model, loss, options)
    stays = own_activation(model, scores)
    logits, dtype, loss = scores.to_read(model), dtype_of(scores.given), replace(loss, input_kind=scores.input_kind)
    shared = {key: getattr(options, key) for key in EXPORT_KEYS if hasattr(options, key)}
    config = Configuration.of(loss, shape_of(logits), dtype, opset=opset_of(model), **shared)
    ours = [*list(config.inputs())[1:], *config.outputs]
    _make_way(model, logits, ours, options)
    head, path = None, "plain: the model's own outputs are kept"
    if options.loss_only:
        head, path = choose_head(config, logits, options.fuse)
    if head is not None:
        config = _as_free_as(config, head.hidden)
    config = settled(config, head, sizes_hint="--dim batch=32")
    report_known_faults(config, options.check)
    if options.check and stays is not None and stays.op_type == "LogSoftmax":
        _refuse_wrong_log_softmax(config)
    free_names(model, ours)
    op = Ops(model.graph, config.opset, config.target, f"{config.name or 'loss'}/", reserved=ours)
    attached_to = str(logits.name)
    source = scores_of(op, config, model, logits, head)
    given = add_label_inputs(op, config)
    if options.shift:
        config, source, given["label"] = _shifted(op.section("shift"), config, source, given["label"])
    add_outputs(op, lower(op, config, source, **given, head=head))
    if options.loss_only:
        drop_unused(model)
    remove_source_traces(model)
    model.metadata_props.update({METADATA_KEY: config.to_metadata(attached_to), HEAD_KEY: path})
    return config, scores.name


def _settled_scores(model: ir.Model, loss: Loss, options: Attachment) -> tuple[Loss, ScoredTensor]:
    """The loss with the options of the model's own, and what it is to read."""
    taken = own_options(model, options.logits, loss, "--logits", "the model") or {}
    loss = loss.with_defaults(**taken)
    if taken:
        note("own_loss", f"the options of the model's own loss are kept: {describe_options(taken)}")
    as_given = loss.input_kind != "logits" and "grad" in checked_outputs(loss, options.outputs)
    scores = find_scores(model, options.logits, loss, as_given=as_given)
    if options.shift is None and any(own.shifts for own in losses_of(model, scores.given)):
        stop("shift", "the model's own loss cuts its labels, as a language model's does; use --shift, or --no-shift")
    report(*what_was_taken(model, scores))
    if needs_a_run(model, scores, loss):
        copy = model.clone()
        attempts = made_up_inputs(input_specs(copy.graph))
        found = settled_by_a_run(copy, find_scores(copy, options.logits, loss), loss, attempts, Provider())
        scores = found._replace(given=scores.given)
        for finding in what_the_run_showed(scores):
            report(finding._replace(severity="wrong") if scores.are_margins else finding)
    return loss, scores


def _refuse_wrong_log_softmax(config: Configuration) -> None:
    """The model's own is the one that the lowering `nll` starts with."""
    as_nll = replace(config, loss=Loss(axis=config.loss.axis), lowering="nll", opset=max(config.opset, 12))
    if any(wrong_lowering(as_nll, config.target)):
        found = "the loss would read the model's own LogSoftmax, which is known to be wrong"
        remedy = "leave out --input-kind, or replace that node with `onnxce lower` first"
        stop("wrong_node", f"{found} on target {config.target.name!r}; {remedy}")


def _make_way(model: ir.Model, logits: ir.Value, ours: Sequence[str], options: Attachment) -> None:
    """A model's own loss goes, unless it has other names than ours and the logits are on offer beside it."""
    outputs = loss_outputs(model, logits)
    clashes = any(value.name in ours for value in (*outputs, *label_inputs(model, logits)))
    is_on_offer = options.logits is not None or len(model.graph.outputs) > len(outputs)
    if outputs and is_on_offer and not (clashes or options.loss_only):
        note("own_loss", f"the model's own loss, {outputs[0].name!r}, stays as it is; --loss-only drops it")
    elif dropped := remove_own_loss(model, logits, and_other_outputs=options.loss_only):
        names = ", ".join(map(repr, dropped))
        note("own_loss", f"the new loss reads {logits.name!r}; the model's own is dropped, with {names}")


def _as_free_as(config: Configuration, hidden: ir.Value) -> Configuration:
    """Where the head reads the model's input, a size that the input leaves open is open, whatever the output says."""
    sizes = zip(config.shape[:-1], shape_of(hidden), strict=False)
    free = [theirs if fixed(ours) and not fixed(theirs) else ours for ours, theirs in sizes]
    return replace(config, shape=(*free, config.shape[-1]))


def _shifted(
    op: Ops, config: Configuration, source: ir.Value, label: ir.Value
) -> tuple[Configuration, ir.Value, ir.Value]:
    """Drop the last position's scores and the first position's label. Positions are the last axis but classes."""
    if len(config.shape) < 3:
        raise InputError(f"--shift needs logits with batch, position and class axes, not the shape {config.shape}")
    axis = max(other for other in range(len(config.shape)) if other != config.axis)
    length = config.shape[axis]
    if isinstance(length, int) and length < 2:
        raise InputError(f"--shift needs two positions or more, but the logits have shape {config.shape}")
    shorter = length - 1 if isinstance(length, int) else f"{length} - 1"

    def cut(value: ir.Value, position: int, start: int, stop: int, name: str) -> ir.Value:
        result = (op.slice_labels if value is label else op.Slice)(value, [start], [stop], [position], name=name)
        return declare(result, dtype_of(value), resized(shape_of(value), position, shorter))

    label_axis = axis if len(shape_of(label)) == len(config.shape) else len(config.shape) - 2
    scores = cut(source, axis, 0, -1, "all_but_last")
    labels = cut(label, label_axis, 1, 2**31 - 1, "all_but_first")
    return replace(config, shape=resized(config.shape, axis, shorter)), scores, labels
