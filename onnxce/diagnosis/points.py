"""The tensors at which a graph can be cut and compared, without changing what a device makes of it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxce.dtypes import Array
from onnxce.graph.builder import dtype_of, is_standard, operand
from onnxce.graph.cutting import Part, depending_on

_QUANTISED = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)
_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
NUMERIC = (*_QUANTISED, *_FLOATS, ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64)


def is_point(value: ir.Value) -> bool:
    """Masks and indices are not: each part computes them anew. Nor is anything inside a quantised operator."""
    if value.is_graph_output():
        return True
    if value.dtype not in (*_FLOATS, *_QUANTISED) or value.shape is None or 0 in value.shape:
        return False
    return not (_is_operator(value.producer(), "DequantizeLinear") or _is_only_quantised(value))


def _is_operator(node: ir.Node | None, operator: str) -> bool:
    return node is not None and node.op_type == operator  # Microsoft's domain has the quantisers too.


def _is_only_quantised(value: ir.Value) -> bool:
    return all(
        _is_operator(user, "QuantizeLinear")
        or (is_standard(user, "Relu", "Clip") and not is_point(user.outputs[0]) and _is_dequantising(value.producer()))
        for user in value.consumers()
    )


def _is_dequantising(node: ir.Node | None) -> bool:
    return node is not None and any(each and _is_operator(each.producer(), "DequantizeLinear") for each in node.inputs)


def _describe(node: ir.Node) -> dict[str, str]:
    return {"node": node.name or str(node.outputs[0].name), "op_type": node.op_type}


def describe_nodes(part: Part) -> list[dict[str, str]]:
    """Without the quantisers around them, or the nodes that only make constants."""
    nodes = depending_on(part.inputs, part.nodes)
    main = [node for node in nodes if node.op_type not in ("DequantizeLinear", "QuantizeLinear")]
    return list(map(_describe, main or nodes))


@dataclass(frozen=True)
class Point:
    """A quantised tensor stands for the real values that went into it."""

    value: ir.Value

    @cached_property
    def _quantiser(self) -> ir.Node | None:
        return self.value.producer() if _is_operator(self.value.producer(), "QuantizeLinear") else None

    @cached_property
    def _grid(self) -> tuple[float, float] | None:
        """The scale and the zero point, where the tensor has just one of each."""
        if self._quantiser is None:
            return None
        tensors = [ir.convenience.get_const_tensor(each) for each in self._quantiser.inputs[1:] if each]
        numbers = [float(each.numpy().item()) for each in tensors if each is not None and each.size == 1]
        return (numbers[0], [*numbers, 0.0][1]) if len(numbers) == len(tensors) else None

    @property
    def step(self) -> float:
        """By how much two right answers may differ."""
        return self._grid[0] if self._grid else float(self.value.dtype in _QUANTISED)

    @property
    def names(self) -> list[str]:
        """Those that it may have in the model before quantising."""
        if self._quantiser is None or self._grid is None:
            return [str(self.value.name)]
        after = [user.outputs[0] for user in self.value.consumers() if _is_operator(user, "DequantizeLinear")]
        return [str(each.name) for each in (operand(self._quantiser), *after, self.value)]

    def describe(self) -> dict[str, str]:
        """A quantised tensor is put down to the node before the quantiser."""
        value = self.value if self._quantiser is None else operand(self._quantiser)
        node = value.producer() or self.value.producer()
        assert node is not None
        return _describe(node) | {"tensor": str(value.name)}

    def real(self, stored: Array) -> Array:
        return stored if self._grid is None else (stored.astype(np.float32) - self._grid[1]) * self._grid[0]

    def stored(self, real: Array) -> Array:
        dtype = np.dtype(dtype_of(self.value))
        if self._grid is not None:
            real = np.clip(np.rint(real / self._grid[0]) + self._grid[1], np.iinfo(dtype).min, np.iinfo(dtype).max)
        with np.errstate(all="ignore"):
            return np.asarray(real).astype(dtype, copy=False)
