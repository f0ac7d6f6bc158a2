from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from onnxce.cli.delivery import deliver
from onnxce.cli.options import (
    GraphFlags,
    InputFlags,
    Json,
    LossFlags,
    ProviderFlags,
    ReportFile,
    gather_settings,
    text,
)
from onnxce.errors import InputError, flag_of
from onnxce.results import Outcome


def run(
    *,
    subject: Annotated[
        Path | None,
        typer.Argument(
            metavar="[CONFIG_OR_MODEL]", help="A .toml configuration, an .onnx loss graph, or a --test-data folder."
        ),
    ] = None,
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
    from onnxce.verification.verify import verify, verify_lowerings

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
            return verify(subject, results=results)
        return verify(model or export_configuration(chosen), provider, config=stated, data=data, seed=seed)

    return deliver(job, json, report, str(subject or "a loss graph"))


def _stated(model: Path, config: Path | None, flags: dict[str, Any]) -> dict[str, Any] | None:
    """What the user says that a finished graph is; flags alone amend the graph's own configuration."""
    from onnxce.configuration import Configuration
    from onnxce.graph.model_files import read_model
    from onnxce.verification.stated import MAKING_KEYS

    for key in flags.keys() & MAKING_KEYS:
        raise InputError(f"--{key} chooses how a graph is made, but {model} is made already")
    if config is not None:
        return gather_settings(config) | flags
    if not flags:
        return None
    own, _ = Configuration.from_metadata(read_model(model).metadata_props)
    return (asdict(own.loss) if own else {}) | flags
