"""The loss in float64 NumPy: what every graph is held to. Shares no code with the exporters."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from onnxce.dtypes import Array, as_array
from onnxce.errors import choose, positive_number
from onnxce.loss import WEIGHTS, Loss


def reference(
    loss: Loss,
    input: ArrayLike,
    label: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    pos_weight: ArrayLike | None = None,
    outputs: Sequence[str] | None = None,
    grad_scale: float = 1.0,
) -> dict[str, Array]:
    """Compute `loss` in float64, and return these outputs, or all that it has, by name.

    `weight` and `pos_weight` are for a loss that has them as `"input"`. `grad` is the gradient of
    `grad_scale * loss.sum()`.

    >>> result = reference(Loss(), [[1.0, 2.0, 3.0], [1.0, 0.0, -1.0]], [2, -100])
    >>> round(float(result["loss"]), 6), float(result["total_weight"])
    (0.407606, 1.0)
    """
    names = loss.outputs if outputs is None else [outputs] if isinstance(outputs, str) else outputs
    names = [choose("output", name, loss.outputs) for name in names]
    with np.errstate(all="ignore"):
        terms = _Terms(loss, input, label, weight, pos_weight, grad_scale)
        return {name: getattr(terms, name) for name in names}


def gradient_scales(loss: Loss, arrays: Mapping[str, Array], grad_scale: float) -> Array:
    """The factor that weights, the mean, the temperature and `grad_scale` put on each row of `grad`."""
    with np.errstate(all="ignore"):
        terms = _Terms(loss, **arrays, grad_scale=grad_scale)
        return np.asarray(np.abs(terms.slopes).sum(axis=(-2, -1) if loss.binary else -1))


class _Terms:
    """A loss is `-Σ coefficient·log p` over the last axis: the classes, or a binary loss's no and yes."""

    def __init__(
        self,
        loss: Loss,
        input: ArrayLike,
        label: ArrayLike,
        weight: ArrayLike | None = None,
        pos_weight: ArrayLike | None = None,
        grad_scale: float = 1.0,
    ) -> None:
        input, label = as_array(input), as_array(label)
        given = [None if each is None else as_array(each) for each in (weight, pos_weight)]
        loss.check_arrays(input, label, *given)
        weights = {name: np.array(values) for name, values in loss.weight_lists.items()}
        weights |= {name: each for name, each in zip(WEIGHTS, given, strict=True) if each is not None}
        self._loss, self._shape, self._axis = loss, input.shape, loss.class_axis(input.shape)
        self._grad_scale = positive_number("grad_scale", grad_scale)
        self._scores = np.moveaxis(input, self._axis, -1).astype(np.float64, order="C")
        label = np.moveaxis(label, self._axis, -1) if label.ndim == input.ndim else label[..., None]
        if loss.binary:
            self._coefficient, share = _binary_coefficients(loss, label, **weights)
        else:
            self._coefficient, share = _coefficients(loss, label, weights.get("weight"), self._scores.shape[-1])
        self.total_weight = np.asarray(share.sum())
        self._scale = 1.0 if loss.reduction != "mean" else 1 / self.total_weight if self.total_weight else 0.0

    @cached_property
    def _log_prob(self) -> Array:
        scores, loss = self._scores, self._loss
        if loss.input_kind == "log_probs":
            return scores
        if loss.input_kind == "probs":
            return np.stack([np.log1p(-scores), np.log(scores)], -1) if loss.binary else np.asarray(np.log(scores))
        if loss.binary:
            return np.asarray(-np.logaddexp(0, np.stack([scores, -scores], -1) / loss.temperature))
        shifted: Array = scores - scores.max(axis=-1, keepdims=True)
        shifted /= loss.temperature
        shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
        return shifted

    @property
    def loss(self) -> Array:
        losses = -np.where(self._coefficient == 0, 0.0, self._coefficient * self._log_prob).sum(axis=-1)
        if self._loss.reduction != "none":
            return np.asarray(losses.sum() * self._scale + 0.0 if self._scale else 0.0)
        losses = self._as_input(losses) if self._loss.binary else losses
        return np.asarray(losses.reshape(self._loss.position_shape(self._shape)) + 0.0)

    @property
    def log_prob(self) -> Array:
        return self._as_input(self._log_prob)

    @property
    def softmax(self) -> Array:
        return self._as_input(self._scores if self._loss.input_kind == "probs" else np.exp(self._log_prob))

    @property
    def slopes(self) -> Array:
        return np.asarray(self._coefficient * (self._scale * self._grad_scale / self._loss.temperature))

    @property
    def grad(self) -> Array:
        kind, slopes, scores = self._loss.input_kind, self.slopes, self._scores
        if self._loss.binary:
            rates = np.exp(self._log_prob[..., ::-1]) if kind == "logits" else 1 / np.stack([1 - scores, scores], -1)
            parts = np.where(slopes == 0, 0.0, slopes * rates)
            return self._as_input(parts[..., 0] - parts[..., 1])
        if kind != "logits":
            return self._as_input(np.where(slopes == 0, 0.0, -slopes / (scores if kind == "probs" else 1)))
        mass = slopes.sum(axis=-1, keepdims=True)
        return self._as_input(np.where(mass == 0, 0.0, mass * np.exp(self._log_prob)) - slopes)

    def _as_input(self, values: Array) -> Array:
        return np.moveaxis(values, -1, self._axis)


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


def _binary_coefficients(
    loss: Loss, label: Array, weight: Array | None = None, pos_weight: Array | None = None
) -> tuple[Array, Array]:
    counted = np.ones(label.shape) if loss.soft_label else (label != loss.ignore_index).astype(np.float64)
    yes = (1 - loss.label_smoothing) * label.astype(np.float64) + loss.label_smoothing / 2
    factor = counted if weight is None else counted * weight.astype(np.float64)
    for_yes = factor if pos_weight is None else factor * pos_weight.astype(np.float64)
    return np.stack([factor * (1 - yes), for_yes * yes], -1), counted
