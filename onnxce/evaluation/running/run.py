"""Running a task to its end: here or on workers, from the start or from a checkpoint."""

import gc
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing

from onnxce.errors import InputError, collecting_warnings
from onnxce.evaluation.data.batches import say
from onnxce.evaluation.metrics.metric import Metrics
from onnxce.evaluation.result import Result, StrictError
from onnxce.evaluation.running.cluster import on_cluster
from onnxce.evaluation.running.conclusion import conclude
from onnxce.evaluation.running.job import Account, Job, ShardResult
from onnxce.evaluation.running.local_workers import on_local_workers
from onnxce.evaluation.running.outputs import Outputs, check_output_files
from onnxce.evaluation.running.state import State
from onnxce.evaluation.running.worker import Worker
from onnxce.evaluation.tasks.task import Task
from onnxce.runtime.providers import find_backend


def run(task: Task) -> Result:
    """Shards depend on the data and the batch size alone, and merge in order, so the figures never vary."""
    options = task.setup.options
    models, data = [model.file.snapshot for model in task.setup.models], [source.snapshot for source in task.sources]
    # Only files can be sent to workers, or recognised again after an interruption.
    if (options.is_spread or options.checkpoint is not None) and not all(each.files for each in (*models, *data)):
        raise InputError("workers and checkpoints need the model and the data as files, not as objects in memory")
    inputs = [*models, *data, task.side_files]
    check_output_files(options, [file for each in inputs for file in each.files])
    if options.scheduler is None:
        for provider in task.setup.providers:
            find_backend(provider)

    with ExitStack() as resources:
        warned = resources.enter_context(collecting_warnings(task.setup.warnings))
        accounts = [Account(Metrics(task.metrics(whose))) for whose in task.setup.reported]
        state = State(accounts, task.batch_size, task.shard_size(task.batch_size))
        outputs = Outputs(task, state, resources)
        for snapshot in inputs:
            snapshot.require_unchanged()
        started, resumed = time.perf_counter(), int(state.totals.count)
        progress = options.progress or (lambda done, total: None)
        said: set[str] = set()
        with ExitStack() as workers:
            results = _results(task, state, workers)
            progress(int(state.totals.examples), task.length)
            for shard in results:
                for snapshot in models:
                    snapshot.require_unchanged()
                data[shard.file].require_unchanged(_files_read(task, state, shard))
                state.add(shard)
                _say_once(state, said)  # At once, since the rest may take hours.
                outputs.record(shard)
                progress(int(state.totals.examples), task.length)
            seconds = time.perf_counter() - started
        _say_once(state, said)
        result = conclude(task, state, seconds, resumed, warned)
        outputs.finish(result)
    if options.strict and warned:
        raise StrictError(result)
    return result


def _files_read(task: Task, state: State, shard: ShardResult) -> slice:
    """Which of its source's files the next shard came from. Each image is one example."""
    if not task.sources[shard.file].images:
        return slice(None)
    start = int(state.totals.examples) - sum(source.length for source in task.sources[: shard.file])
    return slice(start, start + state.shard_size)


def _say_once(state: State, said: set[str]) -> None:
    for kind, message in (finding for account in state.accounts for finding in account.findings.items()):
        if message not in said:
            said.add(message)
            say(kind, message)


def _results(task: Task, state: State, resources: ExitStack) -> Iterator[ShardResult]:
    setup, options = task.setup, task.setup.options
    job = Job(
        setup.named,
        setup.scoring,
        {whose: account.metrics.fresh() for whose, account in zip(setup.reported, state.accounts, strict=True)},
        options.providers,
        setup.baseline_provider,
        state.batch_size,
        task.side_by_side(state.batch_size),
        keep_losses=options.save_rows is not None,
        keep_predictions=options.save_predictions is not None,
        trials=task.trials if options.check else (),
    )
    shards = (
        shard._replace(may_try=setup.wants_trial and not state.has_trial)
        for shard in task.shards(state.shard_size, state.shards)
    )
    if not options.is_spread:
        return resources.enter_context(closing(Worker(job, job.providers[0]))).results(shards)
    for model in setup.models:
        model.file.release()
    gc.collect()  # A graph refers to itself, and may hold the weights.
    if options.scheduler is not None:
        return resources.enter_context(closing(on_cluster(options.scheduler, job, shards)))
    return resources.enter_context(closing(on_local_workers(options.processes, job, shards)))
