"""Tables in text files, which can only be read forwards; and JSON Lines, the simplest of them."""

import json
from codecs import BOM_UTF8
from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import InputError, blaming, brief, match_name
from onnxce.files import open_unpacked, reading
from onnxce.npy_files import Openers, StoredArray

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
MAX_LINE_BYTES = 2**26
MAX_COLUMNS = 200_000

_PIECE_BYTES = 2**20

# Rows that stand on consecutive lines, with the number of the first. A step for each row would take most of the time.
Runs = Generator[tuple[int, Any], None, None]


def suffix_of(path: Path) -> str:
    """The one before `.gz`, if there is that."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def pieces_of(path: Path, kind: str) -> Generator[bytes, None, None]:
    """The file's text in UTF-8, cut at the ends of lines."""
    with reading(path, f"{kind} in UTF-8"), open_unpacked(path, "rb") as file:
        rest = file.read(len(BOM_UTF8)).removeprefix(BOM_UTF8)
        while text := rest + (new := file.read(min(max(_PIECE_BYTES, len(rest)), MAX_LINE_BYTES - len(rest)))):
            end = text.rfind(b"\n") + 1
            end = (text.rfind(b"\r", end, -1) + 1 or end) if new else len(text)  # A last \r may precede a \n.
            piece, rest = text[:end], text[end:]
            if len(rest) == MAX_LINE_BYTES:
                line = _line_at(file, file.tell() - len(rest))
                raise InputError(f"{path}, line {line}: it reaches the limit of {MAX_LINE_BYTES:,} bytes")
            if not piece.isascii():
                piece.decode()
            if piece:
                yield piece


def _line_at(file: IO[bytes], place: int) -> int:
    file.seek(0)
    return 1 + sum(file.read(min(_PIECE_BYTES, place - start)).count(b"\n") for start in range(0, place, _PIECE_BYTES))


def check_width(path: Path, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{path} has {columns:,} columns; the limit is {MAX_COLUMNS:,}")


class RowFile:
    """Gives columns of cells. They share one stream, and the rows that it gave last; an earlier row starts it again.

    `pick(line, rows, keys)` takes from some rows of a run the cells of the columns that were opened.
    """

    def __init__(self, runs: Callable[[], Runs], pick: Callable[[int, Any, Any], Any], resources: ExitStack):
        with closing(runs()) as counted:
            self.length = sum(len(rows) for _, rows in counted)
        self._runs, self._pick, self._stream = runs, pick, runs()
        resources.callback(lambda: self._stream.close())
        self.keys: list[Any] = []
        self._run: tuple[int, Any] = (0, [])
        self._run_start = 0  # The number of its first row.
        self._held: tuple[int, int, int] | None = None
        self._lines: list[range] = []
        self._picked: list[Any] = []

    def column(self, key: Hashable, example_shape: tuple[int, ...] = ()) -> StoredArray:
        place = len(self.keys)
        self.keys.append(key)

        def cells(start: int, stop: int) -> Array:
            return np.fromiter((row[place] for run in self.picked(start, stop) for row in run), object, stop - start)

        return StoredArray((self.length, *example_shape), np.dtype(object), cells, bool(example_shape), self.where)

    def picked(self, start: int, stop: int) -> list[Any]:
        """What `pick` makes of each run of these rows. It is the same list until other rows are read."""
        if self._held == (start, stop, len(self.keys)):
            return self._picked
        if start < self._run_start:
            self._stream.close()
            self._stream, self._run, self._run_start = self._runs(), (0, []), 0
        self._held, self._lines, self._picked = None, [], []
        row = start
        while row < stop:
            (line, rows), offset = self._run, row - self._run_start
            if offset < len(rows):
                wanted = rows[offset : stop - self._run_start]
                self._lines.append(range(line + offset, line + offset + len(wanted)))
                self._picked.append(self._pick(line + offset, wanted, self.keys))
                row += len(wanted)
            elif (run := next(self._stream, None)) is not None:
                self._run, self._run_start = run, self._run_start + len(rows)
            else:
                raise InputError("it was cut short while it was being read")
        self._held = start, stop, len(self.keys)
        return self._picked

    def where(self, row: int) -> str:
        assert self._held is not None
        return f"row {row} (line {next(islice(chain(*self._lines), row - self._held[0], None))})"


def _json_lines(path: Path) -> Runs:
    with closing(pieces_of(path, "JSON Lines")) as pieces:
        lines = (line.decode() for piece in pieces for line in piece.splitlines())
        yield from ((number, [line]) for number, line in enumerate(lines, 1) if line.strip())


def _cells_of(path: Path, number: int, lines: list[str], columns: Sequence[str]) -> list[Any]:
    """A key that a row lacks is a missing value."""
    with blaming(f"{path}, line {number}"):
        record = _record(*lines)
        if not record.keys() >= set(columns):
            spelt = {key.strip().casefold() for key in record}
            for name in (name for name in columns if name.strip().casefold() in spelt and name not in record):
                record[name] = record[match_name(record, [name], f"the column {name!r}")]
        return [list(map(record.get, columns))]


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
        number, (line,) = next(lines, (1, ["{}"]))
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
