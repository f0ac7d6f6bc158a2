"""The loss, its uncertainty, and where it arises."""

import math
from dataclasses import dataclass

import numpy as np

from onnxce.dtypes import Array
from onnxce.evaluation.metrics.metric import Figures, Metric, binned, total
from onnxce.evaluation.model.scored import Scored

POSITION_BINS = 32


@dataclass
class MeanLoss(Metric):
    """`Σ loss / Σ share`. Every evaluation has it, and it also says how far the evaluation has come."""

    name = "loss"
    loss: float = total()
    share: float = total()
    count: float = total()
    examples: float = total()

    def update(self, scored: Scored) -> None:
        self.loss += scored.loss.sum()
        self.share += scored.share.sum()
        self.count += scored.count
        self.examples += len(scored.counts)

    def compute(self) -> Figures:
        return {"loss": float(self.loss / self.share), "count": int(self.count), "total_weight": float(self.share)}


@dataclass
class StandardError(Metric):
    """Of the ratio `Σ loss / Σ share`, taking positions as independent. Without weights it is `s / √n`."""

    name = "loss_standard_error"
    loss: float = total()
    share: float = total()
    count: float = total()
    loss_loss: float = total()
    loss_share: float = total()
    share_share: float = total()

    def update(self, scored: Scored) -> None:
        loss, share = scored.loss, scored.share
        self.loss += loss.sum()
        self.share += share.sum()
        self.count += scored.count
        self.loss_loss += _dot(loss, loss)
        self.loss_share += _dot(loss, share)
        self.share_share += _dot(share, share)

    def compute(self) -> Figures:
        count, mean = self.count, self.loss / self.share
        if count < 2 or not math.isfinite(mean):
            return {self.name: None}
        squares = self.loss_loss - 2 * mean * self.loss_share + mean * mean * self.share_share
        return {self.name: math.sqrt(max(squares, 0) * count / (count - 1)) / abs(float(self.share))}


def _dot(first: Array, second: Array) -> float:
    """Not `np.dot`, whose last digits vary with the number of threads."""
    return float(np.einsum("i,i", first, second))


@dataclass
class LossByPosition(Metric):
    """The mean loss in bins along a window of `context` tokens."""

    name = "loss_by_position"
    context: int
    by_position: Array = total()

    @property
    def _width(self) -> int:
        return -(-self.context // POSITION_BINS)

    def update(self, scored: Scored) -> None:
        self.by_position += binned(np.nonzero(scored.counts)[1] // self._width, POSITION_BINS, None, scored.loss)

    def compute(self) -> Figures:
        return {
            self.name: [
                {"position": index * self._width + 1, "count": int(count), "loss": loss / count}
                for index, (count, loss) in enumerate(self.by_position.T.tolist())
                if count
            ]
        }
