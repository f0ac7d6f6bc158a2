from typing import Annotated

from typer import Argument

from onnxce.cli.options import Json
from onnxce.cli.terminal import say, show_json, show_table


def run(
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
    rows = [
        (
            target.name,
            "{}-{}".format(*target.opsets),
            "static" if target.static_shapes else "any",
            target.evidence.kind,
            target.description,
        )
        for target in targets
    ]
    show_table(["target", "opsets", "shapes", "evidence", "description"], rows)
