"""Padding must not change a figure. Where it would, a batch runs again without it, in rows of one length."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import product

import numpy as np

from onnxce.data.batch import Batch
from onnxce.dtypes import Array
from onnxce.errors import DeviceError, InputError, ProviderError
from onnxce.evaluation.model.model_file import Model
from onnxce.evaluation.model.scored import Scored
from onnxce.evaluation.model.trying import COARSE, EXACT, Trial, Trying, has_moved
from onnxce.findings import Finding, stop

UNPADDED = "unpadded"

_MOST_ROWS_TRIED = 16


class Unpadding:
    """Tries whether padding matters on the first padded batch, and again whenever a row has twice as much of it."""

    def __init__(self, trying: Trying) -> None:
        self._trying, self._lock = trying, threading.Lock()
        self._tried, self._matters, self._can_be_left_out = 0, False, True

    def __call__(self, scores: list[Scored], score: Callable[[Batch], list[Scored]]) -> list[Scored]:
        scored = scores[-1]
        batch, trying = scored.batch, self._trying
        rows = _Rows(batch, scored.counts, trying.takes_any_length)
        if not rows.padding.any():
            return scores
        with self._lock:  # No batch may pass while the answer is still open.
            is_due = rows.padding.max() > 2 * self._tried
            self._tried = rows.padding.max() if is_due else self._tried
            with self._giving_up_on_failure():
                self._matters = self._matters or (is_due and self._can_be_left_out and self._may_matter(scores, rows))
        if self._matters and self._can_be_left_out:
            with self._giving_up_on_failure():
                parts = [(each, rows.places(each[0]), score(rows.unpadded(each))) for each in rows.groups()]
            if self._can_be_left_out:
                return self._with_findings(_joined(scores, parts), scores, rows)
            is_due = True
        if is_due and not self._can_be_left_out:
            scored.findings += _other_padding(scores, trying)
        return scores

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        """A row may be too short for the model, or a length baked into it."""
        try:
            yield
        except DeviceError:
            raise
        except (InputError, ProviderError):
            self._can_be_left_out = False

    def _may_matter(self, scores: list[Scored], rows: "_Rows") -> bool:
        """A maximum over a row feels some padding and not other. So other values are tried in its place too."""
        batch, trying, example = rows.batch, self._trying, int(rows.padding.argmax())
        if batch.with_role("mask") is None and not batch.label_spec.predict_next:
            return True
        unpadded = trying.score(rows.unpadded(np.array([example])))
        if _moved(scores, example, unpadded, trying):
            return True
        sees_under_mask = _moved(trying.score(_refilled(batch, example)), 0, unpadded, trying)
        return any(not model.finds_padding for model in sees_under_mask)

    def _with_findings(self, joined: list[Scored], padded: list[Scored], rows: "_Rows") -> list[Scored]:
        """A model without a mask may have been trained on the padding that the data came with."""
        may_be_meant = rows.batch.with_role("mask") is None and not rows.is_by_token
        for example in np.flatnonzero(rows.padding).tolist():
            for model in _moved(padded, example, joined, self._trying, example):
                index = model.index
                if may_be_meant and rows.leading[example]:
                    found = f"the data's padding on the left changes {model.name}'s answers, and it takes no mask"
                    remedy = "take that padding off, or leave out the data's mask if the model was trained with it"
                    stop("padding", f"{found}; {remedy}", index)
                taken = f"padding changes {model.name}'s answers, so rows run without it"
                joined[-1].findings.append(Finding(UNPADDED, "note", taken, index))
        return joined


class _Rows:
    """The padding that can be taken off a batch: what onnxce added on the right, and the data's own on the left.

    At a length that is fixed, that on the left can only be moved to the right, and only if each token has a label.
    """

    def __init__(self, batch: Batch, counts: Array, takes_any_length: bool) -> None:
        self.batch, self._takes_any_length = batch, takes_any_length
        self.is_by_token = batch.mask is not None and counts.shape[:2] == batch.mask.shape
        self.leading = np.zeros(len(counts), np.int64)
        if batch.mask is not None and (self.is_by_token or takes_any_length):
            self.leading = batch.mask.argmax(axis=1)
            if self.is_by_token:
                first_label = counts.reshape(*batch.mask.shape, -1).any(axis=2).argmax(axis=1)
                self.leading = np.minimum(self.leading, first_label)
        self.padding = (self.leading + batch.added_padding() * takes_any_length) * counts.reshape(len(counts), -1).any(
            axis=1
        )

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


def _moved(padded: list[Scored], example: int, second: list[Scored], trying: Trying, other: int = 0) -> list[Model]:
    """The models that score the `other` example of the `second` batch otherwise."""
    return [
        model
        for model in trying.models
        if has_moved(padded[model.index], example, second[model.index], trying.tolerance(model), other)
    ]


def _refilled(batch: Batch, example: int) -> Batch:
    """One example, with the values of the longest row in the place of the padding that onnxce added."""
    one = batch.take([example])
    for name, lengths in batch.lengths.items():
        if batch.roles.get(name, "tokens") == "tokens":
            padding = one.inputs[name][0, lengths[example] :]
            padding[:] = np.resize(batch.inputs[name][lengths.argmax(), : lengths.max()], padding.shape)
    return one


def _joined(padded: list[Scored], parts: list[tuple[Array, Array | None, list[Scored]]]) -> list[Scored]:
    """The parts' figures, each in its place in the padded batch."""

    def join(whole: Scored, own: list[Scored]) -> Scored:
        figures = {name: values.copy() for name, values in whole.figures.items()}
        for (examples, places, _), part in zip(parts, own, strict=True):
            has_places = places is not None and part.counts.shape[1:2] == places.shape and part.counts.ndim > 1
            at = np.ix_(examples, *([places] if has_places else map(np.arange, part.counts.shape[1:2])))
            for name in figures:
                figures[name][at] = part.figures[name]
        checks = [check for part in own for check in part.checks]
        findings = [finding for part in own for finding in part.findings]
        return replace(
            whole, figures=figures, seconds=sum(part.seconds for part in own), checks=checks, findings=findings
        )

    joined = [join(each, [part[index] for *_, part in parts]) for index, each in enumerate(padded)]
    for each in joined[1:]:
        each.baseline = joined[0]
    return joined


