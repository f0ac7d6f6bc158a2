"""The loss that a model has already: as standard nodes, as `lower` left it, or as `attach` added it."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import onnx_ir as ir

from onnxce.configuration import METADATA_KEY, Configuration
from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.findings import Finding, report
from onnxce.graph.builder import fed_inputs, is_standard, operand, shape_of
from onnxce.graph.host import REARRANGING, drop_unused, is_used, upstream, within
from onnxce.loss import NO_LABEL, WEIGHTS, Loss

LOSS_OPERATORS = {"SoftmaxCrossEntropyLoss": "logits", "NegativeLogLikelihoodLoss": "log_probs"}
LOWERED_KEY = f"{METADATA_KEY}.lowered"
_FORMAT_VERSION = 1
LABEL_NAMES = ("label", "labels")
# PyTorch's exporter drops the smoothing, but leaves the call's text on the node.
_CALL_TEXT, _SIGNATURE = "pkg.torch.onnx.fx_node", "pkg.torch.export.ExportedProgram.graph_signature"
_CALL_NAME = re.compile(r"(?<![\w.])cross_entropy_loss(?:_\d+)?\b")
_SMOOTHED_CALL = re.compile(r"cross_entropy_loss\.default\]\(args = \((?:[^,()]+, ){5}([\d.e-]+)\)")


@dataclass
class LoweringRecord:
    """What `lower` did. Each of `replaced` has `node`, `operators` and `shape`; a loss also says what it reads."""

    target: str
    label_dtype: str | None = None
    dims: dict[str, int] = field(default_factory=dict)
    replaced: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, metadata: Mapping[str, str]) -> Self | None:
        if LOWERED_KEY not in metadata:
            return None
        try:
            record = json.loads(metadata[LOWERED_KEY])
            if (version := record.pop("format_version")) != _FORMAT_VERSION:
                raise InputError(f"it has format version {version}, and this onnxce reads {_FORMAT_VERSION}")
            return cls(**record)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"the model's metadata {LOWERED_KEY} cannot be read: {error}") from None

    def check_labels(self, inputs: Mapping[str, Array]) -> None:
        """Refuse a bad hard label in an input that goes straight to a loss."""
        for each in self.replaced:
            if each.get("label") in inputs and not each["soft_label"] and isinstance(classes := each["shape"][1], int):
                loss = Loss(ignore_index=each["options"].get("ignore_index", NO_LABEL))
                loss.check_label_range(np.atleast_1d(inputs[each["label"]]), classes)

    @property
    def weights(self) -> list[str]:
        """The tensors that losses take their weights from."""
        return [name for each in self.replaced for name in each.get("weights", {}).values()]

    def to_metadata(self) -> dict[str, str]:
        return {LOWERED_KEY: json.dumps({"format_version": _FORMAT_VERSION} | asdict(self), sort_keys=True)}


class OwnLoss(NamedTuple):
    """`scores` is None where it is no part of the main graph. `shifts` says that the labels are cut, as for a shift.

    `options` are `Loss`'s. Weights that the file does not hold as one list are `"input"`.
    """

    scores: ir.Value | None
    results: list[ir.Value]
    axis: int
    input_kind: str
    binary: bool
    options: Mapping[str, Any]
    shifts: bool


def options_of(loss: Loss) -> dict[str, Any]:
    """Those that change a figure without any error."""
    return {name: getattr(loss, name) for name in ("ignore_index", "label_smoothing", "temperature", *WEIGHTS)}


def _smoothing_of_call(node: ir.Node) -> float:
    call = _SMOOTHED_CALL.search(node.metadata_props.get(_CALL_TEXT, ""))
    return float(call[1]) if call else 0.0


def dropped_smoothing(node: ir.Node) -> float:
    """None is dropped if the exporter wrote arithmetic for the same call, as one that keeps the smoothing must."""
    call = node.metadata_props.get(_CALL_TEXT)
    if not (smoothing := _smoothing_of_call(node)):
        return 0.0
    others = (each for each in node.graph or () if each is not node and each.metadata_props.get(_CALL_TEXT) == call)
    return smoothing if all(is_standard(each, "Cast", "Constant", "Identity", *REARRANGING) for each in others) else 0.0


def refuse_merged_losses(model: ir.Model) -> None:
    """Once PyTorch's exporter has dropped their smoothing, it writes two calls that differed in it as one node."""
    calls = {node: _CALL_NAME.findall(node.metadata_props.get(_CALL_TEXT, "")) for node in model.graph.all_nodes()}
    losses = [node for node, names in calls.items() if names and is_standard(node, *LOSS_OPERATORS)]
    written = {calls[node][0] for node in losses}
    returned = _CALL_NAME.findall(model.graph.metadata_props.get(_SIGNATURE, ""))
    for node in losses:
        users = node.outputs[0].consumers()
        wanted = {name for user in users for name in (returned if is_standard(user, "Identity") else calls[user])}
        if wanted - written:
            message = (
                f"PyTorch's exporter merged two cross-entropies into the node {node.name!r}, and the file does not say "
                "what label_smoothing the second had; export the module with onnxce.torch.export"
            )
            report(Finding("merged_losses", "wrong" if dropped_smoothing(node) else "unverified", message))


