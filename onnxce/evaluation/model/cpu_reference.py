"""A model on the CPU, as its device's reference: in the batches that are checked, and where a figure is not finite."""

import math
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxce.data.batch import Batch
from onnxce.diagnosis.dissection import Dissection
from onnxce.diagnosis.outputs import NOTICEABLE, Departure, Expected
from onnxce.diagnosis.search import Search
from onnxce.diagnosis.suspect import Suspect
from onnxce.dtypes import Array, Tolerance, first_position
from onnxce.errors import InputError, ProviderError, blaming
from onnxce.evaluation.model.compiling import for_inputs
from onnxce.evaluation.model.measurements import mass, peak
from onnxce.evaluation.model.model_file import Model
from onnxce.evaluation.model.non_finite import cause_on_device
from onnxce.evaluation.model.scored import DeviceCheck, Scored
from onnxce.evaluation.model.scorer import Scorer
from onnxce.evaluation.model.scoring_graph import Scoring
from onnxce.findings import DEVICE, Finding, stop
from onnxce.runtime.providers import ExactCpu, Provider

UNCHECKED = "device_unchecked"

_SOUND_LOSS = Tolerance(rtol=0.02, atol=0.01)
_MASKED = 1e4  # A device may write a logit beyond this as any other.
_PRECOMPILED = "it is precompiled; give its original as --baseline, with --baseline-provider cpu"


