"""A model with its own loss and softmax nodes replaced for one target."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.dtypes import LABEL_TYPES, type_name
from onnxce.errors import InputError, UnsupportedError, brief
from onnxce.exporters.ops import Ops
from onnxce.exporters.ops.limits import check_inputs
from onnxce.files import PathLike, check_output
from onnxce.findings import note, warn
from onnxce.graph.builder import dtype_of, fed_inputs, opset_of
from onnxce.graph.classical import note_if_unzipped
from onnxce.graph.host import fix_dimensions, inline_functions_with
from onnxce.graph.model_files import ModelLike, all_nodes, files_of_model, finished, read_model, remove_source_traces
from onnxce.graph.own_loss import LOSS_OPERATORS, LoweringRecord, refuse_merged_losses
from onnxce.graph.precompiled import warn_if_precompiled
from onnxce.graph.shapes import infer_shapes
from onnxce.rewrites import Match, Replacement, Rewrite, rewritten
from onnxce.rewrites.labels import PadLabels, SliceLabels, retype_labels, way_to_labels
from onnxce.rewrites.losses import MARKER, MARKER_DOMAIN, LowerLoss, has_hard_labels, is_loss
from onnxce.rewrites.remedy import Remedy
from onnxce.rewrites.softmax import LogOfProbability, LowerLogSumExp, LowerSoftmax
from onnxce.targets import Target, TargetLike, load_target
from onnxce.targets.target import FIRST_OPSET

RULES: list[Rewrite] = [LowerLoss(), LowerSoftmax(), LowerLogSumExp(), LogOfProbability()]
# Those that a rule's match ends in. A local function that holds one is expanded, so that the rule sees it.
OPERATORS = {*LOSS_OPERATORS, MARKER, "LogSoftmax", "Softmax", "ReduceLogSumExp", "Log"}


class Lowering(Remedy):
    """These rules, for `repair` to try."""

    name, does = "lower", "a loss, a Softmax or a logarithm gets the form that `onnxce lower` gives it"

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        matches = ((rule, rule.match(node, model, target)) for rule in RULES)
        return next((Match(match.nodes, (rule, match)) for rule, match in matches if match is not None), None)

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        rule: Rewrite = match.found[0]
        return rule.replace(match.found[1], model, op)


class Lowered(NamedTuple):
    """`replaced` has an entry for each node, and `retyped` the names of the inputs whose type changed."""

    model: ir.Model
    replaced: list[dict[str, Any]]
    retyped: list[str]


def lower(
    model: ModelLike,
    output: PathLike | None = None,
    target: TargetLike = "onnx",
    dims: Mapping[str, int] | None = None,
    label_dtype: Any = None,
) -> onnx.ModelProto:
    """Replace a model's loss, LogSoftmax, ReduceLogSumExp and unsafe Softmax nodes. The source is not changed.

    The metadata entry `onnxce.lowered` lists what was replaced.

    Args:
        model: An `onnx.ModelProto` or a path.
        output: Where to save the result. External weights are then copied to `OUTPUT.data` and never loaded.
        target: A target's name, the path of a profile, or a `Target`.
        dims: Sizes for symbolic dimensions of the model's inputs, for a target that needs static shapes.
        label_dtype: int32 or int64. By default labels keep their type, if the target has it.
    """
    device = load_target(target)
    opened = open_to_lower(model, device)
    sources = files_of_model(model, opened)
    if output is not None:
        check_output(output, [*sources, None if isinstance(target, Target) else target])
    if not isinstance(dims, Mapping | None):
        raise InputError(f"dims must map names to sizes, not {brief(dims)}")
    return finished(lower_opened(opened, device, dims or {}, label_dtype).model, output, sources)


def open_to_lower(source: ModelLike, target: Target) -> ir.Model:
    model, least = read_model(source), max(target.opsets[0], FIRST_OPSET)
    if opset_of(model) < FIRST_OPSET:
        note("opset", f"the model is converted from opset {opset_of(model)} to {least}, the first that onnxce writes")
        model = read_model(source, least)
    model.ir_version = max(model.ir_version, 4)  # Before that, every constant had to be an input too.
    return model


def lower_opened(model: ir.Model, target: Target, dims: Mapping[str, int], label_dtype: Any) -> Lowered:
    """The model itself is not changed."""
    original, model = model, model.clone()
    record = _record_so_far(model, target)
    warn_if_precompiled(model)
    note_if_unzipped(model)
    refuse_merged_losses(model)
    inline_functions_with(model, OPERATORS)
    fix_dimensions(model, {name: size for name, size in dims.items() if record.dims.get(name) != size})
    record.dims |= {name: int(size) for name, size in dims.items()}
    infer_shapes(model)
    op = Ops(model.graph, opset_of(model), target.at_any_opset())
    readers = [node for node in model.graph.all_nodes() if is_loss(node) and has_hard_labels(node)]
    retyped = _settle_labels(op, readers, record, label_dtype)
    labels = {value.name for value in way_to_labels(op, readers) if value.dtype and value.dtype.is_integer()}
    model, replaced = rewritten(model, [*RULES, PadLabels(labels), SliceLabels(labels)], target)
    if not any(node.domain == MARKER_DOMAIN for node in all_nodes(model)):
        model.opset_imports.pop(MARKER_DOMAIN, None)
    check_inputs(target, model.graph)
    remove_source_traces(model)
    _report_the_rest(model, target)
    record.replaced += replaced
    model.metadata_props.update(record.to_metadata())
    if original.metadata_props == model.metadata_props:
        return Lowered(original, [], [])  # Without the shapes that were inferred on the way.
    return Lowered(model, replaced, retyped)


def _record_so_far(model: ir.Model, target: Target) -> LoweringRecord:
    """Nodes that were written for one target cannot be told from the model's own, so they cannot be redone."""
    record, (config, _) = LoweringRecord.of(model.metadata_props), Configuration.from_metadata(model.metadata_props)
    earlier = record.target if record and record.replaced else config.target.name if config else target.name
    if earlier != target.name:
        found = f"onnxce wrote part of this model for target {earlier!r}, not {target.name!r}"
        raise UnsupportedError(f"{found}; start from the original")
    record = record or LoweringRecord(target.name)
    record.target = target.name
    return record


