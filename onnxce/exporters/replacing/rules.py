"""Which nodes are replaced, and by what. A rule gives the node's new results, or None if the node stays."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxce.dtypes import HALF_TYPES
from onnxce.errors import UnsupportedError
from onnxce.exporters.ops.limits import has_static_classes_only
from onnxce.exporters.replacing.site import Site
from onnxce.findings import note, stop, warn
from onnxce.graph.activations import activation_behind, class_axis, first_axis, rearranged, way_back
from onnxce.graph.builder import declare, dtype_of, fixed, is_standard, operand, resized, shape_of
from onnxce.graph.host import is_used
from onnxce.graph.own_loss import LOSS_OPERATORS, dropped_smoothing, options_of
from onnxce.graph.shapes import small_constant
from onnxce.loss import NO_LABEL, WEIGHTS, Loss

# What `onnxce.torch` has the exporter write: inputs as `export`'s, and `Loss`'s options as attributes.
MARKER_DOMAIN, MARKER = "onnxce", "MarkedLoss"


Results = list[ir.Value] | None


def is_loss(node: ir.Node) -> bool:
    return is_standard(node, *LOSS_OPERATORS) or (node.domain, node.op_type) == (MARKER_DOMAIN, MARKER)


def has_hard_labels(node: ir.Node) -> bool:
    """PyTorch's exporters write soft labels into SoftmaxCrossEntropyLoss, which has none."""
    label = operand(node, 1)
    return label.dtype is not None and label.dtype.is_integer()


