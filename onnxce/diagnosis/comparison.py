"""One batch through a model and its reference: the verdict, and what is to blame."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np

from onnxce.diagnosis.dissection import Dissection
from onnxce.diagnosis.outputs import NOTICEABLE, Departure, Expected
from onnxce.diagnosis.points import Point, describe_nodes
from onnxce.diagnosis.search import Search
from onnxce.diagnosis.suspect import Suspect
from onnxce.diagnosis.walk import Record, Twins, Walk, shared_points
from onnxce.dtypes import Array
from onnxce.errors import InputError, blaming
from onnxce.findings import note, report, warn
from onnxce.graph.precompiled import compiled_parts
from onnxce.runtime.providers import Provider


class Diagnosis(NamedTuple):
    """`first` is None when the model agrees."""

    departure: Departure
    first: Record | None
    tensors: list[Record]
    suspect: Suspect | None = None


class Comparison:
    """`sides` has the model, and its baseline if it has one."""

    def __init__(
        self, sides: Sequence[Dissection], device: Provider, reference: Provider, examples: int, mask: Array | None
    ) -> None:
        self._ours, self._theirs = sides[0], sides[-1]
        self._providers, self._examples = (device, reference), examples
        self._outputs = _paired_outputs(self._ours, self._theirs)
        with blaming("the reference" if self._ours is self._theirs else "the baseline"):
            want, _ = self._theirs.run_whole(reference)
        got, self.placement = self._ours.run_whole(device)
        for value, twin in self._outputs.items():
            if value is not twin and got[value].shape != want[twin].shape:
                raise InputError(
                    f"the output {value.name!r} has shape {got[value].shape}, but {want[twin].shape} in the baseline"
                )
        values = {value: Point(twin).real(want[twin]) for value, twin in self._outputs.items()}
        scores = self._ours.inner_logits if self._ours.inner_logits in values else self._ours.scores
        self._expected = Expected(
            values, scores, self._ours.is_classifier or self._theirs.is_classifier, examples, mask
        )
        self._departure = self._expected.departure(got)

    def run(self) -> Diagnosis:
        for side in dict.fromkeys([self._ours, self._theirs]):
            if not compiled_parts(side.model):
                side.survey()
        self._warn_of_nan()
        return self._of_devices() if self._ours is self._theirs else self._of_models()

    def _of_devices(self) -> Diagnosis:
        model, departure, suspect = self._ours, self._departure, None
        if departure.severity > NOTICEABLE:
            suspect = Search(model, self._expected, *self._providers).run(departure.severity)
        is_wrong = suspect is not None and suspect.is_wrong
        # Exposed, the inner tensors of the nodes at fault could hide it.
        inner = set(suspect.points) - set(suspect.part.outputs) if suspect and is_wrong else set()
        tensors = self._walk({value: value for value in model.points if value not in inner}, inner)
        if not departure.is_fault(suspect):
            report(*departure.rounding_findings())
            return Diagnosis(departure, None, tensors)
        if suspect is not None:
            return Diagnosis(departure, suspect.describe(), tensors, suspect)
        cause = "the output is wrong in the whole graph, but in no part that could be cut out of it"
        first = Point(departure.output).describe() | {"kind": "unlocated", "cause": cause}
        return Diagnosis(departure, first | {"error": departure.error, "examples": None, "nodes": []}, tensors)

    def _of_models(self) -> Diagnosis:
        twins = shared_points(self._ours, self._theirs, self._outputs)
        tensors = self._walk(twins, set())
        if set(twins) <= set(self._outputs):
            note(
                "no_shared_tensors",
                "the model and the baseline share no inner tensor by name and shape, so only outputs are compared",
            )
        if not self._departure.is_too_much(is_rounding=False):
            return Diagnosis(self._departure, None, tensors)
        value, worst = max(zip(twins, tensors, strict=True), key=lambda pair: pair[1]["own_error"] or 0)
        error, nodes = worst["own_error"] or 0, describe_nodes(self._ours.cutter.part([value], twins))
        cause = f"the model loses most at {worst['tensor']!r}: {error:.1%} beyond what it inherits"
        first = Point(value).describe() | {"kind": "lossiest", "cause": cause}
        return Diagnosis(self._departure, first | {"error": error, "examples": None, "nodes": nodes}, tensors)

    def _walk(self, twins: Twins, hidden: Container[object]) -> list[Record]:
        self._expected.values.clear()  # Logits can be large.
        walk = Walk((self._ours, self._theirs), self._providers, twins, self._examples)
        return list(walk.records([value for value in self._ours.points if value not in hidden]))

    def _warn_of_nan(self) -> None:
        spoilt = [value.name for value, array in self._expected.values.items() if np.isnan(array.max(initial=0))]
        if spoilt:
            first = self._theirs.first_nan and Point(self._theirs.first_nan).describe()
            where = f"; the first NaN comes from the {first['op_type']} node {first['node']!r}" if first else ""
            if all(np.isnan(array).all() for array in self._expected.values.values()):
                raise InputError(f"the reference's outputs are all NaN, so there is nothing to compare with{where}")
            warn("nan", f"the reference itself has NaN in {spoilt[0]!r}, and those values are not compared{where}")


def _paired_outputs(ours: Dissection, theirs: Dissection) -> Twins:
    """By name, and else the scores with the scores, or a lone output with a lone output."""
    named = {value.name: value for value in theirs.outputs}
    pairs = {value: named[value.name] for value in ours.outputs if value.name in named}
    for value, twin in (ours.scores, theirs.scores), (ours.inner_logits, theirs.inner_logits):
        if value is not None and twin is not None:
            pairs.setdefault(value, twin)
    if not pairs and len(ours.outputs) == len(theirs.outputs) == 1:
        return {ours.outputs[0]: theirs.outputs[0]}
    if not pairs:
        names = [[value.name for value in side.outputs] for side in (ours, theirs)]
        raise InputError(f"the model and the baseline share no output: they have {names[0]} and {names[1]}")
    return pairs
