"""Losses computed at once on arrays or tensors, with Paddle's signatures, through cached graphs.

Paddle's classes are on the last axis, and PyTorch's on axis 1. Where the labels of PyTorch's tensors fit both, as
for NCHW with C = H = W, `axis` must be given. docs/pytorch.md lists the other differences.

>>> import numpy as np
>>> logits = np.array([[1, 2, 3], [1, 0, -1]], np.float32)
>>> round(float(cross_entropy(logits, np.array([2, 0]))), 4)
0.4076
"""

from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from onnxce.configuration import Configuration
from onnxce.dtypes import Array, as_array, convert
from onnxce.errors import InputError
from onnxce.exporters.export import export_configuration
from onnxce.findings import stop
from onnxce.loss import Loss, Shape, flag
from onnxce.runtime.providers import ProviderLike, as_provider, find_backend
from onnxce.runtime.session import Session
from onnxce.weights import within_float16

__all__ = ["CrossEntropyLoss", "NLLLoss", "cross_entropy", "nll_loss", "softmax_with_cross_entropy"]
__all__ += ["binary_cross_entropy", "binary_cross_entropy_with_logits"]

CACHED_GRAPHS = 32
_SMALL_INPUT = 2**21  # Up to this many elements, a graph without tiles is quicker to build and to run.


class _DefaultAxis(int):
    """Equal to -1, but known not to be the caller's choice."""


_LAST = _DefaultAxis(-1)


def cross_entropy(
    input: ArrayLike,
    label: ArrayLike,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = _LAST,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
    name: str | None = None,
    *,
    convention: str = "paddle",
    provider: ProviderLike = "cpu",
) -> Array:
    """`-Σ q'·log p` for logits, or for probabilities when `use_softmax` is false.

    Hard labels have the input's shape without `axis`, or with size 1 there; the unreduced loss follows them.
    Soft labels have the input's shape, and the unreduced loss keeps `axis`.
    `convention` says whose rule applies weights to soft or smoothed labels; it does not move `axis`.
    """
    if soft_label and ignore_index != -100:
        raise InputError(f"with soft_label, ignore_index must stay -100, not {ignore_index}")
    options = {
        "input_kind": "logits" if flag("use_softmax", use_softmax) else "probs",
        "axis": axis,
        "soft_label": soft_label,
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
        "reduction": reduction,
        "convention": convention,
    }
    scores, labels = as_array(input), as_array(label)
    is_torch = type(input).__module__.startswith("torch") or str(convention).strip().lower() == "torch"
    fits_both = soft_label or labels.shape == scores.shape[:1] + scores.shape[2:] == scores.shape[:-1]
    if axis is _LAST and scores.ndim > 2 and is_torch and fits_both:
        found = f"the labels fit two class axes of the input of shape {scores.shape}"
        stop("class_axis", f"{found}: the last, as in Paddle, and 1, as in PyTorch; pass axis=-1 or axis=1")
    return _compute(scores, labels, weight, options, _Call(provider, name))["loss"]


def nll_loss(
    input: ArrayLike,
    label: ArrayLike,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    name: str | None = None,
    *,
    provider: ProviderLike = "cpu",
) -> Array:
    """`-input[label]` for log-probabilities of shape `(N, C, ...)` and labels of shape `(N, ...)`."""
    options = {"input_kind": "log_probs", "axis": 1, "ignore_index": ignore_index, "reduction": reduction}
    return _compute(input, label, weight, options, _Call(provider, name))["loss"]


def softmax_with_cross_entropy(
    logits: ArrayLike,
    label: ArrayLike,
    soft_label: bool = False,
    ignore_index: int = -100,
    numeric_stable_mode: bool = True,
    return_softmax: bool = False,
    axis: int = -1,
    *,
    provider: ProviderLike = "cpu",
) -> Array | tuple[Array, Array]:
    """The unreduced loss, and the softmax if asked. It is stable in either `numeric_stable_mode`."""
    options = {"axis": axis, "soft_label": soft_label, "ignore_index": ignore_index, "reduction": "none"}
    outputs = ("loss", "softmax") if flag("return_softmax", return_softmax) else ("loss",)
    result = _compute(logits, label, None, options, _Call(provider, outputs=outputs))
    return (result["loss"], result["softmax"]) if return_softmax else result["loss"]


def binary_cross_entropy(
    input: ArrayLike,
    label: ArrayLike,
    weight: ArrayLike | None = None,
    reduction: str = "mean",
    name: str | None = None,
    *,
    provider: ProviderLike = "cpu",
) -> Array:
    """`-weight·(label·log input + (1 - label)·log(1 - input))`, for probabilities and labels from 0 to 1."""
    options = {"input_kind": "probs", "reduction": reduction}
    return _compute_binary(input, label, {"weight": weight}, options, _Call(provider, name))


