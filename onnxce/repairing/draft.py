"""The model on its way to being repaired."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import onnx_ir as ir

from onnxce.diagnosis.slicer import Arrays, CompiledParts, GraphSlicer
from onnxce.diagnosis.tensors import is_cut_point
from onnxce.dtypes import Array
from onnxce.errors import UnsupportedError
from onnxce.exporters.ops import Ops
from onnxce.graph.builder import all_values, fed_inputs
from onnxce.graph.cutting import Cutter, Part, operands
from onnxce.graph.model_files import MAX_MODEL_BYTES
from onnxce.graph.own_loss import LoweringRecord
from onnxce.repairing.examples import Examples, Sample
from onnxce.repairing.ranges import Range, measure
from onnxce.repairing.running import Clock, computed
from onnxce.repairing.shapes import fold_shapes, varying_nodes
from onnxce.rewrites import Match, Replacement, rewritten
from onnxce.rewrites.lowered import Lowering
from onnxce.rewrites.remedy import Remedy, holds_floats
from onnxce.runtime.providers import Provider
from onnxce.targets import Target


@dataclass(frozen=True)
class Job:
    device: Provider
    examples: Examples
    clock: Clock
    node_names: Collection[str]  # In the user's model.
    compiled: CompiledParts = field(default_factory=CompiledParts)


class Draft:
    """A model with fixed shapes, which is never edited, and the `changes` that led to it.

    An exact rule leaves each name with its values, so one draft hands its ranges on to the next.
    """

    def __init__(self, model: ir.Model, job: Job, changes: Sequence[dict[str, Any]] = (), ranges: Any = ()) -> None:
        self.model, self.job, self.changes = model, job, changes
        self.cutter = Cutter(model)
        self.nodes = {str(node.name): node for node in model.graph}
        self.values = {str(value.name): value for value in all_values(model.graph) if value.graph is model.graph}
        self.users: dict[ir.Value, list[ir.Node]] = {value: [] for value in self.values.values()}
        for node in model.graph:
            for value in dict.fromkeys(operands(node)):
                self.users[value].append(node)
        varying = set(varying_nodes(model))
        self._computed = [value for node in model.graph if node in varying for value in node.outputs if value.name]
        self._varying = {*self._computed, *fed_inputs(model.graph)}
        self.points = dict.fromkeys(filter(is_cut_point, self._computed)).keys()  # A set, in the graph's order.
        self.weights = [each.const_value for each in model.graph.initializers.values() if each.const_value is not None]
        self._ranges: dict[str, Range] = dict(ranges)

    def is_constant(self, value: ir.Value) -> bool:
        own = self.values.get(str(value.name))
        return own is not None and own not in self._varying

    def constant(self, value: ir.Value | None) -> Array | None:
        if value is None or not value.name or not self.is_constant(value):
            return None
        if (tensor := ir.convenience.get_const_tensor(own := self.values[value.name])) is not None:
            return tensor.numpy()
        return computed(self.cutter, [own], {})[own]

    def peak(self, value: ir.Value) -> float:
        return self.range(value).peak

    def has_mask(self, value: ir.Value) -> bool:
        return self.range(value).masked > 0

    def range(self, value: ir.Value) -> Range:
        name, search = str(value.name), self.job.examples.search
        if name not in self._ranges and name in self.values and _holds_numbers(own := self.values[name]):
            if (array := self.constant(own)) is not None:
                self._ranges[name] = Range.of(array)
            elif own.producer() is None:
                self._ranges[name] = reduce(Range.joined, (Range.of(each.inputs[name], each) for each in search))
            else:
                self.job.clock.begin("measuring ranges on the CPU")
                missing = {str(each.name) for each in self._computed if _holds_numbers(each)} - self._ranges.keys()
                self._ranges |= measure(self.model, missing, search, self.job.clock)
        return self._ranges.get(name, Range())

    def forget_ranges(self) -> None:
        self._ranges.clear()

    def part(self, points: Collection[ir.Value]) -> Part:
        """What computes these points from the others."""
        return self.cutter.part(points, self.points - set(points))

    def matching(self, rule: type[Remedy], nodes: Iterable[ir.Node]) -> list[ir.Node]:
        remedy, target = rule(self), self.job.device.target
        return [node for node in nodes if remedy.match(node, self.model, target)]

    def changed(self, rule: type[Remedy], at: Collection[str]) -> "Draft":
        """With the rule applied at each of these nodes where it matches."""
        confined, target = _Confined(rule(self), at), self.job.device.target
        model, records = rewritten(self.model, [confined], target)
        fold_shapes(model, self.job.examples.search[0].inputs)
        if issubclass(rule, Lowering):  # So that an evaluation still finds the logits.
            record = LoweringRecord.of(model.metadata_props) or LoweringRecord(target.name)
            record.replaced += records
            model.metadata_props.update(record.to_metadata())
        origins = (origin(name, self.job.node_names) for name in self.nodes if name in confined.taken)
        nodes = list(dict.fromkeys(filter(None, origins)))
        change = {"rule": rule.name, "nodes": nodes, "exact": rule.exact, "does": rule.does}
        draft = Draft(model, self.job, [*self.changes, change], self._ranges if rule.exact else ())
        if sum(each.nbytes for each in draft.weights if not isinstance(each, ir.ExternalTensor)) > MAX_MODEL_BYTES:
            raise UnsupportedError("its new constants would not fit in the model's file")
        return draft

    def slicer(self, sample: Sample) -> GraphSlicer:
        return _Slicer(self, sample, self._ranges)

    @cached_property
    def point_names(self) -> set[str]:
        return {str(value.name) for value in self.points}


def origin(name: str, earlier: Collection[str]) -> str | None:
    """A node that a rule makes is named after the one that it replaces, and ONNX Runtime's are too."""
    return next((name[:end] for end in range(len(name), 0, -1) if name[:end] in earlier), None)


def _holds_numbers(value: ir.Value) -> bool:
    return holds_floats(value) or value.dtype in (ir.DataType.INT32, ir.DataType.INT64)


@dataclass
class _Confined:
    """A rule that only matches at some nodes. `taken` has the names of those that it replaced."""

    remedy: Remedy
    at: Collection[str]
    taken: set[str | None] = field(default_factory=set)

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        return self.remedy.match(node, model, target) if node.name in self.at and node.graph is model.graph else None

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        self.taken.update(node.name for node in match.nodes)
        return self.remedy.replace(match, model, op)


class _Slicer(GraphSlicer):
    """It needs no survey, and minds the time."""

    def __init__(self, draft: Draft, sample: Sample, ranges: dict[str, Range]) -> None:
        super().__init__(draft.model.clone(), sample.inputs, draft.job.compiled)
        values = [value for node in self.model.graph for value in node.outputs]
        self.points = [value for value in values if value.name in draft.point_names or value in self.outputs]
        self.peaks |= {
            value: ranges[value.name].peak for value in values if value.name in ranges and holds_floats(value)
        }
        self._clock = draft.job.clock

    def load(self, part: Part, provider: Provider) -> Callable[[Arrays], Arrays]:
        self._clock.check()
        return super().load(part, provider)
