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
from onnxce.graph.builder import is_standard, operand
from onnxce.graph.host import drop_unused, is_used, upstream, within
from onnxce.loss import NO_LABEL, WEIGHTS, Loss

LOSS_OPERATORS = {"SoftmaxCrossEntropyLoss": "logits", "NegativeLogLikelihoodLoss": "log_probs"}
LOWERED_KEY = f"{METADATA_KEY}.lowered"
_FORMAT_VERSION = 1
LABEL_NAMES = ("label", "labels")
# PyTorch's exporter drops the smoothing, but leaves the call's text on the node.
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

    def to_metadata(self) -> dict[str, str]:
        return {LOWERED_KEY: json.dumps({"format_version": _FORMAT_VERSION} | asdict(self), sort_keys=True)}


class OwnLoss(NamedTuple):
    """A tensor is None where it is no part of the main graph."""

    scores: ir.Value | None
    label: ir.Value | None
    results: list[ir.Value]
    axis: int = 1
    input_kind: str = "logits"
    binary: bool = False
    options: Mapping[str, Any] = {}

    def flags_missing_from(self, loss: Loss) -> list[str]:
        """For the `options` that it sets and `loss` lacks."""
        flags = []
        for name, value in self.options.items():
            is_lacking = getattr(loss, name) is None if name in WEIGHTS else getattr(loss, name) != value
            if is_lacking and value != getattr(Loss, name):
                flags.append(f"--{name.replace('_', '-')} {'LIST' if name in WEIGHTS else value}")
        return flags


def options_of(loss: Loss) -> dict[str, Any]:
    """Those that change a figure without any error."""
    return {name: getattr(loss, name) for name in ("ignore_index", "label_smoothing", "temperature", *WEIGHTS)}


def dropped_smoothing(node: ir.Node) -> float:
    call = _SMOOTHED_CALL.search(node.metadata_props.get("pkg.torch.onnx.fx_node", ""))
    return float(call[1]) if call else 0.0


def own_losses(model: ir.Model) -> Iterator[OwnLoss]:
    graph = model.graph
    named = {value.name: value for value in (*graph.inputs, *(value for node in graph for value in node.outputs))}
    config, attached_to = Configuration.from_metadata(model.metadata_props)
    if config is not None:
        results = [named[name] for name in config.outputs if name in named]
        loss = config.loss
        yield OwnLoss(
            named.get(attached_to), None, results, config.axis, loss.input_kind, loss.binary, options_of(loss)
        )
        return
    record = LoweringRecord.of(model.metadata_props)
    for each in record.replaced if record else ():
        if "label" in each and each["result"] in named:
            scores, label = named.get(each["scores"]), named.get(each["label"])
            reading = (each[key] for key in ("axis", "input_kind", "binary", "options"))
            yield OwnLoss(scores, label, [named[each["result"]]], *reading)
    for node in graph:
        for inner in within(node):
            if is_standard(inner, *LOSS_OPERATORS):
                scores, label = (named.get(operand(inner, position).name) for position in (0, 1))
                options = {
                    "ignore_index": inner.attributes.get_int("ignore_index", Loss.ignore_index),
                    "label_smoothing": dropped_smoothing(inner),
                    "weight": "input" if any(inner.inputs[2:]) else None,
                }
                yield OwnLoss(scores, label, list(node.outputs), 1, LOSS_OPERATORS[inner.op_type], False, options)


def loss_outputs(model: ir.Model, logits: ir.Value | None = None) -> list[ir.Value]:
    """The outputs that come from a loss. One written by hand is known by an input that `logits` do not need.

    That input is called `label` or `labels`, or the model gives nothing but single numbers.
    """
    sources = {value for loss in own_losses(model) for value in loss.results}
    if logits is not None:
        only_numbers = all(value.shape is not None and value.shape.rank() == 0 for value in model.graph.outputs)
        fed = (value for value in model.graph.inputs if not value.is_initializer())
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
