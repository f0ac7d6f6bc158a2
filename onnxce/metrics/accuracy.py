"""How often the model is right: overall, among its k likeliest classes, by class, and against its confidence."""

from dataclasses import dataclass
from functools import partial, update_wrapper

import numpy as np

from onnxce.dtypes import Array
from onnxce.exporters.losses.categorical import Measurement
from onnxce.graph.spans import span_of
from onnxce.metrics.metric import Figures, Metric, Record, binned, total
from onnxce.models.measurements import confidence, prediction, rank
from onnxce.models.scores import Scores

CALIBRATION_BINS = 15

# For each key of a record that holds a class's number, the key of its name.
_NAME_KEYS = {
    "class": "name",
    "label": "label_name",
    "prediction": "prediction_name",
    "baseline_prediction": "baseline_prediction_name",
}


@dataclass
class Accuracy(Metric):
    name, needs = "accuracy", (prediction,)
    correct: float = total()
    count: float = total()

    def update(self, scores: Scores) -> None:
        self.correct += int(np.count_nonzero(scores.correct))
        self.count += scores.count

    def compute(self) -> Figures:
        return {self.name: self.correct / self.count, "correct": int(self.correct)}


@dataclass
class TopKAccuracy(Metric):
    name = "top_k_accuracy"
    k: int
    in_top_k: float = total()
    count: float = total()

    @property
    def needs(self) -> tuple[Measurement, ...]:  # type: ignore[override]
        return (update_wrapper(partial(rank, up_to=self.k), rank),)

    def update(self, scores: Scores) -> None:
        # A device may give 5 as 4.999.
        self.in_top_k += int(np.count_nonzero(scores.of(rank) < self.k - 0.5))
        self.count += scores.count

    def compute(self) -> Figures:
        return {"top_k": self.k, self.name: self.in_top_k / self.count}


@dataclass
class Calibration(Metric):
    """In bins of confidence: the count, the sum of confidences, and the number right."""

    name, needs = "calibration_error", (prediction, confidence)
    calibration: Array = total()

    def update(self, scores: Scores) -> None:
        sure = scores.confidence
        scaled = np.fmax(sure * CALIBRATION_BINS, 1)
        bins = np.ceil(scaled, out=scaled).astype(np.int8)
        count, right = _counts(bins, CALIBRATION_BINS + 1, scores.correct)
        self.calibration += np.array([count, np.bincount(bins, sure, CALIBRATION_BINS + 1), right])[:, 1:]

    def compute(self) -> Figures:
        counts, confidences, correct = self.calibration
        reliability = []
        for index, (count, sure, right) in enumerate(self.calibration.T.tolist()):
            if count:
                means = {"confidence": sure / count, "accuracy": right / count}
                reliability.append({"confidence_up_to": (index + 1) / CALIBRATION_BINS, "count": int(count), **means})
        return {self.name: float(np.abs(correct - confidences).sum() / counts.sum()), "reliability": reliability}


@dataclass
class PerClass(Metric):
    """For each class: its count, the number right, its loss, its weight, and how often it is predicted."""

    name, needs = "per_class", (prediction,)
    names: tuple[str | int, ...] = ()
    per_class: Array = total()

    def update(self, scores: Scores) -> None:
        label, classes = scores.label, scores.classes
        sums = binned(label, classes, scores.loss, scores.weight)
        predicted = binned(scores.of(prediction), classes, None)
        self.per_class += np.concatenate([_counts(label, classes, scores.correct), sums, predicted])

    def compute(self) -> Figures:
        counts, right, *_, predictions = self.per_class
        occurs = counts + predictions > 0
        return _overlaps(counts[occurs], right[occurs], predictions[occurs]) | {
            "class_count": len(counts),
            "classes": list(self.names) if len(self.names) == len(counts) else None,
            self.name: [
                {
                    "class": index,
                    "count": int(count),
                    "loss": _ratio(loss, weight),
                    "accuracy": _ratio(correct, count),
                    "precision": _ratio(correct, predicted),
                    "f1": 2 * correct / (count + predicted),
                    "iou": correct / (count + predicted - correct),
                }
                for index, (count, correct, loss, weight, predicted) in enumerate(self.per_class.T.tolist())
                if count or predicted
            ],
        }


@dataclass
class PerLabel(Metric):
    """For each label of a multi-label model: how often it is yes, rightly so, and predicted. It follows `PerClass`."""

    name, needs = "per_label", (prediction,)
    names: tuple[str | int, ...] = ()
    per_label: Array = total()

    def update(self, scores: Scores) -> None:
        which, is_yes, says_yes = np.nonzero(scores.valid)[1], scores.label == 1, scores.of(prediction) == 1
        self.per_label += binned(which, scores.valid.shape[1], is_yes, is_yes & says_yes, says_yes)

    def compute(self) -> Figures:
        names = self.names if len(self.names) == self.per_label.shape[1] else range(self.per_label.shape[1])
        labels = []
        for name, (count, right, predicted) in zip(names, self.per_label.T.tolist(), strict=True):
            rates = {"recall": _ratio(right, count), "precision": _ratio(right, predicted)}
            labels.append({"name": str(name), "count": int(count), **rates, "f1": _ratio(2 * right, count + predicted)})
        return _overlaps(*self.per_label) | {self.name: labels}


@dataclass
class ClassNames(Metric):
    """Puts each class's name beside its number. `columns` fed the model."""

    name = "columns"
    columns: tuple[str, ...]

    def finish(self, figures: Figures) -> Figures:
        classes, labels = figures.get("classes"), figures.get("per_label")

        def named(record: Record) -> Record:
            if labels and "position" in record:
                record = record | {"position_name": labels[record["position"][0]]["name"]}
            numbers = {key: record[number] for number, key in _NAME_KEYS.items() if number in record}
            names = {key: str(classes[number]) for key, number in numbers.items()} if classes else {}
            return record | names

        optional = ("truncated",) if "spans" in figures else ("confusion", "auroc", "truncated")
        figures = figures | {key: figures.get(key) for key in optional}
        figures[self.name] = list(self.columns) or None
        for key in ("per_class", "confusion", "worst_rows", "disagreements"):
            if figures.get(key) and isinstance(figures[key][0], dict):
                figures[key] = list(map(named, figures[key]))
        return figures


@dataclass
class Spans(Metric):
    """Writes each span as its first token and its last."""

    name = "spans"

    def finish(self, figures: Figures) -> Figures:
        def written(record: Record) -> Record:
            return record | {key: span_of(record[key]).tolist() for key in record.keys() & _NAME_KEYS}

        records = {key: list(map(written, figures[key])) for key in ("worst_rows", "disagreements") if key in figures}
        return figures | records | {self.name: True}


def _overlaps(counts: Array, right: Array, predictions: Array) -> Figures:
    """As scikit-learn's: one of many labels that is never yes, nor predicted so, counts as 0."""
    both = counts + predictions
    each = {"macro_f1": 2 * right / np.maximum(both, 1), "mean_iou": right / np.maximum(both - right, 1)}
    return {key: float(values.mean()) for key, values in each.items()}


def _counts(bins: Array, size: int, correct: Array) -> Array:
    """For each bin, all its positions and those that are right, in one pass."""
    wrong, right = np.bincount(2 * bins + correct, minlength=2 * size).reshape(size, 2).T
    return np.array([wrong + right, right])


def _ratio(amount: float, of: float) -> float | None:
    return amount / of if of else None
