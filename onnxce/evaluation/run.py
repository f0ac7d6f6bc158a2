"""Running models on a dataset to its end: here or on workers, from the start or from a checkpoint."""

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from onnxce.checks.alike import unlike_models
from onnxce.checks.check import Check
from onnxce.data.dataset import Dataset
from onnxce.errors import DeviceError, InputError, OnnxceError
from onnxce.evaluation.batching import choose_batch_size, shard_size, suitable_batch_size, threading_for
from onnxce.evaluation.checkpoint import Checkpoint
from onnxce.evaluation.conclusion import conclude
from onnxce.evaluation.job import Job, ScoreShards, State, Totals
from onnxce.evaluation.opening import settled, with_baseline
from onnxce.evaluation.options import Options
from onnxce.evaluation.outputs import Outputs, check_output_files
from onnxce.evaluation.sampling import Sampling
from onnxce.evaluation.worker import Worker
from onnxce.files import Snapshot
from onnxce.findings import WAIVED, Findings, record, report, stop
from onnxce.loss import Loss
from onnxce.metrics.metric import Metric, Metrics
from onnxce.models.model import Model
from onnxce.results import Result
from onnxce.runtime.providers import find_backend


def run(
    models: Sequence[Model], data: Dataset, metrics: Sequence[Metric], checks: Sequence[Check], options: Options
) -> list[Result]:
    """Score the data with each model, and give a result for each, with the baseline's first.

    Shards depend on the data and the batch size alone, and merge in order, so the figures never vary.
    """
    report(*unlike_models(models, data))
    batch_size = choose_batch_size(models, options, suitable_batch_size(models, data, options))
    snapshots = _checked_files(models, data, options)
    first_batch = partial(data.batch, 0, max(batch_size, data.spec.batch_size))
    models = with_baseline(settled(models, first_batch, batch_size), options)
    if options.save_rows is not None and models[-1].gives_margins:
        stop("no_effect", "--save-rows writes each row's loss, but a model that gives margins has none")
    of_models = [Metrics(metric for metric in metrics if metric.applies_to(model)).fresh() for model in models]

    with ExitStack() as resources:
        state, checkpoint = State(Totals(of_models), batch_size, shard_size(data.spec, batch_size)), None
        if options.checkpoint is not None:
            checkpoint = Checkpoint(Path(options.checkpoint), models, data, options, resources)
            state = checkpoint.load(of_models) or state
        job = _job(models, data, checks, options, state)
        for finding in state.totals.findings:
            if checkpoint is not None and finding.severity == "wrong" and not job.checks_everything:
                report(finding._replace(message=checkpoint.was_wrong(finding.message)))
        outputs = Outputs(data, options, checkpoint, state, resources)
        for snapshot in snapshots:
            snapshot.require_unchanged()
        started, resumed = time.perf_counter(), int(state.total("count"))
        with _workers(job, data, options) as score:
            sampling = Sampling(job, data, state)
            if checkpoint is not None:
                _check_what_is_finished(checkpoint, state, options, score, sampling)
            _score_the_rest(job, data, state, options, score, sampling, outputs)
            seconds = time.perf_counter() - started
        results = conclude(job, data, state, seconds, resumed)
        outputs.finish(results[-1])
    return results


def _checked_files(models: Sequence[Model], data: Dataset, options: Options) -> list[Snapshot]:
    """Refuse now what would fail later. Gives the files that must not change."""
    snapshots = [*(model.file.snapshot for model in models), *(source.snapshot for source in data.sources)]
    # Only files can be sent to workers, or recognised again after an interruption.
    if (options.is_spread or options.checkpoint is not None) and not all(each.files for each in snapshots):
        raise InputError("workers and checkpoints need the model and the data as files, not as objects in memory")
    snapshots.append(data.assets.used)
    check_output_files(options, [file for each in snapshots for file in each.files])
    if options.scheduler is None:
        for provider in options.all_providers:
            find_backend(provider)
    return snapshots


