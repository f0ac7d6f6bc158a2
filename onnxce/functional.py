"""Losses computed at once on NumPy arrays, with Paddle's signatures, through cached graphs.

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
from onnxce.dtypes import Array, convert
from onnxce.errors import InputError
from onnxce.exporters.export import export_configuration
from onnxce.loss import Loss, Shape, flag
from onnxce.runtime.providers import ProviderLike, as_provider, find_backend
from onnxce.runtime.session import Session

__all__ = ["CrossEntropyLoss", "NLLLoss", "cross_entropy", "nll_loss", "softmax_with_cross_entropy"]

CACHED_GRAPHS = 32
_SMALL_INPUT = 2**21  # Up to this many elements, a graph without tiles is quicker to build and to run.


def cross_entropy(
    input: ArrayLike,
    label: ArrayLike,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
    name: str | None = None,
    *,
    provider: ProviderLike = "cpu",
) -> Array:
    """`-Σ q'·log p` for logits, or for probabilities when `use_softmax` is false.

    Hard labels have the input's shape without `axis`, or with size 1 there; the unreduced loss follows them.
    Soft labels have the input's shape, and the unreduced loss keeps `axis`.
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
    }
    return _compute(options, (input, label, weight), ("loss",), name, provider)["loss"]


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
    return _compute(options, (input, label, weight), ("loss",), name, provider)["loss"]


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
    result = _compute(options, (logits, label, None), outputs, None, provider)
    return (result["loss"], result["softmax"]) if return_softmax else result["loss"]


@dataclass
class CrossEntropyLoss:
    """`cross_entropy` with its options fixed."""

    weight: ArrayLike | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    soft_label: bool = False
    axis: int = -1
    use_softmax: bool = True
    label_smoothing: float = 0.0
    name: str | None = None
    _: KW_ONLY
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
    """All that decides which graph a call needs."""

    loss: Loss
    shape: Shape
    dtype: np.dtype[Any]
    outputs: tuple[str, ...]
    name: str | None
    provider: ProviderLike
    is_small: bool


def _compute(
    options: dict[str, Any],
    arrays: tuple[ArrayLike, ArrayLike, ArrayLike | None],
    outputs: tuple[str, ...],
    name: str | None,
    provider: ProviderLike,
) -> dict[str, Array]:
    input, label = np.asarray(arrays[0]), np.asarray(arrays[1])
    weight = None if arrays[2] is None else np.asarray(arrays[2])
    loss = _loss(keepdims=label.ndim == input.ndim, weight=None if weight is None else "input", **options)
    loss.check_arrays(input, label, weight)
    shape: Shape = input.shape
    if not _needs_static_shapes(provider):
        shape = (None,) * (loss.axis % input.ndim) + (shape[loss.axis],) + (None,) * (~loss.axis % input.ndim)
    call = _Call(loss, shape, input.dtype, outputs, name, provider, input.size <= _SMALL_INPUT)
    session, dtype, label_dtype = _session(call)
    inputs = {"input": convert("input", input, dtype), "label": convert("label", label, label_dtype)}
    if weight is not None:
        if dtype.itemsize == 2 and loss.reduction == "mean":
            # A mean does not depend on the weights' scale, and 16 bits cannot hold very small or large ones.
            weight = np.ldexp(weight.astype(np.float64), -np.frexp(float(np.abs(weight).max()))[1])
        inputs["weight"] = convert("weight", weight, dtype)
    return session.run_unchecked(inputs)


_loss = lru_cache(maxsize=CACHED_GRAPHS, typed=True)(Loss)


@lru_cache(maxsize=CACHED_GRAPHS)
def _needs_static_shapes(provider: ProviderLike) -> bool:
    return as_provider(provider).target.static_shapes


@lru_cache(maxsize=CACHED_GRAPHS)
def _session(call: _Call) -> tuple[Session, np.dtype[Any], np.dtype[Any]]:
    provider = as_provider(call.provider)
    find_backend(provider)  # A missing provider is the cause to name, not a limit of its target.
    target = provider.target.model_copy(update={"tile_bytes": None}) if call.is_small else provider.target
    config = Configuration.of(call.loss, call.shape, call.dtype, target=target, outputs=call.outputs, name=call.name)
    return (
        Session(export_configuration(config), provider),
        np.dtype(config.dtype),
        np.dtype(config.label_dtype),
    )
