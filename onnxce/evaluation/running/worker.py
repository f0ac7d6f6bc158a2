"""Scoring shards, in this process."""

import os
import socket
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from onnxce.checks.check import Check
from onnxce.checks.device import Coverage, DeviceCheck
from onnxce.checks.padding import Unpadding
from onnxce.data.batch import Batch
from onnxce.data.collate import mask_of
from onnxce.data.table import OpenTables
from onnxce.dtypes import Array, first_position
from onnxce.errors import OnnxceError, blaming
from onnxce.evaluation.running.job import Account, Extreme, Job, ShardResult, Task, reported
from onnxce.evaluation.running.sampling import extremes_of
from onnxce.evaluation.running.saved_predictions import predictions_of
from onnxce.evaluation.running.threads import Threads
from onnxce.findings import DEVICE, Finding, error_for
from onnxce.models.runner import Runner
from onnxce.models.scores import LOSS, Scores
from onnxce.runtime.providers import Provider, find_backend

SHARDS_AHEAD = 4  # For each worker: enough to ride out a slow shard, and few enough to bound memory.


class Worker:
    """Holds the models' sessions, and the files that it reads."""

    def __init__(self, job: Job, provider: Provider, tables: OpenTables) -> None:
        self.job, self._tables = job, tables
        other = job.baseline_provider and replace(job.baseline_provider, threads=provider.threads, spin=provider.spin)
        self._threads = Threads(provider, 1 if other else job.threading.threads)
        metrics = dict(zip(reported(job.models), job.metrics, strict=True))
        needs = [tuple(need for metric in metrics.get(model, ()) for need in metric.needs) for model in job.models]
        if len(job.models) > 1:
            needs[0] += tuple(need for each in job.metrics for metric in each for need in metric.needs_of_baseline)
        with_logits = [*job.checked, *(job.models[:1] if job.of_baseline else ())]
        self._runner = Runner(
            job.models,
            job.scoring,
            needs,
            job.batch_size,
            self._threads.provider,
            other,
            with_logits,
            job.has_token_labels,
        )
        self._device_checks = [DeviceCheck(model, model in job.of_baseline) for model in job.checked]
        self._without_padding = Unpadding(self._runner)
        self._best_fit = defaultdict[Check, int](int)
        self._is_device_wrong = False

    @classmethod
    def among_others(cls, job: Job, number: int) -> "Worker":
        """One of several processes, which take the devices in turn and leave each other the cores."""
        provider = replace(job.providers[number % len(job.providers)], spin=False)
        find_backend(provider)
        return cls(job, provider, OpenTables())

    def run(self, task: Task) -> ShardResult:
        (result,) = self.results([task])
        return result

    def results(self, tasks: Iterable[Task]) -> Iterator[ShardResult]:
        """The threads go on into the next shard while one is being finished."""
        done = self._nothing()
        for task, of_batch in self._threads.map(self._step, self._batches(tasks)):
            if of_batch is not None:
                done.add(of_batch)
                continue
            for model, account in zip(reported(self.job.models), done.accounts, strict=True):
                account.conditions = {} if task.is_rerun else self._runner.run_info(model)
            done.file = task.shard.file
            yield done
            done = self._nothing()

    def _nothing(self) -> ShardResult:
        return ShardResult([Account(metrics.fresh()) for metrics in self.job.metrics])

    def _batches(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Batch | None]]:
        """None marks the end of a shard."""
        for task in tasks:
            for batch in task.shard.batches(self.job.threading.examples, self._tables):
                if task.checks(batch) or task.is_scanned or not task.is_rerun:
                    yield task, batch
            yield task, None

    def _step(self, step: tuple[Task, Batch | None]) -> tuple[Task, ShardResult | None]:
        task, batch = step
        return task, None if batch is None else self._of_batch(task, batch)

    def _of_batch(self, task: Task, batch: Batch) -> ShardResult:
        job, shard, result = self.job, task.shard, ShardResult([])
        is_checked = bool(job.checked) and task.checks(batch)
        scores: Sequence[Scores] = ()
        if task.checks(batch) or not task.is_rerun:
            with blaming(shard.name):
                scores = self._checked_scores(batch, result, is_checked, is_first=shard.number == batch.start == 0)
        if job.off_cpu or not scores:
            for kind, value in extremes_of(batch, scores).items():
                result.extremes[kind] = Extreme(value, shard.number, batch.start, is_checked)
        if not scores:
            return result
        for model, metrics in zip(reported(job.models), job.metrics, strict=True):
            own = scores[model.index]
            if self._threads.count > 1:  # Their seconds overlap.
                own = replace(own, seconds=own.seconds / self._threads.count)
            result.accounts.append(Account(metrics.of_batch(own, shard.file)))
        if len(job.metrics) < len(job.models):  # Else its own metrics say so.
            result.findings.merge(_infinite_loss(scores[0], shard.name))
        if job.keep_losses:
            result.losses.append(_losses_to_save(scores[-1]))
        if job.keep_predictions:
            result.predictions.append(predictions_of(scores[-1], shard.file))
        return result

    def _checked_scores(self, batch: Batch, result: ShardResult, is_checked: bool, is_first: bool) -> list[Scores]:
        """What the checks find goes into the result."""

        def add(findings: Iterable[Finding]) -> None:
            """One that is wrong stops the run, unless it is a device's and all of the data is to be compared."""
            for finding in findings:
                if finding.severity == "wrong" and not (finding.code == DEVICE and self.job.checks_everything):
                    raise error_for(finding)
                self._is_device_wrong |= finding.severity == "wrong"
                result.findings.merge([finding])

        def score(batch: Batch) -> list[Scores]:
            scores = self._runner.score(batch, keeps_logits=is_checked)
            add(finding for each in scores for finding in each.findings)
            for check in self._device_checks if is_checked else ():
                add(check(scores, self._runner))
            return scores

        add(batch.findings)
        scores = score(batch)
        self._take_coverage(result)
        if scores[0].count and not self._is_device_wrong:  # A wrong device would make any check blame the model.
            for check in self.job.checks:
                fit = is_first if check.suits is None else check.suits(batch)
                if fit > 2 * self._best_fit[check]:
                    self._best_fit[check] = fit
                    add(check.run(scores, self._runner))
        scores, findings = self._without_padding(scores, score)
        add(findings)
        self._take_coverage(result)
        return scores

    def _take_coverage(self, result: ShardResult) -> None:
        """If the batch ran again without its padding, that run is the one that counts."""
        for check in self._device_checks:
            if check.coverage.batches:
                result.coverage[check.model.index] = check.coverage
            result.seconds_checking += check.seconds
            check.coverage, check.seconds = Coverage(), 0.0

    def close(self) -> None:
        self._threads.close()
        self._tables.close()
        self._runner.close()


def _losses_to_save(scores: Scores) -> Array:
    """Rows of one length keep their shape. Of others, and of windows, only the scored places are saved."""
    batch, losses = scores.batch, scores.outputs[LOSS]
    if batch.first_token is not None:
        return np.asarray(losses[scores.valid])
    if batch.label_lengths is None or batch.label_lengths.min() == losses.shape[1]:
        return losses
    return np.asarray(losses[mask_of(batch.label_lengths, losses.shape[1])])


def _infinite_loss(baseline: Scores, file: str) -> Iterator[Finding]:
    if (infinite := np.isinf(baseline.outputs["loss"]) & baseline.valid).any():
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
