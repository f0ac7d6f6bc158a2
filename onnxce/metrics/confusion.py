"""Which class is taken for which."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from onnxce.metrics.metric import Figures, Metric, total
from onnxce.metrics.tally import merged, tallied
from onnxce.models.measurements import prediction
from onnxce.models.scores import Scores

MAX_CELLS = 2**20
MOST_CLASSES_IN_FULL = 50
LARGEST_CELLS = 100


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
