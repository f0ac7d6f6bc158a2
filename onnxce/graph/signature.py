"""The types and shapes of a graph's inputs, and the axis of their batch, which need not be the first."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from onnxce.dtypes import Array
from onnxce.errors import UnsupportedError
from onnxce.graph.builder import Builder, fed_inputs, opset_of, shape_of
from onnxce.loss import Dimension, Shape

_Size = TypeVar("_Size")
_TIME = re.compile(r"(?i).*(seq|time|len|step|frame).*|[lst]")


class TensorSpec(NamedTuple):
    """A declared tensor. Its shape is None when not even the rank is declared."""

    dtype: np.dtype[Any]
    shape: Shape | None

    @property
    def is_text(self) -> bool:
        return self.dtype.kind in "OSU"

    def fits(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        sizes = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(own == size for own, size in sizes if isinstance(own, int))


def input_specs(graph: ir.Graph) -> dict[str, TensorSpec]:
    specs = {}
    for value in fed_inputs(graph):
        if not isinstance(value.type, ir.TensorType):
            raise UnsupportedError(f"the model's input {value.name!r} is a {value.type}, not a tensor")
        shape = None if value.shape is None else shape_of(value)
        specs[str(value.name)] = TensorSpec(value.type.dtype.numpy(), shape)
    return specs


def named_sizes(specs: Mapping[str, TensorSpec], inputs: Mapping[str, Array]) -> dict[str, int]:
    """The size that these inputs give to each of the model's symbolic dimensions."""
    pairs = (pair for name, spec in specs.items() for pair in zip(spec.shape or (), inputs[name].shape, strict=False))
    return {dimension: size for dimension, size in pairs if isinstance(dimension, str)}


def batch_axis(shape: Shape | None, logits: Shape | None, asked: int | None = None) -> int:
    """The axis that is named as a batch, or else the one `asked` for, or the only one that the logits' rows follow."""
    if not shape or _is_named_batch(shape[0]):
        return 0
    found = [axis for axis, size in enumerate(shape) if _is_named_batch(size)]
    if not found and asked and len(shape) > asked:
        return asked
    if not found and logits is not None and len(logits) == 2 and shape[0] not in (None, 1):
        is_time = isinstance(shape[0], int) or _TIME.fullmatch(str(shape[0]))
        # A stale output says 1, and so may a channel axis.
        is_telling = isinstance(logits[0], str) or (len(shape) > 2 and is_time)
        found = [axis for axis, size in enumerate(shape) if size == logits[0] and size is not None and is_telling]
    return found[0] if len(found) == 1 else 0


def logits_batch_axis(logits: Shape | None, size: Dimension, axis: int) -> int:
    """Of a model whose input has the batch, of this size, on this axis."""
    if logits is not None and isinstance(size, str) and logits.count(size) == 1:
        return logits.index(size)
    return batch_axis(logits, None, axis if logits is not None and len(logits) > axis + 1 else None)


def _is_named_batch(size: Dimension) -> bool:
    return isinstance(size, str) and "batch" in size.lower()


def axis_first(shape: tuple[_Size, ...], axis: int) -> tuple[_Size, ...]:
    return (shape[axis], *shape[:axis], *shape[axis + 1 :])


def put_batch_first(model: ir.Model, axes: Mapping[str, int], logits: ir.Value, logits_axis: int) -> ir.Value:
    """Make these inputs take their batch first. Returns the logits with theirs first."""
    graph, op = model.graph, Builder(model.graph, opset_of(model), "onnxce/batch_first/")
    for place, value in enumerate(list(graph.inputs)):
        if axis := axes.get(str(value.name)):
            name, shape = value.name, shape_of(value)
            given = ir.Value(name=op.unique("given"), type=value.type, shape=ir.Shape(axis_first(shape, axis)))
            order = [*range(1, axis + 1), 0, *range(axis + 1, len(shape))]
            moved = op.before(graph[0]).Transpose(given, perm=order)
            value.replace_all_uses_with(moved)
            graph.inputs[place], given.name = given, name
    if not logits_axis:
        return logits
    return op.Transpose(logits, perm=list(axis_first(tuple(range(len(shape_of(logits)))), logits_axis)))
