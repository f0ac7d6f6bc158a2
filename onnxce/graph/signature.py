"""The types and shapes of a graph's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxce.dtypes import Array
from onnxce.errors import UnsupportedError
from onnxce.graph.builder import shape_of
from onnxce.loss import Shape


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
        return len(shape) == len(self.shape) and all(
            declared == size for declared, size in zip(self.shape, shape, strict=True) if isinstance(declared, int)
        )


def input_specs(graph: ir.Graph) -> dict[str, TensorSpec]:
    """The inputs that must be fed. Old exporters list weights as inputs too."""
    specs = {}
    for value in graph.inputs:
        if value.is_initializer():
            continue
        if not isinstance(value.type, ir.TensorType):
            raise UnsupportedError(f"the model's input {value.name!r} is a {value.type}, not a tensor")
        shape = None if value.shape is None else shape_of(value)
        specs[str(value.name)] = TensorSpec(value.type.dtype.numpy(), shape)
    return specs


def named_sizes(specs: Mapping[str, TensorSpec], inputs: Mapping[str, Array]) -> dict[str, int]:
    """The size that these inputs give to each of the model's symbolic dimensions."""
    return {
        name: size
        for input_name, spec in specs.items()
        for name, size in zip(spec.shape or (), inputs[input_name].shape, strict=False)
        if isinstance(name, str)
    }
