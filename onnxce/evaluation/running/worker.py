"""Scoring shards, in this process."""

import os
import socket
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from onnxce.data.batch import Batch
from onnxce.data.collate import mask_of
from onnxce.data.table import OpenTables
from onnxce.dtypes import HALF_TYPES, Array, first_position
from onnxce.errors import OnnxceError, blaming
from onnxce.evaluation.model.cpu_reference import CpuReference
from onnxce.evaluation.model.lineup import Lineup, for_kl_on_host
from onnxce.evaluation.model.measurements import log_prob
from onnxce.evaluation.model.scored import Scored
from onnxce.evaluation.model.scorer import Scorer
from onnxce.evaluation.model.tiles import Halves, suits_tiles
from onnxce.evaluation.model.trying import Trial, Trying
from onnxce.evaluation.model.unpadding import Unpadding
from onnxce.evaluation.running.job import Account, Extreme, Job, ShardResult, Task, keep_larger, reported
from onnxce.evaluation.running.lanes import Lanes
from onnxce.evaluation.running.sampling import extremes_of
from onnxce.evaluation.running.saved_predictions import predictions_of
from onnxce.findings import DEVICE, Finding, error_for
from onnxce.runtime.providers import Provider, find_backend

SHARDS_AHEAD = 4  # For each worker: enough to ride out a slow shard, and few enough to bound memory.


