"""Trials on a first batch that show when a model is being asked another question than its user means."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onnxce.dtypes import Array, is_float
from onnxce.errors import InputError, ProviderError
from onnxce.evaluation.data.batches import Batch
from onnxce.evaluation.model.scored import Scored
from onnxce.evaluation.model.trying import EXACT, Finding, Trial, Trying, gap, of

_TRIED_ALONE = 2
_LEAST_PIXELS, _BRIGHT = 16, 32
_IN_TRAINING = "export it in inference mode, as after model.eval()"


def _examples_alone(scored: Scored, trying: Trying) -> Iterator[Finding]:
    for whose, model in trying.models.items():
        if model.has_training_norm:  # In batches of one, no trial can show it.
            yield f"{whose} alone", f"{whose} has batch normalisation in training mode; {_IN_TRAINING}"
    for example in _telling_examples(scored):
        yield from _alone(scored, example, trying)


def _telling_examples(scored: Scored) -> list[int]:
    """The one with the most padding, and those whose loss is highest, since a loss near 0 hardly moves."""
    examples = len(scored.counts)
    counted = scored.counts.reshape(examples, -1)
    losses = np.where(counted, scored.figures["loss"].reshape(examples, -1), -np.inf).max(axis=1)
    padding = scored.batch.padding() * counted.any(axis=1)
    order = [int(padding.argmax())] * bool(padding.any()) + np.argsort(-losses, kind="stable")[:_TRIED_ALONE].tolist()
    return [example for example in dict.fromkeys(order) if counted[example].any()][:_TRIED_ALONE]


def _alone(scored: Scored, example: int, trying: Trying) -> Iterator[Finding]:
    """Beside a copy of itself, since a batch of one has faults of its own."""
    batch, row, score = scored.batch, scored.batch.rows[example], trying.score
    copies, was_padded = min(len(batch.label), 2), bool(batch.padding()[example])
    try:
        alone = score(batch.alone(example).padded(copies))
    except (InputError, ProviderError) as error:
        if not was_padded:  # Else it may just be too short.
            yield (
                "the model alone",
                f"row {row} runs in its batch, but not alone, so another axis may be the batch (--batch-axis): {error}",
            )
        return
    for whose, model in trying.models.items():
        tolerance = EXACT if model.mixes_examples else trying.tolerance(model)
        if (losses := gap(of(whose, scored), example, of(whose, alone), tolerance)) is None:
            continue
        if model.mixes_examples:
            cause = "it is quantised anew for each batch, so its figures vary with the batch size; use --batch-size 1"
        elif was_padded and not gap(
            of(whose, scored), example, of(whose, score(Batch.alone(batch, example).padded(copies))), tolerance
        ):
            cause = "padding changes its answers; use --batch-size 1, which pads nothing"
        else:
            cause = (
                f"it has a layer in training mode; {_IN_TRAINING}. Or its batch is another axis than 0; "
                "--batch-axis says which"
            )
        found = f"{whose} gives row {row} a loss of {losses[0]:.4g} in its batch, and {losses[1]:.4g} alone"
        yield f"{whose} alone", f"{found}: {cause}"


def _is_padded_on_the_left(batch: Batch) -> bool:
    is_all_tokens = batch.arrays.keys() <= batch.roles.keys()
    return is_all_tokens and batch.mask is not None and bool(batch.mask.argmax(axis=1).any())


def _left_padding(scored: Scored, trying: Trying) -> Iterator[Finding]:
    """A model that counts positions from the start of the row, or that has no mask, is moved by it."""
    batch, examples = scored.batch, len(scored.counts)
    assert batch.mask is not None
    leading = batch.mask.argmax(axis=1) * scored.counts.reshape(examples, -1).any(axis=1)
    example, is_by_token = int(leading.argmax()), batch.label.shape[:2] == batch.mask.shape
    count, places = int(leading[example]), np.arange(batch.mask.shape[1])
    if not count or (scored.counts[example, :count].any() if is_by_token else not trying.takes_any_length):
        return
    padded = Batch.alone(batch, example).padded(min(examples, 2))
    try:
        moved = padded.cut(places[count:] if trying.takes_any_length else np.roll(places, -count))
        before, after = trying.score(padded), trying.score(moved)
    except (InputError, ProviderError):
        return
    for whose, model in trying.models.items():
        if losses := gap(of(whose, before), 0, of(whose, after), trying.tolerance(model)):
            yield (
                f"{whose} left padding",
                f"left padding changes {whose}'s answers: row {batch.rows[example]} has a loss of {losses[0]:.4g} "
                f"with it, and {losses[1]:.4g} without; pad on the right, or not at all",
            )


def _pixels(scored: Scored, trying: Trying) -> Iterator[Finding]:
    """Some models scale their input themselves, so it takes a better result from scaled pixels to warn."""
    batch, score, model = scored.batch, trying.score, next(iter(trying.models.values()))
    floats = (name for name, spec in model.inputs.items() if is_float(spec.dtype) and name in batch.arrays)
    name = next((name for name in floats if _are_bytes(batch.arrays[name])), None)
    if name is None:
        return
    try:
        scaled = score(replace(batch, arrays=batch.arrays | {name: batch.arrays[name] / np.float32(255)}))
    except (InputError, ProviderError):
        return
    raw, better = (float(each.loss.sum() / (each.share.sum() or 1)) for each in (scored, scaled))
    if better < raw and (scaled.correct.sum() > scored.correct.sum() or raw > 3 * math.log(scored.classes)):
        yield (
            "pixels",
            f"{name!r} holds integer pixels, up to {int(batch.arrays[name].max())}, but the model takes floating "
            f"point: divided by 255, the first batch has a loss of {better:.4g}, not {raw:.4g}; scale and normalise "
            "them as in training, or give a folder of images and --preprocessor",
        )


def _are_bytes(array: Array) -> bool:
    if array[0].size < _LEAST_PIXELS or not (array.min() >= 0 and _BRIGHT <= array.max() <= 255):
        return False
    return array.dtype.kind in "iu" or bool((array == np.round(array)).all())


BEHAVIOUR = Trial(_examples_alone), Trial(_left_padding, _is_padded_on_the_left), Trial(_pixels)
