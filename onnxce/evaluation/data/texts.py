"""Text from plain files, or from a column of Parquet or JSON Lines, a piece at a time."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from onnxce.errors import InputError, blaming, brief, match_name
from onnxce.evaluation.data.json_lines import JSON_LINES_SUFFIXES, cells_of, json_lines
from onnxce.evaluation.data.parquet import PARQUET_SUFFIXES, open_parquet, pieces
from onnxce.evaluation.data.rows import suffix_of
from onnxce.files import reading

_PIECE = 2**16
_BETWEEN_ROWS = "\n\n"  # As Hugging Face's recipe joins a data set's rows.
_NOT_TEXT = (".npz", ".onnx", ".safetensors", ".json", ".csv", ".gz", ".zip", ".pdf")


def has_columns(path: Path) -> bool:
    return path.suffix.lower() in PARQUET_SUFFIXES or suffix_of(path) in JSON_LINES_SUFFIXES


def read_text(path: Path, column: str) -> Iterator[str]:
    suffix = path.suffix.lower()
    if suffix in _NOT_TEXT and not has_columns(path):
        raise InputError(f"{path}: expected plain text, .jsonl, .parquet or an .npy of token ids, not a {suffix} file")
    if not has_columns(path):
        yield from _plain(path)
        return
    for number, (where, row) in enumerate((_parquet_rows if suffix in PARQUET_SUFFIXES else _json_rows)(path, column)):
        if not isinstance(row, str):
            raise InputError(f"{path}: {where} has {brief(row)} in {column!r}, not text")
        if number:
            yield _BETWEEN_ROWS
        yield from (row[start : start + _PIECE] for start in range(0, len(row), _PIECE))


def _plain(path: Path) -> Iterator[str]:
    with reading(path, "text in UTF-8"), path.open(encoding="utf-8-sig") as file:
        while piece := file.read(_PIECE):
            if "\0" in piece:
                raise InputError(f"{path}: it has NUL bytes, so it is not text in UTF-8")
            yield piece


def _parquet_rows(path: Path, column: str) -> Iterator[tuple[str, object]]:
    with ExitStack() as resources:
        file = open_parquet(path, resources)
        with blaming(path):
            name = match_name(file.schema_arrow.names, [column], f"the column {column!r} (see --column)")
        rows = (row for piece in pieces(path, file, name) for row in piece.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows))


def _json_rows(path: Path, column: str) -> Iterator[tuple[str, object]]:
    for number, line in json_lines(path):
        yield f"line {number}", cells_of(path, number, line, [column], " (see --column)")[0]
