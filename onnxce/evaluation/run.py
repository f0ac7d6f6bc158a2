"""Running a job to its end: here or on workers, from the start or from a checkpoint."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import onnx

from onnxce.evaluation.checkpoint import Checkpoint, State
from onnxce.evaluation.doubts import warn_of_doubts
from onnxce.evaluation.executors import dask_cluster, local_processes, results_in_order
from onnxce.evaluation.job import Job, ShardResult, Worker, cut_into_shards, name_of
from onnxce.evaluation.job_files import check_output_files, fingerprint, require_files
from onnxce.evaluation.options import Options
from onnxce.evaluation.saved_rows import SavedRows
from onnxce.evaluation.summary import Result, summarise
from onnxce.evaluation.totals import Totals
from onnxce.graph.model_files import ModelLike
from onnxce.runtime.providers import find_backend


def run_job(
    job: Job, options: Options, sources: Sequence[Any], lengths: Sequence[int], shard_size: int
) -> tuple[Result, Totals]:
    """Shards depend on the data and the batch size alone, and merge in order, so the figures never vary."""
    require_files(options, job.model, job.baseline, *sources)
    check_output_files(job, options, sources)
    if options.scheduler is None:
        find_backend(job.providers[0])
    checkpoint = None
    if options.checkpoint is not None:
        checkpoint = Checkpoint(Path(options.checkpoint), fingerprint(job, sources, shard_size))
    state = checkpoint.load() if checkpoint else State()

    def results(resources: ExitStack) -> Iterator[ShardResult]:
        # A cluster's workers have a working folder of their own.
        located = [source.absolute() for source in sources] if options.scheduler else sources
        shards = islice(cut_into_shards(located, lengths, shard_size), state.shards, None)
        if not options.is_spread:
            return map(resources.enter_context(closing(Worker(job, job.providers[0]))).run, shards)
        workers = dask_cluster(options.scheduler) if options.scheduler else local_processes(options.processes)
        return results_in_order(resources.enter_context(workers), _absolute(job), shards)

    with ExitStack() as resources:
        return merge(
            results(resources),
            job,
            options,
            [name_of(source) for source in sources],
            sum(lengths),
            state,
            checkpoint,
        )


def merge(
    results: Iterator[ShardResult],
    job: Job,
    options: Options,
    files: Sequence[str],
    total: int | None,
    state: State,
    checkpoint: Checkpoint | None = None,
) -> tuple[Result, Totals]:
    started, resumed = time.perf_counter(), state.totals["count"]
    with ExitStack() as resources:
        rows = None
        if options.save_rows is not None:
            rows = SavedRows(Path(options.save_rows), checkpoint.path if checkpoint else None, state)
            resources.callback(rows.close)

        def record(last: bool = False) -> None:
            if checkpoint is not None and state.totals["count"] and (last or checkpoint.is_due):
                if rows is not None:
                    rows.sync()
                checkpoint.save(state)
            if options.progress is not None:
                options.progress(int(state.totals["examples"]), total)

        record()
        for shard in results:
            state.totals.merge(shard.totals)
            state.shards, state.conditions = state.shards + 1, shard.conditions
            if rows is not None:
                for losses in shard.rows:
                    rows.append(losses)
            record()
        record(last=True)
        result = summarise(state.totals, files, options.top_k)
        warn_of_doubts(result, state.totals, job.scoring.loss.input_kind)
        if rows is not None:
            rows.finish()
    seconds = time.perf_counter() - started
    result.update(
        state.conditions,
        seconds=seconds,
        rows_per_second=(result["count"] - resumed) / seconds,
        resumed_rows=int(resumed),
    )
    return result, state.totals


def _absolute(job: Job) -> Job:
    def absolute(model: ModelLike | None) -> Any:
        return model if model is None or isinstance(model, onnx.ModelProto) else Path(model).absolute()

    return replace(job, model=absolute(job.model), baseline=absolute(job.baseline))
