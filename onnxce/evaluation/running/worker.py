"""Scoring shards, in this process."""

import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from onnxce.dtypes import HALF_TYPES, Array
from onnxce.errors import OnnxceError, blaming
from onnxce.evaluation.data.batches import Batch, LastOpened
from onnxce.evaluation.metrics.metric import Metrics
from onnxce.evaluation.model.measurements import log_prob
from onnxce.evaluation.model.pair import Pair, for_kl_on_host
from onnxce.evaluation.model.scored import Scored
from onnxce.evaluation.model.scorer import Scorer
from onnxce.evaluation.model.tiles import Halves, suits_tiles
from onnxce.evaluation.model.trying import Finding, Trial, Trying
from onnxce.evaluation.running.job import Job, ShardResult
from onnxce.evaluation.running.lanes import Lanes
from onnxce.evaluation.running.saved_predictions import predictions_of
from onnxce.evaluation.running.state import TRIAL_KEYS
from onnxce.evaluation.tasks.task import Shard
from onnxce.runtime.providers import Provider, find_backend

SHARDS_AHEAD = 4  # For each worker: enough to ride out a slow shard, and few enough to bound memory.


class _Kept(NamedTuple):
    """What some batches leave beside their metrics."""

    findings: dict[str, str]
    losses: list[Array]
    predictions: list[Array]


class Worker:
    """Holds one session for each model, and the file that it last read."""

    def __init__(self, job: Job, provider: Provider) -> None:
        self.job, self._tried = job, set[Trial]()
        other = job.baseline_provider and replace(job.baseline_provider, threads=provider.threads, spin=provider.spin)
        self._lanes, self._files = Lanes(provider, 1 if other else job.side_by_side.most), LastOpened()
        scorer = partial(Scorer, batch_size=job.batch_size)
        needs, baseline = tuple(need for metric in job.metrics for need in metric.needs), None
        # A device that computes in 16 bits has more noise than the KL of a well quantised model.
        kl_on_host = other is not None or job.scoring.device.precision in HALF_TYPES
        model = scorer(job.model, job.scoring, for_kl_on_host(needs) if kl_on_host else needs, self._lanes.provider)
        halves = []
        if job.baseline is not None:
            theirs = (*(need for metric in job.metrics for need in metric.needs_of_baseline), log_prob)
            scoring = job.scoring.on(other) if other else job.scoring
            baseline = scorer(job.baseline, scoring, theirs, other or self._lanes.provider, whose="the baseline")
            both = (job.model, needs), (job.baseline, theirs)
            if not kl_on_host and all(suits_tiles(each, scoring, provider) for each, _ in both):
                halves = [Halves(each, scoring, its, self._lanes.provider) for each, its in both]
        are_logits = all(each.input_kind == "logits" for each in (job.model, job.baseline) if each)
        self._pair = Pair(model, baseline, kl_on_host, are_logits, halves)

    @classmethod
    def among_others(cls, job: Job, number: int) -> "Worker":
        """One of several processes, which take the devices in turn and leave each other the cores."""
        provider = replace(job.providers[number % len(job.providers)], spin=False)
        find_backend(provider)
        return cls(job, provider)

    def run(self, shard: Shard) -> ShardResult:
        (result,) = self.results([shard])
        return result

    def results(self, shards: Iterable[Shard]) -> Iterator[ShardResult]:
        """The lanes go on into the next shard while one is being finished."""
        metrics, done = self.job.metrics.fresh(), _Kept({}, [], [])
        for shard, of_batch, kept in self._lanes.map(self._score, self._batches(shards)):
            if of_batch is None:
                found = self._pair.findings | done.findings
                yield ShardResult(shard.file, metrics, self._pair.conditions(), found, done.losses, done.predictions)
                metrics, done = self.job.metrics.fresh(), _Kept({}, [], [])
            else:
                metrics.merge(of_batch)
                done = _Kept(
                    kept.findings | done.findings, done.losses + kept.losses, done.predictions + kept.predictions
                )

    def _batches(self, shards: Iterable[Shard]) -> Iterator[tuple[Shard, Batch | None]]:
        """None marks the end of a shard."""
        for shard in shards:
            with blaming(shard.name):
                for batch in shard.part(self.job.side_by_side.examples, self._files):
                    yield shard, batch
                    shard = shard._replace(is_first=False)
            yield shard, None

    def _score(self, step: tuple[Shard, Batch | None]) -> tuple[Shard, Metrics | None, _Kept]:
        (shard, batch), job, kept = step, self.job, _Kept({}, [], [])
        if batch is None:
            return shard, None, kept
        with blaming(shard.name):
            scored = self._pair.score(batch, shard.name, shard.may_try)
            kept.findings.update(batch.findings)
            # A device that is already found wrong would make any trial blame the model.
            is_trusted = self._pair.findings.keys().isdisjoint(TRIAL_KEYS)
            for kind, message in self._behaviour(scored, shard.is_first) if scored.count and is_trusted else ():
                kept.findings.setdefault(kind, message)
        if job.keep_losses:
            kept.losses.append(batch.losses_to_save(scored.figures["loss"], scored.counts))
        if job.keep_predictions:
            kept.predictions.append(predictions_of(scored, shard.file))
        return shard, job.metrics.of_batch(scored, shard.file), kept

    def _behaviour(self, scored: Scored, is_first: bool) -> Iterator[Finding]:
        job = self.job
        due = [
            each
            for each in job.trials
            if each not in self._tried and (each.suits(scored.batch) if each.suits else is_first)
        ]
        if not due:
            return
        self._tried.update(due)
        models = {"the model": job.model}
        if job.baseline is not None and job.baseline is not job.model:
            models["the baseline"] = job.baseline
        is_on_cpu = all(each.is_cpu for each in (*job.providers, job.baseline_provider) if each)
        is_static = job.scoring.is_static or (job.baseline_provider and job.scoring.on(job.baseline_provider).is_static)
        static_size = job.batch_size if is_static else None
        trying = Trying(self._pair.score_aside, models, is_on_cpu, static_size, job.scoring.loss.ignore_index)
        for trial in due:
            yield from trial.run(scored, trying)

    def close(self) -> None:
        self._lanes.close()
        self._files.close()
        self._pair.renew_arena()


@contextmanager
def blaming_this_process() -> Iterator[None]:
    """Any failure becomes one message that can be sent to the process that runs the job."""
    with blaming(f"worker {os.getpid()} on {socket.gethostname()}"):
        try:
            yield
        except OnnxceError:
            raise
        except Exception as error:
            raise OnnxceError(f"could not run its shard: {type(error).__name__}: {error}") from None
