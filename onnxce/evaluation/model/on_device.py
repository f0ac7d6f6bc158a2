"""A model off the CPU, with the CPU as its witness: on a first batch, and wherever a figure is not finite."""

import gc
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from onnxce.divergence import kl_divergence, kl_of_probabilities, mean_kl, why_unsound
from onnxce.dtypes import Array, first_position
from onnxce.errors import InputError, ProviderError, blaming
from onnxce.evaluation.data.batches import Batch
from onnxce.evaluation.model.measurements import log_prob, peak
from onnxce.evaluation.model.non_finite import cause_on_device
from onnxce.evaluation.model.scored import Scored
from onnxce.targets import Target


class Witness:
    """`score` runs a batch on the CPU, in a session that lasts no longer."""

    def __init__(self, score: Callable[[Batch], Scored], whose: str, provider: str, device: Target) -> None:
        self._score, self._whose, self._provider, self._device = score, whose, provider, device
        self._has_seen_infinity = False

    def _on_cpu(self, batch: Batch) -> Scored:
        try:
            return self._score(batch)
        finally:
            gc.collect()  # A scorer refers to itself, and holds the weights.

    def trial(self, batch: Batch, on_device: Callable[[], Scored], are_logits: bool) -> Scored:
        """The CPU goes first, so that the two sessions are never held at once."""
        try:
            want = self._on_cpu(batch)
        except (ProviderError, InputError) as error:  # Bad data is refused on the device too.
            scored = on_device()
            scored.finding = f"{self._whose} is unchecked on {self._provider}, since it fails on the CPU: {error}"
            return scored
        scored = on_device()
        if not scored.count:
            return scored
        both = want.take_log_prob(), scored.figures[log_prob.__name__]
        kl = kl_divergence(*both, are_logits=True) if are_logits else kl_of_probabilities(*map(np.exp, both))
        scored.device_kl = mean_kl(kl[scored.counts])
        losses = (float(each.loss.sum() / (want.share.sum() or 1)) for each in (scored, want))
        if why := why_unsound("device_kl", scored.device_kl, *losses):
            scored.finding = (
                f"{self._whose} does not give on {self._provider} what it gives on the CPU, so do not trust these "
                f"figures: on the first batch {why}; `onnxce diff` with --batch-size {len(batch.label)} names the node"
            )
        return scored

    def refuse_what_is_not_finite(self, batch: Batch, broken: Array, infinite: Array) -> None:
        """An infinite loss stands if the CPU has it too. After that the mean is infinite, so once is enough."""
        if not broken.any() and (self._has_seen_infinity or not infinite.any()):
            return
        self._has_seen_infinity, want = True, None
        with suppress(ProviderError), blaming("on the CPU too"):
            want = self._on_cpu(batch)
        if want is not None:
            broken = broken | (infinite & np.isfinite(want.figures["loss"]))
        if not broken.any():
            return
        example, *index = place = first_position(broken)
        cause = "it has a NaN or an overflow, and the CPU cannot run it to say which"
        if want is not None:
            cause = cause_on_device(want.figures[peak.__name__][place], want.figures["loss"][place], self._device)
        raise ProviderError(
            f"on {self._provider}, {self._whose}'s output or loss is not finite at "
            f"{batch.describe(example, index)}: {cause}"
        )
