"""Each row's loss, gathered on disk and written as one .npy file at the end."""

import math
import os
import shutil
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

from numpy.lib import format as npy_format

from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.evaluation.checkpoint import State
from onnxce.files import replacing, writing

_DTYPE, _ITEM_BYTES = "<f8", 8


def spool_path(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.onnxce-rows")


class SavedRows:
    """With a checkpoint, the rows so far are kept beside it, so that a second run can go on from them."""

    def __init__(self, output: Path, checkpoint: Path | None, state: State) -> None:
        self._output, self._checkpoint, self._state = output, checkpoint, state
        self._spool: BinaryIO
        with writing(output):
            if checkpoint is None:
                self._spool = TemporaryFile(dir=output.parent)  # noqa: SIM115
                return
            path = spool_path(checkpoint)
            if (path.stat().st_size if path.exists() else 0) < state.row_count * _ITEM_BYTES:
                raise InputError(f"{path}, which holds the checkpoint's rows, is missing or truncated")
            self._spool = path.open("a+b")
            self._spool.truncate(state.row_count * _ITEM_BYTES)

    def append(self, rows: Array) -> None:
        state, shape = self._state, list(rows.shape[1:])
        with writing(self._output):
            self._spool.write(rows.astype(_DTYPE).tobytes())
        # Examples of different shapes can only be saved as one flat array.
        state.row_shape = shape if state.row_shape in (None, shape) else []
        state.row_count += rows.size

    def sync(self) -> None:
        with writing(self._output):
            self._spool.flush()
            os.fsync(self._spool.fileno())

    def finish(self) -> None:
        inner = self._state.row_shape or []
        header = {
            "descr": _DTYPE,
            "fortran_order": False,
            "shape": (self._state.row_count // math.prod(inner), *inner),
        }
        with replacing(self._output) as scratch, scratch.open("wb") as file:
            npy_format.write_array_header_1_0(file, header)
            self._spool.seek(0)
            shutil.copyfileobj(self._spool, file)

    def close(self) -> None:
        with writing(self._output):
            self._spool.close()
        if self._checkpoint is not None and not self._checkpoint.exists():
            spool_path(self._checkpoint).unlink()
