"""Padding must not change a figure. Where it would, a batch runs again without it, in rows of one length."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import product

import numpy as np

from onnxce.checks.check import Check, has_moved, tolerance_of
from onnxce.data.batch import Batch
from onnxce.dtypes import Array
from onnxce.errors import DeviceError, InputError, ProviderError
from onnxce.findings import Finding
from onnxce.graph.spans import as_class
from onnxce.models.measurements import prediction
from onnxce.models.model import Model
from onnxce.models.runner import Runner
from onnxce.models.scores import LABEL, Scores

UNPADDED = "unpadded"

_MOST_ROWS_TRIED = 16


class _Rows:
    """The padding that can be taken off a batch: what onnxce added on the right, and the data's own on the left.

    At a length that is fixed, that on the left can only be moved to the right, and only if each token has a label.
    """

    def __init__(self, scores: Scores, takes_any_length: bool) -> None:
        batch, valid = scores.batch, scores.valid
        self.batch, self._takes_any_length = batch, takes_any_length
        self.is_by_token = batch.mask is not None and valid.shape[:2] == batch.mask.shape
        self.leading = np.zeros(len(batch), np.int64)
        if batch.mask is not None and (self.is_by_token or takes_any_length):
            self.leading = batch.mask.argmax(axis=1)
            if self.is_by_token:
                first_label = valid.reshape(*batch.mask.shape, -1).any(axis=2).argmax(axis=1)
                self.leading = np.minimum(self.leading, first_label)
        self.padding = (self.leading + batch.added_padding() * takes_any_length) * _has_labels(scores)

    def groups(self) -> list[Array]:
        alike = defaultdict(list)
        lengths = self.batch.lengths.values() if self._takes_any_length else ()
        for example, key in enumerate(zip(self.leading, *lengths, strict=True)):
            alike[key].append(example)
        return list(map(np.array, alike.values()))

    def places(self, example: int) -> Array | None:
        """Where in the padded row its tokens lie, if they are not at its start."""
        if not (leading := self.leading[example]) or self.batch.mask is None:
            return None
        places = np.arange(self.batch.mask.shape[1])
        if not self._takes_any_length:
            return np.roll(places, -leading)
        lengths = self.batch.lengths.get(str(self.batch.with_role("tokens")))
        return places[leading : None if lengths is None else lengths[example]]

    def unpadded(self, examples: Array) -> Batch:
        some = self.batch.take(examples).unpadded() if self._takes_any_length else self.batch.take(examples)
        places = self.places(examples[0])
        return some if places is None else some.cut(places)


class Unpadding:
    """Tries whether padding matters on the first padded batch, and again whenever a row has twice as much of it."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._lock = runner, threading.Lock()
        self._tried = 0
        self._matters = False
        self._can_be_left_out = True

    def __call__(
        self, scores: list[Scores], score: Callable[[Batch], list[Scores]]
    ) -> tuple[list[Scores], list[Finding]]:
        """The scores that count, which are these unless `score` has to run the batch again."""
        rows = _Rows(scores[0], self._runner.takes_any_length)
        if not rows.padding.any():
            return scores, []
        with self._lock:  # No batch may pass while the answer is still open.
            if is_due := rows.padding.max() > 2 * self._tried:
                self._tried = rows.padding.max()
            if is_due and self._can_be_left_out and not self._matters:
                with self._giving_up_on_failure():
                    self._matters = self._may_matter(scores, rows)
        if self._matters and self._can_be_left_out:
            with self._giving_up_on_failure():
                groups = rows.groups()
                joined = _joined(scores, rows, groups, [score(rows.unpadded(group)) for group in groups])
                return joined, list(self._findings(scores, joined, rows))
            is_due = True
        if is_due and not self._can_be_left_out:
            return scores, list(_other_padding(scores, self._runner))
        return scores, []

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        """A row may be too short for the model, or a length baked into it."""
        try:
            yield
        except DeviceError:
            raise
        except (InputError, ProviderError):
            self._can_be_left_out = False

    def _may_matter(self, scores: Sequence[Scores], rows: _Rows) -> bool:
        """A maximum over a row feels some padding and not other. So other values are tried in its place too."""
        batch, runner, example = rows.batch, self._runner, int(rows.padding.argmax())
        if batch.with_role("mask") is None and not batch.label_spec.predict_next:
            return True
        unpadded = runner.score(rows.unpadded(np.array([example])))
        if _moved(scores, example, unpadded, 0, runner):
            return True
        sees_under_mask = _moved(runner.score(_refilled(batch, example)), 0, unpadded, 0, runner)
        return any(not model.finds_padding for model in sees_under_mask)

    def _findings(self, padded: Sequence[Scores], joined: Sequence[Scores], rows: _Rows) -> Iterator[Finding]:
        """A model without a mask may have been trained on the padding that the data came with."""
        may_be_meant = rows.batch.with_role("mask") is None and not rows.is_by_token
        for example in np.flatnonzero(rows.padding).tolist():
            for model in _moved(padded, example, joined, example, self._runner):
                if may_be_meant and rows.leading[example]:
                    found = f"the data's padding on the left changes {model.name}'s answers, and it takes no mask"
                    remedy = "take that padding off, or leave out the data's mask if the model was trained with it"
                    yield model.finding("padding", "wrong", f"{found}; {remedy}")
                yield model.finding(UNPADDED, "note", f"padding changes {model.name}'s answers, so rows run without it")


def _has_labels(scores: Scores) -> Array:
    return np.asarray(scores.valid.reshape(len(scores.batch), -1).any(axis=1))


