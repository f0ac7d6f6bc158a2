"""What a worker is told once, and what it returns for each shard."""

import uuid
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
    """Pickled, it holds paths and no weights. Each model that gets a result has `metrics`, which stay empty."""

    models: Sequence[Model]
    scoring: Scoring
    metrics: Sequence[Metrics]
    providers: tuple[Provider, ...]
    baseline_provider: Provider | None
    batch_size: int
    threading: Threading
    keep_losses: bool
    keep_predictions: bool
    checks: tuple[Check, ...]
    has_token_labels: bool
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def off_cpu(self) -> list[Model]:
        return [model for model in self.models if not model.provider.is_cpu]

    @property
    def of_baseline(self) -> list[Model]:
        """Those whose original is the baseline on the CPU. For a precompiled one, that is the only check there is."""
        if self.baseline_provider is None or not self.baseline_provider.is_cpu:
            return []
        return [model for model in self.off_cpu if self.models[0].is_copy or model.is_precompiled]

    @property
    def checked(self) -> list[Model]:
        return self.off_cpu if self.scoring.check else self.of_baseline

    @property
    def checks_everything(self) -> bool:
        return checks_everything(self.models, self.scoring.check)


def checks_everything(models: Sequence[Model], wants_checks: bool) -> bool:
    """Whether a device is compared with a baseline on the CPU, on all the data."""
    if not (models[0].role.is_baseline and models[0].provider.is_cpu) or models[-1].provider.is_cpu:
        return False
    return wants_checks or models[0].is_copy or any(model.is_precompiled for model in models[1:])


def reported(models: Sequence[Model]) -> list[Model]:
    return [model for model in models if model.role.is_primary or not model.role.is_baseline]


def baseline_of(model: Model, models: Sequence[Model]) -> Model | None:
    return models[0] if models[0].role.is_baseline and not model.role.is_baseline else None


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


@dataclass
class Account:
    """What is known of one model: its metrics, and where and how it ran."""

    metrics: Metrics
    conditions: dict[str, Any] = field(default_factory=dict)


class Extreme(NamedTuple):
    """The batch from this `example` of this `shard` has the largest `value` of some kind so far."""

    value: float
    shard: int
    example: int
    is_checked: bool


@dataclass
class ShardResult:
    """`coverage` goes by a model's index."""

    accounts: list[Account]
    file: int = 0
    losses: list[Array] = field(default_factory=list)
    predictions: list[Array] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)
    coverage: dict[int, Coverage] = field(default_factory=dict)
    seconds_checking: float = 0.0
    extremes: dict[str, Extreme] = field(default_factory=dict)

    def add(self, later: "ShardResult") -> None:
        for account, theirs in zip(self.accounts, later.accounts, strict=False):
            account.metrics.merge(theirs.metrics)
        self.losses += later.losses
        self.predictions += later.predictions
        self.findings.merge(later.findings)
        for index, coverage in later.coverage.items():
            self.coverage[index] = self.coverage.get(index, Coverage()) + coverage
        self.seconds_checking += later.seconds_checking
        keep_larger(self.extremes, later.extremes)


def keep_larger(extremes: dict[str, Extreme], later: Mapping[str, Extreme]) -> None:
    for kind, extreme in later.items():
        if kind not in extremes or extreme.value > extremes[kind].value:
            extremes[kind] = extreme


# Scores some shards, and gives their results in order. It may be called again once it has given them all.
ScoreShards = Callable[[Iterable[Task]], Iterator[ShardResult]]
