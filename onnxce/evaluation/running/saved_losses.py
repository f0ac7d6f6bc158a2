"""Each position's loss, gathered on disk and written as one .npy file at the end."""

import math
import os
import shutil
import zlib
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy_format

from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.evaluation.running.checkpoint import Checkpoint
from onnxce.evaluation.running.state import State
from onnxce.files import replacing, writing

_DTYPE, _ITEM_BYTES = "<f8", 8
_PIECE_BYTES = 2**20


class SavedLosses:
    """With a checkpoint, the losses so far are kept beside it, so that a second run can go on from them."""

    def __init__(self, output: Path, checkpoint: Checkpoint | None, state: State) -> None:
        self._output, self._checkpoint, self._state = output, checkpoint, state
        self._spool: BinaryIO
        with writing(output):
            if checkpoint is None:
                self._spool = TemporaryFile(dir=output.parent)  # noqa: SIM115
                return
            if state.row_count:
                state.row_checksum = _verified_checksum(checkpoint.losses_file, state)
            self._spool = checkpoint.losses_file.open("a+b")
            self._spool.truncate(state.row_count * _ITEM_BYTES)

    def append(self, losses: Array) -> None:
        state, shape, content = self._state, list(losses.shape[1:]), losses.astype(_DTYPE).tobytes()
        with writing(self._output):
            self._spool.write(content)
        # Examples of different shapes can only be saved as one flat array.
        state.row_shape = shape if state.row_shape in (None, shape) else []
        state.row_count += losses.size
        state.row_checksum = zlib.crc32(content, state.row_checksum or 0)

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
        with suppress(OSError):  # All that is needed was flushed by `sync` or `finish`, which report a failure.
            self._spool.close()
        if self._checkpoint is not None and not self._checkpoint.path.exists():
            self._checkpoint.losses_file.unlink(missing_ok=True)


def _verified_checksum(path: Path, state: State) -> int:
    """Where the checkpoint has no checksum, the losses must at least add up to its total."""
    size, checksum, total = state.row_count * _ITEM_BYTES, 0, 0.0
    if not path.is_file() or path.stat().st_size < size:
        raise InputError(f"{path}, which holds the checkpoint's rows, is missing or truncated")
    with path.open("rb") as file, np.errstate(all="ignore"):
        for start in range(0, size, _PIECE_BYTES):
            piece = file.read(min(_PIECE_BYTES, size - start))
            checksum, total = zlib.crc32(piece, checksum), total + np.frombuffer(piece, _DTYPE).sum()
    adds_up = math.isclose(total, state.totals.loss, rel_tol=1e-11)
    if not (adds_up if state.row_checksum is None else checksum == state.row_checksum):
        raise InputError(f"{path}, which holds the checkpoint's rows, is damaged; delete both files to start again")
    return checksum
