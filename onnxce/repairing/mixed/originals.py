"""Finding a quantised weight's original in the baseline. It goes by values, since quantisers rename and transpose."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import onnx_ir as ir

from onnxce.dtypes import Array
from onnxce.graph.builder import operand, optional
from onnxce.graph.cutting import Cutter
from onnxce.graph.model_files import weights_of
from onnxce.repairing.mixed.patterns import DQ, IN_BLOCKS, constant, scales_of
from onnxce.repairing.running import Loaded

_COMPARED, _LEAST_ROWS = 2**14, 8  # Numbers from the start of a weight, in whole rows.
_FLOAT16_ROUNDING = 1e-3


@dataclass(frozen=True)
class FloatWeight:
    """The baseline's `tensor`, and how the quantised model arranges it."""

    tensor: ir.TensorProtocol
    is_transposed: bool
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]

    @property
    def is_as_stored(self) -> bool:
        is_alike = self.shape == self.tensor.shape.numpy() and self.dtype == self.tensor.dtype.numpy()
        return is_alike and not self.is_transposed

    def view(self) -> Array:
        return np.asarray(self.tensor.numpy().T if self.is_transposed else self.tensor.numpy()).reshape(self.shape)

    def array(self) -> Array:
        return self.view().astype(self.dtype, copy=False)

    def transposed(self) -> "FloatWeight":
        return replace(self, is_transposed=not self.is_transposed, shape=self.shape[::-1])


class Originals:
    def __init__(self, baseline: ir.Model, model: ir.Model) -> None:
        self._cutter, self._by_sizes = Cutter(model), defaultdict(list)
        self._start_of = cache(lambda weight: _start(weight.view(), weight.shape))
        for tensor in (each for each in weights_of(baseline) if each.dtype.is_floating_point()):
            sizes = _squeezed(tensor.shape.numpy())
            self._by_sizes[sizes].append((tensor, False))
            if len(tensor.shape) == 2:
                self._by_sizes[sizes[::-1]].append((tensor, True))

    def of(self, integers: ir.Value, reader: ir.Node) -> FloatWeight | None:
        """The nearest, if it is within a step. For a MatMulNBits it has a row for each output, as the integers have."""
        scales, is_in_blocks = np.asarray(scales_of(reader)), reader.op_type in IN_BLOCKS
        shape, start = self._unpacked(reader, scales) if is_in_blocks else _dequantised(integers, reader, scales)
        candidates = [FloatWeight(*each, shape, scales.dtype) for each in self._by_sizes[_squeezed(shape)]]
        with np.errstate(all="ignore"):
            errors = np.nan_to_num([_rms(self._start_of(each) - start) for each in candidates], nan=np.inf)
        if not errors.min(initial=np.inf) <= _rms(scales) + _FLOAT16_ROUNDING * _rms(start):
            return None
        weight = candidates[errors.argmin()]
        return weight.transposed() if reader.op_type == "MatMulNBits" else weight

    def _unpacked(self, node: ir.Node, scales: Array) -> tuple[tuple[int, ...], Array]:
        """The weight's shape and its first rows, which the node itself is run for."""
        is_product = node.op_type == "MatMulNBits"
        given, rows = operand(node, 0 if is_product else 1), node.attributes.get_int("K", len(scales))
        picks: Array = np.arange(min(rows, _COMPARED // node.attributes.get_int("N", 16) + _LEAST_ROWS))
        if is_product:
            picks = np.eye(len(picks), rows, dtype=scales.dtype)
        part = self._cutter.model_of(self._cutter.part(node.outputs, [given]))
        part.graph[-1].resize_inputs(min(len(node.inputs), 5))  # Without a bias.
        for value, dtype in (part.graph.inputs[0], picks.dtype), (part.graph.outputs[0], scales.dtype):
            value.type, value.shape = ir.TensorType(ir.DataType.from_numpy(dtype)), None
        (start,) = Loaded(part)({str(given.name): picks}).values()
        return (shape := (rows, *start.shape[1:])), _start(start, shape)


def _dequantised(integers: ir.Value, reader: ir.Node, scales: Array) -> tuple[tuple[int, ...], Array]:
    """The weight's shape and its first rows."""
    array, zero_points = np.asarray(constant(integers)), constant(optional(reader, 2 if reader.op_type == DQ else 3))
    axis = (reader.attributes.get_int("axis", 1) if reader.op_type == DQ else -1) % max(array.ndim, 1)
    steps, block = _start(array, array.shape), reader.attributes.get_int("block_size", 0)

    def spread(numbers: Array) -> Array:
        if block:
            return np.take(_start(numbers, array.shape), np.arange(steps.shape[axis]) // block, axis)
        later = [1] * (array.ndim - 1 - axis)
        return _start(np.broadcast_to(numbers.reshape(-1, *later), array.shape or 1), array.shape)

    return array.shape, (steps - (0 if zero_points is None else spread(zero_points))) * spread(scales)


def _start(array: Array, shape: Sequence[int]) -> Array:
    """The rows that are compared, of a weight of this shape."""
    return np.atleast_1d(array)[: max(_COMPARED // max(math.prod(shape[1:]), 1), _LEAST_ROWS)].astype(np.float32)


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _rms(array: Array) -> float:
    return math.sqrt(np.square(array, dtype=float).mean())
