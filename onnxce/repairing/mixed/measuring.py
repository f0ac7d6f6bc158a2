"""The KL of a model from its baseline, which has run once."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxce.divergence import kl_divergence
from onnxce.dtypes import Array
from onnxce.errors import InputError, blaming, brief
from onnxce.files import writing_temporary
from onnxce.findings import note
from onnxce.graph.activations import tail_of
from onnxce.graph.scores import find_scores
from onnxce.loss import Loss
from onnxce.models.score_kind import needs_a_run, settled_by_a_run
from onnxce.repairing.examples import Sample
from onnxce.repairing.mixed.estimates import Run
from onnxce.repairing.mixed.splits import Batches
from onnxce.repairing.running import Clock
from onnxce.rewrites.remedy import holds_floats
from onnxce.runtime.pipeline import ModelAlone
from onnxce.runtime.providers import Provider

_MOST_STORED = 2**28  # Of the baseline's scores, in float32.

# From a batch's inputs and size, to a row of logits for each position of each example, and the model's own time.
Scorer = Callable[[Mapping[str, Array], int], tuple[Array, float]]


@dataclass(frozen=True)
class Scoring:
    """Which of a model's tensors holds its scores, and how they are read."""

    logits: str | None
    loss: Loss
    batch_axis: int = 0
    input_kind: str = "logits"

    def settled(self, baseline: ir.Model, inputs: Mapping[str, Array]) -> "Scoring":
        copy = baseline.clone()
        scores = find_scores(copy, self.logits, self.loss)
        is_open = not (self.loss.binary or scores.activation or "axis" in self.loss.stated)
        if is_open and len(scores.given.shape or ()) > 2 and not tail_of(copy, scores.given).classes_are_last:
            raise InputError(
                f"{scores.name!r} has shape {scores.given.shape}; say which axis has the classes with --axis"
            )
        names = (str(value.name) for value in copy.graph.outputs if value is not scores.given and holds_floats(value))
        if others := [name for name in names if not name.startswith("present")]:
            note("other_outputs", f"only {scores.given.name!r} is held to the limit, and not {brief(others)}")
        if needs_a_run(copy, scores, self.loss):
            scores = settled_by_a_run(copy, scores, self.loss, [inputs], Provider())
        return replace(self, input_kind=scores.input_kind)

    def loaded(self, model: ir.Model, provider: Provider, without: Sequence[str] = ()) -> Scorer:
        scores = find_scores(copy := model.clone(), self.logits, self.loss)
        are_probabilities = scores.activation is None and "probs" in (scores.input_kind, self.input_kind)
        session = ModelAlone(copy, scores.to_read(copy), provider, without=without)

        def run(inputs: Mapping[str, Array], size: int) -> tuple[Array, float]:
            started = time.perf_counter()
            values = session.run(inputs)
            seconds, axis = time.perf_counter() - started, self.loss.axis
            if self.loss.binary:
                values, axis = np.stack([1 - values if are_probabilities else np.zeros_like(values), values], -1), -1
            elif axis not in _class_axes(values.shape, self.batch_axis):
                found = f"{scores.name!r} has shape {values.shape}, with no classes on axis {axis}"
                raise InputError(f"{found}; see --axis and --binary")
            values = np.moveaxis(values, [self.batch_axis, axis], [0, -1])
            with np.errstate(all="ignore"):
                values = np.log(values) if are_probabilities else values
            return values.reshape(size, -1, values.shape[-1]), seconds

        return run


def _class_axes(shape: Sequence[int], batch_axis: int) -> list[int]:
    axes = [axis for axis, size in enumerate(shape) if size > 1 and axis != batch_axis]
    return axes + [axis - len(shape) for axis in axes]


class _Stored(NamedTuple):
    shape: tuple[int, ...]
    places: tuple[Array, Array]
    counts: Array
    offset: int


class Reference:
    """The baseline's logits, on disk. Where they would not fit, it has evenly spaced positions of each example."""

    def __init__(self, baseline: ir.Model, scoring: Scoring, batches: Batches, scratch: Path, clock: Clock) -> None:
        self._file, self._clock, self._stored = scratch / "baseline.bin", clock, dict[Sample, _Stored]()
        with blaming("the baseline"):
            self._scoring = scoring.settled(baseline, next(iter(batches.values()))[0])
            self._store(self._scoring.loaded(baseline, Provider()), batches)

    def _store(self, run: Scorer, batches: Batches) -> None:
        examples, random = sum(sample.size for sample in batches), np.random.default_rng(0)
        for sample, (inputs, valid) in batches.items():
            self._clock.check()
            logits, _ = run(inputs, sample.size)
            valid = valid if valid.shape == logits.shape[:2] else valid.any(1, keepdims=True).repeat(logits.shape[1], 1)
            counts, most = valid.sum(1), max(_MOST_STORED // (examples * logits.shape[2]), 1)
            shares = np.minimum(most / np.maximum(counts, 1), 1)[:, None]
            phases = random.random(shares.shape)  # Or the same positions would be missed in every example.
            kept = np.diff(np.floor(valid.cumsum(1) * shares + phases), prepend=0) > 0
            if not np.isfinite((rows := logits[kept]).max(-1)).all():
                sample.refuse_missing_value()
                raise InputError(f"its scores are not finite in the batch from example {sample.start:,}")
            with writing_temporary("the baseline's scores"), self._file.open("ab") as file:
                self._stored[sample] = _Stored(logits.shape, kept.nonzero(), counts, file.tell())
                file.write(rows.astype(np.float32, copy=False).data)

    def runs(
        self, model: ir.Model, provider: Provider, samples: Iterable[Sample], without: Sequence[str] = ()
    ) -> Iterable[Run]:
        """One for each batch, for as long as the caller asks."""
        self._clock.check()
        run = self._scoring.loaded(model, provider, without)
        for sample in samples:
            self._clock.check()
            (logits, seconds), (shape, places, counts, offset) = run(sample.inputs, sample.size), self._stored[sample]
            if logits.shape != shape:
                raise InputError(
                    f"the model gives {logits.shape[1:]} scores for an example, but the baseline {shape[1:]}"
                )
            want = np.memmap(self._file, np.float32, "r", offset, (len(places[0]), shape[-1]))
            kl = np.maximum(np.nan_to_num(kl_divergence(want, logits[places], True), nan=np.inf, posinf=np.inf), 0)
            sums, kept = (np.bincount(places[0], each, sample.size) for each in (kl, None))
            yield Run(sums * counts / np.maximum(kept, 1), counts, seconds)
