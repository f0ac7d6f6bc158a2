"""Finding the tensor of a user's model that a loss should read."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnxce.errors import InputError
from onnxce.findings import Finding, stop
from onnxce.graph.activations import GIVES, Activation, activation_behind, rearranged, way_back
from onnxce.graph.builder import (
    Builder,
    declare,
    dtype_of,
    fixed,
    is_standard,
    may_be_same,
    operand,
    opset_of,
    shape_of,
)
from onnxce.graph.host import inline_functions_with, origin, upstream
from onnxce.graph.own_loss import OwnLoss, loss_outputs, own_losses
from onnxce.graph.quantised import dequantised
from onnxce.graph.shapes import infer_shapes
from onnxce.loss import Loss

_MOST_LISTED = 12
_STATE_NAMES = ("present", "past_key", "past_value", "last_hidden_state", "hidden_states", "pooler_output")
_MADE_BY = {"probs": ("Softmax", "QLinearSoftmax", "Sigmoid", "QLinearSigmoid"), "log_probs": ("LogSoftmax",)}


class ScoredTensor(NamedTuple):
    """`given` is the model's tensor. With an `activation`, the loss reads the logits before that instead.

    `is_certain` says that the graph shows their kind. `displaced` is the output that the model's own loss passes over.
    `factor` makes logits of a classical model's raw scores, unless they `are_margins`, which stand for no probability.
    """

    given: ir.Value
    input_kind: str
    activation: Activation | None = None
    is_certain: bool = False
    displaced: str | None = None
    factor: tuple[float, ...] | None = None
    are_margins: bool = False

    @property
    def name(self) -> str:
        return str((self.given if self.activation is None else self.activation.logits).name)

    def to_read(self, model: ir.Model) -> ir.Value:
        """In the arrangement of the given tensor, which may add nodes to the model."""
        op = Builder(model.graph, opset_of(model), "onnxce/logits/")
        if self.factor is not None:
            dtype, rows = dtype_of(self.given), [*(self.given.shape or ()), None][0]
            declare(self.given, dtype, [None, None])  # The converter may declare two columns where there is one.
            scaled = op.Mul(self.given, op.constant(self.factor, dtype), name="scaled")
            scaled.shape = ir.Shape([rows, len(self.factor)])
            return scaled
        if self.activation is None:
            return self.given
        logits, steps = self.activation.logits, self.activation.steps
        logits.type = logits.type or self.given.type
        if steps:
            logits = rearranged(op, logits, steps)
        logits.shape = logits.shape if self.given.shape is None else self.given.shape
        return logits


def find_scores(
    model: ir.Model, name: str | None, loss: Loss, flag: str = "--logits", as_given: bool = False
) -> ScoredTensor:
    """The tensor of this name, or else the one that holds class scores. `flag` is for messages.

    Unless they are wanted `as_given`, the logits take the place of a last Softmax, LogSoftmax or Sigmoid:
    a device gets those wrong, and their small probabilities are lost in float16.
    """
    given, displaced = chosen_tensor(model, name, loss, flag)
    maker = origin(model, given, [*GIVES, *_MADE_BY["probs"]])
    if maker is not None and maker.graph is not model.graph:
        inline_functions_with(model, [maker.op_type])
        given, displaced = chosen_tensor(model, name, loss, flag)
    if given.dtype is None or given.shape is None or maker is not None:
        infer_shapes(model)
    found, is_open = activation_behind(model, given), "input_kind" not in loss.stated
    op_type = found.op_type if found else maker.op_type if maker else ""
    kind = "log-probabilities" if op_type == "LogSoftmax" else "probabilities"
    holds = f"{given.name!r} comes from a {op_type}, so it holds {kind}"
    own_kinds = {own.input_kind for own in own_losses(model) if own.scores and _is_form_of(given, own.scores)}
    if is_open and "logits" in own_kinds and op_type in _MADE_BY["probs"] and name is None:
        stop("input_kind", f"{holds}, but the model's own loss takes them as logits; use --input-kind probs")
    if found and _stands_for(found, given, loss):
        if loss.input_kind not in ("logits", GIVES[op_type]):
            raise InputError(f"{holds}, not {loss.input_kind}; leave out --input-kind")
        if not as_given:
            return ScoredTensor(given, "logits", found, True, displaced)
    is_sigmoid = op_type.endswith("Sigmoid") and not loss.binary
    is_quantised = found is None and op_type in _MADE_BY["probs"] and op_type.endswith("Sigmoid") == loss.binary
    if is_open and (is_quantised or len(own_kinds) == 1) and not is_sigmoid:
        return ScoredTensor(given, "probs" if is_quantised else own_kinds.pop(), None, True, displaced)
    # A second softmax gives a plausible, wrong loss. Some models do train on sigmoids, so a name settles that.
    if loss.input_kind != "probs" and op_type in _MADE_BY["probs"] and not (is_sigmoid and name is not None):
        choices = [f"{flag} {found.logits.name}"] if found else []
        choices += ["--binary for independent labels"] if is_sigmoid else []
        choices.append("--input-kind probs with eval and attach")
        raise InputError(f"{holds}, not {loss.input_kind}; use {', or '.join(choices)}")
    return ScoredTensor(given, loss.input_kind, None, bool(op_type), displaced)


def what_was_taken(model: ir.Model, scores: ScoredTensor, model_name: str = "the model") -> Iterator[Finding]:
    if scores.activation is not None:
        taken = (
            f"{model_name} ends in {scores.activation.op_type}; the loss reads the logits before it, {scores.name!r}"
        )
        yield Finding("scored_tensor", "note", taken)
    elif (stays := own_activation(model, scores)) is not None:
        taken = f"{model_name}'s own {stays.op_type} makes the scores, from {operand(stays).name!r}"
        yield Finding("scored_tensor", "note", taken)
    if scores.displaced is not None:
        taken = f"{model_name}'s own loss reads {scores.name!r}, so that is scored; --logits {scores.displaced} chooses"
        yield Finding("own_loss", "note", taken)
    elif (other := _read_in_its_place(model, scores.given)) is not None:
        taken = f"{model_name}'s own loss reads {other.name!r}, but {scores.name!r} is scored; --logits chooses"
        yield Finding("own_loss", "note" if scores.given in upstream([other]) else "warning", taken)


def own_activation(model: ir.Model, scores: ScoredTensor) -> ir.Node | None:
    """The model's last Softmax, LogSoftmax or Sigmoid, where the loss reads its result."""
    stays = None if scores.activation else origin(model, scores.given, [*GIVES, "DequantizeLinear"])
    return stays if stays is not None and stays.op_type in GIVES else None


