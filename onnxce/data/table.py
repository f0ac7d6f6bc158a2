"""A file or a mapping of arrays, opened as named columns, whose cells become numbers or text."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxce.data.readers import Reader, is_table, read_arrays
from onnxce.data.readers.delimited import Cells
from onnxce.data.readers.frames import Frame
from onnxce.dtypes import Array, is_float, largest
from onnxce.errors import InputError, brief
from onnxce.graph.signature import TensorSpec
from onnxce.npy_files import Auxiliary, StoredArray, open_mapping, ragged, with_axis_first

Values = Array | list[Array]  # A list where the rows differ in length.

_TRUTHS = {"true": 1, "false": 0}
# As pandas and pyarrow read them.
_MISSING = re.compile(r"(?i)\s*(|#?n/?a|#n/a n/a|<na>|-?nan|-?1\.#(ind|qnan)|none|null)\s*")
_WITH_DECIMAL_COMMA = re.compile(r"\s*[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?([eE][-+]?\d+)?\s*")
_EITHER_MARK = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")
Given = Path | Mapping[str, Any]

_MAX_OPEN = 16


class BadCellError(Exception):
    """Says what the cell is not. The column adds where it is."""


def number(cell: object) -> int | float:
    """Whole where it can be, so that a large id keeps its digits."""
    if isinstance(cell, str):
        try:
            return int(cell)
        except ValueError:
            with suppress(ValueError):
                cell = _TRUTHS[word] if (word := cell.strip().lower()) in _TRUTHS else float(cell)
    if not isinstance(cell, int | float | np.number | np.bool_ | Decimal) or not math.isfinite(cell):
        raise BadCellError("not a finite number")
    return int(cell) if int(cell) == cell and abs(int(cell)) < 2**63 else float(cell)


def whole(cell: object) -> int:
    if not isinstance(value := number(cell), int):
        raise BadCellError("not a whole number")
    return value


def _is_missing(cell: object) -> bool:
    is_nan = isinstance(cell, float | np.floating | Decimal) and math.isnan(cell)
    return cell is None or is_nan or (isinstance(cell, str) and bool(_MISSING.fullmatch(cell)))


def text(cell: object) -> str:
    if isinstance(cell, bytes):
        with suppress(UnicodeDecodeError):
            return cell.decode()
    if not isinstance(cell, str):
        raise BadCellError("not text")
    return cell


def nested(cell: object) -> Any:
    """As Python's lists and mappings. A spreadsheet's cell holds JSON, and Parquet has null for a missing key."""

    def plain(part: object) -> object:
        if isinstance(part, Mapping):
            return {key: plain(value) for key, value in part.items() if value is not None}
        return list(map(plain, part)) if isinstance(part, list | tuple | np.ndarray) else part

    try:
        return plain(json.loads(cell.strip() or "null") if isinstance(cell, str) else cell)
    except (ValueError, RecursionError):
        raise BadCellError("not JSON") from None


class Column(NamedTuple):
    name: str
    stored: StoredArray

    @property
    def has_cells(self) -> bool:
        """Whether its values are Python's objects or text, and not numbers of one type."""
        return self.stored.dtype.kind in "OSU"

    def error(self, row: int, value: object, why: object) -> InputError:
        return InputError(f"column {self.name!r} has {brief(value)} at {self.stored.where(row)}: {why}")

    def read(self, start: int, stop: int, parse: Callable[[Any], Any], dtype: Any) -> Values:
        """`parse` makes a `dtype` of each cell that is not part of an array of numbers."""
        values = self.stored.rows(start, stop)
        if self.stored.may_vary and len(values) and not values.size:
            raise ragged(self.name, self.stored.where(start))
        if values.dtype.kind in "Mm":
            raise self.error(start, str(values[0]), "a time, not a number")
        if values.dtype.kind not in "OSU":
            return values
        if values.ndim == len(self.stored.shape) == 1 and dtype is not object:
            with suppress(BadCellError, OverflowError):  # The slow way names the cell.
                return np.fromiter(map(parse, values.tolist()), dtype, len(values))
        rows = [self._parsed(row, cell, parse, dtype) for row, cell in enumerate(values.tolist(), start)]
        if len({row.shape for row in rows}) == 1:
            return np.stack(rows)
        for place, row in enumerate(rows):
            if not row.ndim or row.shape[1:] != self.stored.shape[2:] or len(self.stored.shape) < 2:
                self.regular([row], start + place)
        return rows

    def _parsed(self, row: int, cell: object, parse: Callable[[Any], Any], dtype: Any) -> Array:
        if isinstance(cell, list | tuple | np.ndarray):
            try:
                values = np.asarray(cell)
            except ValueError:
                raise self.error(row, cell, "its inner lists differ in length") from None
            if not values.size:
                raise ragged(self.name, self.stored.where(row))
            if values.dtype.kind not in "OSU":
                return values
            return np.stack([self._parsed(row, each, parse, dtype) for each in cell])
        try:
            return np.array(parse(cell), dtype)
        except (BadCellError, OverflowError) as why:
            raise self.error(row, cell, why) from None

    def regular(self, values: Values, start: int) -> Array:
        """Refuse rows of another shape than the first."""
        for row, each in enumerate(values if isinstance(values, list) else values[:1], start):
            if np.shape(each) != self.stored.shape[1:]:
                raise ragged(self.name, self.stored.where(row))
        return np.asarray(values)

    def for_input(self, start: int, stop: int, spec: TensorSpec) -> Values:
        if spec.is_text:  # A category's spaces are the file's layout.
            return self.read(start, stop, str.strip if isinstance(self.stored, Cells) else text, object)
        if not is_float(spec.dtype):
            return self.read(start, stop, lambda cell: whole(self.with_point(cell)), np.int64)
        most = largest(spec.dtype.name)
        if self.has_cells and len(self.stored.shape) == 1 and self._decimal_mark == ".":
            with suppress(TypeError, ValueError, OverflowError):  # The slow way names the cell.
                if not (np.abs(values := self.stored.rows(start, stop).astype(np.float64)) > most).any():
                    return values

        def within_range(cell: object) -> float:
            if _is_missing(cell):
                return math.nan
            if abs(value := number(self.with_point(cell))) > most:
                raise BadCellError(f"more than {spec.dtype} can hold")
            return value

        return self.read(start, stop, within_range, np.float64)

    @property
    def _decimal_mark(self) -> str:
        return self.stored.file.decimal_mark(self.stored.place) if isinstance(self.stored, Cells) else "."

    def with_point(self, cell: object) -> object:
        """Spreadsheets in much of the world write a decimal comma, and then a point between thousands."""
        if not isinstance(cell, str) or not ("," in cell or "." in cell):
            return cell
        mark = self._decimal_mark
        if mark == "," and _WITH_DECIMAL_COMMA.fullmatch(cell):
            return cell.replace(".", "").replace(",", ".")
        if mark == "." and "," not in cell:
            return cell
        if _EITHER_MARK.fullmatch(cell):
            raise BadCellError("it may mark decimals or thousands; save the numbers with decimal points alone")
        raise BadCellError(f"not a number with a decimal {'comma' if mark == ',' else 'point'}")


