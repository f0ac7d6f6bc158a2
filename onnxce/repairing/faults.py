"""Finding where a draft goes wrong on the device, as nodes that can be cut out and tried alone."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxce.diagnosis.outputs import NOTICEABLE
from onnxce.diagnosis.search import first_of
from onnxce.diagnosis.subgraph import FailingSubgraph
from onnxce.diagnosis.tensors import describe_nodes
from onnxce.dtypes import largest, smallest
from onnxce.errors import ProviderError, RefusedError
from onnxce.repairing.draft import Draft, origin
from onnxce.repairing.examples import Sample
from onnxce.repairing.running import CPU
from onnxce.repairing.structure import joined, region, with_followers
from onnxce.rewrites.remedy import holds_floats
from onnxce.runtime.providers import Provider, find_backend


@dataclass(frozen=True)
class CutOut:
    """The nodes of a draft that compute some of its `points`, and what the device makes of them on one batch."""

    draft: Draft
    points: Collection[ir.Value]
    sample: Sample
    outcome: FailingSubgraph | ProviderError

    @classmethod
    def tried(cls, draft: Draft, points: Collection[ir.Value], sample: Sample, on: Provider | None = None) -> "CutOut":
        search, names = draft.search(sample, on or draft.job.device), {value.name for value in points}
        try:
            return cls(draft, points, sample, search.examine([each for each in search.points if each.name in names]))
        except ProviderError as error:
            if str(error).startswith(find_backend(CPU).full_name):  # That is no fault of the device's.
                raise
            return cls(draft, points, sample, error)

    @property
    def nodes(self) -> list[ir.Node]:
        """Those that a rule may replace."""
        refused = refused_nodes(self.draft, self.outcome) if isinstance(self.outcome, RefusedError) else []
        return refused or self.draft.part(self.points).nodes

    def describe(self) -> dict[str, Any]:
        if isinstance(self.outcome, FailingSubgraph):
            return {key: value for key, value in self.outcome.describe().items() if key in ("kind", "cause", "nodes")}
        if isinstance(self.outcome, RefusedError):
            nodes = [{"node": node.name, "op_type": node.op_type} for node in self.nodes]
            operators = ", ".join(dict.fromkeys(node.op_type for node in self.nodes))
            return {"kind": "refused", "cause": f"the device refuses {operators}", "nodes": nodes}
        return {"kind": "failed", "cause": str(self.outcome), "nodes": describe_nodes(self.draft.part(self.points))}

    def is_harmful(self) -> bool:
        """Whether what the device gives here spoils the outputs. A mask or a cube often overflows to no effect."""
        if not isinstance(self.outcome, FailingSubgraph):
            return False
        slicer, got = self.outcome.model, self.outcome.got
        outputs = slicer.compute([value for value in slicer.outputs if value not in got], got, CPU)
        return self.draft.job.original.expected(self.sample, slicer).departure(got | outputs).severity > NOTICEABLE


def refused_nodes(draft: Draft, error: RefusedError) -> list[ir.Node]:
    names = {origin(name, draft.nodes) for name in error.nodes}
    return [node for name, node in draft.nodes.items() if name in names]


def refusals(draft: Draft, error: RefusedError) -> Iterator[list[ir.Node]]:
    """Neighbours go together, since the device may refuse the tensor between them."""
    refused = dict.fromkeys(refused_nodes(draft, error))
    done: set[ir.Node] = set()
    for node in (node for node in refused if node not in done):
        group = joined(draft, [node], lambda value: refused.keys() >= {value.producer(), *draft.users[value]})
        done.update(group)
        yield group


def beyond_float16(draft: Draft) -> Iterator[tuple[list[ir.Node], Sample]]:
    """Each region with a value that float16 cannot hold, and the batch that goes furthest there."""
    ranges = {
        value: draft.range(value)
        for value in draft.values.values()
        if holds_floats(value) and not draft.is_constant(value)
    }
    done: set[ir.Node] = set()
    for value, (peak, masked, sample, *_) in sorted(ranges.items(), key=lambda pair: -pair[1].peak):
        is_beyond = masked or peak > largest("float16") or 0 < peak < smallest("float16")
        if is_beyond and sample is not None and (node := value.producer()) is not None and node not in done:
            done.update(nodes := region(draft, [node]))
            yield with_followers(draft, nodes), sample


def failing_nodes(draft: Draft, sample: Sample, failure: type[ProviderError]) -> list[ir.Node]:
    """The shortest run of nodes that the device fails on, as it does on the whole draft."""
    points = list(draft.points)

    def fails(start: int, stop: int) -> bool:
        outcome = CutOut.tried(draft, points[start:stop], sample).outcome
        if isinstance(outcome, ProviderError) and type(outcome) is not failure:
            raise outcome
        return isinstance(outcome, ProviderError)

    if (stop := first_of(range(1, len(points) + 1), lambda stop: fails(0, stop))) is None:
        return []
    length = first_of(range(1, stop + 1), lambda size: fails(stop - size, stop), near_start=True)
    return draft.part(points[stop - (length or stop) : stop]).nodes
