"""Labelled arrays from .npz, a folder of .npy, safetensors, Parquet or memory."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from onnxce.dtypes import Array, convert
from onnxce.errors import InputError, blaming, import_extra, match_name
from onnxce.evaluation.batches import Batch
from onnxce.evaluation.parquet import PARQUET_SUFFIXES, Column, open_parquet
from onnxce.files import reading
from onnxce.npy_files import Openers, StoredArray, open_mapping, open_npy, open_npz

MAX_EXAMPLE_BYTES = 2**31

_DEFAULT_BATCH, _BATCH_BYTES, _BATCH_LABELS = 256, 2**23, 2**12


@dataclass(frozen=True)
class TableFormat:
    """Which arrays to take from a file. With `shift`, each position is scored against the next one's label."""

    inputs: tuple[str, ...]
    label: str | None
    shift: bool
    soft_label: bool
    ignore_index: int

    def open(self, source: Path | Mapping[str, ArrayLike], resources: ExitStack) -> "Table":
        if isinstance(source, Mapping):
            return Table(self, open_mapping(source))
        openers = _openers(source, resources)
        with blaming(source):
            return Table(self, openers)


class Table:
    """A file's input arrays and labels, all of one length."""

    def __init__(self, format: TableFormat, openers: Openers) -> None:
        self._format = format
        found = {name: match_name(openers, [name], f"the model's input {name!r}") for name in format.inputs}
        wanted = [format.label] if format.label is not None else ["label", "labels"]
        label = match_name(openers, wanted, f"the labels ({' or '.join(map(repr, wanted))}; see --label)")
        self._arrays = {name: openers[stored]() for name, stored in found.items()}
        self._label = openers[label]()
        for name, array in (*self._arrays.items(), (label, self._label)):
            if not array.shape or array.shape[:1] != self._label.shape[:1]:
                raise InputError(
                    f"{name!r} has shape {array.shape} and {label!r} has shape {self._label.shape}; "
                    "each needs one row for each example"
                )
        self._example_bytes = sum(
            math.prod(array.shape[1:]) * array.dtype.itemsize for array in (*self._arrays.values(), self._label)
        )
        if self._example_bytes > MAX_EXAMPLE_BYTES:
            raise InputError(f"one example takes {self._example_bytes:,} bytes; the limit is {MAX_EXAMPLE_BYTES:,}")
        if format.shift and (format.soft_label or len(self._label.shape) != 2):
            raise InputError(f"--shift needs hard labels of shape (examples, positions), not {self._label.shape}")

    def __len__(self) -> int:
        return self._label.shape[0]

    def default_batch_size(self) -> int:
        labels = 1 if self._format.soft_label else math.prod(self._label.shape[1:])
        return max(
            min(_DEFAULT_BATCH, _BATCH_BYTES // max(self._example_bytes, 1), _BATCH_LABELS // max(labels, 1)),
            1,
        )

    def batches(self, start: int, stop: int, size: int) -> Iterator[Batch]:
        for first in range(start, stop, size):
            last = min(first + size, stop)
            label = self._label.rows(first, last)
            if self._format.shift:
                label = convert("label", label, "int64", first) if label.dtype.kind == "u" else label
                label = np.concatenate([label[:, 1:], np.full((len(label), 1), self._format.ignore_index)], axis=1)
            arrays = {name: array.rows(first, last) for name, array in self._arrays.items()}
            yield Batch(arrays, label, np.arange(first, last))


def files_of(source: Path) -> list[Path]:
    """The files that a source of data is made of."""
    if not source.is_dir():
        return [source]
    return sorted(file for file in source.iterdir() if file.suffix.lower() == ".npy")


def _openers(path: Path, resources: ExitStack) -> Openers:
    suffix = path.suffix.lower()
    if path.is_dir():
        return {file.stem: partial(open_npy, file) for file in files_of(path)}
    if suffix == ".npz":
        return open_npz(path, resources)
    if suffix == ".safetensors":
        with _open_safetensors(path) as file:
            return {name: partial(_safetensor, path, name) for name in list(file.keys())}
    if suffix in PARQUET_SUFFIXES:
        table = open_parquet(path, resources)
        return {name: Column(path, table, name).stored for name in table.schema_arrow.names}
    with reading(path, "a data file"):
        raise InputError(f"{path}: data must be .npz, .safetensors, .parquet, or a folder with one .npy for each array")


@contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    safetensors = import_extra("safetensors", "data")
    with reading(path, "a safetensors file"), safetensors.safe_open(path, "numpy") as file:
        yield file


def _safetensor(path: Path, name: str) -> StoredArray:
    def rows(start: int, stop: int) -> Array:
        # Opened anew each time, so that pages already read stop counting as memory.
        with _open_safetensors(path) as file:
            return np.asarray(file.get_slice(name)[start:stop])

    with _open_safetensors(path) as file:
        shape = tuple(file.get_slice(name).get_shape())
    return StoredArray(shape, rows(0, 1).dtype if shape and shape[0] else np.dtype(float), rows)
