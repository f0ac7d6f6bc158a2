"""Text from plain files or from a table's column, tokenised a piece at a time."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from onnxce.errors import InputError
from onnxce.evaluation.data.columns import BadCellError, Column, text
from onnxce.evaluation.data.tokenizer import Tokenizer
from onnxce.evaluation.data.tokens import Tokens
from onnxce.files import reading

_PIECE, _ROWS_AT_ONCE = 2**16, 64
_BETWEEN_ROWS = "\n\n"  # As Hugging Face's recipe joins a data set's rows.
_SPACES = re.compile(r"\s+")
# Scripts without spaces between their words lie above these.
_WORD_THEN_WORD = re.compile(r"[0-9A-Za-z\u00c0-\u04ff.,:;?!][0-9A-Za-z\u00c0-\u04ff]")


def plain_text(path: Path) -> Iterator[str]:
    with reading(path, "text in UTF-8"), path.open(encoding="utf-8-sig") as file:
        while piece := file.read(_PIECE):
            if "\0" in piece:
                raise InputError(f"{path}: it has NUL bytes, so it is not text in UTF-8")
            yield piece


def add_text(tokens: Tokens, pieces: Iterable[str], tokenizer: Tokenizer) -> None:
    """One sequence."""
    tokens.add(tokenizer.stream(_measured(tokens, pieces)))


def add_joined(tokens: Tokens, column: Column, tokenizer: Tokenizer) -> None:
    rows = (_BETWEEN_ROWS * bool(number) + row for number, row in enumerate(_texts(column)))
    add_text(tokens, (piece for row in rows for piece in _pieces(row)), tokenizer)
    tokens.joined_rows = column.stored.shape[0] * (column.stored.shape[0] > 1)


def add_documents(tokens: Tokens, column: Column, tokenizer: Tokenizer) -> None:
    for row in _texts(column):
        add_text(tokens, _pieces(row), tokenizer)


def add_prompted(tokens: Tokens, prompts: Column, column: Column, tokenizer: Tokenizer, opening: int | None) -> None:
    """An empty prompt is the token `opening`, if there is one."""
    tokens.text_bytes = 0
    for number, (prompt, row) in enumerate(zip(_texts(prompts), _texts(column), strict=True)):
        try:
            given, scored = tokenizer.split(prompt, row, opening) if row else ([], [])
        except InputError as error:
            raise column.error(number, row, error) from None
        tokens.add([given, scored], prompt=len(given))
        tokens.text_bytes += _bytes(prompt[len(prompt.rstrip()) :] + row) if row else 0
        tokens.words += len(row.split())
        if _WORD_THEN_WORD.fullmatch(prompt[-1:] + row[:1]):
            tokens.findings.add(
                "no_space",
                "note",
                f"nothing is put between a prompt and its text, so row {number} reads "
                f"{prompt[-20:] + row[:20]!r}; if a space belongs there, begin the text with one",
            )


def _measured(tokens: Tokens, pieces: Iterable[str]) -> Iterator[str]:
    """Words are what lies between runs of spaces, even nothing at either end, as lm-evaluation-harness counts them."""
    tokens.text_bytes, last = tokens.text_bytes or 0, ""
    for piece in pieces:
        tokens.text_bytes += _bytes(piece)
        tokens.words += len(_SPACES.findall(last + piece)) - last.isspace() + (not last)
        last = piece[-1]
        yield piece


def _bytes(piece: str) -> int:
    return len(piece.encode(errors="replace"))


def _pieces(row: str) -> Iterator[str]:
    return (row[start : start + _PIECE] for start in range(0, len(row), _PIECE))


def _texts(column: Column) -> Iterator[str]:
    length = column.stored.shape[0]
    for start in range(0, length, _ROWS_AT_ONCE):
        for number, cell in enumerate(column.stored.rows(start, min(start + _ROWS_AT_ONCE, length)).tolist(), start):
            try:
                yield text(cell)
            except BadCellError as why:
                raise column.error(number, cell, why) from None
