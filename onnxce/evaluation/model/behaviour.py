"""Trials on a first batch that show when a model is being asked another question than its user means."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onnxce.dtypes import Array, is_float
from onnxce.errors import InputError, ProviderError
from onnxce.evaluation.model.measurements import prediction
from onnxce.evaluation.model.model_file import Model
from onnxce.evaluation.model.scored import Scored
from onnxce.evaluation.model.trying import Trial, Trying, gap
from onnxce.findings import Finding
from onnxce.graph.builder import fixed

_TRIED_ALONE = 2
_LEAST_PIXELS, _BRIGHT = 16, 32
_IN_TRAINING = "export it in inference mode, as after model.eval()"


def _examples_alone(scores: list[Scored], trying: Trying) -> Iterator[Finding]:
    """Those whose loss is highest, since a loss near 0 hardly moves."""
    scored = scores[-1]
    for model in trying.models:
        if model.has_training_norm:  # In batches of one, no trial can show it.
            found = f"{model.name} has batch normalisation in training mode; {_IN_TRAINING}"
            yield Finding("training_mode", "wrong", found, model.index)
    counted = scored.counts.reshape(len(scored.counts), -1)
    losses = np.where(counted, scored.figures["loss"].reshape(counted.shape), -np.inf).max(axis=1)
    for example in np.argsort(-losses, kind="stable")[:_TRIED_ALONE]:
        if counted[example].any():
            yield from _alone(scores, int(example), trying)


def _alone(scores: list[Scored], example: int, trying: Trying) -> Iterator[Finding]:
    """Beside a copy of itself, since a batch of one has faults of its own."""
    scored = scores[-1]
    one, size = scored.batch.take([example]), len(scored.counts)
    models = [model for model in trying.models if not model.mixes_examples]
    try:
        pair = trying.score(one.filled(min(size, 2)))
        if not any(gap(scores[model.index], example, pair[model.index], trying.tolerance(model)) for model in models):
            return
    except (InputError, ProviderError):
        pass
    # Another size of batch takes other kernels. In one of the same size, only the other examples can be the cause.
    copies = trying.score(one.filled(size))
    for model in models:
        losses = gap(scores[model.index], example, copies[model.index], trying.tolerance(model), example)
        if losses and size == 1:
            found = f"{model.name} gives other losses each time that it runs; {_IN_TRAINING}"
            yield Finding("training_mode", "wrong", found, model.index)
        elif losses:
            yield Finding(
                "mixes_examples",
                "wrong",
                f"{model.name} gives row {one.rows[0]} a loss of {losses[0]:.4g} in its batch, and {losses[1]:.4g} "
                f"alone. If it has a layer in training mode, {_IN_TRAINING}. If its batch is another axis than 0, "
                "say which with --batch-axis. If it is made for one example at a time, use --batch-size 1",
                model.index,
            )


def _batch_axis(scores: list[Scored], trying: Trying) -> Iterator[Finding]:
    """In batches of one, a model that takes time first gives each step alone. Behind another row, it shows."""
    scored = scores[-1]
    batch = scored.batch
    models = [model for model in trying.models if _may_take_time_first(model, scored)]
    if len(scored.counts) > 1 or not models or not trying.takes_two:
        return
    pair = batch.filled(2)
    arrays = {name: np.stack([np.roll(array[0], 1, axis=0), array[1]]) for name, array in pair.inputs.items()}
    try:
        behind = trying.score(replace(pair, inputs=arrays))
    except (InputError, ProviderError):
        return
    for model in models:
        if losses := gap(scores[model.index], 0, behind[model.index], trying.tolerance(model), 1):
            yield Finding(
                "batch_axis",
                "wrong",
                f"{model.name} gives row {batch.rows[0]} a loss of {losses[0]:.4g} alone, and {losses[1]:.4g} behind "
                "another, so its first axis may be time; say which axis is the batch with --batch-axis",
                model.index,
            )


def _may_take_time_first(model: Model, scored: Scored) -> bool:
    shape = next(iter(model.signature.inputs.values())).shape or ()
    is_open = len(shape) > 1 and not fixed(shape[1]) and "batch" not in str(shape[0]).lower()
    return is_open and scored.counts.ndim > 1 and not (model.signature.batch_axes or model.mixes_examples)


def _class_axis(scores: list[Scored], trying: Trying) -> Iterator[Finding]:
    """Hard labels whose every axis is as long as the classes fit any class axis."""
    scored = scores[-1]
    model = trying.primary
    declared = model.declared_logits or ()
    is_only_last_fixed = len(declared) > 2 and fixed(declared[-1]) and not fixed(declared[1])
    is_known = model.activation or model.classes_are_last or scored.batch.roles or is_only_last_fixed
    if scored.soft_label is None and not is_known and set(scored.counts.shape[1:]) == {scored.classes}:
        shape = (*scored.counts.shape, scored.classes)
        yield Finding(
            "class_axis",
            "wrong",
            f"the labels fit two class axes of the logits {shape}; use --axis 1, or --axis -1",
            model.index,
        )


def _pixels(scores: list[Scored], trying: Trying) -> Iterator[Finding]:
    """Some models scale their input themselves, and some are just bad. So scaled pixels must give a good result."""
    scored = scores[-1]
    batch, model = scored.batch, trying.primary
    floats = (
        name for name, spec in model.feeder.specs.items() if is_float(spec.dtype) or name in model.feeder.quantised
    )
    name = next((name for name in floats if name in batch.inputs and _are_bytes(batch.inputs[name])), None)
    if name is None:
        return
    try:
        of_scaled = trying.score(replace(batch, inputs={**batch.inputs, name: batch.inputs[name] / np.float32(255)}))
    except (InputError, ProviderError):
        return
    scored, scaled = scores[model.index], of_scaled[model.index]
    raw, better = (float(each.loss.sum() / (each.share.sum() or 1)) for each in (scored, scaled))
    gained, lost = (
        np.count_nonzero(scaled.correct & ~scored.correct),
        np.count_nonzero(scored.correct & ~scaled.correct),
    )
    guess, tells_apart = math.log(scored.classes), len(np.unique(scaled.of(prediction))) > 1
    is_far_worse = raw > max(2 * better, guess if tells_apart else 3 * guess)
    # Naive Bayes and its like are far too sure of themselves on any scale.
    is_mended = not model.is_classical and gained >= lost and better < 0.8 * guess and is_far_worse
    is_certain = is_mended or (tells_apart and better < raw and gained - lost > 3 * math.sqrt(gained + lost))
    if is_certain or (better < raw and raw > 3 * guess):
        yield Finding(
            "pixels",
            "wrong" if is_certain else "warning",
            f"{name!r} holds integer pixels, up to {int(batch.inputs[name].max())}, but the model takes floating "
            f"point: divided by 255, the first batch has a loss of {better:.4g}, not {raw:.4g}; scale and normalise "
            "them as in training, or give a folder of images and --preprocessor; --no-check goes on",
            model.index,
        )


def _are_bytes(array: Array) -> bool:
    if array[0].size < _LEAST_PIXELS or not (array.min() >= 0 and _BRIGHT <= array.max() <= 255):
        return False
    return array.dtype.kind in "iu" or bool((array == np.round(array)).all())


ALONE, BATCH_AXIS, CLASS_AXIS, PIXELS = map(Trial, (_examples_alone, _batch_axis, _class_axis, _pixels))
