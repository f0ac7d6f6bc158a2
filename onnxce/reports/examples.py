"""The examples that a result's records point at, read from their files again: a picture or a line of text each."""

import base64
import io
import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from onnxce.data.readers import read_arrays
from onnxce.data.readers.images import upright
from onnxce.dtypes import Array
from onnxce.errors import OnnxceError, import_extra
from onnxce.reports.classes import example_in, shortened
from onnxce.reports.figures import Figures

_SIDE, _LEAST_SIDE, _MOST_VALUES = 96, 8, 24


class Thumbnail(str):
    """Its text is a caption."""

    source: str

    @classmethod
    def of(cls, image: Any, caption: str = "") -> "Thumbnail":
        pillow, encoded, made = import_extra("PIL.Image", "report"), io.BytesIO(), cls(caption)
        image.thumbnail((_SIDE, _SIDE), pillow.Resampling.LANCZOS)
        kind = "jpeg" if max(image.size) > _SIDE // 2 else "png"
        image.save(encoded, kind)
        made.source = f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
        return made


def examples_of(records: Sequence[Figures], columns: Sequence[str] | None) -> list[str]:
    """`columns` fed the model. What can no longer be read, like data that was in memory, is left blank."""
    shown = {(each["file"], each["row"]): example_in(each) for each in records}
    for record in (each for each in records if "image" in each):
        with suppress(OnnxceError):
            image = upright(Path(record["file"], record["image"]), "RGB")
            shown[record["file"], record["row"]] = Thumbnail.of(image, record["image"])
    blank = sorted(place for place, example in shown.items() if columns and not example)  # As a stream is read.
    for file, places in groupby(blank, key=lambda place: place[0]):
        with suppress(OnnxceError, IndexError), ExitStack() as resources:
            openers = read_arrays(Path(file), resources)
            arrays = {
                name: openers[name]() for name in [each for each in columns or () if each in openers][:_MOST_VALUES]
            }
            for _, row in places:
                shown[file, row] = _shown(
                    {name: np.asarray(each.rows(row, row + 1)[0]) for name, each in arrays.items()}
                )
    return [shown[each["file"], each["row"]] for each in records]


def _shown(values: dict[str, Array]) -> str:
    pixels = next((each for each in map(_as_pixels, values.values()) if each is not None), None)
    if pixels is not None:
        pixels = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        spread = (pixels - pixels.min()) / (np.ptp(pixels) or 1)  # Undoes any normalisation, roughly.
        return Thumbnail.of(import_extra("PIL.Image", "report").fromarray((spread * 255).astype(np.uint8)))
    return shortened(", ".join(f"{name} {_words(each)}" for name, each in values.items()))


def _words(array: Array) -> str:
    first = array.ravel()[:_MOST_VALUES].tolist()
    return " ".join(f"{each:.4g}" if isinstance(each, float) else str(each) for each in first) + " ..." * (
        array.size > len(first)
    )


def _as_pixels(array: Array) -> Array | None:
    """Of what has an image's shape. Integers in rows are more likely tokens."""
    if array.dtype.kind != "f" and array.dtype != np.uint8:
        return None
    side = math.isqrt(array.size)
    # A flattened image has few levels and none below black, as other features seldom have.
    is_flat = array.shape == (side * side,) and array.min() >= 0 and 2 < len(np.unique(array)) <= array.size // 2
    array = array.reshape(side, side) if is_flat else np.squeeze(array)
    array = np.moveaxis(array, 0, -1) if array.ndim == 3 and len(array) == 3 else array
    is_image = array.ndim >= 2 and array.shape[2:] in ((), (3,)) and min(array.shape[:2]) >= _LEAST_SIDE
    return array if is_image else None
