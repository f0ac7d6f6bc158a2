"""Arranging the user's tensors for the lowering, and putting results back in the user's shape."""

import math

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters.ops.sums import MOST_ON_INNER_AXIS, block_size
from onnxce.graph.builder import Builder, declare, dtype_of, fixed, shape_of
from onnxce.loss import Shape

_NARROW = 32


def _may_mix_up_examples(config: Configuration) -> bool:
    """Beside a narrow tensor of shape (N, 1, H, W), QNN can read a factor of (N, 1, 1, W) from the first example."""
    shape = config.shape
    return config.target.static_shapes and len(shape) == 4 and shape[1] == 1 and (fixed(shape[3]) or 0) < _NARROW


class Layout:
    """Moves the class axis last, flattens the others into one, and stacks the positions, each only where needed.

    Inside, a tensor with one value for each position keeps the class axis with size 1. Positions keep their order.
    """

    def __init__(self, op: Builder, config: Configuration, source: ir.Value, as_matrix: bool = False) -> None:
        self.op = op.section("layout")
        self.config = config
        self._source = source
        target, rank = config.target, len(config.shape)
        self._others = [axis for axis in range(rank) if axis != config.axis]
        too_deep = target.max_rank is not None and rank + 1 > target.max_rank  # Blocks add an axis.
        longest = min(MOST_ON_INNER_AXIS, block_size(target, config.shape, config.axis))
        many_classes = (config.classes or 0) > longest
        flat = as_matrix or too_deep or config.lowering != "primitive"
        self._stacks = None if flat or many_classes else self._stack_count()
        all_static = all(map(fixed, config.shape))
        flat = flat or self._stacks is not None or (many_classes and all_static and config.axis != rank - 1)
        flat = flat or _may_mix_up_examples(config)
        self._moved = (flat or many_classes) and config.axis != rank - 1
        self._flat = flat and rank > 2
        self.axis = 1 if flat else rank - 1 if self._moved else config.axis

    def _stack_count(self) -> int | None:
        """How many stacks of shape (classes, positions) to make, on a device that pads every axis to a whole tile.

        A matrix of many positions and few classes fills almost none of such a tile, and runs twenty times slower.
        """
        config, least = self.config, self.config.target.row_stacks
        positions = math.prod(fixed(config.shape[axis]) or 0 for axis in self._others)
        if least is None or config.axis != len(config.shape) - 1 or positions < least * least:
            return None
        return next((count for count in range(least, math.isqrt(positions) + 1) if positions % count == 0), None)

    def enter(self, values: ir.Value) -> ir.Value:
        """Arrange a tensor that has the class axis.

        A Flatten or Reshape follows each Transpose, or ONNX Runtime would push it on through the graph.
        """
        if self._moved:
            values = self.op.Transpose(values, perm=[*self._others, self.config.axis], name="classes_last")
        if self._stacks:
            stacks = self.op.Reshape(values, [self._stacks, -1, self.config.classes], name="stacks")
            stacks = self.op.Flatten(self.op.Transpose(stacks, perm=[0, 2, 1], name="positions_last"))
            return self.op.Reshape(stacks, [self._stacks, self.config.classes, -1], name="stacks")
        if self._flat or (self._moved and len(self._others) == 1):
            return self.op.Flatten(values, axis=len(self._others), name="positions")
        return self.op.Reshape(values, [0] * len(self.config.shape), name="held") if self._moved else values

    def enter_positions(self, values: ir.Value) -> ir.Value:
        """Arrange a tensor with the shape of a hard label."""
        if self._stacks or self._flat:
            return self.op.Reshape(values, [self._stacks, 1, -1] if self._stacks else [-1, 1], name="positions")
        if self.config.loss.keepdims:
            if not self._moved:
                return values
            values = self.op.Squeeze(values, axes=[self.config.axis])
        return self.op.Unsqueeze(values, axes=[self.axis], name="positions")

    def leave(self, values: ir.Value) -> ir.Value:
        if self._stacks:
            values = self.op.Transpose(values, perm=[0, 2, 1], name="classes_last")
        if self._stacks or self._flat:
            values = self._unflatten(values, [*self._others, self.config.axis])
        if self._moved:
            order = list(range(len(self._others)))
            order.insert(self.config.axis, len(order))
            values = self.op.Transpose(values, perm=order, name="classes_back")
        return values

    def leave_positions(self, values: ir.Value) -> ir.Value:
        keepdims = self.config.loss.keepdims
        if not (self._stacks or self._flat):
            return self.leave(values) if keepdims else self.op.Squeeze(values, axes=[self.axis])
        values = self._unflatten(values, self._others)
        return self.op.Unsqueeze(values, axes=[self.config.axis]) if keepdims else values

    def _unflatten(self, values: ir.Value, axes: list[int]) -> ir.Value:
        """Reshape to the sizes that these axes have in the user's input."""
        op = self.op
        shape: Shape = tuple(self.config.shape[axis] for axis in axes)
        sizes = [fixed(size) or -1 for size in shape]
        if sizes.count(-1) <= 1:
            return op.Reshape(values, sizes, name="unflattened")
        actual = op.Gather(op.Shape(self._source), axes, name="sizes")
        zero_is_a_size = {"allowzero": 1} if op.opset >= 14 else {}
        result = op.Reshape(values, actual, name="unflattened", **zero_is_a_size)
        return declare(result, dtype_of(values), shape)


class ElementLayout:
    """A binary loss's tensors stay as they are, unless the device fails on their shape."""

    def __init__(self, op: Builder, config: Configuration, source: ir.Value) -> None:
        self.op = op.section("layout")
        self._config, self._source = config, source
        too_deep = len(config.shape) == config.target.max_rank  # QNN has no such Log.
        self._flat = (too_deep or _may_mix_up_examples(config)) and all(map(fixed, config.shape))

    def enter(self, values: ir.Value) -> ir.Value:
        return self.op.Flatten(values, axis=1, name="elements") if self._flat else values

    def enter_weights(self, weights: ir.Value) -> ir.Value:
        op, later_axes = self.op, len(self._config.shape) - 1 - self._config.axis
        if len(shape_of(weights)) == 1 and later_axes:
            weights = op.Reshape(weights, [-1, *[1] * later_axes], name="along_axis")
        if not self._flat:
            return weights
        return self.enter(op.Where(op.Less(self._source, 0.0, name="either_way"), weights, weights, name="spread"))

    def leave(self, values: ir.Value) -> ir.Value:
        """A mean's gradient has the rank of the totals, 2, at least."""
        if self._flat or len(self._config.shape) == 1:
            return self.op.Reshape(values, list(self._config.shape) if self._flat else [-1], name="unflattened")
        return values

    leave_positions = leave