class Worker:
    """Holds one session for each model, and the file that it last read."""

    def __init__(self, job: Job, provider: Provider, tables: OpenTables) -> None:
        self.job, self._tried, self._is_wrong = job, defaultdict[Trial, int](int), False
        other = job.baseline_provider and replace(job.baseline_provider, threads=provider.threads, spin=provider.spin)
        self._lanes, self._files = Lanes(provider, 1 if other else job.threading.threads), tables
        # A device that computes in 16 bits has more noise than the KL of a well quantised model.
        kl_on_host = other is not None or job.scoring.device.precision in HALF_TYPES
        metrics = dict(zip(reported(job.models), job.metrics, strict=True))
        scorers, halves, references = [], [], []
        for model in job.models:
            needs = tuple(need for metric in metrics.get(model, ()) for need in metric.needs)
            scoring, where = job.scoring, self._lanes.provider
            if model.role.is_baseline:
                every = (metric for each in job.metrics for metric in each)
                needs = (*needs, *(need for metric in every for need in metric.needs_of_baseline), log_prob)
                scoring, where = (job.scoring.on(other), other) if other else (scoring, where)
            references.append(reference := CpuReference(model, scoring, where, job.batch_size))
            # The graph that is checked is the very one that gives the figures, so it always gives the logits.
            gives_logits = model in job.checked or (model.role.is_baseline and bool(job.of_baseline))
            scoring, own = replace(scoring, gives_logits=gives_logits), for_kl_on_host(needs) if kl_on_host else needs
            explain = None if where.is_cpu else reference.refuse_what_is_not_finite
            scorers.append(Scorer(model, scoring, own, where, job.batch_size, explain))
            if len(job.models) > 1 and not kl_on_host and suits_tiles(model, scoring, provider):
                halves.append(Halves(model, scoring, needs, where))
        checked = {model: references[model.index] for model in job.checked}
        self._lineup = Lineup(
            scorers, kl_on_host, halves if len(halves) == len(scorers) else [], checked, job.of_baseline
        )
        is_static = job.scoring.is_static or (other and job.scoring.on(other).is_static)
        self._trying = Trying(
            self._lineup.score_aside,
            [model for model in job.models if not model.is_copy],
            not job.off_cpu,
            job.batch_size if is_static else None,
            lambda model, batch: references[model.index].score(batch),
        )
        self._without_padding = Unpadding(self._trying)

    @classmethod
    def among_others(cls, job: Job, number: int) -> "Worker":
        """One of several processes, which take the devices in turn and leave each other the cores."""
        provider = replace(job.providers[number % len(job.providers)], spin=False)
        find_backend(provider)
        return cls(job, provider, OpenTables())

    def run(self, shard: Task) -> ShardResult:
        (result,) = self.results([shard])
        return result

    def results(self, shards: Iterable[Task]) -> Iterator[ShardResult]:
        """The lanes go on into the next shard while one is being finished."""
        done = self._nothing()
        for shard, of_batch in self._lanes.map(self._score, self._batches(shards)):
            if of_batch is None:
                for model, account in zip(reported(self.job.models), done.accounts, strict=True):
                    account.conditions = {} if shard.is_rerun else self._lineup.conditions(model)
                done.file = shard.shard.file
                yield done
                done = self._nothing()
                continue
            for account, later in zip(done.accounts, of_batch.accounts, strict=not shard.is_rerun):
                account.metrics.merge(later.metrics)
            done.losses += of_batch.losses
            done.predictions += of_batch.predictions
            done.checks += of_batch.checks
            done.findings.merge(of_batch.findings)
            keep_larger(done.extremes, of_batch.extremes)

    def _nothing(self) -> ShardResult:
        return ShardResult([Account(metrics.fresh()) for metrics in self.job.metrics])

    def _batches(self, shards: Iterable[Task]) -> Iterator[tuple[Task, Batch | None]]:
        """None marks the end of a shard."""
        for shard in shards:
            for batch in shard.shard.batches(self.job.threading.examples, self._files):
                if shard.checks(batch) or shard.is_scanned or not shard.is_rerun:
                    yield shard, batch
            yield shard, None

    def _score(self, step: tuple[Task, Batch | None]) -> tuple[Task, ShardResult | None]:
        (shard, batch), job = step, self.job
        if batch is None:
            return shard, None
        is_checked, result = bool(job.checked) and shard.checks(batch), ShardResult([], shard.shard.file)
        if shard.is_rerun and not shard.checks(batch):
            result.extremes = _extremes(shard, batch)
            return shard, result
        with blaming(shard.shard.name):
            self._add_findings(result, batch.findings)
            score = partial(self._lineup.score, is_checked=is_checked)
            scored = score(batch)
            self._add_findings(result, _findings_of(scored))
            # A device that is found wrong would make any trial blame the model.
            if scored[0].count and not self._is_wrong:
                self._add_findings(
                    result,
                    self._trials(scored, is_first=not shard.shard.number and batch.start == shard.shard.examples.start),
                )
            scored = self._without_padding(scored, score)
            self._add_findings(result, _findings_of(scored))
        for model, metrics in zip(reported(job.models), job.metrics, strict=True):
            own = scored[model.index]
            own.seconds /= self._lanes.count
            result.accounts.append(Account(metrics.of_batch(own, shard.shard.file)))
        if len(job.metrics) < len(job.models):  # Else its own metrics say so.
            result.findings.merge(_infinite_loss(scored[0], shard.shard.name))
        result.checks = [(model.index, each) for model in job.checked for each in scored[model.index].checks]
        if job.off_cpu:
            result.extremes = _extremes(shard, batch, scored, is_checked)
        if job.keep_losses:
            result.losses.append(_losses_to_save(scored[-1]))
        if job.keep_predictions:
            result.predictions.append(predictions_of(scored[-1], shard.shard.file))
        return shard, result

    def _add_findings(self, result: ShardResult, findings: Iterable[Finding]) -> None:
        """One that is wrong stops the run, unless it is a device's and all of the data is to be compared."""
        for finding in findings:
            if finding.severity == "wrong" and not (finding.code == DEVICE and self.job.checks_everything):
                raise error_for(finding)
            self._is_wrong |= finding.severity == "wrong"
            result.findings.merge([finding])

    def _trials(self, scored: list[Scored], is_first: bool) -> Iterator[Finding]:
        for trial in self.job.trials:
            fitness = is_first if trial.suits is None else trial.suits(scored[0].batch)
            if fitness > 2 * self._tried[trial]:
                self._tried[trial] = fitness
                yield from trial.run(scored, self._trying)

    def close(self) -> None:
        self._lanes.close()
        self._files.close()
        self._lineup.renew_arena()


def _losses_to_save(scored: Scored) -> Array:
    """Rows of one length keep their shape. Of others, and of windows, only the scored places are saved."""
    batch, losses = scored.batch, scored.figures["loss"]
    if batch.first_token is not None:
        return np.asarray(losses[scored.counts])
    if batch.label_lengths is None or batch.label_lengths.min() == losses.shape[1]:
        return losses
    return np.asarray(losses[mask_of(batch.label_lengths, losses.shape[1])])


def _extremes(shard: Task, batch: Batch, scored: Sequence[Scored] = (), is_checked: bool = False) -> dict[str, Extreme]:
    values = extremes_of(batch, scored)
    return {kind: Extreme(value, shard.shard.number, batch.start, is_checked) for kind, value in values.items()}


def _findings_of(scored: list[Scored]) -> Iterator[Finding]:
    """Of all the models, the baseline first."""
    return (finding for each in scored for finding in each.findings)


def _infinite_loss(baseline: Scored, file: str) -> Iterator[Finding]:
    if (infinite := np.isinf(baseline.figures["loss"]) & baseline.counts).any():
        example, *index = first_position(infinite)
        place = f"{file}, {baseline.batch.describe(example, index)}"
        yield Finding(
            "infinite_loss", "warning", f"the baseline's loss is not finite at {place}: its label has probability 0", 0
        )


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
