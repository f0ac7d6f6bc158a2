"""The ways in which a list of classes is written: as JSON or Python, with ids or without, or a class in each line."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from onnxce.errors import InputError, brief

_WHOLE = re.compile(r"[-+]?\d{1,18}")
_GAP = r"(?:\s*(?P<mark>[,;:|=\t])\s*| +(?:- +)?)"
_ID, _EDGES = r"(?P<id>\d{1,18})", ",;|\t "
_LINES_WITH_IDS = [re.compile(rf"{_ID}{_GAP}(?P<name>.+)"), re.compile(rf"(?P<name>.*?\S){_GAP}{_ID}")]
_MOST_TITLE_LINES = 4


def is_numeral(name: object) -> bool:
    return bool(_WHOLE.fullmatch(str(name).strip()))


def literal(text: str) -> list[Any] | dict[Any, Any] | None:
    """A list or a mapping, in JSON or as Python prints it."""
    for parse in (json.loads, ast.literal_eval) if text.lstrip().startswith(("[", "{")) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return found if isinstance(found := parse(text.strip()), list | dict) else None
    return None


def names_in(table: object) -> tuple[str, ...]:
    """Of a list, or of a mapping from ids that count from 0. Anything else has none."""
    pairs = table.items() if isinstance(table, Mapping) else enumerate(table if isinstance(table, list) else ())
    names = _by_id(pairs)
    return tuple(names.values()) if 0 in names else ()


def _by_id(pairs: Iterable[tuple[Any, Any]]) -> dict[int, str]:
    """In the order of the ids, if those count from 0 or 1. A name that is a list has synonyms."""
    pairs = list(pairs)
    names = {
        int(id_): ", ".join(map(str, name)) if isinstance(name, list) else str(name)
        for id_, name in pairs
        if is_numeral(id_)
    }
    ids = sorted(names)
    return {id_: names[id_] for id_ in ids} if ids in (list(range(len(pairs))), list(range(1, len(pairs) + 1))) else {}


def _only(readings: Iterable[dict[int, str]], given: object) -> dict[int, str]:
    """The one way in which ids and names can be told apart."""
    found = {tuple(each.items()) for each in readings if each}
    if len(found) != 1:
        wanted = "each class needs an id of its own, counted from 0, and a name that cannot be taken for one"
        raise InputError(f"{wanted}, not {brief(given)}; or list the classes alone, in the model's order")
    return dict(found.pop())


def of_mapping(table: Mapping[Any, Any]) -> dict[int, str]:
    """Each id's name. In JSON, only the values can be numbers, so those may be the ids."""
    if "id2label" in table and isinstance(table["id2label"], Mapping):
        return _only([_by_id(table["id2label"].items())], table["id2label"])
    may_be_turned = all(isinstance(key, str) and isinstance(value, int) for key, value in table.items())
    return _only([_by_id(table.items()), _by_id((id_, name) for name, id_ in table.items() if may_be_turned)], table)


def of_lines(lines: list[str]) -> tuple[dict[int, str], tuple[str, ...]]:
    """Each id's name, and each one's whole line if the lines have ids. Then a title and a header may come first."""
    bare = list(filter(None, (line.replace('"', "").strip(_EDGES) for line in lines)))
    for skipped in range(min(_MOST_TITLE_LINES, len(bare) // 2 + 1) + 1):
        rows, readings, whole, are_meant = bare[skipped:], list[dict[int, str]](), tuple[str, ...](), False
        for pattern in _LINES_WITH_IDS:
            found = [each for row in rows if (each := pattern.fullmatch(row))]
            names = [each["name"].strip("'") for each in found]
            if len(found) < len(rows) or len(set(names)) < 2:  # As in "class 1" and "class 2".
                continue
            has_marks = all(each["mark"] for each in found)
            by_id = _by_id(zip((each["id"] for each in found), names, strict=True))
            if by_id and (has_marks or 0 in by_id):  # Not as in "1 star".
                readings.append(by_id)
                whole = tuple(each[0] for each in sorted(found, key=lambda each: int(each["id"])))
            are_meant |= has_marks and not any(map(is_numeral, names))  # Not as in "16:9".
        if readings or (are_meant and skipped < 2):
            return _only(readings, rows), whole
    return dict(enumerate(lines)), ()
