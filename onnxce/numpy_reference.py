"""The loss in float64 NumPy: what every graph is held to. Shares no code with the exporters."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from onnxce.dtypes import Array
from onnxce.errors import choose
from onnxce.loss import OUTPUTS, Loss


def reference(
    loss: Loss,
    input: ArrayLike,
    label: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    outputs: Sequence[str] = OUTPUTS,
) -> dict[str, Array]:
    """Compute `loss` in float64, and return its outputs by name.

    `weight` is for a loss with `weight="input"`. `grad` is the gradient of `loss.sum()`.

    >>> result = reference(Loss(), [[1.0, 2.0, 3.0], [1.0, 0.0, -1.0]], [2, -100])
    >>> round(float(result["loss"]), 6), float(result["total_weight"])
    (0.407606, 1.0)
    """
    input, label = np.asarray(input), np.asarray(label)
    weight = None if weight is None else np.asarray(weight)
    loss.check_arrays(input, label, weight)
    outputs = [choose("output", name, OUTPUTS) for name in ([outputs] if isinstance(outputs, str) else outputs)]
    axis = loss.class_axis(input.shape)
    if isinstance(loss.weight, tuple):
        weight = np.array(loss.weight)
    label = np.moveaxis(label, axis, -1) if label.ndim == input.ndim else label[..., None]

    with np.errstate(all="ignore"):
        scores = np.moveaxis(input, axis, -1).astype(np.float64, order="C")
        log_prob = _log_prob(loss, scores)
        coefficient, share = _coefficients(loss, label, weight, scores.shape[-1])
        losses = -np.where(coefficient == 0, 0.0, coefficient * log_prob).sum(axis=-1)
        total_weight = share.sum()
        scale = 1.0
        if loss.reduction == "mean":
            scale = 1 / total_weight if total_weight else 0.0

        per_class = {"log_prob": log_prob}
        if "softmax" in outputs:
            per_class["softmax"] = scores if loss.input_kind == "probs" else np.exp(log_prob)
        if "grad" in outputs:
            per_class["grad"] = _gradient(loss, scores, log_prob, coefficient * scale)

    result = {name: np.moveaxis(values, -1, axis) for name, values in per_class.items()}
    result["total_weight"] = np.asarray(total_weight)
    if loss.reduction == "none":
        result["loss"] = losses.reshape(loss.position_shape(input.shape)) + 0.0
    else:
        result["loss"] = np.asarray(losses.sum() * scale + 0.0 if scale else 0.0)
    return {name: result[name] for name in outputs}


def _log_prob(loss: Loss, scores: Array) -> Array:
    if loss.input_kind == "log_probs":
        return scores
    if loss.input_kind == "probs":
        return np.asarray(np.log(scores))
    shifted: Array = scores - scores.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def _coefficients(loss: Loss, label: Array, weight: Array | None, classes: int) -> tuple[Array, Array]:
    """What multiplies each `-log p` in a position's loss, and each position's share of the total weight."""
    if loss.soft_label:
        counted = np.ones((*label.shape[:-1], 1))
        exact = label.astype(np.float64)
    else:
        counted = (label != loss.ignore_index).astype(np.float64)
        exact = (label == np.arange(classes)).astype(np.float64)
    smoothed = ((1 - loss.label_smoothing) * exact + loss.label_smoothing / classes) * counted
    if weight is None:
        return smoothed, counted
    weight = weight.astype(np.float64)
    if loss.convention == "paddle":
        share = (smoothed * weight).sum(axis=-1, keepdims=True)
        return smoothed * share, share
    share = counted if loss.soft_label else counted * (exact * weight).sum(axis=-1, keepdims=True)
    return smoothed * weight, share


def _gradient(loss: Loss, scores: Array, log_prob: Array, coefficient: Array) -> Array:
    if loss.input_kind == "log_probs":
        return -coefficient
    if loss.input_kind == "probs":
        return np.where(coefficient == 0, 0.0, -coefficient / scores)
    mass = coefficient.sum(axis=-1, keepdims=True)
    return np.asarray(np.where(mass == 0, 0.0, mass * np.exp(log_prob)) - coefficient)
