"""Reading users' files with clear errors, and writing ours atomically."""

import gzip
import os
import re
import tempfile
import tomllib
import uuid
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from onnxce.errors import InputError, OnnxceError, choose

PathLike = str | os.PathLike[str]

MAX_SETTINGS_BYTES = 64 * 2**20
_POINTER_BYTES = range(126, 200)
_UNDECODED = re.compile("[\udc80-\udcff]")


@contextmanager
def reading(path: PathLike, kind: str, max_bytes: int | None = None) -> Iterator[Path]:
    """Check that `path` is a file with content, and turn a parser's failure into one message."""
    file = Path(path)
    if not file.is_file():
        raise InputError(f"{file}: {'not a regular file' if file.exists() else 'no such file'}; expected {kind}")
    size = file.stat().st_size
    if size == 0:
        raise InputError(f"{file}: the file is empty; expected {kind}")
    if max_bytes is not None and size > max_bytes:
        raise InputError(f"{file}: {size:,} bytes is above the limit of {max_bytes:,} for {kind}")
    if size in _POINTER_BYTES:  # As text, it would be read without complaint.
        refuse_lfs_pointer(file)
    try:
        yield file
    except (OnnxceError, MemoryError):
        raise
    except Exception as error:  # Parsers of damaged files raise types of their own.
        refuse_lfs_pointer(file)
        where = _undecodable_line(file) if isinstance(error, UnicodeDecodeError) else None
        raise InputError(where or f"{file}: cannot be read as {kind}: {str(error)[:300]}") from None


def open_unpacked(path: Path, mode: str, **options: Any) -> IO[Any]:
    open_file: Callable[..., IO[Any]] = gzip.open if path.suffix.lower() == ".gz" else open
    return open_file(path, mode, **options)


def _undecodable_line(file: Path) -> str | None:
    """Python names only a place in its buffer."""
    with suppress(OSError, EOFError), open_unpacked(file, "rt", encoding="utf-8", errors="surrogateescape") as stream:
        line = 1
        while piece := stream.read(2**16):
            if found := _UNDECODED.search(piece):
                line += piece.count("\n", 0, found.start())
                return f"{file}, line {line}: the byte {ord(found[0]) & 0xFF:#x} is not UTF-8; save the file as UTF-8"
            line += piece.count("\n")
    return None


def refuse_lfs_pointer(file: Path) -> None:
    with suppress(OSError), file.open("rb") as stream:
        if stream.read(len(start := b"version https://git-lfs")) == start:
            raise InputError(f"{file} is a Git LFS pointer, not the file itself; `git lfs pull` fetches that") from None


class Snapshot:
    """How some files stood before they were read. It is small enough for a million images."""

    def __init__(self, files: Iterable[PathLike] = ()) -> None:
        self.files: list[str] = []
        self._stamps = array("q")
        self.add(files)

    def add(self, files: Iterable[PathLike]) -> None:
        for file in (os.fspath(each) for each in files):
            self.files.append(file)
            self._stamps.append(_stamp(file))

    def require_unchanged(self, which: slice = slice(None)) -> None:
        for file, stamp in zip(self.files[which], self._stamps[which], strict=True):
            if _stamp(file) != stamp:
                raise InputError(f"{file} changed during the run, so the figures would mix two versions of it")


def _stamp(file: str) -> int:
    try:
        status = os.stat(file)
    except OSError:
        return 0
    return hash((status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))


def read_toml(path: PathLike) -> dict[str, Any]:
    with reading(path, "a TOML file in UTF-8", MAX_SETTINGS_BYTES) as file:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))


def known_keys(what: str, table: object, keys: Iterable[str]) -> dict[str, Any]:
    """Respell a table's keys as `keys` has them, refusing unknown and repeated ones."""
    if not isinstance(table, Mapping):
        raise InputError(f"expected a table of {what}s, not {table!r}")
    keys = list(keys)
    result = {}
    for key, value in table.items():
        name = choose(what, key, keys)
        if name in result:
            raise InputError(f"the {what} {name!r} is given twice")
        result[name] = value
    return result


def check_output(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> Path:
    """Refuse, before any work is done, an output that cannot be written or that is an input."""
    output = Path(path)
    for source in inputs:
        if source is not None and output.exists() and os.path.exists(source) and output.samefile(source):
            raise InputError(f"the output {output} is the same file as the input {source}")
    if output.exists() and not output.is_file():
        raise InputError(f"cannot write {output}: it is not a regular file")
    if not output.parent.is_dir():
        raise InputError(f"cannot write {output}: there is no folder {output.parent}")
    if not os.access(output.parent, os.W_OK):
        raise InputError(f"cannot write {output}: permission denied in {output.parent}")
    return output


def check_outputs(paths: Iterable[PathLike | None], inputs: Sequence[PathLike | None]) -> None:
    """`check_output` for several files, which must also differ from each other."""
    seen = set()
    for path in filter(None, paths):
        if (real := check_output(path, inputs).resolve()) in seen:
            raise InputError(f"{path} is named for two different outputs")
        seen.add(real)


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Name the file in an error such as a full disk."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None


def writing_temporary(what: str) -> AbstractContextManager[None]:
    return writing(f"{what} to the temporary folder {tempfile.gettempdir()} (TMPDIR chooses another)")


@contextmanager
def temporary_file(what: str) -> Iterator[IO[bytes]]:
    """The system removes it, even after a kill. Flush it within `writing_temporary`."""
    with writing_temporary(what):
        file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        yield file
    finally:
        with suppress(OSError):  # It would try once more what could not be written.
            file.close()


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only on success."""
    final = Path(os.path.realpath(path))
    scratch = final.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with writing(path):
            yield scratch
            os.replace(scratch, final)
    finally:
        if os.path.exists(scratch):
            scratch.unlink()


def write_atomically(path: PathLike, content: bytes) -> None:
    with replacing(check_output(path)) as scratch, scratch.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
