"""Finding a quantised weight's float original in the baseline. It goes by values, since quantisers rename and transpose."""

import math
from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxce.dtypes import Array
from onnxce.graph.builder import operand
from onnxce.graph.cutting import Cutter
from onnxce.graph.model_files import weights_of
from onnxce.repairing.mixed.patterns import IN_BLOCKS, IntegerProduct, constant, optional
from onnxce.repairing.running import Loaded

_COMPARED = 2**14  # Numbers from the start of a weight, in whole rows.
_FLOAT16_ROUNDING = 1e-3


class FloatWeight(NamedTuple):
    """The baseline's `tensor`, and how the quantised model arranges it."""

    tensor: ir.TensorProtocol
    is_transposed: bool
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]

    def array(self, rows: int | None = None) -> Array:
        whole = (self.tensor.numpy().T if self.is_transposed else self.tensor.numpy()).reshape(self.shape)
        return np.asarray(whole[:rows] if self.shape else whole, self.dtype)

    def transposed(self) -> "FloatWeight":
        return self._replace(is_transposed=not self.is_transposed, shape=self.shape[::-1])


class Originals:
    def __init__(self, baseline: ir.Model, model: ir.Model) -> None:
        self._cutter, self._start_of = (
            Cutter(model),
            cache(lambda place, *rest: self._weight(place, *rest).array(_rows(rest[1]))),
        )
        self._tensors = [each for each in weights_of(baseline) if each.dtype.is_floating_point()]
        self._by_sizes = defaultdict(list)
        for place, tensor in enumerate(self._tensors):
            sizes = _squeezed(tensor.shape.numpy())
            self._by_sizes[sizes].append((place, False))
            if len(tensor.shape) == 2:
                self._by_sizes[sizes[::-1]].append((place, True))

    def _weight(
        self, place: int, is_transposed: bool, shape: tuple[int, ...], dtype: np.dtype[np.generic]
    ) -> FloatWeight:
        return FloatWeight(self._tensors[place], is_transposed, shape, dtype)

    def of(self, integers: ir.Value, reader: ir.Node) -> FloatWeight | None:
        """The nearest, if it is within a step. For a MatMulNBits it has a row for each output, as the integers have."""
        shape, start, scales = (
            self._of_blocks(reader) if reader.op_type in IN_BLOCKS else _dequantised(integers, reader)
        )
        candidates = [(*each, shape, scales.dtype) for each in self._by_sizes[_squeezed(shape)]]
        with np.errstate(all="ignore"):
            errors = np.nan_to_num([_rms(self._start_of(*each) - start) for each in candidates], nan=np.inf)
        if not errors.min(initial=np.inf) <= _rms(scales) + _FLOAT16_ROUNDING * _rms(start):
            return None
        weight = self._weight(*candidates[errors.argmin()])
        return weight.transposed() if reader.op_type == "MatMulNBits" else weight

    def _of_blocks(self, node: ir.Node) -> tuple[tuple[int, ...], Array, Array]:
        """The node itself unpacks its first rows."""
        is_product = node.op_type == "MatMulNBits"
        given, scales = operand(node, 0 if is_product else 1), np.asarray(constant(node.inputs[2]))
        if is_product:
            shape = tuple(node.attributes[name].as_int() for name in "KN")
            picks = np.eye(min(_rows(shape), shape[0]), shape[0], dtype=scales.dtype)
        else:
            picks = np.arange(min(len(scales), _COMPARED))
        part = self._cutter.model_of(self._cutter.part(node.outputs, [given]))
        for value, dtype in (part.graph.inputs[0], picks.dtype), (part.graph.outputs[0], scales.dtype):
            value.type, value.shape = ir.TensorType(ir.DataType.from_numpy(dtype)), None
        if is_product:
            part.graph[-1].resize_inputs(min(len(node.inputs), 5))  # Without its bias.
        (start,) = Loaded(part)({str(given.name): picks}).values()
        shape = shape if is_product else (len(scales), *start.shape[1:])
        return shape, start[: _rows(shape)], scales


def _dequantised(integers: ir.Value, reader: ir.Node) -> tuple[tuple[int, ...], Array, Array]:
    """The weight's shape, its first rows as real numbers, and its scales."""
    array, product = np.asarray(constant(integers)), IntegerProduct.of(reader)
    scales = np.asarray(constant((product.scales if product else reader).inputs[1]))
    zero_points, block = constant(optional(reader, 3 if product else 2)), reader.attributes.get_int("block_size", 0)
    axis = (-1 if product else reader.attributes.get_int("axis", 1)) if array.ndim > 1 else 0

    def start_of(numbers: Array) -> Array:
        if block:
            numbers = np.take(
                numbers[: _rows(array.shape)], np.arange(array[: _rows(array.shape)].shape[axis]) // block, axis
            )
        elif numbers.size > 1:
            numbers = np.expand_dims(numbers, [each for each in range(array.ndim) if each != axis % array.ndim])
        return numbers.astype(float)[: _rows(array.shape)] if numbers.ndim else numbers.astype(float)

    steps = (array[: _rows(array.shape)] if array.ndim else array).astype(float)
    return array.shape, (steps - (0 if zero_points is None else start_of(zero_points))) * start_of(scales), scales


def _rows(shape: tuple[int, ...]) -> int:
    return max(_COMPARED // max(math.prod(shape[1:]), 1), 8)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _rms(array: Array) -> float:
    return math.sqrt(np.square(array, dtype=float).mean())
