"""The commands that hold a graph to its reference: `verify` and `diff`."""

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import onnxce
from onnxce.cli.delivery import deliver
from onnxce.cli.options import (
    Flags,
    GraphFlags,
    InputFlags,
    Json,
    LabelledFlags,
    Length,
    LossFlags,
    Model,
    ProviderFlags,
    ReadingFlags,
    ReportFile,
    TextFlags,
    gather_settings,
    text,
)
from onnxce.errors import InputError, flag_of
from onnxce.results import Outcome

_SUBJECT = "A .toml configuration, an .onnx loss graph, or a --test-data folder."


def verify(
    *,
    subject: Annotated[Path | None, Argument(metavar="[CONFIG_OR_MODEL]", help=_SUBJECT)] = None,
    data: Annotated[Path | None, text("Also check on this .npz with `input` and `label`.", "FILE")] = None,
    config: Annotated[Path | None, text("The loss that another exporter's graph should be.", "FILE")] = None,
    results: Annotated[Path | None, text("Judge the outputs that a board wrote here for test data.", "DIR")] = None,
    where: ProviderFlags,
    tensor: InputFlags,
    loss: LossFlags,
    graph: GraphFlags,
    seed: Annotated[int, text("Chooses the hard inputs.", "N")] = 0,
    report: ReportFile = None,
    json: Json = False,
) -> bool:
    """Compare a loss graph with NumPy on hard inputs. `--lowering all` tries every lowering."""
    from onnxce.configuration import Configuration
    from onnxce.exporters.export import export_configuration
    from onnxce.reports.pages import check_report
    from onnxce.runtime.providers import find_backend
    from onnxce.verification.verify import verify_lowerings

    if report is not None:
        check_report(report, [subject, data, config, graph.target])
    if results is not None:
        others = {"data": data, "config": config, "seed": seed} | where.given()
        for flag in (*filter(others.get, others), *tensor.given(), *loss.given(), *graph.given()):
            raise InputError(f"--results judges outputs that exist already, so {flag_of(flag)} means nothing")
        if subject is None or not subject.is_dir():
            raise InputError(f"--results needs the folder that export --test-data wrote, not {subject or 'nothing'}")
    provider = where.choose()
    find_backend(provider)
    every = (graph.lowering or "").strip().lower() == "all"
    model = subject if subject is not None and subject.suffix.lower() != ".toml" else None
    if model is not None:
        stated = _stated(model, config, tensor.given() | loss.given() | graph.given())
    elif config is not None:
        raise InputError("--config states the loss of an .onnx graph; give the graph as the argument")
    else:
        settings = gather_settings(subject, tensor, loss, graph) | ({"lowering": "auto"} if every else {})
        if where.provider is not None:
            settings.setdefault("target", provider.target)
        chosen, stated = Configuration.from_settings(settings), None

    def job() -> Outcome:
        if every:
            return verify_lowerings(chosen, provider, data, seed)
        if results is not None and subject is not None:
            return onnxce.verify(subject, results=results)
        return onnxce.verify(model or export_configuration(chosen), provider, config=stated, data=data, seed=seed)

    return deliver(job, json, report, str(subject or "a loss graph"))


def _stated(model: Path, config: Path | None, flags: dict[str, Any]) -> dict[str, Any] | None:
    """What the user says that a finished graph is; flags alone amend the graph's own configuration."""
    from onnxce.configuration import Configuration
    from onnxce.graph.model_files import read_model
    from onnxce.verification.verify import MAKING_KEYS

    for key in flags.keys() & MAKING_KEYS:
        raise InputError(f"--{key} chooses how a graph is made, but {model} is made already")
    if config is not None:
        return gather_settings(config) | flags
    if not flags:
        return None
    own, _ = Configuration.from_metadata(read_model(model).metadata_props)
    return (asdict(own.loss) if own else {}) | flags


@dataclass
class BatchFlags(Flags):
    title = "The batch"
    batch_size: Annotated[int | None, text("Examples in the batch (default: to suit the data).", "N")] = None
    length: Length = None
    row: Annotated[int, text("The batch's first example or window (default 0).", "N")] = 0


def diff(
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
    if report is not None:
        from onnxce.reports.pages import check_report

        check_report(report, [model, data, baseline])
    job = partial(onnxce.diff, model, data, where.choose(), baseline=baseline, reproducer=reproducer)
    job = partial(job, baseline_provider=where.other(baseline_provider or "cpu"), **batch.given())
    job = partial(job, **reading.given(), **labelled.given(), **windows.keywords())
    return deliver(job, json, report)
