"""KL divergence in NumPy, for distributions that come from two devices or from one that rounds coarsely."""

import numpy as np

from onnxce.dtypes import Array

# From the CPU, small sound models are 2e-4 at most, with 8-bit activations too. Faulty ones gave 0.04 or more.
SOUND_KL = 0.01
_ELEMENTS_AT_ONCE = 2**20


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
