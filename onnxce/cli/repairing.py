"""The command that makes a model right on its device, or near its float original."""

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
    Logits,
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


@dataclass
class BaselineFlags(Flags):
    title = "A quantised model"
    baseline: Annotated[Path | None, text("Its float original. Tensors are raised until it is near that.", "MODEL")] = (
        None
    )
    max_kl: Annotated[float | None, text("The most that the mean KL may be, in nats (default 0.01).", "X")] = None
    logits: Logits = None
    axis: Annotated[int | None, text("The axis of the scores that has the classes (default -1).", "N")] = None
    binary: Annotated[bool | None, text("Every score is a yes or no of its own, as before a sigmoid.")] = None


def repair(
    *,
    model: Model,
    data: Annotated[list[Path], Argument(help="Data as for eval, or text as for perplexity. It needs no labels.")],
    output: Output,
    where: ProviderFlags,
    quantised: BaselineFlags,
    shape: ShapeFlags,
    reading: ReadingFlags,
    labelled: LabelledFlags,
    windows: TextFlags,
    time_limit: Annotated[float | None, text("Give up after this long.", "SECONDS")] = None,
    reproducer: Annotated[Path | None, text("Where nodes that cannot be mended go, with test data.", "DIR")] = None,
    report: ReportFile = None,
    json: Json = False,
) -> bool:
    """Make a model right on a device, or a quantised one near its baseline, and confirm that on unseen data."""
    if report is not None:
        from onnxce.files import check_outputs
        from onnxce.reports.pages import check_report

        check_report(report, [model, quantised.baseline, *data])
        check_outputs([report, output], [])
    job = partial(onnxce.repair, model, data, output, where.choose(), time_limit=time_limit, reproducer=reproducer)
    job = partial(job, progress=complain, **shape.given(), **reading.given(), **labelled.given(), **windows.keywords())
    return deliver(partial(job, **quantised.given()), json, report)
