"""What `compare` found, as rows of text, the same in the terminal and on a page."""

import math
from collections.abc import Callable, Iterator
from pathlib import PurePath

from onnxce.reports.figures import (
    Figures,
    Row,
    describe_device,
    describe_placement,
    file_size,
    first_of,
    headline,
    interval,
    number,
    percent,
    points,
    speed,
)

_LEAST_SECONDS = 0.2  # A shorter run is timed mostly while it warms up.
# For each gate: what its value is called, and how it is written.
_GATES: dict[str, tuple[str, Callable[[float], str]]] = {
    "max_kl": ("KL", lambda value: number(value, 4)),
    "max_accuracy_drop": ("accuracy drop", lambda value: f"{value * 100:#.3g} points"),
    "max_loss_increase": ("loss increase", lambda value: number(value, 4)),
}
# For each key that a result may have: the name of its line, and the line's text.
_LINES: list[tuple[str, str, Callable[[Figures], str]]] = [
    ("model_bytes", "file size", lambda result: file_size(result["model_bytes"])),
    ("rows_per_second", "{positions}/s", lambda result: ("~" if _is_brief(result) else "") + _speed(result)),
    ("perplexity", "perplexity", lambda result: number(result["perplexity"], 5)),
    ("loss", "loss", lambda result: number(result["loss"], 5)),
    ("loss_change", "  change", lambda result: _signed(result["loss_change"])),
    ("loss_change", "  95% interval", lambda result: interval(result["loss_change_interval"])),
    ("accuracy", "accuracy", lambda result: percent(result["accuracy"])),
    ("accuracy_change", "  change in points", lambda result: points(result["accuracy_change"])),
    ("accuracy_change", "  95% interval", lambda result: interval(result["accuracy_change_interval"], points)),
    ("turned_right", "  turned right", lambda result: number(result["turned_right"])),
    ("turned_wrong", "  turned wrong", lambda result: number(result["turned_wrong"])),
    ("kl", "KL", lambda result: number(result["kl"], 3)),
    ("top1_agreement", "agreement", lambda result: percent(result["top1_agreement"])),
    ("gates", "gates", lambda result: ("PASS" if result["passed"] else "FAIL") if result["gates"] else "none"),
]


def candidate_columns(result: Figures) -> tuple[Row, list[Row]]:
    """Headings and rows. A column for each model fits a terminal, where one for each figure would not."""
    baseline, models = result["baseline"], [result["baseline"], *result["candidates"]]
    positions = "tokens" if "tokens" in baseline else "rows"
    rows: list[Row] = [
        (name.format(positions=positions), *(text(each) if key in each else "" for each in models))
        for key, name, text in _LINES
        if key in models[-1]
    ]
    names = _short_names([each["model"] for each in result["candidates"]])
    return ("", "baseline", *(f"{place}: {name}" for place, name in enumerate(names, 1))), rows


def _short_names(paths: list[str]) -> list[str]:
    """What tells them apart: the file's name, or else the last folder in which they differ."""
    parts = [[path.stem, *reversed(path.parent.parts)] for path in map(PurePath, paths)]
    distinct = (names for names in zip(*parts, strict=False) if len(set(names)) == len(paths))
    return list(next((names for names in distinct if names[0] not in ("model", "onnx")), paths))


def setting_of(result: Figures) -> list[Row]:
    """The models by their numbers, and what the comparison rests on."""
    baseline, candidates = result["baseline"], result["candidates"]
    rows: list[Row] = [("baseline", baseline["model"] or "a model in memory")]
    rows += [(str(place), each["model"]) for place, each in enumerate(candidates, 1)]
    rows.append(("data", first_of(baseline["data"])))
    rows += headline(baseline, ("count", "context", "batch_size"))
    units = f"{baseline['units']:,} {baseline['unit']}" + ("s" if baseline["units"] != 1 else "")
    rows.append(("intervals", f"paired, over {units}" if baseline["units"] > 1 else f"none, from {units}"))
    if any(map(_is_brief, (baseline, *candidates))):
        rows.append(("speed", f"~ is only a hint, from under {_LEAST_SECONDS} s of running"))
    devices = list(map(_device, (baseline, *candidates)))
    if len(set(devices)) == 1:
        return [*rows, ("device", devices[0])]
    return rows + [(f"device of {place or 'baseline'}", device) for place, device in enumerate(devices)]


def _signed(change: float | None) -> str:
    return "-" if change is None or math.isnan(change) else f"{change:+.3g}"


def _is_brief(result: Figures) -> bool:
    return bool(result["seconds"] < _LEAST_SECONDS)


def _speed(result: Figures) -> str:
    return speed(result["rows_per_second"], 2 if _is_brief(result) else 3)


def _device(result: Figures) -> str:
    is_shared = len(result["placement"]) > 1
    return describe_device(result) + (f"; nodes: {describe_placement(result['placement'], False)}" if is_shared else "")


def verdict_lines(result: Figures) -> Iterator[str]:
    for each in result["candidates"]:
        gates, findings = each["gates"], each["findings"]
        shown = [gate for gate in gates if not gate["passed"]] or gates
        if any(finding["severity"] == "wrong" for finding in findings):
            yield f"FAIL {each['model']}: the device is wrong, so no gate can pass"
        elif gates:
            unverified = [finding["message"] for finding in findings if finding["severity"] == "unverified"]
            reasons = [*map(_gate, shown), *(f"unverified: {why}" for why in unverified[-1:])]
            yield f"{'PASS' if each['passed'] else 'FAIL'} {each['model']}: {'; '.join(reasons)}"
        else:
            yield f"{each['model']}: {changes(each)}"


def _gate(gate: Figures) -> str:
    name, written = _GATES[gate["gate"]]
    limit = written(gate["limit"])
    if gate["value"] is None or not abs(gate["value"]) < float("inf"):
        return f"{name} is {'missing' if gate['value'] is None else 'not finite'}, so it is not within {limit}"
    noise = ", though its interval crosses that limit" if gate["within_noise"] else ""
    return f"{name} {written(gate['value'])} is {'within' if gate['passed'] else 'above'} {limit}{noise}"


def changes(candidate: Figures) -> str:
    """What the intervals say, in words."""

    def change(figure: str) -> str:
        if (ends := candidate[f"{figure}_change_interval"]) is None:
            return f"the change in {figure} has no interval"
        if ends[0] <= 0 <= ends[1]:
            return f"the change in {figure} is within noise"
        return f"{figure} is {'higher' if ends[0] > 0 else 'lower'}"

    loss, accuracy = change("loss"), change("accuracy")
    are_noise = loss.endswith("noise") and accuracy.endswith("noise")
    return "the changes in loss and accuracy are within noise" if are_noise else f"{loss}, and {accuracy}"
