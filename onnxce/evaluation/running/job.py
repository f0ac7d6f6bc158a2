"""What a worker is told once, and what it returns for each shard."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnxce.dtypes import Array
from onnxce.evaluation.metrics.metric import Metrics
from onnxce.evaluation.model.model_file import Model
from onnxce.evaluation.model.scoring_graph import Scoring
from onnxce.evaluation.model.trying import Trial
from onnxce.evaluation.tasks.task import SideBySide
from onnxce.runtime.providers import Provider


@dataclass(frozen=True)
class Job:
    """Pickled, it holds paths and no weights. Each model that gets a result has `metrics`, which stay empty."""

    models: Mapping[str, Model]
    scoring: Scoring
    metrics: Mapping[str, Metrics]
    providers: tuple[Provider, ...]
    baseline_provider: Provider | None
    batch_size: int
    side_by_side: SideBySide
    keep_losses: bool
    keep_predictions: bool
    trials: tuple[Trial, ...]
    key: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass
class Account:
    """What is known of one model: its metrics, where and how it ran, and the first warning of each kind."""

    metrics: Metrics
    conditions: dict[str, Any] = field(default_factory=dict)
    findings: dict[str, str] = field(default_factory=dict)


class ShardResult(NamedTuple):
    file: int
    accounts: list[Account]
    losses: list[Array]
    predictions: list[Array]
