"""Operations along the class axis. Results keep that axis, with size 1, so that they broadcast."""

from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters.ops.safe import Ops
from onnxce.graph.builder import dtype_of, fixed, shape_of


class ClassAxis:
    """The class axis of `scores`, as a layout has arranged them."""

    def __init__(self, op: Ops, config: Configuration, scores: ir.Value, axis: int) -> None:
        self.op = op
        self.config = config
        self.axis = axis
        self._scores = scores
        self._rank = len(shape_of(scores))

    def count(self, dtype: str) -> ir.Value:
        """The number of classes, as a scalar."""
        if self.config.classes is not None:
            return self.op.constant(self.config.classes, dtype)
        return self.op.cast(self._symbolic_count, dtype)

    @cached_property
    def _symbolic_count(self) -> ir.Value:
        return self.op.Gather(self.op.Shape(self._scores), self.axis, name="classes")

    def per_class(self, amount: float) -> ir.Value:
        """`amount / C`."""
        dtype = self.config.working_dtype
        if self.config.classes is not None:
            return self.op.constant(amount / self.config.classes, dtype)
        return self.op.Div(amount, self.count(dtype), name="per_class")

    def sum(self, values: ir.Value) -> ir.Value:
        return self.op.sum(values, self.axis)

    def mean(self, values: ir.Value) -> ir.Value:
        """Takes a vector of one value for each class, too."""
        axis, classes = min(self.axis, len(shape_of(values)) - 1), self.config.classes
        total = self.op.sum(values, axis, 1 / (classes or 1))
        return total if classes else self.op.Mul(total, self.per_class(1), name="mean")

    def max(self, values: ir.Value) -> ir.Value:
        return self.op.max(values, self.axis)

    def spread(self, vector: ir.Value) -> ir.Value:
        """Give one value for each class the rank of the scores."""
        return self.op.Reshape(vector, self._along(fixed(shape_of(vector)[0]) or -1), name="along_classes")

    def _along(self, size: int) -> list[int]:
        return [size if axis == self.axis else 1 for axis in range(self._rank)]

    def numbers(self, dtype: str) -> ir.Value:
        """0, 1, ..., C - 1 along the axis."""
        if self.config.classes is None:
            return self.spread(self.op.Range(0, self.count(dtype), 1, name="class_numbers"))
        return self.op.constant(np.arange(self.config.classes).reshape(self._along(-1)), dtype, "class_numbers")

    def is_label(self, label: ir.Value) -> ir.Value:
        return self.op.Equal(self.numbers(dtype_of(label)), label, name="is_label")

    def pick(self, values: ir.Value, label: ir.Value) -> ir.Value:
        """Each position's value at its label."""
        return self.op.pick(values, label, self.axis, lambda: self.is_label(label))
