"""Scoring shards, in this process."""

import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from onnxce.dtypes import HALF_TYPES, Array
from onnxce.errors import OnnxceError, blaming
from onnxce.evaluation.data.batches import Batch, LastOpened
from onnxce.evaluation.metrics.metric import Metrics
from onnxce.evaluation.model.measurements import log_prob
from onnxce.evaluation.model.pair import Pair, for_kl_on_host
from onnxce.evaluation.model.scorer import Scorer
from onnxce.evaluation.running.job import Job, ShardResult
from onnxce.evaluation.running.lanes import Lanes
from onnxce.evaluation.tasks.task import Shard
from onnxce.runtime.providers import Provider, find_backend

SHARDS_AHEAD = 4  # For each worker: enough to ride out a slow shard, and few enough to bound memory.


class Worker:
    """Holds one session for each model, and the file that it last read."""

    def __init__(self, job: Job, provider: Provider) -> None:
        self.job = job
        other = job.baseline_provider and replace(job.baseline_provider, threads=provider.threads, spin=provider.spin)
        self._lanes, self._files = Lanes(provider, 1 if other else job.side_by_side.most), LastOpened()
        scorer = partial(Scorer, batch_size=job.batch_size)
        needs, baseline = tuple(need for metric in job.metrics for need in metric.needs), None
        # A device that computes in 16 bits has more noise than the KL of a well quantised model.
        kl_on_host = other is not None or job.scoring.device.precision in HALF_TYPES
        model = scorer(job.model, job.scoring, for_kl_on_host(needs) if kl_on_host else needs, self._lanes.provider)
        if job.baseline is not None:
            needs = (*(need for metric in job.metrics for need in metric.needs_of_baseline), log_prob)
            scoring = job.scoring.on(other) if other else job.scoring
            baseline = scorer(job.baseline, scoring, needs, other or self._lanes.provider, whose="the baseline")
        are_logits = all(each.input_kind == "logits" for each in (job.model, job.baseline) if each)
        self._pair = Pair(model, baseline, kl_on_host, are_logits)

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
        metrics = self.job.metrics.fresh()
        losses: list[Array] = []
        for shard, of_batch, kept in self._lanes.map(self._score, self._batches(shards)):
            if of_batch is None:
                yield ShardResult(shard.file, metrics, self._pair.conditions(), dict(self._pair.findings), losses)
                metrics, losses = self.job.metrics.fresh(), []
            else:
                metrics.merge(of_batch)
                losses += kept

    def _batches(self, shards: Iterable[Shard]) -> Iterator[tuple[Shard, Batch | None]]:
        """None marks the end of a shard."""
        for shard in shards:
            with blaming(shard.name):
                yield from ((shard, batch) for batch in shard.part(self.job.side_by_side.examples, self._files))
            yield shard, None

    def _score(self, step: tuple[Shard, Batch | None]) -> tuple[Shard, Metrics | None, list[Array]]:
        shard, batch = step
        if batch is None:
            return shard, None, []
        with blaming(shard.name):
            scored = self._pair.score(batch, shard.name, shard.may_try)
        kept = [batch.losses_to_save(scored.figures["loss"], scored.counts)] if self.job.keep_losses else []
        return shard, self.job.metrics.of_batch(scored, shard.file), kept

    def close(self) -> None:
        self._lanes.close()
        self._files.close()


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
