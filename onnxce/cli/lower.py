from typing import Annotated

from onnxce.cli.options import Dims, ForProvider, Json, Model, Output, TargetName, sizes_of, target_flag, text
from onnxce.cli.terminal import say, show_json, show_table


def run(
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
    from onnxce.graph.builder import dtype_of
    from onnxce.graph.model_files import files_of_model, opset_of, write_model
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
    say(f"wrote {output}: target {device.name}, opset {opset_of(opened)}" + ", nothing to replace" * (not replaced))
    if replaced:
        rows = [(" + ".join(each["operators"]), each["node"], each["shape"]) for each in replaced]
        show_table(("replaced", "node", "input shape"), rows)
    for name, dtype in inputs.items():
        say(f"the input {name!r} is now {dtype}")
