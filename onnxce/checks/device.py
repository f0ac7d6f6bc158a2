"""The check of a device against the CPU, on the logits of the very batch that gave the figures."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxce.data.batch import Batch
from onnxce.diagnosis.outputs import Departure, DeviceRule, Expected
from onnxce.diagnosis.search import Search
from onnxce.diagnosis.slicer import GraphSlicer
from onnxce.diagnosis.subgraph import FailingSubgraph
from onnxce.dtypes import Array, Tolerance
from onnxce.errors import InputError, ProviderError
from onnxce.findings import DEVICE, Finding
from onnxce.loss import Loss
from onnxce.models.model import Model
from onnxce.models.non_finite import NAMES_AND_MENDS
from onnxce.models.runner import Runner
from onnxce.models.scorer import Scorer
from onnxce.models.scores import LOSS, Scores
from onnxce.models.sessions import for_inputs, last_step
from onnxce.runtime.providers import ExactCpu

UNCHECKED = "device_unchecked"

_SOUND_LOSS = Tolerance(rtol=0.02, atol=0.01)
_MASKED = 1e4  # A device may write a logit beyond this as any other.


@dataclass(frozen=True)
class Coverage:
    """Some checks of one model. `kl` is summed over the positions, and `error` is the worst of the logits."""

    batches: int = 0
    positions: int = 0
    kl: float = 0.0
    error: float = 0.0

    def __add__(self, later: "Coverage") -> "Coverage":
        error = max(self.error, later.error)
        return Coverage(self.batches + later.batches, self.positions + later.positions, self.kl + later.kl, error)

    def as_keys(self) -> dict[str, Any]:
        """As a result has them."""
        keys = {"device_kl": self.kl / (self.positions or 1), "device_error": self.error}
        keys |= {"checked_batches": self.batches, "checked_count": self.positions}
        return keys if self.batches else dict.fromkeys(keys)


class DeviceCheck:
    """A check of one model, on scores that have their logits. `coverage` and `seconds` add up its runs.

    If it `has_original`, the baseline is the same model on the CPU, and so gives what it should.
    """

    def __init__(self, model: Model, has_original: bool = False) -> None:
        self.model, self._has_original = model, has_original
        self.coverage, self.seconds = Coverage(), 0.0
        self._has_seen_fault = self._fails_on_cpu = False
        self._rule = DeviceRule()

    def __call__(self, scores: Sequence[Scores], runner: Runner) -> Iterator[Finding]:
        if self._fails_on_cpu:
            return
        model, started = self.model, time.perf_counter()
        got, scorer = scores[model.index], runner.scorers[model.index]
        loss, filled, where = scorer.scoring.loss, scorer.filled(got.batch), scorer.provider.short_name
        # A baseline that agrees with a precompiled model vouches for it. One that does not may be another model.
        reference, batch = (runner.scorers[0], got.batch) if model.is_precompiled else (scorer, filled)
        try:
            want = scores[0] if self._has_original else reference.score_on_cpu(batch)
        except (ProviderError, InputError) as error:  # Bad data has been refused on the device.
            self._fails_on_cpu = True
            message = f"{model.name} is unchecked on {where}, since it fails on the CPU: {error}"
            yield model.finding(UNCHECKED, "unverified", message)
            return
        assert got.logits is not None and want.logits is not None
        right = want.logits[np.minimum(np.arange(len(filled)), len(want.logits) - 1)]
        if model.is_precompiled and loss.input_kind == "probs" != runner.scorers[0].model.input_kind:
            right = _probabilities(right, loss)  # A precompiled model may hide the Softmax that it ends in.
        value = ir.Value(name=model.logits_name)
        departure = Expected({value: right}, value, True, len(filled), filled.mask, loss).departure({value: got.logits})
        if model.is_precompiled and not self._has_original and departure.is_fault(None):
            self._fails_on_cpu = True
            found = f"{model.name} is unchecked on {where}, since it is precompiled, and departs from the baseline"
            remedy = "if that is its original, add --baseline-provider cpu"
            yield model.finding(UNCHECKED, "unverified", f"{found}; {remedy}")
            return
        self.coverage += Coverage(1, got.count, (departure.kl or 0.0) * got.count if got.count else 0, departure.error)
        self.seconds += time.perf_counter() - started
        if self._has_seen_fault:
            return
        if self._is_fault(departure, filled, scorer):
            shows = "and the same --baseline shows that batch" if model.is_precompiled else NAMES_AND_MENDS
            why = f"its scores are off by {departure.error:.1%}, with a KL of {departure.kl or 0:.3g}"
            remedy = f"`onnxce diff` with --batch-size {len(filled)} --row {filled.start} {shows}"
        elif loss.input_kind != "probs" and (losses := _losses_apart(got, want, right)):
            why = "its scores are right, but its loss is {:.4g} for {:.4g}".format(*losses)
            remedy = f"`onnxce verify` shows where target {scorer.scoring.target.name!r} does not suit the device"
        else:
            yield from (each._replace(model=model.index) for each in departure.rounding_findings())
            return
        self._has_seen_fault = True
        found = f"{model.name} does not give on {where} what it gives on the CPU"
        yield model.finding(DEVICE, "wrong", f"{found}: in the batch from row {got.batch.rows[0]}, {why}; {remedy}")

    def _is_fault(self, departure: Departure, batch: Batch, scorer: Scorer) -> bool:
        if self.model.is_precompiled:
            return departure.is_fault(None)
        return self._rule.is_fault(departure, lambda: _search(scorer, batch, departure.severity))


def _probabilities(logits: Array, loss: Loss) -> Array:
    if loss.binary:
        return np.asarray(np.exp(-np.logaddexp(0, -logits)))
    return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, loss.axis, keepdims=True)))


def _search(scorer: Scorer, batch: Batch, severity: float) -> FailingSubgraph | None:
    if scorer.model.cache.is_stepped:
        batch = last_step(scorer.model.file.parsed, scorer.model.feeder, batch)
    inputs, cpu = scorer.model.feeder.inputs(batch), ExactCpu(threads=scorer.provider.threads, spin=False)
    edited, logits = for_inputs(scorer.model, scorer.scoring, inputs)
    edited.graph.outputs.clear()
    edited.graph.outputs.append(logits)
    with suppress(InputError, ProviderError):  # Then the outputs alone decide, as they do in `diff`.
        model = GraphSlicer(edited, inputs)
        want, _ = model.run_whole(cpu)
        model.survey()
        expected = Expected(want, model.outputs[0], True, len(batch), batch.mask, scorer.scoring.loss)
        return Search(model, expected, scorer.provider, cpu).run(severity)
    return None


def _losses_apart(got: Scores, want: Scores, logits: Array) -> tuple[float, float] | None:
    """The two mean losses, if they differ by more than the logits do. Then the loss's own nodes are at fault."""
    assert got.logits is not None
    weight = got.weight.sum() or 1
    ours, theirs = (float(each.outputs[LOSS][: len(got.valid)][got.valid].sum() / weight) for each in (got, want))
    if not math.isfinite(theirs) or abs(ours - theirs) <= _SOUND_LOSS.atol + _SOUND_LOSS.rtol * abs(theirs):
        return None
    with np.errstate(invalid="ignore"):
        moved = np.abs(got.logits.astype(np.float32) - logits)[np.abs(logits) < _MASKED].max(initial=0)
    return (ours, theirs) if abs(ours - theirs) > 2 * moved + _SOUND_LOSS.rtol * abs(theirs) else None
