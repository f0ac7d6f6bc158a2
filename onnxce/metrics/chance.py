"""What a model's answers say of labels that are not its own: they are off by one, or it does no better than chance."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxce.findings import Finding
from onnxce.metrics.metric import Metric, Summary

_ENOUGH_POSITIONS, _ENOUGH_IF_NONE_RIGHT, _LEAST_MOVED = 50, 20, 10
_CLEAR_GAIN = 0.2  # Of the way from chance to all right.


@dataclass
class AgainstChance(Metric):
    """Reads the totals of `PerClass` and `Confusion`. Chance is guessing each class as often as the model does."""

    name = "the check against chance"
    label_offset: int

    def findings(self, summary: Summary) -> Iterator[Finding]:
        if "per_class" not in summary.totals:
            return
        counts, correct, *_, predicted = summary.totals["per_class"]
        count, right = counts.sum(), correct.sum()
        labels, predictions = counts / count, predicted / count
        cells = summary.totals.get("confusion_cells", 0)
        for step in (-1, 1) if np.ndim(cells) else ():
            label, prediction = np.divmod(cells[0], len(labels))
            moved = cells[1][prediction - label == step].sum()
            chance = float(np.roll(labels, step) @ predictions)
            stays_in_range = labels[0 if step < 0 else -1] == 0
            is_clear = _surprise(moved, count, chance) > 3 and _gain(moved, count, chance) >= _CLEAR_GAIN
            if stays_in_range and moved >= max(_LEAST_MOVED, 3 * right) and is_clear:
                found = f"accuracy is {right / count:.1%}, but {moved / count:.1%} with every label moved by {step:+}"
                remedy = f"so the classes are numbered otherwise; use --label-offset {self.label_offset + step}"
                yield summary.finding("label_offset", "wrong", f"{found}, {remedy}")
                return
        # Where one class is nearly all the data, good models do no better than their own frequencies.
        chance = float(labels @ predictions) if labels.max() < 0.9 else 1 / len(labels)
        if not _beats(right, count, chance) and (summary.figures.get("auroc") or 0) < 0.7:
            yield summary.finding(
                "chance",
                "warning",
                f"accuracy is {right / count:.1%}, no better than chance ({chance or 1 / len(labels):.1%}); check the "
                "order of the classes (--classes, --label-offset), of the columns (--column), and how the inputs are "
                "prepared",
            )


def _surprise(right: float, count: float, chance: float) -> float:
    """In standard deviations."""
    return (right - count * chance) / math.sqrt(max(count * chance * (1 - chance), 1e-9))


def _gain(right: float, count: float, chance: float) -> float:
    return (right / count - chance) / max(1 - chance, 1e-9)


def _beats(right: float, count: float, chance: float) -> bool:
    """Few positions get the benefit of the doubt, unless they are far below chance."""
    surprise, gain = _surprise(right, count, chance), _gain(right, count, chance)
    if count < _ENOUGH_POSITIONS:
        return surprise > -3 and (right > 0 or count < _ENOUGH_IF_NONE_RIGHT)
    return gain >= _CLEAR_GAIN or (surprise >= 2.5 and (gain >= 0.02 or right >= 2 * count * chance))
