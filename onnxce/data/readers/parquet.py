"""Columns of a Parquet file, streamed."""

import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import InputError, UnsupportedError, import_extra
from onnxce.files import reading
from onnxce.npy_files import Openers, StoredArray, ragged

PARQUET_SUFFIXES = (".parquet", ".pq")

_KIND = "a Parquet file"
_PIECE_ROWS, _PIECE_VALUES = 64, 2**17
_TEXT_WIDTH = 256


def _open(path: Path, resources: ExitStack) -> Any:
    if sysconfig.get_platform() == "win-arm64" and find_spec("pyarrow") is None:
        found = "Parquet needs pyarrow, which has no build for Windows on Arm"
        raise UnsupportedError(f"{path}: {found}; use .npz or .jsonl")
    parquet = import_extra("pyarrow.parquet", "data")
    with reading(path, _KIND):
        return resources.enter_context(parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False))


def read_parquet(path: Path, resources: ExitStack) -> Openers:
    file = _open(path, resources)
    widths: dict[str, int] = {}
    return {field.name: _Column(path, file, field, widths).stored for field in file.schema_arrow}


def _pieces(path: Path, file: Any, column: str, first_group: int = 0, rows: int = _PIECE_ROWS) -> Iterator[Any]:
    """A column as short Arrow arrays, from a row group on."""
    with reading(path, _KIND):
        for group in range(first_group, file.num_row_groups):
            for piece in file.iter_batches(rows, [group], [column], use_threads=False):
                yield piece.column(0)


class _Column:
    """Reads ranges of rows. Going forward continues the stream; any other range starts at its row group.

    pyarrow has one size of piece for all of a file's streams, so it follows from the `widths` of all open columns.
    """

    _piece: Any
    _piece_start: int

    def __init__(self, path: Path, file: Any, field: Any, widths: dict[str, int]) -> None:
        self._path, self._file, self._name, self._type, self._widths = path, file, field.name, field.type, widths

    def stored(self) -> StoredArray:
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        self._group_starts = np.cumsum([0, *(group.num_rows for group in groups)])
        self._restart(0)
        length = int(self._group_starts[-1])
        first = self.rows(0, 1) if length else np.empty(0)
        self._widths[self._name] = max(first.size, 1) * (_TEXT_WIDTH if first.dtype == object else 1)
        self._restart(0)
        may_vary = first.ndim > 1 and not (hasattr(self._type, "list_size") or hasattr(self._type, "storage_type"))
        return StoredArray((length, *first.shape[1:]), first.dtype, self.rows, may_vary)

    def rows(self, start: int, stop: int) -> Array:
        group = int(np.searchsorted(self._group_starts, start, side="right")) - 1
        if start < self._piece_start or self._group_starts[group] > self._piece_start + len(self._piece):
            self._restart(group)
        parts = []
        while start < stop:
            offset = start - self._piece_start
            if offset >= len(self._piece):
                self._piece_start += len(self._piece)
                self._piece = next(self._pieces)
                continue
            parts.append(self._to_numpy(self._piece.slice(offset, stop - start), start))
            start += len(parts[-1])
        if all(isinstance(part, np.ndarray) and part.shape[1:] == np.shape(parts[0][0]) for part in parts):
            return np.concatenate(parts)
        return np.fromiter((row for part in parts for row in part), object)

    def _restart(self, group: int) -> None:
        self._pieces = self._stream(group)
        self._piece = ()
        self._piece_start = int(self._group_starts[group])

    def _stream(self, group: int) -> Iterator[Any]:
        rows = _PIECE_VALUES // sum(self._widths.values()) if self._name in self._widths else 0
        yield from _pieces(self._path, self._file, self._name, group, max(rows, _PIECE_ROWS))

    def _to_numpy(self, values: Any, first_row: int) -> Array | list[Array]:
        whole, shape = values, [len(values)]
        while True:
            per_row = len(values) // shape[0]
            if values.null_count:
                row = first_row + int(np.argmax(values.is_null().to_numpy(zero_copy_only=False))) // per_row
                raise InputError(f"column {self._name!r} has no value at row {row}")
            if hasattr(values, "to_numpy_ndarray"):  # Arrow's fixed-shape tensors.
                return np.asarray(values.to_numpy_ndarray())
            values = getattr(values, "storage", values)  # As of the arrays that `datasets` defines.
            if hasattr(values, "keys"):
                raise InputError(f"column {self._name!r} has type {values.type}, not numbers or lists of them")
            if not hasattr(values, "value_lengths"):
                return np.asarray(values.to_numpy(zero_copy_only=False)).reshape(shape)
            if not len(values):
                raise ragged(self._name, f"row {first_row}")
            lengths = values.value_lengths().to_numpy()
            if (lengths != lengths[0]).any() and shape[0] > 1:
                return [self._to_numpy(whole.slice(row, 1), first_row + row)[0] for row in range(len(whole))]
            if (lengths != lengths[0]).any():
                raise ragged(self._name, f"row {first_row}")
            shape.append(int(lengths[0]))
            values = values.flatten()
