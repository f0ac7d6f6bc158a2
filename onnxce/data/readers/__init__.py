"""The kinds of file and folder that hold labelled data, each with its reader."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxce.data.readers.delimited import DELIMITED_SUFFIXES, lone_column, read_delimited, read_prose
from onnxce.data.readers.images import Listing, is_visible, list_images, read_images
from onnxce.data.readers.parquet import PARQUET_SUFFIXES, read_parquet, require_one_split, shards_in
from onnxce.data.readers.rows import JSON_LINES_SUFFIXES, read_json_lines, suffix_of
from onnxce.dtypes import Array
from onnxce.errors import InputError, import_extra
from onnxce.files import PathLike, reading
from onnxce.findings import note
from onnxce.graph.own_loss import LABEL_NAMES
from onnxce.npy_files import Openers, StoredArray, open_npy, open_npz

# Names a file's arrays without reading them. What it opens, it leaves to the ExitStack to close.
Reader = Callable[[Path, ExitStack], Openers]


def read_safetensors(path: Path, _: ExitStack) -> Openers:
    safetensors = import_extra("safetensors", "data")

    def read(function: Callable[[Any], Any]) -> Any:
        # Opened anew each time, so that pages already read stop counting as memory.
        with reading(path, "a safetensors file"), safetensors.safe_open(path, "numpy") as file:
            return function(file)

    def stored(name: str) -> StoredArray:
        def rows(start: int, stop: int) -> Array:
            return np.asarray(read(lambda file: file.get_slice(name)[start:stop]))

        shape = tuple(read(lambda file: file.get_slice(name).get_shape()))
        return StoredArray(shape, rows(0, 1).dtype if shape and shape[0] else np.dtype(float), rows)

    return {name: partial(stored, name) for name in read(lambda file: file.keys())}


READERS: dict[str, Reader] = {
    ".npz": open_npz,
    ".safetensors": read_safetensors,
    **dict.fromkeys(PARQUET_SUFFIXES, read_parquet),
    **dict.fromkeys(DELIMITED_SUFFIXES, read_delimited),
    **dict.fromkeys(JSON_LINES_SUFFIXES, read_json_lines),
}


_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


class Contents(NamedTuple):
    """What a folder is taken for: one of these. The others are empty."""

    arrays: list[Path]
    shards: list[Path]
    images: Listing | None


def contents_of(folder: Path) -> Contents:
    """A stray file of one kind must not hide the data of another."""
    arrays = sorted(file for file in folder.iterdir() if file.suffix.lower() == ".npy")
    if len(arrays) > 1:
        return Contents(arrays, [], None)
    listing = list_images(folder)
    has_parquet = any(name.lower().endswith(PARQUET_SUFFIXES) for name in listing.strays)
    if has_parquet and len(listing.classes) < 2 and (shards := shards_in(folder)):
        return Contents([], shards, None)
    return Contents([], [], listing) if listing.images else Contents(arrays, [], None)


def read_arrays(path: Path, resources: ExitStack) -> Openers:
    if path.is_dir():
        contents = contents_of(path)
        if contents.images is not None:
            return read_images(contents.images)
        if not contents.arrays:
            wanted = "an .npy for each array, Parquet shards, or a subfolder of images for each class"
            names = sorted(filter(is_visible, os.listdir(path)))
            raise InputError(f"{path}: expected {wanted}; it has {names[:5]}")
        return {file.stem: partial(open_npy, file) for file in contents.arrays}
    is_text = suffix_of(path) in (*DELIMITED_SUFFIXES, *JSON_LINES_SUFFIXES)
    if reader := READERS.get(suffix_of(path) if is_text else path.suffix.lower()):
        return reader(path, resources)
    with reading(path, "a data file"):
        folders = "a folder with one .npy for each array, Parquet shards or images"
        raise InputError(f"{path}: data must be {', '.join(READERS)}, or {folders}")


def read_unlabelled(path: Path, resources: ExitStack, column: str | None) -> Openers:
    lone = lone_column(path, column) if is_table(path) and suffix_of(path) in DELIMITED_SUFFIXES else None
    return read_arrays(path, resources) if lone is None else read_prose(path, resources, lone)


def is_table(path: Path) -> bool:
    """Whether its rows are examples, whatever a model's layout is."""
    return not path.is_dir() and suffix_of(path) in (*PARQUET_SUFFIXES, *DELIMITED_SUFFIXES, *JSON_LINES_SUFFIXES)


def sources_of(path: Path) -> list[Path]:
    """Each shard of a folder is a source of its own."""
    if not path.is_dir():
        return [path]
    for table in filter(Path.is_file, map(path.joinpath, _METADATA)):
        with suppress(InputError), ExitStack() as resources:
            names = read_arrays(table, resources).keys()
            if "file_name" in names and names & LABEL_NAMES:
                note("metadata", f"as in `datasets`, {table} names the images and their labels")
                return [table]
    _, shards, images = contents_of(path)
    if images is not None and images.strays:
        found = "skipped what is not an image in a class's folder"
        note("skipped_files", f"{path}: {found}: {images.strays[0]!r}, {len(images.strays):,} in all")
    require_one_split(path, shards)
    return shards or [path]


def files_of(source: object) -> Sequence[PathLike]:
    """The files that a source of data is made of; none for arrays in memory."""
    if not isinstance(source, Path):
        return []
    if not source.is_dir():
        return [source]
    arrays, shards, images = contents_of(source)
    return [*arrays, *shards, *(os.path.join(source, name) for name in (images.images if images else ()))]
