"""Which columns hold the labels, what the classes are called, and what a label that is a number means."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxce.data.class_lists import is_numeral
from onnxce.data.classes import Classes
from onnxce.data.examples import Examples
from onnxce.data.infer.inputs import find_columns
from onnxce.data.labels import ANSWERS, AS_THEY_ARE
from onnxce.data.padding import SAMPLE_ROWS
from onnxce.data.spec import LabelSpec, Signature, TableOptions
from onnxce.data.table import BadCellError, Column, Table, text
from onnxce.errors import InputError, flag_of, match_name
from onnxce.findings import note, stop
from onnxce.graph.builder import fixed
from onnxce.graph.own_loss import LABEL_NAMES
from onnxce.loss import Loss

_YES_OR_NO = (*ANSWERS, "false", "true", "0", "1")
_LABELS_AT_ONCE = 2**16
_MOST_RENAMED = 0.02  # Lists of ImageNet's classes differ in a few names.
_VOID = 255


def labels_of_models(models: Sequence[Signature], options: TableOptions, loss: Loss) -> LabelSpec:
    """What is known of the labels before any file is opened."""
    if options.label_offset and loss.soft_label:
        raise InputError(f"label_offset {options.label_offset} moves class numbers, but the labels are soft")
    if models[0].has_spans:
        for name in ("classes", "label_offset", "shift", "upsample"):
            if getattr(options, name):
                raise InputError(f"{flag_of(name)} was given, but the labels are the places of an answer's tokens")
        return LabelSpec(ignore_index=loss.ignore_index, offset_is_given=True, are_spans=True)
    logits = models[0].logits or ()
    count = fixed(logits[1]) if loss.binary and len(logits) == 2 and logits[1] != 1 else None
    if options.classes is None:  # A quantised copy often lies apart from its original's files.
        names = next(filter(None, (model.stated_classes for model in models)), None)
    else:
        names = Classes.given(options.classes)
        if loss.binary and len(names.names) != (count or 2):
            raise InputError(f"with --binary, this model needs {count or 2} names in --classes, not {len(names.names)}")
    are_classes = not loss.binary or (names is not None and len(names.names) == 2 and not count)
    return LabelSpec(
        is_soft=loss.soft_label,
        ignore_index=loss.ignore_index,
        offset=options.label_offset or 0,
        offset_is_given=options.label_offset is not None,
        classes=names if are_classes else None,
        count=count,
        names=names,
        shift=bool(options.shift),
    )


def span_columns(table: Table, asked: str | None) -> tuple[str, ...]:
    """The start and the end, or else one column of answers."""
    names = {str(name).strip().lower() for name in table.names}
    usual = "answers" if "answers" in names and "start_positions" not in names else "start_positions,end_positions"
    if len(columns := label_columns(table, asked or usual, are_needed=True)) > 2:
        raise InputError(f"a span's labels are its start and its end, or one column of answers, not {list(columns)}")
    if columns[0].strip().lower() == "answer_start":
        raise InputError(f"{columns[0]!r} counts characters, not tokens; put it in a column `answers`, with the text")
    return columns


def label_columns(table: Table, asked: str | None, are_needed: bool) -> tuple[str, ...]:
    if asked is not None:
        return find_columns(table, [asked], "the labels ({!r}; see --label)")
    if are_needed or any(str(name).strip().lower() in LABEL_NAMES for name in table.names):
        return (match_name(table.names, LABEL_NAMES, "the labels ('label' or 'labels'; see --label)"),)
    return ()


def labels_in(columns: Sequence[Column], spec: LabelSpec) -> LabelSpec:
    """The spec with the order and shape of one table's label columns."""
    first = columns[0]
    shape = (*first.stored.shape, len(columns)) if len(columns) > 1 else first.stored.shape
    spec = replace(spec, columns=_in_order([column.name for column in columns], spec.names), shape=shape)
    spec = replace(spec, are_cells=first.has_cells, are_sets=False, places=())
    if spec.count and not spec.is_soft and len(columns) == 1 and first.stored.may_vary and len(shape) == 2:
        has_names = any(isinstance(cell, str) and cell.lower() not in _YES_OR_NO for cell in first.stored.rows(0, 1)[0])
        if shape[1] != spec.count or has_names or len(first.stored.class_names) > 2:
            spec = replace(spec, are_sets=True, shape=(shape[0], spec.count))
    if first.stored.class_names and len(columns) == 1 and not (spec.is_soft or spec.offset_is_given):
        classes = spec.names if spec.are_sets else spec.classes
        return replace(spec, places=_places(Classes(first.stored.class_names, "the data"), classes))
    return spec


def _places(own: Classes, classes: Classes | None) -> tuple[int, ...]:
    """The model's class for each of the data's `own`, if both have names."""
    are_numbers = len(own.values) == len(own.names)
    is_open = are_numbers and list(own.values) != sorted(own.values)  # As when they are sorted as text.
    if classes is not None:
        places = tuple(_place(str(name), place, classes) for place, name in enumerate(own.names))
        if -1 not in places and not (is_open and classes.origin == "the model"):
            return places
        if classes.are_names and not (classes.are_placeholders or own.are_placeholders or are_numbers):
            is_in_order = all(found in (-1, place) for place, found in enumerate(places))
            are_few = len(places) == len(classes.names) and places.count(-1) <= _MOST_RENAMED * len(places)
            return () if is_in_order and are_few else places
    if is_open:
        remedy = f"list them in the model's order with --classes, {AS_THEY_ARE}"
        stop("classes", f"{own}, are numbers out of order; {remedy}")
    return ()


