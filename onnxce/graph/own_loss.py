"""The loss that a model has already: as standard nodes, as `lower` left it, or as `attach` added it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

import onnx_ir as ir

from onnxce.configuration import METADATA_KEY, Configuration
from onnxce.errors import InputError
from onnxce.graph.builder import is_standard, operand
from onnxce.graph.host import drop_unused, is_used, upstream, within

LOSS_OPERATORS = {"SoftmaxCrossEntropyLoss": "logits", "NegativeLogLikelihoodLoss": "log_probs"}
LOWERED_KEY = f"{METADATA_KEY}.lowered"
_FORMAT_VERSION = 1
_LABEL_NAMES = ("label", "labels")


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


def own_losses(model: ir.Model) -> Iterator[OwnLoss]:
    graph = model.graph
    named = {value.name: value for value in (*graph.inputs, *(value for node in graph for value in node.outputs))}
    config, attached_to = Configuration.from_metadata(model.metadata_props)
    if config is not None:
        results = [named[name] for name in config.outputs if name in named]
        yield OwnLoss(named.get(attached_to), None, results, config.axis, config.loss.input_kind, config.loss.binary)
        return
    record = LoweringRecord.of(model.metadata_props)
    for each in record.replaced if record else ():
        if "result" in each and each["result"] in named:
            scores, label = named.get(each["scores"]), named.get(each["label"])
            yield OwnLoss(scores, label, [named[each["result"]]], each["axis"], each["input_kind"], each["binary"])
    for node in graph:
        for inner in within(node):
            if is_standard(inner, *LOSS_OPERATORS):
                scores, label = (named.get(operand(inner, position).name) for position in (0, 1))
                yield OwnLoss(scores, label, list(node.outputs), 1, LOSS_OPERATORS[inner.op_type])


def loss_outputs(model: ir.Model, logits: ir.Value | None = None) -> list[ir.Value]:
    """The outputs that come from a loss. One written by hand is known by a label input that `logits` do not need."""
    sources = {value for loss in own_losses(model) for value in loss.results}
    if logits is not None:
        sources |= {value for value in model.graph.inputs if str(value.name).lower() in _LABEL_NAMES}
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
