"""The loss, and where it arises."""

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
