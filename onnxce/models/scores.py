"""A batch after a model has run: what metrics and checks read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxce.data.batch import Batch
from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.exporters.losses.categorical import Measurement
from onnxce.findings import Finding
from onnxce.graph.spans import as_class
from onnxce.models.measurements import confidence, peak, prediction, rank
from onnxce.models.model import Model
from onnxce.models.score_kind import places_of

# The outputs that every model has for each position. The label of a soft one is its likeliest class.
LOSS, WEIGHT, LABEL = "loss", "share", "label"
OWN_LABEL = "own_label"
# How far another kernel may move a loss, as a part of 1 + loss: in float32, and in 16 or 8 bits.
EXACT, COARSE = 1e-3, 5e-2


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


def of_whole_spans(scores: Scores) -> Scores:
    """Each example's start and end become one position. It has the mean of their losses, and is right if both are."""

    def of_both(name: str, values: Array) -> Array:
        if name in (LABEL, prediction.__name__):
            return as_class(values)
        if name in (rank.__name__, peak.__name__):
            return np.asarray(values.max(axis=1))
        return np.asarray(values.prod(axis=1) if name == confidence.__name__ else values.mean(axis=1))

    outputs = {name: of_both(name, values) for name, values in scores.outputs.items()}
    return replace(scores, valid=scores.valid[:, 0], outputs=outputs, classes=scores.classes**2)


def with_own_answers(scores: Scores, answers: Array, model: Model) -> Scores:
    """Rank and confidence follow: the model's answer comes first, and has the probability of its class."""
    assert scores.logits is not None
    outputs, logits = dict(scores.outputs), scores.logits[: len(scores.batch)]
    places = places_of(answers, model.feeder.own_classes)
    if places.shape != scores.valid.shape or not ((places >= 0) & (places < scores.classes)).all():
        raise InputError(f"the output {model.own_label!r} does not hold one of {scores.classes} classes for each row")
    top, rows = logits.argmax(-1), np.arange(len(places))
    if not (differs := (places != top) & scores.valid).any():
        return scores
    outputs[prediction.__name__] = places
    if rank.__name__ in outputs:
        label = np.where(scores.valid, outputs[LABEL], 0)
        comes_forward = differs & (logits[rows, places] < logits[rows, label])
        outputs[rank.__name__] = np.where(places == label, 0, np.maximum(outputs[rank.__name__] + comes_forward, 1))
    if confidence.__name__ in outputs:
        own, highest = logits[rows, places].astype(np.float64), logits[rows, top]
        ratio = own / highest if model.input_kind == "probs" else np.exp(own - highest)
        outputs[confidence.__name__] = outputs[confidence.__name__] * ratio
    taken = f"{model.name}'s output {model.own_label!r} is its prediction, also where another class has the top score"
    return replace(scores, outputs=outputs, findings=[*scores.findings, model.finding(OWN_LABEL, "note", taken)])
