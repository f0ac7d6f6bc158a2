"""Labels that go with rows of tokens: those of padding never count, and a shift too many is refused."""

from dataclasses import replace

import numpy as np

from onnxce.dtypes import Array, convert
from onnxce.evaluation.data.assembly import TableBatch

_LEAST_TELLING_LABELS = 4


def shifted(label: Array, ignored: int, first_row: int) -> Array:
    return np.concatenate([_signed(label, first_row)[:, 1:], np.full((len(label), 1), ignored)], axis=1)


def _signed(label: Array, first_row: int) -> Array:
    return convert("label", label, "int64", first_row) if label.dtype.kind == "u" else label


def without_padding(batch: TableBatch, is_token: Array, ignored: int, shift: bool, pad: int | None) -> TableBatch:
    """`pad` is the token that is padding where it closes a row."""
    label, name, start = batch.label, str(batch.with_role("tokens")), int(batch.rows[0])
    tokens, has_label = batch.arrays[name], is_token & (label != ignored)
    has_next = np.pad(is_token[:, 1:], [(0, 0), (0, 1)])
    is_same, is_next = (label == tokens)[has_label], (label == np.roll(tokens, -1, axis=1))[has_label & has_next]
    is_ahead = bool(len(is_next) and is_next.all() and not is_same.all())
    is_telling = len(is_next) >= _LEAST_TELLING_LABELS
    repeats = bool(is_telling and is_same.all() and not (shift or is_next.all()))
    if is_telling and is_ahead and shift:
        batch.findings.add("shift", "wrong", "the labels are the next tokens already, so leave out --shift")

    counts = is_token
    if shift:
        label, counts = shifted(label, ignored, start), is_token & has_next
    elif is_ahead:  # The last label stands for a token beyond the row.
        lengths = batch.lengths.get(name, np.full(len(tokens), tokens.shape[1]))
        counts = is_token & (has_next | ((np.arange(tokens.shape[1]) == lengths[:, None] - 1) & (label != pad)))
    if (label[~counts] != ignored).any():
        mask = batch.with_role("mask")
        is_zero = mask is not None and not batch.arrays[mask][~is_token].any()
        where = f"where {mask} is 0" if is_zero else "at padding"
        batch.findings.add("masked", "note", f"labels do not count {where}")
        label = np.where(counts, _signed(label, start), np.int64(ignored))
    return replace(batch, label=label, predicts_next=shift or (is_ahead and is_telling), repeats_input=repeats)
