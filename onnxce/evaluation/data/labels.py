"""From labels as a file has them to class numbers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from onnxce.dtypes import Array, first_position
from onnxce.errors import InputError
from onnxce.evaluation.data.classes import Classes
from onnxce.evaluation.data.columns import BadCellError, Column, Values, number, text
from onnxce.loss import Loss

_ANSWERS = {"no": 0, "yes": 1}
_YES_OR_NO = (*_ANSWERS, "false", "true", "0", "1")
_REMEMBERED_NAMES = 2**16


@dataclass(frozen=True)
class LabelFormat:
    """`ignore_index` is the data's. `offset` is added to every other label, before any class is found by its value.

    `named` are the model's classes or, with a `label_count`, the names of its many labels, which have no `classes`.
    """

    soft_label: bool = False
    ignore_index: int = Loss.ignore_index
    classes: Classes | None = None
    offset: int = 0
    label_count: int | None = None
    named: Classes | None = None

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
    """A soft or multi-label target `is_gathered` if it comes from a column for each, or from lists of what applies."""

    def __init__(self, format: LabelFormat, columns: Sequence[Column]) -> None:
        self._format, self.columns, self.column = format, _in_order(columns, format.named), columns[0]
        self.shape = (*self.column.stored.shape, len(columns)) if len(columns) > 1 else self.column.stored.shape
        self._are_sets = self._lists_what_applies()
        if self._are_sets:
            self.shape = (self.shape[0], format.label_count or 0)
        self.is_gathered = self._are_sets or len(columns) > 1
        self.has_used_names = format.by_value
        self._of_name = lru_cache(_REMEMBERED_NAMES)(self._look_up)

    def _lists_what_applies(self) -> bool:
        """Rather than having a yes or no for each label."""
        count, stored = self._format.label_count, self.column.stored
        if not count or self._format.soft_label or len(self.columns) > 1 or not stored.may_vary or len(self.shape) != 2:
            return False
        names = [cell for cell in stored.rows(0, 1)[0] if isinstance(cell, str) and cell.lower() not in _YES_OR_NO]
        return self.shape[1] != count or bool(names)

    def _sets(self, start: int, stop: int) -> Array:
        named, count = self._format.named, self.shape[1]
        yes = np.zeros((stop - start, count), np.int64)
        for row, cell in enumerate(self.column.stored.rows(start, stop).tolist(), start):
            try:
                if not isinstance(cell, list | tuple | np.ndarray):
                    raise BadCellError("not a list")
                places = [named and named.place_of(each) if isinstance(each, str) else number(each) for each in cell]
                if len(set(places)) < len(places) or not all(isinstance(p, int) and 0 <= p < count for p in places):
                    raise BadCellError(
                        f"neither {count} answers, nor a list of different labels among {named or f'0 to {count - 1}'}"
                    )
            except BadCellError as why:
                raise self.column.error(row, cell, why) from None
            yes[row - start, np.array(places, int)] = 1
        return yes

    def as_written(self, start: int, stop: int) -> Values:
        """Names have become class numbers, but numbers are the file's own."""
        if self._are_sets:
            return self._sets(start, stop)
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


def _in_order(columns: Sequence[Column], named: Classes | None) -> Sequence[Column]:
    """Columns that are named as the model's classes go to those."""
    if named is None or len(columns) != len(named.names):
        return columns
    with suppress(BadCellError):  # Classes that share a name say nothing of the order.
        places = [named.place_of(str(column.name)) for column in columns]
        if set(places) == set(range(len(columns))):
            return [columns[places.index(place)] for place in range(len(columns))]
        for own, place in enumerate(places):
            if place not in (None, own):
                raise InputError(f"the label {columns[own].name!r} is not in its place among {named}; reorder --label")
    return columns


def refuse_other_count(classes: Classes, count: int) -> None:
    if len(classes.names) != count:
        raise InputError(f"the logits have {count:,} classes, but {classes.origin} has {len(classes.names):,}")
