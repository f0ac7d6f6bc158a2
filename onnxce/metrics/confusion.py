"""The confusion matrix and the area under the ROC curve. Both tally the few keys that occur among very many."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from onnxce.dtypes import Array
from onnxce.findings import Finding
from onnxce.graph.builder import fixed
from onnxce.metrics.metric import Figures, Metric, Summary, total
from onnxce.models.measurements import margin, prediction
from onnxce.models.model import Model
from onnxce.models.scores import Scores

MAX_CELLS = 2**20
MOST_CLASSES_IN_FULL = 50
LARGEST_CELLS = 100
MAX_LEVELS = 2**16
PROMISED_ERROR = 0.001


@dataclass
class Confusion(Metric):
    """`confusion_cells` is a tally of `label × classes + prediction`, or NaN once that has more than `MAX_CELLS`."""

    name, needs = "confusion", (prediction,)
    confusion_cells: Any = total()
    confusion_classes: float = total()

    def update(self, scores: Scores) -> None:
        cells, self.confusion_classes = scores.label * scores.classes + scores.of(prediction), scores.classes
        if scores.classes**2 <= len(cells):
            counts = np.bincount(cells)
            self.confusion_cells = np.array([np.flatnonzero(counts), counts[counts > 0]], float)
        elif len(cells):
            self.confusion_cells = tallied(cells, np.ones(len(cells)))

    def merge(self, later: Self) -> None:
        both = self.confusion_cells, later.confusion_cells
        cells = math.nan if any(np.ndim(each) == 0 and math.isnan(each) for each in both) else merged(*both)
        self.confusion_cells = math.nan if np.size(cells) > 2 * MAX_CELLS else cells
        self.confusion_classes = max(self.confusion_classes, later.confusion_classes)

    def compute(self) -> Figures:
        if np.ndim(self.confusion_cells) == 0:
            return {self.name: None}
        classes, (cells, counts) = int(self.confusion_classes), self.confusion_cells.astype(np.int64)
        if classes <= MOST_CLASSES_IN_FULL:
            return {self.name: np.bincount(cells, counts, classes**2).astype(int).reshape(classes, -1).tolist()}
        labels, predictions = np.divmod(cells, classes)
        wrong = np.flatnonzero(labels != predictions)
        largest = wrong[np.argsort(-counts[wrong], kind="stable")[:LARGEST_CELLS]]
        rows = np.array([labels, predictions, counts])[:, largest].T.tolist()
        return {self.name: [dict(zip(("label", "prediction", "count"), row, strict=True)) for row in rows]}


@dataclass
class Auroc(Metric):
    """`auroc_levels` tallies the two labels by score. It is exact up to `MAX_LEVELS` different scores.

    Beyond that, scores lose their last `auroc_bits`: as few as will do, so that the order of the data does not matter.
    """

    name, needs = "auroc", (margin,)
    auroc_levels: Any = total()
    auroc_bits: float = total()

    def applies_to(self, model: Model) -> bool:
        logits, axis = model.declared_logits or (), model.loss.axis
        classes = fixed(logits[axis]) if -len(logits) <= axis < len(logits) else None
        return model.role.is_reported and (model.loss.binary or classes in (None, 2))

    def update(self, scores: Scores) -> None:
        if scores.classes == 2 and scores.count:
            bits = (scores.of(margin).astype(np.float32) + np.float32(0)).view(np.int32).astype(np.int64)
            in_order = np.where(bits < 0, -1 - bits, bits + 2**31)
            self.auroc_levels = tallied(in_order, scores.label == 0, scores.label == 1)

    def merge(self, later: Self) -> None:
        bits = max(self.auroc_bits, later.auroc_bits)
        levels = merged(*(_without(each.auroc_levels, bits - each.auroc_bits) for each in (self, later)))
        while np.size(levels) > 3 * MAX_LEVELS:
            levels, bits = merged(_without(levels, 1)), bits + 1
        self.auroc_levels, self.auroc_bits = levels, bits

    def _area_and_error(self) -> tuple[float | None, float]:
        """A tie counts half. Ties that the lost bits made could have gone either way."""
        if np.ndim(self.auroc_levels) == 0:
            return None, 0
        _, no, yes = self.auroc_levels
        pairs, tied = no.sum() * yes.sum(), (no * yes).sum() / 2
        if not pairs:
            return None, 0
        return float(((yes * np.cumsum(no)).sum() - tied) / pairs), tied / pairs * bool(self.auroc_bits)

    def compute(self) -> Figures:
        return {self.name: self._area_and_error()[0]}

    def findings(self, summary: Summary) -> Iterator[Finding]:
        if (error := self._area_and_error()[1]) > PROMISED_ERROR:
            found = f"many scores are nearly equal, so auroc is certain only to ±{error:.2g}"
            yield summary.finding("auroc", "warning", f"{found}; --save-predictions has them")


def _without(levels: Any, bits: float) -> Any:
    return np.array([levels[0] // 2**bits, *levels[1:]]) if bits and np.ndim(levels) else levels


def tallied(keys: Array, *weights: Array) -> Array:
    order = np.argsort(keys, kind="stable")  # Quick for two sorted runs, as in a merge.
    ordered = keys[order]
    starts = np.flatnonzero(np.diff(ordered, prepend=-1))
    return np.array([ordered[starts], *(np.add.reduceat(each[order], starts, dtype=float) for each in weights)], float)


def merged(*tallies: Array | float) -> Array | float:
    """A number stands for an empty tally."""
    arrays = [each for each in tallies if isinstance(each, np.ndarray)]
    return tallied(*np.concatenate(arrays, axis=1)) if arrays else 0.0
