"""How large each tensor of a model gets on the CPU."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxce.diagnosis.slicer import in_groups, spent_after
from onnxce.diagnosis.tensors import MASK, peak_of
from onnxce.dtypes import Array
from onnxce.graph.builder import Builder, all_values, is_standard, opset_of
from onnxce.graph.cutting import Cutter
from onnxce.repairing.examples import Sample
from onnxce.repairing.running import Clock, Loaded

_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT


class Range(NamedTuple):
    """`peak` leaves the `masked` values out. `sample` has the most of those, or else the peak.

    The `faintest` batch has the `least` peak, or the lowest integer.
    """

    peak: float = 0.0
    masked: int = 0
    sample: Sample | None = None
    least: float = math.inf
    faintest: Sample | None = None

    @classmethod
    def of(cls, array: Array, sample: Sample | None = None) -> "Range":
        if array.dtype.kind == "i":
            low = float(array.min(initial=0))
            return cls(max(-low, float(array.max(initial=0))), 0, sample, low, sample)
        has_mask = array.size and float(array.min()) <= MASK
        masked = int(np.count_nonzero(array.astype(np.float32) <= MASK)) if has_mask else 0
        return cls(peak := peak_of(array), masked, sample, peak, sample)

    def joined(self, other: "Range") -> "Range":
        worst = max(other, self, key=lambda each: (each.masked, each.peak))
        faintest = min(self, other, key=lambda each: each.least)
        return Range(max(self.peak, other.peak), worst.masked, worst.sample, faintest.least, faintest.faintest)


def measure(model: ir.Model, names: Collection[str], samples: Sequence[Sample], clock: Clock) -> dict[str, Range]:
    """The model runs in pieces, so that few tensors are in memory at once."""
    model = _widened(model.clone())
    cutter, parts, done = Cutter(model), [], set[ir.Value]()
    for group in in_groups([value for node in model.graph for value in node.outputs if value.name in names]):
        parts.append(cutter.part(group, done))
        done.update(group)
    pieces = [Loaded(cutter.model_of(part)) for part in parts]
    ranges = dict.fromkeys(names, Range())
    for sample in samples:
        clock.check()
        held = dict(sample.inputs)
        for piece, spent in zip(pieces, spent_after(parts), strict=True):
            results = piece(held)
            ranges |= {name: ranges[name].joined(Range.of(array, sample)) for name, array in results.items()}
            held |= results
            for value in spent:
                del held[str(value.name)]
    return ranges


def _widened(model: ir.Model) -> ir.Model:
    """In float32, where a tensor that overflows float16 shows by how much."""
    op = Builder(model.graph, opset_of(model), "onnxce/")
    for value in [value for value in all_values(model.graph) if value.dtype == _HALF]:
        node = value.producer()
        if is_standard(node, "Cast"):
            node.attributes["to"] = ir.AttrInt64("to", _SINGLE)
        elif node is None or not any(each and each.dtype and each.dtype.is_floating_point() for each in node.inputs):
            for user, place in list(value.uses()):
                user.replace_input_with(place, op.before(user).cast(value, "float32"))
            continue
        value.type = ir.TensorType(_SINGLE)  # A clone shares the old type.
    return model
