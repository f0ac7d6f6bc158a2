"""The parts of a page about an evaluation."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxce.reports import charts
from onnxce.reports.classes import class_tables, name_in, place_in
from onnxce.reports.examples import examples_of
from onnxce.reports.figures import Figures, Row, number, percent

_MOST_CLASSES, _WIDEST_MATRIX = 100, 50
_MOST_PASSAGES, _LONGEST_TOKEN = 10, 200
_RIGHT, _WRONG = "37, 99, 235", "220, 38, 38"
_OVERLAP = "Where windows overlap, only a sequence's first window scores the early positions."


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
    passages = [
        {
            "caption": f"{record['file']}, from token {record['position'][0]:,}"
            + (f" of row {record['row']:,}" if record["row"] else "")
            + f": mean {measure} {number(record['score'], 3)}",
            "tokens": [
                (
                    text[:_LONGEST_TOKEN],
                    f"{0.75 * min(max(value / darkest, 0), 1):.2f}",
                    f"{measure} {number(value, 3)}",
                )
                for text, value in zip(record["text"], record["values"], strict=True)
            ],
        }
        for record in records
    ]
    note = f"Each token is shaded by its {measure}, from 0 to {number(darkest, 3)}; point at one for its value."
    return Section(title, note, passages=passages)
