import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from onnxce.cli.options import Json, ProviderFlags
from onnxce.cli.terminal import complain, say, show_json, show_table
from onnxce.errors import InputError


def run(
    *,
    output: Annotated[Path, Option("--output", "-o", help="The .toml profile to write.")],
    where: ProviderFlags,
    json: Json = False,
) -> bool:
    """Find a device's profile by small trials, and verify loss graphs with it."""
    from onnxce.probing.probe import probe

    if where.provider is None:
        raise InputError("name the provider to probe with --provider; see `onnxce providers`")
    probed = probe(
        where.choose(), output, progress=lambda stage: complain(f"{stage}…") if sys.stderr.isatty() else None
    )
    if json:
        show_json({"path": str(output), **probed.to_dict()})
        return bool(probed)
    target = probed.target
    rows = [
        ("evidence", f"{target.evidence.kind}: {target.evidence.source}"),
        ("opsets", "{} to {}".format(*target.opsets)),
        ("types", ", ".join(target.types)),
        ("precision", target.precision),
        (
            "shapes",
            ("static" if target.static_shapes else "any") + f", up to rank {target.max_rank}" * bool(target.max_rank),
        ),
    ]
    show_table(None, [*rows, *probed.findings.items(), *target.wrong_lowerings.items()])
    say("", f"wrote {output}; use it with --target {output}" if probed else f"wrote {output}, marked as failed")
    for failure in probed.failures:
        say(f"FAIL: {failure}")
    if probed:
        say("PASS: loss graphs for this profile are right on the device")
    return bool(probed)
