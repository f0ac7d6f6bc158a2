"""The rule that writes a model's own loss out for a target."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.errors import UnsupportedError
from onnxce.exporters.lowering import lower, scores_of
from onnxce.exporters.ops import Ops
from onnxce.exporters.ops.limits import check_configuration
from onnxce.findings import warn
from onnxce.graph.activations import activation_behind, rearranged, way_back
from onnxce.graph.builder import declare, dtype_of, is_standard, may_be_same, operand, shape_of
from onnxce.graph.host import is_used
from onnxce.graph.own_loss import LOSS_OPERATORS, dropped_smoothing, options_of
from onnxce.loss import NO_LABEL, WEIGHTS, Loss, Shape
from onnxce.rewrites import Match, Replacement
from onnxce.targets import Target

# What `onnxce.torch` has the exporter write: inputs as `export`'s, and `Loss`'s options as attributes.
MARKER_DOMAIN, MARKER = "onnxce", "MarkedLoss"


def is_loss(node: ir.Node) -> bool:
    return is_standard(node, *LOSS_OPERATORS) or (node.domain, node.op_type) == (MARKER_DOMAIN, MARKER)


def has_hard_labels(node: ir.Node) -> bool:
    """PyTorch's exporters write soft labels into SoftmaxCrossEntropyLoss, which has none."""
    label = operand(node, 1)
    return label.dtype is not None and label.dtype.is_integer()


def _input_kind(node: ir.Node) -> str:
    return LOSS_OPERATORS.get(node.op_type) or str(node.attributes["input_kind"].value)


class LowerLoss:
    """It takes over the Sigmoid or LogSoftmax before the loss, and starts from the logits."""

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        if not is_loss(node):
            return None
        scores, label = operand(node), operand(node, 1)
        node.outputs[0].type = node.outputs[0].type or scores.type  # Nothing can infer a marker's.
        if scores.shape is None and label.shape is not None:  # As after an operator that ONNX does not know.
            sizes = shape_of(label)
            shape = (*sizes[:1], None, *sizes[1:]) if has_hard_labels(node) else sizes
            declare(scores, dtype_of(node.outputs[0]), shape)
        earlier, class_axis = activation_behind(model, scores), min(1 - len(shape_of(scores)), -1)
        absorbed = (("probs", "Sigmoid", None), ("log_probs", "LogSoftmax", class_axis))
        if earlier is None or (_input_kind(node), earlier.op_type, earlier.axis) not in absorbed:
            return Match([node])
        return Match([node], earlier)  # An earlier `lower` may have replaced that node already.

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        node, earlier = match.node, match.found
        scores = operand(node) if earlier is None else rearranged(op, earlier.logits, earlier.steps)
        weights = {name: value for name, value in zip(WEIGHTS, node.inputs[2:], strict=False) if value is not None}
        given = {"label": operand(node, 1), **weights}
        loss = _loss_of(node, _input_kind(node) if earlier is None else "logits", weights)
        record: dict[str, Any] = {"operators": [earlier.op_type, node.op_type]} if earlier else {}
        record |= {"scores": scores.name, "label": given["label"].name, "result": node.outputs[0].name}
        record |= {key: getattr(loss, key) for key in ("axis", "input_kind", "binary", "soft_label", "reduction")}
        record["options"] = {name: value for name, value in options_of(loss).items() if value != NO_LABEL}
        if weights:
            record["weights"] = {name: way_back(value)[0].name for name, value in weights.items()}
        is_unbatched = len(shape_of(scores)) < (1 if loss.binary else 2)  # PyTorch takes one example so.
        if is_unbatched:
            scores, given["label"] = (op.Unsqueeze(each, axes=[0]) for each in (scores, given["label"]))
        record["shape"] = shape_of(scores)
        outputs = ["loss", "log_prob"] if any(map(is_used, node.outputs[1:])) else ["loss"]
        values = []
        for old, new in zip(node.outputs, lowered(op, model, loss, scores, outputs, given), strict=False):
            new = op.Squeeze(new, axes=[0]) if is_unbatched and new.shape else new
            values.append(new if new.dtype == old.dtype else op.fit_for(dtype_of(old), new))
        return Replacement(values, record)


def _loss_of(node: ir.Node, input_kind: str, weights: dict[str, ir.Value]) -> Loss:
    options = {name: attribute.value for name, attribute in node.attributes.items()}
    binary, soft_label = bool(options.get("binary")), not has_hard_labels(node)
    if smoothing := dropped_smoothing(node) if is_standard(node) else 0.0:
        found = f"PyTorch's exporter dropped the label_smoothing of {smoothing} from node {node.name!r}"
        warn("smoothing_restored", f"{found}; it is restored, so the loss is now PyTorch's and not this file's")
    return Loss(
        input_kind,
        axis=-1 if binary else 1,
        soft_label=soft_label,
        ignore_index=Loss.ignore_index if soft_label else options.get("ignore_index", NO_LABEL),
        label_smoothing=float(options.get("label_smoothing", smoothing)),
        reduction=options.get("reduction", "mean"),
        convention="paddle" if binary else "torch",
        binary=binary,
        weight="input" if "weight" in weights else None,
        pos_weight="input" if "pos_weight" in weights else None,
    )


def lowered(
    op: Ops, model: ir.Model, loss: Loss, scores: ir.Value, outputs: Sequence[str], given: dict[str, Any]
) -> list[ir.Value]:
    """These outputs of the one lowering, within a model. `given` has the label and the weights."""
    label_dtype = None if "label" not in given or loss.soft_label else dtype_of(given["label"])
    config = configuration_in(op, model, loss, scores, outputs, label_dtype)
    for name, value in given.items():
        _hold_to_shape(name, value, config.inputs()[name][1], may_broadcast=loss.binary and name != "label")
    return list(lower(op, config, scores_of(op, config, model, scores, None), **given).values.values())


def configuration_in(
    op: Ops, model: ir.Model, loss: Loss, scores: ir.Value, outputs: Sequence[str], label_dtype: str | None = None
) -> Configuration:
    # Sizes of one name are taken to be equal, in the whole model.
    shape = [op.unique("size") if size is None else size for size in shape_of(scores)]
    config = Configuration.of(loss, shape, dtype_of(scores), label_dtype, op.target, "primitive", op.opset, outputs)
    free = dict.fromkeys(size for each in model.graph.inputs if each.shape for size in shape_of(each))
    hint = " ".join(f"--dim {size}=SIZE" for size in free if isinstance(size, str))
    check_configuration(config, hint or "a new export with fixed sizes")
    return config


def _hold_to_shape(name: str, value: ir.Value, needed: Shape, may_broadcast: bool) -> None:
    if value.shape is None and not may_broadcast:
        declare(value, dtype_of(value), needed)
    actual = shape_of(value)
    if not (may_broadcast or may_be_same(actual, needed)):
        raise UnsupportedError(f"its {name} {value.name!r} has shape {actual}, but the scores need {needed}")
