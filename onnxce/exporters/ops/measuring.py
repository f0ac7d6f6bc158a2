"""Quicker reductions on ONNX Runtime's CPU provider, for a graph that takes many figures from its scores."""

import numpy as np
import onnx_ir as ir

from onnxce.exporters.ops.safe import Ops
from onnxce.exporters.ops.sums import MOST_ON_INNER_AXIS
from onnxce.graph.builder import declare, dtype_of, fixed, resized, shape_of
from onnxce.targets import Target


class MeasuringOps(Ops):
    @staticmethod
    def suits(target: Target) -> bool:
        return target.tile_bytes is not None and target.operators is None and not target.hazards

    def sum(self, values: ir.Value, axis: int, scale: float = 1.0) -> ir.Value:
        """On an inner axis, ReduceSum takes four times as long as a product with ones."""
        shape, dtype = shape_of(values), dtype_of(values)
        length = fixed(shape[axis])
        if axis == len(shape) - 1 or length is None or length > MOST_ON_INNER_AXIS or scale != 1:
            return super().sum(values, axis, scale)
        ones = self.constant(np.ones((1, length)), dtype, "ones")
        total = self.MatMul(ones, self.Reshape(values, [*[0] * (axis + 1), -1], name="planes"), name="sum")
        sizes = self.Where(self.constant(np.arange(len(shape)) == axis, "bool"), 1, self.Shape(values), name="sizes")
        return declare(self.Reshape(total, sizes, name="sum"), dtype, resized(shape, axis, 1))

    def max(self, values: ir.Value, axis: int) -> ir.Value:
        """The runtime merges this ArgMax with the prediction's, which saves a pass."""
        return self.GatherElements(values, self.ArgMax(values, axis=axis, name="likeliest"), axis=axis, name="max")
