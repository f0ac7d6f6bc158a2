"""What every metric is, and a set of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.evaluation.model.scored import Scored
from onnxce.exporters.losses.positions import Measurement
from onnxce.findings import Finding

KEPT_RECORDS = 20

Figures = dict[str, Any]
Record = dict[str, Any]


def total() -> Any:
    """A field of state that adds up: a number or an array. Sums merge exactly, where means would not."""
    return field(init=False, default=0.0)


def ranking() -> Any:
    """A field of state that keeps the records of highest `score`, and of equals the earliest."""
    return field(init=False, default_factory=list)


@dataclass
class Metric(ABC):
    """Its arguments are its settings, and its `total` and `ranking` fields its state.

    A checkpoint stores state by field name, so a name must keep its meaning, in every metric and every release.
    One that `is_optional` gives null, and no warning, when a checkpoint lacks it.
    """

    name: ClassVar[str]
    needs: ClassVar[tuple[Measurement, ...]] = ()
    needs_of_baseline: ClassVar[tuple[Measurement, ...]] = ()
    is_optional: ClassVar[bool] = False

    @abstractmethod
    def update(self, scored: Scored) -> None:
        """Add one batch to the state."""

    @abstractmethod
    def compute(self) -> Figures:
        """The result's keys. At least one position has counted."""

    def findings(self, result: Mapping[str, Any]) -> Iterable[Finding]:
        """Of the result. One that names no model is about this metric's."""
        return ()

    @property
    def null_if_lacking(self) -> tuple[str, ...]:
        """The keys of one that `is_optional`."""
        return ()

    def state(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if not each.init}

    def merge(self, later: Self) -> None:
        for name, ours in self.state().items():
            theirs = getattr(later, name)
            if isinstance(ours, list):
                setattr(self, name, sorted(ours + theirs, key=lambda record: -record["score"])[:KEPT_RECORDS])
            elif isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray) and ours.shape != theirs.shape:
                raise InputError("the number of classes differs between parts of the data")
            else:
                setattr(self, name, ours + theirs)


class Metrics(tuple[Metric, ...]):
    def fresh(self) -> "Metrics":
        return Metrics(replace(metric) for metric in self)

    def of_batch(self, scored: Scored, file: int) -> "Metrics":
        """`file` is the number of the batch's file, which its records keep in place of a path."""
        updated = self.fresh()
        for metric in updated:
            metric.update(scored)
        for records in updated._rankings():
            records[:] = [{"file": file} | record for record in records]
        return updated

    def merge(self, later: "Metrics") -> None:
        for ours, theirs in zip(self, later, strict=True):
            ours.merge(theirs)

    def compute(self, files: Sequence[str]) -> Figures:
        """Once only, since records get their files' names."""
        for records in self._rankings():
            records[:] = [record | {"file": files[record["file"]]} for record in records]
        return {key: value for metric in self for key, value in metric.compute().items()}

    def _rankings(self) -> Iterator[list[Record]]:
        return (value for metric in self for value in vars(metric).values() if isinstance(value, list))


def binned(bins: Array, size: int, *weights: Array | None) -> Array:
    """One row of sums for each of `weights`. None counts."""
    return np.array([np.bincount(bins, weight, size) for weight in weights], np.float64)
