"""From totals to the figures that users read."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.evaluation.tally import CALIBRATION_BINS, KL_EDGES
from onnxce.evaluation.totals import Record, Totals

KL_PERCENTILES = (50, 90, 95, 99, 99.9)
_KL_BINS_A_DECADE = 4


class Result(dict[str, Any]):
    """An evaluation's figures, as keys or as attributes. docs/evaluation.md lists them."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"this result has no {name!r}; it has {', '.join(self)}") from None


def summarise(totals: Totals, files: Sequence[str], top_k: int) -> Result:
    count, share = totals["count"], totals["share"]
    if not count or not share:
        why = "every scored label has weight 0" if count else "there are no rows, or every label is ignored"
        raise InputError(f"nothing was scored in {', '.join(files[:5]) or 'the data'}: {why}")
    loss = totals["loss"] / share
    bin_count, bin_confidence, bin_correct = totals.sums["calibration"]
    result = Result(
        loss=loss,
        loss_standard_error=_standard_error(totals, loss),
        accuracy=totals["correct"] / count,
        top_k=top_k,
        top_k_accuracy=totals["in_top_k"] / count,
        calibration_error=float(np.abs(bin_correct - bin_confidence).sum() / count),
        count=int(count),
        correct=int(totals["correct"]),
        total_weight=share,
    )
    if "kl" in totals.sums:
        baseline_loss = totals["baseline_loss"] / share
        result.update(
            kl=totals["kl"] / count,
            kl_percentiles={f"{rank:g}": _percentile(totals.sums["kl_bins"], rank) for rank in KL_PERCENTILES},
            top1_agreement=totals["agreed"] / count,
            baseline_loss=baseline_loss,
            baseline_accuracy=totals["baseline_correct"] / count,
            loss_change=loss - baseline_loss,
            kl_histogram=_kl_histogram(totals.sums["kl_bins"]),
        )
    result["reliability"] = [
        {
            "confidence_up_to": (index + 1) / CALIBRATION_BINS,
            "count": int(bin_count[index]),
            "confidence": float(bin_confidence[index] / bin_count[index]),
            "accuracy": float(bin_correct[index] / bin_count[index]),
        }
        for index in np.flatnonzero(bin_count).tolist()
    ]
    if "per_class" in totals.sums:
        result["per_class"] = _per_class(totals.sums["per_class"])
    for name, records in totals.extremes.items():
        result[name] = [record | {"file": files[record["file"]]} for record in records]
    return result


def _standard_error(totals: Totals, mean: float) -> float | None:
    """Of the ratio `Σ loss / Σ share`, taking rows as independent. Without weights it is `s / √n`."""
    count = totals["count"]
    if count < 2 or not math.isfinite(mean):
        return None
    squares = totals["loss_loss"] - 2 * mean * totals["loss_share"] + mean * mean * totals["share_share"]
    return math.sqrt(max(squares, 0) * count / (count - 1)) / abs(totals["share"])


def _per_class(sums: Array) -> list[Record]:
    def ratio(amount: float, of: float) -> float | None:
        return amount / of if of else None

    return [
        {
            "class": index,
            "count": int(count),
            "loss": ratio(loss, share),
            "accuracy": ratio(correct, count),
            "precision": ratio(correct, predicted),
        }
        for index, (count, correct, loss, share, predicted) in enumerate(sums.T.tolist())
        if count or predicted
    ]


def _percentile(bins: Array, rank: float) -> float:
    """As NumPy's, with each row's value taken as the middle of its bin."""
    middles = np.concatenate([[0], np.sqrt(KL_EDGES[:-1] * KL_EDGES[1:]), [math.inf]])
    place = (bins.sum() - 1) * rank / 100
    below, above = middles[np.searchsorted(np.cumsum(bins), [math.floor(place), math.ceil(place)], side="right")]
    return float(above if math.isinf(above) else below + (above - below) * (place % 1))


def _kl_histogram(bins: Array) -> list[Record]:
    upper = np.append(KL_EDGES, KL_EDGES[-1])
    coarse = np.ceil(np.log10(upper) * _KL_BINS_A_DECADE - 1e-6).astype(np.int64)
    counts = np.bincount(coarse - coarse[0], bins)
    return [
        {"kl_up_to": float(10 ** ((index + coarse[0]) / _KL_BINS_A_DECADE)), "count": int(counts[index])}
        for index in np.flatnonzero(counts)
    ]
