from pathlib import Path
from typing import Annotated

from typer import Option

from onnxce.cli.options import (
    Dims,
    ForProvider,
    GraphFlags,
    Json,
    Logits,
    LossFlags,
    Model,
    NoCheck,
    NoFuse,
    Output,
    Shift,
    gather_settings,
    sizes_of,
    target_flag,
    text,
)
from onnxce.cli.terminal import say, show_json
from onnxce.errors import InputError


def run(
    *,
    model: Model,
    output: Output,
    config: Annotated[Path | None, text("A TOML configuration without shape, dtype and opset.", "FILE")] = None,
    logits: Logits = None,
    shift: Shift = None,
    loss_only: Annotated[bool, Option("--loss-only", help="Drop the model's outputs, and fuse its head.")] = False,
    no_fuse: NoFuse = False,
    dim: Dims = None,
    loss: LossFlags,
    graph: GraphFlags,
    provider: ForProvider = None,
    no_check: NoCheck = False,
    json: Json = False,
) -> None:
    """Add a `label` input and a `loss` output to a model."""
    from onnxce.configuration import split_settings
    from onnxce.exporters.schedule.plan import FUSED
    from onnxce.files import check_output
    from onnxce.graph.model_files import files_of_model, read_model, write_model
    from onnxce.models.attach import HEAD_KEY, Attachment, attach_to

    chosen_loss, settings = split_settings(gather_settings(config, loss, graph))
    if fixed := sorted(settings.keys() & {"shape", "dtype", "opset"}):
        raise InputError(f"{config}: attach takes {' and '.join(fixed)} from the model; remove that from the file")
    settings |= target_flag(provider, graph.target)
    dims = sizes_of(dim)

    opened = read_model(model)
    sources = files_of_model(model, opened)
    check_output(output, [*sources, config, graph.target])
    attachment = Attachment(logits, shift, loss_only, not no_fuse, dims, not no_check, **settings)
    added, scores = attach_to(opened, chosen_loss, attachment)
    write_model(opened, output, sources)

    label = next(value for value in opened.graph.inputs if value.name == "label")
    facts = {"target": added.target.name, "lowering": added.lowering, "opset": added.opset}
    facts["head"] = opened.metadata_props[HEAD_KEY]
    if json:
        show_json({"path": str(output), **facts, "logits": scores, "fused": facts["head"] == FUSED})
    else:
        say(
            f"wrote {output}: label {added.label_dtype}{label.shape}, "
            + ", ".join(f"{key} {value}" for key, value in facts.items())
        )