def most_padding(batch: Batch) -> int:
    """Of any row: what onnxce added, and the data's own on the left."""
    added = batch.added_padding()
    return int(np.max(added + (0 if batch.mask is None else batch.mask.argmax(axis=1))))


def _padding_to_one_length(scores: list[Scored], trying: Trying) -> Iterator[Finding]:
    """Where the model or the target takes just one length, padding cannot be left out, so it must not matter."""
    scored = scores[-1]
    batch = scored.batch
    if trying.takes_any_length or batch.padding_is_meant:
        return
    if any(model.fixed_length for model in trying.models):
        yield from _other_padding(scores, trying)
        return
    rows = _Rows(batch, scored.counts, takes_any_length=True)
    tried = np.flatnonzero(rows.padding)[:_MOST_ROWS_TRIED, None]
    # Where each token has a label, the padding on the left is moved to the right.
    unpadded = (lambda examples: batch.take(examples).unpadded()) if rows.is_by_token else rows.unpadded
    for model, example in product(trying.models, tried):
        try:
            with_it, without = (trying.on_cpu(model, each) for each in (batch.take(example), unpadded(example)))
        except (InputError, ProviderError):
            yield from _other_padding(scores, trying)
            return
        if has_moved(with_it, 0, without, COARSE if model.is_coarse else EXACT):
            yield _refusal(batch, model)


def _other_padding(scores: list[Scored], trying: Trying) -> Iterator[Finding]:
    """A model that minds what a row is padded with minds padding, unless it looks for its pad token."""
    scored = scores[-1]
    batch = scored.batch
    padding = batch.added_padding() * scored.counts.reshape(len(scored.counts), -1).any(axis=1)
    if batch.padding_is_meant or not padding.any():
        return
    example = int(padding.argmax())
    for model in _moved(trying.score(batch.take([example])), 0, trying.score(_refilled(batch, example)), trying):
        if not (model.finds_padding and batch.with_role("mask")):
            yield _refusal(batch, model)


def _own_padding(batch: Batch) -> Array:
    """How much the data's mask leaves out at the end of each row."""
    if batch.mask is None or batch.labels.shape[:2] == batch.mask.shape:
        return np.zeros(1, np.int64)
    lengths = batch.lengths.get(str(batch.with_role("tokens")), batch.mask.shape[1])
    return np.asarray(batch.mask[:, ::-1].argmax(axis=1) - (batch.mask.shape[1] - lengths))


def _has_own_padding(batch: Batch) -> bool:
    return bool(_own_padding(batch).max() > 0)


def _padding_of_the_data(scores: list[Scored], trying: Trying) -> Iterator[Finding]:
    """Rows that came padded on the right are scored as they came, since a model may be trained and deployed so."""
    scored = scores[-1]
    batch, example = scored.batch, int(_own_padding(scored.batch).argmax())
    if not (trying.takes_any_length and batch.mask is not None and scored.counts[example].any()):
        return
    with suppress(InputError, ProviderError):
        without = trying.score(batch.take([example]).cut(slice(np.flatnonzero(batch.mask[example])[-1] + 1)))
        for model in _moved(trying.score(batch.take([example])), 0, without, trying):
            found = f"the data's own padding changes {model.name}'s answers; it stays, so save the rows without it"
            yield Finding("padding", "warning", f"{found} unless the model was trained with it", model.index)


def _refusal(batch: Batch, model: Model) -> Finding:
    remedy = ", or give --pad-id if it was trained with that token on the right" if batch.roles else ""
    return Finding(
        "padding",
        "wrong",
        f"padding changes {model.name}'s answers, and rows cannot run without it here; "
        f"pad the data to one length as in training{remedy}",
        model.index,
    )


FIXED_PADDING = Trial(_padding_to_one_length, most_padding)
OWN_PADDING = Trial(_padding_of_the_data, _has_own_padding)
