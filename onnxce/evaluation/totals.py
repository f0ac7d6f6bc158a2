"""Float64 sums that can be merged, so that no figure is a mean of means."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import InputError

KEPT_EXTREMES = 20

Record = dict[str, Any]


@dataclass
class Totals:
    """`sums` add up. `extremes` keep the records of highest `score`, and of equals the earliest."""

    sums: dict[str, Array] = field(default_factory=dict)
    extremes: dict[str, list[Record]] = field(default_factory=dict)

    def add(self, name: str, amount: Any) -> None:
        if name in self.sums and self.sums[name].shape != np.shape(amount):
            raise InputError("the number of classes differs between parts of the data")
        self.sums[name] = self.sums.get(name, 0.0) + np.asarray(amount, np.float64)

    def offer(self, name: str, records: list[Record]) -> None:
        ranked = sorted([*self.extremes.get(name, []), *records], key=lambda record: -record["score"])
        self.extremes[name] = ranked[:KEPT_EXTREMES]

    def merge(self, later: "Totals") -> None:
        for name, amount in later.sums.items():
            self.add(name, amount)
        for name, records in later.extremes.items():
            self.offer(name, records)

    def __getitem__(self, name: str) -> float:
        return float(self.sums.get(name, 0.0))

    def to_dict(self) -> dict[str, Any]:
        return {
            "sums": {name: values.tolist() for name, values in self.sums.items()},
            "extremes": self.extremes,
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Totals":
        sums = {name: np.asarray(values, np.float64) for name, values in stored["sums"].items()}
        return cls(sums, {name: list(records) for name, records in stored["extremes"].items()})
