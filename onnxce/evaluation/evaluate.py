"""Loss, accuracy and calibration of a model on labelled data."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from onnxce.errors import InputError, blaming, brief, from_keywords
from onnxce.evaluation.checkpoint import State
from onnxce.evaluation.feeding import data_inputs
from onnxce.evaluation.job import Job, ShardResult, Worker
from onnxce.evaluation.job_files import check_output_files, require_files
from onnxce.evaluation.options import Options
from onnxce.evaluation.run import merge, run_job
from onnxce.evaluation.summary import Result
from onnxce.evaluation.tables import Table, TableFormat
from onnxce.files import PathLike
from onnxce.graph.model_files import ModelLike
from onnxce.loss import Loss, require_loss

Data = PathLike | Sequence[PathLike] | Mapping[str, Any] | Iterable[Mapping[str, Any] | Sequence[Any]]

_BATCHES_A_SHARD = 8


def evaluate(
    model: ModelLike,
    data: Data,
    loss: Loss | None = None,
    *,
    label: str | None = None,
    shift: bool = False,
    **options: Any,
) -> Result:
    """Stream labelled data through a model, with the loss inside the graph.

    Args:
        model: An `onnx.ModelProto` or a path.
        data: One or more files or folders; one batch; or an iterable of batches. A batch is a
            mapping of arrays, or a tuple of the model's inputs and then the labels.
        loss: By default, the mean cross-entropy of logits.
        label: The name of the labels' array, if it is not `label` or `labels`.
        shift: Score each position against the next position's label.
        options: `provider`, `baseline`, `batch_size`, `top_k`, `logits`, `baseline_logits`, `target`, `fuse`,
            `save_rows`, `workers`, `scheduler`, `checkpoint` and `progress`; docs/evaluation.md explains them.
    """
    chosen, loss = from_keywords(Options, options), _checked(Loss() if loss is None else loss)
    scoring = chosen.scoring(loss)
    specs = chosen.specs(model, scoring)
    inputs = tuple(dict.fromkeys(name for each in specs for name in data_inputs(each)))
    format = TableFormat(inputs, label, shift, loss.soft_label, loss.ignore_index)

    def job_for(first: Table) -> Job:
        return chosen.job(model, scoring, format, chosen.settled_batch_size(specs, first.default_batch_size()))

    is_one_batch = isinstance(data, tuple) and data and all(isinstance(item, np.ndarray) for item in data)
    items: Iterator[Any] = iter([data] if is_one_batch or isinstance(data, str | os.PathLike | Mapping) else data)
    first = next(items, None)
    if first is None:
        raise InputError("nothing was scored: no data was given")
    if not isinstance(first, str | os.PathLike) and not isinstance(data, Mapping):
        tables = (_as_table(format, batch, number) for number, batch in enumerate(chain([first], items)))
        table = next(tables)
        return _run_batches(job_for(table), chosen, chain([table], tables))

    sources: list[Any] = [data] if isinstance(data, Mapping) else [Path(path) for path in chain([first], items)]
    lengths, jobs = [], []
    for source in sources:
        with ExitStack() as resources:
            table = format.open(source, resources)
            lengths.append(len(table))
            jobs.append(job_for(table))
    job = min(jobs, key=lambda job: job.batch_size)
    if chosen.batch_size is None and (smaller := chosen.settled_batch_size(specs, max(*lengths, 1))) < job.batch_size:
        job = replace(job, batch_size=smaller)  # A static target would otherwise run mostly padding.
    return run_job(job, chosen, sources, lengths, job.batch_size * _BATCHES_A_SHARD)[0]


def _checked(loss: Loss) -> Loss:
    require_loss(loss)
    if loss.reduction != "mean":
        raise InputError(f"an evaluation reports the mean, not reduction {loss.reduction!r}; save_rows gives each row")
    if loss.weight == "input":
        raise InputError('an evaluation needs the class weights as numbers, not weight="input"')
    return replace(loss, keepdims=False)  # Labels are taken with and without the class axis.


def _as_table(format: TableFormat, batch: object, number: int) -> Table:
    with blaming(f"batch {number}"):
        names = [*format.inputs, format.label or "label"]
        if isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[0], Mapping):
            batch = {**batch[0], names[-1]: batch[1]}
        elif isinstance(batch, tuple | list) and len(batch) == len(names):
            batch = dict(zip(names, batch, strict=True))
        if not isinstance(batch, Mapping):
            raise InputError(f"expected a mapping of arrays, or a sequence of {names}, not {brief(batch)}")
        return format.open(batch, ExitStack())


def _run_batches(job: Job, options: Options, tables: Iterator[Table]) -> Result:
    """An iterable can be read only once, so each of its batches is a shard, run here."""
    require_files(options, tables)
    check_output_files(job, options, [])
    worker = Worker(job, job.providers[0])

    def results() -> Iterator[ShardResult]:
        done = 0
        for number, table in enumerate(tables):
            batches = [replace(batch, rows=batch.rows + done) for batch in table.batches(0, len(table), job.batch_size)]
            done += len(table)
            if batches:
                with blaming(f"batch {number}"):
                    yield worker.score(batches, 0)

    return merge(results(), job, options, ["the data"], None, State())[0]