def _job(models: Sequence[Model], data: Dataset, checks: Sequence[Check], options: Options, state: State) -> Job:
    loss = models[0].loss
    if data.spec.labels.are_renumbered:  # The data's own number for what is ignored may then be a class.
        loss = loss.changed(ignore_index=Loss.ignore_index)
    return Job(
        models,
        options.scoring(loss, data.spec.upsample),
        [metrics.fresh() for metrics in state.totals.metrics],
        checks if options.check else (),
        options.providers,
        options.other_provider,
        state.batch_size,
        threading_for(models, data, options, state.batch_size),
        has_token_labels=all(table.labels.are_aligned for table in data.spec.tables),
        saved=list(options.saved),
    )


@contextmanager
def _workers(job: Job, data: Dataset, options: Options) -> Iterator[ScoreShards]:
    if not options.is_spread:
        with closing(Worker(job, job.providers[0], data.tables)) as worker:
            yield worker.results
        return
    from onnxce.evaluation.cluster import cluster  # These two are slow to import.
    from onnxce.evaluation.local_workers import local_workers

    for model in job.models:
        model.file.release()
    gc.collect()  # A graph refers to itself, and may hold the weights.
    with (
        local_workers(options.processes, job) if options.scheduler is None else cluster(options.scheduler, job) as score
    ):
        yield score


def _check_what_is_finished(
    checkpoint: Checkpoint, state: State, options: Options, score: ScoreShards, sampling: Sampling
) -> None:
    """Make the checks that a checkpoint waived, or that its release lacked. It is left as it is if they fail."""
    totals = state.totals
    migration = checkpoint.migration if checkpoint.migration and checkpoint.migration.lacks_checks else None
    if migration is None and not (options.check and totals.findings.has(WAIVED)):
        return
    totals.findings = Findings(each for each in totals.findings if each.code != WAIVED)
    totals.coverage.clear()
    sample = migration.widened(sampling.finished()) if migration else sampling.finished()
    try:
        for tasks in (sample, sampling.extremes()):
            for shard in score([task for task in tasks if task.checked or task.is_scanned]):
                if migration is not None:
                    report(*migration.spoilers(shard.totals.findings))
                totals.add(shard.totals)
    except OnnxceError as error:
        if error.findings:
            error.args = (checkpoint.was_wrong(error),)
        raise


def _score_the_rest(
    job: Job, data: Dataset, state: State, options: Options, score: ScoreShards, sampling: Sampling, outputs: Outputs
) -> None:
    progress = options.progress or (lambda done, total: None)
    if not options.check:
        state.totals.findings.add(WAIVED, "unverified", "--no-check waived the checks")
    try:
        progress(int(state.total("examples")), data.length)
        for shard in score(sampling.marked(data.shards(state.shard_size, state.shards))):
            for model in job.models:
                model.file.snapshot.require_unchanged()
            data.sources[shard.file].snapshot.require_unchanged(_files_read(data, state, shard.file))
            state.totals.add(shard.totals)
            state.shards += 1
            _report_so_far(state)  # At once, since the rest may take hours.
            outputs.record(shard)
            progress(int(state.total("examples")), data.length)
        for shard in score(list(sampling.extremes()) if job.checked else ()):
            state.totals.add(shard.totals)
    except DeviceError as error:  # It may have spoilt the shards before, too.
        state.totals.findings.merge(error.findings)
        outputs.save_checkpoint()
        raise
    _report_so_far(state)
    outputs.save_checkpoint()


def _report_so_far(state: State) -> None:
    """One that is wrong is here only if the run is to go on to its result."""
    for finding in state.totals.findings:
        (record if finding.severity == "wrong" else report)(finding)


def _files_read(data: Dataset, state: State, file: int) -> slice:
    """Which of its source's files the next shard came from. Each image is one example."""
    if not data.sources[file].images:
        return slice(None)
    start = int(state.total("examples")) - sum(source.length for source in data.sources[:file])
    return slice(start, start + state.shard_size)
