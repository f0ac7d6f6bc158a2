"""Segmentation logits that are smaller than their mask, enlarged as PyTorch's bilinear `interpolate` does it."""

import numpy as np
import onnx_ir as ir

from onnxce.errors import InputError
from onnxce.evaluation.model.logits_shape import Sizes
from onnxce.graph.builder import Builder, declare, dtype_of
from onnxce.graph.model_files import opset_of
from onnxce.loss import Loss

SIZES = "onnxce/upsampled_sizes"

_ASPECT_SLACK = 1.1


def upsampled_shape(loss: Loss, label: Sizes, logits: Sizes) -> Sizes:
    """The logits' shape with the labels' height and width."""
    axis = loss.class_axis(logits)
    if len(logits) < 3 or len(label) not in (len(logits) - 1, len(logits)) or not axis:
        raise InputError(
            f"--upsample needs a map of logits and a mask for each example, not the shapes {logits} and {label}"
        )
    # Any shape can be stretched to any other, so the default axis must not be taken on trust.
    if loss.axis == -1 and (keeps_aspect(label, logits, 1) or not keeps_aspect(label, logits, axis)):
        raise InputError(
            f"--upsample needs to know the class axis of the logits {logits}: use --axis 1, or --axis {axis}"
        )
    sizes = _map_of(label, len(logits), axis)
    return (logits[0], *sizes[: axis - 1], logits[axis], *sizes[axis - 1 :])


def keeps_aspect(label: Sizes, logits: Sizes, axis: int) -> bool:
    """Whether the labels' map is the logits' at another scale, with the classes on this axis."""
    full, small = (_map_of(shape, len(logits), axis) for shape in (label, logits))
    if len(full) != len(small) or not small or 0 in small:
        return False
    scales = np.divide(full, small)
    return bool(scales.max() < _ASPECT_SLACK * scales.min())


def _map_of(shape: Sizes, rank: int, axis: int) -> Sizes:
    return shape[1:] if len(shape) < rank else (*shape[1:axis], *shape[axis + 1 :])


def upsample(model: ir.Model, logits: ir.Value, given: Sizes, shape: Sizes, is_static: bool) -> ir.Value:
    """Unless it is static, the graph takes the new shape as its input `SIZES`."""
    op, dtype = Builder(model.graph, opset_of(model), "onnxce/"), dtype_of(logits)
    sizes = op.constant(shape, "int64") if is_static else op.input(SIZES, "int64", [len(shape)])
    unused = None if op.opset >= 13 else op.constant([], "float32")
    declare(logits, dtype, given if is_static else [None] * len(shape))
    return op.Resize(logits, unused, unused, sizes, mode="linear", name="upsampled")
