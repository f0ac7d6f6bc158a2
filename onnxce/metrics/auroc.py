"""The area under the ROC curve of a model with two classes, in bounded memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from onnxce.findings import Finding
from onnxce.graph.builder import fixed
from onnxce.metrics.metric import Figures, Metric, Summary, total
from onnxce.metrics.tally import merged, tallied
from onnxce.models.measurements import margin
from onnxce.models.model import Model
from onnxce.models.scores import Scores

MAX_LEVELS = 2**16
PROMISED_ERROR = 0.001


@dataclass
class Auroc(Metric):
    """`auroc_levels` tallies the two labels by score. It is exact up to `MAX_LEVELS` different scores.

    Beyond that, scores lose their last `auroc_bits`: as few as will do, so that the order of the data does not matter.
    """

    name, needs = "auroc", (margin,)
    auroc_levels: Any = total()
    auroc_bits: float = total()

    def applies_to(self, model: Model) -> bool:
        logits, axis = model.declared_logits or (), model.loss.axis
        classes = fixed(logits[axis]) if -len(logits) <= axis < len(logits) else None
        return model.role.is_reported and (model.loss.binary or classes in (None, 2))

    def update(self, scores: Scores) -> None:
        if scores.classes == 2 and scores.count:
            bits = (scores.of(margin).astype(np.float32) + np.float32(0)).view(np.int32).astype(np.int64)
            in_order = np.where(bits < 0, -1 - bits, bits + 2**31)
            self.auroc_levels = tallied(in_order, scores.label == 0, scores.label == 1)

    def merge(self, later: Self) -> None:
        bits = max(self.auroc_bits, later.auroc_bits)
        levels = merged(*(_without(each.auroc_levels, bits - each.auroc_bits) for each in (self, later)))
        while np.size(levels) > 3 * MAX_LEVELS:
            levels, bits = merged(_without(levels, 1)), bits + 1
        self.auroc_levels, self.auroc_bits = levels, bits

    def _area_and_doubt(self) -> tuple[float | None, float]:
        """A tie counts half. Ties that the lost bits made could have gone either way."""
        if np.ndim(self.auroc_levels) == 0:
            return None, 0
        _, no, yes = self.auroc_levels
        pairs, tied = no.sum() * yes.sum(), (no * yes).sum() / 2
        if not pairs:
            return None, 0
        return float(((yes * np.cumsum(no)).sum() - tied) / pairs), tied / pairs * bool(self.auroc_bits)

    def compute(self) -> Figures:
        return {self.name: self._area_and_doubt()[0]}

    def findings(self, summary: Summary) -> Iterator[Finding]:
        if (doubt := self._area_and_doubt()[1]) > PROMISED_ERROR:
            found = f"many scores are nearly equal, so auroc is certain only to ±{doubt:.2g}"
            yield summary.finding("auroc", "warning", f"{found}; --save-predictions has them")


def _without(levels: Any, bits: float) -> Any:
    return np.array([levels[0] // 2**bits, *levels[1:]]) if bits and np.ndim(levels) else levels
