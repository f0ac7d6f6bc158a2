"""Showing a result of any kind. The figures come first, and neither they nor the report are lost with the other."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxce.cli.terminal import say, show_json, show_table
from onnxce.errors import OnnxceError
from onnxce.reports import candidates, classes, figures, repairs
from onnxce.results import Outcome, Result

if TYPE_CHECKING:
    from onnxce.verification.report import Lowerings, Report

_MOST_CLASSES, _WIDEST_MATRIX, _WORST_ROWS, _MOST_TENSORS = 20, 12, 5, 10


def deliver(job: Callable[[], Outcome], json: bool, report: Path | None, subject: str = "") -> bool:
    """Gives the verdict. A job that finished has a result even if its device is wrong, or one of its files is lost."""

    def hand_over(result: Outcome) -> None:
        try:
            if json:
                show_json(result.to_dict())
            else:
                _SHOWN[result.kind](result)
        finally:
            if report is not None:
                from onnxce.reports.pages import write_report

                write_report(result, report, subject)

    try:
        result = job()
    except OnnxceError as error:
        if error.result is not None:
            hand_over(error.result)
        raise
    hand_over(result)
    return bool(result)


def _verification(report: "Report") -> None:
    show_table(figures.CHECK_HEADINGS, figures.check_rows(report))
    say()
    if report.lowering:
        say(f"graph: {report.dtype}, target {report.target}, lowering {report.lowering}")
    if report.placement:
        say(f"nodes: {figures.describe_placement(report.placement, report.simulated)}")
    say(f"device: {report.device or report.provider}")
    say(f"held to the {report.tolerance_note}")
    if report.advice:
        say(report.advice)
    say(report.verdict)


def _lowerings(result: "Lowerings") -> None:
    show_table(figures.ATTEMPT_HEADINGS, figures.attempt_rows(result))
    if loaded := list(result.reports.values()):
        say("", f"held to the {loaded[0].tolerance_note}")


def _evaluation(result: Result) -> None:
    show_table(None, figures.headline(result))
    by_class = classes.class_tables(result, _MOST_CLASSES, _WIDEST_MATRIX)
    for table in (*by_class, *classes.worst_examples(result, _WORST_ROWS)):
        say()
        if table.note:
            say(table.note)
        if table.rows:
            show_table(table.headings, table.rows)


def _comparison(result: Result) -> None:
    show_table(*candidates.candidate_columns(result))
    say()
    show_table(None, candidates.setting_of(result))
    say("", *candidates.verdict_lines(result))


def _difference(result: Result) -> None:
    tensors = result["tensors"]
    if len(tensors) > _MOST_TENSORS:
        say(f"the {_MOST_TENSORS} tensors of highest own error; --json has all {len(tensors):,}")
    show_table(figures.TENSOR_HEADINGS, figures.tensor_rows(figures.lossiest(tensors, _MOST_TENSORS)))
    say()
    show_table(None, figures.diagnosis_rows(result))


def _repair(result: Result) -> None:
    for headings, rows in repairs.tables(result, most_tensors=3).values():
        if rows:
            show_table(headings, rows)
            say()
    show_table(None, repairs.summary(result))


_SHOWN: dict[str, Callable[[Any], None]] = {
    "verification": _verification,
    "lowerings": _lowerings,
    "evaluation": _evaluation,
    "comparison": _comparison,
    "difference": _difference,
    "repair": _repair,
}
