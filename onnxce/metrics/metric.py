"""What every metric is, and a set of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.exporters.losses.categorical import Measurement
from onnxce.findings import Finding, Severity
from onnxce.models.model import Model
from onnxce.models.scores import Scores

KEPT_RECORDS = 20

Figures = dict[str, Any]
Record = dict[str, Any]


class Summary(NamedTuple):
    """A model's run, as its metrics see it at the end. `totals` has the state of them all, by field."""

    model: Model
    figures: Figures
    totals: Mapping[str, Any]

    def finding(self, code: str, severity: Severity, message: str) -> Finding:
        """For a message that does not name the model."""
        is_clear = self.model.role.is_sole_subject
        return self.model.finding(code, severity, message if is_clear else f"{self.model.name}: {message}")


def total() -> Any:
    """A field of state that adds up: a number or an array. Sums merge exactly, where means would not."""
    return field(init=False, default=0.0)


def ranking() -> Any:
    """A field of state that keeps the records of highest `score`, and of equals the earliest. It is a figure too."""
    return field(init=False, default_factory=list)


@dataclass
class Metric:
    """Its arguments are its settings, and its `total` and `ranking` fields its state.

    A checkpoint stores state by field name, so a name must keep its meaning, in every metric and every release.
    """

    name: ClassVar[str]
    needs: ClassVar[tuple[Measurement, ...]] = ()
    needs_of_baseline: ClassVar[tuple[Measurement, ...]] = ()

    def applies_to(self, model: Model) -> bool:
        return model.role.is_reported

    def update(self, scores: Scores) -> None:
        """Add one batch to the state."""

    def compute(self) -> Figures:
        """The result's keys. At least one position has counted."""
        return {}

    def finish(self, figures: Figures) -> Figures:
        """All the metrics' figures, with those that follow from them."""
        return figures

    def findings(self, summary: Summary) -> Iterable[Finding]:
        """What there is to say of the whole run."""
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


class PairedMetric(Metric):
    """Of a model against its baseline."""

    def applies_to(self, model: Model) -> bool:
        return model.index > 0


class Metrics(tuple[Metric, ...]):
    def fresh(self) -> "Metrics":
        return Metrics(replace(metric) for metric in self)

    def of_batch(self, scores: Scores, file: int) -> "Metrics":
        """`file` is the number of the batch's file, which its records keep in place of a path."""
        updated = self.fresh()
        for metric in updated:
            metric.update(scores)
        for records in updated.totals().values():
            if isinstance(records, list):
                records[:] = [{"file": file} | record for record in records]
        return updated

    def merge(self, later: "Metrics") -> None:
        for ours, theirs in zip(self, later, strict=True):
            ours.merge(theirs)

    def totals(self) -> dict[str, Any]:
        return {name: value for metric in self for name, value in metric.state().items()}

    def compute(self, files: Sequence[str]) -> Figures:
        """Records get the names of their `files`."""
        figures = {key: value for metric in self for key, value in metric.compute().items()}
        for name, records in self.totals().items():
            if isinstance(records, list):
                figures[name] = [record | {"file": files[record["file"]]} for record in records]
        for metric in self:
            figures = metric.finish(figures)
        return figures


def binned(bins: Array, size: int, *weights: Array | None) -> Array:
    """One row of sums for each of `weights`. None counts."""
    return np.array([np.bincount(bins, weight, size) for weight in weights], np.float64)
