"""Labels that belong to stretches of a text, put on its tokens: the tags of words, and the answers to questions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxce.data.batch import Batch
from onnxce.data.table import BadCellError, Column, Values, nested, whole
from onnxce.dtypes import Array
from onnxce.findings import Finding

# For each token of a text or a pair, where it starts and ends in the last text. Other tokens have -1.
FindOffsets = Callable[[Sequence[str]], Array]


def on_first_tokens(batch: Batch, firsts: Sequence[Array], tags: Values, ignored: int) -> tuple[Batch, Array]:
    """The batch, knowing its words, and each word's tag at that word's first token. `firsts` has those, or -1."""
    labels = np.full(batch.tokens.shape, ignored, np.result_type(np.int64, *{each.dtype for each in tags}))
    words, findings = np.zeros(labels.shape, np.int64), list(batch.findings)
    for example, places in enumerate(firsts):
        found = np.flatnonzero(places >= 0)
        labels[example, places[found]], words[example, places[found]] = tags[example][found], found
        if len(found) < len(places):
            lacking = f"some words have no token, or were cut off, as in row {batch.rows[example]}"
            findings.append(Finding("tokenless", "note", f"{lacking}; they are not scored"))
    return replace(batch, words=words, findings=findings), labels


def with_positions(batch: Batch, columns: Sequence[Column], most_tokens: int | None) -> Batch:
    """From a column of starts and one of ends. Only an answer that was cut off at `most_tokens` may miss its row."""
    start, mask = int(batch.rows[0]), batch.is_token
    labels = np.stack([_positions(column, start, start + len(batch)) for column in columns], axis=1)
    valid = (labels != batch.label_spec.ignore_index).all(axis=1)
    if batch.truncated:  # The last token of such a row is a special one.
        valid &= (mask.sum(axis=1) != most_tokens) | (labels < mask.shape[1] - 1).all(axis=1)
    inside = labels.clip(0, mask.shape[1] - 1)
    is_token = (labels == inside) & np.take_along_axis(mask, inside, axis=1)
    for example, end in np.argwhere(valid[:, None] & ~is_token)[:1].tolist():
        why = f"none of the row's {mask[example].sum()} tokens is there; --ignore-index leaves such rows out"
        raise columns[end].error(start + example, int(labels[example, end]), why)
    findings = list(batch.findings)
    for example in np.flatnonzero(valid & (labels[:, 0] > labels[:, 1]))[:1]:
        findings.append(Finding("spans", "warning", f"the answer of row {start + example} ends before it starts"))
    return _with_spans(replace(batch, findings=findings), labels, valid)


def _with_spans(batch: Batch, labels: Array, valid: Array) -> Batch:
    return replace(batch, labels=labels, valid=np.stack([valid, valid], axis=1))


def _positions(column: Column, start: int, stop: int) -> Array:
    values = column.regular(column.read(start, stop, whole, np.int64), start).reshape(stop - start, -1)
    for example in np.flatnonzero((values != np.floor(values)).any(axis=1) | (values.shape[1] != 1))[:1]:
        raise column.error(start + example, values[example].squeeze().tolist(), "not the number of one token")
    return values[:, 0].astype(np.int64)


def with_answers(batch: Batch, column: Column, texts: Sequence[Sequence[str]], offsets: FindOffsets) -> Batch:
    """From SQuAD's answers to these questions, each with its context."""

    def spans() -> Iterator[tuple[int, int]]:
        start = int(batch.rows[0])
        for row, cell in enumerate(column.stored.rows(start, start + len(batch)).tolist(), start):
            try:
                yield _first_answer(nested(cell), texts[row - start][1], offsets(texts[row - start]))
            except BadCellError as why:
                raise column.error(row, cell, why) from None

    labels = np.array(list(spans()))
    return _with_spans(batch, labels, ((labels >= 0) & (labels != batch.label_spec.ignore_index)).all(axis=1))


def _first_answer(answers: object, context: str, offsets: Array) -> tuple[int, int]:
    """-1 if it was cut off. As in transformers, a question without an answer points at the row's first token."""
    if isinstance(answers, list) and all(isinstance(each, Mapping) for each in answers):
        answers = {key: [each.get(key) for each in answers] for key in ("text", "answer_start")}
    if not isinstance(answers, Mapping) or not {"text", "answer_start"} <= answers.keys():
        raise BadCellError("not answers, with a text and an answer_start")
    texts, starts = (np.ravel(np.array(answers[key], object)) for key in ("text", "answer_start"))
    if not len(texts):
        return 0, 0
    start, text = whole(next(iter(starts), None)), str(texts[0])
    if not text.strip() or start < 0 or not context.startswith(text, start):
        raise BadCellError(f"the context has {context[max(start, 0) :][: len(text)]!r} at character {start}")
    start, stop = start + len(text) - len(text.lstrip()), start + len(text.rstrip())
    own, inside = offsets[offsets[:, 0] >= 0], np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < stop))
    is_whole = len(inside) and own[0, 0] <= start and stop <= own[-1, 1]
    return (int(inside[0]), int(inside[-1])) if is_whole else (-1, -1)
