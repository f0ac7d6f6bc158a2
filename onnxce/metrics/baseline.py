"""A model against its baseline."""

import math
from dataclasses import dataclass

import numpy as np

from onnxce.dtypes import Array
from onnxce.metrics.metric import Figures, Metric, PairedMetric, Record, binned, total
from onnxce.models import measurements
from onnxce.models.measurements import prediction
from onnxce.models.model import Model
from onnxce.models.scores import Scores

KL_PERCENTILES = (50, 90, 95, 99, 99.9)
# KL is counted in bins half a percent wide, from 1e-9 to 1e4. Bin 0 is all that lies below.
KL_EDGES = np.geomspace(1e-9, 1e4, 6001)
_SHOWN_BINS_A_DECADE = 4


def kl_of(scores: Scores) -> Array:
    """Rounding can leave equal distributions just below zero."""
    return np.maximum(scores.of(measurements.kl).astype(np.float64), 0)


def baseline_of(scores: Scores) -> Scores:
    assert scores.baseline is not None
    return scores.baseline


@dataclass
class KLDivergence(PairedMetric):
    name, needs = "kl", (measurements.kl,)
    kl: float = total()
    kl_bins: Array = total()

    def update(self, scores: Scores) -> None:
        kl = kl_of(scores)
        self.kl += kl.sum()
        self.kl_bins += binned(np.searchsorted(KL_EDGES, kl), len(KL_EDGES) + 1, None)[0]

    def compute(self) -> Figures:
        return {
            self.name: float(self.kl / self.kl_bins.sum()),
            "kl_percentiles": {f"{rank:g}": self._percentile(rank) for rank in KL_PERCENTILES},
            "kl_histogram": self._histogram(),
        }

    def _percentile(self, rank: float) -> float:
        """As NumPy's, with each position's value taken as the middle of its bin."""
        middles = np.concatenate([[0], np.sqrt(KL_EDGES[:-1] * KL_EDGES[1:]), [math.inf]])
        place = (self.kl_bins.sum() - 1) * rank / 100
        around = np.searchsorted(np.cumsum(self.kl_bins), [math.floor(place), math.ceil(place)], side="right")
        below, above = middles[around]
        return float(above if math.isinf(above) else below + (above - below) * (place % 1))

    def _histogram(self) -> list[Record]:
        upper = np.append(KL_EDGES, KL_EDGES[-1])
        coarse = np.ceil(np.log10(upper) * _SHOWN_BINS_A_DECADE - 1e-6).astype(np.int64)
        counts = np.bincount(coarse - coarse[0], self.kl_bins)
        return [
            {"kl_up_to": float(10 ** ((index + coarse[0]) / _SHOWN_BINS_A_DECADE)), "count": int(counts[index])}
            for index in np.flatnonzero(counts)
        ]


@dataclass
class AgainstBaseline(PairedMetric):
    name, needs, needs_of_baseline = "loss_change", (prediction,), (prediction,)
    baseline_loss: float = total()
    baseline_correct: float = total()
    agreed: float = total()

    def update(self, scores: Scores) -> None:
        baseline = baseline_of(scores)
        self.baseline_loss += baseline.loss.sum()
        self.baseline_correct += int(np.count_nonzero(baseline.correct))
        self.agreed += int(np.count_nonzero(scores.of(prediction) == baseline.of(prediction)))

    def finish(self, figures: Figures) -> Figures:
        baseline_loss = float(self.baseline_loss / figures["total_weight"])
        return figures | {
            "top1_agreement": self.agreed / figures["count"],
            "baseline_loss": baseline_loss,
            self.name: figures["loss"] - baseline_loss,
            "baseline_accuracy": self.baseline_correct / figures["count"],
        }


@dataclass
class TurnedAnswers(PairedMetric):
    name, needs, needs_of_baseline = "accuracy_change", (prediction,), (prediction,)
    turned_right: float = total()
    turned_wrong: float = total()

    def update(self, scores: Scores) -> None:
        ours, theirs = scores.correct, baseline_of(scores).correct
        self.turned_right += int(np.count_nonzero(ours & ~theirs))
        self.turned_wrong += int(np.count_nonzero(theirs & ~ours))

    def finish(self, figures: Figures) -> Figures:
        right, wrong = int(self.turned_right), int(self.turned_wrong)
        return figures | {self.name: (right - wrong) / figures["count"], "turned_right": right, "turned_wrong": wrong}


@dataclass
class OwnSpeed(Metric):
    """Of one model among several: the time in its own sessions, without loading them or reading the data."""

    name = "rows_per_second"
    own_seconds: float = total()
    count: float = total()

    def applies_to(self, model: Model) -> bool:
        return model.role.is_reported and not model.role.is_sole_subject

    def update(self, scores: Scores) -> None:
        self.own_seconds += scores.seconds
        self.count += scores.count

    def compute(self) -> Figures:
        return {"seconds": self.own_seconds, self.name: self.count / self.own_seconds}
