"""Which columns hold the labels, what the classes are called, and what a label that is a number means."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from onnxce.data.classes import Classes
from onnxce.data.examples import Examples
from onnxce.data.infer.inputs import find_columns
from onnxce.data.labels import ANSWERS
from onnxce.data.padding import SAMPLE_ROWS
from onnxce.data.spec import LabelSpec, Signature, TableOptions
from onnxce.data.table import BadCellError, Column, Table, text
from onnxce.errors import InputError, match_name
from onnxce.findings import note, stop
from onnxce.graph.builder import fixed
from onnxce.graph.own_loss import LABEL_NAMES
from onnxce.loss import Loss

_YES_OR_NO = (*ANSWERS, "false", "true", "0", "1")
_LABELS_AT_ONCE = 2**16


def labels_of_models(models: Sequence[Signature], options: TableOptions, loss: Loss) -> LabelSpec:
    """What is known of the labels before any file is opened."""
    if options.label_offset and loss.soft_label:
        raise InputError(f"label_offset {options.label_offset} moves class numbers, but the labels are soft")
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
        offset=options.label_offset,
        classes=names if are_classes else None,
        count=count,
        names=names,
        shift=bool(options.shift),
    )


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
    spec = replace(spec, are_cells=first.has_cells, are_sets=False)
    if spec.count and not spec.is_soft and len(columns) == 1 and first.stored.may_vary and len(shape) == 2:
        has_names = any(isinstance(cell, str) and cell.lower() not in _YES_OR_NO for cell in first.stored.rows(0, 1)[0])
        if shape[1] != spec.count or has_names:
            return replace(spec, are_sets=True, shape=(shape[0], spec.count))
    return spec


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


def infer_classes(spec: LabelSpec, tables: Callable[[], Iterable[Examples]]) -> Classes | None:
    """Labels are the values that the model has for its classes, unless they can only be those classes' places."""
    classes = spec.classes
    if classes is None or spec.is_soft or spec.offset:
        return classes
    places = range(len(classes.names))
    if classes.origin == "the model":
        if classes.are_values and not _all_among(classes.names, tables()) and _all_among(places, tables()):
            note("classes", f"the labels are not {classes}, so they are taken as their places, from 0")
            return replace(classes, are_values=False)
    elif classes.has_numbers_as_names:  # In id2label a number is a place, but the data may mean the name.
        numbered = Classes.stated(classes.names, classes.origin)
        if numbered.are_values and not any(map(uses_names, tables())) and _all_among(numbered.names, tables()):
            listed = ",".join(map(str, places[:3])) + (",…" if len(places) > 3 else "")
            found = f"the labels may be names or places among {classes}"
            stop("classes", f"{found}; list those in --classes, or give {listed}")
    return classes


def _all_among(values: Sequence[Any], tables: Iterable[Examples]) -> bool:
    """Whether every label, as written, is one of these or is ignored."""
    for examples in tables:
        spec = examples.spec.labels
        step = max(_LABELS_AT_ONCE // max(math.prod(spec.shape[1:]), 1), 1)
        for start in range(0, spec.shape[0], step):
            part = examples.labels.as_written(start, min(start + step, spec.shape[0]))
            labels = np.concatenate(part) if isinstance(part, list) else part
            if not np.isin(labels, [*values, spec.ignore_index]).all():
                return False
    return True


def uses_names(examples: Examples) -> bool:
    """Whether the first rows give any label by its class's name."""
    classes, column = examples.spec.labels.classes, examples.labels.columns[0]
    if classes is None or not classes.are_names or not column.has_cells or not examples.spec.length:
        return False
    try:
        cells = _texts_in(column.stored.rows(0, min(examples.spec.length, SAMPLE_ROWS)))
        return any(classes.place_of(cell) is not None for cell in cells)
    except BadCellError:  # Reading will say what is wrong with that name.
        return True


def _texts_in(cell: object) -> Iterator[str]:
    if isinstance(cell, str | bytes):
        yield text(cell)
    elif isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim and cell.dtype.kind in "OSU"):
        for each in cell:
            yield from _texts_in(each)
