"""Finding the tensor of a user's model that a loss should read."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from onnxce.errors import InputError, OnnxceNote, OnnxceWarning
from onnxce.graph.builder import fixed, is_standard, operand, shape_of
from onnxce.graph.host import origin, uncast, upstream
from onnxce.graph.model_files import opset_of
from onnxce.graph.own_loss import OwnLoss, loss_outputs, own_losses
from onnxce.graph.shapes import infer_shapes
from onnxce.loss import Loss

_MOST_LISTED = 12
_STATE_NAMES = ("present", "last_hidden_state", "hidden_states", "pooler_output")
_MADE_BY = {"probs": ("Softmax", "QLinearSoftmax", "Sigmoid"), "log_probs": ("LogSoftmax",)}
_GIVES = {"Softmax": "probs", "Sigmoid": "probs", "LogSoftmax": "log_probs"}


class Scores(NamedTuple):
    """`activation` is the node that `value` was taken from in front of, if any."""

    value: ir.Value
    input_kind: str
    activation: ir.Node | None = None


def find_scores(
    model: ir.Model, name: str | None, loss: Loss, flag: str = "--logits", as_given: bool = False
) -> Scores:
    """The tensor of this name, or else the one that holds class scores. `flag` is for messages.

    Unless they are wanted `as_given`, the logits take the place of a last Softmax, LogSoftmax or Sigmoid:
    a device gets those wrong, and their small probabilities are lost in float16.
    """
    scores = _chosen(model, name, loss, flag)
    if scores.dtype is None or scores.shape is None or (uncast(scores) is scores and _is_cast(scores)):
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
    node = uncast(scores).producer()
    if is_standard(node, *_GIVES) and _stands_for(model, node, scores, loss):
        if loss.input_kind not in ("logits", _GIVES[node.op_type]):
            raise InputError(f"{_holds(scores, node)}, not {loss.input_kind}; leave out --input-kind")
        if not as_given:
            logits = operand(node)
            if logits.dtype is None:
                ShapeInferencePass(check_type=False, strict_mode=False)(model)
            logits.type, logits.shape = (
                logits.type or scores.type,
                scores.shape if logits.shape is None else logits.shape,
            )
            return Scores(logits, "logits", node)
    maker = None if loss.input_kind == "probs" else origin(model, scores, _MADE_BY["probs"])
    # A second softmax gives a plausible, wrong loss. Some models do train on sigmoids, so a name settles that.
    if maker is not None and (maker.op_type != "Sigmoid" or loss.binary or name is None):
        choices = [f"{flag} {operand(maker).name}"] * (maker.op_type in _GIVES and maker.graph is model.graph)
        choices += ["--binary for independent labels"] * (maker.op_type == "Sigmoid" and not loss.binary)
        choices += ["--input-kind probs with eval and attach"]
        raise InputError(f"{_holds(scores, maker)}, not {loss.input_kind}; use {', or '.join(choices)}")
    return Scores(scores, loss.input_kind)


def say_what_was_taken(model: ir.Model, scores: Scores, shift: bool, whose: str = "the model") -> None:
    if scores.activation is not None:
        note = (
            f"{whose} ends in {scores.activation.op_type}; the loss reads the logits before it, {scores.value.name!r}"
        )
        warnings.warn(note, OnnxceNote, stacklevel=5)
    makers = (value.producer() for value in upstream(own.label for own in own_losses(model) if own.label))
    if not shift and any(is_standard(node, "Slice") for node in makers):
        warnings.warn(
            f"{whose}'s own loss slices its labels, as a causal language model's does to shift them; "
            "without --shift, each position is scored against its own label",
            OnnxceWarning,
            stacklevel=5,
        )


def activation_axis(node: ir.Node, opset: int) -> int:
    """Before opset 13, Softmax and LogSoftmax work on this axis and all later ones together."""
    return int(node.attributes.get_int("axis", -1 if opset >= 13 else 1))


def _is_cast(value: ir.Value) -> bool:
    return is_standard(value.producer(), "Cast")


def _holds(scores: ir.Value, maker: ir.Node) -> str:
    kind = "log-probabilities" if maker.op_type == "LogSoftmax" else "probabilities"
    return f"{scores.name!r} comes from a {maker.op_type}, so it holds {kind}"


def _stands_for(model: ir.Model, node: ir.Node, scores: ir.Value, loss: Loss) -> bool:
    """Whether the loss of the node's input, as logits, is the loss of its output."""
    if loss.binary or node.op_type == "Sigmoid":
        return loss.binary and node.op_type == "Sigmoid"
    if not scores.shape:
        return loss.axis == -1 == activation_axis(node, opset_of(model))
    shape = shape_of(scores)
    axis = activation_axis(node, opset_of(model)) % len(shape)
    return loss.axis in (axis, axis - len(shape)) and (opset_of(model) >= 13 or set(shape[axis + 1 :]) <= {1})


