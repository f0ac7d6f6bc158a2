"""A few nodes, cut out and run on the device and on the reference: whether they are wrong, why, and a reproducer."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxce.diagnosis.slicer import Arrays, GraphSlicer
from onnxce.diagnosis.tensors import CutPoint, Gap, describe_nodes, gap, peak_of
from onnxce.dtypes import HALF_TYPES, is_float, largest, smallest
from onnxce.errors import InputError
from onnxce.graph.cutting import Part
from onnxce.graph.host import upstream
from onnxce.graph.model_files import serialize_whole
from onnxce.runtime.engine import runtime_version
from onnxce.runtime.providers import Provider
from onnxce.targets import Target
from onnxce.verification.data_sets import MODEL, check_folder, replacing_sets, write_set

# The most that rounding costs one node, with room to spare. Over several nodes it grows as their number's root.
_COARSE_ROUNDING, _FINE_ROUNDING = 0.05, 0.01
_FLOAT16_ROUNDING = 0.005
_FLOAT16 = largest("float16")
_MOST_EXAMPLES_LISTED = 8
INDEX = "reproducer.json"


def coarser(*providers: Provider) -> Target:
    """The profile of the side that rounds and overflows first, which may be the reference."""
    return max((provider.target for provider in providers), key=lambda target: target.precision in HALF_TYPES)


def rounding_limit(device: Target, values: Sequence[ir.Value]) -> float:
    is_coarse = device.precision in HALF_TYPES or any(value.dtype and value.dtype.bitwidth < 32 for value in values)
    return _COARSE_ROUNDING if is_coarse else _FINE_ROUNDING


@dataclass(frozen=True)
class FailingSubgraph:
    """`points` are those that `part` computes, in order."""

    model: GraphSlicer
    device: Target
    examples: int
    points: list[ir.Value]
    part: Part
    inputs: Arrays
    got: Arrays
    want: Arrays

    @cached_property
    def _gaps(self) -> dict[ir.Value, Gap]:
        points = map(CutPoint, self.part.outputs)
        return {
            each.value: gap(each.real(self.got[each.value]), each.real(self.want[each.value]), self.examples, each.step)
            for each in points
        }

    @property
    def _worst(self) -> ir.Value:
        return max(reversed(self._gaps), key=lambda value: self._gaps[value].error)

    @property
    def error(self) -> float:
        return self._gaps[self._worst].error

    @property
    def is_wrong(self) -> bool:
        limit = rounding_limit(self.device, [*self.part.inputs, *self.points]) * math.sqrt(len(self.points))
        return self.error > limit or self.overflow is not None

    @cached_property
    def overflow(self) -> tuple[ir.Value, float] | None:
        """Where these nodes meet a value beyond float16: the first tensor on the way here to have one, and its size."""
        weights = {value: value.const_value for value in self.part.weights if value.dtype == ir.DataType.FLOAT}
        peaks = self.model.peaks | {value: peak_of(each.numpy()) for value, each in weights.items() if each is not None}

        def overflows(value: ir.Value) -> bool:
            is_narrow = self.device.has("float16_range") or value.dtype == ir.DataType.FLOAT16
            return is_narrow and peaks.get(value, 0) > _FLOAT16

        here = [value for value in (*self.part.weights, *self.part.inputs, *self.points) if overflows(value)]
        # Cut out, a float16 tensor overflows on the CPU as well, so then there is no error to see.
        if not here or not (self.error > _FLOAT16_ROUNDING or any(math.isinf(peaks[value]) for value in here)):
            return None
        before = upstream(here)
        first = next((value for value in self.model.points if value in before and overflows(value)), here[0])
        return first, peaks[first]

    def describe(self) -> dict[str, Any]:
        kind, cause, examples = self._cause()
        blamed = self.overflow[0] if self.overflow and self.overflow[0].producer() else self._worst
        facts = {"kind": kind, "cause": cause, "error": self.error, "examples": examples}
        return CutPoint(blamed).describe() | facts | {"nodes": describe_nodes(self.part)}

    def _cause(self) -> tuple[str, str, list[int] | None]:
        got, want, by_example = self.got[self._worst], self.want[self._worst], self._gaps[self._worst].by_example
        off = f"off by {self.error:.0%}" if self.error < 10 else f"off by {self.error:.3g} times their size"
        if self.overflow is not None:
            value, peak = self.overflow
            size = "infinity" if math.isinf(peak) else f"{peak:.3g}"
            return "overflow", f"an overflow of float16: {value.name!r} reaches {size}, and 65,504 is the most", None
        if not self.is_wrong and self.device.has("float16_range"):
            for value in (*self.part.inputs, *self.points):
                if 0 < (peak := self.model.peaks.get(value, 0)) < smallest("float16"):
                    return "underflow", f"an underflow of float16: {value.name!r} reaches only {peak:.3g}", None
        if not self.is_wrong:
            return "rounding", "no node is wrong, but rounding up to here is more than the later nodes can bear", None
        if got.shape != want.shape:
            return "shape", f"it has shape {got.shape}, not {want.shape}", None
        if is_float(got.dtype) and (np.isnan(got) & ~np.isnan(want)).any():
            return "nan", "a NaN, from inputs that give numbers on the CPU", None
        if peak_of(want) <= _FLOAT16 < peak_of(got) or math.isinf(self.error):
            return "overflow", "an infinity, as from an overflow of float16 inside the node", None
        # A fault that spares some examples leaves them far nearer than the others.
        is_right = by_example <= min(rounding_limit(self.device, self.points), self.error / 20)
        if is_right.any():
            wrong = np.flatnonzero(~is_right).tolist()
            more = ", …" if len(wrong) > _MOST_EXAMPLES_LISTED else ""
            listed = ", ".join(map(str, wrong[:_MOST_EXAMPLES_LISTED])) + more
            return "examples", f"only some examples of the batch are wrong: {listed} of {len(by_example)}, {off}", wrong
        return "wrong", f"wrong values from right inputs, {off}", None


def check_reproducer(folder: Path, inputs: Sequence[Path]) -> None:
    check_folder(folder, INDEX)
    for file in inputs:
        if folder.exists() and (folder / INDEX).exists() and file.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"the reproducer in {folder} would replace the input {file}; choose another folder")


def write_reproducer(folder: Path, subgraph: FailingSubgraph, device: Provider, facts: Mapping[str, Any]) -> None:
    """The expected outputs are the reference's. The device's own lie beside them, as `device_output_K.pb`."""
    model = subgraph.model.cutter.model_of(subgraph.part)
    for node in model.graph.all_nodes():  # A vendor needs nothing of what exporters leave there.
        node.metadata_props.clear()
        node.doc_string = None
    kinds = {"input": subgraph.inputs, "output": subgraph.want, "device_output": subgraph.got}
    facts = {**facts, "provider_options": device.text_options, "onnxruntime": runtime_version()}
    with replacing_sets(folder, INDEX) as scratch:
        (scratch / MODEL).write_bytes(serialize_whole(model))
        named = {kind: {str(value.name): array for value, array in each.items()} for kind, each in kinds.items()}
        write_set(scratch, 0, named)
        (scratch / INDEX).write_text(json.dumps(facts, indent=2), encoding="utf-8")
