"""Checks of whether a model that is scored on the next token could have seen it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from onnxce.checks.check import EXACT, Check, gap, gaps, tolerance_of
from onnxce.data.batch import Batch
from onnxce.errors import ProviderError
from onnxce.findings import Finding
from onnxce.models.runner import Runner
from onnxce.models.scores import Scores

_TOKENS_TRIED = 30


def _can_show_it(batch: Batch) -> bool:
    return batch.label_spec.predict_next and batch.mask is not None and batch.mask.sum(axis=1).max() > 1


def _causality(scores: Sequence[Scores], runner: Runner) -> list[Finding]:
    """The later half of a row is changed, and the earlier half must keep its losses."""
    batch = scores[0].batch
    assert batch.mask is not None
    example = int(batch.mask.sum(axis=1).argmax())
    places = np.flatnonzero(batch.mask[example])[:_TOKENS_TRIED]
    middle, both = places[len(places) // 2], batch.take([example, example])
    tokens = both.tokens.astype(np.int64)
    tokens[1, middle:] = np.abs(tokens[1, middle:] - 1)
    valid = np.zeros(tokens.shape, bool)
    valid[:, places[places < middle]] = True
    inputs = {**both.inputs, str(both.with_role("tokens")): tokens}
    both = replace(both, inputs=inputs, labels=np.full(tokens.shape, scores[0].label[0]), valid=valid)
    if runner.takes_any_length and both.inputs.keys() <= both.roles.keys():
        with suppress(ProviderError):  # A length may be baked into the model.
            return list(_compared(both.cut(slice(places[-1] + 1)), runner))
    return list(_compared(both, runner))


def _compared(both: Batch, runner: Runner) -> Iterator[Finding]:
    together = None
    if runner.takes_two and any(model.mixes_examples for model in runner.models):
        together = runner.attempt(both)  # In one batch they share the ranges that are quantised for it.
    first = together or runner.score(both.take([0]))
    second, other = (together, 1) if together else (runner.score(both.take([1])), 0)
    beyond_rounding = gaps(first, 0, second, other, runner)
    for model in runner.models:
        tolerance = EXACT if runner.is_on_cpu else tolerance_of(model, is_on_cpu=False)
        if (losses := gap(first[model.index], 0, second[model.index], other, tolerance)) is None:
            continue
        found = f"changing later tokens moves a loss from {losses[0]:.4g} to {losses[1]:.4g}"
        if (model.mixes_examples and not together) or model not in beyond_rounding:
            doubt = f"in {model.name}, {found}; unless its rounding is the cause, it is not causal"
            yield model.finding("not_causal", "unverified", doubt)
        elif model in gaps(runner.score(both.take([0])), 0, runner.score(both.take([0])), 0, runner):
            cause = f"{model.name} gives other losses each time that it runs; export it in inference mode"
            yield model.finding("training_mode", "wrong", cause)
        else:
            cause = f"{model.name} is not causal: {found}, so it sees what it is to predict"
            example = "a masked language model, such as BERT, has no perplexity of this kind"
            yield model.finding("not_causal", "wrong", f"{cause}; {example}")


def _forgotten_shift(scores: Sequence[Scores], runner: Runner) -> Iterator[Finding]:
    """A model that sees all its input may be meant to give it back, as an autoencoder is."""
    labels = scores[0].batch.label_spec
    found = "the labels equal the input, so each token is scored against itself"
    remedy = "use --shift, or --no-shift to score each position against its own label"
    if labels.predict_next:
        return
    if any(model.own_loss_shifts for model in runner.models):
        yield Finding("shift", "wrong", f"the model's own loss cuts its labels, as a language model's does; {remedy}")
    elif labels.repeat_input and any(each.severity == "wrong" for each in _causality(scores, runner)):
        yield Finding("shift", "warning", f"{found}, which the model can see")
    elif labels.repeat_input:
        yield Finding("shift", "wrong", f"{found}, but a causal language model predicts the next; {remedy}")


CAUSALITY = Check(_causality, _can_show_it)
FORGOTTEN_SHIFT = Check(_forgotten_shift)
