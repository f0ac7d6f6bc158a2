"""Scoring shards, in this process."""

import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from onnxce.dtypes import HALF_TYPES
from onnxce.errors import OnnxceError, blaming
from onnxce.evaluation.data.batches import Batch, LastOpened
from onnxce.evaluation.model.lineup import Lineup, for_kl_on_host
from onnxce.evaluation.model.measurements import log_prob
from onnxce.evaluation.model.model_file import BASELINE
from onnxce.evaluation.model.scored import Scored
from onnxce.evaluation.model.scorer import Scorer
from onnxce.evaluation.model.tiles import Halves, suits_tiles
from onnxce.evaluation.model.trying import Finding, Trial, Trying, of
from onnxce.evaluation.running.job import Account, Job, ShardResult
from onnxce.evaluation.running.lanes import Lanes
from onnxce.evaluation.running.saved_predictions import predictions_of
from onnxce.evaluation.tasks.task import Shard
from onnxce.runtime.providers import Provider, find_backend

SHARDS_AHEAD = 4  # For each worker: enough to ride out a slow shard, and few enough to bound memory.


class Worker:
    """Holds one session for each model, and the file that it last read."""

    def __init__(self, job: Job, provider: Provider) -> None:
        self.job, self._tried = job, set[Trial]()
        other = job.baseline_provider and replace(job.baseline_provider, threads=provider.threads, spin=provider.spin)
        self._lanes, self._files = Lanes(provider, 1 if other else job.side_by_side.most), LastOpened()
        # A device that computes in 16 bits has more noise than the KL of a well quantised model.
        kl_on_host = other is not None or job.scoring.device.precision in HALF_TYPES
        scorers, halves = {}, {}
        for whose, model in job.models.items():
            needs = tuple(need for metric in job.metrics.get(whose, ()) for need in metric.needs)
            scoring, where = job.scoring, self._lanes.provider
            if whose == BASELINE:
                metrics = (metric for each in job.metrics.values() for metric in each)
                needs = (*needs, *(need for metric in metrics for need in metric.needs_of_baseline), log_prob)
                scoring, where = (job.scoring.on(other), other) if other else (scoring, where)
            own = for_kl_on_host(needs) if kl_on_host else needs
            scorers[whose] = Scorer(model, scoring, own, where, job.batch_size, whose)
            if BASELINE in job.models and not kl_on_host and suits_tiles(model, scoring, provider):
                halves[whose] = Halves(model, scoring, needs, where)
        self._lineup = Lineup(scorers, kl_on_host, halves if len(halves) == len(scorers) else {})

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
        done = self._nothing()
        for shard, of_batch in self._lanes.map(self._score, self._batches(shards)):
            if of_batch is None:
                for whose, account in zip(self.job.metrics, done.accounts, strict=True):
                    account.conditions, findings = self._lineup.outcome(whose)
                    if BASELINE in self.job.metrics:  # Its own metrics say so.
                        findings.pop("baseline_loss", None)
                    account.findings = findings | account.findings
                yield done._replace(file=shard.file)
                done = self._nothing()
                continue
            for account, later in zip(done.accounts, of_batch.accounts, strict=True):
                account.metrics.merge(later.metrics)
                account.findings = later.findings | account.findings
            done.losses.extend(of_batch.losses)
            done.predictions.extend(of_batch.predictions)

    def _nothing(self) -> ShardResult:
        return ShardResult(0, [Account(metrics.fresh()) for metrics in self.job.metrics.values()], [], [])

    def _batches(self, shards: Iterable[Shard]) -> Iterator[tuple[Shard, Batch | None]]:
        """None marks the end of a shard."""
        for shard in shards:
            with blaming(shard.name):
                for batch in shard.part(self.job.side_by_side.examples, self._files):
                    yield shard, batch
                    shard = shard._replace(is_first=False)
            yield shard, None

    def _score(self, step: tuple[Shard, Batch | None]) -> tuple[Shard, ShardResult | None]:
        (shard, batch), job = step, self.job
        if batch is None:
            return shard, None
        with blaming(shard.name):
            scored, findings = self._lineup.score(batch, shard.name, shard.may_try), dict(batch.findings)
            # A device that is already found wrong would make any trial blame the model.
            for kind, message in (
                self._behaviour(scored, shard.is_first) if scored.count and self._lineup.is_trusted else ()
            ):
                findings.setdefault(kind, message)
        accounts = []
        for whose, metrics in job.metrics.items():
            own, others = of(whose, scored), tuple(f"{name} " for name in job.metrics if name != whose)
            own.seconds /= self._lanes.count
            about_it = {kind: message for kind, message in findings.items() if not kind.startswith(others)}
            accounts.append(Account(metrics.of_batch(own, shard.file), findings=about_it))
        losses = [batch.losses_to_save(scored.figures["loss"], scored.counts)] if job.keep_losses else []
        predictions = [predictions_of(scored, shard.file)] if job.keep_predictions else []
        return shard, ShardResult(shard.file, accounts, losses, predictions)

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
        first = next(iter(job.models.values()))
        models = {whose: model for whose, model in job.models.items() if whose != BASELINE or model is not first}
        is_on_cpu = all(each.is_cpu for each in (*job.providers, job.baseline_provider) if each)
        is_static = job.scoring.is_static or (job.baseline_provider and job.scoring.on(job.baseline_provider).is_static)
        static_size = job.batch_size if is_static else None
        trying = Trying(self._lineup.score_aside, models, is_on_cpu, static_size, job.scoring.loss.ignore_index)
        for trial in due:
            yield from trial.run(scored, trying)

    def close(self) -> None:
        self._lanes.close()
        self._files.close()
        self._lineup.renew_arena()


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
