"""Some models and their one baseline on a batch, and what is learnt of them along the way."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from onnxce.data.batch import Batch
from onnxce.divergence import kl_divergence
from onnxce.dtypes import Array, first_position
from onnxce.errors import InputError, ProviderError
from onnxce.evaluation.model.cpu_reference import CpuReference
from onnxce.evaluation.model.measurements import kl, log_prob
from onnxce.evaluation.model.model_file import Model
from onnxce.evaluation.model.scored import Scored
from onnxce.evaluation.model.scorer import Scorer
from onnxce.evaluation.model.tiles import Halves, score_in_tiles
from onnxce.exporters.losses.positions import Measurement
from onnxce.runtime.engine import renew_shared_arena


def for_kl_on_host(measurements: Sequence[Measurement]) -> tuple[Measurement, ...]:
    return tuple(log_prob if measure is kl else measure for measure in measurements)


class Lineup:
    """The baseline comes first. `kl_on_host` takes KL in NumPy, and not in a model's graph.

    With `halves` of them all, batches that have a label for each token are scored in tiles. The models that are checked
    have `references`. For those `of_baseline`, the baseline on the CPU is the original, and so gives what they should.
    """

    def __init__(
        self,
        scorers: Sequence[Scorer],
        kl_on_host: bool,
        halves: Sequence[Halves],
        references: Mapping[Model, CpuReference],
        of_baseline: Collection[Model],
    ) -> None:
        self._scorers, self._kl_on_host = scorers, kl_on_host
        self._references, self._of_baseline = references, of_baseline
        self._halves, self._shares_arena = halves, bool(halves)
        self.renew_arena()
        self._ran: Sequence[Scorer | Halves] = scorers

    def renew_arena(self) -> None:
        """Before the halves are loaded, and when they are done with, so that their memory does not outlast them."""
        if self._shares_arena:
            renew_shared_arena()

    def score(self, batch: Batch, is_checked: bool = False) -> list[Scored]:
        """A batch that `is_checked` runs on the CPU too."""
        scores = None
        if (halves := self._halves) and batch.mask is not None and batch.mask.shape == batch.labels.shape:
            with suppress(InputError, ProviderError):  # The whole way names the cause, or gets round a stale shape.
                scores, self._ran = score_in_tiles(batch, halves), halves
        if scores is None:
            self._halves = []
            scores, self._ran = self._whole(batch, is_checked), self._scorers
        return scores

    def score_aside(self, batch: Batch) -> list[Scored]:
        """For a trial, which is not checked on the CPU, and says nothing of how the models ran."""
        return score_in_tiles(batch, halves) if (halves := self._halves) else self._whole(batch, False)

    def _whole(self, batch: Batch, is_checked: bool) -> list[Scored]:
        scores: list[Scored] = []
        log_p = None
        for scorer in self._scorers:
            model = scorer.model
            with model.role.blamed():
                scores.append(scored := scorer.score(batch, None if self._kl_on_host else log_p, is_checked))
                if is_checked and model in self._references:
                    original = scores[0] if model in self._of_baseline else None
                    self._references[model].check(scored, scorer.filled(batch), original)
                if model.role.is_baseline:
                    log_p = scored.take_log_prob()
                elif log_p is not None:
                    scored.baseline = scores[0]
                    self._settle_kl(scored, log_p)
        for scored in scores:
            scored.logits = None  # They can be large.
        return scores

    def _settle_kl(self, scored: Scored, log_p: Array) -> None:
        """The loss reads the label's class alone, so it does not show a score that has no logarithm."""
        if self._kl_on_host:
            if log_p.shape[-1] != scored.classes:
                raise InputError(f"the baseline has {log_p.shape[-1]} classes, and the model {scored.classes}")
            log_q = scored.take_log_prob()
            are_logits = scored.baseline is not None and scored.input_kind == scored.baseline.input_kind == "logits"
            scored.figures[kl.__name__] = kl_divergence(log_p.reshape(log_q.shape), log_q, are_logits)
        if (undefined := np.isnan(scored.figures[kl.__name__]) & scored.counts).any():
            example, *index = place = first_position(undefined)
            at_fault = "the baseline" if np.isnan(log_p.reshape(*undefined.shape, -1)[place]).any() else "the model"
            raise InputError(
                f"KL is undefined at {scored.batch.describe(example, index)}: "
                f"{at_fault}'s output there has a NaN or a negative probability"
            )

    def conditions(self, model: Model) -> dict[str, Any]:
        """Where and how a model and its baseline last ran."""
        conditions = dict(self._ran[model.index].conditions())
        if model.index:
            theirs = self._ran[0].conditions()
            conditions |= {f"baseline_{key}": theirs[key] for key in ("provider", "device")}
        return conditions
