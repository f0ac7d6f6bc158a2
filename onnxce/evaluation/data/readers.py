"""The kinds of file that hold labelled arrays, each with its reader."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from onnxce.errors import InputError
from onnxce.evaluation.data.parquet import PARQUET_SUFFIXES, read_parquet
from onnxce.evaluation.data.safetensors import read_safetensors
from onnxce.files import reading
from onnxce.npy_files import Openers, open_npy, open_npz

# Names a file's arrays without reading them. What it opens, it leaves to the ExitStack to close.
Reader = Callable[[Path, ExitStack], Openers]

READERS: dict[str, Reader] = {
    ".npz": open_npz,
    ".safetensors": read_safetensors,
    **dict.fromkeys(PARQUET_SUFFIXES, read_parquet),
}


def read_arrays(path: Path, resources: ExitStack) -> Openers:
    if path.is_dir():
        return {file.stem: partial(open_npy, file) for file in files_of(path)}
    if reader := READERS.get(path.suffix.lower()):
        return reader(path, resources)
    with reading(path, "a data file"):
        raise InputError(f"{path}: data must be {', '.join(READERS)}, or a folder with one .npy for each array")


def files_of(source: object) -> list[Path]:
    """The files that a source of data is made of; none for arrays in memory."""
    if not isinstance(source, Path):
        return []
    if not source.is_dir():
        return [source]
    return sorted(file for file in source.iterdir() if file.suffix.lower() == ".npy")
