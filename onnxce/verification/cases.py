"""Seeded families of inputs on which loss graphs are known to go wrong."""

import math
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np
from numpy.random import Generator

from onnxce.configuration import Configuration
from onnxce.dtypes import Array, can_hold, smallest
from onnxce.errors import InputError
from onnxce.loss import Loss
from onnxce.numpy_reference import reference

MAX_ELEMENTS = 2**27

_USUAL_ROWS, _USUAL_ELEMENTS = 48, 2**20
_LARGE_ROWS, _LARGE_ELEMENTS = 2**20, 2**24
_SYMBOLIC_CLASSES = 37


@dataclass(frozen=True)
class Case:
    """One run's inputs. With `must_refuse`, the graph may give an error or a non-finite loss, and nothing else."""

    family: str
    inputs: dict[str, Array]
    loss_only: bool = False
    must_refuse: bool = False


@dataclass
class _Draft:
    """Rows of logits with their target classes, which a family then makes hard."""

    random: Generator
    logits: Array
    label: Array
    ignored: Array
    with_nan: Array
    normalised: bool = True
    yes: Array | None = None  # A binary loss's labels, where a family chooses them.

    @property
    def at_label(self) -> tuple[Array, Array]:
        return np.arange(len(self.label)), self.label


def _spread(deviation: float, draft: _Draft) -> None:
    draft.logits *= deviation


def _constant(value: float, draft: _Draft) -> None:
    draft.logits.fill(value)


def _extremes(draft: _Draft) -> None:
    draft.logits = np.copysign(1000, draft.logits)


