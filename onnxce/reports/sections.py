"""The parts of a page about an evaluation, with the examples that its records point at, read from their files."""

import base64
import io
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from onnxce.data.readers.images import upright
from onnxce.data.table import Table
from onnxce.dtypes import Array
from onnxce.errors import OnnxceError, import_extra
from onnxce.reports import charts
from onnxce.reports.classes import class_tables, example_in, name_in, place_in, shortened
from onnxce.reports.figures import Figures, Row, number, percent

_MOST_CLASSES, _WIDEST_MATRIX = 100, 50
_MOST_PASSAGES, _LONGEST_TOKEN = 10, 200
_RIGHT, _WRONG = "37, 99, 235", "220, 38, 38"
_OVERLAP = "Where windows overlap, only a sequence's first window scores the early positions."
_SIDE, _LEAST_SIDE, _MOST_VALUES = 96, 8, 24


@dataclass(frozen=True)
class Section:
    """`shades` are the colours of a matrix's cells. In a table that `judges`, PASS and FAIL are verdicts."""

    title: str
    note: str = ""
    charts: Sequence[str] = ()
    headings: Sequence[str] = ()
    rows: Sequence[Row] = ()
    shades: Sequence[Sequence[str]] = ()
    passages: Sequence[Figures] = ()
    judges: bool = False


def details(result: Figures) -> Iterator[Section]:
    """An older checkpoint may lack any of their keys."""
    if "loss_by_position" in result:
        yield Section("Loss by position", _OVERLAP, [charts.loss_by_position(result["loss_by_position"])])
    elif result.get("reliability"):
        yield Section("Reliability", "Rows in bins of confidence.", [charts.reliability(result["reliability"])])
    yield from classes(result)
    if "hardest_passages" in result:
        yield _passages("Hardest passages", result["hardest_passages"], "loss")
    elif "worst_rows" in result:
        yield _rows("Worst rows", result, result["worst_rows"], with_kl=False)
    if result.get("kl_histogram"):
        yield Section("Distribution of KL", charts=[charts.kl_distribution(result["kl_histogram"])])
    yield from disagreements("Where the models disagree most", result)


def classes(result: Figures) -> Iterator[Section]:
    for title, note, headings, rows in class_tables(result, _MOST_CLASSES, _WIDEST_MATRIX):
        is_matrix = title == "Confusion" and not note
        note = "each row is a label, shaded by the share of it that went to each class" if is_matrix else note
        shades = [_shades(place, row) for place, row in enumerate(result["confusion"])] if is_matrix else ()
        yield Section(title, note and f"{note[0].upper()}{note[1:]}.", (), headings, rows, shades)


def _shades(label: int, counts: Sequence[int]) -> list[str]:
    """By the square root, so that a few mistakes show."""
    depths = (0.55 * math.sqrt(count / (sum(counts) or 1)) for count in counts)
    return [f"rgba({_RIGHT if place == label else _WRONG}, {depth:.2f})" for place, depth in enumerate(depths)]


def disagreements(title: str, result: Figures, most: int | None = None) -> Iterator[Section]:
    if "disagreeing_passages" in result:
        yield _passages(title, result["disagreeing_passages"][:most], "KL")
    elif result.get("disagreements"):
        yield _rows(title, result, result["disagreements"][:most], with_kl=True)


def _rows(title: str, result: Figures, records: Sequence[Figures], with_kl: bool) -> Section:
    columns = {
        "example": examples_of(records, result.get("columns")),
        "label": [name_in(each, "label") for each in records],
        "predicted": [name_in(each, "prediction") for each in records],
        "baseline predicted": [name_in(each, "baseline_prediction") for each in records if with_kl],
        "KL": [number(each["score"], 4) for each in records if with_kl],
        "confidence": [percent(each["confidence"]) for each in records],
        "loss": [number(each["loss"], 4) for each in records],
        "row": list(map(place_in, records)),
        "file": [each["file"] for each in records if len(result["data"]) != 1],
    }
    columns = {name: cells for name, cells in columns.items() if any(cell or hasattr(cell, "source") for cell in cells)}
    note = "" if "example" in columns else "The examples themselves are shown only from a file with one in each row."
    return Section(title, note, headings=list(columns), rows=list(zip(*columns.values(), strict=True)))


def _passages(title: str, records: Sequence[Figures], measure: str) -> Section:
    records = records[:_MOST_PASSAGES]
    darkest = max((value for record in records for value in record["values"] if math.isfinite(value)), default=0) or 1
    passages = []
    for record in records:
        row = f" of row {record['row']:,}" if record["row"] else ""
        place = f"{record['file']}, from token {record['position'][0]:,}{row}"
        tokens = []
        for text, value in zip(record["text"], record["values"], strict=True):
            shade = 0.75 * min(max(value / darkest, 0), 1)
            tokens.append((text[:_LONGEST_TOKEN], f"{shade:.2f}", f"{measure} {number(value, 3)}"))
        passages.append({"caption": f"{place}: mean {measure} {number(record['score'], 3)}", "tokens": tokens})
    note = f"Each token is shaded by its {measure}, from 0 to {number(darkest, 3)}; point at one for its value."
    return Section(title, note, passages=passages)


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
    images = {(each["file"], each["row"]) for each in records if "image" in each}
    unread = sorted(place for place, example in shown.items() if columns and (place in images or not example))
    for file, places in groupby(unread, key=lambda place: place[0]):  # In order, as a stream is read.
        with suppress(OnnxceError, IndexError), closing(Table(Path(file))) as table:
            names = [name for name in columns or () if name in table.names]
            arrays = {name: table.column(name).stored for name in names[:_MOST_VALUES]}
            for _, row in places:
                cells = {name: each.rows(row, row + 1)[0] for name, each in arrays.items()}
                if (file, row) in images:
                    shown[file, row] = Thumbnail.of(upright(cells[names[0]], table.folder, "RGB"), shown[file, row])
                else:
                    shown[file, row] = _shown({name: np.asarray(cell) for name, cell in cells.items()})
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
    words = " ".join(f"{each:.4g}" if isinstance(each, float) else str(each) for each in first)
    return f"{words} ..." if array.size > len(first) else words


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
