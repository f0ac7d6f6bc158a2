"""The model on its way to being repaired, and the original that it is held to."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxce.diagnosis.outputs import NOTICEABLE, Departure, Expected
from onnxce.diagnosis.search import Search
from onnxce.diagnosis.slicer import Arrays, CompiledParts, GraphSlicer
from onnxce.diagnosis.tensors import CutPoint, is_cut_point
from onnxce.dtypes import Array
from onnxce.errors import InputError, UnsupportedError
from onnxce.exporters.ops import Ops
from onnxce.graph.builder import all_values, fed_inputs
from onnxce.graph.cutting import Cutter, Part, operands
from onnxce.graph.host import forget_shapes
from onnxce.graph.model_files import MAX_MODEL_BYTES
from onnxce.graph.own_loss import LoweringRecord
from onnxce.repairing.examples import Examples, Sample
from onnxce.repairing.ranges import Range, measure
from onnxce.repairing.running import CPU, Clock, Loaded, computed
from onnxce.repairing.shapes import fold_shapes, varying_nodes
from onnxce.rewrites import Match, Replacement, rewritten
from onnxce.rewrites.lower import Lowering
from onnxce.rewrites.remedy import Remedy, holds_floats
from onnxce.runtime.providers import Provider
from onnxce.targets import Target

# Between two forms of a model on the CPU. In 16 bits or fewer, they round in other places.
_SAME, _SAME_IF_COARSE = 1e-3, NOTICEABLE


class Original:
    """The user's model on the CPU. It gives its logits too, where a Softmax or a loss hides them."""

    def __init__(self, model: ir.Model, first: Sample) -> None:
        self._slicer = slicer = GraphSlicer(model.clone(), first.inputs)
        self.names = [str(value.name) for value in slicer.outputs]
        widths = (value.dtype.bitwidth for value in all_values(model.graph) if _is_arithmetic(value) and value.dtype)
        self.tolerance = _SAME_IF_COARSE if min(widths, default=32) < 32 else _SAME
        copy = slicer.model.clone()
        forget_shapes(copy)
        self._run = Loaded(copy)
        self._outputs = lru_cache(maxsize=1)(self._checked_outputs)
        self._outputs(first)  # So that bad data fails here, and not as the device's fault.

    def _checked_outputs(self, sample: Sample) -> dict[str, Array]:
        outputs = self._run(sample.inputs)
        for name, array in outputs.items():
            is_by_token = sample.mask is not None and array.ndim == 3 and array.shape[:2] == sample.mask.shape
            if np.isnan((array[sample.mask] if is_by_token else array).max(initial=0)):
                sample.refuse_missing_value()
                found = f"on the CPU, the model's output {name!r} has NaN in the batch from example {sample.start:,}"
                raise InputError(f"{found}, so there is nothing to repair it to; start from its float32 original")
        return {str(value.name): CutPoint(value).real(outputs[str(value.name)]) for value in self._slicer.outputs}

    def expected(self, sample: Sample, slicer: GraphSlicer | None = None) -> Expected:
        """Of a draft's `slicer`, or else of the original's own."""
        own, want = self._slicer, self._outputs(sample)
        values = {str(value.name): value for value in (slicer or own).outputs if value.name in want}
        scores = next(
            filter(None, (values.get(str(each.name)) for each in (own.inner_logits, own.scores) if each)), None
        )
        arrays = {value: want[name] for name, value in values.items()}
        return Expected(arrays, scores, own.is_classifier, sample.size, sample.mask)

    def departure(self, sample: Sample, got: Mapping[str, Array]) -> Departure:
        arrays = {value: got[str(value.name)] for value in self._slicer.outputs if value.name in got}
        return self.expected(sample).departure(arrays)


def _is_arithmetic(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype not in (ir.DataType.BOOL, ir.DataType.STRING)


@dataclass(frozen=True)
class Job:
    original: Original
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
        self.point_names = {str(value.name) for value in self.points}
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
        weights = (value.const_value for value in model.graph.initializers.values() if value.const_value is not None)
        if sum(each.nbytes for each in weights if not isinstance(each, ir.ExternalTensor)) > MAX_MODEL_BYTES:
            raise UnsupportedError("its new constants would not fit in the model's file")
        return Draft(model, self.job, [*self.changes, change], self._ranges if rule.exact else ())

    def search(self, sample: Sample, device: Provider) -> Search:
        slicer = _Slicer(self, sample, self._ranges)
        return Search(slicer, self.job.original.expected(sample, slicer), device, CPU)

    def loaded(self, provider: Provider) -> Loaded:
        """With the same outputs as the `Original`."""
        self.job.clock.check()
        model = self.model.clone()
        inner = (value for node in model.graph for value in node.outputs if not value.is_graph_output())
        model.graph.outputs.extend([value for value in inner if value.name in self.job.original.names])
        return Loaded(model, provider)

    def error_on_cpu(self, samples: Iterable[Sample]) -> float:
        run, error = self.loaded(CPU), 0.0
        for sample in samples:
            self.job.clock.check()
            departure = self.job.original.departure(sample, run(sample.inputs))
            error = max(error, departure.error, departure.flips)
        return error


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
