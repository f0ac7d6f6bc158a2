"""`torch.onnx.export`, with the module's losses lowered by onnxce.

The exporter writes a marker for each loss, with all of its options. `lower` then replaces the markers.
"""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
from onnx.defs import OpSchema

from onnxce.errors import InputError, UnsupportedError, import_extra
from onnxce.files import PathLike, check_output, writing_temporary
from onnxce.rewrites.losses import MARKER, MARKER_DOMAIN
from onnxce.rewrites.lower import lower
from onnxce.targets import Target, TargetLike, load_target

__all__ = ["export"]

_REDUCTIONS = ("none", "mean", "sum")  # As PyTorch numbers them.
_MEAN = _REDUCTIONS.index("mean")


def export(
    module: Any,
    args: Any = (),
    output: PathLike | None = None,
    target: TargetLike = "onnx",
    *,
    dims: Mapping[str, int] | None = None,
    label_dtype: Any = None,
    **torch_onnx_options: Any,
) -> onnx.ModelProto:
    """Export a module whose `forward` computes a loss, with every option of that loss kept.

    Args:
        module: A `torch.nn.Module`, or whatever else `torch.onnx.export` takes.
        args: Example inputs.
        output: Where to save the model.
        target: A target's name, the path of a profile, or a `Target`.
        dims, label_dtype: As for `lower`.
        torch_onnx_options: Passed on, such as `kwargs`, `input_names`, `dynamic_shapes` and `opset_version`.
    """
    torch, device = import_extra("torch", "torch"), load_target(target)
    options: dict[str, Any] = {"dynamo": True, "verbose": False, "external_data": False} | torch_onnx_options
    refused = {
        "dynamo=False drops a loss's options before onnxce sees them": not options["dynamo"],
        "verify=True would run the model before its losses are lowered": options.get("verify"),
        "f is called output here": "f" in options,
        "external_data=True needs an output": options["external_data"] and output is None,
    }
    if reason := next(filter(refused.get, refused), None):
        raise InputError(reason)
    if output is not None:
        check_output(output, [None if isinstance(target, Target) else target])
    ours = {getattr(torch.ops.aten, name).default: function for name, function in _TRANSLATIONS.items()}
    options["custom_translation_table"] = ours | (options.get("custom_translation_table") or {})
    # PyTorch's optimiser takes `p + 1e-8` for `p`, so by default constants are folded and nothing is rewritten.
    program = torch.onnx.export(module, args, **{"optimize": False} | options)
    asked, made = options.get("opset_version"), program.model.opset_imports[""]
    if asked not in (None, made):  # It only logs that its conversion failed.
        raise UnsupportedError(f"PyTorch cannot write this module in opset {asked}; it gave opset {made}")
    if "optimize" not in options:
        optimizer = import_extra("onnxscript.optimizer", "torch")
        optimizer.inline(program.model)
        optimizer.fold_constants(program.model, onnx_shape_inference=True)
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        marked = Path(folder, "marked.onnx")
        with writing_temporary("PyTorch's export"):
            program.save(
                marked,
                include_initializers=options.get("export_params", True),
                keep_initializers_as_inputs=options.get("keep_initializers_as_inputs", False),
                external_data=options["external_data"],
            )
        return lower(marked, output, device, dims, label_dtype)


@cache
def _marker() -> Any:
    values = import_extra("onnxscript", "torch").values
    parameter, optional = OpSchema.FormalParameter, OpSchema.FormalParameterOption.Optional
    inputs = [parameter("input", "T"), parameter("label", "L")]
    inputs += [parameter(name, name.upper(), param_option=optional) for name in ("weight", "pos_weight")]
    kinds = dict.fromkeys(("input_kind", "reduction", "label_smoothing"), OpSchema.AttrType.STRING)
    kinds |= dict.fromkeys(("ignore_index", "binary"), OpSchema.AttrType.INT)
    types = [f"tensor({name})" for name in ("float16", "bfloat16", "float", "double", "uint8", "int32", "int64")]
    schema = OpSchema(
        MARKER,
        MARKER_DOMAIN,
        1,
        inputs=inputs,
        outputs=[parameter("loss", "T")],
        type_constraints=[(each.type_str, types, "") for each in inputs],
        attributes=[OpSchema.Attribute(name, kind, required=False) for name, kind in kinds.items()],
    )
    return values.Op(values.Opset(MARKER_DOMAIN, 1), MARKER, schema)


def _marked(*inputs: Any, **attributes: Any) -> Any:
    """With a standard node after it, without which a module that is only a loss would have no opset to convert."""
    return import_extra("onnxscript", "torch").opset18.Identity(_marker()(*inputs, **attributes))


def _categorical(input_kind: str) -> Callable[..., Any]:
    def marked(
        self: Any,
        target: Any,
        weight: Any = None,
        reduction: int = _MEAN,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
    ) -> Any:
        # As text, since a float attribute has only 32 bits.
        options = {"reduction": _REDUCTIONS[reduction], "label_smoothing": repr(float(label_smoothing))}
        return _marked(self, target, weight, input_kind=input_kind, ignore_index=ignore_index, **options)

    return marked


def _binary(self: Any, target: Any, weight: Any = None, reduction: int = _MEAN) -> Any:
    return _marked(self, target, weight, input_kind="probs", reduction=_REDUCTIONS[reduction], binary=1)


def _binary_with_logits(
    self: Any, target: Any, weight: Any = None, pos_weight: Any = None, reduction: int = _MEAN
) -> Any:
    return _marked(self, target, weight, pos_weight, input_kind="logits", reduction=_REDUCTIONS[reduction], binary=1)


_TRANSLATIONS = {
    "cross_entropy_loss": _categorical("logits"),
    **dict.fromkeys(("nll_loss", "nll_loss2d", "nll_loss_nd"), _categorical("log_probs")),
    "binary_cross_entropy": _binary,
    "binary_cross_entropy_with_logits": _binary_with_logits,
}
