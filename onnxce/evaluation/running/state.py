"""How far a run has come."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxce.evaluation.metrics.loss import MeanLoss
from onnxce.evaluation.metrics.metric import Metrics
from onnxce.evaluation.running.job import ShardResult

TRIAL_KEYS = ("device_kl", "baseline_device_kl")


@dataclass
class State:
    """The merged metrics of the first `shards` shards. Shards merge in order, so this is all there is to keep.

    The `row` fields describe the saved losses. Their checksum is None in a checkpoint that has none.
    `predictions` are the bytes of the saved predictions so far, and their checksum.
    """

    metrics: Metrics
    batch_size: int
    shard_size: int
    shards: int = 0
    conditions: dict[str, Any] = field(default_factory=dict)
    findings: dict[str, str] = field(default_factory=dict)
    row_count: int = 0
    row_shape: list[int] | None = None
    row_checksum: int | None = 0
    predictions: tuple[int, int] = (0, 0)

    @property
    def totals(self) -> MeanLoss:
        return next(metric for metric in self.metrics if isinstance(metric, MeanLoss))

    @property
    def has_trial(self) -> bool:
        return not self.conditions.keys().isdisjoint(TRIAL_KEYS)

    def add(self, shard: ShardResult) -> None:
        """Several workers may each have made a trial. The earliest shard's counts, as it does with one worker."""
        self.metrics.merge(shard.metrics)
        late = TRIAL_KEYS if self.has_trial else ()
        conditions = {key: value for key, value in shard.conditions.items() if key not in late}
        for key in ("device", "baseline_device"):
            if key in self.conditions:
                conditions[key] = " + ".join(sorted({*self.conditions[key].split(" + "), conditions[key]}))
        self.shards, self.conditions = self.shards + 1, self.conditions | conditions
        self.findings = {key: text for key, text in shard.findings.items() if key not in late} | self.findings

    def stored(self) -> dict[str, Any]:
        fields = {name: value for metric in self.metrics for name, value in metric.state().items()}
        extremes = {name: value for name, value in fields.items() if isinstance(value, list)}
        sums = {name: np.asarray(value, np.float64).tolist() for name, value in fields.items() if name not in extremes}
        return {
            "shards": self.shards,
            "totals": {"sums": sums, "extremes": extremes},
            "conditions": self.conditions,
            "findings": self.findings,
            "row_count": self.row_count,
            "row_shape": self.row_shape,
            "predictions": self.predictions,
        }

    def restore(self, stored: Mapping[str, Any]) -> list[str]:
        """Drops the metrics that `stored` lacks, since they would count from zero, and names those that matter."""
        sums = stored["totals"]["sums"]
        fields = {name: np.array(value) if isinstance(value, list) else value for name, value in sums.items()}
        fields |= stored["totals"]["extremes"]
        lacking = {metric.name: metric for metric in self.metrics if metric.state().keys() - fields.keys()}
        self.metrics = Metrics(metric for metric in self.metrics if metric.name not in lacking)
        for metric in self.metrics:
            vars(metric).update({name: fields[name] for name in metric.state()})
        self.shards, self.conditions = stored["shards"], stored["conditions"]
        self.findings = stored.get("findings", {})
        self.row_count, self.row_shape = stored["row_count"], stored["row_shape"]
        self.predictions = tuple(stored.get("predictions", self.predictions))
        return [name for name, metric in lacking.items() if not metric.is_optional]
