"""From the state at the end of a run to its results."""

from onnxce.checks.device import UNCHECKED, Coverage
from onnxce.data.dataset import Dataset
from onnxce.errors import InputError
from onnxce.evaluation.job import Job, State
from onnxce.findings import as_keys, collected, error_for, exit_status, report
from onnxce.loss import describe_options
from onnxce.metrics.metric import Figures, Summary
from onnxce.models.model import Model
from onnxce.results import Result, StrictError
from onnxce.runtime.versions import versions

# What a model has only if its scores stand for probabilities; and what it has only if its baseline's do too.
_OF_PROBABILITIES = (
    *("loss", "loss_standard_error", "loss_standard_error_by_unit", "calibration_error", "reliability"),
    *("confidence", "score"),
)
_OF_BOTH = ("loss_change", "loss_change_interval", "kl", "kl_percentiles", "kl_histogram", "disagreements")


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
        for record in (result, *result.get("per_class", ()), *result.get("worst_rows", ())):
            record.update(dict.fromkeys(record.keys() & _OF_PROBABILITIES))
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
