"""A folder of images with a subfolder for each class."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import InputError, import_extra
from onnxce.files import reading
from onnxce.findings import note
from onnxce.npy_files import Openers, StoredArray

MAX_PIXELS = 150_000_000
MAX_ASPECT = 200  # A sliver would grow without bound when its shorter side is scaled up.

# HEIC is among them so that such photos are refused, and not left out.
_SUFFIXES = ".avif .bmp .gif .heic .heif .jfif .jpe .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()  # noqa: SIM905


class Listing(NamedTuple):
    """Paths from the folder, in order."""

    images: list[str]
    strays: list[str]

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(map(_class_of, self.images)))


@dataclass(frozen=True)
class ImageFiles(StoredArray):
    """Its rows are paths from `folder`."""

    _: KW_ONLY
    folder: Path
    listing: Listing


def list_images(folder: Path) -> Listing:
    listing = Listing([], [])
    for top in sorted(filter(is_visible, os.listdir(folder))):
        if not (folder / top).is_dir():
            listing.strays.append(top)
            continue
        for parent, inner, files in os.walk(folder / top, onerror=_refuse_folder):
            inner[:] = sorted(filter(is_visible, inner))
            place = Path(parent).relative_to(folder).as_posix()
            listing.strays.extend(f"{place}/{name}" for name in inner if os.path.islink(os.path.join(parent, name)))
            for name in sorted(filter(is_visible, files)):
                is_image = os.path.splitext(name)[1].lower() in _SUFFIXES
                (listing.images if is_image else listing.strays).append(f"{place}/{name}")
    return listing


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _refuse_folder(error: OSError) -> None:
    raise InputError(f"cannot list {error.filename}: {error.strerror}")


def _class_of(image: str) -> str:
    return image.partition("/")[0]


def read_images(folder: Path, listing: Listing) -> Openers:
    images = np.array(listing.images, object)

    def paths(start: int, stop: int) -> Array:
        return images[start:stop]

    def labels(start: int, stop: int) -> Array:
        return np.array([_class_of(image) for image in images[start:stop]], object)

    def where(row: int) -> str:
        return str(images[row])

    return {
        "image": lambda: ImageFiles(images.shape, images.dtype, paths, False, where, folder=folder, listing=listing),
        "label": lambda: StoredArray(images.shape, images.dtype, labels, False, where),
    }


def check_images(folder: Path, listing: Listing) -> None:
    """By their headers, so that a bad one does not end a run hours later."""
    if strays := listing.strays:
        found = "skipped what is not an image in a class's folder"
        note("skipped_files", f"{folder}: {found}: {strays[0]!r}, {len(strays):,} in all")
    for image in listing.images:
        with _opened(folder / image):
            pass


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    pillow = import_extra("PIL.Image", "transformers")
    too_large = f"{path} is above the limit of {MAX_PIXELS:,} pixels"
    with reading(path, "an image"), warnings.catch_warnings():
        warnings.simplefilter("ignore", pillow.DecompressionBombWarning)
        try:
            image = pillow.open(path)
        except pillow.DecompressionBombError:
            raise InputError(too_large) from None
        with image:
            size = f"{image.width:,} × {image.height:,}"
            if image.width * image.height > MAX_PIXELS:
                raise InputError(f"{too_large}: it has {size}")
            if max(image.size) > MAX_ASPECT * min(image.size):
                raise InputError(f"{path} has {size} pixels; the limit is {MAX_ASPECT} to 1")
            yield image


def upright(path: Path, mode: str) -> Any:
    """As a viewer shows it. Transparency is dropped, as transformers drops it."""
    with _opened(path) as image:
        turned = import_extra("PIL.ImageOps", "transformers").exif_transpose(image)
        if turned.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
            turned = turned.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
        return (turned.convert("RGBA") if turned.mode == "P" else turned).convert(mode)
