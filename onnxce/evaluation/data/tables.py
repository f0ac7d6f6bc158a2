"""Labelled arrays, from a file or from memory, cut into batches."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from onnxce.dtypes import convert
from onnxce.errors import InputError, blaming, match_name
from onnxce.evaluation.data.batches import Batch, LastOpened, Part
from onnxce.evaluation.data.readers import read_arrays
from onnxce.npy_files import Openers, open_mapping

MAX_EXAMPLE_BYTES = 2**31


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
        openers = read_arrays(source, resources)
        with blaming(source):
            return Table(self, openers)

    def part_of_file(self, path: Path, length: int, start: int, stop: int) -> Part:
        """Whoever runs this part opens the file."""
        return partial(self._read, path, length, start, stop)

    def _read(self, path: Path, length: int, start: int, stop: int, size: int, files: LastOpened) -> Iterator[Batch]:
        table: Table = files.get(path, self.open)
        if len(table) != length:
            raise InputError(f"{path} has {len(table):,} examples here, but had {length:,} when the job began")
        return table.batches(start, stop, size)


class Table:
    """Input arrays and labels, all of one length."""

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
        self.example_bytes = sum(
            math.prod(array.shape[1:]) * array.dtype.itemsize for array in (*self._arrays.values(), self._label)
        )
        self.labels_an_example = 1 if format.soft_label else math.prod(self._label.shape[1:])
        if self.example_bytes > MAX_EXAMPLE_BYTES:
            raise InputError(f"one example takes {self.example_bytes:,} bytes; the limit is {MAX_EXAMPLE_BYTES:,}")
        if format.shift and (format.soft_label or len(self._label.shape) != 2):
            raise InputError(f"--shift needs hard labels of shape (examples, positions), not {self._label.shape}")

    def __len__(self) -> int:
        return self._label.shape[0]

    def part(self, start: int, stop: int, first_row: int = 0) -> Part:
        """For this process alone. Rows are numbered from `first_row`."""
        return lambda size, _: self.batches(start, stop, size, first_row)

    def batches(self, start: int, stop: int, size: int, first_row: int = 0) -> Iterator[Batch]:
        for first in range(start, stop, size):
            last = min(first + size, stop)
            label = self._label.rows(first, last)
            if self._format.shift:
                label = convert("label", label, "int64", first) if label.dtype.kind == "u" else label
                label = np.concatenate([label[:, 1:], np.full((len(label), 1), self._format.ignore_index)], axis=1)
            arrays = {name: array.rows(first, last) for name, array in self._arrays.items()}
            yield Batch(arrays, label, np.arange(first_row + first, first_row + last))
