"""How far a run has come."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from onnxce.checks.device import Coverage
from onnxce.evaluation.running.job import Account, Extreme, ShardResult, keep_larger
from onnxce.findings import Finding, Findings
from onnxce.metrics.loss import MeanLoss
from onnxce.metrics.metric import Metrics

CHECKS = "checks"


@dataclass
class State:
    """Each model's account of the first `shards` shards. Shards merge in order, so this is all there is to keep.

    The `row` fields describe the saved losses. Their checksum is None in a checkpoint that has none.
    `predictions` are the bytes of the saved predictions so far, and their checksum.
    `coverage` goes by a model's number.
    """

    accounts: list[Account]
    batch_size: int
    shard_size: int
    shards: int = 0
    row_count: int = 0
    row_shape: list[int] | None = None
    row_checksum: int | None = 0
    predictions: tuple[int, int] = (0, 0)
    findings: Findings = field(default_factory=Findings)
    coverage: dict[int, Coverage] = field(default_factory=lambda: defaultdict(Coverage))
    extremes: dict[str, Extreme] = field(default_factory=dict)
    seconds_checking: float = 0.0

    @property
    def totals(self) -> MeanLoss:
        return next(metric for metric in self.accounts[0].metrics if isinstance(metric, MeanLoss))

    def add(self, shard: ShardResult) -> None:
        self.shards += 1
        for ours, later in zip(self.accounts, shard.accounts, strict=True):
            ours.metrics.merge(later.metrics)
            conditions = dict(later.conditions)
            for key in ours.conditions.keys() & {"device", "baseline_device"}:
                conditions[key] = " + ".join(sorted({*ours.conditions[key].split(" + "), conditions[key]}))
            ours.conditions = ours.conditions | conditions
        self.add_checks(shard)

    def add_checks(self, shard: ShardResult) -> None:
        """All that counts of a shard that ran again."""
        self.findings.merge(shard.findings)
        for index, coverage in shard.coverage.items():
            self.coverage[index] += coverage
        self.seconds_checking += shard.seconds_checking
        checked = {(each.shard, each.example) for each in shard.extremes.values() if each.is_checked}
        keep_larger(self.extremes, shard.extremes)
        for kind, each in self.extremes.items():
            self.extremes[kind] = each._replace(is_checked=each.is_checked or (each.shard, each.example) in checked)

    @property
    def _as_stored(self) -> list[Account]:
        """Format 1 has the baseline last."""
        return [*self.accounts[1:], self.accounts[0]]

    def stored(self) -> dict[str, Any]:
        first, *others = map(_stored, self._as_stored)
        rows = {"row_count": self.row_count, "row_shape": self.row_shape, "predictions": self.predictions}
        checks = {
            "findings": [finding._asdict() for finding in self.findings],
            "coverage": {str(index): asdict(each) for index, each in self.coverage.items()},
            "extremes": self.extremes,
        }
        return {"shards": self.shards, **first, **rows, CHECKS: checks} | ({"other models": others} if others else {})

    def restore(self, stored: Mapping[str, Any]) -> list[str]:
        """Drops the metrics that `stored` lacks, since they would count from zero, and names those that matter."""
        pairs = zip(self._as_stored, [stored, *stored.get("other models", ())], strict=True)
        lacking = [name for account, its in pairs for name in _restore(account, its)]
        self.shards, self.row_count, self.row_shape = stored["shards"], stored["row_count"], stored["row_shape"]
        self.predictions = tuple(stored.get("predictions", self.predictions))
        checks = stored[CHECKS]
        self.findings = Findings(Finding(**finding) for finding in checks["findings"])
        self.coverage |= {int(index): Coverage(**each) for index, each in checks["coverage"].items()}
        self.extremes = {kind: Extreme(*each) for kind, each in checks["extremes"].items()}
        return list(dict.fromkeys(lacking))


def _stored(account: Account) -> dict[str, Any]:
    fields = {name: value for metric in account.metrics for name, value in metric.state().items()}
    extremes = {name: value for name, value in fields.items() if isinstance(value, list)}
    sums = {name: np.asarray(value, np.float64).tolist() for name, value in fields.items() if name not in extremes}
    totals = {"sums": sums, "extremes": extremes}
    return {"totals": totals, "conditions": account.conditions}


def _restore(account: Account, stored: Mapping[str, Any]) -> list[str]:
    sums = stored["totals"]["sums"]
    fields = {name: np.array(value) if isinstance(value, list) else value for name, value in sums.items()}
    fields |= stored["totals"]["extremes"]
    lacking = {metric.name: metric for metric in account.metrics if metric.state().keys() - fields.keys()}
    account.metrics = Metrics(metric for metric in account.metrics if metric.name not in lacking)
    for metric in account.metrics:
        vars(metric).update({name: fields[name] for name in metric.state()})
    account.conditions = stored["conditions"]
    return [name for name, metric in lacking.items() if not metric.is_optional]
