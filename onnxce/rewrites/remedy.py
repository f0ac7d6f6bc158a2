"""What the rules of `repair` have in common."""

from dataclasses import dataclass
from typing import ClassVar, Protocol

import onnx_ir as ir

from onnxce.dtypes import Array
from onnxce.exporters.ops import Ops
from onnxce.graph.builder import shape_of
from onnxce.rewrites import Rewrite


class Measurements(Protocol):
    """What the CPU says of a model's tensors, over all the search data."""

    def is_constant(self, value: ir.Value) -> bool: ...

    def constant(self, value: ir.Value | None) -> Array | None:
        """Its values, unless they depend on the model's inputs."""

    def peak(self, value: ir.Value) -> float:
        """The largest size among its values that mask nothing."""

    def has_mask(self, value: ir.Value) -> bool: ...


@dataclass
class Remedy(Rewrite):
    """A `Rewrite` for a model with fixed shapes. It is `exact` if it changes nothing in real arithmetic.

    One that `spans_nodes` is only tried on all of a fault's nodes at once.
    """

    name: ClassVar[str]
    does: ClassVar[str]
    exact: ClassVar[bool] = True
    spans_nodes: ClassVar[bool] = False

    measured: Measurements


def is_static(*values: ir.Value | None) -> bool:
    return all(value is not None and value.shape is not None and value.shape.is_static() for value in values)


def holds_floats(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()


def sizes_of(value: ir.Value) -> list[int]:
    return [int(size or 0) for size in shape_of(value)]


def repeated(op: Ops, node: ir.Node, inputs: list[ir.Value | None], **attributes: float) -> ir.Value:
    """The first output of a node of any domain, from other inputs of the same types."""
    result, old = op.replay(node, inputs), node.outputs[0]
    result.type, result.shape = old.type, old.shape
    if (new := result.producer()) is not None:
        op.added.append(new)
        new.attributes.update({name: ir.AttrFloat32(name, number) for name, number in attributes.items()})
    return result
