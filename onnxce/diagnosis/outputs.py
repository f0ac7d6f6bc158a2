"""Judging a model's outputs against those of its reference."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxce.diagnosis.dissection import Arrays
from onnxce.diagnosis.gaps import are_indices, gap, peak_of
from onnxce.diagnosis.points import Point
from onnxce.divergence import SOUND_KL, kl_divergence, kl_of_probabilities, mean_kl
from onnxce.dtypes import TOLERANCES, Array, largest
from onnxce.evaluation.model.checks import is_distribution

# An error beyond this is traced to its source.
NOTICEABLE = 0.02
# Beyond these it is too much even if rounding is the source. In 8 bits, one step up or down changes all later layers.
_MOST_ERROR, _MOST_KL_OF_ROUNDING = 0.2, 0.1
# An output that may not be logits has a KL only up to this size, where its rounding cannot make that large.
_LARGEST_PLAIN_LOGIT = 30


class Departure(NamedTuple):
    """The `output` that is furthest off, its relative error, and the mean KL of the scores.

    Rounding flips a near tie, so the share of wrong indices is kept apart as `flips`. It calls for a search, no more.
    """

    output: ir.Value
    error: float
    kl: float | None
    flips: float

    @property
    def severity(self) -> float:
        """On the scale of `error`, so that a KL at which an evaluation warns is just noticeable."""
        return max(self.error, self.flips, NOTICEABLE * math.sqrt((self.kl or 0) / SOUND_KL))

    def is_too_much(self, is_rounding: bool) -> bool:
        if is_rounding:
            return (self.error > _MOST_ERROR and self.error != self.flips) or (self.kl or 0) > _MOST_KL_OF_ROUNDING
        return self.error > _MOST_ERROR or (self.kl or 0) > SOUND_KL


class Expected:
    """`values` are the reference's real ones, under the model's own outputs."""

    def __init__(self, values: Arrays, scores: ir.Value | None, is_classifier: bool, examples: int) -> None:
        self.values, self.examples = values, examples
        self._scores, self._are_probabilities = None, False
        # The classes of a higher rank are on an axis that only the user knows.
        if scores in values and (want := values[scores]).ndim in (2, 3) and want.size and want.shape[-1] > 1:
            self._are_probabilities = bool(is_distribution(want, -1).all())
            self._scores = scores if is_classifier or peak_of(want) <= _LARGEST_PLAIN_LOGIT else None

    def departure(self, got: Arrays) -> Departure:
        got = {value: Point(value).real(got[value]) for value in self.values if value in got}
        errors = {value: self._error(value, array) for value, array in got.items()}
        flips = {value: errors[value] for value in got if are_indices(got[value])}
        worst = max([value for value in errors if value not in flips] or errors, key=errors.__getitem__)
        return Departure(worst, errors[worst], self._kl(got), max(flips.values(), default=0))

    def _error(self, value: ir.Value, got: Array) -> float:
        want = self.values[value]
        if value is self._scores:  # A logit that float16 cannot hold has probability 0 either way.
            return gap(got, want, self.examples, mask=-largest("float16")).error
        if want.size <= self.examples:  # A loss near 0 has no size to be relative to.
            return gap(got, want, self.examples, least_size=TOLERANCES["float16"].atol / NOTICEABLE).error
        return gap(got, want, self.examples).error

    def _kl(self, got: Arrays) -> float | None:
        if self._scores not in got or (ours := got[self._scores]).shape != (want := self.values[self._scores]).shape:
            return None
        with np.errstate(invalid="ignore"):
            kl = kl_of_probabilities(want, ours) if self._are_probabilities else kl_divergence(want, ours, True)
        kl = kl[np.isfinite(want.max(-1))]
        return mean_kl(kl) if kl.size else None
