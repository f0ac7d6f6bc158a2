"""How often the model is right: overall, among its k likeliest classes, by class, and against its confidence."""

from dataclasses import dataclass

import numpy as np

from onnxce.dtypes import Array
from onnxce.evaluation.metrics.metric import Figures, Metric, binned, total
from onnxce.evaluation.model.measurements import confidence, prediction, rank
from onnxce.evaluation.model.scored import Scored

CALIBRATION_BINS = 15


@dataclass
class Accuracy(Metric):
    name, needs = "accuracy", (prediction,)
    correct: float = total()
    count: float = total()

    def update(self, scored: Scored) -> None:
        self.correct += int(np.count_nonzero(scored.correct))
        self.count += scored.count

    def compute(self) -> Figures:
        return {self.name: self.correct / self.count, "correct": int(self.correct)}


@dataclass
class TopKAccuracy(Metric):
    name, needs = "top_k_accuracy", (rank,)
    k: int
    in_top_k: float = total()
    count: float = total()

    def update(self, scored: Scored) -> None:
        # A device may give 5 as 4.999.
        self.in_top_k += int(np.count_nonzero(scored.of(rank) < self.k - 0.5))
        self.count += scored.count

    def compute(self) -> Figures:
        return {"top_k": self.k, self.name: self.in_top_k / self.count}


@dataclass
class Calibration(Metric):
    """In bins of confidence: the count, the sum of confidences, and the number right."""

    name, needs = "calibration_error", (prediction, confidence)
    calibration: Array = total()

    def update(self, scored: Scored) -> None:
        sure = scored.confidence
        scaled = np.fmax(sure * CALIBRATION_BINS, 1)
        bins = np.ceil(scaled, out=scaled).astype(np.int8)
        count, right = _counts(bins, CALIBRATION_BINS + 1, scored.correct)
        self.calibration += np.array([count, np.bincount(bins, sure, CALIBRATION_BINS + 1), right])[:, 1:]

    def compute(self) -> Figures:
        counts, confidences, correct = self.calibration
        reliability = [
            {
                "confidence_up_to": (index + 1) / CALIBRATION_BINS,
                "count": int(count),
                "confidence": sure / count,
                "accuracy": right / count,
            }
            for index, (count, sure, right) in enumerate(self.calibration.T.tolist())
            if count
        ]
        return {self.name: float(np.abs(correct - confidences).sum() / counts.sum()), "reliability": reliability}


@dataclass
class PerClass(Metric):
    """For each class: its count, the number right, its loss, its share, and how often it is predicted."""

    name, needs = "per_class", (prediction,)
    per_class: Array = total()

    def update(self, scored: Scored) -> None:
        label, classes = scored.label, scored.classes
        sums = binned(label, classes, scored.loss, scored.share)
        predicted = binned(scored.of(prediction), classes, None)
        self.per_class += np.concatenate([_counts(label, classes, scored.correct), sums, predicted])

    def compute(self) -> Figures:
        return {
            self.name: [
                {
                    "class": index,
                    "count": int(count),
                    "loss": _ratio(loss, share),
                    "accuracy": _ratio(correct, count),
                    "precision": _ratio(correct, predicted),
                }
                for index, (count, correct, loss, share, predicted) in enumerate(self.per_class.T.tolist())
                if count or predicted
            ]
        }


def _counts(bins: Array, size: int, correct: Array) -> Array:
    """For each bin, all its positions and those that are right, in one pass."""
    wrong, right = np.bincount(2 * bins + correct, minlength=2 * size).reshape(size, 2).T
    return np.array([wrong + right, right])


def _ratio(amount: float, of: float) -> float | None:
    return amount / of if of else None
