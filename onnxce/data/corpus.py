"""The tokens of texts and of saved ids, read a piece at a time and kept on disk."""

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import IO

import numpy as np

from onnxce.data.assets import Assets
from onnxce.data.padding import SAMPLE_ROWS, kept_by_mask, unnamed_padding, unpadded
from onnxce.data.spec import TextSpec
from onnxce.data.table import BadCellError, Column, Table, text, whole
from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.files import reading, writing_temporary
from onnxce.findings import Findings

_TOKEN = np.dtype([("id", "<i8"), ("is_scored", "?")])
_PIECE, _ROWS_AT_ONCE, _IDS_AT_ONCE = 2**16, 64, 2**20
_BETWEEN_ROWS = "\n\n"  # As Hugging Face's recipe joins a data set's rows.
_SPACES = re.compile(r"\s+")
# Scripts without spaces between their words lie above these.
_WORD_THEN_WORD = re.compile(r"[0-9A-Za-z\u00c0-\u04ff.,:;?!][0-9A-Za-z\u00c0-\u04ff]")


class Corpus:
    """The sequences of one file, at the end of a `spool` that other files share. Each token is marked as scored or not.

    A sequence that begins with `bos` loses it, since its windows add it.
    """

    def __init__(self, spool: IO[bytes], assets: Assets, bos: int | None) -> None:
        self._spool, self._assets, self._bos = spool, assets, bos
        # Of each sequence:
        self._offsets = array("q")
        self.lengths = array("q")
        self.skipped = array("q")  # The tokens of its row that come before it.
        self.first_scored = array("q")
        self.had_bos = array("b")
        # Of the whole file. Bytes and words measure the scored text, if the tokens came from one.
        self.scored_tokens = self.words = self.joined_rows = 0
        self.text_bytes: int | None = None
        self.findings = Findings()
        self.chats_digest: str | None = None  # Of chats as they were written, since a template may write the date.
        self.prompts: Corpus | Column | None = None  # An encoder's, as tokens or as features.

    def beside(self) -> "Corpus":
        """An empty one, on the same spool."""
        return Corpus(self._spool, self._assets, None)

    def read(self, sequence: int, start: int, stop: int) -> tuple[Array, Array]:
        """Some ids, and which of them are scored."""
        self._spool.seek(self._offsets[sequence] + _TOKEN.itemsize * start)
        tokens = np.frombuffer(self._spool.read(_TOKEN.itemsize * (min(stop, self.lengths[sequence]) - start)), _TOKEN)
        return tokens["id"], tokens["is_scored"]

    def add(self, pieces: Iterable[tuple[Array | Sequence[int], bool]], skipped: int = 0) -> None:
        """One sequence, from runs of ids that are scored or are not."""
        self._offsets.append(self._spool.seek(0, 2))
        length, first_scored, had_bos = 0, None, False
        for ids, is_scored in pieces:
            if not (length or had_bos) and len(ids) and ids[0] == self._bos:
                ids, had_bos = ids[1:], True
            if is_scored and first_scored is None:
                first_scored = length
            tokens = np.empty(len(ids), _TOKEN)
            tokens["id"], tokens["is_scored"] = ids, is_scored
            with writing_temporary("the tokens"):
                self._spool.write(tokens.tobytes())
                self._spool.flush()
            length += len(ids)
            self.scored_tokens += len(ids) if is_scored else 0
        self.lengths.append(length)
        self.skipped.append(skipped + had_bos)
        self.first_scored.append(length if first_scored is None else first_scored)
        self.had_bos.append(had_bos)

    def measure(self, scored: str) -> None:
        """Count a text that is scored after a prompt."""
        self.text_bytes = (self.text_bytes or 0) + _bytes(scored)
        self.words += len(scored.split())

    def add_plain_text(self, path: Path) -> None:
        def pieces() -> Iterator[str]:
            with reading(path, "text in UTF-8"), path.open(encoding="utf-8-sig") as file:
                while piece := file.read(_PIECE):
                    if "\0" in piece:
                        raise InputError(f"{path}: it has NUL bytes, so it is not text in UTF-8")
                    yield piece

        self._add_text(pieces())

    def add_table(self, table: Table, spec: TextSpec) -> None:
        column = table.column(spec.column)
        if spec.are_ids and spec.mask is None and len(column.stored.shape) == 1:
            self._add_stream_of_ids(column)
        elif spec.are_ids:
            self._add_rows_of_ids(column, None if spec.mask is None else table.column(spec.mask), spec)
        elif spec.prompt is not None:
            self._add_prompted(table.column(spec.prompt), column)
        elif spec.are_documents:
            for row in texts_of(column):
                self._add_text(_pieces(row))
        else:
            rows = (_BETWEEN_ROWS + row if number else row for number, row in enumerate(texts_of(column)))
            self._add_text(piece for row in rows for piece in _pieces(row))
            self.joined_rows = column.stored.shape[0] if column.stored.shape[0] > 1 else 0

    def _add_text(self, pieces: Iterable[str]) -> None:
        self.add((ids, True) for ids in self._assets.tokenizer.stream(self._measured(pieces)))

    def _measured(self, pieces: Iterable[str]) -> Iterator[str]:
        """Words are what lies between runs of spaces, even nothing at either end, as in lm-evaluation-harness."""
        self.text_bytes, last = self.text_bytes or 0, ""
        for piece in pieces:
            self.text_bytes += _bytes(piece)
            self.words += len(_SPACES.findall(last + piece)) - last.isspace() + (not last)
            last = piece[-1]
            yield piece

    def _add_prompted(self, prompts: Column, column: Column) -> None:
        opening = self._assets.opening_id if self._bos is None else None  # What stands for an empty prompt.
        self.text_bytes = 0
        for number, (prompt, row) in enumerate(zip(texts_of(prompts), texts_of(column), strict=True)):
            try:
                given, scored = self._assets.tokenizer.split(prompt, row, opening) if row else ([], [])
            except InputError as error:
                raise column.error(number, row, error) from None
            self.add([(given, False), (scored, True)])
            self.measure(row and prompt[len(prompt.rstrip()) :] + row)
            if _WORD_THEN_WORD.fullmatch(prompt[-1:] + row[:1]):
                joined = prompt[-20:] + row[:20]
                found = f"nothing is put between a prompt and its text, so row {number} reads {joined!r}"
                self.findings.add("no_space", "note", f"{found}; if a space belongs there, begin the text with one")

    def _add_rows_of_ids(self, ids: Column, mask: Column | None, spec: TextSpec) -> None:
        recent: list[Array] = []
        masks = repeat(None) if mask is None else rows_of_ids(mask)
        for number, (row, marks) in enumerate(zip(rows_of_ids(ids), masks, strict=False)):
            if row.size and row.dtype.kind not in "iu":
                raise ids.error(number, row.tolist(), "token ids must be integers")
            places = np.arange(len(row))
            if mask is not None and marks is not None:
                if marks.shape != row.shape:
                    raise mask.error(number, marks.tolist(), f"it needs one value for each of the {len(row)} tokens")
                places = np.flatnonzero(kept_by_mask(marks, spec.padding.mask_is_additive))
                if len(places) < len(row):
                    self.findings.add("masked", "note", f"tokens that {mask.name} leaves out do not count")
            kept = unpadded(row[places], self._assets, self.findings, mask is not None, spec.padding.keeps_ends)
            places = places[kept]
            self.add([(row[places], True)], skipped=int(places[0]) if len(places) else 0)
            recent.append(row[places])
            if len(recent) == SAMPLE_ROWS:
                self._seek_padding(recent, is_masked=mask is not None)
                recent = []
        self._seek_padding(recent, is_masked=mask is not None)

    def _add_stream_of_ids(self, ids: Column) -> None:
        """It may be longer than memory, so padding is sought in its two ends."""
        (length,) = ids.stored.shape

        def read(start: int, stop: int) -> Array:
            return np.asarray(ids.read(start, stop, whole, np.int64))

        head = min(length, _IDS_AT_ONCE)
        spans = (0, head), (max(length - _IDS_AT_ONCE, head), length)
        parts = [read(start, stop).astype(np.int64) for start, stop in spans if start < stop]
        ends = np.concatenate([np.zeros(0, np.int64), *parts])
        kept = unpadded(ends, self._assets, self.findings)
        self._seek_padding([ends[kept]], is_masked=False)
        stop = length - len(ends) + kept.stop
        pieces = (read(start, min(start + _IDS_AT_ONCE, stop)) for start in range(kept.start, stop, _IDS_AT_ONCE))
        self.add(((piece, True) for piece in pieces), skipped=kept.start)

    def _seek_padding(self, rows: list[Array], is_masked: bool) -> None:
        """A mask of ones may have been made for padded rows, but it is also how a user says that they are text."""
        if not self._assets.pad_id_is_given:
            found = unnamed_padding(rows)
            self.findings.merge(each._replace(severity="warning") if is_masked else each for each in found)


