"""Running models on a dataset to their results: here or on workers, from the start or from a checkpoint."""

import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from onnxce.checks.check import Check
from onnxce.checks.device import UNCHECKED, Coverage
from onnxce.data.dataset import Dataset
from onnxce.errors import DeviceError, InputError, OnnxceError
from onnxce.evaluation.batching import choose_batch_size, shard_size, suitable_batch_size, threading_for
from onnxce.evaluation.checkpoint import Checkpoint
from onnxce.evaluation.job import Job, ScoreShards, State, Totals
from onnxce.evaluation.opening import settled, unlike_models, with_baseline
from onnxce.evaluation.options import Options
from onnxce.evaluation.outputs import Outputs, check_output_files
from onnxce.evaluation.sampling import Sampling
from onnxce.evaluation.worker import Worker
from onnxce.files import Snapshot
from onnxce.findings import WAIVED, Findings, as_keys, collected, error_for, exit_status, record, report, stop
from onnxce.loss import Loss, describe_options
from onnxce.metrics.metric import Figures, Metric, Metrics, Summary
from onnxce.models.model import Model
from onnxce.results import Result, StrictError
from onnxce.runtime.engine import versions
from onnxce.runtime.providers import find_backend

# What a model has only if its scores stand for probabilities; and what it has only if its baseline's do too.
_OF_PROBABILITIES = (
    *("loss", "loss_standard_error", "loss_standard_error_by_unit", "calibration_error", "reliability"),
    *("confidence", "score"),
)
_OF_BOTH = ("loss_change", "loss_change_interval", "kl", "kl_percentiles", "kl_histogram", "disagreements")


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
    workers = local_workers(options.processes, job) if options.scheduler is None else cluster(options.scheduler, job)
    with workers as score:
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
            for files in _files_read(data, state, shard.file):
                data.sources[shard.file].snapshot.require_unchanged(files)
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


def _files_read(data: Dataset, state: State, file: int) -> list[slice]:
    """Which of its source's files the next shard came from. Each image is one example."""
    if not data.sources[file].images:
        return [slice(None)]
    start = int(state.total("examples")) - sum(source.length for source in data.sources[:file])
    tables = len(data.sources[file].snapshot.files) - data.sources[file].length  # One may hold their paths.
    return [slice(max(tables, 0)), slice(tables + start, tables + start + state.shard_size)]


def conclude(job: Job, data: Dataset, state: State, seconds: float, resumed: int) -> list[Result]:
    """A model's own result leaves out the findings that are about another candidate."""
    files, count = [source.name for source in data.sources], state.total("count")
    if not count or not state.total("weight"):
        why = "every scored label has weight 0" if count else "there are no rows, or every label is ignored"
        raise InputError(f"nothing was scored in {', '.join(files[:5])}: {why}")
    shared = {
        "batch_size": state.batch_size,
        "seconds": seconds,
        "rows_per_second": (count - resumed) / seconds,
        "resumed_rows": resumed,
        "data": files,
        "loss_options": describe_options(job.models[0].loss),
        "versions": versions(model.provider.name for model in reversed(job.models)),
    }
    for model in job.off_cpu:
        if model not in job.checked:
            message = f"{model.name} is unchecked on {model.provider.short_name}, since --no-check was given"
            report(model.finding(UNCHECKED, "unverified", message))
    results = []
    for model in job.models:
        result = Result(_figures(model, state, files) | _run_info(model, job, state))
        result.update({key: value for key, value in shared.items() if key not in result})
        _drop_what_margins_lack(result, model.gives_margins, model.index > 0 and job.models[0].gives_margins)
        results.append(result)
    for model, result in zip(job.models, results, strict=True):
        result.update(as_keys([each for each in collected() if each.model in (None, 0, model.index)]))
    return results


def _figures(model: Model, state: State, files: list[str]) -> Figures:
    """With the single numbers before the lists."""
    metrics = state.totals.metrics[model.index]
    figures = metrics.compute(files) | {key: None for keys in state.unknown.values() for key in keys}
    summary = Summary(model, figures, metrics.totals())
    report(*(finding for metric in metrics for finding in metric.findings(summary)))
    return dict(sorted(figures.items(), key=lambda figure: isinstance(figure[1], list)))


def _run_info(model: Model, job: Job, state: State) -> Figures:
    totals, baseline = state.totals, job.models[0]
    info = totals.run_info[model.index] | totals.coverage.get(model.index, Coverage()).as_keys()
    info |= {"logits": model.logits_name, "model": model.file.name, "model_bytes": model.file.size}
    if model is not baseline:
        info["baseline_model"] = baseline.file.name
        if baseline in job.off_cpu:
            info |= {f"baseline_{key}": value for key, value in totals.coverage.get(0, Coverage()).as_keys().items()}
    return info


def _drop_what_margins_lack(result: Result, of_model: bool, of_baseline: bool) -> None:
    if of_model:
        for each in (result, *result.get("per_class", ()), *result.get("worst_rows", ())):
            each.update(dict.fromkeys(each.keys() & _OF_PROBABILITIES))
    if of_model or of_baseline:
        result.update(dict.fromkeys(result.keys() & _OF_BOTH))
    if of_baseline:
        result["baseline_loss"] = None


def delivered(result: Result, strict: bool) -> Result:
    """Return the result, or raise an error that holds it if the job's findings fail it."""
    findings = collected()
    if not exit_status(findings, strict):
        return result
    wrong = [finding for finding in findings if finding.severity == "wrong"]
    error = error_for(wrong[-1]) if wrong else StrictError(result)
    error.result = result
    raise error
