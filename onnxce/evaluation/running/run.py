"""Running a task to its end: here or on workers, from the start or from a checkpoint."""

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial

from onnxce.checks.alike import unlike_models
from onnxce.checks.check import Check
from onnxce.data.dataset import Dataset
from onnxce.data.table import OpenTables
from onnxce.errors import DeviceError, InputError, OnnxceError
from onnxce.evaluation.batching import choose_batch_size, shard_size, suitable_batch_size, threading_for
from onnxce.evaluation.opening import settled, with_baseline
from onnxce.evaluation.options import Options
from onnxce.evaluation.running.checkpoint import Checkpoint
from onnxce.evaluation.running.cluster import cluster
from onnxce.evaluation.running.conclusion import conclude
from onnxce.evaluation.running.earlier import EARLIER, MENDED
from onnxce.evaluation.running.job import Account, Job, ScoreShards, ShardResult, baseline_of, reported
from onnxce.evaluation.running.local_workers import local_workers
from onnxce.evaluation.running.outputs import Outputs, check_output_files
from onnxce.evaluation.running.sampling import Sampling
from onnxce.evaluation.running.state import State
from onnxce.evaluation.running.usual import metrics_of
from onnxce.evaluation.running.worker import Worker
from onnxce.findings import WAIVED, Findings, record, report, stop
from onnxce.loss import Loss
from onnxce.metrics.metric import Metric, Metrics
from onnxce.models.model import Model
from onnxce.results import Result
from onnxce.runtime.providers import find_backend


def run(
    models: Sequence[Model], data: Dataset, metrics: Sequence[Metric], checks: Sequence[Check], options: Options
) -> list[Result]:
    """Score the data with each model, by the usual metrics and these.

    Shards depend on the data and the batch size alone, and merge in order, so the figures never vary.
    """
    report(*unlike_models(models, data))
    batch_size = choose_batch_size(models, options, suitable_batch_size(models, data, options))
    snapshots = [*(model.file.snapshot for model in models), *(source.snapshot for source in data.sources)]
    # Only files can be sent to workers, or recognised again after an interruption.
    if (options.is_spread or options.checkpoint is not None) and not all(each.files for each in snapshots):
        raise InputError("workers and checkpoints need the model and the data as files, not as objects in memory")
    snapshots.append(data.assets.used)
    check_output_files(options, [file for each in snapshots for file in each.files])
    if options.scheduler is None:
        for provider in options.all_providers:
            find_backend(provider)

    first_batch = partial(data.batch, 0, max(batch_size, data.spec.batch_size))
    models = with_baseline(settled(models, first_batch, batch_size), options)
    if options.save_rows is not None and models[-1].gives_margins:
        stop("no_effect", "--save-rows writes each row's loss, but a model that gives margins has none")

    with ExitStack() as resources:
        wanted = [
            Metrics(metrics_of(each, baseline_of(each, models), data.spec, metrics, options))
            for each in reported(models)
        ]
        state = State(list(map(Account, wanted)), batch_size, shard_size(data.spec, batch_size))
        outputs = Outputs(models, data, options, state, resources)
        for snapshot in snapshots:
            snapshot.require_unchanged()
        started, resumed = time.perf_counter(), int(state.totals.count)
        job = _job(models, data, checks, options, state)
        with _workers(job, data, options) as score:
            sampling = Sampling(job, data, state)
            if outputs.checkpoint is not None:
                _check_what_is_finished(options, state, score, sampling, outputs.checkpoint)
            _score_the_rest(data, options, state, score, sampling, outputs)
            seconds = time.perf_counter() - started
        results = conclude(job, data, state, seconds, resumed, wanted)
        outputs.finish(results[-1])
    return results


def _check_what_is_finished(
    options: Options, state: State, score: ScoreShards, sampling: Sampling, checkpoint: Checkpoint
) -> None:
    """Make the checks that a checkpoint waived, or that its release lacked. It is left as it is if they fail."""
    is_earlier, wants_checks = state.findings.has(EARLIER), options.check
    if not (is_earlier or (wants_checks and state.findings.has(WAIVED))):
        return
    state.findings = Findings(each for each in state.findings if each.code not in (EARLIER, WAIVED))
    state.coverage.clear()
    try:
        for shards in (partial(sampling.finished, is_earlier), sampling.extremes):
            for shard in score(list(shards())):
                report(
                    *(each._replace(severity="wrong") for each in shard.findings if is_earlier and each.code in MENDED)
                )
                state.add_checks(shard)
    except OnnxceError as error:
        if error.findings:
            error.args = (checkpoint.was_wrong(error),)
        raise


def _score_the_rest(
    data: Dataset, options: Options, state: State, score: ScoreShards, sampling: Sampling, outputs: Outputs
) -> None:
    progress = options.progress or (lambda done, total: None)
    if not options.check:
        state.findings.add(WAIVED, "unverified", "--no-check waived the checks")
    try:
        progress(int(state.totals.examples), data.length)
        for shard in score(sampling.marked(data.shards(state.shard_size, state.shards))):
            for model in sampling.job.models:
                model.file.snapshot.require_unchanged()
            data.sources[shard.file].snapshot.require_unchanged(_files_read(data, state, shard))
            state.add(shard)
            _report_so_far(state)  # At once, since the rest may take hours.
            outputs.record(shard)
            progress(int(state.totals.examples), data.length)
        for shard in score(list(sampling.extremes()) if sampling.job.checked else ()):
            state.add_checks(shard)
    except DeviceError as error:  # It may have spoilt the shards before, too.
        state.findings.merge(error.findings)
        outputs.save_checkpoint()
        raise
    _report_so_far(state)
    outputs.save_checkpoint()


def _report_so_far(state: State) -> None:
    """One that is wrong is here only if the run is to go on to its result."""
    for finding in state.findings:
        (record if finding.severity == "wrong" else report)(finding)


def _files_read(data: Dataset, state: State, shard: ShardResult) -> slice:
    """Which of its source's files the next shard came from. Each image is one example."""
    if not data.sources[shard.file].images:
        return slice(None)
    start = int(state.totals.examples) - sum(source.length for source in data.sources[: shard.file])
    return slice(start, start + state.shard_size)


def _job(models: Sequence[Model], data: Dataset, checks: Sequence[Check], options: Options, state: State) -> Job:
    loss = models[0].loss
    if data.spec.labels.are_renumbered:  # The data's own number for what is ignored may then be a class.
        loss = loss.changed(ignore_index=Loss.ignore_index)
    return Job(
        models,
        options.scoring(loss, data.spec.upsample),
        [account.metrics.fresh() for account in state.accounts],
        options.providers,
        options.other_provider,
        state.batch_size,
        threading_for(models, data, options, state.batch_size),
        keep_losses=options.save_rows is not None,
        keep_predictions=options.save_predictions is not None,
        checks=tuple(checks) if options.check else (),
        has_token_labels=all(table.labels.are_aligned for table in data.spec.tables),
    )


def _workers(job: Job, data: Dataset, options: Options) -> AbstractContextManager[ScoreShards]:
    if not options.is_spread:
        return _this_process(job, data.tables)
    for model in job.models:
        model.file.release()
    gc.collect()  # A graph refers to itself, and may hold the weights.
    return local_workers(options.processes, job) if options.scheduler is None else cluster(options.scheduler, job)


@contextmanager
def _this_process(job: Job, tables: OpenTables) -> Iterator[ScoreShards]:
    with closing(Worker(job, job.providers[0], tables)) as worker:
        yield worker.results
