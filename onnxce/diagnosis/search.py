"""Finding the nodes that spoil a model's outputs, by running some on the device and all others on the reference.

No tensor is exposed but those that leave the device's part, so its compiler fuses what it fuses in the whole model.
An error counts by what it does to the outputs, so one that is harmless, as a mask's overflow is, is not blamed.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

import onnx_ir as ir

from onnxce.diagnosis.outputs import NOTICEABLE, Expected
from onnxce.diagnosis.slicer import Arrays, GraphSlicer
from onnxce.diagnosis.subgraph import FailingSubgraph, coarser
from onnxce.diagnosis.tensors import peak_of
from onnxce.dtypes import HALF_TYPES, Array, largest
from onnxce.errors import ProviderError
from onnxce.runtime.providers import Provider
from onnxce.verification.cases import rounded

_MOST_TO_PARE = 32


class Search:
    def __init__(self, model: GraphSlicer, expected: Expected, device: Provider, reference: Provider) -> None:
        self._model, self._expected, self._device, self._reference = model, expected, device, reference
        self.points = points = model.points
        self._all, self._numbers = set(points), {value: number for number, value in enumerate(points)}
        self._users: dict[ir.Value, list[int]] = {value: [len(points)] * value.is_graph_output() for value in points}
        for number, value in enumerate(points):
            for source in self._all.intersection(model.cutter.part([value], self._all).inputs):
                self._users[source].append(number)
        self._severity = cache(self._measure)

    def run(self, severity: float) -> FailingSubgraph | None:
        """`severity` is the whole model's. None means that no cut-out graph shows it."""
        found = self._locate(NOTICEABLE)
        # Rounding may be noticeable before the fault comes.
        if (found is None or not found.is_wrong) and (higher := min(severity, 1) / 3) > NOTICEABLE:
            return self._locate(higher) or found
        return found

    def _locate(self, limit: float) -> FailingSubgraph | None:
        stop = first_of(range(1, len(self.points) + 1), lambda stop: self._severity(0, stop) > limit)
        if stop is None:
            return None
        least = max(min(self._severity(0, stop), 1) / 2, limit / 2)
        length = first_of(range(1, stop + 1), lambda size: self._severity(stop - size, stop) > least, near_start=True)
        start = stop - (length or stop)
        subgraph = None
        with suppress(ProviderError):
            subgraph = self._pared(self.points[start:stop])
            if subgraph.overflow is not None and subgraph.overflow[0] in self.points[:start]:
                subgraph = self.examine(self.points[self._numbers[subgraph.overflow[0]] : stop])
        return subgraph

    def _measure(self, start: int, stop: int) -> float:
        """How far the outputs are off when just these points come from the device."""
        held: Arrays = {}
        stages = (0, start, self._reference), (start, stop, self._device), (stop, len(self.points), self._reference)
        for first, last, provider in stages:
            leaving = [value for value in self.points[first:last] if max(self._users[value], default=0) >= last]
            held |= self._model.compute(leaving, held, provider)
        return self._expected.departure(held).severity

    def _pared(self, points: list[ir.Value]) -> FailingSubgraph:
        """Without each point that the fault does not need."""
        subgraph = self.examine(points)
        for value in points if len(points) <= _MOST_TO_PARE and subgraph.is_wrong else ():
            with suppress(ProviderError):
                if fewer := [each for each in subgraph.points if each is not value]:
                    smaller = self.examine(fewer)
                    if smaller.is_wrong and smaller.error >= min(subgraph.error, 1) / 2:
                        subgraph = smaller
        return subgraph

    def examine(self, points: list[ir.Value]) -> FailingSubgraph:
        """Cut out what computes these points, and run it on both sides."""
        model, device = self._model, coarser(self._device, self._reference)
        inside = {self._numbers[value] for value in points}
        leaving = [value for value in points if not inside.issuperset(self._users[value])]
        part = model.cutter.part(leaving, self._all.difference(points))
        given = model.inputs | model.compute(self._all.intersection(part.inputs), {}, self._reference)
        inputs = {value: _as_taken_in(given[value], device.precision) for value in part.inputs}
        got, want = (model.load(part, provider)(inputs) for provider in (self._device, self._reference))
        return FailingSubgraph(model, device, self._expected.examples, points, part, inputs, got, want)


def _as_taken_in(array: Array, precision: str) -> Array:
    """Rounded as the device will, so that a node is not blamed for being sensitive to that."""
    if precision not in HALF_TYPES or array.dtype != "float32" or peak_of(array) > largest(precision):
        return array
    return rounded(array, precision, "float32").reshape(array.shape)


def first_of(candidates: Sequence[int], holds: Callable[[int], bool], near_start: bool = False) -> int | None:
    """The first for which it holds, given that it holds from there on. One that the device refuses is passed over."""
    left, found, reach = list(candidates), None, 0
    while left:
        place = min(reach, len(left) - 1) if near_start and found is None else len(left) // 2
        try:
            if holds(left[place]):
                found, left = left[place], left[:place]
            else:
                left, reach = left[place + 1 :], 2 * reach + (left[place] > 1)
        except ProviderError:
            del left[place]
    return found
