"""Keeping vendors' libraries from printing into our results."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

VERBOSE_VARIABLE = "ONNXCE_NATIVE_OUTPUT"


@contextmanager
def silenced() -> Iterator[None]:
    """Discard what native code writes to standard output and error; QNN's compiler logs every stage there."""
    if os.environ.get(VERBOSE_VARIABLE):
        yield
        return
    _flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        with open(os.devnull, "wb") as sink:
            for descriptor in saved:
                os.dup2(sink.fileno(), descriptor)
        yield
    finally:
        _flush()
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)