def _settle_labels(op: Ops, readers: list[ir.Node], record: LoweringRecord, asked: Any) -> list[str]:
    dtype = None if asked is None else type_name("label_dtype", asked, LABEL_TYPES)
    if not readers:
        if dtype not in (None, record.label_dtype):
            raise InputError(f"label_dtype {dtype} would have no effect: no loss with hard labels is left to replace")
        return []
    usable = [name for name in LABEL_TYPES if name in op.target.types] or LABEL_TYPES
    own = {dtype_of(node.inputs[1]) for node in readers if node.inputs[1]}
    if dtype is None and own.issubset(usable):
        record.label_dtype = own.pop() if len(own) == 1 else None
        return []
    record.label_dtype = dtype or usable[0]
    return retype_labels(op, readers, record.label_dtype)


def _report_the_rest(model: ir.Model, target: Target) -> None:
    nodes = (node for node in all_nodes(model) if node.op_identifier() not in model.functions)
    unlisted = Counter(node.op_type for node in nodes if not target.supports(node.op_type))
    del unlisted["Constant"]
    if unlisted:
        listing = ", ".join(f"{operator} ({count})" for operator, count in sorted(unlisted.items()))
        found = f"target {target.name!r} does not list these nodes of the model"
        note("unlisted_nodes", f"{found}, so they are not vouched for: {listing}")
    fed = (value for value in fed_inputs(model.graph) if isinstance(value.type, ir.TensorType))
    foreign = [f"{value.name} ({dtype_of(value)})" for value in fed if dtype_of(value) not in target.types]
    if foreign and target.operators is not None:
        note("unlisted_types", f"target {target.name!r} does not list the type of these inputs: {', '.join(foreign)}")
    first, last = target.opsets
    if not first <= opset_of(model) <= last:
        warn("opset", f"target {target.name!r} takes opsets {first} to {last}, but the model has {opset_of(model)}")
