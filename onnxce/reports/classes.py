"""An evaluation's classes and worst examples as tables, the same in the terminal and on a page."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from onnxce.reports.figures import Figures, Row, number, percent

_LONGEST_NAME, _LONGEST_TEXT = 40, 200
_LARGEST_CELLS = 10


class Table(NamedTuple):
    title: str
    note: str
    headings: Sequence[str]
    rows: Sequence[Row]


def name_in(record: Mapping[str, Any], key: str) -> str:
    """Of the class whose number is at this key."""
    return shortened(record.get("name" if key == "class" else f"{key}_name", record[key]), _LONGEST_NAME)


def place_in(record: Mapping[str, Any]) -> str:
    """The row, and the position within it, by name where it has one."""
    position = [record["position_name"]] if "position_name" in record else record["position"]
    return ", ".join(map(str, [record["row"], *position]))


def shortened(text: object, most: int = _LONGEST_TEXT) -> str:
    line = " ".join(str(text).split())
    return line if len(line) <= most else f"{line[: most - 3]}..."


def class_tables(result: Figures, most_rows: int, widest_matrix: int) -> Iterator[Table]:
    if "per_label" in result:
        yield _labels(result["per_label"], most_rows)
    elif "per_class" in result:
        yield _classes(result["per_class"], most_rows)
    if "confusion" in result:
        yield _confusion(result, widest_matrix)


def _classes(classes: Sequence[Mapping[str, Any]], most: int) -> Table:
    note = f"the {most} classes of highest loss; --json has all {len(classes):,}" if len(classes) > most else ""
    shown = sorted(classes, key=lambda entry: -(entry["loss"] or 0))[:most] if note else classes
    rows = []
    for each in shown:
        rates = (percent(each[key]) for key in ("accuracy", "precision", "f1"))
        rows.append((name_in(each, "class"), number(each["count"]), number(each["loss"], 4), *rates))
    return Table("Classes", note, ("class", "count", "loss", "accuracy", "precision", "F1"), rows)


def _labels(labels: Sequence[Mapping[str, Any]], most: int) -> Table:
    note = f"the {most} commonest labels; --json has all {len(labels):,}" if len(labels) > most else ""
    shown = sorted(labels, key=lambda entry: -entry["count"])[:most] if note else labels
    rates = ("recall", "precision", "f1")
    rows = []
    for each in shown:
        rows.append((shortened(each["name"], _LONGEST_NAME), number(each["count"]), *(percent(each[k]) for k in rates)))
    return Table("Labels", note, ("label", "yes", "recall", "precision", "F1"), rows)


def _confusion(result: Figures, widest: int) -> Table:
    cells, title = result["confusion"], "Confusion"
    if cells is None:
        why = "the checkpoint was begun without it, or it has too many cells"
        return Table(title, f"there is no confusion matrix: {why}", (), ())
    if cells and isinstance(cells[0], list):
        names = [shortened(name, _LONGEST_NAME) for name in result.get("classes") or range(len(cells))]
        if len(cells) <= widest:
            rows = [(name, *map(number, row)) for name, row in zip(names, cells, strict=True)]
            return Table(title, "", ("label \\ predicted", *names), rows)
        wrong = [(names[a], names[b], count) for a, row in enumerate(cells) for b, count in enumerate(row) if a != b]
    else:
        wrong = [(name_in(cell, "label"), name_in(cell, "prediction"), cell["count"]) for cell in cells]
    largest = sorted((cell for cell in wrong if cell[2]), key=lambda cell: -cell[2])[:_LARGEST_CELLS]
    rows = [(label, prediction, number(count)) for label, prediction, count in largest]
    return Table(title, "the commonest mistakes" if rows else "no mistakes", ("label", "predicted", "count"), rows)


def example_in(record: Mapping[str, Any]) -> str:
    return str(record["image"]) if "image" in record else shortened(record.get("text", ""))


def worst_examples(result: Figures, most: int) -> Iterator[Table]:
    """Only where there is more to show of a row than its number."""
    records = [record for record in result.get("worst_rows", ())[:most] if "image" in record or "text" in record]
    rows = []
    for each in records:
        names = name_in(each, "label"), name_in(each, "prediction")
        rows.append((str(each["row"]), *names, number(each["loss"], 4), example_in(each)))
    if rows:
        yield Table("Worst rows", "the worst rows", ("row", "label", "predicted", "loss", "example"), rows)
