"""A model against its baseline."""

import math
from dataclasses import dataclass

import numpy as np

from onnxce.dtypes import Array
from onnxce.metrics.metric import Figures, Metric, Record, binned, total
from onnxce.models import measurements
from onnxce.models.measurements import prediction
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
class KLDivergence(Metric):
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
class Agreement(Metric):
    name, needs, needs_of_baseline = "top1_agreement", (prediction,), (prediction,)
    agreed: float = total()
    count: float = total()

    def update(self, scores: Scores) -> None:
        same = scores.of(prediction) == baseline_of(scores).of(prediction)
        self.agreed += int(np.count_nonzero(same))
        self.count += scores.count

    def compute(self) -> Figures:
        return {self.name: self.agreed / self.count}


@dataclass
class LossChange(Metric):
    name = "loss_change"
    loss: float = total()
    baseline_loss: float = total()
    share: float = total()

    def update(self, scores: Scores) -> None:
        self.loss += scores.loss.sum()
        self.baseline_loss += baseline_of(scores).loss.sum()
        self.share += scores.weight.sum()

    def compute(self) -> Figures:
        ours, theirs = float(self.loss / self.share), float(self.baseline_loss / self.share)
        return {"baseline_loss": theirs, self.name: ours - theirs}


@dataclass
class BaselineAccuracy(Metric):
    name, needs_of_baseline = "baseline_accuracy", (prediction,)
    baseline_correct: float = total()
    count: float = total()

    def update(self, scores: Scores) -> None:
        self.baseline_correct += int(np.count_nonzero(baseline_of(scores).correct))
        self.count += scores.count

    def compute(self) -> Figures:
        return {self.name: self.baseline_correct / self.count}


@dataclass
class TurnedAnswers(Metric):
    name, needs, needs_of_baseline, is_optional = "accuracy_change", (prediction,), (prediction,), True
    turned_right: float = total()
    turned_wrong: float = total()
    count: float = total()

    @property
    def null_if_lacking(self) -> tuple[str, ...]:
        return self.name, "turned_right", "turned_wrong"

    def update(self, scores: Scores) -> None:
        ours, theirs = scores.correct, baseline_of(scores).correct
        self.turned_right += int(np.count_nonzero(ours & ~theirs))
        self.turned_wrong += int(np.count_nonzero(theirs & ~ours))
        self.count += scores.count

    def compute(self) -> Figures:
        right, wrong = int(self.turned_right), int(self.turned_wrong)
        return {self.name: (right - wrong) / self.count, "turned_right": right, "turned_wrong": wrong}


@dataclass
class OwnSpeed(Metric):
    """Of one model among several: the time in its own sessions, without loading them or reading the data."""

    name = "rows_per_second"
    own_seconds: float = total()
    count: float = total()

    def update(self, scores: Scores) -> None:
        self.own_seconds += scores.seconds
        self.count += scores.count

    def compute(self) -> Figures:
        return {"seconds": self.own_seconds, self.name: self.count / self.own_seconds}