def _loss(site: Site) -> Results:
    node, scores, label = site.node, operand(site.node), operand(site.node, 1)
    options = {name: attribute.value for name, attribute in node.attributes.items()}
    binary, soft_label = bool(options.get("binary")), not has_hard_labels(node)
    kind = LOSS_OPERATORS.get(node.op_type) or options["input_kind"]
    node.outputs[0].type = node.outputs[0].type or scores.type  # Nothing can infer a marker's.
    if scores.shape is None and label.shape is not None:  # As after an operator that ONNX does not know.
        sizes = shape_of(label)
        declare(scores, dtype_of(node.outputs[0]), sizes if soft_label else (*sizes[:1], None, *sizes[1:]))
    earlier, rank = activation_behind(site.model, scores), len(shape_of(scores))
    if earlier and (kind, earlier.op_type, earlier.axis) in (
        ("probs", "Sigmoid", None),
        ("log_probs", "LogSoftmax", min(1 - rank, -1)),
    ):
        scores, kind = rearranged(site.op, site.absorb(earlier), earlier.steps), "logits"
    if smoothing := dropped_smoothing(node) if is_standard(node) else 0.0:
        warn(
            "smoothing_restored",
            f"PyTorch's exporter dropped the label_smoothing of {smoothing} from node {node.name!r}; it is restored, "
            "so the loss is now PyTorch's and not this file's",
        )
    weights = {name: value for name, value in zip(WEIGHTS, node.inputs[2:], strict=False) if value is not None}
    loss = Loss(
        kind,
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
    site.entry |= {"scores": scores.name, "label": label.name, "result": node.outputs[0].name}
    site.entry |= {key: getattr(loss, key) for key in ("axis", "input_kind", "binary", "soft_label", "reduction")}
    site.entry["options"] = {name: value for name, value in options_of(loss).items() if value != NO_LABEL}
    if weights:
        site.entry["weights"] = {name: way_back(value)[0].name for name, value in weights.items()}
    outputs = ["loss", "log_prob"] if any(map(is_used, node.outputs[1:])) else ["loss"]
    return site.loss(loss, scores, outputs, label=label, **weights)


def _activation(site: Site) -> Results:
    """Its entry lets `attach` and `eval` still find the logits."""
    node = site.node
    site.entry |= {"activation": node.op_type, "scores": operand(node).name, "result": node.outputs[0].name}
    site.entry["axis"] = class_axis(node, site.op.opset)
    return [site.distribution("softmax" if node.op_type == "Softmax" else "log_prob", node)]


def _softmax(site: Site) -> Results:
    node, target, scores = site.node, site.op.target, operand(site.node)
    is_half = target.precision == "float16" or scores.dtype is None or dtype_of(scores) in HALF_TYPES
    is_listed = target.supports("Softmax", None if scores.dtype is None else dtype_of(scores))
    if is_listed and not (is_half and target.longest_softmax):
        return None
    sizes = [None] if not scores.shape else shape_of(scores)[site.axis(first_axis(node, site.op.opset), scores) :]
    length = math.prod(fixed(size) or math.inf for size in sizes[: 1 if site.op.opset >= 13 else None])
    if is_listed and length <= (target.longest_softmax or 0):
        return None
    if is_listed and length == math.inf and has_static_classes_only(target):
        note(
            "softmax_stays",
            f"a Softmax over an axis of unknown length stays; on target {target.name!r} it is right up to a length of "
            f"{target.longest_softmax:,}. Fix the sizes with --dim to have longer ones replaced",
        )
        return None
    return _activation(site)


def _log(site: Site) -> Results:
    """The logarithm of a probability that has underflowed is infinite, or on QNN a plausible -7.6."""
    (source, steps), yes = way_back(operand(site.node)), True
    if (subtracted := _subtracted_from_one(source)) is not None:
        (source, before), yes = way_back(subtracted), False
        steps = before + steps
    earlier = source.producer()
    if not is_standard(earlier, "Sigmoid", *["Softmax"] * yes):
        return None
    scores, result = operand(earlier), site.node.outputs[0]
    if scores.shape is None and not steps:  # As after an operator that ONNX does not know.
        scores.type, scores.shape = scores.type or result.type, result.shape
    if scores.shape is None:
        is_narrow = site.op.target.precision == "float16" or any(
            each.dtype == ir.DataType.FLOAT16 for each in (scores, result, *site.model.graph.outputs)
        )
        (stop if is_narrow else note)(
            "log_stays",
            f"the Log of a {earlier.op_type} is wrong for small probabilities in float16, and cannot be replaced, "
            f"because the shape of {scores.name!r} is unknown; add it to the value_info",
        )
        return None
    site.entry["operators"].insert(0, earlier.op_type)
    if earlier.op_type == "Softmax":
        return [rearranged(site.op, site.distribution("log_prob", earlier), steps)]
    return [rearranged(site.op, site.log_sigmoid(scores, yes), steps)]


def _subtracted_from_one(value: ir.Value) -> ir.Value | None:
    """The `p` of `1 - p`, which exporters also write as `-p + 1`."""
    node = value.producer()
    if not is_standard(node, "Sub", "Add"):
        return None
    first, second = operand(node), operand(node, 1)
    pairs = [(first, second)]
    if node.op_type == "Add":
        makers = ((first, second.producer()), (second, first.producer()))
        pairs = [(one, operand(maker)) for one, maker in makers if is_standard(maker, "Neg")]
    for one, rest in pairs:
        constant = small_constant(one)
        if (
            constant is not None
            and constant.numpy().ravel().tolist() == [1]
            and len(constant.shape) <= len(rest.shape or ())
        ):
            return rest
    return None


def _reduce_log_sum_exp(site: Site) -> Results:
    node, values = site.node, operand(site.node)
    axes = list(node.attributes.get_ints("axes", ()))
    if any(each is not None for each in node.inputs[1:]):
        if (given := small_constant(operand(node, 1))) is None:
            raise UnsupportedError("its axes are not a constant")
        axes = given.numpy().ravel().tolist()
    if not axes and not node.attributes.get_int("noop_with_empty_axes"):
        axes = list(range(len(shape_of(values))))
    axes = sorted({site.axis(axis, values) for axis in axes})
    site.entry["shape"] = shape_of(values)
    for axis in axes:
        values = site.log_sum_exp(values, axis)
    return [site.op.Squeeze(values, axes=axes) if axes and not node.attributes.get_int("keepdims", 1) else values]


def _pad(site: Site) -> Results:
    """Hugging Face's models shift their labels with a Pad, which QNN cannot do to integers."""
    op, node, values = site.op, site.node, operand(site.node)
    given = [small_constant(each) for each in node.inputs[1:] if each is not None]
    constants = [each.numpy().ravel().tolist() for each in given if each is not None]
    is_plain = node.attributes.get_string("mode", "constant") == "constant" and not any(node.inputs[3:])
    is_known = len(constants) == len(given) > 0 and values.shape is not None and values.shape.is_static()
    if op.target.supports("Pad") or node.outputs[0] not in site.labels or not (is_plain and is_known):
        return None
    pads, (filler,), *_ = *constants, [0]
    if min(pads) < 0:
        return None
    rank = len(site.entry.setdefault("shape", shape_of(values)))
    for axis in (axis for axis in range(rank) if pads[axis] or pads[rank + axis]):
        shapes = (resized(shape_of(values), axis, count) for count in (pads[axis], pads[rank + axis]))
        before, after = (
            [op.constant(np.full(np.array(each), filler), dtype_of(values), "filler")] if each[axis] else []
            for each in shapes
        )
        values = op.Concat(*before, values, *after, axis=axis, name="padded")
    return [values]


def _slice(site: Site) -> Results:
    node, values = site.node, operand(site.node)
    if node.outputs[0] not in site.labels or values.dtype is None or not site.op.slices_as_float(values):
        return None
    site.entry["shape"] = values.shape and shape_of(values)
    return [site.op.slice_labels(values, *node.inputs[1:])]


# What carries labels to a loss is mended too, but is no reason to expand a function.
LABEL_RULES = ("Pad", "Slice")
RULES: dict[str, Callable[[Site], Results]] = {
    **dict.fromkeys((*LOSS_OPERATORS, MARKER), _loss),
    "LogSoftmax": _activation,
    "Softmax": _softmax,
    "ReduceLogSumExp": _reduce_log_sum_exp,
    "Log": _log,
    "Pad": _pad,
    "Slice": _slice,
}
