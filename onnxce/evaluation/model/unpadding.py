"""Padding must not change a figure. Where it would, a batch runs again without it, in rows of one length."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import DeviceError, InputError, ProviderError
from onnxce.evaluation.data.assembly import TableBatch
from onnxce.evaluation.data.batches import Batch
from onnxce.evaluation.model.feeding import fixed_size
from onnxce.evaluation.model.model_file import BASELINE
from onnxce.evaluation.model.scored import Scored
from onnxce.evaluation.model.trying import EXACT, Trial, Trying, has_moved, of
from onnxce.findings import Finding

UNPADDED = "unpadded"


def without_padding(scored: Scored, trying: Trying, score: Callable[[Batch], Scored]) -> Scored:
    """Every padded batch is tried, on its most padded example, so that no figure rests on which worker had which."""
    batch = scored.batch
    if not isinstance(batch, TableBatch):
        return scored
    rows = _Rows(batch, scored.counts, trying.takes_any_length)
    if not rows.padding.any():
        return scored
    example = np.array([rows.padding.argmax()])
    try:
        unpadded = trying.score(rows.unpadded(example))
    except DeviceError:
        raise
    except (InputError, ProviderError):  # It is too short for the model, or a length is baked in.
        scored.findings += _other_padding(scored, trying, int(example[0]))
        return scored
    # The rest of its batch may be what moves it, which is for another trial to say.
    if not _moved(scored, int(example[0]), unpadded, trying):
        return scored
    if not (moved := _moved(trying.score(batch.only(example)), 0, unpadded, trying)):
        return scored
    parts = [(examples, rows.places(examples[0]), score(rows.unpadded(examples))) for examples in rows.groups()]
    joined = _joined(scored, parts)
    for whose in moved:
        taken = f"padding changes {whose}'s answers, so rows run without it"
        joined.findings.append(Finding(UNPADDED, "note", taken, trying.models[whose].index))
    return joined


class _Rows:
    """The padding that can be taken off a batch: what onnxce added on the right, and the data's own on the left.

    At a length that is fixed, that on the left can only be moved to the right, and only if each token has a label.
    """

    def __init__(self, batch: TableBatch, counts: Array, takes_any_length: bool) -> None:
        self._batch, self._takes_any_length = batch, takes_any_length
        self._leading = np.zeros(len(counts), np.int64)
        if batch.mask is not None and batch.arrays.keys() <= batch.roles.keys():
            is_by_token = counts.shape[:2] == batch.mask.shape
            if is_by_token or takes_any_length:
                self._leading = batch.mask.argmax(axis=1)
            if is_by_token:
                first_label = counts.reshape(*batch.mask.shape, -1).any(axis=2).argmax(axis=1)
                self._leading = np.minimum(self._leading, first_label)
        self.padding = (self._leading + batch.padding() * takes_any_length) * counts.reshape(len(counts), -1).any(
            axis=1
        )

    def groups(self) -> list[Array]:
        alike = defaultdict(list)
        lengths = self._batch.lengths.values() if self._takes_any_length else ()
        for example, key in enumerate(zip(self._leading, *lengths, strict=True)):
            alike[key].append(example)
        return list(map(np.array, alike.values()))

    def places(self, example: int) -> Array | None:
        """Where in the padded row its tokens lie, if they are not at its start."""
        if not (leading := self._leading[example]) or self._batch.mask is None:
            return None
        places = np.arange(self._batch.mask.shape[1])
        if not self._takes_any_length:
            return np.roll(places, -leading)
        lengths = self._batch.lengths.get(str(self._batch.with_role("tokens")))
        return places[leading : None if lengths is None else lengths[example]]

    def unpadded(self, examples: Array) -> Batch:
        some = self._batch.unpadded(examples) if self._takes_any_length else self._batch.only(examples)
        places = self.places(examples[0])
        return some if places is None else some.cut(places)


def _moved(padded: Scored, example: int, other: Scored, trying: Trying) -> list[str]:
    """The models that score `other`'s one example otherwise."""
    tolerances = {whose: trying.tolerance(model) for whose, model in trying.models.items()}
    return [
        whose for whose, most in tolerances.items() if has_moved(of(whose, padded), example, of(whose, other), most)
    ]


def _joined(padded: Scored, parts: list[tuple[Array, Array | None, Scored]]) -> Scored:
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

    joined = join(padded, [part for *_, part in parts])
    joined.beside = {
        whose: join(each, [part.beside[whose] for *_, part in parts]) for whose, each in padded.beside.items()
    }
    for each in (joined, *joined.beside.values()):
        each.baseline = each.baseline and joined.beside[BASELINE]
    return joined


def _has_padding_to_try(batch: Batch) -> bool:
    return isinstance(batch, TableBatch) and not batch.padding_is_meant and bool(batch.padding().any())


def _padding_to_one_length(scored: Scored, trying: Trying) -> Iterator[Finding]:
    """Where the model or the target takes just one length, padding cannot be left out, so it must not matter."""
    batch = scored.batch
    assert isinstance(batch, TableBatch)
    padding = batch.padding() * scored.counts.reshape(len(scored.counts), -1).any(axis=1)
    if trying.takes_any_length or not padding.any():
        return
    example = np.array([padding.argmax()])
    if any(fixed_size(model.inputs, 1) for model in trying.models.values() if batch.roles):
        yield from _other_padding(scored, trying, int(example[0]))
        return
    for whose, model in trying.models.items():
        try:
            padded, unpadded = map(trying.on_cpu[whose], (batch.only(example), batch.unpadded(example)))
        except (InputError, ProviderError):
            yield from _other_padding(scored, trying, int(example[0]))
            return
        if has_moved(padded, 0, unpadded, trying.tolerance(model) if model.is_coarse else EXACT):
            yield _refusal(batch, whose, model.index)


def _other_padding(scored: Scored, trying: Trying, example: int) -> Iterator[Finding]:
    """A model that minds what a row is padded with minds padding, unless it looks for its pad token."""
    batch = scored.batch
    assert isinstance(batch, TableBatch)
    if not _has_padding_to_try(batch):
        return
    one = batch.alone(example)
    arrays = {name: array.copy() for name, array in one.arrays.items()}
    for name, lengths in batch.lengths.items():
        if batch.roles.get(name, "tokens") == "tokens":
            arrays[name][0, lengths[example] :] = arrays[name][0, lengths[example] // 2]
    for whose in _moved(trying.score(one), 0, trying.score(replace(one, arrays=arrays)), trying):
        if not (trying.models[whose].finds_padding and batch.with_role("mask")):
            yield _refusal(batch, whose, trying.models[whose].index)


def _refusal(batch: TableBatch, whose: str, index: int) -> Finding:
    remedy = ", or give --pad-id if it was trained with that token on the right" if batch.roles else ""
    return Finding(
        "padding",
        "wrong",
        f"padding changes {whose}'s answers, and rows cannot run without it here; "
        f"pad the data to one length as in training{remedy}",
        index,
    )


FIXED_PADDING = Trial(_padding_to_one_length, _has_padding_to_try)
