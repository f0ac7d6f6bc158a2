"""The trial of whether a model that is scored on the next token could have seen it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from onnxce.data.batch import Batch
from onnxce.errors import InputError, ProviderError
from onnxce.evaluation.model.scored import Scored
from onnxce.evaluation.model.trying import EXACT, Trial, Trying, gap
from onnxce.findings import Finding

_TOKENS_TRIED = 30


def _can_show_it(batch: Batch) -> bool:
    return batch.label_spec.predict_next and batch.mask is not None and batch.mask.sum(axis=1).max() > 1


def _causality(scores: list[Scored], trying: Trying) -> Iterator[Finding]:
    """The later half of a row is changed, and the earlier half must keep its losses."""
    scored = scores[-1]
    batch, name = scored.batch, str(scored.batch.with_role("tokens"))
    assert batch.mask is not None
    example = int(batch.mask.sum(axis=1).argmax())
    places = np.flatnonzero(batch.mask[example])[:_TOKENS_TRIED]
    cut, both = places[len(places) // 2], batch.take([example, example])
    tokens = both.tokens.astype(np.int64)
    tokens[1, cut:] = np.abs(tokens[1, cut:] - 1)
    valid = np.zeros(tokens.shape, bool)
    valid[:, places[places < cut]] = True
    labels = np.full(tokens.shape, scored.label[0])
    both = replace(both, inputs={**both.inputs, name: tokens}, labels=labels, valid=valid)
    if trying.takes_any_length and both.inputs.keys() <= batch.roles.keys():
        with suppress(ProviderError):  # A length may be baked into the model.
            yield from _compared(both.cut(slice(places[-1] + 1)), trying)
            return
    yield from _compared(both, trying)


def _compared(both: Batch, trying: Trying) -> list[Finding]:
    together = None
    if trying.takes_two and any(model.mixes_examples for model in trying.models):
        with suppress(InputError, ProviderError):  # In one batch they share the ranges that are quantised for it.
            together = trying.score(both)
    first, second = [together] * 2 if together else (trying.score(both.take([example])) for example in (0, 1))
    findings = []
    for model in trying.models:
        compared, tolerance = (
            partial(gap, first[model.index], 0, second[model.index], other=int(bool(together))),
            trying.tolerance(model),
        )
        if (losses := compared(EXACT if trying.is_on_cpu else tolerance)) is None:
            continue
        found = f"changing later tokens moves a loss from {losses[0]:.4g} to {losses[1]:.4g}"
        if (model.mixes_examples and not together) or not compared(tolerance):
            doubt = f"in {model.name}, {found}; unless its rounding is the cause, it is not causal"
            findings.append(Finding("not_causal", "unverified", doubt, model.index))
        elif gap(trying.score(both.take([0]))[model.index], 0, trying.score(both.take([0]))[model.index], tolerance):
            cause = f"{model.name} gives other losses each time that it runs; export it in inference mode"
            findings.append(Finding("training_mode", "wrong", cause, model.index))
        else:
            cause = (
                f"{model.name} is not causal: {found}, so it sees what it is to predict; "
                "a masked language model, such as BERT, has no perplexity of this kind"
            )
            findings.append(Finding("not_causal", "wrong", cause, model.index))
    return findings


def _forgotten_shift(scores: list[Scored], trying: Trying) -> Iterator[Finding]:
    """A model that sees all its input may be meant to give it back, as an autoencoder is."""
    scored = scores[-1]
    batch, found = scored.batch, "the labels equal the input, so each token is scored against itself"
    remedy = "use --shift, or --no-shift to score each position against its own label"
    if batch.label_spec.predict_next:
        return
    if any(model.own_loss_shifts for model in trying.models):
        yield Finding("shift", "wrong", f"the model's own loss cuts its labels, as a language model's does; {remedy}")
    elif batch.label_spec.repeat_input and any(each.severity == "wrong" for each in _causality(scores, trying)):
        yield Finding("shift", "warning", f"{found}, which the model can see")
    elif batch.label_spec.repeat_input:
        yield Finding("shift", "wrong", f"{found}, but a causal language model predicts the next; {remedy}")


CAUSALITY, FORGOTTEN_SHIFT = Trial(_causality, _can_show_it), Trial(_forgotten_shift)