def chosen_tensor(model: ir.Model, name: str | None, loss: Loss, flag: str) -> tuple[ir.Value, str | None]:
    """With the name of the output that is passed over, if the model's own loss reads another, such as a scaled one."""
    given = _chosen(model, name, loss, flag)
    if name is None and _read_in_its_place(model, given) is not None:
        infer_shapes(model)
        for inner in _read_by_own_losses(model, loss, flag, is_sole_source=False):
            if inner.shape is None or inner.shape != given.shape:
                continue
            ours, theirs = upstream([given]), upstream([inner])
            needs_labels = any(value.is_graph_input() and not value.is_initializer() for value in theirs - ours)
            if needs_labels or not (given in theirs or inner in ours):  # As a margin's or a second head's does.
                found = f"the model's own loss reads {inner.name!r}, and not its output {given.name!r}"
                stop("own_loss", f"{found}; name the one to score with {flag}")
            return inner, given.name
    return given, None


def _read_in_its_place(model: ir.Model, given: ir.Value) -> ir.Value | None:
    """What the model's one loss reads, if that is neither these scores nor the other side of their activation."""
    owns = list(own_losses(model))
    if len(owns) != 1 or owns[0].scores is None:
        return None
    return None if origins_of(model, given) & origins_of(model, owns[0].scores) else way_back(owns[0].scores)[0]


def origins_of(model: ir.Model, scores: ir.Value) -> set[ir.Value]:
    """These scores, and the logits before their activation, each as it was before it was rearranged."""
    activation = activation_behind(model, scores)
    return {way_back(each)[0] for each in (scores, activation.logits if activation else scores)}


def _is_form_of(value: ir.Value, other: ir.Value) -> bool:
    return way_back(value)[0] is way_back(other)[0]


def _stands_for(activation: Activation, given: ir.Value, loss: Loss) -> bool:
    """Whether the loss of the activation's input, as logits, is the loss of its output."""
    if loss.binary or activation.op_type == "Sigmoid":
        return loss.binary and activation.op_type == "Sigmoid"
    return activation.axis is not None and loss.axis in (activation.axis, activation.axis + len(given.shape or ()))


