"""The loss, and where it arises."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxce.data.spec import WindowSpec
from onnxce.dtypes import Array
from onnxce.metrics.metric import Figures, Metric, binned, total
from onnxce.models.model import Model
from onnxce.models.scores import Scores

POSITION_BINS = 32


@dataclass
class MeanLoss(Metric):
    """`Σ loss / Σ weight`. Every evaluation has it, and it also says how far the evaluation has come."""

    name = "loss"
    loss: float = total()
    weight: float = total()
    count: float = total()
    examples: float = total()

    def applies_to(self, model: Model) -> bool:
        return True

    def update(self, scores: Scores) -> None:
        self.loss += scores.loss.sum()
        self.weight += scores.weight.sum()
        self.count += scores.count
        self.examples += len(scores.valid)

    def compute(self) -> Figures:
        return {"loss": float(self.loss / self.weight), "count": int(self.count), "total_weight": float(self.weight)}


@dataclass
class LossByPosition(Metric):
    """The mean loss in bins along a window of `context` tokens."""

    name = "loss_by_position"
    context: int
    by_position: Array = total()

    @property
    def _width(self) -> int:
        return -(-self.context // POSITION_BINS)

    def update(self, scores: Scores) -> None:
        self.by_position += binned(np.nonzero(scores.valid)[1] // self._width, POSITION_BINS, None, scores.loss)

    def compute(self) -> Figures:
        firsts = range(1, POSITION_BINS * self._width + 1, self._width)
        bins = zip(firsts, *self.by_position.tolist(), strict=True)
        means = [{"position": first, "count": int(count), "loss": loss / count} for first, count, loss in bins if count]
        return {self.name: means}


@dataclass
class Perplexity(Metric):
    """What follows from the mean loss of a text that has these `totals`."""

    name = "perplexity"
    windows: WindowSpec
    totals: Mapping[str, Any]

    def finish(self, figures: Figures) -> Figures:
        tokens, size, words = self.totals["tokens"], self.totals["bytes"], self.totals.get("words")
        size = None if "masked" in self.totals else size  # Its losses are no code's lengths.
        # Unscored tokens are taken to cost the mean; leaving them free would flatter the model.
        loss = figures["loss"] * tokens
        own = {
            self.name: _exp(figures["loss"]),
            "bits_per_byte": loss / size / math.log(2) if size else None,
            "unscored": tokens - figures["count"],
            **{key: getattr(self.windows, key) for key in ("context", "stride", "bos", "bos_each_window")},
            **self.totals,
        }
        if "documents" in self.totals:
            own["word_perplexity"] = _exp(loss / words) if words else None
        if "baseline_loss" in figures:
            own["baseline_perplexity"] = _exp(figures["baseline_loss"])
            own["perplexity_change"] = own[self.name] - own["baseline_perplexity"]
        return own | figures


def _exp(loss: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(loss))
