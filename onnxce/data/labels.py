"""From labels as a file has them to class numbers."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from onnxce.data.class_lists import is_numeral
from onnxce.data.readers.delimited import Cells
from onnxce.data.spec import LabelSpec
from onnxce.data.table import BadCellError, Column, Values, number, text
from onnxce.dtypes import Array, first_position

ANSWERS = {"no": 0, "yes": 1}
AS_THEY_ARE = "or give --label-offset 0 if the numbers are the model's own"

_REMEMBERED_NAMES = 2**16


class Labels:
    def __init__(self, spec: LabelSpec, columns: Sequence[Column]) -> None:
        self._spec, self.columns = spec, columns
        self._is_csv = any(isinstance(column.stored, Cells) for column in columns)
        self._of_name = lru_cache(_REMEMBERED_NAMES)(self._look_up)

    def as_written(self, start: int, stop: int) -> Values:
        """Names have become class numbers, but numbers are the file's own."""
        if self._spec.are_sets:
            return self._sets(start, stop)
        parts = [self._read(column, start, stop) for column in self.columns]
        if len(parts) == 1:
            return parts[0]
        return np.stack([column.regular(part, start) for column, part in zip(self.columns, parts, strict=True)], -1)

    def _read(self, column: Column, start: int, stop: int) -> Values:
        if self._spec.is_soft:
            return column.read(start, stop, lambda cell: number(column.with_point(cell)), np.float64)
        values = column.read(start, stop, self._parse, np.int64)
        if isinstance(values, list):
            return [self._by_name(labels[None], row)[0] for row, labels in enumerate(values, start)]
        return self._by_name(values, start)

    def _by_name(self, labels: Array, start: int) -> Array:
        """From the data's own numbers for its classes, or from its truth values, to the model's."""
        spec, classes = self._spec, self._spec.names
        if labels.dtype == bool and spec.classes is not None and spec.classes.place_of("true") == 0:
            return np.where(labels, self._parse(True), self._parse(False))
        if not spec.places or classes is None:
            return labels
        is_named = np.isin(labels, range(len(spec.places)))
        places = np.take(spec.places, np.where(is_named, labels, 0).astype(np.int64))
        if (unknown := np.where(is_named, places < 0, labels != spec.ignore_index)).any():
            at, names = first_position(unknown), self.columns[0].stored.class_names
            why = f"none of the data's {len(names):,} classes; --ignore-index leaves such labels out"
            if is_named[at]:
                remedy = "list the data's names in the model's order with --classes"
                why = f"it stands for {names[int(labels[at])]!r}, which is not among {classes}; {remedy}, {AS_THEY_ARE}"
            raise self.columns[0].error(start + at[0], labels[at].item(), why)
        return np.where(is_named, np.take(list(classes.values), places) if spec.by_value else places, labels)

    def _sets(self, start: int, stop: int) -> Array:
        """A yes or no for each label, from lists of those that apply."""
        column, names, count = self.columns[0], self._spec.names, self._spec.shape[1]
        yes = np.zeros((stop - start, count), np.int64)
        for row, cell in enumerate(column.stored.rows(start, stop).tolist(), start):
            try:
                if not isinstance(cell, list | tuple | np.ndarray):
                    raise BadCellError("not a list")
                places = [names and names.place_of(each) if isinstance(each, str) else number(each) for each in cell]
                are_known = all(isinstance(place, int) and 0 <= place < count for place in places)
                if not are_known or len(set(places)) < len(places):
                    choices = names or f"0 to {count - 1}"
                    raise BadCellError(f"neither {count} answers, nor a list of different labels among {choices}")
            except BadCellError as why:
                raise column.error(row, cell, why) from None
            yes[row - start, self._by_name(np.array([places], int), row)[0]] = 1
        return yes

    def _parse(self, cell: object) -> int:
        if isinstance(cell, str):
            return self._of_name(cell)
        if isinstance(cell, bytes):
            return self._of_name(text(cell))
        if isinstance(cell, bool | np.bool_):
            return self._of_name(str(cell))
        if cell is None:
            raise BadCellError("a label cannot be missing")
        if not isinstance(value := number(cell), int):
            raise BadCellError("not a whole number or a class's name; a probability needs --soft-label")
        return value

    def is_name(self, cell: str) -> bool:
        """Text is, but a CSV file cannot tell text from numbers."""
        return self._spec.are_names or not (self._is_csv and is_numeral(cell.strip().removesuffix(".0")))

    def _look_up(self, name: str) -> int:
        spec, classes = self._spec, self._spec.classes
        if not self.is_name(name):
            return self._parse(number(name))
        has_names = classes is not None and classes.are_names
        if classes is not None and has_names and (place := classes.place_of(name)) is not None:
            if spec.offset:
                raise BadCellError("a class's name, which --label-offset cannot move")
            return place
        try:
            value = number(name if has_names else ANSWERS.get(name.strip().lower(), name))
        except BadCellError:
            value = None
        if classes is None and value is None:
            remedy = "list them in its order with --classes"
            raise BadCellError(f"not a number, and nothing names the model's classes; {remedy}")
        # Beside classes that are called 1 to 5, a 0 must not pass for the first.
        if classes is not None and (value is None or (classes.has_numbers_as_names and value != spec.ignore_index)):
            raise BadCellError(f"not among {classes}; --classes gives others")
        return self._parse(value)

    def renumbered(self, labels: Array, valid: Array, start: int) -> Array:
        """Moved by the offset, and then from the classes' values to their places."""
        spec, classes = self._spec, self._spec.classes
        if not spec.are_renumbered:
            return labels

        def refuse(bad: Array, why: str) -> None:
            if (bad & valid).any():
                place = first_position(bad & valid)
                raise self.columns[0].error(start + place[0], labels[place].item(), why)

        with np.errstate(invalid="ignore"):
            whole = labels.astype(np.int64)
        refuse(whole != labels, "not a whole number")
        moved = whole + spec.offset
        offset = f"with --label-offset {spec.offset}, " if spec.offset else ""
        if classes is not None and spec.by_value:
            values, places = np.array(sorted(classes.values.items()), np.int64).T
            nearest = np.searchsorted(values, moved).clip(max=len(values) - 1)
            refuse(values[nearest] != moved, f"{offset}not among {classes}")
            moved = places[nearest]
        refuse(moved < 0, f"{offset}below 0")
        return np.asarray(moved)
