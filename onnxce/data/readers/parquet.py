"""Columns of a Parquet file, streamed; and the files of a folder of them."""

import os
import re
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from onnxce.data.readers.arrow import arrow_columns, class_names_in
from onnxce.errors import InputError, UnsupportedError, import_extra
from onnxce.files import reading
from onnxce.npy_files import Auxiliary, Openers, StoredArray

PARQUET_SUFFIXES = (".parquet", ".pq")

_KIND = "a Parquet file"
_PIECE_ROWS, _PIECE_BYTES, _LEAST_ROW_BYTES = 64, 2**20, 2**11
# As `datasets` names splits: in the names of its own shards, or by these words anywhere in a path.
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}.*")
_SPLITS = {"train": "train|training", "validation": "validation|valid|dev|val", "test": "test|testing|eval|evaluation"}


def _pyarrow(module: str, path: Path) -> ModuleType:
    if sysconfig.get_platform() == "win-arm64" and find_spec("pyarrow") is None:
        found = "Parquet needs pyarrow, which has no build for Windows on Arm"
        raise UnsupportedError(f"{path}: {found}; use .npz or .jsonl")
    return import_extra(module, "data")


def shards_in(folder: Path) -> list[Path]:
    """pyarrow passes over what jobs leave behind, such as `_temporary`."""
    dataset, no_columns = _pyarrow("pyarrow.dataset", folder).dataset, _pyarrow("pyarrow", folder).schema([])
    root = folder.absolute()
    files = [Path(file).relative_to(root) for file in dataset(root, schema=no_columns).files]
    files.sort(key=lambda file: (file.parts[0], file.parent.parts, file.name))
    return [folder / file for file in files if file.suffix.lower() in PARQUET_SUFFIXES]


def require_one_split(folder: Path, shards: list[Path]) -> None:
    if (folder / "_delta_log").is_dir():
        raise InputError(f"{folder} is a Delta table, which keeps files that no longer count; save it as Parquet")
    files = [shard.relative_to(folder) for shard in shards]
    splits = {split_of(file): file.name for file in files}
    values = {part.partition("=")[2].lower() for file in files for part in file.parent.parts}
    in_partitions = [split for split, words in _SPLITS.items() if values & set(words.split("|"))]
    named = [split or f"that of {splits[split]}" for split in sorted(splits, key=lambda split: split != "train")]
    for names in (names for names in (named, in_partitions) if len(names) > 1):
        raise InputError(f"{folder} holds the splits {' and '.join(names)}; name the files of one")


def split_of(file: Path) -> str:
    """Empty if its path names none."""
    if found := re.search(r"(?i)(?:^|/)split=([^/]+)/", file.as_posix()):
        return found[1]

    def named_in(path: str) -> str:
        patterns = {split: rf"(?:^|[-._ \d/])({words})(set)?[-._ \d/]" for split, words in _SPLITS.items()}
        return "-".join(split for split, pattern in patterns.items() if re.search(pattern, path.lower()))

    named, shard = named_in("/".join(part for part in file.parts if "=" not in part)), _SHARD.fullmatch(file.name)
    return shard[1] if shard and (named_in(file.name) or not named) else named


def read_parquet(path: Path, resources: ExitStack) -> Openers:
    parquet = _pyarrow("pyarrow.parquet", path)
    with reading(path, _KIND):
        file = resources.enter_context(parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False))
    starts = np.cumsum([0, *(file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))]).tolist()
    row_bytes = [0]
    columns = arrow_columns(file.schema_arrow, starts[-1], lambda name: _Stream(path, file, name, starts, row_bytes))
    return _partitions(path, starts[-1], class_names_in(file.schema_arrow)) | columns


def _partitions(path: Path, length: int, class_names: Mapping[str, tuple[str, ...]]) -> Openers:
    """The columns that its folders' names hold, as `label=0` does."""
    folder = Path(os.path.abspath(path)).parent
    if "=" not in str(folder):
        return {}
    dataset = _pyarrow("pyarrow.dataset", path)
    file = (folder / path.name).as_posix()
    with reading(path, _KIND):
        names = dict.fromkeys(part.partition("=")[0] for part in folder.parts if "=" in part)
        schema = _pyarrow("pyarrow", path).schema([(name, "string") for name in names])
        keys = dataset.get_partition_keys(dataset.partitioning(schema, flavor="hive").parse(file))

    def stored(name: str, value: str | None) -> StoredArray:
        array = np.array(int(value) if value and re.fullmatch(r"-?\d{1,18}", value) else value)
        return replace(StoredArray.holding(np.broadcast_to(array, length)), class_names=class_names.get(name, ()))

    return {name: Auxiliary(stored, name, value) for name, value in keys.items()}


class _Stream:
    """Reads ranges of one column. Going forward continues the stream; any other range starts at its row group.

    pyarrow has one size of piece for all of a file's streams, so it follows from the `row_bytes` of all that are open.
    """

    def __init__(self, path: Path, file: Any, name: str, group_starts: list[int], row_bytes: list[int]) -> None:
        self._path, self._file, self._name, self._group_starts = path, file, name, group_starts
        self._row_bytes = row_bytes
        self._pieces = self._stream(0, _PIECE_ROWS)
        self._piece: Any = ()
        self._piece_start = 0
        if (first := next(self._pieces, None)) is not None:
            self._piece = first
            is_number = len(self._piece.buffers()) == 2  # Later texts and lists may be longer than the first.
            row_bytes[0] += max(self._piece.nbytes // len(self._piece), 8 if is_number else _LEAST_ROW_BYTES)
        self._is_sized = False

    def __call__(self, start: int, stop: int) -> Iterator[Any]:
        group = int(np.searchsorted(self._group_starts, start, side="right")) - 1
        end = self._piece_start + len(self._piece)
        if start < self._piece_start or self._group_starts[group] > end or (stop > end and not self._is_sized):
            self._pieces = self._stream(group, max(_PIECE_BYTES // self._row_bytes[0], _PIECE_ROWS))
            self._piece, self._piece_start, self._is_sized = (), self._group_starts[group], True
        while start < stop:
            offset = start - self._piece_start
            if offset >= len(self._piece):
                self._piece_start += len(self._piece)
                self._piece = next(self._pieces)
                continue
            yield (part := self._piece.slice(offset, stop - start))
            start += len(part)

    def _stream(self, first_group: int, rows: int) -> Iterator[Any]:
        with reading(self._path, _KIND):
            for group in range(first_group, self._file.num_row_groups):
                for piece in self._file.iter_batches(rows, [group], [self._name], use_threads=False):
                    yield piece.column(0)
