"""The course of a repair: run the whole model, mend what is wrong, and go round again until it is confirmed."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

import onnx_ir as ir

from onnxce.diagnosis.outputs import NOTICEABLE
from onnxce.errors import ProviderError, RefusedError
from onnxce.findings import note, report
from onnxce.graph.builder import fed_inputs
from onnxce.repairing.draft import Draft, Job, Original
from onnxce.repairing.examples import Examples, Sample
from onnxce.repairing.faults import CutOut, beyond_float16, failing_nodes, refusals
from onnxce.repairing.mending import Mending
from onnxce.repairing.proof import Proof, as_share
from onnxce.repairing.running import Clock, UnrepairedError
from onnxce.repairing.shapes import deploy
from onnxce.repairing.structure import points_after, region, with_followers
from onnxce.results import Result
from onnxce.rewrites.remedy import sizes_of
from onnxce.runtime.providers import Provider

_MOST_ROUNDS = 32
_LEAST_SECONDS = 10


class Rounds:
    """It takes the model over. `unmended` has the faults of the last round that no rule has mended."""

    def __init__(self, model: ir.Model, device: Provider, examples: Examples, clock: Clock) -> None:
        clock.begin("fixing the shapes")
        original = Original(model, examples.search[0])
        self._facts: dict[str, Any] = {"folded": deploy(model, examples.search[0].inputs)}
        self._job = Job(original, device, examples, clock, {str(node.name) for node in model.graph})
        self.draft = Draft(model, self._job)
        self.proof = Proof(self.draft)
        self.unmended: list[Mending] = []
        self._failed: list[Sample] = []

    @property
    def model(self) -> ir.Model:
        return self.draft.model

    def run(self) -> None:
        for _ in range(_MOST_ROUNDS):
            self.unmended = []
            for fault in self._faults():
                self.unmended.append(mending := Mending(fault))
                if (draft := mending.run()) is not None:
                    self.draft = draft
                    self.unmended.pop()
            if self.draft is not self.proof.draft:
                self.proof = Proof(self.draft)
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
            groups = [failing_nodes(draft, sample, type(error))]
        faults = self._cut_out((nodes, sample) for nodes in groups)
        return (each for each in faults if isinstance(each.outcome, ProviderError))

    def _wrong_values(self) -> Iterator[CutOut]:
        proof, draft = self.proof, self.draft
        if "error_before" not in self._facts:  # They are those of the first draft that the device runs.
            self._facts["kl_before"], self._facts["error_before"] = proof.figures()
        regions, has_tried_regions = list(beyond_float16(draft)), False
        for sample in self._hardest_first(sample for _, sample in regions):
            if proof.departure(sample).severity > NOTICEABLE and regions and not has_tried_regions:
                has_tried_regions = True  # The CPU's ranges point at them, which spares a search.
                self._job.clock.begin("trying the nodes whose values are beyond float16")
                yield from (each for each in self._cut_out(regions) if each.is_harmful())
                if self.draft is not draft:
                    return
            if proof.is_wrong(sample):
                yield from () if self.unmended else self._searched(sample)
                return
        self.unmended.clear()

    def _searched(self, sample: Sample) -> Iterator[CutOut]:
        draft, found = self.draft, self.proof.search(sample)
        points = (draft.values[str(value.name)] for value in (found.points if found else ()))
        nodes = region(draft, filter(None, map(ir.Value.producer, points)))
        # A rule may match at a later node, as at the Log that cannot bear a Softmax's rounding.
        wider = with_followers(draft, nodes)
        error = as_share(self.proof.departure(sample).error)
        cause = f"the outputs are off by {error}, but no cut-out nodes show why"
        yield from _at_least_one(self._cut_out([(nodes if found and found.is_wrong else wider, sample)]), cause)
        if self.unmended and found and found.is_wrong and len(wider) > len(nodes):
            yield from self._cut_out([(wider, sample)])
            self.unmended = self.unmended[:1] if self.draft is draft else []  # The fewest nodes stand for the fault.

    def _hardest_first(self, overflowing: Iterable[Sample]) -> Iterator[Sample]:
        """The search's batches. Those with extreme values always run, and the rest for as long as loading took."""
        search, clock = self._job.examples.search, self._job.clock
        ranges = [self.draft.range(value) for value in self.draft.values.values() if not self.draft.is_constant(value)]
        largest = Counter(each.sample for each in ranges if each.sample)
        faintest = Counter(each.faintest for each in ranges if each.faintest)
        extreme = (sample for counts in (largest, faintest) for sample, _ in counts.most_common(1))
        yield from dict.fromkeys([*self._failed, *overflowing, *extreme, search[0]])
        end = clock.seconds + max(self.proof.seconds_to_load, _LEAST_SECONDS)
        yield from takewhile(
            lambda _: clock.seconds < end, sorted(search, key=lambda each: -(largest[each] + faintest[each]))
        )

    def _cut_out(self, places: Iterable[tuple[list[ir.Node], Sample]]) -> Iterator[CutOut]:
        """Those that have not been mended meanwhile, as another's twins."""
        for nodes, sample in places:
            if nodes and all(node.name in self.draft.nodes for node in nodes):
                points = points_after(self.draft, (self.draft.nodes[str(node.name)] for node in nodes))
                yield CutOut.tried(self.draft, points, sample)

    def _is_confirmed(self) -> bool:
        """A batch that fails joins the search, and counts as held out no more."""
        proof, examples, clock = self.proof, self._job.examples, self._job.clock
        clock.begin("confirming on examples that the search never saw")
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
        self._facts["cpu_error"] = error = self.draft.error_on_cpu([*examples.search, *examples.held_out])
        if error > self._job.original.tolerance:
            raise UnrepairedError("changed", f"on the CPU, the outputs have changed by {as_share(error)}")
        return True

    def conclude(self, result: Result) -> None:
        proof, examples = self.proof, self._job.examples
        result.remaining[:0] = [each.fault.describe() | {"tried": each.tried} for each in self.unmended]
        result.update(self._facts, changes=list(self.draft.changes))
        result["shapes"] = {value.name: sizes_of(value) for value in fed_inputs(self.model.graph)}
        if not result.remaining:
            result["kl"], result["error"] = proof.figures()
            result.update(held_out=examples.unseen, batches=len(examples.held_out) + len(examples.search))
            result.update(placement=proof.loaded.engine.placement, checked_batches=proof.batches_run)
            if result.error > NOTICEABLE:
                found = f"the outputs are still off by {result.error:.1%}"
                note("rounding_error", f"{found}, by rounding: no node is wrong")
            report(*max(map(proof.departure, examples.held_out), key=lambda each: each.kl or 0).rounding_findings())


def _at_least_one(faults: Iterator[CutOut], cause: str) -> Iterator[CutOut]:
    if (first := next(faults, None)) is None:
        raise UnrepairedError("unlocated", cause)
    yield first
    yield from faults
