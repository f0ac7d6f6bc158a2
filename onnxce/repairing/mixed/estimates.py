"""A mean KL and its interval. A few examples make most of a KL, so the interval allows for skew."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from onnxce.dtypes import Array
from onnxce.metrics.intervals import critical_t, ratio_of_sums


class Run(NamedTuple):
    """Of one batch: each example's summed KL and number of positions, and the model's own time."""

    sums: Array
    counts: Array
    seconds: float


class Estimate(NamedTuple):
    """A mean over positions, with its standard error over `examples`, and how many of those ran in a second.

    `excess` is what the worst example adds to the mean.
    """

    kl: float
    error: float
    examples: int
    excess: float
    speed: float

    @classmethod
    def of(cls, runs: Iterable[Run]) -> "Estimate":
        sums, counts, seconds = zip(*runs, strict=True)
        summed, counted = np.concatenate(sums), np.concatenate(counts)
        examples, speed = int(np.count_nonzero(counted)), len(sums[0]) / float(np.median(seconds))
        if (ratio := ratio_of_sums(summed, counted)) is None:
            return cls(float(summed.sum() / counted.sum()), math.inf, examples, math.inf, speed)
        excess = (summed - ratio[0] * counted).max() / counted.sum()
        return cls(*ratio, examples, float(excess), speed)

    @property
    def low(self) -> float:
        return self._end(self.kl, self.error, -1)

    @property
    def high(self) -> float:
        """As in Fay and Feuer's gamma interval, it allows for one more example as bad as the worst."""
        return self._end(self.kl + self.excess, math.hypot(self.error, self.excess), 1)

    def _end(self, mean: float, error: float, side: int) -> float:
        """A gamma distribution's quantile, by Wilson and Hilferty, with Student's t in place of the normal."""
        if math.isinf(error) or not mean:
            return math.inf if error and (side > 0 or math.isinf(mean)) else 0.0
        spread = error / mean / 3
        return mean * max(1 - spread**2 + side * critical_t(self.examples - 1) * spread, 0) ** 3

    def expected_on(self, examples: int) -> "Estimate":
        """What so many others may give, if this figure is a standard error too low."""
        error = self.error * math.sqrt(self.examples / examples)
        return self._replace(kl=self.kl + self.error, error=error, examples=examples)
