"""One batch through a model and its reference: the verdict, what is to blame, and the error of each tensor."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxce.diagnosis.outputs import NOTICEABLE, Departure, Expected
from onnxce.diagnosis.search import Search
from onnxce.diagnosis.slicer import Arrays, GraphSlicer, in_groups, spent_after
from onnxce.diagnosis.subgraph import FailingSubgraph, coarser, rounding_limit
from onnxce.diagnosis.tensors import CutPoint, describe_nodes, gap
from onnxce.dtypes import Array
from onnxce.errors import InputError, ProviderError, blaming
from onnxce.findings import note, report, warn
from onnxce.graph.cutting import Part
from onnxce.graph.precompiled import compiled_parts
from onnxce.runtime.providers import Provider

Record = dict[str, Any]
# For each of the model's tensors that is compared, the reference's.
MatchedTensors = Mapping[ir.Value, ir.Value]


class Diagnosis(NamedTuple):
    """`first` is None when the model agrees."""

    departure: Departure
    first: Record | None
    tensors: list[Record]
    subgraph: FailingSubgraph | None = None


class Comparison:
    """`models` has the model, and its baseline if it has one."""

    def __init__(
        self, models: Sequence[GraphSlicer], device: Provider, reference: Provider, examples: int, mask: Array | None
    ) -> None:
        self._ours, self._theirs = models[0], models[-1]
        self._providers, self._examples = (device, reference), examples
        self._outputs = _paired_outputs(self._ours, self._theirs)
        with blaming("the reference" if self._ours is self._theirs else "the baseline"):
            want, _ = self._theirs.run_whole(reference)
        got, self.placement = self._ours.run_whole(device)
        pairs = self._outputs.items()
        self._outputs = {own: its for own, its in pairs if own is its or not _is_other_cache(own, got[own], want[its])}
        for value, match in self._outputs.items():
            if value is not match and got[value].shape != want[match].shape:
                found = f"the output {value.name!r} has shape {got[value].shape}"
                raise InputError(f"{found}, but {want[match].shape} in the baseline")
        values = {value: CutPoint(match).real(want[match]) for value, match in self._outputs.items()}
        scores = self._ours.inner_logits if self._ours.inner_logits in values else self._ours.scores
        is_classifier = any(model.is_classifier for model in models)
        self._expected = Expected(values, scores, is_classifier, examples, mask)
        self._departure = self._expected.departure(got)

    def run(self) -> Diagnosis:
        for model in dict.fromkeys([self._ours, self._theirs]):
            if not compiled_parts(model.model):
                model.survey()
        self._warn_of_nan()
        return self._of_devices() if self._ours is self._theirs else self._of_models()

    def _of_devices(self) -> Diagnosis:
        model, departure, subgraph = self._ours, self._departure, None
        if departure.severity > NOTICEABLE:
            subgraph = Search(model, self._expected, *self._providers).run(departure.severity)
        is_wrong = subgraph is not None and subgraph.is_wrong
        # Exposed, the inner tensors of the nodes at fault could hide it.
        inner = set(subgraph.points) - set(subgraph.part.outputs) if subgraph and is_wrong else set()
        tensors = self._walk({value: value for value in model.points if value not in inner}, inner)
        if not departure.is_fault(subgraph):
            report(*departure.rounding_findings())
            return Diagnosis(departure, None, tensors)
        if subgraph is not None:
            return Diagnosis(departure, subgraph.describe(), tensors, subgraph)
        cause = "the output is wrong in the whole graph, but in no part that could be cut out of it"
        first = CutPoint(departure.output).describe() | {"kind": "unlocated", "cause": cause}
        return Diagnosis(departure, first | {"error": departure.error, "examples": None, "nodes": []}, tensors)

    def _of_models(self) -> Diagnosis:
        matched = matched_tensors(self._ours, self._theirs, self._outputs)
        tensors = self._walk(matched, set())
        if set(matched) <= set(self._outputs):
            found = "the model and the baseline share no inner tensor by name and shape"
            note("no_shared_tensors", f"{found}, so only outputs are compared")
        if not self._departure.is_too_much(is_rounding=False):
            return Diagnosis(self._departure, None, tensors)
        value, worst = max(zip(matched, tensors, strict=True), key=lambda pair: pair[1]["own_error"] or 0)
        error, nodes = worst["own_error"] or 0, describe_nodes(self._ours.cutter.part([value], matched))
        cause = f"the model loses most at {worst['tensor']!r}: {error:.1%} beyond what it inherits"
        first = CutPoint(value).describe() | {"kind": "lossiest", "cause": cause}
        return Diagnosis(self._departure, first | {"error": error, "examples": None, "nodes": nodes}, tensors)

    def _walk(self, matched: MatchedTensors, hidden: Container[object]) -> list[Record]:
        self._expected.values.clear()  # Logits can be large.
        walk = Walk((self._ours, self._theirs), self._providers, matched, self._examples)
        return list(walk.records([value for value in self._ours.points if value not in hidden]))

    def _warn_of_nan(self) -> None:
        spoilt = [value.name for value, array in self._expected.values.items() if np.isnan(array.max(initial=0))]
        if spoilt:
            first = self._theirs.first_nan and CutPoint(self._theirs.first_nan).describe()
            where = f"; the first NaN comes from the {first['op_type']} node {first['node']!r}" if first else ""
            if all(np.isnan(array).all() for array in self._expected.values.values()):
                raise InputError(f"the reference's outputs are all NaN, so there is nothing to compare with{where}")
            warn("nan", f"the reference itself has NaN in {spoilt[0]!r}, and those values are not compared{where}")


def _is_other_cache(value: ir.Value, got: Array, want: Array) -> bool:
    """A baseline may lay out its cache in another way."""
    return str(value.name).startswith("present") and (got.shape, got.dtype) != (want.shape, want.dtype)


def _paired_outputs(ours: GraphSlicer, theirs: GraphSlicer) -> MatchedTensors:
    """By name, and else the scores with the scores, or a lone output with a lone output."""
    named = {value.name: value for value in theirs.outputs}
    pairs = {value: named[value.name] for value in ours.outputs if value.name in named}
    for value, match in (ours.scores, theirs.scores), (ours.inner_logits, theirs.inner_logits):
        if value is not None and match is not None:
            pairs.setdefault(value, match)
    if not pairs and len(ours.outputs) == len(theirs.outputs) == 1:
        return {ours.outputs[0]: theirs.outputs[0]}
    if not pairs:
        names = [[value.name for value in model.outputs] for model in (ours, theirs)]
        raise InputError(f"the model and the baseline share no output: they have {names[0]} and {names[1]}")
    return pairs


def matched_tensors(model: GraphSlicer, baseline: GraphSlicer, outputs: MatchedTensors) -> MatchedTensors:
    """For each of the model's points, the baseline's of the same name and shape. Each of those is taken once."""
    named = {name: value for value in baseline.points for name in CutPoint(value).names}
    taken: dict[ir.Value, ir.Value] = {}
    for value in model.points:
        alike = (named[name] for name in CutPoint(value).names if name in named and named[name].shape == value.shape)
        if (match := outputs.get(value) or next(alike, None)) is not None:
            taken.setdefault(match, value)
    return {value: match for match, value in taken.items()}


class Walk:
    """Runs the model in groups of points, and the reference a point at a time.

    `error` is all that has built up. `own_error` is against what the reference makes of the model's own earlier
    tensors, so it leaves out what is inherited.
    """

    def __init__(
        self,
        models: tuple[GraphSlicer, GraphSlicer],
        providers: tuple[Provider, Provider],
        matched: MatchedTensors,
        examples: int,
    ) -> None:
        (self._model, self._reference), (self._device, self._reference_provider) = models, providers
        self._matched, self._examples, self._coarser = matched, examples, coarser(*providers)
        self._ours = {match: value for value, match in matched.items()}
        self._got: Arrays = {}
        self._want: Arrays = {}

    def records(self, points: Sequence[ir.Value]) -> Iterator[Record]:
        groups, theirs, parts = list(in_groups(points)), {}, []
        done: set[ir.Value] = set()
        done_matches: set[ir.Value] = set()
        for group in groups:
            inputs = list(self._model.cutter.part(group, done).inputs)
            for value in (value for value in group if value in self._matched):
                theirs[value] = self._reference.cutter.part([self._matched[value]], done_matches)
                inputs += [self._ours[each] for each in theirs[value].inputs if each in done_matches]
                done_matches.add(self._matched[value])
            parts.append(Part([], inputs, [], group))
            done.update(group)
        for group, spent in zip(groups, spent_after(parts), strict=True):
            unmeasured = self._run(group)
            for value in (value for value in group if value in theirs):
                yield self._record(value, theirs[value], value not in unmeasured)
            for value in spent:
                self._got.pop(value, None)
                self._want.pop(self._matched.get(value, value), None)

    def _run(self, group: list[ir.Value]) -> list[ir.Value]:
        """Returns the points that the device will not give even alone. The CPU's values stand in for those."""
        try:
            self._got |= self._model.compute(group, self._got, self._device)
            return []
        except ProviderError:
            if len(group) > 1:
                return self._run(group[: len(group) // 2]) + self._run(group[len(group) // 2 :])
        self._got |= self._model.compute(group, self._got, Provider())
        return group

    def _record(self, value: ir.Value, part: Part, is_measured: bool) -> Record:
        point, match = CutPoint(value), CutPoint(self._matched[value])
        run, got = self._reference.load(part, self._reference_provider), point.real(self._got[value])
        self._want |= run(self._want)
        record: Record = point.describe() | {"shape": list(got.shape)}
        if not is_measured:
            return record | {"error": None, "own_error": None, "status": "not measured"}
        error = gap(got, match.real(self._want[match.value]), self._examples).error
        if value.is_graph_output() and not value.uses():  # Logits can be large.
            del self._want[match.value]
        sources = [(CutPoint(each), CutPoint(self._ours[each])) for each in part.inputs if each in self._ours]
        inputs = {theirs.value: theirs.stored(ours.real(self._got[ours.value])) for theirs, ours in sources}
        own = gap(got, match.real(run(inputs)[match.value]), self._examples).error
        limit = rounding_limit(self._coarser, [value, *(ours.value for _, ours in sources)])
        status = "departs" if own > limit else "inherited" if error > limit else "rounding"
        return record | {"error": error, "own_error": own, "status": status}
