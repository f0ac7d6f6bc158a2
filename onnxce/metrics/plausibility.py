"""Metrics that say when scores, labels or texts are not what they are taken for."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from onnxce.divergence import NEARLY_ALL, is_distribution, is_one
from onnxce.findings import Finding, Severity
from onnxce.metrics.baseline import baseline_of
from onnxce.metrics.metric import Figures, Metric, Summary, total
from onnxce.models.measurements import confidence, mass
from onnxce.models.scores import Scores

_ENOUGH_POSITIONS = 20


@dataclass
class _Check(Metric):
    def compute(self) -> Figures:
        return {}


@dataclass
class _KindCheck(_Check):
    """Scores that belie an `input_kind` which `is_assumed` stop the run. Else the user or the model stands for it."""

    input_kind: str
    is_assumed: bool
    whose: ClassVar[str] = "model"

    def _found(self, message: str, is_telling: bool = True) -> Finding:
        severity: Severity = "wrong" if is_telling and self.is_assumed else "warning"
        return Finding(
            "input_kind", severity, f"the {self.whose}'s scores {message}", None if self.whose == "model" else 0
        )

    def _mismatch(self, sum_to_one: float, count: int) -> Iterator[Finding]:
        are_probabilities = sum_to_one >= NEARLY_ALL * count
        if self.input_kind != "logits" and not are_probabilities:
            yield self._found(
                f"are taken as {self.input_kind}, but in {count - sum_to_one:,.0f} of {count:,} rows "
                "the probabilities do not sum to 1; check --input-kind and --axis"
            )
        if self.input_kind == "logits" and are_probabilities:
            yield self._found(
                "sum to 1, as probabilities do, but are taken as logits; --input-kind says which they are"
            )


@dataclass
class ScoreKind(_KindCheck):
    name, needs = "the check of the model's scores", (mass, confidence)
    unit_mass: float = total()
    decisive: float = total()

    def update(self, scores: Scores) -> None:
        self.unit_mass += int(np.count_nonzero(is_one(scores.of(mass))))
        # Logits that lie within 1 of each other, as probabilities do, cannot be surer than this.
        self.decisive += int(np.count_nonzero(scores.of(confidence) > 1.02 * np.e / (np.e + scores.classes - 1)))

    def findings(self, summary: Summary) -> Iterator[Finding]:
        result = summary.figures
        count = result["count"]
        if mismatches := list(self._mismatch(self.unit_mass, count)):
            yield from mismatches
        elif self.input_kind == "logits" and not self.decisive and count >= _ENOUGH_POSITIONS:
            bins = result.get("reliability", ())
            if sum(each["count"] * (each["accuracy"] - each["confidence"]) for each in bins) > 0.1 * count:
                yield self._found("vary as little as probabilities do; if they are, use --input-kind probs", False)


@dataclass
class BaselineScoreKind(_KindCheck):
    name, needs_of_baseline, whose = "the check of the baseline's scores", (mass,), "baseline"
    baseline_unit_mass: float = total()

    def update(self, scores: Scores) -> None:
        self.baseline_unit_mass += int(np.count_nonzero(is_one(baseline_of(scores).of(mass))))

    def findings(self, summary: Summary) -> Iterator[Finding]:
        result = summary.figures
        return self._mismatch(self.baseline_unit_mass, result["count"])


@dataclass
class BinaryScoreKind(_KindCheck):
    """The classes of a binary logit `z` are 0 and `z`, so `z` is their mass."""

    name, needs = "the check of the model's binary scores", (mass,)
    beyond_unit: float = total()

    def update(self, scores: Scores) -> None:
        self.beyond_unit += int(np.count_nonzero(np.abs(scores.of(mass) - 0.5) > 0.51))

    def findings(self, summary: Summary) -> Iterator[Finding]:
        result = summary.figures
        if self.input_kind == "logits" and not self.beyond_unit and result["count"] >= _ENOUGH_POSITIONS:
            yield self._found("all lie between 0 and 1, as after a sigmoid; use --input-kind probs, or logits")


@dataclass
class BinaryBaselineScoreKind(BinaryScoreKind):
    name, needs_of_baseline, whose = "the check of the baseline's binary scores", (mass,), "baseline"

    def update(self, scores: Scores) -> None:
        super().update(baseline_of(scores))


@dataclass
class SoftLabelSums(_Check):
    name = "the check of the soft labels"
    odd_labels: float = total()

    def update(self, scores: Scores) -> None:
        if scores.soft_label is not None:
            self.odd_labels += int(np.count_nonzero(~is_distribution(scores.soft_label, -1)))

    def findings(self, summary: Summary) -> Iterator[Finding]:
        result = summary.figures
        if self.odd_labels:
            yield summary.finding(
                "soft_labels",
                "warning",
                f"in {self.odd_labels:,.0f} of {result['count']:,} rows the soft labels are negative or do not sum "
                "to 1; they count as they are",
            )


@dataclass
class Truncation(Metric):
    name = "truncated"
    most_tokens: int
    truncated: float = total()

    def update(self, scores: Scores) -> None:
        self.truncated += scores.batch.truncated

    def compute(self) -> Figures:
        return {self.name: int(self.truncated), "max_tokens": self.most_tokens}

    def findings(self, summary: Summary) -> Iterator[Finding]:
        if self.truncated:  # It is about the data, and so about no model.
            taken = f"{self.truncated:,.0f} of the texts were cut to the model's {self.most_tokens:,} tokens"
            yield Finding("truncated", "note", taken)