def own_losses(model: ir.Model) -> Iterator[OwnLoss]:
    graph = model.graph
    computed = (value for node in graph for value in node.outputs)
    named = {value.name: value for value in (*graph.inputs, *graph.initializers.values(), *computed)}
    config, attached_to = Configuration.from_metadata(model.metadata_props)
    if config is not None:
        results, loss = [named[name] for name in config.outputs if name in named], config.loss
        options = options_of(loss) | {key: getattr(loss, key) for key in ("soft_label", "reduction", "convention")}
        shifts = "label" in named and shape_of(named["label"]) != config.inputs()["label"][1]
        yield OwnLoss(named.get(attached_to), results, config.axis, loss.input_kind, loss.binary, options, shifts)
        return
    record = LoweringRecord.of(model.metadata_props)
    for each in record.replaced if record else ():
        if "label" in each and each["result"] in named:
            options = each["options"] | {key: each[key] for key in ("soft_label", "reduction")}
            options |= {key: _weights(named.get(name)) for key, name in each.get("weights", {}).items()}
            options["convention"] = "paddle" if each["binary"] else "torch"
            scores, results = named.get(each["scores"]), [named[each["result"]]]
            shifts = _is_cut(named.get(each["label"]))
            yield OwnLoss(scores, results, each["axis"], each["input_kind"], each["binary"], options, shifts)
    for node in graph:
        for inner in within(node):
            if is_standard(inner, *LOSS_OPERATORS):
                scores, label = (named.get(operand(inner, position).name) for position in (0, 1))
                options = {
                    "ignore_index": inner.attributes.get_int("ignore_index", Loss.ignore_index),
                    "label_smoothing": _smoothing_of_call(inner),
                    "weight": _weights(operand(inner, 2)) if any(inner.inputs[2:]) else None,
                    "soft_label": label is not None and label.dtype is not None and label.dtype.is_floating_point(),
                    "reduction": inner.attributes.get_string("reduction", "mean"),
                    "convention": "torch",
                }
                kind = LOSS_OPERATORS[inner.op_type]
                yield OwnLoss(scores, list(node.outputs), 1, kind, False, options, _is_cut(label))


def _weights(value: ir.Value | None) -> tuple[float, ...] | str:
    while value is not None and is_standard(node := value.producer(), "Cast", "Identity"):
        value = operand(node)
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.size != [1, *tensor.shape][-1]:
        return "input"
    return tuple(tensor.numpy().astype(np.float64).ravel().tolist())


def _is_cut(label: ir.Value | None) -> bool:
    """By a Slice on its way from the input. Those that only compute a shape do not count."""
    while label is not None and (node := label.producer()) is not None and node.inputs:
        if is_standard(node, "Slice"):
            return True
        label = node.inputs[1 if is_standard(node, "Where") else 0]
    return False


def loss_outputs(model: ir.Model, logits: ir.Value | None = None) -> list[ir.Value]:
    """The outputs that come from a loss. One written by hand is known by an input that `logits` do not need.

    That input is called `label` or `labels`, or the model gives nothing but single numbers.
    """
    sources = {value for loss in own_losses(model) for value in loss.results}
    if logits is not None:
        only_numbers = all(value.shape is not None and value.shape.rank() == 0 for value in model.graph.outputs)
        fed = fed_inputs(model.graph)
        sources |= {value for value in fed if only_numbers or str(value.name).lower() in LABEL_NAMES}
        sources -= upstream([logits])
    for node in model.graph if sources else ():
        if any(each in sources for inner in within(node) for each in inner.inputs):
            sources.update(node.outputs)
    return [value for value in model.graph.outputs if value in sources]


def label_inputs(model: ir.Model, logits: ir.Value) -> list[ir.Value]:
    """The inputs that only the model's own loss needs."""
    outputs = loss_outputs(model, logits)
    of_loss_alone = upstream(outputs) - upstream([logits]) if outputs else set()
    return [value for value in model.graph.inputs if value in of_loss_alone]


def remove_own_loss(model: ir.Model, logits: ir.Value, and_other_outputs: bool) -> list[str]:
    """Returns the names of the outputs and inputs that went with the loss."""
    graph, outputs, labels = model.graph, loss_outputs(model, logits), label_inputs(model, logits)
    for value in list(graph.outputs) if and_other_outputs else outputs:
        graph.outputs.remove(value)
    if not outputs:
        return []
    drop_unused(model, keep=[logits])
    labels = [value for value in labels if not is_used(value)]
    for value in labels:
        graph.inputs.remove(value)
    drop_unused(model, keep=[logits])  # An old exporter lists weights as inputs too.
    for key in (METADATA_KEY, LOWERED_KEY):
        model.metadata_props.pop(key, None)
    return [str(value.name) for value in (*outputs, *labels)]
