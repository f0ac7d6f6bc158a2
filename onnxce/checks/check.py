"""What every check is, and how checks tell a change in a model's scores from rounding."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from onnxce.data.batch import Batch
from onnxce.dtypes import Array
from onnxce.findings import Finding
from onnxce.models.measurements import peak
from onnxce.models.model import Model
from onnxce.models.runner import Runner
from onnxce.models.scores import COARSE, EXACT, LOSS, WEIGHT, Scores


class Check(NamedTuple):
    """`run` gets each model's scores of one batch in which a position counts, and may score other batches.

    That is the data's first batch, or else the first that `suits` it. Where `suits` gives a number, the check runs
    again on each batch that suits it over twice as well.
    """

    run: Callable[[Sequence[Scores], Runner], Iterable[Finding]]
    suits: Callable[[Batch], int] | None = None


def tolerance_of(model: Model, is_on_cpu: bool) -> float:
    return EXACT if is_on_cpu and not model.is_coarse else COARSE


def gap(first: Scores, example: int, second: Scores, other: int, tolerance: float) -> tuple[float, float] | None:
    """The two losses of the position that moved most between two examples, if that is more than rounding explains."""
    before, after = _counted(first, LOSS, example), _counted(second, LOSS, other)
    scale = _counted(first, WEIGHT, example) * (1 + 0.01 * np.abs(_counted(first, peak.__name__, example)))
    with np.errstate(invalid="ignore"):
        excess = np.abs(after - before) - tolerance * (np.abs(scale) + np.minimum(np.abs(before), np.abs(after)))
    if not (excess > 0).any():
        return None
    worst = int(np.nanargmax(excess))
    return before[worst], after[worst]


def gaps(
    first: Sequence[Scores], example: int, second: Sequence[Scores], other: int, runner: Runner
) -> dict[Model, tuple[float, float]]:
    """Each model's `gap`, where it has one."""
    found = {
        model: gap(first[model.index], example, second[model.index], other, tolerance_of(model, runner.is_on_cpu))
        for model in runner.models
    }
    return {model: losses for model, losses in found.items() if losses is not None}


def has_moved(first: Scores, example: int, second: Scores, other: int, tolerance: float) -> bool:
    """Whether two examples score otherwise. The top score shows it also where the loss is near 0."""
    before, after = _counted(first, peak.__name__, example), _counted(second, peak.__name__, other)
    return bool(gap(first, example, second, other, tolerance)) or not np.allclose(before, after, tolerance, tolerance)


def _counted(scores: Scores, output: str, example: int) -> Array:
    return np.asarray(scores.outputs[output][example][scores.valid[example]], np.float64)
