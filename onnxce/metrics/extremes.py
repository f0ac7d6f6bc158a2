"""The positions and passages of highest loss, or on which a model and its baseline disagree most."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxce.data.assets import Assets
from onnxce.dtypes import Array
from onnxce.findings import Finding
from onnxce.metrics.baseline import kl_of
from onnxce.metrics.metric import KEPT_RECORDS, Figures, Metric, PairedMetric, Record, Summary, ranking
from onnxce.models.measurements import confidence, kl, prediction
from onnxce.models.model import Model
from onnxce.models.scores import Scores

PASSAGE_TOKENS = 48


@dataclass
class WorstPositions(Metric):
    name, needs, needs_of_baseline = "worst_rows", (prediction, confidence), (prediction,)
    worst_rows: list[Record] = ranking()

    def applies_to(self, model: Model) -> bool:
        return True

    def update(self, scores: Scores) -> None:
        self.worst_rows += _highest(scores, scores.loss)

    def findings(self, summary: Summary) -> Iterator[Finding]:
        for record in summary.figures[self.name][:1]:
            if math.isinf(record["loss"]):
                found = f"{summary.model.name}'s loss is not finite at {_place(record)}: its label has probability 0"
                yield summary.model.finding("infinite_loss", "warning", found)


@dataclass
class Disagreements(PairedMetric):
    name, needs, needs_of_baseline = "disagreements", (prediction, confidence, kl), (prediction,)
    disagreements: list[Record] = ranking()

    def update(self, scores: Scores) -> None:
        self.disagreements += _highest(scores, kl_of(scores))

    def findings(self, summary: Summary) -> Iterator[Finding]:
        if math.isinf(summary.figures.get("kl", 0)):
            found = f"KL is not finite at {_place(summary.figures[self.name][0])}"
            cause = "the model gives probability 0 to a class that the baseline does not"
            yield summary.finding("infinite_kl", "warning", f"{found}: {cause}")


@dataclass
class _Passages(Metric):
    assets: Assets

    def finish(self, figures: Figures) -> Figures:
        passages = [passage | {"text": self.assets.text_of(passage["tokens"])} for passage in figures[self.name]]
        return figures | {self.name: passages}


@dataclass
class HardestPassages(_Passages):
    name = "hardest_passages"
    hardest_passages: list[Record] = ranking()

    def update(self, scores: Scores) -> None:
        self.hardest_passages += _passages(scores, scores.loss)


@dataclass
class DisagreeingPassages(PairedMetric, _Passages):
    name, needs = "disagreeing_passages", (kl,)
    disagreeing_passages: list[Record] = ranking()

    def update(self, scores: Scores) -> None:
        self.disagreeing_passages += _passages(scores, kl_of(scores))


def _place(record: Record) -> str:
    return f"{record['file']}, row {record['row']}" + (f", position {record['position']}" if record["position"] else "")


def _highest(scores: Scores, score: Array) -> list[Record]:
    least = np.partition(score, -KEPT_RECORDS)[-KEPT_RECORDS] if len(score) > KEPT_RECORDS else -math.inf
    candidates = np.flatnonzero(score >= least)
    chosen = candidates[np.argsort(-score[candidates], kind="stable")[:KEPT_RECORDS]]
    columns = {
        "score": score,
        "loss": scores.loss,
        "label": scores.label,
        "prediction": scores.of(prediction),
        "confidence": scores.confidence,
    }
    if scores.baseline is not None:
        columns["baseline_prediction"] = scores.baseline.of(prediction)
    values = zip(*(column[chosen].tolist() for column in columns.values()), strict=True)
    records = (dict(zip(columns, row, strict=True)) for row in values)
    return [place | record for place, record in zip(scores.places(chosen), records, strict=True)]


def _passages(scores: Scores, score: Array) -> list[Record]:
    """Runs of scored tokens, with their mean score. A short remainder joins the runs before it."""
    by_example = np.split(np.arange(scores.count), np.cumsum(scores.valid.sum(axis=1)))
    runs = []
    for numbers in filter(len, by_example):
        runs += np.array_split(numbers, max(len(numbers) // PASSAGE_TOKENS, 1))
    return [
        place | {"score": float(score[run].mean()), "tokens": scores.label[run].tolist(), "values": score[run].tolist()}
        for place, run in zip(scores.places(np.array([run[0] for run in runs], np.int64)), runs, strict=True)
    ]
