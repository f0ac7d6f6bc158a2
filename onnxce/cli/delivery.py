"""Handing a result over. The figures come first, and neither they nor the report are lost with the other."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from onnxce.cli.terminal import show_json
from onnxce.errors import OnnxceError

if TYPE_CHECKING:
    from onnxce.evaluation.result import Result


def deliver(job: Callable[[], "Result"], show: Callable[["Result"], None], json: bool, report: Path | None) -> "Result":
    """Also the result of a job that finished, but on a device that is wrong, or without one of its files."""

    def hand_over(result: "Result") -> "Result":
        try:
            (show_json if json else show)(result)
        finally:
            if report is not None:
                from onnxce.reports.pages import write_report

                write_report(result, report)
        return result

    try:
        return hand_over(job())
    except OnnxceError as error:
        if error.result is not None:
            hand_over(error.result)
        raise
