"""A model and its baseline on one batch, and what is learnt of them along the way."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from onnxce.divergence import kl_divergence
from onnxce.dtypes import Array, first_position
from onnxce.errors import InputError, ProviderError, blaming
from onnxce.evaluation.data.batches import Batch
from onnxce.evaluation.model.measurements import kl, log_prob
from onnxce.evaluation.model.scored import Scored
from onnxce.evaluation.model.scorer import Scorer
from onnxce.evaluation.model.tiles import Halves, score_in_tiles
from onnxce.exporters.losses.positions import Measurement
from onnxce.runtime.engine import renew_shared_arena


def for_kl_on_host(measurements: Sequence[Measurement]) -> tuple[Measurement, ...]:
    return tuple(log_prob if measure is kl else measure for measure in measurements)


class Pair:
    """`kl_on_host` takes KL in NumPy, and not in the model's graph. `findings` are warnings, the first of each kind.

    With `halves` of the two models, batches that have a label for each token are scored in tiles.
    """

    def __init__(
        self, model: Scorer, baseline: Scorer | None, kl_on_host: bool, are_logits: bool, halves: Sequence[Halves] = ()
    ) -> None:
        self._model, self._baseline, self._kl_on_host, self._are_logits = model, baseline, kl_on_host, are_logits
        self._halves, self._shares_arena = halves, bool(halves)
        self.renew_arena()
        self._ran: Sequence[Scorer | Halves | None] = model, baseline
        self.findings: dict[str, str] = {}
        self._trials: dict[str, float | None] = {}

    def renew_arena(self) -> None:
        """Before the halves are loaded, and when they are done with, so that their memory does not outlast them."""
        if self._shares_arena:
            renew_shared_arena()

    def score(self, batch: Batch, file: str, may_try: bool) -> Scored:
        """With `may_try`, the first batch in which a position counts runs on the CPU too."""
        if self._baseline is None:
            return self._scored(self._model, "device_kl", batch, None, may_try)
        scored = None
        with suppress(InputError, ProviderError):  # The whole way names the cause, or gets round a stale shape.
            scored = self._in_tiles(batch)
        scored = scored or self._whole(batch, self._baseline, may_try)
        baseline = scored.baseline
        assert baseline is not None
        if (infinite := np.isinf(baseline.figures["loss"]) & baseline.counts).any():
            example, *index = first_position(infinite)
            place = f"{file}, {batch.describe(example, index)}"
            self.findings.setdefault(
                "baseline_loss", f"the baseline's loss is not finite at {place}: its label has probability 0"
            )
        return scored

    def _in_tiles(self, batch: Batch) -> Scored | None:
        if not (halves := self._halves) or batch.mask is None or batch.mask.shape != batch.label.shape:
            return None
        scored, self._ran = score_in_tiles(batch, *halves), halves
        return scored

    def _whole(self, batch: Batch, of_baseline: Scorer, may_try: bool) -> Scored:
        self._halves = ()
        with blaming("the baseline"):
            baseline = self._scored(of_baseline, "baseline_device_kl", batch, None, may_try)
        log_p = baseline.take_log_prob()
        scored = self._scored(self._model, "device_kl", batch, None if self._kl_on_host else log_p, may_try)
        scored.baseline, self._ran = baseline, (self._model, of_baseline)
        if self._kl_on_host:
            if baseline.classes != scored.classes:
                raise InputError(f"the baseline has {baseline.classes} classes, and the model {scored.classes}")
            log_q = scored.take_log_prob()
            scored.figures[kl.__name__] = kl_divergence(log_p.reshape(log_q.shape), log_q, self._are_logits)
        _refuse_undefined_kl(scored, log_p)
        return scored

    def score_aside(self, batch: Batch) -> Scored:
        """For a trial, which leaves no finding of its own."""
        if halves := self._halves:
            return score_in_tiles(batch, *halves)
        baseline = None if self._baseline is None else self._baseline.score(batch)
        log_p = None if baseline is None else baseline.take_log_prob()
        return replace(self._model.score(batch, None if self._kl_on_host else log_p), baseline=baseline)

    def _scored(self, scorer: Scorer, key: str, batch: Batch, log_p: Array | None, may_try: bool) -> Scored:
        scored = scorer.score(batch, log_p, is_trial=may_try and key not in self._trials)
        if scored.finding is not None:
            self.findings[key] = scored.finding
        if scored.finding is not None or scored.device_kl is not None:
            self._trials[key] = scored.device_kl
        return scored

    def conditions(self) -> dict[str, Any]:
        """Where and how the last batch ran, and the outcome of any trial."""
        ours, *others = (each.conditions() for each in self._ran if each is not None)
        conditions = ours | self._trials
        for theirs in others:
            conditions |= {f"baseline_{key}": theirs[key] for key in ("provider", "device")}
        return conditions


def _refuse_undefined_kl(scored: Scored, log_p: Array) -> None:
    """The loss reads the label's class alone, so it does not show a score that has no logarithm."""
    if (undefined := np.isnan(scored.figures[kl.__name__]) & scored.counts).any():
        example, *index = place = first_position(undefined)
        whose = "the baseline" if np.isnan(log_p.reshape(*undefined.shape, -1)[place]).any() else "the model"
        raise InputError(
            f"KL is undefined at {scored.batch.describe(example, index)}: "
            f"{whose}'s output there has a NaN or a negative probability"
        )
