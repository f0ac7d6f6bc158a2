"""How far a run has come."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxce.evaluation.metrics.loss import MeanLoss
from onnxce.evaluation.metrics.metric import Metrics
from onnxce.evaluation.running.job import Account, ShardResult

_TRIAL_KEYS = ("device_kl", "baseline_device_kl")


@dataclass
class State:
    """Each model's account of the first `shards` shards. Shards merge in order, so this is all there is to keep.

    The `row` fields describe the saved losses. Their checksum is None in a checkpoint that has none.
    `predictions` are the bytes of the saved predictions so far, and their checksum.
    """

    accounts: list[Account]
    batch_size: int
    shard_size: int
    shards: int = 0
    row_count: int = 0
    row_shape: list[int] | None = None
    row_checksum: int | None = 0
    predictions: tuple[int, int] = (0, 0)

    @property
    def totals(self) -> MeanLoss:
        return next(metric for metric in self.accounts[0].metrics if isinstance(metric, MeanLoss))

    @property
    def has_trial(self) -> bool:
        return any(key in account.conditions for account in self.accounts for key in _TRIAL_KEYS)

    def add(self, shard: ShardResult) -> None:
        """Several workers may each have made a trial. The earliest shard's counts, as it does with one worker."""
        late, self.shards = _TRIAL_KEYS if self.has_trial else (), self.shards + 1
        for ours, later in zip(self.accounts, shard.accounts, strict=True):
            ours.metrics.merge(later.metrics)
            conditions = {key: value for key, value in later.conditions.items() if key not in late}
            for key in ours.conditions.keys() & {"device", "baseline_device"}:
                conditions[key] = " + ".join(sorted({*ours.conditions[key].split(" + "), conditions[key]}))
            ours.conditions = ours.conditions | conditions
            ours.findings = {key: text for key, text in later.findings.items() if key not in late} | ours.findings

    def stored(self) -> dict[str, Any]:
        first, *others = map(_stored, self.accounts)
        rows = {"row_count": self.row_count, "row_shape": self.row_shape, "predictions": self.predictions}
        return {"shards": self.shards, **first, **rows} | ({"other models": others} if others else {})

    def restore(self, stored: Mapping[str, Any]) -> list[str]:
        """Drops the metrics that `stored` lacks, since they would count from zero, and names those that matter."""
        pairs = zip(self.accounts, [stored, *stored.get("other models", ())], strict=True)
        lacking = [name for account, its in pairs for name in _restore(account, its)]
        self.shards, self.row_count, self.row_shape = stored["shards"], stored["row_count"], stored["row_shape"]
        self.predictions = tuple(stored.get("predictions", self.predictions))
        return list(dict.fromkeys(lacking))


def _stored(account: Account) -> dict[str, Any]:
    fields = {name: value for metric in account.metrics for name, value in metric.state().items()}
    extremes = {name: value for name, value in fields.items() if isinstance(value, list)}
    sums = {name: np.asarray(value, np.float64).tolist() for name, value in fields.items() if name not in extremes}
    totals = {"sums": sums, "extremes": extremes}
    return {"totals": totals, "conditions": account.conditions, "findings": account.findings}


def _restore(account: Account, stored: Mapping[str, Any]) -> list[str]:
    sums = stored["totals"]["sums"]
    fields = {name: np.array(value) if isinstance(value, list) else value for name, value in sums.items()}
    fields |= stored["totals"]["extremes"]
    lacking = {metric.name: metric for metric in account.metrics if metric.state().keys() - fields.keys()}
    account.metrics = Metrics(metric for metric in account.metrics if metric.name not in lacking)
    for metric in account.metrics:
        vars(metric).update({name: fields[name] for name in metric.state()})
    account.conditions, account.findings = stored["conditions"], stored.get("findings", {})
    return [name for name, metric in lacking.items() if not metric.is_optional]
