"""How sure the figures are. Tokens of a text and pixels of an image go together, so only whole units count."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from onnxce.dtypes import Array
from onnxce.metrics.metric import Figures, Metric, total
from onnxce.models.measurements import prediction
from onnxce.models.scores import LABEL, LOSS, WEIGHT, Scores

CONFIDENCE = 0.95

_COUNT, _WEIGHT, _LOSS, _LOSS_CHANGE, _CORRECT_CHANGE = range(5)
_NO_SPREAD = 1e-12
_ERROR_KEYS = ("loss_standard_error", "loss_standard_error_by_unit")
_MOST_DEGREES = 10**7  # Beyond this, t is the same to seven digits, and `lgamma` too coarse.


@dataclass
class Intervals(Metric):
    """Each figure is a ratio of two sums over units: examples, documents or windows.

    A document's windows may lie in several batches. So `unit_lead` has the sums of those that go on from an earlier
    batch, and `unit_tail` those of the last unit begun. `unit_moments` has the products of all other units' sums.
    """

    name, needs, needs_of_baseline = "intervals", (prediction,), (prediction,)
    unit: str
    unit_lead: Array = total()
    unit_tail: Array = total()
    unit_moments: Array = total()

    def update(self, scores: Scores) -> None:
        sums, continues = _by_example(scores), scores.batch.continues
        if continues is not None:
            starts = np.flatnonzero(~continues)
            self.unit_lead = sums[:, : min(starts, default=None)].sum(axis=1)
            sums = np.add.reduceat(sums, starts, axis=1)
        if sums.size:
            self.unit_tail, self.unit_moments = sums[:, -1], _moments(sums[:, :-1])

    def merge(self, later: Self) -> None:
        with np.errstate(invalid="ignore"):
            if not np.ndim(self.unit_tail):
                self.unit_lead = self.unit_lead + later.unit_lead
                self.unit_tail, self.unit_moments = later.unit_tail, later.unit_moments
                return
            self.unit_tail = self.unit_tail + later.unit_lead
            if np.ndim(later.unit_tail):
                self.unit_tail, self.unit_moments = later.unit_tail, self._all_moments + later.unit_moments

    @property
    def _all_moments(self) -> Array:
        with np.errstate(invalid="ignore"):
            return np.asarray(self.unit_moments + _moments(self.unit_tail[:, None]))

    def compute(self) -> Figures:
        moments = self._all_moments
        units, loss = int(moments[-1, -1]), _ratio(moments, _LOSS, _WEIGHT)
        figures: Figures = {"unit": self.unit, "units": units} | dict.fromkeys(_ERROR_KEYS, loss and loss[1])
        has_baseline = len(self.unit_tail) > _LOSS_CHANGE
        changes = {"loss": (_LOSS_CHANGE, _WEIGHT), "accuracy": (_CORRECT_CHANGE, _COUNT)} if has_baseline else {}
        for name, rows in changes.items():
            figures[f"{name}_change_interval"] = None
            if (change := _ratio(moments, *rows)) is not None:
                mean, reach = change[0], change[1] * critical_t(units - 1)
                if name == "accuracy":
                    reach = max(reach, _unseen_share(units if change[1] < _NO_SPREAD else moments[-1, _COUNT]))
                figures[f"{name}_change_interval"] = [mean - reach, mean + reach]
        return figures


def _unseen_share(trials: float) -> float:
    """The most that an event may occur, at this confidence, if it never did in so many trials. About `3 / trials`."""
    return float(1 - (1 - CONFIDENCE) ** (1 / trials))


def _by_example(scores: Scores) -> Array:
    """A row for each of the sums, and a column for each example. Ignored positions have no loss and no weight."""
    outputs, valid = scores.outputs, scores.valid
    values = [valid, outputs[WEIGHT], outputs[LOSS]]
    with np.errstate(invalid="ignore"):
        if (baseline := scores.baseline) is not None:
            answers = (each.outputs[prediction.__name__] for each in (scores, baseline))
            ours, theirs = ((answer == outputs[LABEL]) & valid for answer in answers)
            values += [outputs[LOSS] - baseline.outputs[LOSS], ours.astype(np.int8) - theirs]
        return np.array([each if each.ndim == 1 else each.reshape(len(each), -1).sum(1) for each in values], np.float64)


def _moments(sums: Array) -> Array:
    """With a last row of ones, which gives the plain totals and the number of units in which anything counts."""
    rows = np.concatenate([sums, sums[_COUNT : _COUNT + 1] > 0])
    return np.asarray(np.einsum("in,jn->ij", rows, rows))  # The last digits of `@` vary with the number of threads.


def _ratio(moments: Array, above: int, below: int) -> tuple[float, float] | None:
    """`Σa / Σb` and its standard error. Where every `b` is the same, that is `s / √n` of the units' own ratios."""
    units, (a, b), rows = moments[-1, -1], moments[-1, [above, below]], np.ix_([above, below], [above, below])
    if units < 2 or not np.isfinite(moments[rows]).all():
        return None
    (a_a, a_b), (_, b_b), mean = *moments[rows], a / b
    squares = max(a_a - 2 * mean * a_b + mean * mean * b_b, 0)
    return float(mean), math.sqrt(squares * units / (units - 1)) / abs(float(b))


def ratio_of_sums(above: Array, below: Array) -> tuple[float, float] | None:
    """With its standard error, over the units in which `below` is not 0."""
    with np.errstate(invalid="ignore"):
        return _ratio(_moments(np.array([below, above], np.float64)), 1, _COUNT)


def critical_t(degrees: int) -> float:
    """Student's, by Newton's method on `P(|T| < √ν·tan θ) ∝ ∫ cos^(ν-1)` from 0 to `θ`.

    >>> round(critical_t(1), 4), round(critical_t(30), 4), round(critical_t(10**9), 4)
    (12.7062, 2.0423, 1.96)
    """
    degrees, angle = min(degrees, _MOST_DEGREES), 0.0
    wanted = CONFIDENCE * math.sqrt(math.pi) / 2 * math.exp(math.lgamma(degrees / 2) - math.lgamma((degrees + 1) / 2))
    points, weights = np.polynomial.legendre.leggauss(24)
    for _ in range(12):
        area = angle / 2 * weights @ np.cos(angle / 2 * (points + 1)) ** (degrees - 1)
        angle += (wanted - area) / math.cos(angle) ** (degrees - 1)
    return math.sqrt(degrees) * math.tan(angle)
