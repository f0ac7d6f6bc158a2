"""The columns of a CSV or TSV file, as spreadsheets and scripts write them."""

import re
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxce.data.readers.dialect import Dialect, Lines, dialects_of, trimmed
from onnxce.data.readers.rows import RowFile, Runs, check_width, pieces_of, suffix_of
from onnxce.dtypes import Array
from onnxce.errors import InputError, brief, repeated_in
from onnxce.findings import note
from onnxce.npy_files import Openers, StoredArray

DELIMITED_SUFFIXES = (".csv", ".tsv")

_LIST_OF_IDS = re.compile(r"\s*\[\s*\d+[,\s][\d,\s]*\]\s*")
_LINE_END = re.compile(r"\r\n?")
# A number whose last mark can only be a decimal one, unlike that of 1.250 or 1,250.
_DECIMAL = re.compile(
    r"\s*[-+]?(?![1-9]\d{0,2}([.,]\d{3})\s*$)(\d*|\d{1,3}([.,])\d{3}(\3\d{3})*(?!\3))(?P<mark>[.,])\d+([eE][-+]?\d+)?\s*"
)
_COMMA = re.compile(rb",(?<=\d,)\d")
_BYTES_A_CELL, _BLOCK_BYTES = 64, 2**18
_LEAST_CELLS_FOR_ARROW = 2**19  # For fewer, its import would take longer than it saves.


def read_delimited(path: Path, resources: ExitStack) -> Openers:
    return _read(max(dialects_of(path), key=Dialect.regularity), resources).openers()


def read_prose(path: Path, resources: ExitStack, column: str) -> Openers:
    """A table of text, which may have just this `column`."""
    dialects = [replace(each, named=column.strip().casefold(), trims=False) for each in dialects_of(path)]
    headers = {dialect: found[1] for dialect in dialects if (found := dialect.named_header())}
    if not headers:
        lacks = f"no header has the column {column!r} (see --column)"
        raise InputError(f"{path}: {lacks}; it begins {dialects[0].opening()}")
    dialect = max(headers, key=lambda each: (len(headers[each]) > 1, each.regularity()))
    cells = headers[dialect]
    dialect = replace(dialect, has_one_column=len(cells) == 1)
    place = list(map(dialect.is_named, cells)).index(True)
    texts = [cell for _, row in dialect.sample() for cell in row[place : place + 1]]
    if 2 * sum(bool(_LIST_OF_IDS.fullmatch(cell)) for cell in texts) >= len(texts):
        raise InputError(f"{path}: {column!r} holds lists of numbers; save token ids as JSON Lines, Parquet or .npy")
    file = _read(dialect, resources)
    if any(cell.strip() and cell != cell.strip(" ") for cell in texts):
        fate = "dropped, since the header or the quotes have some too" if file.dialect.trims else "part of the text"
        note("spaces", f"{path}: the spaces around the cells of {column!r} are {fate}")
    return file.openers()


def lone_column(path: Path, named: str | None) -> str | None:
    """The header of a file that has one column, as data without labels may."""
    dialects = dialects_of(path)
    if named is None:
        rows = dialects[0].sample() if all(each.regularity() == 0 for each in dialects) else []
        return rows[0][1][0] if rows else None
    headers = [replace(each, named=named.strip().casefold()).named_header() for each in dialects]
    widths = {len(trimmed(found[1])) for found in headers if found}
    return named if widths == {1} and "," not in named else None  # With commas, it names several.


def _read(dialect: Dialect, resources: ExitStack) -> "DelimitedFile":
    dialect = replace(dialect, trims=dialect.is_spaced())
    # Many TSV files have no quoting. Quotes in their text would be an error, or join the rows between two of them.
    tried, unquoted = list(dict.fromkeys([dialect, replace(dialect, trims=True)])), replace(dialect, has_quoting=False)
    if dialect.has_one_column:  # No row's width could show that quoting is needed, so it comes first.
        tried += [unquoted] if suffix_of(dialect.path) == ".tsv" else []
    elif dialect.separator == "\t":
        tried[:0] = replace(dialect, rows_may_span_lines=False), unquoted
    for each in tried[:-1]:
        with suppress(InputError):
            return DelimitedFile(each, resources)
    return DelimitedFile(tried[-1], resources)


@dataclass(frozen=True)
class Cells(StoredArray):
    """A column of a `file` that has no types, so only the model says whether `1` is a number or a word."""

    _: KW_ONLY
    file: "DelimitedFile"
    place: int


