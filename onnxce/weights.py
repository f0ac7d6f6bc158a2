"""Class weights that float16 cannot hold as they are. A heavy one overflows its product, and a light one vanishes."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from onnxce.dtypes import Array, largest, smallest
from onnxce.findings import stop
from onnxce.loss import Loss


def heaviest(weights: ArrayLike) -> float:
    return float(np.abs(weights).max(initial=0))


def suit_float16(weights: ArrayLike) -> bool:
    return 2**-6 <= heaviest(weights) <= 2**8


def within_float16(loss: Loss, weight: Array, label: Array) -> tuple[Array, float]:
    """The weights over a power of two, and that power. A class that no label has must not set it."""
    if not (loss.spreads_label or loss.binary):
        weight = np.where(np.isin(np.arange(len(weight)), label[label != loss.ignore_index]), weight, 0 * weight)
    if suit_float16(weight) or not 0 < heaviest(weight) < np.inf:
        return weight, 1.0
    unit = 2.0 ** int(np.frexp(heaviest(weight))[1])
    return (weight.astype(np.float64) / unit).astype(weight.dtype), unit


def proportional_outputs(loss: Loss) -> list[str]:
    """The outputs that a factor on all weights multiplies."""
    sums_weights = not (loss.binary or (loss.soft_label and loss.convention == "torch"))
    return ([] if loss.ignores_weight_scale else ["loss", "grad"]) + (["total_weight"] if sums_weights else [])


def refuse_beyond_float16(names: Iterable[str], inputs: Mapping[str, Array]) -> None:
    """Of weights that cannot be scaled."""
    for name in (name for name in names if name in inputs):
        if (most := heaviest(inputs[name])) and not smallest("float16") <= most <= largest("float16"):
            found = f"the heaviest weight in {name!r} is {most:.3g}, but this device computes in float16"
            stop("weight_range", f"{found}, which holds {smallest('float16'):.1g} to {largest('float16'):,.0f}")
