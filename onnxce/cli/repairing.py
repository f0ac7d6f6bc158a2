"""The command that makes a model right on its device."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument

import onnxce
from onnxce.cli.delivery import deliver
from onnxce.cli.options import (
    Flags,
    Json,
    LabelledFlags,
    Length,
    Model,
    Output,
    ProviderFlags,
    ReadingFlags,
    ReportFile,
    TextFlags,
    text,
)
from onnxce.cli.terminal import complain


@dataclass
class ShapeFlags(Flags):
    title = "The deployed shape"
    batch_size: Annotated[int | None, text("Examples in a batch (default: to suit the data).", "N")] = None
    length: Length = None


def repair(
    *,
    model: Model,
    data: Annotated[list[Path], Argument(help="Data as for eval, or text as for perplexity. It needs no labels.")],
    output: Output,
    where: ProviderFlags,
    shape: ShapeFlags,
    reading: ReadingFlags,
    labelled: LabelledFlags,
    windows: TextFlags,
    time_limit: Annotated[float | None, text("Give up after this long.", "SECONDS")] = None,
    reproducer: Annotated[Path | None, text("Where nodes that cannot be mended go, with test data.", "DIR")] = None,
    report: ReportFile = None,
    json: Json = False,
) -> bool:
    """Rewrite a model until it gives on a device what it gives on the CPU, and confirm that on unseen data."""
    if report is not None:
        from onnxce.files import check_outputs
        from onnxce.reports.pages import check_report

        check_report(report, [model, *data])
        check_outputs([report, output], [])
    job = partial(onnxce.repair, model, data, output, where.choose(), time_limit=time_limit, reproducer=reproducer)
    job = partial(job, progress=complain, **shape.given(), **reading.given(), **labelled.given(), **windows.keywords())
    return deliver(job, json, report)