class DelimitedFile:
    def __init__(self, dialect: Dialect, resources: ExitStack) -> None:
        self._header_line, self._names = dialect.header()
        self.dialect = replace(dialect, head=[])  # An open table would keep that text in memory.
        check_width(dialect.path, len(self._names))
        if repeated := repeated_in(filter(None, self._names)):
            where = f"{dialect.path}, line {self._header_line}"
            raise InputError(f"{where}: the header has the column {brief(repeated[0])} twice")
        self._plain: dict[int, bool] = {}  # Of each piece, by its first line.
        self._has_commas = False  # Whether any cell may be a number with one.
        self._may_group_by_points = False
        self._file = RowFile(self._runs, self._pick, resources)
        # Of the runs that were picked last: their rows' cells, and the columns of text that pyarrow read.
        self._held: object = None
        self._rows: list[Any] = []
        self._texts: dict[int, Any] = {}

    def _runs(self) -> Runs:
        path, header_line, width = self.dialect.path, self._header_line, len(self._names)
        with closing(pieces_of(path, "CSV")) as pieces:
            for line, rows in self.dialect.runs(pieces, self._is_plain):
                if line <= header_line:
                    line, rows = header_line + 1, rows[header_line + 1 - line :]
                if rows and isinstance(rows, list):
                    (cells,) = rows
                    if len(cells) != width and (len(cells) < width or len(trimmed(cells)) > width):
                        found = f"it has {len(cells)} cells, and the header on line {header_line} has {width}"
                        raise InputError(f"{path}, line {line}: {found}: {brief(cells)}")
                    self._has_commas = self._has_commas or bool(_COMMA.search("\n".join(cells).encode()))
                yield line, rows

    def _is_plain(self, line: int, piece: bytes) -> bool:
        if line not in self._plain:
            self._plain[line] = self.dialect.is_plain(piece, len(self._names))
            self._has_commas = self._has_commas or (self.dialect.separator != "," and bool(_COMMA.search(piece)))
            self._may_group_by_points |= self.dialect.separator == ";" and b"." in piece
        return self._plain[line]

    def _pick(self, _: int, rows: Any, places: Sequence[int]) -> Any:
        """Long lines may be mostly other columns, which must not stay in memory."""
        if isinstance(rows, Lines) and len(rows.content) <= _BYTES_A_CELL * len(places) * len(rows):
            return rows
        return [{place: cells[place] for place in places} for cells in self._cells_of(rows)]

    def _cells_of(self, rows: Any) -> Any:
        return rows.cells(self.dialect.separator) if isinstance(rows, Lines) else rows

    def _picked(self, start: int, stop: int) -> list[Any]:
        if (runs := self._file.picked(start, stop)) is not self._held:
            self._held, self._rows, self._texts = runs, [], {}
        return runs

    def openers(self) -> Openers:
        return {name: partial(self._column, place) for place, name in enumerate(self._names) if name}

    def _column(self, place: int) -> Cells:
        self._file.keys.append(place)
        shape, cells = (self._file.length,), partial(self._cells, place)
        return Cells(shape, np.dtype(object), cells, False, self._file.where, file=self, place=place)

    def _cells(self, place: int, start: int, stop: int) -> Array:
        runs = self._picked(start, stop)
        if place in self._texts:
            cells = self._texts[place].to_pylist()
        else:
            self._rows = self._rows or [row for run in runs for row in self._cells_of(run)]
            cells = [row[place] for row in self._rows]
        if self.dialect.named is not None:
            cells = [_LINE_END.sub("\n", cell) for cell in cells]
        return np.fromiter(map(str.strip, cells) if self.dialect.trims else cells, object, len(cells))

    def floats(self, places: Sequence[int], start: int, stop: int) -> Array | None:
        """These columns at once, if pyarrow is there and reads them all as numbers. It gets no quotes."""
        marks = set(map(self.decimal_mark, places))
        if self._file.length * len(places) < _LEAST_CELLS_FOR_ARROW or len(marks) > 1 or "" in marks:
            return None
        runs = self._picked(start, stop)
        if 2 * len(places) < len(self._file.keys) or not all(isinstance(run, Lines) for run in runs):
            return None
        names = list(map(str, range(len(self._names))))
        types = {str(place): "string" for place in self._file.keys} | {str(place): "float64" for place in places}
        with suppress(ImportError, ValueError):  # The slow way names a cell that is no number.
            from pyarrow import csv, py_buffer

            table = csv.read_csv(
                py_buffer(b"".join(run.content for run in runs)),
                csv.ReadOptions(block_size=max(_BLOCK_BYTES, 2 * _BYTES_A_CELL * len(types)), column_names=names),
                csv.ParseOptions(delimiter=self.dialect.separator, quote_char=False),
                csv.ConvertOptions(column_types=types, include_columns=list(types), decimal_point=marks.pop()),
            )
            self._texts = {int(name): table[name] for name, kind in types.items() if kind == "string"}
            parts = table.select(list(map(str, places))).to_batches()
            return np.concatenate([part.to_tensor(null_to_nan=True).to_numpy() for part in parts])
        return None

    def decimal_mark(self, place: int) -> str:
        """The column's own, or else the file's. It is empty where that leaves a doubt."""
        return self._marks.get(place) or self._usual_mark

    @cached_property
    def _usual_mark(self) -> str:
        """A comma in a column that is not read may part two tags. Where semicolons are usual, so are decimal commas."""
        of_all, separator = set(self._marks.values()), self.dialect.separator
        is_read = any(self._marks.get(place) == "," for place in self._file.keys)
        if "," in of_all and (is_read or separator != ","):
            return "," if is_read and of_all == {","} and separator != "," else ""
        return "" if self._may_group_by_points and not of_all else "."

    @cached_property
    def _marks(self) -> dict[int, str]:
        """That of each column's first number that shows one. Without commas, no more are sought than are needed."""
        marks: dict[int, str] = {}
        open_places = list(range(len(self._names)))
        if not (self._has_commas or self._may_group_by_points):
            return marks
        with closing(self._runs()) as runs:
            for cells in (row for _, rows in runs for row in self._cells_of(rows)):
                if marks and not self._has_commas:
                    break
                marked = (place for place in open_places if "." in cells[place] or "," in cells[place])
                if found := {place: each["mark"] for place in marked if (each := _DECIMAL.fullmatch(cells[place]))}:
                    marks |= found
                    open_places = [place for place in open_places if place not in found]
        return marks
