"""Several models against one baseline on the same data, with a verdict for each."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from onnxce.data.labelled import LabelledData
from onnxce.data.spec import TableOptions, TextOptions
from onnxce.data.text import TextData
from onnxce.errors import InputError, from_keywords, real_number
from onnxce.evaluation.evaluate import evaluate_all
from onnxce.evaluation.opening import Openable, with_candidates
from onnxce.evaluation.options import Options
from onnxce.evaluation.perplexity import perplexity_of_all
from onnxce.evaluation.run import delivered
from onnxce.findings import as_keys, collected, collecting
from onnxce.models.model import ModelFile
from onnxce.results import CompareResult, Result

MAX_CANDIDATES = 64

_KEYWORDS = {"data": ("loss", *TableOptions.__annotations__), "text": tuple(TextOptions.__annotations__)}


class Gate(NamedTuple):
    """`sign` times the result's `figure` is what must not exceed the limit."""

    figure: str
    sign: int = 1
    limit_below: float = math.inf


GATES = {
    "max_kl": Gate("kl"),
    "max_accuracy_drop": Gate("accuracy_change", -1, limit_below=1),
    "max_loss_increase": Gate("loss_change"),
}


def checked_limits(**given: float | None) -> dict[str, float]:
    """A limit that nothing could exceed is refused."""
    limits = {name: real_number(name, value) for name, value in given.items() if value is not None}
    for name, limit in limits.items():
        if not 0 <= limit < math.inf:
            raise InputError(f"{name} must be a finite number of 0 or more, not {limit:g}")
        if limit >= GATES[name].limit_below:
            raise InputError(f"{name} is a fraction below 1, such as 0.01 for one point, not {limit:g}")
    return limits


def check_gates(result: Mapping[str, Any], limits: Mapping[str, float], is_wrong: bool = False) -> list[dict[str, Any]]:
    """A gate is `within_noise` if the figure's interval lies on both sides of the limit."""
    checked = []
    for name, limit in limits.items():
        figure, sign, _ = GATES[name]
        value = None if result.get(figure) is None else sign * result[figure] + 0.0
        ends = sorted(sign * end for end in result.get(f"{figure}_interval") or ())
        passed = not is_wrong and value is not None and math.isfinite(value) and value <= limit
        within_noise = bool(ends) and ends[0] <= limit < ends[1]
        checked.append({"gate": name, "limit": limit, "value": value, "passed": passed, "within_noise": within_noise})
    return checked


@collecting()
def compare(
    baseline: Openable,
    *models: Openable | Sequence[Openable],
    data: LabelledData | None = None,
    text: TextData | None = None,
    max_kl: float | None = None,
    max_accuracy_drop: float | None = None,
    max_loss_increase: float | None = None,
    **options: Any,
) -> Result:
    """Score each model beside the baseline, which runs once. The result is true when every model keeps every limit.

    Args:
        baseline: An `onnx.ModelProto` or a path. The files beside it say how the data is read.
        models: The candidates, one by one or in a list.
        data: Labelled data, as for `evaluate`.
        text: Text or token ids, as for `perplexity`.
        max_kl: The most that the mean KL from the baseline may be, in nats.
        max_accuracy_drop: The most that accuracy may fall; 0.01 is one point.
        max_loss_increase: The most that the mean loss may rise.
        options: Those of `evaluate` or of `perplexity`, but for `save_rows` and `save_predictions`.
    """
    limits = checked_limits(max_kl=max_kl, max_accuracy_drop=max_accuracy_drop, max_loss_increase=max_loss_increase)
    if (data is None) == (text is None):
        raise InputError("give either data (--data), as for eval, or text (--text), as for perplexity")
    if baseline is None:
        raise InputError("the baseline must be a model or a path, not None")
    kind, other = ("data", "text") if text is None else ("text", "data")
    for name, value in options.items():
        if name in _KEYWORDS[other] and name not in _KEYWORDS[kind]:
            raise InputError(f"{name} goes with {other} (--{other}), but {kind} was given")
        if name in ("save_rows", "save_predictions") and value is not None:
            raise InputError(f"{name} keeps the rows of one model; evaluate that one alone")
    candidates = _named(models)
    reading = {name: options.pop(name) for name in _KEYWORDS[kind] if name in options}
    chosen = from_keywords(Options, options | {"baseline": baseline})
    sources = with_candidates(baseline, candidates)
    if data is not None:
        results = evaluate_all(sources, data, reading.pop("loss", None), TableOptions(**reading), chosen)
    elif text is not None:
        results = perplexity_of_all(sources, text, TextOptions(**reading), chosen)
    return delivered(_verdict(limits, results[0], dict(zip(candidates, results[1:], strict=True))), chosen.strict)


def _named(given: Sequence[Openable | Sequence[Openable]]) -> dict[str, Openable]:
    models: list[Any] = [model for each in given for model in (each if isinstance(each, list | tuple) else [each])]
    if not 1 <= len(models) <= MAX_CANDIDATES:
        raise InputError(f"give from 1 to {MAX_CANDIDATES} models to compare with the baseline, not {len(models)}")
    named: dict[str, Openable] = {}
    for number, model in enumerate(models, 1):
        path = model.path if isinstance(model, ModelFile) else model
        name = str(path) if isinstance(path, str | os.PathLike) else f"candidate {number}"
        if name in named:
            raise InputError(f"{name} is given twice")
        named[name] = model
    return named


def _verdict(limits: dict[str, float], baseline: Result, results: dict[str, Result]) -> Result:
    """No gate passes on a device that is wrong, and a verdict says if it rests on what is unverified."""
    for name, result in results.items():
        severities = {finding["severity"] for finding in result["findings"]}
        gates = check_gates(result, limits, is_wrong="wrong" in severities)
        passed = "wrong" not in severities and all(gate["passed"] for gate in gates)
        result.update(model=name, passed=passed, verified=severities.isdisjoint(["wrong", "unverified"]), gates=gates)
    passed = all(result["passed"] for result in results.values())
    keys = as_keys(collected())
    return CompareResult(passed=passed, limits=limits, **keys, baseline=baseline, candidates=list(results.values()))
