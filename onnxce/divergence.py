"""KL divergence in NumPy, for distributions that come from two devices or from one that rounds coarsely."""

import numpy as np

from onnxce.dtypes import Array

NEARLY_ALL = 0.9  # Of the rows, since the sum of quantised probabilities may be far from 1 in some.
_SUM_SLACK = 0.03  # Allows for 16-bit rounding.
# Quantised probabilities move in steps of 1/256, and one step down to 0 must not count as an infinite KL.
_LEAST_PROBABILITY = 2.0**-9
_ELEMENTS_AT_ONCE = 2**20


def is_one(sums: Array) -> Array:
    return np.asarray(np.abs(sums - 1) < _SUM_SLACK)


def is_distribution(values: Array, axis: int) -> Array:
    """Which rows have no negative value and sum to 1."""
    return np.asarray(is_one(values.sum(axis, np.float64)) & (values.min(axis) >= 0))


def kl_of_probabilities(first: Array, second: Array) -> Array:
    log_p, log_q = (np.log(each + np.float32(_LEAST_PROBABILITY)) for each in (first, second))
    return kl_divergence(log_p, log_q, are_logits=True)


def mean_kl(kl: Array) -> float:
    """A NaN is as far off as can be, and rounding can leave equal distributions just below zero."""
    return float(np.where(np.isnan(kl), np.inf, np.maximum(kl, 0)).mean())


def kl_divergence(first: Array, second: Array, are_logits: bool) -> Array:
    """KL(first ‖ second) along the last axis, of log-probabilities or of logits, in float64."""
    classes = first.shape[-1]
    rows_p, rows_q = first.reshape(-1, classes), second.reshape(-1, classes)
    kl, step = np.empty(len(rows_p)), max(_ELEMENTS_AT_ONCE // classes, 1)
    with np.errstate(all="ignore"):
        for start in range(0, len(kl), step):
            log_p, log_q = (rows[start : start + step].astype(np.float64) for rows in (rows_p, rows_q))
            if are_logits:
                log_p, log_q = _normalised(log_p), _normalised(log_q)
            p = np.exp(log_p)
            kl[start : start + step] = np.where(p == 0, 0, p * (log_p - log_q)).sum(-1)
    return kl.reshape(first.shape[:-1])


def _normalised(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))
