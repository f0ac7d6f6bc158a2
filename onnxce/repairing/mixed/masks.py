"""Mending the ranges that a mask's constant has spoilt. Beside -3.4e38, every score rounds to 0."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxce.graph.builder import Builder, is_any, is_standard, operand, opset_of
from onnxce.graph.host import REARRANGING, drop_unused
from onnxce.repairing.mixed.patterns import DQ, Grid, Q, constant

_MASK = 9000  # Older models mask with -10,000, which rounding may move.
_DEPTH = 12  # So far below the lowest score, a position has no weight to speak of.
_PASSING = (Q, DQ, "Cast", "Expand", "Identity", "Trilu", *REARRANGING)
_COMBINING = ("Add", "Concat", "Max", "Min", "Mul", "Sub", "Sum", "Where")


class _Masks:
    """What lies between the masks' constants and each Softmax. Ranges are those of the model's own calibration."""

    def __init__(self, graph: ir.Graph) -> None:
        self.quantisers: dict[ir.Node, tuple[float, float]] = {}
        self.constants: list[tuple[ir.Node, int]] = []
        self._ranges: dict[ir.Value, tuple[float, float]] = {}
        self.last: set[ir.Node | None] = set()
        for softmax in (node for node in graph if is_standard(node, "Softmax")):
            if is_any(last := operand(softmax).producer(), DQ) and _is_spoilt(last):
                self.last.add(operand(last).producer())
                self._unmasked(softmax, 0)

    def _unmasked(self, reader: ir.Node, place: int) -> tuple[float, float]:
        """The range of one of a node's operands where it is not masked. A sum of ranges holds their union too."""
        value = operand(reader, place)
        node, array = value.producer(), constant(value)
        is_quantised = is_any(node, DQ) and constant(node.inputs[0]) is not None and _is_spoilt(node)
        if is_quantised or (array is not None and array.dtype.kind == "f" and (abs(array) > _MASK).any()):
            self.constants.append((reader, place))
            return 0, 0
        if is_any(node, DQ) and not _is_spoilt(node):
            return grid.ends if (grid := Grid.of(node)) else (0, 0)
        if value not in self._ranges and is_any(node, *_PASSING, *_COMBINING):
            places = range(node.op_type == "Where", len(node.inputs)) if node.op_type in _COMBINING else [0]
            lows, highs = zip(*(self._unmasked(node, each) for each in places), strict=True)
            self._ranges[value] = sum(lows), sum(highs)
            if node.op_type == Q:
                self.quantisers[node] = self._ranges[value]
        return self._ranges.get(value, (0, 0))


def _is_spoilt(node: ir.Node | None) -> bool:
    return (grid := Grid.of(node)) is not None and not all(abs(end) < _MASK for end in grid.ends)


def mend_masks(model: ir.Model) -> list[dict[str, Any]]:
    """Edits the model, and gives the record of that change if there is one."""
    masks, op = _Masks(model.graph), Builder(model.graph, opset_of(model), "onnxce/")
    size = max((high - low for low, high in masks.quantisers.values()), default=0)
    if not (masks.constants and size):  # The scores may be large in their own right, or their range is unknown.
        return []
    size = math.ceil(size + _DEPTH)
    for reader, place in dict.fromkeys(masks.constants):
        node, array = operand(reader, place).producer(), constant(reader.inputs[place])
        if array is None and node is not None and (grid := Grid.of(node)):
            array = ((np.asarray(constant(node.inputs[0]), float) - grid.zero_point) * grid.scale).astype(grid.real)
        assert array is not None
        smaller = np.where(abs(array) > _MASK, np.sign(array) * size, array)
        reader.replace_input_with(place, op.constant(smaller, array.dtype.name, "mask"))
    for quantiser, (low, high) in masks.quantisers.items():
        old = Grid.of(quantiser)
        assert old is not None
        below, above = (size * (not abs(end) < _MASK) for end in old.ends)
        # Just before the Softmax, the quantiser's own clipping is mask enough, and leaves more steps for the scores.
        new = old.over(low - _DEPTH, high) if quantiser in masks.last else old.over(low - below, high + above)
        for place, array in enumerate(new.arrays, 1):
            for node in quantiser, *quantiser.outputs[0].consumers():
                node.replace_input_with(place, op.constant(array, array.dtype.name, "mask_range"))
    drop_unused(model)
    inputs = [operand(node) for node in masks.quantisers]
    return [
        {
            "rule": "mend_range",
            "tensors": [value.name for value in inputs],
            "nodes": [node.name for value in inputs if (node := value.producer())],
            "exact": False,
            "cause": "a mask's constant makes the scores' steps too wide",
            "does": f"the attention mask becomes -{size}, and the ranges fit the scores",
        }
    ]
