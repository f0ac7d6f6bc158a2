"""Sequences of token ids: as given, or made from text once and kept on disk."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import IO, NamedTuple

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.evaluation.data.tokenizer import Tokenizer
from onnxce.files import writing
from onnxce.npy_files import StoredArray

_ID_BYTES = 4


class Tokens(NamedTuple):
    """`read(sequence, start, stop)` gives ids. `text_bytes` is the size of the text, if they came from one."""

    sequences: int
    length: int
    read: Callable[[int, int, int], Array]
    text_bytes: int | None = None


def given_tokens(ids: StoredArray) -> Tokens:
    if ids.dtype.kind not in "iu" or len(ids.shape) not in (1, 2) or ids.shape[1:] == (1,):
        raise InputError(
            f"token ids must be integers of shape (tokens,) or (sequences, tokens), not {ids.dtype} {ids.shape}"
        )
    if len(ids.shape) == 1:
        return Tokens(1, ids.shape[0], lambda _, start, stop: ids.rows(start, stop))
    row = lru_cache(maxsize=1)(lambda number: ids.rows(number, number + 1)[0])
    return Tokens(ids.shape[0], ids.shape[1], lambda number, start, stop: row(number)[start:stop])


def tokenise(text: Iterable[str], tokenizer: Tokenizer, spool: IO[bytes]) -> Tokens:
    """The ids go to the end of `spool`, which many texts may share, so that memory does not grow with them."""
    text_bytes, offset = 0, spool.seek(0, 2)

    def counted() -> Iterator[str]:
        nonlocal text_bytes
        for piece in text:
            text_bytes += len(piece.encode(errors="replace"))
            yield piece

    for ids in tokenizer.stream(counted()):
        with writing("the tokens to a temporary file"):
            spool.write(np.array(ids, np.int32).tobytes())

    def read(_: int, start: int, stop: int) -> Array:
        spool.seek(offset + _ID_BYTES * start)
        return np.frombuffer(spool.read(_ID_BYTES * (stop - start)), np.int32)

    return Tokens(1, (spool.tell() - offset) // _ID_BYTES, read, text_bytes)
