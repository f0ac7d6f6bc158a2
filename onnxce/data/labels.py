"""From labels as a file has them to class numbers."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from onnxce.data.spec import LabelSpec
from onnxce.data.table import BadCellError, Column, Values, number, text
from onnxce.dtypes import Array, first_position

ANSWERS = {"no": 0, "yes": 1}

_REMEMBERED_NAMES = 2**16


class Labels:
    def __init__(self, spec: LabelSpec, columns: Sequence[Column]) -> None:
        self._spec, self.columns = spec, columns
        self._of_name = lru_cache(_REMEMBERED_NAMES)(self._look_up)

    def as_written(self, start: int, stop: int) -> Values:
        """Names have become class numbers, but numbers are the file's own."""
        if self._spec.are_sets:
            return self._sets(start, stop)
        parse, dtype = (number, np.float64) if self._spec.is_soft else (self._parse, np.int64)
        parts = [column.read(start, stop, parse, dtype) for column in self.columns]
        if len(parts) == 1:
            return parts[0]
        return np.stack([column.regular(part, start) for column, part in zip(self.columns, parts, strict=True)], -1)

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
            yes[row - start, np.array(places, int)] = 1
        return yes

    def _parse(self, cell: object) -> int:
        if isinstance(cell, str | bytes):
            return self._of_name(text(cell))
        if cell is None or not isinstance(value := number(cell), int):
            raise BadCellError("not a whole number or a class's name; a probability needs --soft-label")
        return value

    def _look_up(self, name: str) -> int:
        spec, classes = self._spec, self._spec.classes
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
            values = np.array(classes.names, np.int64)
            order = np.argsort(values)
            places = order[np.searchsorted(values, moved, sorter=order).clip(max=len(values) - 1)]
            refuse(values[places] != moved, f"{offset}not among {classes}")
            moved = places
        refuse(moved < 0, f"{offset}below 0")
        return np.asarray(moved)
