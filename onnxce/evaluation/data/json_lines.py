"""JSON Lines: one object in each line."""

import json
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from onnxce.errors import InputError, blaming, brief, match_name
from onnxce.evaluation.data.rows import RowFile, Rows, check_width, lines_of
from onnxce.npy_files import Openers

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")


def _json_lines(path: Path) -> Rows:
    with closing(lines_of(path, "JSON Lines")) as lines:
        yield from ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def _cells_of(path: Path, number: int, line: str, columns: Sequence[str]) -> list[Any]:
    with blaming(f"{path}, line {number}"):
        record = _record(line)
        return [
            record[name if name in record else match_name(record, [name], f"the column {name!r}")] for name in columns
        ]


def _record(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not JSON: {getattr(error, 'msg', error)}") from None
    if not isinstance(record, dict):
        raise InputError(f"expected a JSON object, not {brief(record)}")
    return record


def read_json_lines(path: Path, resources: ExitStack) -> Openers:
    """The first object says which columns there are."""
    with closing(_json_lines(path)) as lines:
        number, line = next(lines, (1, "{}"))
    with blaming(f"{path}, line {number}"):
        first = _record(line)
    check_width(path, len(first))
    file = RowFile(partial(_json_lines, path), partial(_cells_of, path), resources)
    return {name: partial(file.column, name, _shape(value)) for name, value in first.items()}


def _shape(value: object) -> tuple[int, ...]:
    shape = []
    while isinstance(value, list):
        shape.append(len(value))
        value = next(iter(value), None)
    return tuple(shape)
