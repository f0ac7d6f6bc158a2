"""Tables in text files, which can only be read forwards; and JSON Lines, the simplest of them."""

import json
from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import InputError, blaming, brief, match_name
from onnxce.files import open_utf8, reading
from onnxce.npy_files import Openers, StoredArray

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
MAX_LINE_CHARACTERS = 2**26
MAX_COLUMNS = 200_000

_PIECE_CHARACTERS = 2**18

Rows = Generator[tuple[int, Any], None, None]  # Each with the number of its line.


def suffix_of(path: Path) -> str:
    """The one before `.gz`, if there is that."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def pieces_of(path: Path, kind: str, newline: str | None = "") -> Generator[str, None, None]:
    """The file's text, cut at the ends of lines."""
    with reading(path, f"{kind} in UTF-8"), open_utf8(path, newline=newline) as file:
        while piece := file.read(_PIECE_CHARACTERS):
            rest = file.readline(MAX_LINE_CHARACTERS)
            if len(rest) == MAX_LINE_CHARACTERS:
                file.seek(0)
                lengths = (len(line) for line in iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""))
                line = next(number for number, length in enumerate(lengths, 1) if length == MAX_LINE_CHARACTERS)
                raise InputError(f"{path}, line {line}: it reaches the limit of {MAX_LINE_CHARACTERS:,} characters")
            yield piece + rest


def check_width(path: Path, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{path} has {columns:,} columns; the limit is {MAX_COLUMNS:,}")


class RowFile:
    """Gives columns of cells. They share one stream, and the rows that it gave last; an earlier row starts it again.

    `pick(line, row, keys)` takes from one of the `rows` the cells of the columns that were opened.
    """

    def __init__(self, rows: Callable[[], Rows], pick: Callable[[int, Any, Sequence[Any]], Any], resources: ExitStack):
        with closing(rows()) as counted:
            self.length = sum(1 for _ in counted)
        self._rows, self._pick, self._stream, self._next = rows, pick, rows(), 0
        resources.callback(lambda: self._stream.close())
        self.keys: list[Any] = []
        self._held: tuple[int, int, int] | None = None
        self._lines: list[int] = []
        self._picked: list[Any] = []

    def column(self, key: Hashable, example_shape: tuple[int, ...] = ()) -> StoredArray:
        place = len(self.keys)
        self.keys.append(key)

        def cells(start: int, stop: int) -> Array:
            return np.fromiter((row[place] for row in self.picked(start, stop)), object, stop - start)

        return StoredArray((self.length, *example_shape), np.dtype(object), cells, bool(example_shape), self.where)

    def picked(self, start: int, stop: int) -> list[Any]:
        """What `pick` makes of these rows. It is the same list until other rows are read."""
        first, last, width = self._held or (0, 0, 0)
        if first <= start and stop <= last and width == len(self.keys):
            return self._picked if (first, last) == (start, stop) else self._picked[start - first : stop - first]
        if start < self._next:
            self._stream.close()
            self._stream, self._next = self._rows(), 0
        self._lines, self._picked = [], []
        wanted = islice(self._stream, start - self._next, stop - self._next)
        self._held, self._next = None, self.length  # After an error, the stream's place is unknown.
        for line, row in wanted:
            self._lines.append(line)
            self._picked.append(self._pick(line, row, self.keys))
        if len(self._picked) != stop - start:
            raise InputError("it was cut short while it was being read")
        self._next, self._held = stop, (start, stop, len(self.keys))
        return self._picked

    def where(self, row: int) -> str:
        assert self._held is not None
        return f"row {row} (line {self._lines[row - self._held[0]]})"


def _json_lines(path: Path) -> Rows:
    with closing(pieces_of(path, "JSON Lines", newline=None)) as pieces:
        lines = (line for piece in pieces for line in piece.removesuffix("\n").split("\n"))
        yield from ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def _cells_of(path: Path, number: int, line: str, columns: Sequence[str]) -> list[Any]:
    """A key that a row lacks is a missing value."""
    with blaming(f"{path}, line {number}"):
        record = _record(line)
        if not record.keys() >= set(columns):
            spelt = {key.strip().casefold() for key in record}
            for name in (name for name in columns if name.strip().casefold() in spelt and name not in record):
                record[name] = record[match_name(record, [name], f"the column {name!r}")]
        return list(map(record.get, columns))


def _record(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not JSON with one object in each line: {getattr(error, 'msg', error)}") from None
    if not isinstance(record, dict):
        raise InputError(f"expected one JSON object in each line, not {brief(record)}")
    return record


def read_json_lines(path: Path, resources: ExitStack) -> Openers:
    """The first object says which columns there are."""
    with closing(_json_lines(path)) as lines:
        number, line = next(lines, (1, "{}"))
    with blaming(f"{path}, line {number}"):
        first = _record(line)
    check_width(path, len(first))
    file = RowFile(partial(_json_lines, path), partial(_cells_of, path), resources)
    return {name: partial(file.column, name, _shape(value)) for name, value in first.items()}


def _shape(value: object) -> tuple[int, ...]:
    shape = []
    while isinstance(value, list):
        shape.append(len(value))
        value = next(iter(value), None)
    return tuple(shape)
