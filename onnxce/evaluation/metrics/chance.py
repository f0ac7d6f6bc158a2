"""What a model's answers say of labels that are not its own: they are off by one, or it does no better than chance."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from onnxce.dtypes import Array
from onnxce.findings import Finding

_ENOUGH_POSITIONS, _ENOUGH_IF_NONE_RIGHT, _LEAST_MOVED = 50, 20, 10
_CLEAR_GAIN = 0.2  # Of the way from chance to all right.


def against_chance(per_class: Array, cells: Any, offset: int, auroc: float | None) -> Iterator[Finding]:
    """`per_class` and `cells` are the totals of `PerClass` and `Confusion`. Chance is guessing as often as it does."""
    count, right = per_class[0].sum(), per_class[1].sum()
    labels, predictions = per_class[0] / count, per_class[-1] / count
    for step in (-1, 1) if np.ndim(cells) else ():
        label, prediction = np.divmod(cells[0], len(labels))
        moved, chance = cells[1][prediction - label == step].sum(), float(np.roll(labels, step) @ predictions)
        stays_in_range = labels[0 if step < 0 else -1] == 0
        is_clear = _surprise(moved, count, chance) > 3 and _gain(moved, count, chance) >= _CLEAR_GAIN
        if stays_in_range and moved >= max(_LEAST_MOVED, 3 * right) and is_clear:
            yield Finding(
                "label_offset",
                "wrong",
                f"accuracy is {right / count:.1%}, but {moved / count:.1%} with every label moved by {step:+}, "
                f"so the classes are numbered otherwise; use --label-offset {offset + step}",
            )
            return
    # Where one class is nearly all the data, good models do no better than their own frequencies.
    chance = float(labels @ predictions) if labels.max() < 0.9 else 1 / len(labels)
    if not _beats(right, count, chance) and (auroc or 0) < 0.7:
        yield Finding(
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
