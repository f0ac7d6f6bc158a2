"""Trying the rules on cut-out nodes, and applying a winner to their twins."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxce.diagnosis.subgraph import FailingSubgraph
from onnxce.errors import OnnxceError, RefusedError
from onnxce.repairing.draft import Draft
from onnxce.repairing.faults import CutOut
from onnxce.repairing.proof import as_share
from onnxce.repairing.structure import kind, region, twins
from onnxce.rewrites.layout import ExpandOperand, FewerAxes, FoldConstant, PlainGather, PositiveIndices
from onnxce.rewrites.lower import Lowering
from onnxce.rewrites.operators import ApproximateErf, WriteOut
from onnxce.rewrites.ranges import Rescale, SmallerMask
from onnxce.rewrites.remedy import Remedy
from onnxce.rewrites.stable import NormByLargest, StableExp
from onnxce.rewrites.types import BooleansAsIntegers, IntegersAsFloats, NarrowType

# In the order in which they are tried: the least intrusive first.
FOR_RANGES: list[type[Remedy]] = [SmallerMask, Rescale, NormByLargest, StableExp]
RULES: list[type[Remedy]] = [
    *(FoldConstant, PlainGather, FewerAxes, Lowering, ExpandOperand, PositiveIndices, BooleansAsIntegers),
    *(WriteOut, NarrowType, IntegersAsFloats, ApproximateErf),
]

_MOST_STEPS, _MOST_ATTEMPTS = 3, 64
_GAIN = 3  # By how much a rule must lower the error, so that chance does not.


class Step(NamedTuple):
    """A rule, for the nodes of some kinds."""

    rule: type[Remedy]
    kinds: frozenset[Hashable]


class Attempt(NamedTuple):
    steps: Sequence[Step]
    cut_out: CutOut


class Mending:
    """The search for a form of one fault's nodes that the device gets right. `tried` says what each attempt gave."""

    def __init__(self, fault: CutOut) -> None:
        self.fault = fault
        self.tried: list[str] = []
        self._seen: set[Collection[Step]] = set()

    def run(self) -> Draft | None:
        """Single rules first, and then one after another. Where nodes are refused, fewer of them is progress too."""
        attempts = [Attempt([], self.fault)]
        for _ in range(_MOST_STEPS):
            earlier, attempts = attempts, []
            for attempt in (later for each in earlier for later in self._after(each)):
                attempts.append(attempt)
                if self._is_right(attempt.cut_out) and (draft := self._everywhere(attempt)):
                    return draft
            for attempt in attempts:
                if self._is_nearer(attempt.cut_out) and (draft := self._everywhere(attempt)):
                    return draft
        return None

    def _after(self, earlier: Attempt) -> Iterator[Attempt]:
        last = earlier.cut_out
        for rule in [*FOR_RANGES, *RULES] if isinstance(last.outcome, FailingSubgraph) else RULES:
            nodes = last.draft.matching(rule, last.nodes)
            kinds = list(dict.fromkeys(map(kind, nodes)))
            choices = [[each] for each in kinds] if len(kinds) > 1 and not rule.spans_nodes else []
            for chosen in (*choices, kinds) if kinds else ():
                ordered = (*earlier.steps, step := Step(rule, frozenset(chosen)))
                # The order of steps on single nodes does not matter.
                steps = ordered if any(each.rule.spans_nodes for each in ordered) else frozenset(ordered)
                if steps not in self._seen and len(self._seen) < _MOST_ATTEMPTS:
                    self._seen.add(steps)
                    yield from filter(None, [self._attempt(earlier, step, nodes)])

    def _attempt(self, earlier: Attempt, step: Step, matching: Sequence[ir.Node]) -> Attempt | None:
        base, steps = self.fault.draft, [*earlier.steps, step]
        nodes = [node for node in matching if kind(node) in step.kinds]
        operators = ", ".join(dict.fromkeys(node.op_type for node in nodes))
        name = f"{_name_of(steps)} on {operators}"
        base.job.clock.begin(f"trying {name}")
        others = base.point_names - {value.name for value in self.fault.points}
        try:
            draft = earlier.cut_out.draft.changed(step.rule, {str(node.name) for node in nodes})
            points = [value for value in draft.points if value.name not in others]
            cut_out = CutOut.tried(draft, points, self.fault.sample)
        except OnnxceError as error:
            self.tried.append(f"{name}: it does not apply: {error}")
            return None
        outcome = cut_out.outcome
        gave = (
            f"off by {as_share(outcome.error)}" if isinstance(outcome, FailingSubgraph) else cut_out.describe()["cause"]
        )
        self.tried.append(f"{name}: {gave}")
        return Attempt(steps, cut_out)

    def _is_right(self, cut_out: CutOut) -> bool:
        before, after = self.fault.outcome, cut_out.outcome
        if not isinstance(after, FailingSubgraph) or after.is_wrong:
            return False
        return not isinstance(before, FailingSubgraph) or after.error <= min(before.error, 0.15) / _GAIN

    def _is_nearer(self, cut_out: CutOut) -> bool:
        before, after = self.fault.outcome, cut_out.outcome
        if isinstance(after, FailingSubgraph):  # If it is wrong, that is a fault for a later round.
            return not isinstance(before, FailingSubgraph) and after.is_wrong
        if isinstance(before, RefusedError) and isinstance(after, RefusedError):
            return 0 < len(after.nodes) < len(before.nodes)
        return False

    def _everywhere(self, attempt: Attempt) -> Draft | None:
        """The same steps at the fault's twins too, unless the model then gives other results on the CPU."""
        draft = base = self.fault.draft
        own = self.fault.nodes
        nodes = [*own, *(node for twin in twins(base, own) for node in twin)]
        if any(step.rule.spans_nodes for step in attempt.steps):
            nodes = region(base, nodes)
        names = {str(node.name) for node in nodes}
        for rule, kinds in attempt.steps:
            ours = (node for name, node in draft.nodes.items() if name in names or name not in base.nodes)
            draft = draft.changed(rule, {str(each.name) for each in ours if rule.spans_nodes or kind(each) in kinds})
        if (error := draft.error_on_cpu([self.fault.sample])) > base.job.original.tolerance:
            self.tried.append(f"{_name_of(attempt.steps)}: on the CPU it changes the outputs by {as_share(error)}")
            return None
        for change in draft.changes[len(base.changes) :]:
            change["cause"] = self.fault.describe()["cause"]
        return draft


def _name_of(steps: Sequence[Step]) -> str:
    return " and then ".join(step.rule.name for step in steps)