def _chosen(model: ir.Model, name: str | None, loss: Loss, flag: str) -> ir.Value:
    graph, of_loss = model.graph, loss_outputs(model)
    candidates = [value for value in graph.outputs if _may_be_scores(value, loss) and value not in of_loss]
    if name is not None:
        values = (*graph.inputs, *(value for node in graph for value in node.outputs))
        found = [value for value in values if value.name == name]
        problem = f"the model has no tensor named {name!r}"
    else:
        found = [value for value in candidates if _looks_like(model, value, loss)]
        if not found and of_loss:
            infer_shapes(model)
            found = list(dict.fromkeys(filter(None, (_behind(own, loss, flag) for own in own_losses(model)))))
            candidates = list(dict.fromkeys(found + candidates))
        found = found or candidates
        problem = "cannot tell which tensor holds the logits" if found else "no output looks like floating-point logits"
        problem += ", and none is found behind the loss that the model has already" * bool(of_loss and not found)
    if len(found) != 1:
        listed = [f"{value.name} {value.dtype} {value.shape}" for value in candidates or graph.outputs]
        raise InputError(
            f"{problem}; name a tensor with {flag}. "
            f"{'Candidates' if candidates else 'Outputs'}: {'; '.join(listed[:_MOST_LISTED])}"
        )
    return found[0]


def _may_be_scores(value: ir.Value, loss: Loss) -> bool:
    is_float = isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()
    is_state = str(value.name).startswith(_STATE_NAMES)
    return is_float and not is_state and (value.shape is None or len(value.shape) >= (1 if loss.binary else 2))


def _looks_like(model: ir.Model, value: ir.Value, loss: Loss) -> bool:
    if loss.input_kind == "logits":
        return str(value.name).lower() == "logits"
    maker = origin(model, value, _MADE_BY[loss.input_kind])
    return maker is not None and (maker.op_type == "Sigmoid") == loss.binary


def _behind(own: OwnLoss, loss: Loss, flag: str) -> ir.Value | None:
    """The logits of a model's own loss, as they were before it cut and flattened them."""
    if own.scores is None or not own.scores.shape:
        return own.scores
    if own.binary != loss.binary or loss.input_kind not in (
        own.input_kind,
        own.input_kind.replace("log_probs", "logits"),
    ):
        flags = " ".join(["--binary" if own.binary else "--no-binary", f"--input-kind {own.input_kind}"])
        raise InputError(f"the model's own loss reads {own.scores.name!r} as {flags} would; use those, or {flag}")
    forms = list(_earlier_forms(own.scores, own.axis % len(own.scores.shape)))
    fitting = [value for value, axis in forms if own.binary or loss.axis in (axis, axis - len(shape_of(value)))]
    if not fitting:
        value, axis = forms[-1]
        raise InputError(f"the model's own loss has the classes of {value.name!r} on axis {axis}; use --axis {axis}")
    return next((value for value in fitting if value.is_graph_output()), fitting[-1])


def _earlier_forms(value: ir.Value, axis: int) -> Iterator[tuple[ir.Value, int]]:
    """The value, and those that it was only rearranged from, each with its class axis."""
    yield value, axis
    node = value.producer()
    if not is_standard(node, "Cast", "Flatten", "Identity", "Reshape", "Slice", "Transpose") or not operand(node).shape:
        return
    source, shape, before = operand(node), shape_of(value), shape_of(operand(node))
    if node.op_type == "Transpose":
        axis = node.attributes.get_ints("perm", range(len(shape))[::-1])[axis]
    elif node.op_type in ("Flatten", "Reshape"):
        if axis != len(shape) - 1 or len(before) < len(shape) or not fixed(shape[axis]):
            return
        axis = len(before) - 1
    is_float = source.dtype is not None and source.dtype.is_floating_point()
    if is_float and (node.op_type == "Transpose" or before[axis] == shape[min(axis, len(shape) - 1)]):
        yield from _earlier_forms(source, axis)
