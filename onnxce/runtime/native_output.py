"""Keeping vendors' libraries from printing into our results."""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

VERBOSE_VARIABLE = "ONNXCE_NATIVE_OUTPUT"

# The descriptors belong to the whole process, so the first thread to come saves them and the last to go restores them.
_lock = threading.Lock()
_saved: dict[int, int] = {}
_users = 0


@contextmanager
def silenced() -> Iterator[None]:
    """Discard what native code writes to standard output and error; QNN's compiler logs every stage there."""
    global _users
    if os.environ.get(VERBOSE_VARIABLE):
        yield
        return
    try:
        with _lock:
            _users += 1
            if not _saved:
                _redirect()
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore()


def _redirect() -> None:
    _flush()
    with open(os.devnull, "wb") as sink:
        for descriptor, stream in ((1, sys.__stdout__), (2, sys.__stderr__)):
            if stream is not None:  # If it was closed from the start, its number may now be some file's.
                _saved[descriptor] = os.dup(descriptor)
                os.dup2(sink.fileno(), descriptor)


def _restore() -> None:
    _flush()
    while _saved:
        descriptor, copy = _saved.popitem()
        os.dup2(copy, descriptor)
        os.close(copy)


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)
