"""What the trials of a model's behaviour share."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnxce.data.batch import Batch
from onnxce.dtypes import Array
from onnxce.evaluation.model.measurements import peak
from onnxce.evaluation.model.model_file import Model
from onnxce.evaluation.model.scored import Scored
from onnxce.findings import Finding

# How far another kernel may move a loss, as a part of 1 + loss: in float32, and in 16 or 8 bits.
EXACT, COARSE = 1e-3, 5e-2


class Trying(NamedTuple):
    """`score` gives each model's scores, by its index. A static target has one `static_size`.

    `on_cpu` scores one of them there, at any shape.
    """

    score: Callable[[Batch], list[Scored]]
    models: Sequence[Model]
    is_on_cpu: bool
    static_size: int | None
    on_cpu: Callable[[Model, Batch], Scored]

    @property
    def primary(self) -> Model:
        """The one that the data is meant for: the baseline, if there is one."""
        return self.models[0]

    @property
    def takes_any_length(self) -> bool:
        return not self.static_size and not any(model.fixed_length for model in self.models)

    @property
    def takes_two(self) -> bool:
        return 1 not in (self.static_size, *(model.fixed_batch_size for model in self.models))

    def tolerance(self, model: Model) -> float:
        return EXACT if self.is_on_cpu and not model.is_coarse else COARSE


class Trial(NamedTuple):
    """It runs on the data's first batch, or else on the first that `suits` it. A position counts in that batch.

    `suits` may give a number. The trial then runs again on each batch that suits it over twice as well.
    """

    run: Callable[[list[Scored], Trying], Iterator[Finding]]
    suits: Callable[[Batch], int] | None = None


def gap(first: Scored, example: int, second: Scored, tolerance: float, other: int = 0) -> tuple[float, float] | None:
    """The two losses of the position that moved most between two examples, if that is more than rounding explains."""

    def counted(scored: Scored, name: str, example: int) -> Array:
        return np.asarray(scored.figures[name][example][scored.counts[example]], np.float64)

    before, after = counted(first, "loss", example), counted(second, "loss", other)
    scale = counted(first, "share", example) * (1 + 0.01 * np.abs(counted(first, peak.__name__, example)))
    with np.errstate(invalid="ignore"):
        excess = np.abs(after - before) - tolerance * (np.abs(scale) + np.minimum(np.abs(before), np.abs(after)))
    worst = int(np.argmax(np.nan_to_num(excess, nan=0)))
    return (before[worst], after[worst]) if excess[worst] > 0 else None


def has_moved(first: Scored, example: int, second: Scored, tolerance: float, other: int = 0) -> bool:
    """Whether two examples score otherwise. The top score shows it also where the loss is near 0."""
    before, after = (each.figures[peak.__name__][n][each.counts[n]] for each, n in ((first, example), (second, other)))
    return bool(gap(first, example, second, tolerance, other)) or not np.allclose(before, after, tolerance, tolerance)
