"""One self-contained HTML page for a verification, an evaluation or a diff. Its size does not grow with the data."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxce.errors import InputError, import_extra
from onnxce.files import PathLike, check_output, write_atomically
from onnxce.reports import charts, differences, figures
from onnxce.reports.classes import class_tables, example_in, name_in, place_in
from onnxce.reports.figures import Row, number, percent
from onnxce.verification.lowerings import Trial, all_right, reports_of
from onnxce.verification.report import Report

_MOST_CLASSES, _WIDEST_MATRIX = 100, 20
_MOST_PASSAGES = 10
_MOST_TENSORS = 5000
_LONGEST_TOKEN = 200


@dataclass(frozen=True)
class _Section:
    title: str
    note: str = ""
    chart: str = ""
    headings: Sequence[str] = ()
    rows: Sequence[Row] = ()
    passages: Sequence[Mapping[str, Any]] = ()


def check_report(path: PathLike, inputs: Sequence[PathLike | None]) -> None:
    """Refuse now what would fail after the work is done."""
    if check_output(path, inputs).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"a report is a web page, so its name must end in .html, not {path}")
    for module in ("jinja2", "matplotlib"):
        import_extra(module, "report")


def write_report(result: Report | Mapping[str, Any], path: PathLike, subject: str = "") -> None:
    """Write what `verify`, `evaluate`, `perplexity` or `diff` returned as an HTML page about `subject`."""
    check_report(path, [])
    if isinstance(result, Report):
        write_verification([Trial.of(result)], path, subject)
        return
    if "tensors" in result:
        _write(path, f"Diff {'passed' if result['agrees'] else 'FAILED'}", subject, _difference(result))
        return
    sections = [*_warnings(result), _Section("Figures", rows=figures.headline(result))]
    shown = [key for key in _SECTIONS if key in result and _BETTER_SHOWN_BY.get(key) not in result]
    sections += [_SECTIONS[key](result[key]) for key in shown if key == "reliability"]
    for title, note, headings, rows in class_tables(result, _MOST_CLASSES, _WIDEST_MATRIX):
        sections.append(_Section(title, note and f"{note[0].upper()}{note[1:]}.", "", headings, rows))
    sections += [_SECTIONS[key](result[key]) for key in shown if key != "reliability"]
    _write(path, "Perplexity" if "perplexity" in result else "Evaluation", subject, sections)


def write_verification(trials: Sequence[Trial], path: PathLike, subject: str) -> None:
    reports = reports_of(trials)
    sections = [_Section("Lowerings", headings=figures.TRIAL_HEADINGS, rows=figures.trial_rows(trials))]
    if reports:
        note = f"Held to the {next(iter(reports.values())).tolerance_note}."
        sections.append(_Section("Error against tolerance", note, charts.errors_by_family(reports)))
    for lowering, report in reports.items():
        sections.append(_Section(lowering, report.verdict, "", figures.CHECK_HEADINGS, figures.check_rows(report)))
    _write(path, f"Verification {'passed' if all_right(trials) else 'FAILED'}", subject, sections)


def _difference(result: Mapping[str, Any]) -> list[_Section]:
    tensors, first = result["tensors"], result["first"] or {}
    blamed = next((place for place, each in enumerate(tensors) if each["tensor"] == first.get("tensor")), None)
    meaning = "A tensor's own error leaves out what it inherits from earlier ones."
    note = f"The {_MOST_TENSORS:,} of highest own error, of {len(tensors):,}." * (len(tensors) > _MOST_TENSORS)
    rows = differences.tensor_rows(differences.lossiest(tensors, _MOST_TENSORS))
    return [
        *_warnings(result),
        _Section("Findings", rows=differences.findings(result)),
        _Section("Error along the graph", meaning, charts.error_along_graph(tensors, blamed)),
        _Section("Tensors", note, "", differences.TENSOR_HEADINGS, rows),
    ]


def _warnings(result: Mapping[str, Any]) -> list[_Section]:
    rows = [("warning", message) for message in result.get("warnings", ())]
    return [_Section("Warnings", rows=rows)] if rows else []


_DISAGREE = "Where the models disagree most"
_OVERLAP = "Where windows overlap, only a sequence's first window scores the early positions."
# For each key that a result may have, the section that shows its value.
_SECTIONS: dict[str, Callable[[Any], _Section]] = {
    "reliability": lambda bins: _Section("Reliability", "Rows in bins of confidence.", charts.reliability(bins)),
    "worst_rows": lambda records: _rows("Worst rows", records, with_kl=False),
    "loss_by_position": lambda bins: _Section("Loss by position", _OVERLAP, charts.loss_by_position(bins)),
    "hardest_passages": lambda records: _passages("Hardest passages", records, "loss"),
    "kl_histogram": lambda bins: _Section("Distribution of KL", chart=charts.kl_distribution(bins)),
    "disagreements": lambda records: _rows(_DISAGREE, records, with_kl=True),
    "disagreeing_passages": lambda records: _passages(_DISAGREE, records, "KL"),
}
_BETTER_SHOWN_BY = {
    "reliability": "loss_by_position",
    "worst_rows": "hardest_passages",
    "disagreements": "disagreeing_passages",
}


def _rows(title: str, records: Sequence[Mapping[str, Any]], with_kl: bool) -> _Section:
    has_examples = any(map(example_in, records))
    headings = (
        "file",
        "row",
        *["example"] * has_examples,
        "label",
        "predicted",
        "confidence",
        "loss",
        *("baseline predicted", "KL") * with_kl,
    )
    rows = [
        (
            record["file"],
            place_in(record),
            *[example_in(record)] * has_examples,
            name_in(record, "label"),
            name_in(record, "prediction"),
            percent(record["confidence"]),
            number(record["loss"], 4),
            *((name_in(record, "baseline_prediction"), number(record["score"], 4)) if with_kl else ()),
        )
        for record in records
    ]
    return _Section(title, headings=headings, rows=rows)


def _passages(title: str, records: Sequence[Mapping[str, Any]], measure: str) -> _Section:
    records = records[:_MOST_PASSAGES]
    darkest = max((value for record in records for value in record["values"] if math.isfinite(value)), default=0) or 1
    passages = [
        {
            "caption": f"{record['file']}, from token {record['position'][0]:,}"
            + (f" of row {record['row']:,}" if record["row"] else "")
            + f": mean {measure} {number(record['score'], 3)}",
            "tokens": [
                (
                    text[:_LONGEST_TOKEN],
                    f"{0.75 * min(max(value / darkest, 0), 1):.2f}",
                    f"{measure} {number(value, 3)}",
                )
                for text, value in zip(record["text"], record["values"], strict=True)
            ],
        }
        for record in records
    ]
    note = f"Each token is shaded by its {measure}, from 0 to {number(darkest, 3)}; point at one for its value."
    return _Section(title, note, passages=passages)


def _write(path: PathLike, title: str, subject: str, sections: Sequence[_Section]) -> None:
    environment = import_extra("jinja2", "report").Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    write_atomically(path, template.render(title=title, subject=subject, sections=sections).encode(errors="replace"))
