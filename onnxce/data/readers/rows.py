"""Tables in text files, which can only be read forwards; and JSON Lines, the simplest of them."""

import gzip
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
from onnxce.files import reading
from onnxce.npy_files import Openers, StoredArray

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
MAX_LINE_CHARACTERS = 2**26
MAX_COLUMNS = 200_000

Rows = Generator[tuple[int, Any], None, None]  # Each with the number of its line.


def suffix_of(path: Path) -> str:
    """The one before `.gz`, if there is that."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def lines_of(path: Path, kind: str) -> Generator[str, None, None]:
    open_file: Callable[..., Any] = gzip.open if path.suffix.lower() == ".gz" else open
    with reading(path, f"{kind} in UTF-8"), open_file(path, "rt", encoding="utf-8-sig", newline="") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise InputError(f"{path}, line {number}: it reaches the limit of {MAX_LINE_CHARACTERS:,} characters")
            yield line


def check_width(path: Path, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{path} has {columns:,} columns; the limit is {MAX_COLUMNS:,}")


class RowFile:
    """Gives columns of cells. They share one stream, and the rows that it gave last; an earlier row starts it again.

    `pick(line, row, keys)` takes from one of the `rows` the cells of the columns that were opened.
    """

    def __init__(
        self, rows: Callable[[], Rows], pick: Callable[[int, Any, Sequence[Any]], Sequence[Any]], resources: ExitStack
    ) -> None:
        with closing(rows()) as counted:
            self._length = sum(1 for _ in counted)
        self._rows, self._pick, self._stream, self._next = rows, pick, rows(), 0
        resources.callback(lambda: self._stream.close())
        self._keys: list[Hashable] = []
        self._held: tuple[int, int, int] | None = None
        self._lines: list[int] = []
        self._columns: list[Sequence[Any]] = []

    def column(self, key: Hashable, example_shape: tuple[int, ...] = ()) -> StoredArray:
        place = len(self._keys)
        self._keys.append(key)

        def cells(start: int, stop: int) -> Array:
            self._hold(start, stop)
            return np.fromiter(self._columns[place], object, stop - start)

        return StoredArray((self._length, *example_shape), np.dtype(object), cells, bool(example_shape), self._where)

    def _hold(self, start: int, stop: int) -> None:
        if self._held == (start, stop, len(self._keys)):
            return
        if start < self._next:
            self._stream.close()
            self._stream, self._next = self._rows(), 0
        self._lines, self._columns, picked = [], [], []
        wanted = islice(self._stream, start - self._next, stop - self._next)
        self._held, self._next = None, self._length  # After an error, the stream's place is unknown.
        for line, row in wanted:
            self._lines.append(line)
            picked.append(self._pick(line, row, self._keys))
        if len(picked) != stop - start:
            raise InputError("it was cut short while it was being read")
        self._columns, self._next, self._held = list(zip(*picked, strict=True)), stop, (start, stop, len(self._keys))

    def _where(self, row: int) -> str:
        assert self._held is not None
        return f"row {row} (line {self._lines[row - self._held[0]]})"


def _json_lines(path: Path) -> Rows:
    with closing(lines_of(path, "JSON Lines")) as lines:
        yield from ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def _cells_of(path: Path, number: int, line: str, columns: Sequence[str]) -> list[Any]:
    with blaming(f"{path}, line {number}"):
        record = _record(line)
        keys = (name if name in record else match_name(record, [name], f"the column {name!r}") for name in columns)
        return [record[key] for key in keys]


def _record(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not JSON: {getattr(error, 'msg', error)}") from None
    if not isinstance(record, dict):
        raise InputError(f"expected a JSON object, not {brief(record)}")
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
