"""Trials on a first batch that show when a model is being asked another question than its user means."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from onnxce.dtypes import Array, is_float
from onnxce.errors import InputError, ProviderError
from onnxce.evaluation.data.batches import Batch
from onnxce.evaluation.model.measurements import peak
from onnxce.evaluation.model.model_file import Model
from onnxce.evaluation.model.scored import Scored

Score = Callable[[Batch], Scored]
Finding = tuple[str, str]  # Its kind, and the warning.

_TRIED_ALONE = 2
# How far another kernel may move a loss, as a part of 1 + loss: in float32, and in 16 or 8 bits.
_EXACT, _COARSE = 1e-3, 5e-2
_LEAST_PIXELS, _BRIGHT = 16, 32
_IN_TRAINING = "export it in inference mode, as after model.eval()"


def findings(scored: Scored, score: Score, models: Mapping[str, Model], is_on_cpu: bool) -> Iterator[Finding]:
    """`models` are the model and any baseline, by what messages call them."""
    if not scored.count:
        return
    for whose, model in models.items():
        if model.has_training_norm:  # In batches of one, no trial can show it.
            yield f"{whose} alone", f"{whose} has batch normalisation in training mode; {_IN_TRAINING}"
    for example in _telling_examples(scored):
        yield from _alone(scored, example, score, models, is_on_cpu)
    yield from _pixels(scored, score, next(iter(models.values())))


def _telling_examples(scored: Scored) -> list[int]:
    """The one with the most padding, and those whose loss is highest, since a loss near 0 hardly moves."""
    examples = len(scored.counts)
    counted = scored.counts.reshape(examples, -1)
    losses = np.where(counted, scored.figures["loss"].reshape(examples, -1), -np.inf).max(axis=1)
    padding = scored.batch.padding() * counted.any(axis=1)
    order = [int(padding.argmax())] * bool(padding.any()) + np.argsort(-losses, kind="stable")[:_TRIED_ALONE].tolist()
    return [example for example in dict.fromkeys(order) if counted[example].any()][:_TRIED_ALONE]


def _alone(
    scored: Scored, example: int, score: Score, models: Mapping[str, Model], is_on_cpu: bool
) -> Iterator[Finding]:
    """Beside a copy of itself, since a batch of one has faults of its own."""
    batch, row = scored.batch, scored.batch.rows[example]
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
    for whose, model in models.items():
        tolerance = _EXACT if model.mixes_examples or (is_on_cpu and not model.is_coarse) else _COARSE
        if (losses := _gap(_of(whose, scored), example, _of(whose, alone), tolerance)) is None:
            continue
        if model.mixes_examples:
            cause = "it is quantised anew for each batch, so its figures vary with the batch size; use --batch-size 1"
        elif was_padded and not _gap(
            _of(whose, scored), example, _of(whose, score(Batch.alone(batch, example).padded(copies))), tolerance
        ):
            cause = "padding changes its answers; use --batch-size 1, which pads nothing"
        else:
            cause = (
                f"it has a layer in training mode; {_IN_TRAINING}. Or its batch is another axis than 0; "
                "--batch-axis says which"
            )
        found = f"{whose} gives row {row} a loss of {losses[0]:.4g} in its batch, and {losses[1]:.4g} alone"
        yield f"{whose} alone", f"{found}: {cause}"


def _of(whose: str, scored: Scored) -> Scored:
    return scored if whose == "the model" or scored.baseline is None else scored.baseline


def _gap(in_batch: Scored, example: int, alone: Scored, tolerance: float) -> tuple[float, float] | None:
    """The two losses of the position that moved most, if that is more than rounding explains."""

    def counted(scored: Scored, name: str, example: int) -> Array:
        return np.asarray(scored.figures[name][example][scored.counts[example]], np.float64)

    before, after = counted(in_batch, "loss", example), counted(alone, "loss", 0)
    scale = counted(in_batch, "share", example) * (1 + 0.01 * np.abs(counted(in_batch, peak.__name__, example)))
    with np.errstate(invalid="ignore"):
        excess = np.abs(after - before) - tolerance * (np.abs(scale) + np.minimum(np.abs(before), np.abs(after)))
    worst = int(np.argmax(np.nan_to_num(excess, nan=0)))
    return (before[worst], after[worst]) if excess[worst] > 0 else None


def _pixels(scored: Scored, score: Score, model: Model) -> Iterator[Finding]:
    """Some models scale their input themselves, so it takes a better result from scaled pixels to warn."""
    batch = scored.batch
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