def binary_cross_entropy_with_logits(
    logit: ArrayLike,
    label: ArrayLike,
    weight: ArrayLike | None = None,
    reduction: str = "mean",
    pos_weight: ArrayLike | None = None,
    name: str | None = None,
    *,
    provider: ProviderLike = "cpu",
) -> Array:
    """`binary_cross_entropy` of the sigmoid, with the term of label 1 times `pos_weight`. Both weights broadcast."""
    weights = {"weight": weight, "pos_weight": pos_weight}
    return _compute_binary(logit, label, weights, {"reduction": reduction}, _Call(provider, name))


@dataclass
class CrossEntropyLoss:
    """`cross_entropy` with its options fixed."""

    weight: ArrayLike | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    soft_label: bool = False
    axis: int = _LAST
    use_softmax: bool = True
    label_smoothing: float = 0.0
    name: str | None = None
    _: KW_ONLY
    convention: str = "paddle"
    provider: ProviderLike = "cpu"

    def __call__(self, input: ArrayLike, label: ArrayLike) -> Array:
        return cross_entropy(input, label, **vars(self))


@dataclass
class NLLLoss:
    """`nll_loss` with its options fixed."""

    weight: ArrayLike | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    name: str | None = None
    _: KW_ONLY
    provider: ProviderLike = "cpu"

    def __post_init__(self) -> None:
        Loss(reduction=self.reduction)  # Paddle refuses a bad reduction here, not at the call.

    def __call__(self, input: ArrayLike, label: ArrayLike) -> Array:
        return nll_loss(input, label, **vars(self))


class _Call(NamedTuple):
    """What a caller asks of the graph, beside its loss."""

    provider: ProviderLike
    name: str | None = None
    outputs: tuple[str, ...] = ("loss",)


def _compute(
    input: ArrayLike, label: ArrayLike, weight: ArrayLike | None, options: dict[str, Any], call: _Call
) -> dict[str, Array]:
    input, label = as_array(input), as_array(label)
    weights = {} if weight is None else {"weight": as_array(weight)}
    loss = _loss(keepdims=label.ndim == input.ndim, **dict.fromkeys(weights, "input"), **options)
    loss.check_arrays(input, label, **weights)
    return _run(loss, input, label, weights, call)


def _compute_binary(
    input: ArrayLike, label: ArrayLike, given: dict[str, ArrayLike | None], options: dict[str, Any], call: _Call
) -> Array:
    """As one line of elements, along which weights of any shape lie."""
    input, label = as_array(input), as_array(label)
    label = label.astype(np.float32) if label.dtype.kind in "iub" else label
    _loss(binary=True, soft_label=True).check_arrays(np.atleast_1d(input), np.atleast_1d(label))
    if options.get("input_kind") == "probs" and (outside := (input < 0) | (input > 1)).any():
        raise InputError(f"the input has {input[outside][0]}, which is no probability; use the form with_logits")
    weights = {key: _spread(key, as_array(each), input.shape) for key, each in given.items() if each is not None}
    loss = _loss(binary=True, soft_label=True, **dict.fromkeys(weights, "input"), **options)
    result = _run(loss, input.ravel(), label.ravel(), weights, call)["loss"]
    return result.reshape(input.shape) if loss.reduction == "none" else result


def _spread(name: str, weight: Array, shape: tuple[int, ...]) -> Array:
    try:
        return np.broadcast_to(weight, shape).ravel()
    except ValueError:
        raise InputError(f"{name} has shape {weight.shape}, which does not broadcast to the input's, {shape}") from None


def _run(loss: Loss, input: Array, label: Array, weights: dict[str, Array], call: _Call) -> dict[str, Array]:
    shape: Shape = input.shape
    if not _needs_static_shapes(call.provider):
        classes = None if loss.binary else shape[loss.axis]
        shape = (None,) * (loss.axis % input.ndim) + (classes,) + (None,) * (~loss.axis % input.ndim)
    session = _session(loss, shape, input.dtype, input.size <= _SMALL_INPUT, call)
    dtype, label_dtype = session.inputs["input"].dtype, session.inputs["label"].dtype
    inputs = {"input": convert("input", input, dtype), "label": convert("label", label, label_dtype)}
    for key, weight in weights.items():
        if dtype.itemsize == 2 and loss.ignores_weight_scale:
            # This mean does not depend on the weights' scale, and 16 bits cannot hold very small or large ones.
            weight, _ = within_float16(loss, weight.astype(np.float64), inputs["label"])
        inputs[key] = convert(key, weight, dtype)
    return session.run_scaled(inputs)


_loss = lru_cache(maxsize=CACHED_GRAPHS, typed=True)(Loss)


@lru_cache(maxsize=CACHED_GRAPHS)
def _needs_static_shapes(provider: ProviderLike) -> bool:
    return as_provider(provider).target.static_shapes


@lru_cache(maxsize=CACHED_GRAPHS)
def _session(loss: Loss, shape: Shape, dtype: np.dtype[Any], is_small: bool, call: _Call) -> Session:
    provider = as_provider(call.provider)
    find_backend(provider)  # A missing provider is the cause to name, not a limit of its target.
    target = provider.target.model_copy(update={"tile_bytes": None}) if is_small else provider.target
    config = Configuration.of(loss, shape, dtype, target=target, outputs=call.outputs, name=call.name)
    return Session(export_configuration(config), provider)
