"""A loss as a graph of its own, and what is known to go wrong with it before it has run."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnxce.configuration import METADATA_KEY, Configuration
from onnxce.exporters.lowering import add_label_inputs, add_outputs, lower, settled
from onnxce.exporters.ops import Ops
from onnxce.exporters.softmax import lowering_of
from onnxce.findings import Finding, report
from onnxce.loss import Dimension, Loss
from onnxce.rounding import cancellation, underflow
from onnxce.targets import Target, TargetLike


def export(
    loss: Loss,
    shape: Sequence[Dimension] = ("batch", 1000),
    dtype: Any = "float32",
    label_dtype: Any = None,
    target: TargetLike = "onnx",
    lowering: str = "auto",
    opset: int | None = None,
    outputs: Sequence[str] = ("loss",),
    name: str | None = None,
    grad_scale: float = 1.0,
    *,
    check: bool = True,
) -> onnx.ModelProto:
    """Lower `loss` to a graph of standard operators with the inputs `input`, `label` and, if asked, `weight`.

    Args:
        loss: What to compute.
        shape: The input's shape. A name makes a dimension symbolic.
        dtype: The input's type: float16, bfloat16, float32 or float64.
        label_dtype: int32 or int64. By default int32 for 16-bit inputs and targets without int64.
        target: A target's name, the path of a profile, or a `Target`.
        lowering: `"auto"`, `"sce"`, `"nll"` or `"primitive"`.
        opset: 11 or later; the target's by default.
        outputs: Any of `loss`, `total_weight`, `softmax`, `log_prob` and `grad`, in order.
        name: A prefix for the names of the graph's nodes and inner values.
        grad_scale: Multiplies `grad`, so that its small values survive float16.
        check: False gives a graph that is known to be wrong on its target too, as for `verify` to show.

    >>> model = export(Loss(), shape=("batch", 10), dtype="float16")
    >>> [value.name for value in model.graph.input]
    ['input', 'label']
    """
    config = Configuration.of(loss, shape, dtype, label_dtype, target, lowering, opset, outputs, name, grad_scale)
    model = export_configuration(config)
    report_known_faults(config, check)
    return model


def export_configuration(config: Configuration) -> onnx.ModelProto:
    config = settled(config)
    graph = ir.Graph([], [], nodes=[], name=config.name or "loss", opset_imports={"": config.opset})
    op = Ops(graph, config.opset, config.target, f"{config.name}/" if config.name else "", reserved=config.outputs)
    source = op.input("input", config.dtype, config.shape)
    add_outputs(op, lower(op, config, source, **add_label_inputs(op, config)))

    # The oldest IR version that holds the opset, so that the oldest runtimes load the graph.
    ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", config.opset)])
    metadata = {METADATA_KEY: config.to_metadata()}
    model = ir.Model(graph, ir_version=ir_version, producer_name="onnxce", metadata_props=metadata)
    return ir.serde.serialize_model(model)


def report_known_faults(config: Configuration, check: bool) -> None:
    """Before a graph is handed to its user. Without `check`, one that is known to be wrong is handed over too."""
    faults = (*wrong_lowering(config, config.target), *underflow(config), *cancellation(config))
    report(*(each if check or each.severity != "wrong" else each._replace(severity="unverified") for each in faults))


def wrong_lowering(config: Configuration, device: Target) -> Iterator[Finding]:
    """The faults lie in the standard operators' softmax, which only logits go through."""
    lowering = lowering_of(config)
    if lowering not in device.wrong_lowerings or config.loss.input_kind != "logits":
        return
    if (config.classes or math.inf) > device.right_up_to_classes:
        beyond = f" above {device.right_up_to_classes:,} classes" if device.right_up_to_classes else ""
        found = f"lowering {lowering!r} is known to be wrong on target {device.name!r}{beyond}"
        how = device.wrong_lowerings[lowering]
        yield Finding("wrong_lowering", "wrong", f"{found}: {how}; use --lowering primitive")
