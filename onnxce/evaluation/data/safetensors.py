"""Arrays in a safetensors file."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import import_extra
from onnxce.files import reading
from onnxce.npy_files import Openers, StoredArray


def read_safetensors(path: Path, _: ExitStack) -> Openers:
    with _opened(path) as file:
        return {name: partial(_stored, path, name) for name in list(file.keys())}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    safetensors = import_extra("safetensors", "data")
    with reading(path, "a safetensors file"), safetensors.safe_open(path, "numpy") as file:
        yield file


def _stored(path: Path, name: str) -> StoredArray:
    def rows(start: int, stop: int) -> Array:
        # Opened anew each time, so that pages already read stop counting as memory.
        with _opened(path) as file:
            return np.asarray(file.get_slice(name)[start:stop])

    with _opened(path) as file:
        shape = tuple(file.get_slice(name).get_shape())
    return StoredArray(shape, rows(0, 1).dtype if shape and shape[0] else np.dtype(float), rows)
