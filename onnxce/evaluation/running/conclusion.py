"""From the state at the end of a run to its result."""

from onnxce.checks.device import UNCHECKED
from onnxce.data.dataset import Dataset
from onnxce.errors import InputError
from onnxce.evaluation.running.job import Account, Job, baseline_of, reported
from onnxce.evaluation.running.state import State
from onnxce.findings import as_keys, collected, error_for, exit_status, report
from onnxce.loss import describe_options
from onnxce.metrics.metric import Metrics, Summary
from onnxce.models.model import Model
from onnxce.results import Result, StrictError
from onnxce.runtime.versions import versions

# What a model has only if its scores stand for probabilities; and what it has only if its baseline's do too.
_OF_PROBABILITIES = (
    *("loss", "loss_standard_error", "loss_standard_error_by_unit", "calibration_error", "reliability"),
    *("confidence", "score"),
)
_OF_BOTH = ("loss_change", "loss_change_interval", "kl", "kl_percentiles", "kl_histogram", "disagreements")


def conclude(
    job: Job, data: Dataset, state: State, seconds: float, resumed: int, wanted: list[Metrics]
) -> list[Result]:
    """A model's own result leaves out the findings that are about another candidate."""
    names, count, models = [source.name for source in data.sources], state.totals.count, reported(job.models)
    if not count or not state.totals.share:
        why = "every scored label has weight 0" if count else "there are no rows, or every label is ignored"
        raise InputError(f"nothing was scored in {', '.join(names[:5])}: {why}")
    speed = {"seconds": seconds, "rows_per_second": (count - resumed) / seconds, "resumed_rows": resumed}
    shared = {
        "batch_size": state.batch_size,
        **speed,
        "data": names,
        "loss_options": describe_options(models[0].loss),
        "versions": versions(model.provider.name for model in reversed(job.models)),
    }
    for model in (model for model in job.off_cpu if model not in job.checked):
        message = f"{model.name} is unchecked on {model.provider.short_name}, since --no-check was given"
        report(model.finding(UNCHECKED, "unverified", message))
    results = []
    for model, account, metrics in zip(models, state.accounts, wanted, strict=True):
        baseline = baseline_of(model, job.models)
        result = _figures(model, metrics, account, names)
        result.update(account.conditions | state.coverage[model.index].as_keys(), logits=model.logits_name)
        if baseline in job.off_cpu:
            result.update({f"baseline_{key}": each for key, each in state.coverage[0].as_keys().items()})
        result.update(model=model.file.name, model_bytes=model.file.size)
        result.update({"baseline_model": baseline.file.name} if baseline else {})
        result.update({key: value for key, value in shared.items() if key not in result})
        results.append(result)
        _drop_what_margins_lack(results[-1], model.gives_margins, baseline is not None and baseline.gives_margins)
    findings = collected()
    for model, result in zip(models, results, strict=True):
        result.update(as_keys([each for each in findings if each.model in (None, 0, model.index)]))
    return results


def delivered(result: Result, strict: bool) -> Result:
    """Return the result, or raise an error that holds it if the job's findings fail it."""
    findings = collected()
    if not exit_status(findings, strict):
        return result
    wrong = [finding for finding in findings if finding.severity == "wrong"]
    error = error_for(wrong[-1]) if wrong else StrictError(result)
    error.result = result
    raise error


def _figures(model: Model, wanted: Metrics, account: Account, files: list[str]) -> Result:
    figures = account.metrics.compute(files)
    for key in (key for metric in wanted for key in metric.null_if_lacking):
        figures.setdefault(key, None)
    if any(metric.name == "per_label" for metric in wanted) and "per_label" not in figures:
        figures.update(macro_f1=None, mean_iou=None)
    summary = Summary(model, figures, account.metrics.totals())
    for finding in (finding for metric in account.metrics for finding in metric.findings(summary)):
        if finding.code == "input_kind" and finding.model is None:
            finding = model.finding(
                finding.code, finding.severity, model.name + finding.message.removeprefix("the model")
            )
        report(finding)
    return Result(sorted(figures.items(), key=lambda figure: isinstance(figure[1], list)))


def _drop_what_margins_lack(result: Result, of_model: bool, of_baseline: bool) -> None:
    if of_model:
        for record in (result, *result.get("per_class", ()), *result.get("worst_rows", ())):
            record.update(dict.fromkeys(record.keys() & _OF_PROBABILITIES))
    if of_model or of_baseline:
        result.update(dict.fromkeys(result.keys() & _OF_BOTH))
    if of_baseline:
        result["baseline_loss"] = None
