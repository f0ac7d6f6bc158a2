"""Operations along the class axis. Results keep that axis, with size 1, so that they broadcast."""

import math
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters.sums import max_along, sum_along
from onnxce.graph.builder import Builder, dtype_of, fixed, shape_of


class ClassAxis:
    """The class axis of `scores`, as a layout has arranged them."""

    def __init__(self, op: Builder, config: Configuration, scores: ir.Value, axis: int) -> None:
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
        return sum_along(self.op, self.config.target, values, self.axis)

    def mean(self, values: ir.Value) -> ir.Value:
        """Takes a vector of one value for each class, too."""
        axis, classes = min(self.axis, len(shape_of(values)) - 1), self.config.classes
        total = sum_along(self.op, self.config.target, values, axis, 1 / (classes or 1))
        return total if classes else self.op.Mul(total, self.per_class(1), name="mean")

    def max(self, values: ir.Value) -> ir.Value:
        return max_along(self.op, self.config.target, values, self.axis)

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

    def look_up(self, vector: ir.Value, index: ir.Value, name: str) -> ir.Value:
        """`vector[index]`, in the shape of `index`."""
        op = self.op
        if not self.config.target.has("gather_order"):
            return op.Gather(vector, index, name=name)
        return op.Reshape(op.Gather(vector, op.Reshape(index, [-1], name="indices")), list(shape_of(index)), name=name)

    def pick(self, values: ir.Value, label: ir.Value) -> ir.Value:
        """Each row's value at its label."""
        if self.config.target.supports("GatherElements", dtype_of(values)):
            return self.op.GatherElements(values, label, axis=self.axis, name="at_label")
        values = self.op.cast(values, self.config.working_dtype)
        *rows, classes = (fixed(size) or 0 for size in shape_of(values))
        size = math.prod(rows) * classes
        if self.axis == len(rows) and classes > self.config.target.sum_block and 0 < size < 2**31:
            starts = self.op.constant(np.arange(0, size, classes).reshape(*rows, 1), dtype_of(label), "row_starts")
            position = self.op.Add(label, starts, name="position")
            return self.look_up(self.op.Reshape(values, [-1], name="line"), position, "at_label")
        # One term is not zero, so this sum is exact.
        return self.sum(self.op.Where(self.is_label(label), values, 0.0, name="label_only"))
