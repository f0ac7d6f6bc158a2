"""The error of each tensor along the graph, a few at a time so that memory stays small."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnxce.diagnosis.dissection import Arrays, Dissection, spent_after
from onnxce.diagnosis.gaps import gap
from onnxce.diagnosis.points import Point
from onnxce.diagnosis.suspect import coarser, rounding_limit
from onnxce.errors import ProviderError
from onnxce.graph.cutting import Part
from onnxce.runtime.providers import Provider

_BYTES_AT_ONCE, _POINTS_AT_ONCE = 2**26, 64

Record = dict[str, Any]
# For each of the model's tensors that is compared, the reference's.
Twins = Mapping[ir.Value, ir.Value]


def shared_points(model: Dissection, baseline: Dissection, outputs: Twins) -> Twins:
    """For each of the model's points, the baseline's of the same name and shape. Each of those is taken once."""
    named = {name: value for value in baseline.points for name in Point(value).names}
    taken: dict[ir.Value, ir.Value] = {}
    for value in model.points:
        alike = (named[name] for name in Point(value).names if name in named and named[name].shape == value.shape)
        if (twin := outputs.get(value) or next(alike, None)) is not None:
            taken.setdefault(twin, value)
    return {value: twin for twin, value in taken.items()}


class Walk:
    """Runs the model in groups of points, and the reference a point at a time.

    `error` is all that has built up. `own_error` is against what the reference makes of the model's own earlier
    tensors, so it leaves out what is inherited.
    """

    def __init__(
        self,
        sides: tuple[Dissection, Dissection],
        providers: tuple[Provider, Provider],
        twins: Twins,
        examples: int,
    ) -> None:
        (self._model, self._reference), (self._device, self._reference_provider) = sides, providers
        self._twins, self._examples, self._coarser = twins, examples, coarser(*providers)
        self._ours = {twin: value for value, twin in twins.items()}
        self._got: Arrays = {}
        self._want: Arrays = {}

    def records(self, points: Sequence[ir.Value]) -> Iterator[Record]:
        groups, theirs, parts = list(_groups(points)), {}, []
        done: set[ir.Value] = set()
        done_twins: set[ir.Value] = set()
        for group in groups:
            inputs = list(self._model.cutter.part(group, done).inputs)
            for value in (value for value in group if value in self._twins):
                theirs[value] = self._reference.cutter.part([self._twins[value]], done_twins)
                inputs += [self._ours[each] for each in theirs[value].inputs if each in done_twins]
                done_twins.add(self._twins[value])
            parts.append(Part([], inputs, [], group))
            done.update(group)
        for group, spent in zip(groups, spent_after(parts), strict=True):
            unmeasured = self._run(group)
            for value in (value for value in group if value in theirs):
                yield self._record(value, theirs[value], value not in unmeasured)
            for value in spent:
                self._got.pop(value, None)
                self._want.pop(self._twins.get(value, value), None)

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
        point, twin = Point(value), Point(self._twins[value])
        run, got = self._reference.load(part, self._reference_provider), point.real(self._got[value])
        self._want |= run(self._want)
        record: Record = point.describe() | {"shape": list(got.shape)}
        if not is_measured:
            return record | {"error": None, "own_error": None, "status": "not measured"}
        error = gap(got, twin.real(self._want[twin.value]), self._examples).error
        if value.is_graph_output() and not value.uses():  # Logits can be large.
            del self._want[twin.value]
        sources = [(Point(each), Point(self._ours[each])) for each in part.inputs if each in self._ours]
        inputs = {theirs.value: theirs.stored(ours.real(self._got[ours.value])) for theirs, ours in sources}
        own = gap(got, twin.real(run(inputs)[twin.value]), self._examples).error
        limit = rounding_limit(self._coarser, [value, *(ours.value for _, ours in sources)])
        status = "departs" if own > limit else "inherited" if error > limit else "rounding"
        return record | {"error": error, "own_error": own, "status": status}


def _groups(points: Sequence[ir.Value]) -> Iterator[list[ir.Value]]:
    group: list[ir.Value] = []
    total = 0
    for value in points:
        size = 4 * math.prod(size for size in value.shape or () if isinstance(size, int))
        if group and (total + size > _BYTES_AT_ONCE or len(group) == _POINTS_AT_ONCE):
            yield group
            group, total = [], 0
        group.append(value)
        total += size
    yield group
