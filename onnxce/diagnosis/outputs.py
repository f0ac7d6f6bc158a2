"""Judging a model's outputs against those of its reference."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxce.diagnosis.dissection import Arrays
from onnxce.diagnosis.gaps import gap
from onnxce.diagnosis.points import Point
from onnxce.divergence import SOUND_KL, kl_divergence
from onnxce.dtypes import TOLERANCES

# An error beyond this is traced to its source.
NOTICEABLE = 0.02
# Beyond these it is too much even if rounding is the source. In 8 bits, one step up or down changes all later layers.
_MOST_ERROR, _MOST_KL_OF_ROUNDING = 0.2, 0.1


class Departure(NamedTuple):
    """The `output` that is furthest off, its relative error, and the mean KL of the scores."""

    output: ir.Value
    error: float
    kl: float | None

    @property
    def severity(self) -> float:
        """On the scale of `error`, so that a KL at which an evaluation warns is just noticeable."""
        return max(self.error, NOTICEABLE * math.sqrt((self.kl or 0) / SOUND_KL))

    def is_too_much(self, is_rounding: bool) -> bool:
        return self.error > _MOST_ERROR or (self.kl or 0) > (_MOST_KL_OF_ROUNDING if is_rounding else SOUND_KL)


class Expected(NamedTuple):
    """The reference's real values, under the model's own outputs."""

    values: Arrays
    scores: ir.Value | None
    examples: int

    def departure(self, got: Arrays) -> Departure:
        errors, got = {}, {value: Point(value).real(got[value]) for value in self.values if value in got}
        for value, want in ((value, self.values[value]) for value in got):
            # A loss near 0 has no size to be relative to, so float16's absolute tolerance holds for it.
            least = {"least_size": TOLERANCES["float16"].atol / NOTICEABLE} if want.size <= self.examples else {}
            errors[value] = gap(got[value], want, self.examples, **least).error
        worst = max(errors, key=errors.__getitem__)
        return Departure(worst, errors[worst], self._kl(got))

    def _kl(self, got: Arrays) -> float | None:
        if self.scores not in got:
            return None
        ours, want = got[self.scores], self.values[self.scores]
        if ours.shape != want.shape or want.ndim < 2 or not want.size:
            return None
        kl = kl_divergence(want, ours, are_logits=True)[np.isfinite(want.max(-1))]
        return float(np.where(np.isnan(kl), np.inf, np.maximum(kl, 0)).mean()) if kl.size else None
