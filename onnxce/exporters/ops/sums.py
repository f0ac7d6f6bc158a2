"""Long reductions, in blocks: one ReduceSum drifts in float32 and overflows in float16."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from onnxce.exporters.ops.elementwise import filled_like
from onnxce.graph.builder import Builder, dtype_of, fixed, shape_of
from onnxce.loss import Shape
from onnxce.targets import Target

# A symbolic length is pooled by this much, this many times; what is left is short for any real batch.
_POOL, _POOL_LEVELS = 64, 3
_SHORT_BLOCK = 30
# ReduceSum adds along an inner axis one value at a time, which drifts sooner than along the last.
MOST_ON_INNER_AXIS = 128


def block_size(target: Target, shape: Shape, axis: int = -1) -> int:
    """How many values along `axis` one node may reduce."""
    sizes = [fixed(size) or math.inf for size in shape]
    length = sizes.pop(axis)
    # Blocks may turn out half as long, to divide the length evenly.
    results = math.prod(sizes) * (1 if length <= target.sum_block else 2 * length / target.sum_block + 1)
    if target.max_long_reductions is not None and results > target.max_long_reductions:
        return min(_SHORT_BLOCK, target.sum_block)
    return target.sum_block


def divisor_of(length: int, most: int, least: int) -> int | None:
    """A size that divides the length evenly saves padding, which copies and costs more than the sum."""
    return next((size for size in range(most, least - 1, -1) if length % size == 0), None)


class Reductions(Builder):
    """`sum` and `max` keep their axis, with size 1. A long axis must be the last."""

    def __init__(
        self, graph: ir.Graph, opset: int, target: Target, prefix: str = "", reserved: Sequence[str] = ()
    ) -> None:
        super().__init__(graph, opset, prefix, reserved)
        self.target = target

    def max(self, values: ir.Value, axis: int) -> ir.Value:
        while block_size(self.target, shape_of(values), axis) < self.target.sum_block and self._is_long(values, axis):
            values = self.ReduceMax(self._in_blocks(values, -math.inf), axes=[axis + 1], keepdims=0, name="block_max")
        return self.ReduceMax(values, axes=[axis], name="max")

    def arg_max(self, values: ir.Value, axis: int) -> ir.Value:
        return self.ArgMax(values, axis=axis, name="prediction")

    def with_highest(self, values: ir.Value, axis: int, count: int) -> tuple[ir.Value, ir.Value | None]:
        """Some values along the axis that have its `count` highest among them, and their places unless they are all."""
        return values, None

    def sum(self, values: ir.Value, axis: int, scale: float = 1.0) -> ir.Value:
        """`scale` times the sum along `axis`."""
        dtype = dtype_of(values)
        if dtype == "float64" or fixed(shape_of(values)[axis]) is None:
            total = self.cast(self.ReduceSum(self.cast(values, "float64"), axes=[axis], name="sum"), dtype)
            return self.times(total, scale)
        while True:
            if scale < 1 and self.target.has("float16_range"):
                # Scaling late overflows, and scaling all at once underflows: each level takes its part.
                shape = shape_of(values)
                step = max(scale, 1 / min(int(shape[axis] or 1), block_size(self.target, shape, axis)))
                values, scale = self.Mul(values, step, name="scaled"), scale / step
            if not self._is_long(values, axis):
                return self.times(self.ReduceSum(values, axes=[axis], name="sum"), scale)
            values = self.block_sums(values)

    def sum_of_all(self, values: ir.Value, scale: float) -> ir.Value:
        """`scale` times the sum of every element, with shape (1, 1)."""
        line = self.Reshape(values, [1, -1], name="line")
        if fixed(shape_of(line)[1]) or "float64" in self.target.types:
            return self.sum(line, 1, scale)
        # Blocks of a symbolic length need shape arithmetic, which accelerators leave to the CPU. Pooling does not.
        # A zero is added first, because OpenVINO pads an empty tensor with whatever its memory held.
        pooled = self.Reshape(self.Concat(line, [[0.0]], axis=1, name="never_empty"), [1, 1, 1, -1], name="signal")
        for _ in range(_POOL_LEVELS):
            padded = self.Pad(pooled, [0] * 7 + [_POOL], name="padded")
            pooled = self.AveragePool(padded, kernel_shape=[1, _POOL], strides=[1, _POOL], name="block_means")
        total = self.ReduceSum(pooled, axes=[2, 3], keepdims=0, name="sum")
        return self.Mul(total, scale * _POOL**_POOL_LEVELS, name="scaled")

    def block_sums(self, values: ir.Value) -> ir.Value:
        *outer, length = shape_of(values)
        assert isinstance(length, int)
        block = self.target.sum_block
        folds = divisor_of(length, min(block, MOST_ON_INNER_AXIS), 2)
        is_plain = not self.target.hazards and self.target.max_long_reductions is None
        if folds and is_plain and not divisor_of(length, block, block // 2 + 1):
            # 50,257 has no divisor near the block size, but is 29 runs that can be added to each other.
            runs = self.Reshape(values, [*[0] * len(outer), folds, length // folds], name="runs")
            return self.ReduceSum(runs, axes=[len(outer)], keepdims=0, name="folded")
        return self.ReduceSum(self._in_blocks(values), axes=[len(outer) + 1], keepdims=0, name="block_sums")

    def times(self, values: ir.Value, factor: float, name: str = "scaled") -> ir.Value:
        return values if factor == 1 else self.Mul(values, factor, name=name)

    def _is_long(self, values: ir.Value, axis: int) -> bool:
        shape = shape_of(values)
        return (fixed(shape[axis]) or 0) > block_size(self.target, shape, axis)

    def _in_blocks(self, values: ir.Value, filler: float = 0.0) -> ir.Value:
        """Cut the last axis, which is static, into two: blocks, and the values in each."""
        *outer, length = shape_of(values)
        assert isinstance(length, int)
        block = block_size(self.target, shape_of(values))
        size = min(divisor_of(length, block, block // 2 + 1) or block, length)
        if length % size:
            values = self._lengthened(values, -length % size, filler)
        return self.Reshape(values, [*[0] * len(outer), math.ceil(length / size), size], name="blocks")

    def _lengthened(self, values: ir.Value, count: int, filler: float) -> ir.Value:
        """Append `count` fillers to the last axis, which is at least that long."""
        last = len(shape_of(values)) - 1
        if self.target.supports("Pad"):
            return self.Pad(values, [0] * (2 * last + 1) + [count], filler, name="padded")
        # Shaped by a slice, since a constant for every position would swell the file.
        fillers = filled_like(self, self.Slice(values, [0], [count], [last], name="filler_shape"), filler)
        return self.Concat(values, fillers, axis=last, name="padded")