def _masked(draft: _Draft) -> None:
    masked = draft.random.random(draft.logits.shape) < 0.5
    masked[::2, : masked.shape[1] // 2] = True  # Whole blocks, as a padded vocabulary has.
    masked[draft.at_label] = False
    draft.logits[masked] = -np.inf


def _peaked(draft: _Draft) -> None:
    # The other classes together hold from a half to a thousandth of the probability.
    draft.logits *= 0.5
    draft.logits[draft.at_label] = math.log(draft.logits.shape[1]) + draft.random.uniform(0, 7, len(draft.label))


def _first_and_last(draft: _Draft) -> None:
    draft.label[::2], draft.label[1::2] = draft.logits.shape[1] - 1, 0


def _impossible(draft: _Draft) -> None:
    if draft.logits.shape[1] > 1:
        draft.logits[0, draft.label[0]] = -np.inf


def _ignored(rows: slice, draft: _Draft) -> None:
    draft.ignored[rows] = True


def _nan_in_ignored(draft: _Draft) -> None:
    draft.ignored[1::3] = draft.with_nan[1::3] = True


def _nan_in_scored(draft: _Draft) -> None:
    draft.with_nan[-1] = True


def _not_normalised(draft: _Draft) -> None:
    draft.normalised = False


def _confident(draft: _Draft) -> None:
    draft.yes = draft.logits > 0
    draft.logits = np.copysign(draft.random.uniform(3, 20, draft.logits.shape), draft.logits)


def _at_classes(classes: list[int], draft: _Draft) -> None:
    draft.label[::2] = np.resize(classes, len(draft.label[::2]))


_ORDINARY = partial(_spread, 2)
_FLAT = partial(_constant, 0)
_SOME_IGNORED = partial(_ignored, np.s_[1::3])
_FOR_EVERY_LOSS: dict[str, Callable[[_Draft], None]] = {
    "ordinary": _ORDINARY,
    "deviation 30": partial(_spread, 30),
    "deviation 100": partial(_spread, 100),
    "deviation 300": partial(_spread, 300),
    "constant -500": partial(_constant, -500),
    "plus and minus 1000": _extremes,
    "masked with -inf": _masked,
    "flat": _FLAT,
    "peaked": _peaked,
    "first and last class": _first_and_last,
    "impossible target": _impossible,
    "NaN in a scored row": _nan_in_scored,
}
_WITH_IGNORED_ROWS: dict[str, Callable[[_Draft], None]] = {
    "some rows ignored": _SOME_IGNORED,
    "NaN in ignored rows": _nan_in_ignored,
    "all but one row ignored": partial(_ignored, np.s_[:-1]),
    "all rows ignored": partial(_ignored, np.s_[:]),
}


def hard_cases(
    config: Configuration, precision: str, seed: int = 0, guards: bool = True, families: Collection[str] | None = None
) -> Iterator[Case]:
    """Every family that applies, or those among `families`, rounded to `precision`.

    `guards` adds an empty batch and invalid labels, on which only onnxce's own graphs promise anything.
    """
    usual = _sizes(config, _USUAL_ROWS, _USUAL_ELEMENTS)
    check_size(usual)

    def cases(family: str, shape: Callable[[_Draft], None] = _ORDINARY, sizes: tuple[int, ...] = usual) -> list[Case]:
        if families is not None and family not in families:
            return []
        random = np.random.default_rng([seed, zlib.crc32(family.encode())])
        return [Case(family, _draw(config, sizes, random, shape, precision), loss_only=shape is _nan_in_scored)]

    loss = config.loss
    ignores = not loss.soft_label and can_hold(config.label_dtype, loss.ignore_index)
    for family, shape in (_FOR_EVERY_LOSS | (_WITH_IGNORED_ROWS if ignores else {})).items():
        yield from cases(family, shape)
    if loss.binary:
        yield from cases("confident and right", _confident)
    elif loss.soft_label or loss.input_kind != "logits":
        yield from cases("not normalised", _not_normalised)
    if isinstance(loss.weight, tuple):
        ends = [int(np.argmax(loss.weight)), int(np.argmin(loss.weight))]
        yield from cases("heaviest and lightest class", partial(_at_classes, ends))
    small = _sizes(config, 1, 1)
    if small != usual:
        yield from cases("small batch", sizes=small)
        large = _sizes(config, _LARGE_ROWS, _LARGE_ELEMENTS)
        yield from cases("large batch", _SOME_IGNORED if ignores else _ORDINARY, large)
        yield from cases("large flat batch", _FLAT, large)
        if guards:
            yield from cases("empty batch", sizes=_sizes(config, 0, 1))
    if guards and (loss.binary or not loss.soft_label) and "loss" in config.outputs and 0 not in usual:
        classes = 2 if loss.binary else usual[config.axis]
        for family, invalid in (("negative label", (-1, -2)), ("label too large", (classes, classes + 1))):
            for case in cases(family):
                case.inputs["label"].flat[-1] = next(label for label in invalid if label != loss.ignore_index)
                yield Case(family, case.inputs, loss_only=True, must_refuse=True)


def check_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        found = f"an input of shape {shape} has {math.prod(shape):,} elements, above the limit of {MAX_ELEMENTS:,}"
        raise InputError(f"{found} for verification; use a smaller or a symbolic batch")


def rounded(values: Array, precision: str, dtype: str) -> Array:
    """Values of type `dtype` that a device of this precision takes in unchanged."""
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(values.astype(precision, copy=False).astype(dtype, copy=False))


def _sizes(config: Configuration, rows: int, elements: int) -> tuple[int, ...]:
    """Give symbolic dimensions sizes. The first gets about `rows`, within a budget of `elements`."""
    names = [size for size in config.shape if isinstance(size, str)]
    sizes = dict.fromkeys(names, 3 if rows > 1 else 1)
    class_name = config.shape[config.axis] if len(config.shape) > 1 else None
    if isinstance(class_name, str):
        sizes[class_name] = _SYMBOLIC_CLASSES
    batch = next((name for name in names if name != class_name), None)

    def shape() -> tuple[int, ...]:
        return tuple(sizes[size] if isinstance(size, str) else size or 0 for size in config.shape)

    if batch is not None:
        sizes[batch] = 1
        each = max(math.prod(shape()), 1)
        rows_each = max(each // (1 if config.loss.binary else shape()[config.axis]), 1)
        most = min(elements // each, math.ceil(_LARGE_ROWS / rows_each)) ** (1 / names.count(batch))
        sizes[batch] = min(rows, max(int(most), 2 if elements < _LARGE_ELEMENTS else 3))
    return shape()


def _draw(
    config: Configuration, sizes: tuple[int, ...], random: Generator, shape: Callable[[_Draft], None], precision: str
) -> dict[str, Array]:
    loss, classes = config.loss, sizes[config.axis]
    others = tuple(size for axis, size in enumerate(sizes) if axis != config.axis)
    positions = math.prod(others)
    logits, label = random.standard_normal((positions, classes)), random.integers(0, classes or 1, positions)
    draft = _Draft(random, logits, label, np.zeros(positions, bool), np.zeros(positions, bool))
    if logits.size:
        shape(draft)

    def arrange(values: Array) -> Array:
        return rounded(np.moveaxis(values.reshape(*others, classes), -1, config.axis), precision, config.dtype)

    scores = (_as_binary_kind if loss.binary else _as_kind)(loss.input_kind, draft, precision)
    # A NaN spoils a row of logits wherever it is, and is easiest to lose away from the label.
    spoilt = (draft.label + (loss.input_kind == "logits" and not loss.binary)) % (classes or 1)
    scores[draft.with_nan, spoilt[draft.with_nan]] = np.nan
    inputs = {"input": arrange(scores)}
    if loss.soft_label:
        inputs["label"] = arrange(_binary_labels(draft, loss) if loss.binary else _soft_labels(draft))
    else:
        label = (_binary_labels(draft, loss) if loss.binary else draft.label).astype(config.label_dtype)
        if draft.ignored.any():
            label[draft.ignored] = loss.ignore_index
        if loss.binary:
            label = np.ascontiguousarray(np.moveaxis(label.reshape(*others, classes), -1, config.axis))
        inputs["label"] = label.reshape(loss.position_shape(sizes))
    for name in loss.weight_inputs:
        inputs[name] = rounded(random.uniform(0.25, 2, classes), precision, config.dtype)
    return inputs


def _as_kind(kind: str, draft: _Draft, precision: str) -> Array:
    if kind == "logits":
        return draft.logits
    log_prob = reference(Loss(), draft.logits, draft.label, outputs=["log_prob"])["log_prob"]
    if not draft.normalised:
        log_prob += draft.random.uniform(-1, 1, (len(log_prob), 1))
    if kind == "log_probs":
        return log_prob
    # Only masked classes get probability 0; else most hard families would just give an infinite loss.
    return np.where(np.isfinite(log_prob), np.maximum(np.exp(log_prob), _least_probability(precision)), 0.0)


def _least_probability(precision: str) -> float:
    return float(smallest(precision) ** (1 if precision == "float16" else 0.5))


def _as_binary_kind(kind: str, draft: _Draft, precision: str) -> Array:
    if kind == "logits":
        return draft.logits
    most = 1 - float(ml_dtypes.finfo(np.dtype(precision)).eps)
    prob = np.clip(np.exp(-np.logaddexp(0, -draft.logits)), _least_probability(precision), most)
    return np.where(np.isfinite(draft.logits), prob, 0.0)


def _binary_labels(draft: _Draft, loss: Loss) -> Array:
    """Yes at each row's target and at some others that are not masked. Every other soft label is a fraction."""
    if draft.yes is not None:
        return draft.yes.astype(np.float64)
    labels = (draft.random.random(draft.logits.shape) < 0.3).astype(np.float64)
    if loss.soft_label:
        labels.flat[::2] = draft.random.random(labels.size)[::2]
    labels[np.isinf(draft.logits)] = 0
    if labels.size:
        labels[draft.at_label] = 1
    return labels


def _soft_labels(draft: _Draft) -> Array:
    """Rows that are dense, sparse and one-hot by turns, with no mass on masked classes but the target."""
    soft = draft.random.random(draft.logits.shape) * np.isfinite(draft.logits)
    soft[1::3] *= draft.random.random(soft[1::3].shape) < 0.3
    soft[2::3] = 0
    soft[draft.at_label] += 1
    soft /= soft.sum(axis=1, keepdims=True)
    if not draft.normalised:
        soft *= draft.random.uniform(0.5, 1, (len(soft), 1))
    return np.asarray(soft)
