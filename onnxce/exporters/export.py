"""A loss as a graph of its own."""

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnxce.configuration import METADATA_KEY, Configuration
from onnxce.exporters.known_faults import report_known_faults
from onnxce.exporters.lowering import lower, settled
from onnxce.exporters.ops import Ops
from onnxce.exporters.ports import add_label_inputs, add_outputs
from onnxce.loss import Dimension, Loss
from onnxce.targets import TargetLike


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
