"""A batch after the model has run: what metrics are updated with."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from onnxce.data.batch import Batch
from onnxce.dtypes import Array
from onnxce.evaluation.model.measurements import confidence, log_prob, prediction
from onnxce.exporters.losses.positions import Measurement
from onnxce.findings import Finding


class DeviceCheck(NamedTuple):
    """How far a device was from the CPU on so many `positions`: their mean KL, and the logits' worst relative error."""

    positions: int
    kl: float
    error: float
    seconds: float


@dataclass
class Scored:
    """`counts` marks the positions that are not ignored. Properties give one value for each of those, in order.

    `soft_label` has its classes last. `baseline` is the same batch as the baseline scored it.
    `seconds` were spent in the model's sessions.
    `logits` are the model's scores, of its `input_kind`, where they were asked for.
    `checks` are its comparisons with the CPU.
    """

    batch: Batch
    counts: Array
    figures: dict[str, Array]
    classes: int
    soft_label: Array | None
    baseline: "Scored | None" = None
    seconds: float = 0.0
    logits: Array | None = None
    input_kind: str = "logits"
    checks: list[DeviceCheck] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(self.counts))

    @cached_property
    def loss(self) -> Array:
        return self._counted("loss")

    @cached_property
    def share(self) -> Array:
        """Each position's part of the mean's denominator."""
        return self._counted("share")

    @cached_property
    def label(self) -> Array:
        """Of a soft label, its likeliest class."""
        return self._counted("label").astype(np.int64, copy=False)

    @cached_property
    def correct(self) -> Array:
        return np.asarray(self.of(prediction) == self.label)

    @cached_property
    def confidence(self) -> Array:
        """Rounding, or probabilities that do not sum to 1, can leave it beyond 1."""
        return np.asarray(np.clip(self.of(confidence), 0, 1), np.float64)

    def of(self, measurement: Measurement) -> Array:
        """A measurement that the metric names in its `needs`."""
        return self._counted(measurement.__name__)

    def _counted(self, name: str) -> Array:
        values = self.figures[name]
        return values.reshape(-1) if self.count == self.counts.size else np.asarray(values[self.counts])

    def indices(self, numbers: Array) -> Array:
        """For each of these counted positions, its example and then its index within that."""
        flat = numbers if self.count == self.counts.size else np.flatnonzero(self.counts)[numbers]
        return np.stack(np.unravel_index(flat, self.counts.shape), axis=1)

    def places(self, numbers: Array) -> list[dict[str, Any]]:
        """Where these counted positions lie in their file, and their example's text or image."""
        return [
            {"row": int(self.batch.rows[example]), "position": self.batch.position(example, index)}
            | {key: shown[example] for key, shown in self.batch.shown.items()}
            for example, *index in self.indices(numbers).tolist()
        ]

    def take_log_prob(self) -> Array:
        """Handed over, since it is as large as the logits."""
        return self.figures.pop(log_prob.__name__)
