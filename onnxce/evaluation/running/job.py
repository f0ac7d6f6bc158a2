"""What a worker is told once, and what it returns for each shard."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnxce.dtypes import Array
from onnxce.evaluation.metrics.metric import Metrics
from onnxce.evaluation.model.model_file import Model
from onnxce.evaluation.model.scored import DeviceCheck
from onnxce.evaluation.model.scoring_graph import Scoring
from onnxce.evaluation.model.trying import Trial
from onnxce.evaluation.tasks.task import Shard, SideBySide
from onnxce.findings import Findings
from onnxce.runtime.providers import Provider


@dataclass(frozen=True)
class Job:
    """Pickled, it holds paths and no weights. Each model that gets a result has `metrics`, which stay empty.

    `indices`, `checked`, `of_baseline` and `checks_everything` are as in `Setup`.
    """

    models: Mapping[str, Model]
    scoring: Scoring
    metrics: Mapping[str, Metrics]
    providers: tuple[Provider, ...]
    baseline_provider: Provider | None
    batch_size: int
    side_by_side: SideBySide
    keep_losses: bool
    keep_predictions: bool
    keep_extremes: bool
    trials: tuple[Trial, ...]
    indices: Mapping[str, int]
    checked: Sequence[str]
    of_baseline: Sequence[str]
    checks_everything: bool
    key: str = field(default_factory=lambda: uuid.uuid4().hex)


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
    """`checks` have the number of the model that each is about."""

    accounts: list[Account]
    file: int = 0
    losses: list[Array] = field(default_factory=list)
    predictions: list[Array] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)
    checks: list[tuple[int, DeviceCheck]] = field(default_factory=list)
    extremes: dict[str, Extreme] = field(default_factory=dict)


def keep_larger(extremes: dict[str, Extreme], later: Mapping[str, Extreme]) -> None:
    for kind, extreme in later.items():
        if kind not in extremes or extreme.value > extremes[kind].value:
            extremes[kind] = extreme


# Scores some shards, and gives their results in order. It may be called again once it has given them all.
ScoreShards = Callable[[Iterable[Shard]], Iterator[ShardResult]]
