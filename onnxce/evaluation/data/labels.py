"""From labels as a file has them to class numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from onnxce.dtypes import Array, first_position
from onnxce.errors import InputError
from onnxce.evaluation.data.classes import Classes
from onnxce.evaluation.data.columns import BadCellError, Column, Values, number, text
from onnxce.loss import Loss

_ANSWERS = {"no": 0, "yes": 1}
_REMEMBERED_NAMES = 2**16


@dataclass(frozen=True)
class LabelFormat:
    """`ignore_index` is the data's. `offset` is added to every other label, before any class is found by its value."""

    soft_label: bool = False
    ignore_index: int = Loss.ignore_index
    classes: Classes | None = None
    offset: int = 0

    @property
    def by_value(self) -> bool:
        return self.classes is not None and self.classes.are_values and not self.soft_label

    @property
    def renumbers(self) -> bool:
        return self.by_value or bool(self.offset)

    @property
    def ignored_as(self) -> int:
        """What the loss is to ignore. Once labels move, the data's own number may be a class."""
        return Loss.ignore_index if self.renumbers else self.ignore_index


class Labels:
    """Several columns are one label each of a multi-label or soft target."""

    def __init__(self, format: LabelFormat, columns: Sequence[Column]) -> None:
        self._format, self.columns, self.column = format, columns, columns[0]
        self.shape = (*self.column.stored.shape, len(columns)) if len(columns) > 1 else self.column.stored.shape
        self.has_used_names = format.by_value
        self._of_name = lru_cache(_REMEMBERED_NAMES)(self._look_up)

    def as_written(self, start: int, stop: int) -> Values:
        """Names have become class numbers, but numbers are the file's own."""
        parse, dtype = (number, np.float64) if self._format.soft_label else (self._parse, np.int64)
        parts = [column.read(start, stop, parse, dtype) for column in self.columns]
        if len(parts) == 1:
            return parts[0]
        return np.stack([column.regular(part, start) for column, part in zip(self.columns, parts, strict=True)], -1)

    def read(self, start: int, stop: int) -> Values:
        values = self.as_written(start, stop)
        if not self._format.renumbers:
            return values
        if isinstance(values, list):
            return [self._renumbered(each[None], row)[0] for row, each in enumerate(values, start)]
        return self._renumbered(values, start)

    def _parse(self, cell: object) -> int:
        if isinstance(cell, str | bytes):
            return self._of_name(text(cell))
        if cell is None or not isinstance(value := number(cell), int):
            raise BadCellError("not a whole number or a class's name; a probability needs --soft-label")
        return value

    def _look_up(self, name: str) -> int:
        format, classes = self._format, self._format.classes
        has_names = classes is not None and isinstance(classes.names[0], str)
        if classes is not None and has_names and (place := classes.place_of(name)) is not None:
            if format.offset:
                raise BadCellError("a class's name, which --label-offset cannot move")
            self.has_used_names = True
            return place
        try:
            value = number(name if has_names else _ANSWERS.get(name.strip().lower(), name))
        except BadCellError:
            value = None
        # Beside classes that are called 1 to 5, a 0 must not pass for the first.
        if value is None or (classes is not None and classes.has_numbers_as_names and value != format.ignore_index):
            raise BadCellError(
                f"not among {classes}; --classes gives others"
                if classes
                else "not a number, and nothing names the model's classes; list them in its order with --classes"
            )
        return self._parse(value)

    def _renumbered(self, labels: Array, start: int) -> Array:
        format, classes = self._format, self._format.classes
        is_ignored = labels == format.ignore_index
        with np.errstate(invalid="ignore"):
            whole = labels.astype(np.int64)
        self._refuse(whole != labels, labels, start, "not a whole number")
        moved = whole + format.offset
        offset = f"with --label-offset {format.offset}, " * bool(format.offset)
        if classes is not None and format.by_value:
            values = np.array(classes.names, np.int64)
            order = np.argsort(values)
            places = order[np.searchsorted(values, moved, sorter=order).clip(max=len(values) - 1)]
            self._refuse((values[places] != moved) & ~is_ignored, labels, start, f"{offset}not among {classes}")
            moved = places
        self._refuse((moved < 0) & ~is_ignored, labels, start, f"{offset}below 0")
        return np.where(is_ignored, format.ignored_as, moved)

    def _refuse(self, bad: Array, labels: Array, start: int, why: str) -> None:
        if bad.any():
            place = first_position(bad)
            raise self.column.error(start + place[0], labels[place].item(), why)

    def fit(self, values: Sequence[int]) -> bool:
        """Whether every label, as written, is one of these or is ignored."""
        step, allowed = max(2**16 // max(int(np.prod(self.shape[1:])), 1), 1), [*values, self._format.ignore_index]
        for start in range(0, self.shape[0], step):
            part = self.as_written(start, min(start + step, self.shape[0]))
            if not np.isin(np.concatenate(part) if isinstance(part, list) else part, allowed).all():
                return False
        return True


def refuse_other_count(classes: Classes, count: int) -> None:
    if len(classes.names) != count:
        raise InputError(f"the logits have {count:,} classes, but {classes.origin} has {len(classes.names):,}")
