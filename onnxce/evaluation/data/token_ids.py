"""Token ids as a tokenizer saved them, without their padding."""

from collections.abc import Iterator
from itertools import islice, repeat
from typing import Any

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.evaluation.data.columns import Column
from onnxce.evaluation.data.padding import TELLING_ROWS, ends_are_text, is_additive, unnamed_padding, unpadded
from onnxce.evaluation.data.side_files import SideFiles
from onnxce.evaluation.data.tokens import Tokens

_IDS_AT_ONCE, _ROWS_AT_ONCE = 2**20, 64


def add_ids(tokens: Tokens, ids: Column, mask: Column | None, side: SideFiles) -> None:
    """One sequence, or one for each row."""
    shape, is_numbers = ids.stored.shape, ids.stored.dtype.kind in "iu"
    is_column = shape[1:] == (1,) and not ids.stored.may_vary
    if len(shape) not in (1, 2) or is_column or not (is_numbers or ids.stored.may_vary):
        raise InputError(
            f"token ids must be integers of shape (tokens,) or (sequences, tokens), not {ids.stored.dtype} {shape}"
        )
    if mask is not None and mask.stored.shape != shape:
        raise InputError(f"{mask.name!r} has shape {mask.stored.shape}, and {ids.name!r} has shape {shape}")
    if len(shape) == 1 and mask is None:
        _add_stream(tokens, ids, side)
        return
    keeps_end = ends_are_text(list(islice(_rows(ids), TELLING_ROWS)), side)
    keeps_zeros = mask is not None and is_additive(list(islice(_rows(mask), TELLING_ROWS)))
    recent: list[Array] = []
    for number, (row, marks) in enumerate(zip(_rows(ids), _rows(mask) if mask else repeat(None), strict=False)):
        if row.size and row.dtype.kind not in "iu":
            raise ids.error(number, row.tolist(), "token ids must be integers")
        places = np.arange(len(row))
        if mask is not None and marks is not None:
            if marks.shape != row.shape:
                raise mask.error(number, marks.tolist(), f"it needs one value for each of the {len(row)} tokens")
            places = np.flatnonzero((marks == 0) == keeps_zeros)
            if len(places) < len(row):
                tokens.findings.add("masked", "note", f"tokens that {mask.name} leaves out do not count")
        places = places[unpadded(row[places], side, tokens.findings, mask is not None, keeps_end)]
        tokens.add([row[places]], skipped=int(places[0]) if len(places) else 0)
        recent.append(row[places])
        if len(recent) == TELLING_ROWS or number + 1 == shape[0] or len(shape) == 1:
            _seek_padding(tokens, recent, side, is_masked=mask is not None)
            recent = []


def _seek_padding(tokens: Tokens, rows: list[Array], side: SideFiles, is_masked: bool = False) -> None:
    """A mask of ones may have been made for padded rows, but it is also how a user says that they are text."""
    for finding in () if side.pad_id_is_given else unnamed_padding(rows):
        tokens.findings.merge([finding._replace(severity="warning") if is_masked else finding])


def _add_stream(tokens: Tokens, ids: Column, side: SideFiles) -> None:
    """It may be longer than memory, so padding is sought in its two ends."""
    (length,), read = ids.stored.shape, ids.stored.rows
    head = min(length, _IDS_AT_ONCE)
    spans = (0, head), (max(length - _IDS_AT_ONCE, head), length)
    ends = np.concatenate(
        [np.zeros(0, np.int64), *(read(*span).astype(np.int64) for span in spans if span[0] < span[1])]
    )
    kept = unpadded(ends, side, tokens.findings)
    _seek_padding(tokens, [ends[kept]], side)
    stop = length - len(ends) + kept.stop
    pieces = (read(start, min(start + _IDS_AT_ONCE, stop)) for start in range(kept.start, stop, _IDS_AT_ONCE))
    tokens.add(pieces, skipped=kept.start)


def _rows(column: Column) -> Iterator[Array]:
    length, *inner = column.stored.shape
    if not inner:
        yield column.stored.rows(0, length)
        return
    step = min(max(_IDS_AT_ONCE // max(inner[0], 1), 1), _ROWS_AT_ONCE)
    for start in range(0, length, step):
        for number, cell in enumerate(column.stored.rows(start, min(start + step, length)), start):
            yield _numbers(column, number, cell)


def _numbers(column: Column, number: int, cell: Any) -> Array:
    try:
        row = np.asarray(cell)
    except ValueError:  # Lists of different lengths.
        row = np.empty((0, 0))
    if row.ndim != 1 or row.dtype.kind in "OSU":
        raise column.error(number, cell, "not a list of numbers")
    return row
