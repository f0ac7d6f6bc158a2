"""The commands that write a graph: `export`, `attach` and `lower`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxce.cli.options import (
    Dims,
    ForProvider,
    GraphFlags,
    InputFlags,
    Json,
    Logits,
    LossFlags,
    Model,
    NoCheck,
    NoFuse,
    Output,
    Shift,
    TargetName,
    gather_settings,
    sizes_of,
    target_flag,
    text,
)
from onnxce.cli.terminal import say, show_json, show_table
from onnxce.errors import InputError


def export(
    *,
    config: Annotated[Path | None, Argument(help="A TOML configuration; flags override it.")] = None,
    output: Output,
    tensor: InputFlags,
    loss: LossFlags,
    graph: GraphFlags,
    provider: ForProvider = None,
    test_data: Annotated[Path | None, text("Also write hard inputs and expected outputs here.", "DIR")] = None,
    no_check: NoCheck = False,
    json: Json = False,
) -> None:
    """Write a loss graph."""
    from onnxce.configuration import Configuration
    from onnxce.exporters.export import export_configuration, report_known_faults
    from onnxce.exporters.softmax import lowering_of
    from onnxce.files import check_output, write_atomically
    from onnxce.verification.board import check_beside_test_data, write_test_data

    settings = gather_settings(config, tensor, loss, graph)
    settings |= target_flag(provider, graph.target)
    chosen = Configuration.from_settings(settings)
    if test_data is None or test_data.exists() or output.parent != test_data:
        check_output(output, [config, graph.target])
    if test_data is not None:
        check_beside_test_data(output, test_data)
    model = export_configuration(chosen)
    report_known_faults(chosen, check=not no_check)
    sets = None if test_data is None else write_test_data(model, chosen, test_data)
    write_atomically(output, model.SerializeToString())

    facts = {"target": chosen.target.name, "lowering": lowering_of(chosen), "opset": chosen.opset}
    if json:
        show_json({"path": str(output), **facts, "nodes": len(model.graph.node), "test_data_sets": sets})
        return
    say(f"wrote {output}: {_listed(facts)}")
    if sets is not None:
        say(f"wrote {sets} test data sets to {test_data}")


def attach(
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
        say(f"wrote {output}: label {added.label_dtype}{label.shape}, {_listed(facts)}")


def lower(
    *,
    model: Model,
    output: Output,
    target: TargetName = None,
    provider: ForProvider = None,
    dim: Dims = None,
    label_dtype: Annotated[str | None, text("int32 or int64 (default: as it is, if the target has it).")] = None,
    json: Json = False,
) -> None:
    """Replace a model's own loss and softmax nodes for a target."""
    from onnxce.files import check_output
    from onnxce.graph.builder import dtype_of, opset_of
    from onnxce.graph.model_files import files_of_model, write_model
    from onnxce.rewrites.lower import lower_opened, open_to_lower
    from onnxce.targets import load_target

    device = load_target(target_flag(provider, target).get("target", "onnx" if target is None else target))
    dims, opened = sizes_of(dim), open_to_lower(model, device)
    sources = files_of_model(model, opened)
    check_output(output, [*sources, target])
    opened, replaced, retyped = lower_opened(opened, device, dims, label_dtype)
    write_model(opened, output, sources)

    inputs = {value.name: dtype_of(value) for value in opened.graph.inputs if value.name in retyped}
    if json:
        facts = {"target": device.name, "opset": opset_of(opened), "replaced": replaced, "retyped_inputs": inputs}
        show_json({"path": str(output), **facts})
        return
    say(f"wrote {output}: target {device.name}, opset {opset_of(opened)}{'' if replaced else ', nothing to replace'}")
    if replaced:
        rows = [(" + ".join(each["operators"]), each["node"], each["shape"]) for each in replaced]
        show_table(("replaced", "node", "input shape"), rows)
    for name, dtype in inputs.items():
        say(f"the input {name!r} is now {dtype}")


def _listed(facts: Mapping[str, object]) -> str:
    return ", ".join(f"{key} {value}" for key, value in facts.items())