def _chosen(model: ir.Model, name: str | None, loss: Loss, flag: str) -> ir.Value:
    graph, of_loss = model.graph, loss_outputs(model)
    candidates = [value for value in graph.outputs if _may_be_scores(value, loss) and value not in of_loss]
    if not candidates and name is None:
        others = [value for value in graph.outputs if not str(value.name).startswith(_STATE_NAMES)]
        candidates = list(filter(None, (dequantised(model, value) for value in others)))
    if name is not None:
        values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
        found = [dequantised(model, value) or value for value in values if value.name == name]
        problem = f"the model has no tensor named {name!r}"
    else:
        found = [value for value in candidates if _looks_like(model, value, loss)]
        if not found and (of_loss or not candidates):
            infer_shapes(model)
            inner = _read_by_own_losses(model, loss, flag, is_sole_source=not candidates)
            # An output with other sizes than the logits holds something else, such as features.
            alike = [each for each in candidates if any(_may_match(each, other) for other in inner)]
            found = [each for each in candidates if each in inner] or alike or inner
            candidates = list(dict.fromkeys(inner + candidates))
        found = found or candidates
        problem = "cannot tell which tensor holds the logits" if found else "no output looks like floating-point logits"
        problem += ", and none is found behind the loss that the model has already" if of_loss and not found else ""
    if len(found) != 1:
        listed = [f"{value.name} {value.dtype} {value.shape}" for value in candidates or graph.outputs]
        heading = "Candidates" if candidates else "Outputs"
        raise InputError(f"{problem}; name a tensor with {flag}. {heading}: {'; '.join(listed[:_MOST_LISTED])}")
    return found[0]


def _read_by_own_losses(model: ir.Model, loss: Loss, flag: str, is_sole_source: bool) -> list[ir.Value]:
    owns = [own for own in own_losses(model) if is_sole_source or own.binary == loss.binary]
    found = [_behind(own, loss, flag) for own in owns]
    if loss.binary and not owns and is_sole_source:  # Exporters spell a binary loss out, from the log of a sigmoid on.
        logs = (way_back(operand(node))[0] for node in model.graph if is_standard(node, "Log"))
        found = [value for value in logs if is_standard(value.producer(), "Sigmoid")]
    return list(dict.fromkeys(filter(None, found)))


def _may_match(one: ir.Value, other: ir.Value) -> bool:
    return one.shape is None or other.shape is None or may_be_same(shape_of(one), shape_of(other))


def _may_be_scores(value: ir.Value, loss: Loss) -> bool:
    is_float = isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()
    is_state = str(value.name).startswith(_STATE_NAMES)
    return is_float and not is_state and (value.shape is None or len(value.shape) >= (1 if loss.binary else 2))


def _looks_like(model: ir.Model, value: ir.Value, loss: Loss) -> bool:
    if loss.input_kind == "logits":
        return str(value.name).lower() == "logits"
    maker = origin(model, value, _MADE_BY[loss.input_kind])
    return maker is not None and maker.op_type.endswith("Sigmoid") == loss.binary


def _behind(own: OwnLoss, loss: Loss, flag: str) -> ir.Value | None:
    """The logits of a model's own loss, as they were before it cut and flattened them."""
    if own.scores is None or not own.scores.shape:
        return own.scores
    kinds = (own.input_kind, own.input_kind.replace("log_probs", "logits"))
    if own.binary != loss.binary or ("input_kind" in loss.stated and loss.input_kind not in kinds):
        flags = " ".join(["--binary" if own.binary else "--no-binary", f"--input-kind {own.input_kind}"])
        raise InputError(f"the model's own loss reads {own.scores.name!r} as {flags} would; use those, or {flag}")
    forms = forms_read_by(own)
    fitting = [value for value, axis in forms if own.binary or loss.axis in (axis, axis - len(shape_of(value)))]
    if not fitting and "axis" not in loss.stated:
        fitting = [value for value, _ in forms]
    if not fitting:
        value, axis = forms[-1]
        raise InputError(f"the model's own loss has the classes of {value.name!r} on axis {axis}; use --axis {axis}")
    return next((value for value in fitting if value.is_graph_output()), fitting[-1])


def forms_read_by(own: OwnLoss) -> list[tuple[ir.Value, int]]:
    return list(_earlier_forms(own.scores, own.axis % len(own.scores.shape))) if own.scores and own.scores.shape else []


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
