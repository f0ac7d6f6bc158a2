"""One self-contained HTML page for each kind of result. Its size does not grow with the data."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from onnxce.errors import InputError, InputTypeError, import_extra
from onnxce.files import PathLike, check_output, write_atomically
from onnxce.reports import candidates, charts, figures, repairs, sections
from onnxce.reports.figures import Figures, Row, first_of
from onnxce.reports.sections import Section
from onnxce.results import Outcome
from onnxce.runtime.engine import versions
from onnxce.verification.report import Attempt, Lowerings, Report

_MOST_TENSORS, _MOST_FILES, _DISAGREEMENTS_A_CANDIDATE = 5000, 200, 5


class _Page(NamedTuple):
    title: str
    subject: str
    verdict: Sequence[str]
    warnings: Sequence[str]
    sections: Sequence[Section]


def check_report(path: PathLike, inputs: Sequence[PathLike | None]) -> None:
    """Refuse now what would fail after the work is done."""
    if check_output(path, inputs).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"a report is a web page, so its name must end in .html, not {path}")
    for module in ("jinja2", "matplotlib"):
        import_extra(module, "report")


def write_report(result: Outcome, path: PathLike, subject: str = "") -> None:
    """Write what `verify`, `evaluate`, `perplexity`, `compare`, `diff` or `repair` returned as an HTML page."""
    check_report(path, [])
    if not hasattr(result, "kind"):
        raise InputTypeError(f"a report needs the result as onnxce returned it, not a {type(result).__name__}")
    page = _PAGES[result.kind](result)
    environment = import_extra("jinja2", "report").Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    html = template.render(page=page._replace(subject=subject or page.subject))
    write_atomically(path, html.encode(errors="replace"))


def _verification(report: Report) -> _Page:
    return _lowerings(Lowerings([Attempt(report.lowering or "graph", report)]))


def _lowerings(result: Lowerings) -> _Page:
    reports = result.reports
    parts = [Section("Lowerings", headings=figures.ATTEMPT_HEADINGS, rows=figures.attempt_rows(result))]
    if (first := next(iter(reports.values()), None)) is not None:
        facts: list[Row] = [("graph", f"{first.dtype}, for target {first.target}" if first.target else first.dtype)]
        if first.shape:
            facts += [("shape", str(first.shape)), ("loss options", first.loss_options or "the defaults")]
        facts.append(("data", f"seeded hard inputs, and {first.data}" if first.data else "seeded hard inputs"))
        facts += [("provider", first.provider), ("device", first.device or "-")]
        facts.append(("versions", _listed(versions([first.provider]))))
        parts.append(Section("What ran", rows=facts))
        note = f"Held to the {first.tolerance_note}."
        parts.append(Section("Error against tolerance", note, [charts.errors_by_family(reports)]))
    verdict = []
    for lowering, report in reports.items():
        parts.append(Section(lowering, headings=figures.CHECK_HEADINGS, rows=figures.check_rows(report), judges=True))
        verdict.append(f"{report.verdict}, with lowering {lowering}" if len(result.attempts) > 1 else report.verdict)
    advice = list(dict.fromkeys(filter(None, (report.advice for report in reports.values()))))
    return _Page(f"Verification {_outcome(bool(result))}", "", verdict, advice, parts)


def _evaluation(result: Figures) -> _Page:
    summary = figures.headline(result, ("perplexity", "loss", "accuracy"))
    verdict = ["; ".join(" ".join(row) for row in summary)]
    if result.get("accuracy_change") is not None:
        verdict.append(f"Against {result['baseline_model'] or 'the baseline'}, {candidates.changes(result)}")
    figures_shown = figures.headline(result, figures.FIGURES)
    parts = [Section("Figures", rows=figures_shown), _what_ran(result, figures.headline(result, figures.RUN_INFO))]
    title = "Perplexity" if "perplexity" in result else "Evaluation"
    return _Page(title, _subject(result), verdict, result["warnings"], [*parts, *sections.details(result)])


def _comparison(result: Figures) -> _Page:
    baseline, (headings, rows) = result["baseline"], candidates.candidate_columns(result)
    note = "Each candidate by its number, with the 95% interval of its change from the baseline."
    facts = [row for row in candidates.setting_of(result) if row[0] != "data"]
    against_size = [charts.quality_against_size(result, each) for each in ("loss", "accuracy")]
    parts = [
        Section("Candidates", headings=headings, rows=rows, judges=True),
        Section("Quality against size", note, against_size),
        Section("What ran", rows=[*facts, ("provider", _providers(result)), *_data_and_versions(baseline)]),
    ]
    for each in result["candidates"]:
        parts += sections.disagreements(f"Where {each['model']} disagrees most", each, _DISAGREEMENTS_A_CANDIDATE)
        confusions = (part for part in sections.classes(each) if part.title == "Confusion")
        parts += [replace(part, title=f"Confusion of {each['model']}") for part in confusions]
    title = f"Comparison {_outcome(result['passed'])}" if result["limits"] else "Comparison"
    subject = f"against {baseline['model'] or 'a model in memory'}, on {first_of(baseline['data'])}"
    return _Page(title, subject, list(candidates.verdict_lines(result)), result["warnings"], parts)


def _providers(result: Figures) -> str:
    theirs, ours = result["baseline"]["provider"], result["candidates"][0]["provider"]
    return str(ours if ours == theirs else f"{ours}, and {theirs} for the baseline")


def _difference(result: Figures) -> _Page:
    tensors, first = result["tensors"], result["first"] or {}
    blamed = next((place for place, each in enumerate(tensors) if each["tensor"] == first.get("tensor")), None)
    meaning = "A tensor's own error leaves out what it inherits from earlier ones."
    note = f"The {_MOST_TENSORS:,} of highest own error, of {len(tensors):,}." if len(tensors) > _MOST_TENSORS else ""
    rows = figures.tensor_rows(figures.lossiest(tensors, _MOST_TENSORS))
    *findings, (_, verdict) = figures.diagnosis_rows(result)
    parts = [
        Section("Findings", rows=findings),
        _what_ran(result, []),
        Section("Error along the graph", meaning, [charts.error_along_graph(tensors, blamed)]),
        Section("Tensors", note, (), figures.TENSOR_HEADINGS, rows),
    ]
    return _Page(f"Diff {_outcome(result['agrees'])}", _subject(result), [verdict], result["warnings"], parts)


def _repair(result: Figures) -> _Page:
    *rows, (_, verdict) = repairs.summary(result)
    parts = [Section(title, "", (), *table) for title, table in repairs.tables(result).items() if table[1]]
    parts.append(Section("Figures", rows=rows))
    if result.get("mixes"):
        note = "Each model that was measured. A group is quantised alone, with all other tensors in float."
        parts.append(Section("KL against size", note, [charts.kl_against_size(result)]))
    parts.append(_what_ran(result, []))
    return _Page(f"Repair {_outcome(result['passed'])}", _subject(result), [verdict], result["warnings"], parts)


def _what_ran(result: Figures, run_info: Sequence[Row]) -> Section:
    models = {"model": "model", "baseline_model": "baseline"}
    rows: list[Row] = [(name, result[key] or "a model in memory") for key, name in models.items() if key in result]
    providers = {"provider": "provider", "baseline_provider": "baseline's provider"}
    rows += [(name, result[key]) for key, name in providers.items() if key in result]
    return Section("What ran", rows=[*rows, *run_info, *_data_and_versions(result)])


def _data_and_versions(result: Figures) -> list[Row]:
    rows: list[Row] = [("loss options", result["loss_options"])] if result.get("loss_options") else []
    return [*rows, ("data", first_of(result["data"], _MOST_FILES)), ("versions", _listed(result["versions"]))]


def _listed(by_package: Figures) -> str:
    return ", ".join(f"{package} {version}" for package, version in by_package.items())


def _subject(result: Figures) -> str:
    return f"{result['model'] or 'a model in memory'}, on {first_of(result['data'])}"


def _outcome(passed: bool) -> str:
    return "passed" if passed else "FAILED"


_PAGES: dict[str, Callable[[Any], _Page]] = {
    "verification": _verification,
    "lowerings": _lowerings,
    "evaluation": _evaluation,
    "comparison": _comparison,
    "difference": _difference,
    "repair": _repair,
}
