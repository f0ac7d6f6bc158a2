"""From the state at the end of a run to its result."""

from copy import deepcopy

from onnxce.errors import InputError
from onnxce.evaluation.model.cpu_reference import UNCHECKED
from onnxce.evaluation.model.model_file import BASELINE, MODEL
from onnxce.evaluation.result import Result
from onnxce.evaluation.running.job import Account
from onnxce.evaluation.running.state import State
from onnxce.evaluation.tasks.task import Task
from onnxce.findings import Finding, as_keys, collected, report
from onnxce.runtime.versions import versions

# What a model has only if its scores stand for probabilities; and what it has only if its baseline's do too.
_OF_PROBABILITIES = (
    *("loss", "loss_standard_error", "loss_standard_error_by_unit", "calibration_error", "reliability"),
    *("confidence", "score"),
)
_OF_BOTH = ("loss_change", "loss_change_interval", "kl", "kl_percentiles", "kl_histogram", "disagreements")


def conclude(task: Task, state: State, seconds: float, resumed: int) -> Result:
    """A model's own result leaves out the findings that are about another candidate."""
    setup, names, count = task.setup, [source.name for source in task.sources], state.totals.count
    if not count or not state.totals.share:
        why = "every scored label has weight 0" if count else "there are no rows, or every label is ignored"
        raise InputError(f"nothing was scored in {', '.join(names[:5])}: {why}")
    speed = {"seconds": seconds, "rows_per_second": (count - resumed) / seconds, "resumed_rows": resumed}
    shared = {
        "batch_size": state.batch_size,
        **speed,
        "data": names,
        "loss_options": setup.loss_options,
        "versions": versions(each.name for each in setup.providers),
    }
    for whose in (whose for whose in setup.off_cpu if whose not in setup.checked):
        message = f"{whose} is unchecked on {setup.provider_of(whose).short_name}, since --no-check was given"
        report(Finding(UNCHECKED, "unverified", message, setup.indices[whose]))
    results = {}
    for whose, account in zip(setup.reported, state.accounts, strict=True):
        result = _figures(task, whose, account, names)
        model, baseline = setup.named[whose], None if whose == BASELINE else setup.baseline
        result.update(account.conditions | state.coverage[setup.indices[whose]].as_keys(), logits=model.logits_name)
        if baseline and BASELINE in setup.off_cpu:
            result.update({f"baseline_{key}": each for key, each in state.coverage[0].as_keys().items()})
        result.update(model=model.file.name, model_bytes=model.file.size)
        result.update({"baseline_model": baseline.file.name} if baseline else {})
        result.update({key: value for key, value in shared.items() if key not in result})
        results[whose] = task.finish(result)
        _drop_what_margins_lack(results[whose], model.gives_margins, baseline is not None and baseline.gives_margins)
    findings = collected()
    for whose, result in results.items():
        result.update(as_keys([each for each in findings if each.model in (None, 0, setup.indices[whose])]))
    return results[MODEL] if setup.candidates is None else setup.candidates.judge(results, findings)


def _figures(task: Task, whose: str, account: Account, files: list[str]) -> Result:
    metrics = deepcopy(account.metrics)  # Its records are yet to be changed.
    figures = metrics.compute(files)
    for key in (key for metric in task.metrics(whose) for key in metric.null_if_lacking):
        figures.setdefault(key, None)
    result = Result(sorted(figures.items(), key=lambda figure: isinstance(figure[1], list)))
    of_metrics = (finding for metric in metrics for finding in metric.findings(result))
    for code, severity, message, index in (*of_metrics, *task.findings(metrics, result)):
        if whose != MODEL:
            message = whose + message.removeprefix(MODEL) if message.startswith(MODEL) else f"{whose}: {message}"
        report(Finding(code, severity, message, task.setup.indices[whose] if index is None else index))
    return result


def _drop_what_margins_lack(result: Result, of_model: bool, of_baseline: bool) -> None:
    if of_model:
        for record in (result, *result.get("per_class", ()), *result.get("worst_rows", ())):
            record.update(dict.fromkeys(record.keys() & _OF_PROBABILITIES))
    if of_model or of_baseline:
        result.update(dict.fromkeys(result.keys() & _OF_BOTH))
    if of_baseline:
        result["baseline_loss"] = None
