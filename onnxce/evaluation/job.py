"""What a worker is told, what it gives back, and how far a run has come."""

import uuid
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnxce.checks.check import Check
from onnxce.checks.device import Coverage
from onnxce.data.batch import Batch
from onnxce.data.dataset import Shard
from onnxce.dtypes import Array
from onnxce.evaluation.batching import Threading
from onnxce.findings import Findings
from onnxce.metrics.metric import Metrics
from onnxce.models.model import Model
from onnxce.models.scoring_graph import Scoring
from onnxce.runtime.providers import Provider


@dataclass(frozen=True)
class Job:
    """Pickled, it holds paths and no weights. Each model has its `metrics`, which stay empty."""

    models: Sequence[Model]
    scoring: Scoring
    metrics: Sequence[Metrics]
    checks: Sequence[Check]
    providers: Sequence[Provider]
    baseline_provider: Provider | None
    batch_size: int
    threading: Threading
    has_token_labels: bool
    saved: Sequence[str]  # The kinds of rows that are written to a file.
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def off_cpu(self) -> list[Model]:
        return [model for model in self.models if not model.provider.is_cpu]

    @property
    def is_against_cpu(self) -> bool:
        return self.baseline_provider is not None and self.baseline_provider.is_cpu

    @property
    def with_original(self) -> list[Model]:
        """Those whose original is the baseline on the CPU. For a precompiled one, that is the only check there is."""
        has_original = [each for each in self.off_cpu if self.models[0].is_copy or each.is_precompiled]
        return has_original if self.is_against_cpu else []

    @property
    def checked(self) -> list[Model]:
        """Those that are compared with the CPU."""
        return self.off_cpu if self.scoring.check else self.with_original

    @property
    def checks_everything(self) -> bool:
        return self.is_against_cpu and bool(self.checked)


class Task(NamedTuple):
    """A shard for a worker. The batches that hold one of the examples in `checked` run on the CPU too.

    One that `is_rerun` has been scored already, so only those batches run, and only their findings count.
    If it `is_scanned` too, the other batches are read for their extremes.
    """

    shard: Shard
    checked: Sequence[int] = ()
    is_rerun: bool = False
    is_scanned: bool = False

    def checks(self, batch: Batch) -> bool:
        place = bisect_left(self.checked, batch.start)
        return place < len(self.checked) and self.checked[place] < batch.start + len(batch)


class Extreme(NamedTuple):
    """The batch from this `example` of this `shard` has the largest `value` of some kind so far."""

    value: float
    shard: int
    example: int
    is_checked: bool


@dataclass
class Totals:
    """What is known of some of the data. `metrics`, `run_info` and `coverage` go by a model's index."""

    metrics: list[Metrics] = field(default_factory=list)  # None of a shard that ran again.
    run_info: dict[int, dict[str, Any]] = field(default_factory=dict)
    coverage: dict[int, Coverage] = field(default_factory=dict)
    seconds_checking: float = 0.0
    findings: Findings = field(default_factory=Findings)
    extremes: dict[str, Extreme] = field(default_factory=dict)

    def add(self, later: "Totals") -> None:
        for ours, theirs in zip(self.metrics, later.metrics, strict=False):
            ours.merge(theirs)
        for index, info in later.run_info.items():
            so_far = self.run_info.get(index, {})
            self.run_info[index] = so_far | info
            for key in so_far.keys() & {"device", "baseline_device"}:  # Workers may have had different ones.
                self.run_info[index][key] = " + ".join(sorted({*so_far[key].split(" + "), info[key]}))
        for index, coverage in later.coverage.items():
            self.coverage[index] = self.coverage.get(index, Coverage()) + coverage
        self.seconds_checking += later.seconds_checking
        self.findings.merge(later.findings)
        checked = {(each.shard, each.example) for each in later.extremes.values() if each.is_checked}
        for kind, extreme in later.extremes.items():
            if kind not in self.extremes or extreme.value > self.extremes[kind].value:
                self.extremes[kind] = extreme
        for kind, extreme in self.extremes.items():
            if (extreme.shard, extreme.example) in checked:
                self.extremes[kind] = extreme._replace(is_checked=True)


class ShardResult(NamedTuple):
    file: int
    totals: Totals
    rows: list[dict[str, Array]]  # For each batch, each kind that is saved.


# Scores some shards, and gives their results in order. It may be called again once it has given them all.
ScoreShards = Callable[[Iterable[Task]], Iterator[ShardResult]]


@dataclass
class State:
    """The totals of the first `shards` shards. Shards merge in order, so this is all that a checkpoint keeps."""

    totals: Totals
    batch_size: int
    shard_size: int
    shards: int = 0
    saved: dict[str, dict[str, Any]] = field(default_factory=dict)  # The size and checksum of each kind of rows.
    unknown: dict[str, list[str]] = field(default_factory=dict)  # The null keys of metrics that it began without.

    def total(self, name: str) -> float:
        return float(self.totals.metrics[-1].totals()[name])
