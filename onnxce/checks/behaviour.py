"""Checks on a first batch that show when a model is being asked another question than its user means."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from onnxce.checks.check import Check, gap, gaps, has_moved, tolerance_of
from onnxce.data.batch import Batch
from onnxce.dtypes import Array, is_float
from onnxce.errors import ProviderError
from onnxce.findings import Finding
from onnxce.graph.builder import fixed
from onnxce.models.measurements import prediction
from onnxce.models.model import Model
from onnxce.models.runner import Runner
from onnxce.models.scores import EXACT, LOSS, Scores

_TRIED_ALONE = 2
_LEAST_PIXELS, _BRIGHT = 16, 32
_IN_TRAINING = "export it in inference mode, as after model.eval()"
_TOKENS_TRIED = 30
_UNMOVED = 1e-6


def _examples_alone(scores: Sequence[Scores], runner: Runner) -> Iterator[Finding]:
    """Examples must score the same alone. Those of highest loss are tried, since a loss near 0 hardly moves."""
    for model in runner.models:
        if model.has_training_norm:  # In batches of one, no run can show it.
            found = f"{model.name} has batch normalisation in training mode"
            yield model.finding("training_mode", "wrong", f"{found}; {_IN_TRAINING}")
    valid = scores[-1].valid.reshape(len(scores[-1].batch), -1)
    losses = np.where(valid, scores[-1].outputs[LOSS].reshape(valid.shape), -np.inf).max(axis=1)
    for example in np.argsort(-losses, kind="stable")[:_TRIED_ALONE].tolist():
        if valid[example].any():
            yield from _alone(scores, example, runner)


def _alone(scores: Sequence[Scores], example: int, runner: Runner) -> Iterator[Finding]:
    """Beside a copy of itself, since a batch of one has faults of its own."""
    one, size = scores[0].batch.take([example]), len(scores[0].batch)
    pair = runner.attempt(one.filled(min(size, 2)))
    if pair is not None and all(model.mixes_examples for model in gaps(scores, example, pair, 0, runner)):
        return
    # Another size of batch takes other kernels. In one of the same size, only the other examples can be the cause.
    copies = runner.score(one.filled(size))
    for model, (in_batch, alone) in gaps(scores, example, copies, example, runner).items():
        if model.mixes_examples:
            continue
        if size == 1:
            found = f"{model.name} gives other losses each time that it runs"
            yield model.finding("training_mode", "wrong", f"{found}; {_IN_TRAINING}")
        else:
            yield model.finding(
                "mixes_examples",
                "wrong",
                f"{model.name} gives row {one.rows[0]} a loss of {in_batch:.4g} in its batch, and {alone:.4g} alone. "
                f"If it has a layer in training mode, {_IN_TRAINING}. If its batch is another axis than 0, say which "
                "with --batch-axis. If it is made for one example at a time, use --batch-size 1",
            )


def _batch_axis(scores: Sequence[Scores], runner: Runner) -> Iterator[Finding]:
    """In batches of one, a model that takes time first gives each step alone. Behind another row, it shows."""
    batch, time_first = scores[0].batch, list(filter(_may_take_time_first, runner.models))
    if len(batch) > 1 or scores[0].valid.ndim == 1 or not time_first or not runner.takes_two:
        return
    pair = batch.filled(2)
    inputs = {name: np.stack([np.roll(array[0], 1, axis=0), array[1]]) for name, array in pair.inputs.items()}
    if (behind := runner.attempt(replace(pair, inputs=inputs))) is None:
        return
    for model, (alone, second) in gaps(scores, 0, behind, 1, runner).items():
        if model in time_first:
            losses = f"a loss of {alone:.4g} alone, and {second:.4g} behind another"
            found = f"{model.name} gives row {batch.rows[0]} {losses}"
            remedy = "say which axis is the batch with --batch-axis"
            yield model.finding("batch_axis", "wrong", f"{found}, so its first axis may be time; {remedy}")


def _may_take_time_first(model: Model) -> bool:
    shape = next(iter(model.signature.inputs.values())).shape or ()
    is_open = len(shape) > 1 and not fixed(shape[1]) and "batch" not in str(shape[0]).lower()
    return is_open and not (model.signature.batch_axes or model.mixes_examples)


def _class_axis(scores: Sequence[Scores], runner: Runner) -> Iterator[Finding]:
    """Hard labels whose every axis is as long as the classes fit any class axis."""
    model = runner.models[0]
    own, declared = scores[model.index], model.declared_logits or ()
    is_only_last_fixed = len(declared) > 2 and fixed(declared[-1]) and not fixed(declared[1])
    is_known = model.activation or model.classes_are_last or own.batch.roles or is_only_last_fixed
    if own.soft_label is None and not is_known and set(own.valid.shape[1:]) == {own.classes}:
        found = f"the labels fit two class axes of the logits {(*own.valid.shape, own.classes)}"
        yield model.finding("class_axis", "wrong", f"{found}; use --axis 1, or --axis -1")


def _pixels(scores: Sequence[Scores], runner: Runner) -> Iterator[Finding]:
    """Some models scale their input themselves, and some are just bad. So scaled pixels must give a good result."""
    model, batch = runner.models[0], scores[0].batch
    feeder = model.feeder
    floats = (name for name, spec in feeder.specs.items() if is_float(spec.dtype) or name in feeder.quantised)
    name = next((name for name in floats if name in batch.inputs and _are_bytes(batch.inputs[name])), None)
    if name is None:
        return
    of_scaled = runner.attempt(replace(batch, inputs={**batch.inputs, name: batch.inputs[name] / np.float32(255)}))
    if of_scaled is None:
        return
    given, scaled = scores[model.index], of_scaled[model.index]
    raw, better = (float(each.loss.sum() / (each.weight.sum() or 1)) for each in (given, scaled))
    gained = np.count_nonzero(scaled.correct & ~given.correct)
    lost = np.count_nonzero(given.correct & ~scaled.correct)
    guess = math.log(given.classes)
    tells_apart = len(np.unique(scaled.of(prediction))) > 1
    is_far_worse = raw > max(2 * better, guess if tells_apart else 3 * guess)
    # Naive Bayes and its like are far too sure of themselves on any scale.
    is_mended = not model.is_classical and gained >= lost and better < 0.8 * guess and is_far_worse
    is_certain = is_mended or (tells_apart and better < raw and gained - lost > 3 * math.sqrt(gained + lost))
    if is_certain or (better < raw and raw > 3 * guess):
        yield model.finding(
            "pixels",
            "wrong" if is_certain else "warning",
            f"{name!r} holds integer pixels, up to {int(batch.inputs[name].max())}, but the model takes floating "
            f"point: divided by 255, the first batch has a loss of {better:.4g}, not {raw:.4g}; scale and normalise "
            "them as in training, or give a folder of images and --preprocessor; --no-check goes on",
        )


def _are_bytes(array: Array) -> bool:
    if array[0].size < _LEAST_PIXELS or not (array.min() >= 0 and _BRIGHT <= array.max() <= 255):
        return False
    return array.dtype.kind in "iu" or bool((array == np.round(array)).all())


ALONE = Check(_examples_alone)
BATCH_AXIS = Check(_batch_axis)
CLASS_AXIS = Check(_class_axis)
PIXELS = Check(_pixels)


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
            message = f"in {model.name}, {found}; unless its rounding is the cause, it is not causal"
            yield model.finding("not_causal", "unverified", message)
        elif model in gaps(runner.score(both.take([0])), 0, runner.score(both.take([0])), 0, runner):
            cause = f"{model.name} gives other losses each time that it runs; export it in inference mode"
            yield model.finding("training_mode", "wrong", cause)
        else:
            cause = f"{model.name} is not causal: {found}, so it sees what it is to predict"
            example = "a masked language model, such as BERT, is scored by `onnxce perplexity --masked`"
            yield model.finding("not_causal", "wrong", f"{cause}; {example}")


def _has_later_tokens(batch: Batch) -> bool:
    """Whether its first example has some text after the token that is hidden."""
    return batch.mask is not None and batch.valid[0].any() and batch.mask[0].sum() > batch.valid[0].argmax() + 2


def _both_ways(scores: Sequence[Scores], runner: Runner) -> Iterator[Finding]:
    """A causal model's tokenizer may have a mask token too."""
    one = scores[0].batch.take([0])
    is_later = np.arange(one.valid.shape[1]) > one.valid.argmax()
    inputs = {**one.inputs, str(one.with_role("tokens")): np.where(is_later, np.abs(one.tokens - 1), one.tokens)}
    before, after = runner.score(one), runner.score(replace(one, inputs=inputs))
    for model in runner.models:
        if not has_moved(before[model.index], 0, after[model.index], 0, _UNMOVED):
            found = f"{model.name} does not see the tokens after a masked one, so it is not a masked language model"
            yield model.finding("causal", "wrong", f"{found}; leave out --masked")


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
BOTH_WAYS = Check(_both_ways, _has_later_tokens)
FORGOTTEN_SHIFT = Check(_forgotten_shift)
