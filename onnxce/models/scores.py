"""A batch after a model has run: what metrics and checks read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from onnxce.data.batch import Batch
from onnxce.dtypes import Array
from onnxce.exporters.losses.positions import Measurement
from onnxce.findings import Finding
from onnxce.models.measurements import confidence, prediction

# The outputs that every model has for each position. The label of a soft one is its likeliest class.
LOSS, WEIGHT, LABEL = "loss", "share", "label"


@dataclass(frozen=True)
class Scores:
    """`outputs` have a value at every position. The properties give one for each position that is `valid`, in order."""

    batch: Batch
    valid: Array
    outputs: Mapping[str, Array]
    classes: int
    soft_label: Array | None = None  # With its classes last.
    baseline: "Scores | None" = None
    logits: Array | None = None  # Of the batch as the model got it, where they were asked for.
    seconds: float = 0.0  # In the model's sessions.
    findings: Sequence[Finding] = ()

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(self.valid))

    @cached_property
    def loss(self) -> Array:
        return self._counted(LOSS)

    @cached_property
    def weight(self) -> Array:
        """Each position's part of the mean's denominator."""
        return self._counted(WEIGHT)

    @cached_property
    def label(self) -> Array:
        return self._counted(LABEL).astype(np.int64, copy=False)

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
        values = self.outputs[name]
        return values.reshape(-1) if self.count == self.valid.size else np.asarray(values[self.valid])

    def indices(self, numbers: Array) -> Array:
        """For each of these counted positions, its example and then its index within that."""
        flat = numbers if self.count == self.valid.size else np.flatnonzero(self.valid)[numbers]
        return np.stack(np.unravel_index(flat, self.valid.shape), axis=1)

    def places(self, numbers: Array) -> list[dict[str, Any]]:
        """Where these counted positions lie in their file, and their example's text or image."""
        return [
            {"row": int(self.batch.rows[example]), "position": self.batch.position(example, index)}
            | {key: shown[example] for key, shown in self.batch.shown.items()}
            for example, *index in self.indices(numbers).tolist()
        ]
