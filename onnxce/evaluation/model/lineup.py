"""Some models and their one baseline on a batch, and what is learnt of them along the way."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from onnxce.divergence import kl_divergence
from onnxce.dtypes import Array, first_position
from onnxce.errors import InputError, ProviderError
from onnxce.evaluation.data.batches import Batch
from onnxce.evaluation.model.measurements import kl, log_prob
from onnxce.evaluation.model.model_file import BASELINE, blaming_model
from onnxce.evaluation.model.scored import Scored
from onnxce.evaluation.model.scorer import Scorer
from onnxce.evaluation.model.tiles import Halves, score_in_tiles
from onnxce.exporters.losses.positions import Measurement
from onnxce.runtime.engine import renew_shared_arena


def for_kl_on_host(measurements: Sequence[Measurement]) -> tuple[Measurement, ...]:
    return tuple(log_prob if measure is kl else measure for measure in measurements)


class Lineup:
    """Models go by what messages call them. `kl_on_host` takes KL in NumPy, and not in a model's graph.

    With `halves` of them all, batches that have a label for each token are scored in tiles.
    """

    def __init__(self, scorers: Mapping[str, Scorer], kl_on_host: bool, halves: Mapping[str, Halves]) -> None:
        self._scorers, self._kl_on_host = scorers, kl_on_host
        self._halves, self._shares_arena = halves, bool(halves)
        self.renew_arena()
        self._ran: Mapping[str, Scorer | Halves] = scorers
        self._trials: dict[str, tuple[float | None, str | None]] = {}
        self._of_baseline: dict[str, str] = {}

    def renew_arena(self) -> None:
        """Before the halves are loaded, and when they are done with, so that their memory does not outlast them."""
        if self._shares_arena:
            renew_shared_arena()

    def score(self, batch: Batch, file: str, may_try: bool) -> Scored:
        """The first model's, with the others `beside` it. With `may_try`, one batch runs on the CPU too."""
        scores = None
        if (halves := self._halves) and batch.mask is not None and batch.mask.shape == batch.label.shape:
            with suppress(InputError, ProviderError):  # The whole way names the cause, or gets round a stale shape.
                scores, self._ran = score_in_tiles(batch, halves), halves
        if scores is None:
            self._halves = {}
            scores, self._ran = self._whole(batch, may_try), self._scorers
        baseline = scores.get(BASELINE)
        if baseline is not None and (infinite := np.isinf(baseline.figures["loss"]) & baseline.counts).any():
            example, *index = first_position(infinite)
            place = f"{file}, {batch.describe(example, index)}"
            self._of_baseline.setdefault(
                "baseline_loss", f"the baseline's loss is not finite at {place}: its label has probability 0"
            )
        return self._first(scores)

    def score_aside(self, batch: Batch) -> Scored:
        """For a trial, which leaves no finding of its own."""
        return self._first(score_in_tiles(batch, halves) if (halves := self._halves) else self._whole(batch, False))

    def _first(self, scores: dict[str, Scored]) -> Scored:
        first = scores.pop(next(iter(self._scorers)))
        first.beside = scores
        return first

    def _whole(self, batch: Batch, may_try: bool) -> dict[str, Scored]:
        scores, log_p = {}, None
        if BASELINE in self._scorers:
            with blaming_model(BASELINE):
                scores[BASELINE] = self._scored(BASELINE, batch, None, may_try)
            log_p = scores[BASELINE].take_log_prob()
        for whose in (whose for whose in self._scorers if whose != BASELINE):
            with blaming_model(whose):
                scores[whose] = scored = self._scored(whose, batch, None if self._kl_on_host else log_p, may_try)
                if log_p is not None:
                    scored.baseline = scores[BASELINE]
                    self._settle_kl(whose, scored, log_p)
        return scores

    def _scored(self, whose: str, batch: Batch, log_p: Array | None, may_try: bool) -> Scored:
        scored = self._scorers[whose].score(batch, log_p, is_trial=may_try and whose not in self._trials)
        if scored.finding is not None or scored.device_kl is not None:
            self._trials[whose] = scored.device_kl, scored.finding
        return scored

    def _settle_kl(self, whose: str, scored: Scored, log_p: Array) -> None:
        """The loss reads the label's class alone, so it does not show a score that has no logarithm."""
        if self._kl_on_host:
            if log_p.shape[-1] != scored.classes:
                raise InputError(f"the baseline has {log_p.shape[-1]} classes, and the model {scored.classes}")
            log_q, are_logits = scored.take_log_prob(), all(self._scorers[n].gives_logits for n in (whose, BASELINE))
            scored.figures[kl.__name__] = kl_divergence(log_p.reshape(log_q.shape), log_q, are_logits)
        if (undefined := np.isnan(scored.figures[kl.__name__]) & scored.counts).any():
            example, *index = place = first_position(undefined)
            at_fault = BASELINE if np.isnan(log_p.reshape(*undefined.shape, -1)[place]).any() else "the model"
            raise InputError(
                f"KL is undefined at {scored.batch.describe(example, index)}: "
                f"{at_fault}'s output there has a NaN or a negative probability"
            )

    @property
    def is_trusted(self) -> bool:
        """Whether no device has been found wrong."""
        return not any(finding for _, finding in list(self._trials.values()))

    def outcome(self, whose: str) -> tuple[dict[str, Any], dict[str, str]]:
        """Where and how a model and its baseline last ran, with any trial's KL; and the warnings about them."""
        conditions, findings, keys = dict(self._ran[whose].conditions()), {}, {whose: "device_kl"}
        if whose != BASELINE and BASELINE in self._scorers:
            theirs, keys = self._ran[BASELINE].conditions(), {BASELINE: "baseline_device_kl"} | keys
            conditions |= {f"baseline_{key}": theirs[key] for key in ("provider", "device")}
            findings = dict(self._of_baseline)
        for name, key in keys.items():
            if name in self._trials:
                conditions[key], finding = self._trials[name]
                findings |= {key: finding} if finding else {}
        return conditions, findings
