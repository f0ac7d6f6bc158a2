"""Scoring shards, in this process."""

import os
import socket
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from onnxce.checks.check import Check
from onnxce.checks.device import Coverage, DeviceCheck
from onnxce.checks.padding import Unpadding
from onnxce.data.batch import Batch
from onnxce.data.table import OpenTables
from onnxce.errors import OnnxceError, blaming
from onnxce.evaluation.job import Extreme, Job, ShardResult, Task, Totals
from onnxce.evaluation.outputs import SAVED
from onnxce.evaluation.sampling import extremes_of
from onnxce.findings import DEVICE, Finding, error_for
from onnxce.models.runner import Runner
from onnxce.models.scores import Scores
from onnxce.runtime.providers import Provider, find_backend

SHARDS_AHEAD = 4  # For each worker: enough to ride out a slow shard, and few enough to bound memory.

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Worker:
    """Holds the models' sessions, and the files that it reads."""

    def __init__(self, job: Job, provider: Provider, tables: OpenTables) -> None:
        self.job, self._tables = job, tables
        other = job.baseline_provider and replace(job.baseline_provider, threads=provider.threads, spin=provider.spin)
        self._threads = Threads(provider, 1 if other else job.threading.threads)
        needs = [tuple(need for metric in metrics for need in metric.needs) for metrics in job.metrics]
        if len(job.models) > 1:
            paired = (metric for metrics in job.metrics[1:] for metric in metrics)
            needs[0] += tuple(need for metric in paired for need in metric.needs_of_baseline)
        with_logits = [job.models[0], *job.checked] if job.with_original else job.checked
        scoring = replace(job.scoring, provider=self._threads.provider)
        self._runner = Runner(job.models, scoring, needs, job.batch_size, other, with_logits, job.has_token_labels)
        self._device_checks = [DeviceCheck(model, model in job.with_original) for model in job.checked]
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
        totals, rows = Totals([each.fresh() for each in self.job.metrics]), []
        for task, of_batch in self._threads.map(self._step, self._batches(tasks)):
            if of_batch is not None:
                totals.add(of_batch.totals)
                rows += of_batch.rows
                continue
            if task.is_rerun:
                totals.metrics = []
            else:
                totals.run_info = {model.index: self._runner.run_info(model) for model in self.job.models}
            yield ShardResult(task.shard.file, totals, rows)
            totals, rows = Totals([each.fresh() for each in self.job.metrics]), []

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
        job, shard, totals = self.job, task.shard, Totals()
        is_checked = bool(job.checked) and task.checks(batch)
        scores: Sequence[Scores] = ()
        if task.checks(batch) or not task.is_rerun:
            with blaming(shard.name):
                scores = self._checked_scores(batch, totals, is_checked, is_first=shard.number == batch.start == 0)
        if job.off_cpu or not scores:
            for kind, value in extremes_of(batch, scores).items():
                totals.extremes[kind] = Extreme(value, shard.number, batch.start, is_checked)
        if task.is_rerun:
            return ShardResult(shard.file, totals, [])
        for own, metrics in zip(scores, job.metrics, strict=True):
            if len(scores) > 1 and self._threads.count > 1:  # The threads' seconds overlap.
                own = replace(own, seconds=own.seconds / self._threads.count)
            totals.metrics.append(metrics.of_batch(own, shard.file))
        rows = {kind: SAVED[kind].rows_of(scores[-1], shard.file) for kind in job.saved}
        return ShardResult(shard.file, totals, [rows])

    def _checked_scores(self, batch: Batch, totals: Totals, is_checked: bool, is_first: bool) -> list[Scores]:
        """What the checks find goes into the totals."""

        def add(findings: Iterable[Finding]) -> None:
            """One that is wrong stops the run, unless it is a device's and all of the data is to be compared."""
            for finding in findings:
                if finding.severity == "wrong" and not (finding.code == DEVICE and self.job.checks_everything):
                    raise error_for(finding)
                self._is_device_wrong |= finding.severity == "wrong"
                totals.findings.merge([finding])

        def score(batch: Batch) -> list[Scores]:
            scores = self._runner.score(batch, keeps_logits=is_checked)
            add(finding for each in scores for finding in each.findings)
            for check in self._device_checks if is_checked else ():
                add(check(scores, self._runner))
            return scores

        add(batch.findings)
        scores = score(batch)
        self._take_coverage(totals)
        if scores[0].count and not self._is_device_wrong:  # A wrong device would make any check blame the model.
            for check in self.job.checks:
                fit = is_first if check.suits is None else check.suits(batch)
                if fit > 2 * self._best_fit[check]:
                    self._best_fit[check] = fit
                    add(check.run(scores, self._runner))
        scores, findings = self._without_padding(scores, score)
        add(findings)
        self._take_coverage(totals)
        return scores

    def _take_coverage(self, totals: Totals) -> None:
        """If the batch ran again without its padding, that run is the one that counts."""
        for check in self._device_checks:
            if check.coverage.batches:
                totals.coverage[check.model.index] = check.coverage
            totals.seconds_checking += check.seconds
            check.coverage, check.seconds = Coverage(), 0.0

    def close(self) -> None:
        self._threads.close()
        self._tables.close()
        self._runner.close()


class Threads:
    """`count` threads share one session, which is to be started as `provider` says."""

    def __init__(self, provider: Provider, most: int) -> None:
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        cores = provider.threads or usable or 1
        self.count = min(cores, most) if provider.is_cpu else 1
        # The cores that no thread takes form the session's pool, in which the calling thread counts too.
        self.provider = replace(provider, threads=cores - self.count + 1) if self.count > 1 else provider
        self._threads = ThreadPoolExecutor(self.count)

    def map(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """In order, and with just one item read ahead of the threads."""
        if self.count == 1:
            yield from map(function, items)
            return
        running: deque[Future[_Result]] = deque()
        for item in items:
            running.append(self._threads.submit(function, item))
            if len(running) > self.count:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)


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
