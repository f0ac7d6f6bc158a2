"""From the state at the end of a run to its result."""

from copy import deepcopy

from onnxce.errors import InputError, warn
from onnxce.evaluation.data.batches import NOTE
from onnxce.evaluation.model.model_file import BASELINE, MODEL
from onnxce.evaluation.result import Result
from onnxce.evaluation.running.job import Account
from onnxce.evaluation.running.state import State
from onnxce.evaluation.tasks.task import Task
from onnxce.runtime.versions import versions


def conclude(task: Task, state: State, seconds: float, resumed: int, warned: list[str]) -> Result:
    """`warned` collects the run's warnings. A model's own result leaves out those that are about another."""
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
    results, about = {}, {}
    for whose, account in zip(setup.reported, state.accounts, strict=True):
        result, messages = _figures(task, whose, account, names)
        model, baseline = setup.named[whose], None if whose == BASELINE else setup.baseline
        result.update({"device_kl": None} | account.conditions, logits=model.logits_name)
        result.update(model=model.file.name, model_bytes=model.file.size)
        result.update({"baseline_model": baseline.file.name} if baseline else {})
        result.update({key: value for key, value in shared.items() if key not in result})
        results[whose], about[whose] = task.finish(result), {*messages, *account.findings.values()}
    if setup.wants_trial and not state.has_trial:
        warn("the model is unchecked: its checkpoint was finished without a batch on the CPU; run it from the start")
    for whose, result in results.items():
        of_others = set().union(*about.values()) - about[whose]
        result["warnings"] = [message for message in warned if message not in of_others]
    return results[MODEL] if setup.candidates is None else setup.candidates.judge(results, list(warned))


def _figures(task: Task, whose: str, account: Account, files: list[str]) -> tuple[Result, list[str]]:
    metrics = deepcopy(account.metrics)  # The checkpoint is yet to be saved, without what the result adds to records.
    figures = metrics.compute(files)
    for key in (key for metric in task.metrics(whose) for key in metric.null_if_lacking):
        figures.setdefault(key, None)
    result = Result(sorted(figures.items(), key=lambda figure: isinstance(figure[1], list)))
    known = result | {"findings": [kind for kind in account.findings if not kind.startswith(NOTE)]}
    messages = [message for metric in metrics for message in metric.warnings(known)]
    if whose != MODEL:
        messages = [
            whose + each.removeprefix(MODEL) if each.startswith(MODEL) else f"{whose}: {each}" for each in messages
        ]
    for message in messages:
        warn(message)
    return result, messages
