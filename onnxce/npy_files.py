"""Arrays in .npy and .npz files, read a few rows at a time. Pickles are never loaded."""

import math
import zipfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import ArrayLike

from onnxce.dtypes import Array, as_array
from onnxce.errors import InputError
from onnxce.files import PathLike, reading, temporary_file, writing_temporary

_NPY, _NPZ = "a NumPy .npy file", "a NumPy .npz file"
_COPY = "a copy of the data"


@dataclass(frozen=True)
class StoredArray:
    """An array that stays in its file. `rows(start, stop)` reads along the first axis.

    If rows `may_vary` in length, `shape` has the first's, and rows of several lengths come as an array of objects.
    `where` names a row that was just read. If it has `class_names`, its numbers are places among those.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    rows: Callable[[int, int], Array]
    may_vary: bool = False
    where: Callable[[int], str] = "row {}".format
    class_names: tuple[str, ...] = ()

    @classmethod
    def holding(cls, values: "ArrayLike | StoredArray") -> "StoredArray":
        if isinstance(values, StoredArray):
            return values
        rows: Any = values
        are_images = isinstance(rows, list) and rows and is_pillow_image(rows[0])
        try:
            array = np.fromiter(rows, object) if are_images else as_array(values)
        except ValueError:  # Rows of different lengths.
            array = np.fromiter(rows, object)
        shape = array.shape
        if array.dtype == object and array.ndim == 1 and len(array) and not is_pillow_image(array[0]):
            shape += np.asarray(array[0], object).shape
        return cls(shape, array.dtype, lambda start, stop: array[start:stop], shape != array.shape)


def is_pillow_image(cell: object) -> bool:
    return hasattr(cell, "getbands")


# A function that opens each array, by name. Those not needed are never opened, so they may be of any kind.
Openers = dict[str, Callable[[], StoredArray]]


class Auxiliary(partial[StoredArray]):
    """Opens a column that is read only by its name, and is never one of "all the others": an index, or a partition."""


def ragged(column: str, where: str) -> InputError:
    return InputError(f"column {column!r} has an empty list or one of another length at {where}; pad them alike")


def open_mapping(arrays: Mapping[str, ArrayLike]) -> Openers:
    return {name: partial(StoredArray.holding, array) for name, array in arrays.items()}


def with_axis_first(array: StoredArray, axis: int, resources: ExitStack | None) -> StoredArray:
    """With `resources` it is a file, which is copied once to where it can be mapped."""
    if resources is None:
        return StoredArray.holding(np.moveaxis(array.rows(0, array.shape[0]), axis, 0))

    @cache
    def copy() -> IO[bytes]:
        return _spooled((array.rows(row, row + 1).tobytes() for row in range(array.shape[0])), resources)

    def rows(start: int, stop: int) -> Array:
        return np.array(np.moveaxis(np.memmap(copy(), array.dtype, "r", 0, array.shape), axis, 0)[start:stop])

    return StoredArray((array.shape[axis], *array.shape[:axis], *array.shape[axis + 1 :]), array.dtype, rows)


def _spooled(pieces: Iterable[bytes], resources: ExitStack) -> IO[bytes]:
    spool = resources.enter_context(temporary_file(_COPY))
    with writing_temporary(_COPY):
        spool.writelines(pieces)
        spool.flush()
    return spool


def open_npy(path: PathLike) -> StoredArray:
    with reading(path, _NPY) as file, file.open("rb") as stream:
        header = _header(str(file), stream, file.stat().st_size)

    def rows(start: int, stop: int) -> Array:
        with reading(file, _NPY), file.open("rb") as stream:
            return header.rows(stream, start, stop)

    return StoredArray(header.shape, header.dtype, rows)


def open_npz(path: PathLike, resources: ExitStack) -> Openers:
    """Each array stays open until `resources` is closed."""
    with reading(path, _NPZ) as file, zipfile.ZipFile(file) as listing:
        members = [member for member in listing.infolist() if member.filename.endswith(".npy")]

    def open_member(member: zipfile.ZipInfo) -> StoredArray:
        with reading(file, _NPZ):
            # Members of one ZipFile misread each other's position in some Pythons (CPython issue 127847).
            archive = resources.enter_context(zipfile.ZipFile(file))
            return _member(file, member, resources.enter_context(archive.open(member)), resources)

    return {member.filename.removesuffix(".npy"): partial(open_member, member) for member in members}


def _member(file: Path, member: zipfile.ZipInfo, stream: IO[bytes], resources: ExitStack) -> StoredArray:
    header = _header(f"{file}: {member.filename}", stream, member.file_size)

    @cache
    def unpacked() -> IO[bytes]:
        stream.seek(0)
        return _spooled(iter(partial(stream.read, 2**20), b""), resources)

    def rows(start: int, stop: int) -> Array:
        with reading(file, _NPZ):  # Only a file on disk can be mapped.
            return header.rows(unpacked() if header.fortran_order else stream, start, stop)

    return StoredArray(header.shape, header.dtype, rows)


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]
    data_start: int

    def rows(self, stream: IO[bytes], start: int, stop: int) -> Array:
        if self.fortran_order:  # Mapped anew each time, so that pages already read stop counting as memory.
            return np.array(np.memmap(stream, self.dtype, "r", self.data_start, self.shape, "F")[start:stop])
        # Read, not mapped: a mapped file that another program cuts short kills the process.
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        stream.seek(self.data_start + start * row_bytes)
        content = stream.read((stop - start) * row_bytes)
        if len(content) != (stop - start) * row_bytes:
            raise EOFError("it was cut short while it was being read")
        return np.frombuffer(content, self.dtype).reshape(stop - start, *self.shape[1:])


def _header(name: str, stream: IO[bytes], size: int) -> _Header:
    old = npy_format.read_magic(stream) == (1, 0)
    read_header = npy_format.read_array_header_1_0 if old else npy_format.read_array_header_2_0
    shape, fortran_order, dtype = read_header(stream)
    if dtype.hasobject:
        raise InputError(f"{name} is an object array, which needs pickle; onnxce never loads pickles")
    if stream.tell() + math.prod(shape) * dtype.itemsize > size:
        raise InputError(f"{name} is truncated: {size:,} bytes cannot hold a {dtype} array of shape {shape}")
    return _Header(shape, fortran_order, dtype, stream.tell())