def rows_of_ids(column: Column) -> Iterator[Array]:
    length, *inner = column.stored.shape
    if not inner:
        yield column.stored.rows(0, length)
        return
    step = min(max(_IDS_AT_ONCE // max(inner[0], 1), 1), _ROWS_AT_ONCE)
    for start in range(0, length, step):
        for number, cell in enumerate(column.stored.rows(start, min(start + step, length)), start):
            try:
                row = np.asarray(cell)
            except ValueError:  # Lists of different lengths.
                row = np.empty((0, 0))
            if row.ndim != 1 or row.dtype.kind in "OSU":
                raise column.error(number, cell, "not a list of numbers")
            yield row


def _bytes(piece: str) -> int:
    return len(piece.encode(errors="replace"))


def _pieces(row: str) -> Iterator[str]:
    return (row[start : start + _PIECE] for start in range(0, len(row), _PIECE))


def cells_of(column: Column) -> Iterator[object]:
    length = column.stored.shape[0]
    for start in range(0, length, _ROWS_AT_ONCE):
        yield from column.stored.rows(start, min(start + _ROWS_AT_ONCE, length)).tolist()


def texts_of(column: Column) -> Iterator[str]:
    for number, cell in enumerate(cells_of(column)):
        try:
            yield text(cell)
        except BadCellError as why:
            raise column.error(number, cell, why) from None
