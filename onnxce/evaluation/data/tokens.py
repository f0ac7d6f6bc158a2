"""Sequences of token ids, kept on disk so that memory does not grow with them."""

from array import array
from collections.abc import Iterable, Sequence
from typing import IO

import numpy as np

from onnxce.dtypes import Array
from onnxce.files import writing
from onnxce.findings import Findings

_ID_BYTES = 8


class Tokens:
    """The sequences of one file, at the end of a `spool` that other files share.

    Of each sequence, `lengths` has the tokens that are kept, `skipped` those of its row that come before them, and
    `prompts` those that are given and not scored. One that begins with `bos` loses it, since its windows add it.
    `firsts` counts as the data came. `text_bytes` and `words` measure the scored text, if the tokens came from one.
    """

    def __init__(self, spool: IO[bytes], bos: int | None) -> None:
        self._spool, self._bos = spool, bos
        self._offsets, self.lengths, self.skipped, self.prompts, self.firsts = (array("q") for _ in range(5))
        self.text_bytes: int | None = None
        self.words = self.joined_rows = 0
        self.findings = Findings()

    def add(self, pieces: Iterable[Array | Sequence[int]], skipped: int = 0, prompt: int = 0) -> None:
        offset, first = self._spool.seek(0, 2), None
        for ids in pieces:
            first = int(ids[0]) if first is None and len(ids) else first
            with writing("the tokens to a temporary file"):
                self._spool.write(np.asarray(ids).astype(np.int64).tobytes())
        has_bos = first is not None and first == self._bos
        self._offsets.append(offset + _ID_BYTES * has_bos)
        self.lengths.append((self._spool.tell() - offset) // _ID_BYTES - has_bos)
        self.skipped.append(skipped + has_bos)
        self.prompts.append(max(prompt - has_bos, 0))
        self.firsts.append(-1 if first is None else first)

    def read(self, sequence: int, start: int, stop: int) -> Array:
        self._spool.seek(self._offsets[sequence] + _ID_BYTES * start)
        return np.frombuffer(self._spool.read(_ID_BYTES * (min(stop, self.lengths[sequence]) - start)), np.int64)
