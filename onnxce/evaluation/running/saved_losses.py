"""Each position's loss, written as one .npy file."""

import math
from pathlib import Path

import numpy as np
from numpy.lib import format as npy_format

from onnxce.evaluation.running.checkpoint import companions
from onnxce.evaluation.running.job import ShardResult
from onnxce.evaluation.running.spool import Spool
from onnxce.evaluation.running.state import State
from onnxce.files import replacing
from onnxce.results import Result

_DTYPE = np.dtype("<f8")


class SavedLosses:
    def __init__(self, output: Path, checkpoint: Path | None, state: State) -> None:
        self._output, self._state = output, state
        kept = checkpoint and companions(checkpoint).losses
        self.spool = spool = Spool(output, checkpoint, kept, state.row_count * _DTYPE.itemsize)
        if state.row_checksum is None:  # Then the losses must at least add up to the checkpoint's total.
            with np.errstate(all="ignore"):
                total = sum(np.frombuffer(piece, _DTYPE).sum() for piece in spool.pieces())
            spool.require(math.isclose(total, state.totals.loss, rel_tol=1e-11))
            state.row_checksum = spool.checksum
        spool.require(spool.checksum == state.row_checksum)

    def append(self, shard: ShardResult) -> None:
        state = self._state
        for losses in shard.losses:
            self.spool.append(losses.astype(_DTYPE).tobytes())
            # Examples of different shapes can only be saved as one flat array.
            shape = list(losses.shape[1:])
            state.row_shape = shape if state.row_shape in (None, shape) else []
            state.row_count, state.row_checksum = state.row_count + losses.size, self.spool.checksum

    def finish(self, _: Result) -> None:
        inner = self._state.row_shape or []
        shape = (self._state.row_count // math.prod(inner), *inner)
        with replacing(self._output) as scratch, scratch.open("wb") as file:
            npy_format.write_array_header_1_0(file, {"descr": _DTYPE.str, "fortran_order": False, "shape": shape})
            file.writelines(self.spool.pieces())
