"""Which class is taken for which, and what that says of labels that are not the model's."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from onnxce.dtypes import Array
from onnxce.evaluation.metrics.metric import Figures, Metric, binned, total
from onnxce.evaluation.metrics.tally import merged, tallied
from onnxce.evaluation.model.measurements import prediction
from onnxce.evaluation.model.scored import Scored

MAX_CELLS = 2**20
MOST_CLASSES_IN_FULL = 50
LARGEST_CELLS = 100

_ENOUGH_POSITIONS, _ENOUGH_IF_NONE_RIGHT = 50, 20


@dataclass
class Confusion(Metric):
    """`confusion_cells` is a tally of `label × classes + prediction`, or NaN once that has more than `MAX_CELLS`."""

    name, needs, is_optional = "confusion", (prediction,), True
    confusion_cells: Any = total()
    confusion_classes: float = total()

    def update(self, scored: Scored) -> None:
        cells, self.confusion_classes = scored.label * scored.classes + scored.of(prediction), scored.classes
        if scored.classes**2 <= len(cells):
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
class Chance(Metric):
    """`margins` count each class as a label and as a prediction, and `near` the predictions 1 below, at and 1 above."""

    name, needs, is_optional = "the check against chance", (prediction,), True
    offset: int
    margins: Array = total()
    near: Array = total()

    def update(self, scored: Scored) -> None:
        both = scored.label, scored.of(prediction)
        self.margins += np.concatenate([binned(each, scored.classes, None) for each in both])
        gaps = both[1] - both[0]
        self.near += np.array([np.count_nonzero(gaps == gap) for gap in (-1, 0, 1)], float)

    def compute(self) -> Figures:
        return {}

    def warnings(self, result: Mapping[str, Any]) -> Iterator[str]:
        count, right = result["count"], self.near[1]
        labels, predictions = self.margins / count
        for step in (-1, 1):
            moved = self.near[1 + step]
            stays_in_range = labels[0 if step < 0 else -1] == 0
            if stays_in_range and moved >= max(10, 3 * right) and _surprise(moved, count, 1 / len(labels)) > 3:
                yield (
                    f"accuracy is {right / count:.1%}, but {moved / count:.1%} with every label moved by {step:+}, "
                    f"so the classes seem to be numbered otherwise; use --label-offset {self.offset + step}"
                )
                return
        # Guesses with the model's own frequencies. Where one class is nearly all the data, good models do no better.
        chance = float(labels @ predictions) if labels.max() < 0.9 else 1 / len(labels)
        if not _beats(right, count, chance) and (result.get("auroc") or 0) < 0.7 and not result["findings"]:
            yield (
                f"accuracy is {right / count:.1%}, no better than chance ({chance or 1 / len(labels):.1%}); check the "
                "order of the classes (--classes, --label-offset), of the columns (--column), and how the inputs are "
                "prepared"
            )


def _surprise(right: float, count: float, chance: float) -> float:
    """In standard deviations."""
    return (right - count * chance) / math.sqrt(max(count * chance * (1 - chance), 1e-9))


def _beats(right: float, count: float, chance: float) -> bool:
    """Few positions get the benefit of the doubt, unless they are far below chance."""
    surprise, gain = _surprise(right, count, chance), (right / count - chance) / (1 - chance)
    if count < _ENOUGH_POSITIONS:
        return surprise > -3 and (right > 0 or count < _ENOUGH_IF_NONE_RIGHT)
    return gain >= 0.2 or (surprise >= 2.5 and (gain >= 0.02 or right >= 2 * count * chance))
