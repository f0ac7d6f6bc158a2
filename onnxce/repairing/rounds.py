"""The course of a repair: run the whole model, mend what is wrong, and go round again until it is confirmed."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import onnx_ir as ir

from onnxce.diagnosis.outputs import NOTICEABLE
from onnxce.errors import ProviderError, RefusedError
from onnxce.repairing.draft import Draft
from onnxce.repairing.examples import Sample
from onnxce.repairing.faults import CutOut, beyond_float16, cut_out, failing_nodes, refusals
from onnxce.repairing.mending import Mending
from onnxce.repairing.proof import Figures, Original, Proof
from onnxce.repairing.structure import region

_MOST_ROUNDS = 32
_PEAK_BATCHES, _PEAK_BATCHES_IF_SMALL, _SMALL_BYTES = 2, 32, 2**22


class UnrepairedError(Exception):
    """What is wrong has no nodes to try a rule on."""

    def __init__(self, kind: str, cause: object) -> None:
        self.record: dict[str, Any] = {"kind": kind, "cause": str(cause), "nodes": [], "tried": []}


class Rounds:
    """`unmended` has the faults of the last round that no rule has mended.

    The figures are the device's on the held-out batches. Those `before` are of the first draft that it runs.
    """

    def __init__(self, draft: Draft, original: Original) -> None:
        self.draft, self._original, self._job = draft, original, draft.job
        self.unmended: list[Mending] = []
        self.before, self.after = Figures(), Figures()
        self.cpu_error: float | None = None
        self.proof = Proof(draft, original)
        self._failed: list[Sample] = []

    def run(self) -> None:
        for _ in range(_MOST_ROUNDS):
            self.unmended = []
            for fault in self._faults():
                self.unmended.append(mending := Mending(fault, self._original))
                if (draft := mending.run()) is not None:
                    self.draft = draft
                    self.unmended.pop()
            if self.draft is not self.proof.draft:
                self.proof = Proof(self.draft, self._original)
            elif self.unmended or self._is_confirmed():
                return
        raise UnrepairedError("unlocated", f"faults still turn up after {_MOST_ROUNDS} rounds of changes")

    def _faults(self) -> Iterator[CutOut]:
        """Those of the draft that the round began with, cut out of the latest."""
        draft, first = self.proof.draft, self._job.examples.search[0]
        try:
            self.proof.departure(first)
        except ProviderError as error:
            yield from _at_least_one(self._not_run(draft, error, first), str(error).partition("; --allow-fallback")[0])
        else:
            yield from self._wrong_values()

    def _not_run(self, draft: Draft, error: ProviderError, sample: Sample) -> Iterator[CutOut]:
        groups = list(refusals(draft, error)) if isinstance(error, RefusedError) else []
        if not groups:  # A compiler names no node, and neither does ONNX Runtime one that it has expanded.
            self._job.clock.begin("searching for the nodes that the device fails on")
            groups = [failing_nodes(draft, sample, self._original, type(error))]
        faults = self._cut_out((nodes, sample) for nodes in groups)
        return (each for each in faults if isinstance(each.outcome, ProviderError))

    def _wrong_values(self) -> Iterator[CutOut]:
        proof, draft = self.proof, self.draft
        if self.before.error is None:
            self.before = Figures.of(list(map(proof.departure, self._job.examples.held_out)))
        regions = list(beyond_float16(draft))
        samples = self._hardest(sample for _, sample in regions)
        if all(proof.departure(sample).severity <= NOTICEABLE for sample in samples):
            return
        if regions:  # The CPU's ranges point at these, which spares a search.
            self._job.clock.begin("trying the nodes whose values are beyond float16")
            yield from (each for each in self._cut_out(regions) if each.is_harmful(self._original))
        if self.draft is not draft:
            return
        if (sample := next(filter(proof.is_wrong, samples), None)) is None:
            self.unmended.clear()
        elif not self.unmended:
            points = found.points if (found := proof.search(sample)) else []
            nodes = [node for value in points if (node := draft.values[str(value.name)].producer())]
            cause = f"the outputs are off by {proof.departure(sample).error:.1%}, but no cut-out nodes show why"
            yield from _at_least_one(self._cut_out([(region(draft, nodes), sample)]), cause)

    def _hardest(self, overflowing: Iterable[Sample]) -> list[Sample]:
        """The search's batches that run on the device. A node may fail inside on large values, so those count too."""
        peaks = Counter(self.draft.range(value).sample for value in self.draft.points)
        is_small = sum(each.nbytes for each in self.draft.weights) < _SMALL_BYTES
        largest = (sample for sample, _ in peaks.most_common(_PEAK_BATCHES_IF_SMALL if is_small else _PEAK_BATCHES))
        return list(dict.fromkeys([self._job.examples.search[0], *self._failed, *overflowing, *filter(None, largest)]))

    def _cut_out(self, places: Iterable[tuple[list[ir.Node], Sample]]) -> Iterator[CutOut]:
        """Those that have not been mended meanwhile, as another's twins."""
        for nodes, sample in places:
            if nodes and all(node.name in self.draft.nodes for node in nodes):
                yield cut_out(self.draft, [self.draft.nodes[str(node.name)] for node in nodes], sample, self._original)

    def _is_confirmed(self) -> bool:
        """A batch that fails joins the search, and counts as held out no more."""
        proof, examples, clock = self.proof, self._job.examples, self._job.clock
        clock.begin(f"confirming on {examples.unseen:,} examples that the search never saw")
        if (sample := next(filter(proof.is_wrong, examples.held_out), None)) is not None:
            examples.give_to_search(sample)
            self._failed.append(sample)
            self.draft.forget_ranges()
            if not examples.unseen:
                found = f"the batch from example {sample.start:,} is wrong on the device"
                raise UnrepairedError("unconfirmed", f"{found}, and no others are left to confirm with; give more data")
            return False
        if proof.is_wrong_as_written(examples.held_out):
            raise UnrepairedError("unlocated", "the outputs are only right while the logits are an output too")
        clock.begin("checking on the CPU that the model still is the original")
        checked = [*(examples.search if self.draft.changes else ()), *examples.held_out]
        self.cpu_error = self._original.error_on_cpu(self.draft, checked)
        if self.cpu_error > self._original.tolerance:
            raise UnrepairedError("changed", f"on the CPU, the outputs have changed by {self.cpu_error:.2%}")
        self.after = Figures.of(list(map(proof.departure, examples.held_out)))
        return True


def _at_least_one(faults: Iterator[CutOut], cause: str) -> Iterator[CutOut]:
    if (first := next(faults, None)) is None:
        raise UnrepairedError("unlocated", cause)
    yield first
    yield from faults