def as_matrix(columns: Sequence[Column], start: int, stop: int, spec: TensorSpec) -> Array:
    """Columns of single values as a matrix."""
    cells = [column.stored for column in columns if isinstance(column.stored, Cells)]
    if cells and is_float(spec.dtype):
        matrix = cells[0].file.floats([each.place for each in cells], start, stop)
        if matrix is not None and not (np.abs(matrix) > largest(spec.dtype.name)).any():
            return matrix
    return np.stack([column.regular(column.for_input(start, stop, spec), start) for column in columns], axis=1)


def name_of(source: object) -> str:
    return str(source) if isinstance(source, Path) else "the data"


class Table:
    """Opens each column when it is first asked for. One that `has_rows` has an example in each, whatever the model."""

    def __init__(self, source: Given, read: Reader = read_arrays) -> None:
        self._is_file = isinstance(source, Path)
        self.has_rows = is_table(source) if isinstance(source, Path) else isinstance(source, Frame)
        self.is_folder = isinstance(source, Path) and source.is_dir()
        self.folder = Path()  # Where the paths in its cells start.
        with ExitStack() as resources:
            if isinstance(source, Path):
                self._openers = read(source, resources)
                self.folder = source if self.is_folder else source.parent
            else:
                self._openers = source if isinstance(source, Frame) else open_mapping(source)
            self._resources = resources.pop_all()
        self.names = list(self._openers)
        self.auxiliary = {name for name, opener in self._openers.items() if isinstance(opener, Auxiliary)}
        self._columns: dict[tuple[str, int], Column] = {}

    def column(self, name: str, axis: int = 0) -> Column:
        """With this axis first."""
        if (name, axis) not in self._columns:
            if axis:
                stored = with_axis_first(self.column(name).stored, axis, self._resources if self._is_file else None)
            else:
                stored = self._openers[name]()
            self._columns[name, axis] = Column(name, stored)
        return self._columns[name, axis]

    def close(self) -> None:
        self._resources.close()


class OpenTables:
    """The files that one process has open, so that a table is built once, and a shard goes on in its stream."""

    def __init__(self, read: Reader = read_arrays) -> None:
        self._read = read
        self._tables: dict[str, Table] = {}

    def open(self, source: Path | Table) -> Table:
        if isinstance(source, Table):
            return source
        key = os.path.abspath(source)
        if key not in self._tables:
            if len(self._tables) == _MAX_OPEN:  # Files are read in turn, so the last is needed latest.
                self._tables.popitem()[1].close()
            self._tables[key] = Table(source, self._read)
        return self._tables[key]

    def close(self) -> None:
        while self._tables:
            self._tables.popitem()[1].close()
