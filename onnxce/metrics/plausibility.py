"""Metrics that say when scores, labels or texts are not what they are taken for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from onnxce.divergence import NEARLY_ALL, is_distribution, is_one
from onnxce.dtypes import Array
from onnxce.findings import Finding
from onnxce.metrics.metric import Figures, Metric, Summary, total
from onnxce.models.measurements import confidence, mass
from onnxce.models.model import Model
from onnxce.models.scores import Scores

_ENOUGH_POSITIONS = 20
_ENOUGH_FOR_CHANCE, _ENOUGH_IF_NONE_RIGHT, _LEAST_MOVED = 50, 20, 10
_ENOUGH_OF_A_CLASS, _NEARLY_ALWAYS = 3, 0.7
_CLEAR_GAIN = 0.2  # Of the way from chance to all right.


@dataclass
class _KindOfScores(Metric):
    """Scores that belie a kind which onnxce only assumed stop the run, if it `may_stop`."""

    is_binary: ClassVar[bool]
    may_stop: bool

    def applies_to(self, model: Model) -> bool:
        is_known = model.activation or model.gives_margins or model.signature.has_spans
        return model.loss.binary == self.is_binary and not (is_known or model.is_copy)

    def _found(self, model: Model, message: str, is_certain: bool = True) -> Finding:
        stops = is_certain and self.may_stop and model.kind_is_assumed
        return model.finding("input_kind", "wrong" if stops else "warning", f"{model.name}'s scores {message}")


@dataclass
class ScoreKind(_KindOfScores):
    name, needs, is_binary = "the check of the scores", (mass, confidence), False
    unit_mass: float = total()
    decisive: float = total()

    def update(self, scores: Scores) -> None:
        self.unit_mass += int(np.count_nonzero(is_one(scores.of(mass))))
        # Logits that lie within 1 of each other, as probabilities do, cannot be surer than this.
        self.decisive += int(np.count_nonzero(scores.of(confidence) > 1.02 * np.e / (np.e + scores.classes - 1)))

    def findings(self, summary: Summary) -> Iterator[Finding]:
        model, count = summary.model, summary.figures["count"]
        are_probabilities = self.unit_mass >= NEARLY_ALL * count
        if model.input_kind != "logits":
            if not are_probabilities:
                found = f"are taken as {model.input_kind}, but in {count - self.unit_mass:,.0f} of {count:,} rows"
                yield self._found(model, f"{found} the probabilities do not sum to 1; check --input-kind and --axis")
        elif are_probabilities:
            found = "sum to 1, as probabilities do, but are taken as logits"
            yield self._found(model, f"{found}; --input-kind says which they are")
        elif not self.decisive and count >= _ENOUGH_POSITIONS:
            bins = summary.figures.get("reliability", ())
            if sum(each["count"] * (each["accuracy"] - each["confidence"]) for each in bins) > 0.1 * count:
                found = "vary as little as probabilities do; if they are, use --input-kind probs"
                yield self._found(model, found, is_certain=False)


@dataclass
class BinaryScoreKind(_KindOfScores):
    """The classes of a binary logit `z` are 0 and `z`, so `z` is their mass."""

    name, needs, is_binary = "the check of the binary scores", (mass,), True
    beyond_unit: float = total()

    def update(self, scores: Scores) -> None:
        self.beyond_unit += int(np.count_nonzero(np.abs(scores.of(mass) - 0.5) > 0.51))

    def findings(self, summary: Summary) -> Iterator[Finding]:
        is_enough = summary.figures["count"] >= _ENOUGH_POSITIONS
        if summary.model.input_kind == "logits" and not self.beyond_unit and is_enough:
            found = "all lie between 0 and 1, as after a sigmoid; use --input-kind probs, or logits"
            yield self._found(summary.model, found)


@dataclass
class SoftLabelSums(Metric):
    name = "the check of the soft labels"
    odd_labels: float = total()

    def applies_to(self, model: Model) -> bool:
        return model.role.is_primary  # Labels are shared, so check them once.

    def update(self, scores: Scores) -> None:
        if scores.soft_label is not None:
            self.odd_labels += int(np.count_nonzero(~is_distribution(scores.soft_label, -1)))

    def findings(self, summary: Summary) -> Iterator[Finding]:
        if self.odd_labels:
            rows = f"in {self.odd_labels:,.0f} of {summary.figures['count']:,} rows"
            found = f"{rows} the soft labels are negative or do not sum to 1; they count as they are"
            yield summary.finding("soft_labels", "warning", found)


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


@dataclass
class AgainstChance(Metric):
    """Reads the totals of `PerClass` and `Confusion`. Chance is guessing each class as often as the model does."""

    name = "the check against chance"
    label_offset: int

    def findings(self, summary: Summary) -> Iterator[Finding]:
        if "per_class" not in summary.totals:
            return
        counts, correct, *_, predicted = summary.totals["per_class"]
        count, right = counts.sum(), correct.sum()
        labels, predictions = counts / count, predicted / count
        cells = summary.totals.get("confusion_cells", 0)
        for step in (-1, 1) if np.ndim(cells) else ():
            label, prediction = np.divmod(cells[0], len(labels))
            moved = cells[1][prediction - label == step].sum()
            chance = float(np.roll(labels, step) @ predictions)
            stays_in_range = labels[0 if step < 0 else -1] == 0
            is_clear = _surprise(moved, count, chance) > 3 and _gain(moved, count, chance) >= _CLEAR_GAIN
            if stays_in_range and moved >= max(_LEAST_MOVED, 3 * right) and is_clear:
                found = f"accuracy is {right / count:.1%}, but {moved / count:.1%} with every label moved by {step:+}"
                remedy = f"so the classes are numbered otherwise; use --label-offset {self.label_offset + step}"
                yield summary.finding("label_offset", "wrong", f"{found}, {remedy}")
                return
        # Where one class is nearly all the data, good models do no better than their own frequencies.
        chance = float(labels @ predictions) if labels.max() < 0.9 else 1 / len(labels)
        if not _beats(right, count, chance) and (summary.figures.get("auroc") or 0) < 0.7:
            found = f"accuracy is {right / count:.1%}, no better than chance ({chance or 1 / len(labels):.1%})"
            order = "the order of the classes (--classes, --label-offset), of the columns (--column)"
            yield summary.finding("chance", "warning", f"{found}; check {order}, and how the inputs are prepared")
        elif np.ndim(cells) and (mistaken := _taken_for_others(cells, counts)):
            found = f"nearly always, {', '.join(f'label {own} is taken for {other}' for own, other in mistaken[:3])}"
            remedy = "give the labels as names, or list their numbers in the model's order with --classes"
            yield summary.finding("classes", "warning", f"{found}, as if the classes were in another order; {remedy}")


def _taken_for_others(cells: Array, counts: Array) -> list[tuple[int, int]]:
    """Pairs of label and prediction, if half the classes or more are each taken for another of their own.

    One large class that keeps its number, as a tagger's O does, lifts such a run well above chance.
    """
    label, prediction = np.divmod(cells[0].astype(np.int64), len(counts))
    is_usual = (counts[label] >= _ENOUGH_OF_A_CLASS) & (cells[1] >= _NEARLY_ALWAYS * counts[label])
    is_alone = np.bincount(prediction[is_usual], minlength=len(counts))[prediction] == 1
    pairs = np.array([label, prediction]).T[is_usual & is_alone & (label != prediction)]
    is_most = len(pairs) >= max(2, np.count_nonzero(counts >= _ENOUGH_OF_A_CLASS) / 2)
    return list(map(tuple, pairs.tolist())) if is_most else []


def _surprise(right: float, count: float, chance: float) -> float:
    """In standard deviations."""
    return (right - count * chance) / math.sqrt(max(count * chance * (1 - chance), 1e-9))


def _gain(right: float, count: float, chance: float) -> float:
    return (right / count - chance) / max(1 - chance, 1e-9)


def _beats(right: float, count: float, chance: float) -> bool:
    """Few positions get the benefit of the doubt, unless they are far below chance."""
    surprise, gain = _surprise(right, count, chance), _gain(right, count, chance)
    if count < _ENOUGH_FOR_CHANCE:
        return surprise > -3 and (right > 0 or count < _ENOUGH_IF_NONE_RIGHT)
    return gain >= _CLEAR_GAIN or (surprise >= 2.5 and (gain >= 0.02 or right >= 2 * count * chance))
