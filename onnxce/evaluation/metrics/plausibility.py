"""Metrics that say when scores, labels or texts are not what they are taken for."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxce.evaluation.metrics.baseline import baseline_of
from onnxce.evaluation.metrics.metric import Figures, Metric, total
from onnxce.evaluation.model.checks import is_distribution, is_one
from onnxce.evaluation.model.measurements import confidence, mass
from onnxce.evaluation.model.scored import Scored

_NEARLY_ALL = 0.9
_ENOUGH_POSITIONS = 20


@dataclass
class _Check(Metric):
    def compute(self) -> Figures:
        return {}


@dataclass
class ScoreKind(_Check):
    name, needs = "the check of the model's scores", (mass, confidence)
    input_kind: str
    unit_mass: float = total()
    decisive: float = total()

    def update(self, scored: Scored) -> None:
        self.unit_mass += int(np.count_nonzero(is_one(scored.of(mass))))
        # Logits that lie within 1 of each other, as probabilities do, cannot be surer than this.
        self.decisive += int(np.count_nonzero(scored.of(confidence) > 1.02 * np.e / (np.e + scored.classes - 1)))

    def warnings(self, result: Mapping[str, Any]) -> Iterator[str]:
        count = result["count"]
        if mismatch := _mismatch("model", self.input_kind, self.unit_mass, count):
            yield mismatch
        elif self.input_kind == "logits" and not self.decisive and count >= _ENOUGH_POSITIONS:
            bins = result.get("reliability", ())
            if sum(each["count"] * (each["accuracy"] - each["confidence"]) for each in bins) > 0.1 * count:
                yield "the model's scores vary as little as probabilities do; if they are, use --input-kind probs"


@dataclass
class BaselineScoreKind(_Check):
    name, needs_of_baseline = "the check of the baseline's scores", (mass,)
    input_kind: str
    baseline_unit_mass: float = total()

    def update(self, scored: Scored) -> None:
        self.baseline_unit_mass += int(np.count_nonzero(is_one(baseline_of(scored).of(mass))))

    def warnings(self, result: Mapping[str, Any]) -> Iterator[str]:
        if mismatch := _mismatch("baseline", self.input_kind, self.baseline_unit_mass, result["count"]):
            yield mismatch


@dataclass
class BinaryScoreKind(_Check):
    """The classes of a binary logit `z` are 0 and `z`, so `z` is their mass."""

    name, needs = "the check of the model's binary scores", (mass,)
    input_kind: str
    beyond_unit: float = total()

    def update(self, scored: Scored) -> None:
        self.beyond_unit += int(np.count_nonzero(np.abs(scored.of(mass) - 0.5) > 0.51))

    def warnings(self, result: Mapping[str, Any], whose: str = "model") -> Iterator[str]:
        if self.input_kind == "logits" and not self.beyond_unit and result["count"] >= _ENOUGH_POSITIONS:
            yield f"the {whose}'s scores all lie between 0 and 1; if they are probabilities, use --input-kind probs"


@dataclass
class BinaryBaselineScoreKind(BinaryScoreKind):
    name, needs_of_baseline = "the check of the baseline's binary scores", (mass,)

    def update(self, scored: Scored) -> None:
        super().update(baseline_of(scored))

    def warnings(self, result: Mapping[str, Any], whose: str = "baseline") -> Iterator[str]:
        return super().warnings(result, whose)


@dataclass
class SoftLabelSums(_Check):
    name = "the check of the soft labels"
    odd_labels: float = total()

    def update(self, scored: Scored) -> None:
        if scored.soft_label is not None:
            self.odd_labels += int(np.count_nonzero(~is_distribution(scored.soft_label, -1)))

    def warnings(self, result: Mapping[str, Any]) -> Iterator[str]:
        if self.odd_labels:
            yield (
                f"in {self.odd_labels:,.0f} of {result['count']:,} rows the soft labels are negative or do not sum "
                "to 1; they count as they are"
            )


@dataclass
class Truncation(Metric):
    name = "truncated"
    most_tokens: int
    truncated: float = total()

    def update(self, scored: Scored) -> None:
        self.truncated += scored.batch.truncated

    def compute(self) -> Figures:
        return {self.name: int(self.truncated), "max_tokens": self.most_tokens}


def _mismatch(whose: str, input_kind: str, sum_to_one: float, count: int) -> str | None:
    are_probabilities = sum_to_one >= _NEARLY_ALL * count
    if input_kind != "logits" and not are_probabilities:
        return (
            f"the {whose}'s scores are taken as {input_kind}, but in {count - sum_to_one:,.0f} of {count:,} rows "
            "the probabilities do not sum to 1; check --input-kind and --axis"
        )
    if input_kind == "logits" and are_probabilities:
        return (
            f"the {whose}'s scores sum to 1, as probabilities do, but are taken as logits; "
            "use its logits, or eval with --input-kind probs"
        )
    return None
