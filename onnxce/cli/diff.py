from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument

from onnxce.cli.delivery import deliver
from onnxce.cli.options import Flags, Json, Model, ProviderFlags, ReportFile, text
from onnxce.cli.reading import LabelledFlags, ReadingFlags, TextFlags


@dataclass
class BatchFlags(Flags):
    title = "The batch"
    batch_size: Annotated[int | None, text("Examples in the batch (default: to suit the data).", "N")] = None
    row: Annotated[int, text("The batch's first example or window (default 0).", "N")] = 0


def run(
    *,
    model: Model,
    data: Annotated[Path, Argument(help="Arrays as for eval, text as for perplexity, or a test_data_set_N.")],
    where: ProviderFlags,
    baseline: Annotated[Path | None, text("Compare with this model, such as the float original.", "MODEL")] = None,
    baseline_provider: Annotated[str | None, text("Where the reference runs (default cpu).")] = None,
    reproducer: Annotated[Path | None, text("Write the nodes at fault here, with test data.", "DIR")] = None,
    batch: BatchFlags,
    reading: ReadingFlags,
    labelled: LabelledFlags,
    windows: TextFlags,
    report: ReportFile = None,
    json: Json = False,
) -> bool:
    """Name the first node at which a device departs from the CPU, or where a quantised model loses most."""
    from onnxce.evaluation.diff import diff

    if report is not None:
        from onnxce.reports.pages import check_report

        check_report(report, [model, data, baseline])
    job = partial(diff, model, data, where.choose(), baseline=baseline, reproducer=reproducer)
    job = partial(job, baseline_provider=where.other(baseline_provider or "cpu"), **batch.given())
    job = partial(job, **reading.given(), **labelled.given(), **windows.keywords())
    return deliver(job, json, report)
