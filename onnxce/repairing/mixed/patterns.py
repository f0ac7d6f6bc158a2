"""The forms in which ONNX Runtime's quantisers write a tensor."""

from collections.abc import Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnxce.dtypes import Array
from onnxce.graph.builder import is_any, is_standard, operand, optional
from onnxce.graph.host import REARRANGING

Q, DQ, DYNAMIC = "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"
INTEGER_PRODUCTS = ("ConvInteger", "MatMulInteger")
IN_BLOCKS = ("GatherBlockQuantized", "MatMulNBits")
WITH_BIAS = ("Conv", "ConvTranspose", "Gemm")
PER_AXIS_OPSET = 13


def constant(value: ir.Value | None) -> Array | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


class Grid(NamedTuple):
    """The one scale and zero point of a QuantizeLinear or DequantizeLinear, and their types."""

    scale: float
    zero_point: int
    real: np.dtype[np.generic]
    integer: np.dtype[np.generic]

    @classmethod
    def of(cls, node: ir.Node | None) -> "Grid | None":
        if not is_any(node, Q, DQ):
            return None
        scale, zero_point = constant(node.inputs[1]), constant(optional(node, 2))
        if scale is None or zero_point is None or scale.size != 1 or "int" not in zero_point.dtype.name:
            return None
        return cls(float(scale.item()), int(zero_point.item()), scale.dtype, zero_point.dtype)

    @property
    def bits(self) -> int:
        return int(ml_dtypes.iinfo(self.integer).bits)

    @property
    def ends(self) -> tuple[float, float]:
        limits = ml_dtypes.iinfo(self.integer)
        return self.scale * (limits.min - self.zero_point), self.scale * (limits.max - self.zero_point)

    @property
    def arrays(self) -> list[Array]:
        return [np.array(self.scale, self.real), np.array(self.zero_point, self.integer)]

    def over(self, low: float, high: float) -> "Grid":
        limits = ml_dtypes.iinfo(self.integer)
        if self.zero_point == 0 and limits.min < 0:  # Some devices take nothing but a symmetric range.
            return self._replace(scale=max(-low, high) / limits.max)
        scale = (high - low) / (limits.max - limits.min)
        return self._replace(scale=scale, zero_point=round(limits.min - low / scale))

    def widened(self) -> "Grid":
        """In 16 bits, with each of its values, over twice the range: unseen data often goes beyond the calibration."""
        steps, factor = self.zero_point - ml_dtypes.iinfo(self.integer).min, 2 ** (15 - self.bits)
        below = 2**14 if steps else 0  # A range from 0 may stand for a Relu.
        return Grid(self.scale / factor, steps * factor + below, self.real, np.dtype(np.uint16))


def bits_of(quantiser: ir.Node) -> int:
    zero_point = optional(quantiser, 2)
    return zero_point.dtype.bitwidth if zero_point is not None and zero_point.dtype is not None else 8


def paths_from(value: ir.Value) -> Iterator[list[ir.Node]]:
    """To each node that reads these integers, through those that only pick or rearrange them."""
    for node in value.consumers():
        if node.inputs[0] is value and is_standard(node, "Gather", *REARRANGING):
            yield from ([node, *path] for path in paths_from(node.outputs[0]))
        else:
            yield [node]


def users_of(value: ir.Value) -> Iterator[ir.Node]:
    """The nodes that compute with a tensor, behind its quantisers and rearrangements."""
    for node in value.consumers():
        if node.inputs[0] is value and is_any(node, Q, DQ, DYNAMIC, "Split", *REARRANGING):
            outputs = node.outputs[:1] if node.op_type == DYNAMIC else node.outputs
            yield from (user for output in outputs for user in users_of(output))
        elif node.op_type != "Shape":
            yield node


class IntegerProduct(NamedTuple):
    """Dynamic quantisation casts a MatMulInteger or ConvInteger, and multiplies it by the product of two `scales`."""

    scales: ir.Node
    result: ir.Value

    @classmethod
    def of(cls, node: ir.Node) -> "IntegerProduct | None":
        steps = [node]
        for operator in "Cast", "Mul":
            users = steps[-1].outputs[0].consumers()
            if len(users) != 1 or not is_standard(users[0], operator):
                return None
            steps.append(users[0])
        scales = operand(steps[-1], 1).producer()
        if not (is_standard(node, *INTEGER_PRODUCTS) and is_standard(scales, "Mul")):
            return None
        quantiser = operand(node).producer()
        is_in_order = is_any(quantiser, DYNAMIC) and operand(scales).producer() is quantiser
        return cls(scales, steps[-1].outputs[0]) if is_in_order else None


def scales_of(reader: ir.Node) -> Array | None:
    """Of the weight that a node dequantises, if it is one that does."""
    if (product := IntegerProduct.of(reader)) is not None:
        return constant(product.scales.inputs[1])
    if is_any(reader, *IN_BLOCKS) and not reader.attributes.get_int("gather_axis"):
        return constant(reader.inputs[2])
    return constant(reader.inputs[1]) if is_any(reader, DQ) else None