def _place(name: str, own_place: int, classes: Classes) -> int:
    try:
        place = classes.place_of(name)
    except BadCellError:  # Several classes have that name, as two of ImageNet's are called crane.
        place = own_place if name in classes.names[own_place : own_place + 1] else None
    return -1 if place is None else place


def _in_order(columns: Sequence[str], classes: Classes | None) -> tuple[str, ...]:
    """Columns that are named as the model's classes go to those."""
    if classes is None or len(columns) != len(classes.names):
        return tuple(columns)
    with suppress(BadCellError):  # Classes that share a name say nothing of the order.
        places = [classes.place_of(str(column)) for column in columns]
        if set(places) == set(range(len(columns))):
            return tuple(columns[places.index(place)] for place in range(len(columns)))
        for own, place in enumerate(places):
            if place not in (None, own):
                raise InputError(f"the label {columns[own]!r} is not in its place among {classes}; reorder --label")
    return tuple(columns)


def infer_classes(spec: LabelSpec, tables: Callable[[], Iterable[Examples]], count: int | None) -> LabelSpec:
    """Whether a label that is a number is a class's place, or its name. The model has `count` classes, if it says."""
    classes = spec.classes
    if spec.is_soft or spec.offset:
        return spec
    if classes is None or (classes.are_placeholders and not classes.values):
        if not spec.offset_is_given:
            _refuse_open_order(tables(), count)
        return spec
    places = range(len(classes.names))
    if classes.origin == "the model":
        if classes.are_values and not _all_among(classes.names, tables()) and _all_among(places, tables()):
            note("classes", f"the labels are not {classes}, so they are taken as their places, from 0")
            return replace(spec, classes=replace(classes, are_values=False))
    elif classes.has_numbers_as_names:
        if any(uses_names(each, each.spec.length) for each in tables()):
            return replace(spec, are_names=True)
        is_given = classes.origin == "--classes"
        are_moved = any(value != place for value, place in classes.values.items())
        if are_moved and (is_given or not spec.offset_is_given) and _all_among(list(classes.values), tables()):
            if not is_given and _all_among(places, tables()):
                listed = ",".join(map(str, places[:3])) + (",…" if len(places) > 3 else "")
                found = f"the labels may be names or places among {classes}"
                stop("classes", f"{found}; list those in --classes, or give {listed}")
            return replace(spec, classes=replace(classes, are_values=True))
    return spec


def _refuse_open_order(tables: Iterable[Examples], count: int | None) -> None:
    """torchvision, `datasets` and scikit-learn sort names as text, with 10 before 2."""
    for examples in tables:
        if next(map(is_numeral, _names(examples, 1)), False):
            names = {name.strip() for name in _names(examples, examples.spec.length) if name.strip().isdecimal()}
            last = max((count or 0) - 1, *map(int, names), 0)
            if min(map(len, names), default=last) < len(str(last)):
                found = "the classes are called by numbers, which the model may have in the order 0, 1, 10 or 0, 1, 2"
                stop("classes", f"{found}; list them in its order with --classes, {AS_THEY_ARE}")


def with_reduced_labels(spec: LabelSpec, tables: Iterable[Examples], count: int | None, settings: Path) -> LabelSpec:
    """Masks may be as the data set has them, or reduced already. Only the former can have the number `count`."""
    if not spec.offset_is_given:
        if count is None or count == _VOID or _all_among([*range(count), _VOID], tables):
            found = f"{settings} has do_reduce_labels, so the masks may count from 1, with 0 for no label"
            stop("label_offset", f"{found}; give --label-offset -1 if they do, {AS_THEY_ARE}")
        note("label_offset", f"as {settings} says, 0 in a mask is no label, and the classes count from 1")
    elif spec.offset != -1:
        return spec
    return replace(spec, offset=-1, also_ignored=(0, _VOID))


def _ranges(spec: LabelSpec, length: int) -> Iterator[tuple[int, int]]:
    step = max(_LABELS_AT_ONCE // max(math.prod(spec.shape[1:]), 1), 1)
    return ((start, min(start + step, length)) for start in range(0, length, step))


def _all_among(values: Sequence[Any], tables: Iterable[Examples]) -> bool:
    """Whether every label, as written, is one of these or is ignored."""
    for examples in tables:
        spec = examples.spec.labels
        for start, end in _ranges(spec, spec.shape[0]):
            part = examples.labels.as_written(start, end)
            labels = np.concatenate(part) if isinstance(part, list) else part
            if not np.isin(labels, [*values, spec.ignore_index]).all():
                return False
    return True


def uses_names(examples: Examples, rows: int = SAMPLE_ROWS) -> bool:
    """Whether the first rows give any label by its class's name."""
    classes = examples.spec.labels.classes
    if classes is None or not classes.are_names or examples.spec.labels.places:
        return bool(examples.spec.labels.places)
    try:
        return any(classes.place_of(name) is not None for name in _names(examples, rows))
    except BadCellError:  # Reading will say what is wrong with that name.
        return True


def _names(examples: Examples, rows: int) -> Iterator[str]:
    """The labels that are text, in the first rows."""
    column = examples.labels.columns[0]
    for start, end in _ranges(examples.spec.labels, min(rows, examples.spec.length)) if column.has_cells else ():
        yield from filter(examples.labels.is_name, _texts_in(column.stored.rows(start, end)))


def _texts_in(cell: object) -> Iterator[str]:
    if isinstance(cell, str | bytes):
        yield text(cell)
    elif isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim and cell.dtype.kind in "OSU"):
        for each in cell:
            yield from _texts_in(each)
