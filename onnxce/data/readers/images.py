"""Images: in a folder with a subfolder for each class, or in a table's cells."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxce.errors import InputError, OnnxceError, brief, import_extra
from onnxce.files import reading
from onnxce.npy_files import Openers, StoredArray, is_pillow_image

MAX_PIXELS = 150_000_000
MAX_ASPECT = 200  # A sliver would grow without bound when its shorter side is scaled up.

# HEIC is among them so that such photos are refused, and not left out.
_SUFFIXES = ".avif .bmp .gif .heic .heif .jfif .jpe .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()  # noqa: SIM905
# By name, since a class may well be called __background__ or $.
_OF_TOOLS = ("__MACOSX", "__pycache__", "_temporary", "@eaDir", "#recycle", "$RECYCLE.BIN", "lost+found")


class Listing(NamedTuple):
    """Paths from the folder, in order."""

    images: list[str]
    strays: list[str]

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(map(_class_of, self.images)))


def list_images(folder: Path) -> Listing:
    """Links are followed, but within a class no folder is read twice."""
    listing = Listing([], [])
    for top in sorted(filter(is_visible, os.listdir(folder))):
        if not (folder / top).is_dir():
            listing.strays.append(top)
            continue
        seen = {os.path.realpath(folder)}
        for parent, inner, files in os.walk(folder / top, onerror=_refuse_folder, followlinks=True):
            place = Path(parent).relative_to(folder).as_posix()
            if (real := os.path.realpath(parent)) in seen:
                listing.strays.append(place)
                inner.clear()
                continue
            seen.add(real)
            inner[:] = sorted(filter(is_visible, inner))
            for name in sorted(filter(is_visible, files)):
                (listing.images if is_image(name) else listing.strays).append(f"{place}/{name}")
    return listing


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _OF_TOOLS


def _refuse_folder(error: OSError) -> None:
    raise InputError(f"cannot list {error.filename}: {error.strerror}")


def _class_of(image: str) -> str:
    return image.partition("/")[0]


def read_images(listing: Listing) -> Openers:
    """As a table of paths and labels."""
    images = np.array(listing.images, object)

    def stored(cells: Any) -> StoredArray:
        return StoredArray(images.shape, images.dtype, lambda start, stop: cells[start:stop], False, images.__getitem__)

    return {"image": lambda: stored(images), "label": lambda: stored(np.array(list(map(_class_of, images)), object))}


def is_image(cell: object) -> bool:
    """A file's name or content, both as `datasets` keeps them, or an image of Pillow's."""
    if isinstance(cell, str | Path):
        return os.path.splitext(str(cell).strip())[1].lower() in _SUFFIXES
    return isinstance(cell, bytes) or is_pillow_image(cell) or (isinstance(cell, dict) and "bytes" in cell)


def name_in(cell: object) -> str | None:
    """The name of the image's file, if the cell has it."""
    name = cell.get("path") if isinstance(cell, dict) else cell
    return str(name) if isinstance(name, str | Path) else None


def file_of(cell: object, folder: Path) -> Path | None:
    """None if the cell holds the image itself. A path is from the table's `folder`, or else from the working one."""
    if (isinstance(cell, dict) and cell.get("bytes") is not None) or (name := name_in(cell)) is None:
        return None
    return next(filter(os.path.exists, (folder / name, folder / name.strip(), Path(name.strip()))), folder / name)


@contextmanager
def opened(cell: Any, folder: Path) -> Iterator[Any]:
    """With only its header read, as yet."""
    pillow = import_extra("PIL.Image", "transformers")
    file = file_of(cell, folder)
    content: Any = cell.get("bytes") if isinstance(cell, dict) else cell
    if is_pillow_image(cell):
        yield cell
        return
    if file is None and not isinstance(content, bytes):
        raise InputError(f"{brief(cell)} is not an image")
    name = file or name_in(cell) or "the image"
    too_large = f"{name} is above the limit of {MAX_PIXELS:,} pixels"
    with reading(file, "an image") if file else _decoding(name), warnings.catch_warnings():
        warnings.simplefilter("ignore", pillow.DecompressionBombWarning)
        try:
            image = pillow.open(file or io.BytesIO(content))
        except pillow.DecompressionBombError:
            raise InputError(too_large) from None
        with image:
            size = f"{image.width:,} × {image.height:,}"
            if image.width * image.height > MAX_PIXELS:
                raise InputError(f"{too_large}: it has {size}")
            if max(image.size) > MAX_ASPECT * min(image.size):
                raise InputError(f"{name} has {size} pixels; the limit is {MAX_ASPECT} to 1")
            yield image


@contextmanager
def _decoding(name: object) -> Iterator[None]:
    try:
        yield
    except (OnnxceError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise types of their own.
        raise InputError(f"{name} cannot be read as an image: {error}") from None


def upright(cell: object, folder: Path, mode: str) -> Any:
    """As a viewer shows it. Transparency is dropped, as transformers drops it."""
    with opened(cell, folder) as image:
        turned = import_extra("PIL.ImageOps", "transformers").exif_transpose(image)
        if turned.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
            turned = turned.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
        return (turned.convert("RGBA") if turned.mode == "P" else turned).convert(mode)
