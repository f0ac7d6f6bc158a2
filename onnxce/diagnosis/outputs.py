"""Judging a model's outputs against those of its reference. `diff`, `repair` and the device check share this."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxce.diagnosis.slicer import Arrays
from onnxce.diagnosis.subgraph import FailingSubgraph
from onnxce.diagnosis.tensors import CutPoint, are_indices, gap, peak_of
from onnxce.divergence import is_distribution, kl_divergence, kl_of_probabilities, mean_kl
from onnxce.dtypes import TOLERANCES, Array, largest
from onnxce.findings import Finding
from onnxce.loss import Loss

# From the CPU, small sound models are 2e-4 at most, with 8-bit activations too. Faulty ones gave 0.04 or more.
SOUND_KL = 0.01
# An error beyond this is traced to its source.
NOTICEABLE = 0.02
# Beyond these it is too much even if rounding is the source. In 8 bits, one step up or down changes all later layers.
_MOST_ERROR, _MOST_KL_OF_ROUNDING = 0.2, 0.1
# An output that may not be logits has a KL only up to this size, where its rounding cannot make that large.
_LARGEST_PLAIN_LOGIT = 30
_NEAR_ZERO = TOLERANCES["float16"].atol / NOTICEABLE  # A logit or a loss counts as no smaller than this.
_FEW_LOGITS = 4  # So few may all be near 0 by chance, as the sum of large terms. They count as no smaller than 1.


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
        """On the scale of `error`, so that the most KL that is sound is just noticeable."""
        return max(self.error, self.flips, NOTICEABLE * math.sqrt((self.kl or 0) / SOUND_KL))

    def is_too_much(self, is_rounding: bool) -> bool:
        if is_rounding:
            return (self.error > _MOST_ERROR and self.error != self.flips) or (self.kl or 0) > _MOST_KL_OF_ROUNDING
        return self.error > _MOST_ERROR or (self.kl or 0) > SOUND_KL

    def is_fault(self, subgraph: FailingSubgraph | None) -> bool:
        """The verdict on a device. `subgraph` is what a search found, if the departure is noticeable."""
        if subgraph is None:
            return self.is_too_much(is_rounding=False)
        return subgraph.is_wrong or self.is_too_much(is_rounding=True)

    def rounding_findings(self) -> Iterator[Finding]:
        """Of one that is no fault."""
        if (self.kl or 0) > SOUND_KL:
            message = f"no node is wrong, but rounding alone gives a kl of {self.kl:.3g}, so the figures will differ"
            yield Finding("rounding", "warning", message)


class DeviceRule:
    """Judges one model's batches. A search is slow, so what it puts down to rounding stands up to twice that size."""

    def __init__(self) -> None:
        self.allowance = NOTICEABLE

    def is_fault(self, departure: Departure, search: Callable[[], FailingSubgraph | None]) -> bool:
        if departure.severity <= NOTICEABLE or departure.is_too_much(is_rounding=True):
            return departure.is_fault(None)
        if departure.severity <= self.allowance:
            return False
        if not (is_fault := departure.is_fault(search())):
            self.allowance = 2 * departure.severity
        return is_fault


class Expected:
    """`values` are the reference's real ones, under the model's own outputs.

    `mask` is false at the padding of rows of tokens, where a model may give anything.
    A `loss` says how to read the scores.
    """

    def __init__(
        self,
        values: Arrays,
        scores: ir.Value | None,
        is_classifier: bool,
        examples: int,
        mask: Array | None = None,
        loss: Loss | None = None,
    ) -> None:
        self.values, self.examples, self._mask = values, examples, mask
        self._scores, self._loss = (scores, loss) if loss else (None, Loss())
        want = values.get(scores) if scores and not loss else None
        # The classes of a higher rank are on an axis that only the user knows.
        if want is not None and want.ndim in (2, 3) and want.size and want.shape[-1] > 1:
            self._loss = Loss("probs" if is_distribution(want, -1).all() else "logits")
            self._scores = scores if is_classifier or peak_of(want) <= _LARGEST_PLAIN_LOGIT else None
        self._logits = scores if (self._scores or is_classifier) and self._loss.input_kind != "probs" else None

    def departure(self, got: Arrays) -> Departure:
        got = {value: self._unpadded(value, CutPoint(value).real(got[value])) for value in self.values if value in got}
        errors = {value: self._error(value, array) for value, array in got.items()}
        flips = {value: errors[value] for value in got if are_indices(got[value])}
        worst = max([value for value in errors if value not in flips] or errors, key=errors.__getitem__)
        return Departure(worst, errors[worst], self._kl(got), max(flips.values(), default=0))

    def _unpadded(self, value: ir.Value, got: Array) -> Array:
        """With the reference's own values at the padding."""
        want, mask = self.values[value], self._mask
        if mask is None or mask.all() or got.shape != want.shape or got.ndim != 3 or got.shape[:2] != mask.shape:
            return got
        return np.where(mask[..., None], got, want)

    def _error(self, value: ir.Value, got: Array) -> float:
        want = self.values[value]
        if value is self._logits:
            are_few = want.size <= _FEW_LOGITS * self.examples and np.unique(want).size <= _FEW_LOGITS
            least_size = 1 if are_few else _NEAR_ZERO
            # A logit that float16 cannot hold has probability 0 either way.
            return gap(got, want, self.examples, least_size=least_size, mask=-largest("float16")).error
        if want.size <= self.examples:
            return gap(got, want, self.examples, least_size=_NEAR_ZERO).error
        return gap(got, want, self.examples).error

    def _kl(self, got: Arrays) -> float | None:
        if self._scores not in got or (ours := got[self._scores]).shape != (want := self.values[self._scores]).shape:
            return None
        ours, want = self._by_class(ours), self._by_class(want)
        with np.errstate(invalid="ignore"):
            are_probabilities = self._loss.input_kind == "probs"
            kl = kl_of_probabilities(want, ours) if are_probabilities else kl_divergence(want, ours, True)
        valid = np.isfinite(want.max(-1))
        if self._mask is not None and self._mask.shape == valid.shape:
            valid &= self._mask
        return mean_kl(kl[valid]) if valid.any() else None

    def _by_class(self, scores: Array) -> Array:
        """With the classes last."""
        if not self._loss.binary:
            return np.moveaxis(scores, self._loss.axis, -1)
        no = 1 - scores if self._loss.input_kind == "probs" else np.zeros_like(scores)
        return np.stack([no, scores], -1)
