"""The commands about devices: `targets`, `providers` and `probe`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import onnxce
from onnxce.cli.options import Json, ProviderFlags
from onnxce.cli.terminal import complain, say, show_json, show_table
from onnxce.errors import InputError


def targets(
    name: Annotated[str | None, Argument(help="Print this target's profile, to read or adapt.")] = None,
    json: Json = False,
) -> None:
    """List what can be exported for."""
    from onnxce.targets import built_in_names, load_target, profile_text

    if name is not None:
        if json:
            show_json(load_target(name).model_dump())
        else:
            say(*profile_text(name).rstrip().splitlines())
        return
    targets = [load_target(name) for name in built_in_names()]
    if json:
        show_json({"targets": [target.model_dump() for target in targets]})
        return
    rows = []
    for target in targets:
        opsets, shapes = "{}-{}".format(*target.opsets), "static" if target.static_shapes else "any"
        rows.append((target.name, opsets, shapes, target.evidence.kind, target.description))
    show_table(["target", "opsets", "shapes", "evidence", "description"], rows)


def providers(json: Json = False) -> None:
    """List what can run here, and how to install the rest."""
    from onnxce.runtime.session import survey

    found = survey()
    if json:
        show_json({"providers": [provider._asdict() for provider in found]})
        return
    rows = [
        (name, "simulated" if simulated else "yes" if available else "no", target, detail)
        for name, available, simulated, target, detail in found
    ]
    show_table(["provider", "runs here", "target", "full name, or how to get it"], rows)


def probe(
    *,
    output: Annotated[Path, Option("--output", "-o", help="The .toml profile to write.")],
    where: ProviderFlags,
    json: Json = False,
) -> bool:
    """Find a device's profile by small probes, and verify loss graphs with it."""
    if where.provider is None:
        raise InputError("name the provider to probe with --provider; see `onnxce providers`")
    progress = (lambda stage: complain(f"{stage}…")) if sys.stderr.isatty() else None
    probed = onnxce.probe(where.choose(), output, progress=progress)
    if json:
        show_json({"path": str(output), **probed.to_dict()})
        return bool(probed)
    target = probed.target
    rank = f", up to rank {target.max_rank}" if target.max_rank else ""
    rows = [
        ("evidence", f"{target.evidence.kind}: {target.evidence.source}"),
        ("opsets", "{} to {}".format(*target.opsets)),
        ("types", ", ".join(target.types)),
        ("precision", target.precision),
        ("shapes", f"static{rank}" if target.static_shapes else f"any{rank}"),
    ]
    show_table(None, [*rows, *probed.findings.items(), *target.wrong_lowerings.items()])
    say("", f"wrote {output}; use it with --target {output}" if probed else f"wrote {output}, marked as failed")
    for failure in probed.failures:
        say(f"FAIL: {failure}")
    if probed:
        say("PASS: loss graphs for this profile are right on the device")
    return bool(probed)
