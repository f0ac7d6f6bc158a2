"""The options of a model's own loss, which hold wherever the user gave none."""

from typing import Any

import onnx_ir as ir

from onnxce.errors import flag_of
from onnxce.findings import stop
from onnxce.graph.host import upstream
from onnxce.graph.own_loss import OwnLoss, own_losses, refuse_merged_losses
from onnxce.graph.scores import chosen_tensor, forms_read_by, origins_of
from onnxce.graph.shapes import infer_shapes
from onnxce.loss import WEIGHTS, Loss


def losses_of(model: ir.Model, scores: ir.Value) -> list[OwnLoss]:
    """The model's own losses that are computed from these scores, or from the logits before them."""
    origins = origins_of(model, scores)
    return [own for own in own_losses(model) if own.scores is None or origins & upstream([own.scores])]


def own_options(model: ir.Model, name: str | None, loss: Loss, flag: str, model_name: str) -> dict[str, Any] | None:
    """Those that `loss` leaves out, and that are not its defaults anyway; None if the scores have no loss.

    `name` and `flag` are as in `find_scores`.
    """
    owns = list(own_losses(model))
    if not owns:
        return None
    infer_shapes(model)
    reading = loss.with_defaults(binary=True) if all(own.binary for own in owns) else loss
    given, _ = chosen_tensor(model, name, reading, flag)
    owns = [own for own in losses_of(model, given) if own.binary == reading.binary]
    if not owns:
        return None
    if "label_smoothing" not in loss.stated:
        refuse_merged_losses(model)
    first, *others = [_taken_from(own, given, loss) for own in owns]
    for key in (key for other in others for key in first | other if first.get(key) != other.get(key)):
        if key != "reduction":
            stop("own_loss", f"{model_name}'s own losses differ in their {key}; choose with {flag_of(key)}")
    for key in (key for key in WEIGHTS if first.get(key) == "input"):
        found = f"{model_name}'s own loss has a {key} that is no list in the file"
        stop("own_loss", f"{found}; give {flag_of(key)}, or 'none'")
    return first


def _taken_from(own: OwnLoss, given: ir.Value, loss: Loss) -> dict[str, Any]:
    options = {**own.options, "binary": own.binary}
    axis = dict(forms_read_by(own)).get(given)
    if axis is not None and axis != len(given.shape or ()) - 1:
        options["axis"] = axis
    options |= {key: getattr(loss, key) for key in loss.stated}
    if options.get("soft_label"):
        options.pop("ignore_index", None)
    is_spread = options.get("soft_label") or options.get("label_smoothing")
    if not (is_spread and options.get("weight")):  # The conventions then agree.
        options.pop("convention", None)
    return {key: value for key, value in options.items() if key not in loss.stated and value != getattr(Loss, key)}
