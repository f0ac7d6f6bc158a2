"""Bytes that are gathered on disk during a run, for a file that is written at its end."""

import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

from onnxce.errors import InputError
from onnxce.files import writing

_PIECE_BYTES = 2**20


class Spool:
    """With a `checkpoint` they are in the file `kept`, and a second run goes on from its first `size` bytes."""

    def __init__(self, output: Path, checkpoint: Path | None, kept: Path | None, size: int) -> None:
        self._output, self._checkpoint, self._kept, self.size = output, checkpoint, kept, size
        self._file: BinaryIO
        if kept is not None and size and (not kept.is_file() or kept.stat().st_size < size):
            raise InputError(f"{kept}, which holds the checkpoint's rows, is missing or truncated")
        with writing(output):
            self._file = TemporaryFile(dir=output.parent) if kept is None else kept.open("a+b")  # noqa: SIM115
            self._file.truncate(size)
        self.checksum = 0
        for piece in self.pieces():
            self.checksum = zlib.crc32(piece, self.checksum)

    def require(self, is_sound: bool) -> None:
        if not is_sound:
            self.close()
            raise InputError(
                f"{self._kept}, which holds the checkpoint's rows, is damaged; delete both files to start again"
            )

    def append(self, content: bytes) -> None:
        with writing(self._output):
            self._file.write(content)
        self.size, self.checksum = self.size + len(content), zlib.crc32(content, self.checksum)

    def pieces(self, size: int = _PIECE_BYTES) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(lambda: self._file.read(size), b"")

    def sync(self) -> None:
        with writing(self._output):
            self._file.flush()
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):  # All that is needed was flushed by `sync` or `pieces`, which report a failure.
            self._file.close()
        if self._kept is not None and self._checkpoint is not None and not self._checkpoint.exists():
            self._kept.unlink(missing_ok=True)