class CpuReference:
    """Its session is started when it is first needed. `scoring` and `provider` are the device's."""

    def __init__(self, model: Model, scoring: Scoring, provider: Provider, batch_size: int) -> None:
        self._model, self._scoring, self._provider, self._whose, self._index = (
            model,
            scoring,
            provider,
            model.name,
            model.index,
        )
        self._loss = replace(scoring.loss, input_kind=model.input_kind)
        self._cpu = ExactCpu(threads=provider.threads, spin=False)  # It idles for most of the run.
        # With the head apart, as on a device: fusing would round a float16 model's hidden states.
        on_cpu = replace(scoring.on(self._cpu), fuse=False, gives_logits=True)
        self._scorer = Scorer(model, on_cpu, (mass,), self._cpu, batch_size)
        self._has_seen_infinity = self._has_seen_fault = self._fails_on_cpu = False
        self._put_down_to_rounding = 0.0

    def score(self, batch: Batch) -> Scored:
        if self._model.is_precompiled:
            raise ProviderError(_PRECOMPILED)
        return self._scorer.score(batch, keeps_logits=True)

    def check(self, got: Scored, filled: Batch, want: Scored | None = None) -> None:
        """Add the outcome to `got`. `filled` is its batch as the device got it. `want` is the original's."""
        where, started = self._provider.short_name, time.perf_counter()
        if self._fails_on_cpu:
            return
        try:
            want = want or self.score(filled)
        except (ProviderError, InputError) as error:  # Bad data has been refused on the device.
            self._fails_on_cpu = True
            message = f"{self._whose} is unchecked on {where}, since it fails on the CPU: {error}"
            got.findings.append(Finding(UNCHECKED, "unverified", message, self._index))
            return
        assert got.logits is not None
        right, scores = self._in_the_form_of(want, len(filled)), ir.Value(name=self._model.logits_name)
        expected = Expected({scores: right}, scores, True, len(filled), filled.mask, self._loss)
        departure = expected.departure({scores: got.logits})
        got.checks.append(DeviceCheck(got.count, departure.kl or 0.0, departure.error, time.perf_counter() - started))
        if self._has_seen_fault:
            return
        if self._is_fault(departure, filled):
            shows = "and the same --baseline shows that batch" if self._model.is_precompiled else "names the node"
            why = f"its scores are off by {departure.error:.1%}, with a KL of {departure.kl or 0:.3g}"
            remedy = f"`onnxce diff` with --batch-size {len(filled)} --row {filled.start} {shows}"
        elif self._loss.input_kind != "probs" and (losses := _losses_apart(got, want, right)):
            why = "its scores are right, but its loss is {:.4g} for {:.4g}".format(*losses)
            remedy = f"`onnxce verify` shows where target {self._scoring.target.name!r} does not suit the device"
        else:
            got.findings += (each._replace(model=self._index) for each in departure.rounding_findings())
            return
        self._has_seen_fault = True
        found = f"{self._whose} does not give on {where} what it gives on the CPU"
        message = f"{found}: in the batch from row {got.batch.rows[0]}, {why}; {remedy}"
        got.findings.append(Finding(DEVICE, "wrong", message, self._index))

    def _in_the_form_of(self, original: Scored, examples: int) -> Array:
        """Its scores, for a batch that is filled up. A precompiled model may hide the Softmax that it ends in."""
        assert original.logits is not None
        scores = original.logits
        if len(scores) != examples:
            scores = scores[np.minimum(np.arange(examples), len(scores) - 1)]
        if self._loss.input_kind != "probs" or original.input_kind == "probs":
            return scores
        if self._loss.binary:
            return np.asarray(np.exp(-np.logaddexp(0, -scores)))
        return np.asarray(np.exp(scores - np.logaddexp.reduce(scores, self._loss.axis, keepdims=True)))

    def _is_fault(self, departure: Departure, batch: Batch) -> bool:
        """By `diff`'s rule. Its search is slow, so what it has put down to rounding stands up to twice that size."""
        if departure.severity <= NOTICEABLE or departure.is_too_much(is_rounding=True) or self._model.is_precompiled:
            return departure.is_fault(None)
        if departure.severity <= 2 * self._put_down_to_rounding:
            return False
        is_fault = departure.is_fault(self._search(batch, departure.severity))
        if not is_fault:
            self._put_down_to_rounding = departure.severity
        return is_fault

    def _search(self, batch: Batch, severity: float) -> Suspect | None:
        inputs = self._model.feeder.inputs(batch)
        edited, logits = for_inputs(self._model, self._scoring, inputs)
        edited.graph.outputs.clear()
        edited.graph.outputs.append(logits)
        with suppress(InputError, ProviderError):  # Then the outputs alone decide, as they do in `diff`.
            model = Dissection(edited, inputs)
            want, _ = model.run_whole(self._cpu)
            model.survey()
            expected = Expected(want, model.outputs[0], True, len(batch), batch.mask, self._loss)
            return Search(model, expected, self._provider, self._cpu).run(severity)
        return None

    def refuse_what_is_not_finite(self, batch: Batch, broken: Array, infinite: Array) -> None:
        """An infinite loss stands if the CPU has it too. After that the mean is infinite, so once is enough."""
        if not broken.any() and (self._has_seen_infinity or not infinite.any()):
            return
        self._has_seen_infinity, want = True, None
        with suppress(ProviderError), blaming("on the CPU too"):
            want = self.score(batch)
        if want is not None:
            broken = broken | (infinite & np.isfinite(want.figures["loss"]))
        if not broken.any():
            return
        example, *index = place = first_position(broken)
        cause = "it has a NaN or an overflow, and the CPU cannot run it to say which"
        if want is not None:
            highest, loss = want.figures[peak.__name__][place], want.figures["loss"][place]
            cause = cause_on_device(highest, loss, self._scoring.device)
        found = f"on {self._provider.short_name}, {self._whose}'s output or loss is not finite"
        stop(DEVICE, f"{found} at {batch.describe(example, index)}: {cause}", self._index)


def _losses_apart(got: Scored, want: Scored, logits: Array) -> tuple[float, float] | None:
    """The two mean losses, if they differ by more than the logits do. Then the loss's own nodes are at fault."""
    assert got.logits is not None
    share = got.share.sum() or 1
    ours, theirs = (float(each.figures["loss"][: len(got.counts)][got.counts].sum() / share) for each in (got, want))
    if not math.isfinite(theirs) or abs(ours - theirs) <= _SOUND_LOSS.atol + _SOUND_LOSS.rtol * abs(theirs):
        return None
    with np.errstate(invalid="ignore"):
        moved = np.abs(got.logits.astype(np.float32) - logits)[np.abs(logits) < _MASKED].max(initial=0)
    return (ours, theirs) if abs(ours - theirs) > 2 * moved + _SOUND_LOSS.rtol * abs(theirs) else None