def _moved(first: Sequence[Scores], example: int, second: Sequence[Scores], other: int, runner: Runner) -> list[Model]:
    """The models that score the `other` example of the `second` batch otherwise."""
    return [
        model
        for model in runner.models
        if has_moved(first[model.index], example, second[model.index], other, tolerance_of(model, runner.is_on_cpu))
    ]


def _refilled(batch: Batch, example: int) -> Batch:
    """One example, with the values of the longest row in the place of the padding that onnxce added."""
    one = batch.take([example])
    for name, lengths in batch.lengths.items():
        if batch.roles.get(name, "tokens") == "tokens":
            padding = one.inputs[name][0, lengths[example] :]
            padding[:] = np.resize(batch.inputs[name][lengths.argmax(), : lengths.max()], padding.shape)
    return one


def _joined(
    padded: Sequence[Scores], rows: _Rows, groups: Sequence[Array], parts: Sequence[Sequence[Scores]]
) -> list[Scores]:
    """Each group's outputs, in its place in the padded batch."""
    joined: list[Scores] = []
    for index, whole in enumerate(padded):
        outputs = {name: values.copy() for name, values in whole.outputs.items()}
        for examples, part in zip(groups, (part[index] for part in parts), strict=True):
            places = rows.places(examples[0])
            if places is not None and part.valid.shape[1:2] == places.shape:
                at = np.ix_(examples, places)
            else:
                at = np.ix_(examples, *map(np.arange, part.valid.shape[1:2]))
            for name in outputs:
                outputs[name][at] = part.outputs[name]
                if places is not None and name in (LABEL, prediction.__name__) and rows.batch.label_spec.are_spans:
                    outputs[name][at] += as_class(places[[0, 0]])  # They count from the padded row's start.
        seconds = sum(part[index].seconds for part in parts)
        joined.append(replace(whole, outputs=outputs, seconds=seconds, baseline=joined[0] if index else None))
    return joined


def most_padding(batch: Batch) -> int:
    """Of any row: what onnxce added, and the data's own on the left."""
    return int(np.max(batch.added_padding() + (0 if batch.mask is None else batch.mask.argmax(axis=1))))


def _padding_to_one_length(scores: Sequence[Scores], runner: Runner) -> Iterator[Finding]:
    """Where the model or the target takes just one length, padding cannot be left out, so it must not matter."""
    batch = scores[0].batch
    if runner.takes_any_length or batch.padding_is_meant:
        return
    if any(model.fixed_length for model in runner.models):
        yield from _other_padding(scores, runner)
        return
    rows = _Rows(scores[0], takes_any_length=True)
    for model, example in product(runner.models, np.flatnonzero(rows.padding)[:_MOST_ROWS_TRIED, None]):
        # Where each token has a label, the padding on the left is moved to the right.
        unpadded = batch.take(example).unpadded() if rows.is_by_token else rows.unpadded(example)
        try:
            with_it, without = map(runner.scorers[model.index].score_on_cpu, (batch.take(example), unpadded))
        except (InputError, ProviderError):
            yield from _other_padding(scores, runner)
            return
        if has_moved(with_it, 0, without, 0, tolerance_of(model, is_on_cpu=True)):
            yield _refusal(batch, model)


def _other_padding(scores: Sequence[Scores], runner: Runner) -> Iterator[Finding]:
    """A model that minds what a row is padded with minds padding, unless it looks for its pad token."""
    batch = scores[0].batch
    padding = batch.added_padding() * _has_labels(scores[0])
    if batch.padding_is_meant or not padding.any():
        return
    example = int(padding.argmax())
    for model in _moved(runner.score(batch.take([example])), 0, runner.score(_refilled(batch, example)), 0, runner):
        if not (model.finds_padding and batch.with_role("mask")):
            yield _refusal(batch, model)


def _refusal(batch: Batch, model: Model) -> Finding:
    found = f"padding changes {model.name}'s answers, and rows cannot run without it here"
    other = ", or give --pad-id if it was trained with that token on the right" if batch.roles else ""
    return model.finding("padding", "wrong", f"{found}; pad the data to one length as in training{other}")


def _own_padding(batch: Batch) -> Array:
    """How much the data's mask leaves out at the end of each row."""
    if batch.mask is None or batch.labels.shape[:2] == batch.mask.shape:
        return np.zeros(1, np.int64)
    lengths = batch.lengths.get(str(batch.with_role("tokens")), batch.mask.shape[1])
    return np.asarray(batch.mask[:, ::-1].argmax(axis=1) - (batch.mask.shape[1] - lengths))


def _has_own_padding(batch: Batch) -> bool:
    return bool(_own_padding(batch).max() > 0)


def _padding_of_the_data(scores: Sequence[Scores], runner: Runner) -> Iterator[Finding]:
    """Rows that came padded on the right are scored as they came, since a model may be trained and deployed so."""
    example = int(_own_padding(scores[0].batch).argmax())
    one = scores[0].batch.take([example])
    if not (runner.takes_any_length and one.mask is not None and one.mask.any() and _has_labels(scores[0])[example]):
        return
    with_it, without = runner.attempt(one), runner.attempt(one.cut(slice(np.flatnonzero(one.mask[0])[-1] + 1)))
    for model in _moved(with_it, 0, without, 0, runner) if with_it and without else ():
        found = f"the data's own padding changes {model.name}'s answers; it stays, so save the rows without it"
        yield model.finding("padding", "warning", f"{found} unless the model was trained with it")


FIXED_PADDING = Check(_padding_to_one_length, most_padding)
OWN_PADDING = Check(_padding_of_the_data, _has_own_padding)
