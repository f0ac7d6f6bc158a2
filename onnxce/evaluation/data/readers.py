"""The kinds of file and folder that hold labelled data, each with its reader."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from onnxce.errors import InputError
from onnxce.evaluation.data.delimited import DELIMITED_SUFFIXES, read_delimited
from onnxce.evaluation.data.images import Listing, is_visible, list_images, read_images
from onnxce.evaluation.data.json_lines import JSON_LINES_SUFFIXES, read_json_lines
from onnxce.evaluation.data.parquet import PARQUET_SUFFIXES, read_parquet
from onnxce.evaluation.data.rows import suffix_of
from onnxce.evaluation.data.safetensors import read_safetensors
from onnxce.files import PathLike, reading
from onnxce.npy_files import Openers, open_npy, open_npz

# Names a file's arrays without reading them. What it opens, it leaves to the ExitStack to close.
Reader = Callable[[Path, ExitStack], Openers]

READERS: dict[str, Reader] = {
    ".npz": open_npz,
    ".safetensors": read_safetensors,
    **dict.fromkeys(PARQUET_SUFFIXES, read_parquet),
    **dict.fromkeys(DELIMITED_SUFFIXES, read_delimited),
    **dict.fromkeys(JSON_LINES_SUFFIXES, read_json_lines),
}

_SPLITS = ("train", "test", "validation")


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
    shards = [folder / name for name in listing.strays if Path(name).suffix.lower() in PARQUET_SUFFIXES]
    if shards and len(listing.classes) < 2:
        return Contents([], shards, None)
    return Contents([], [], listing) if listing.images else Contents(arrays, [], None)


def read_arrays(path: Path, resources: ExitStack) -> Openers:
    if path.is_dir():
        contents = contents_of(path)
        if contents.images is not None:
            return read_images(path, contents.images)
        if not contents.arrays:
            raise InputError(
                f"{path}: expected an .npy for each array, Parquet shards, or a subfolder of images for each class; "
                f"it has {sorted(filter(is_visible, (file.name for file in path.iterdir())))[:5]}"
            )
        return {file.stem: partial(open_npy, file) for file in contents.arrays}
    is_text = suffix_of(path) in (*DELIMITED_SUFFIXES, *JSON_LINES_SUFFIXES)
    if reader := READERS.get(suffix_of(path) if is_text else path.suffix.lower()):
        return reader(path, resources)
    with reading(path, "a data file"):
        raise InputError(
            f"{path}: data must be {', '.join(READERS)}, or a folder with one .npy for each array, "
            "Parquet shards or images"
        )


def is_table(path: Path) -> bool:
    """Whether its rows are examples, whatever a model's layout is."""
    return not path.is_dir() and suffix_of(path) in (*PARQUET_SUFFIXES, *DELIMITED_SUFFIXES, *JSON_LINES_SUFFIXES)


def sources_of(path: Path) -> Iterator[Path]:
    """Each shard of a folder is a source of its own."""
    shards = contents_of(path).shards if path.is_dir() else []
    splits = [name for name in _SPLITS if any(_is_of_split(shard.relative_to(path), name) for shard in shards)]
    if len(splits) > 1:
        raise InputError(f"{path} holds the splits {' and '.join(splits)}; name the files of one")
    yield from shards or [path]


def _is_of_split(shard: Path, split: str) -> bool:
    return any(part.lower().replace(".", "-").replace("_", "-").split("-")[0] == split for part in shard.parts)


def files_of(source: object) -> Sequence[PathLike]:
    """The files that a source of data is made of; none for arrays in memory."""
    if not isinstance(source, Path):
        return []
    if not source.is_dir():
        return [source]
    arrays, shards, images = contents_of(source)
    return [*arrays, *shards, *(os.path.join(source, name) for name in (images.images if images else ()))]
