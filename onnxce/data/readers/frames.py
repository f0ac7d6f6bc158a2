"""Tables in memory: pandas' and Polars' frames, Arrow's tables, and the Datasets of `datasets`."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Protocol

import numpy as np

from onnxce.data.readers.arrow import arrow_columns, class_names_in
from onnxce.dtypes import Array
from onnxce.errors import InputError, brief, import_extra, repeated_in
from onnxce.npy_files import Auxiliary, Openers, StoredArray, open_mapping

_STREAMED_ROWS = 256


class TableLike(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


class Frame(Openers):
    """The columns of a table in memory."""


def as_frames(data: Any) -> Any:
    """A `Frame` of a table, and an iterator of them for one that is streamed. Anything else stays as it is."""
    if _is(data, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise InputError(f"the data holds the splits {' and '.join(map(str, data))}; give one of them")
    if _is(data, "datasets", "IterableDataset"):
        names = class_names_in(data.features.arrow_schema) if data.features else {}
        return (Frame(_of_rows(rows, names)) for rows in data.with_format(None).iter(_STREAMED_ROWS))
    if _is(data, "datasets", "Dataset"):
        return Frame(_transformed(data) if data.format["type"] == "custom" else _of_dataset(data))
    if _is(data, "pandas", "DataFrame"):  # Its columns may hold arrays and images, which Arrow would refuse.
        return Frame(_of_pandas(data))
    is_lazy = _is(data, "polars", "LazyFrame")
    if not (is_lazy or (hasattr(data, "__arrow_c_stream__") and hasattr(data, "schema"))):
        return data
    arrow = import_extra("pyarrow", "data")
    try:
        table = arrow.table(data.collect() if is_lazy else data)
    except Exception as error:  # Each library raises types of its own.
        raise InputError(f"the data cannot be read as an Arrow table: {str(error)[:300]}") from None
    return Frame(_of_arrow(table.schema, len(table), lambda start, stop: table.slice(start, stop - start)))


def _is(data: object, library: str, *classes: str) -> bool:
    """No library is imported for this."""
    module = sys.modules.get(library)
    return module is not None and isinstance(data, tuple(getattr(module, name) for name in classes))


def _require_distinct(names: Iterable[str]) -> None:
    if repeated := repeated_in(names):
        raise InputError(f"the data has the column {brief(repeated[0])} twice")


def _of_arrow(schema: Any, length: int, rows: Callable[[int, int], Any]) -> Openers:
    def pieces(name: str, start: int, stop: int) -> Iterator[Any]:
        column = held(start, stop).column(name)
        has_categories = hasattr(column.type, "index_type")  # Each chunk may have its own.
        yield from filter(len, column.chunks) if has_categories else [column.combine_chunks()]

    held = lru_cache(1)(rows)  # The columns share it.
    _require_distinct(schema.names)
    return arrow_columns(schema, length, lambda name: partial(pieces, name))


def _of_dataset(dataset: Any) -> Openers:
    """In its own order, and with the columns of its format."""
    view, chosen = dataset.with_format("arrow"), dataset.format
    columns = _of_arrow(dataset.features.arrow_schema, len(dataset), lambda start, stop: view[start:stop])
    return {name: each for name, each in columns.items() if chosen["output_all_columns"] or name in chosen["columns"]}


def _transformed(dataset: Any) -> Openers:
    def stored(name: str) -> StoredArray:
        def rows(start: int, stop: int) -> Array:
            return held(start, stop)[name]().rows(0, stop - start)

        first = held(0, 1)[name]()
        shape = (len(dataset), *first.shape[1:])
        return StoredArray(shape, first.dtype, rows, may_vary=len(shape) > 1, class_names=names.get(name, ()))

    held = lru_cache(1)(lambda start, stop: open_mapping(dataset[start:stop]))
    names = dict(_names_after_transform(dataset))
    return {name: partial(stored, name) for name in held(0, 1)}


def _names_after_transform(dataset: Any) -> Iterator[tuple[str, tuple[str, ...]]]:
    """A transform may rename labels, or renumber them. So a row of each class shows which keep their names."""
    for column, names in class_names_in(dataset.features.arrow_schema).items():
        if names:
            labels = dataset.with_format("arrow")[column].to_pylist()
            first_rows = {str(label): row for row, label in reversed(list(enumerate(labels)))}
            rows = sorted(first_rows.values())[:_STREAMED_ROWS]
            for name, values in dataset[rows].items():
                are_same = (np.array_equal(value, labels[row]) for value, row in zip(values, rows, strict=True))
                if all(are_same):
                    yield name, names


def _of_rows(rows: Mapping[str, Any], class_names: Mapping[str, tuple[str, ...]]) -> Openers:
    """Of a Dataset's rows as Python's objects."""

    def stored(name: str) -> StoredArray:
        return replace(StoredArray.holding(rows[name]), class_names=class_names.get(name, ()))

    return {name: partial(stored, name) for name in rows}


def _of_pandas(frame: Any) -> Openers:
    def stored(values: Any) -> StoredArray:
        is_numpy = isinstance(values.dtype, np.dtype) and values.dtype != object
        return StoredArray.holding(
            values.to_numpy() if is_numpy else np.where(values.isna(), None, values.to_numpy(object))
        )

    _require_distinct(map(str, frame.columns))
    index = {
        str(name): Auxiliary(stored, frame.index.get_level_values(level))
        for level, name in enumerate(frame.index.names)
        if name is not None
    }
    return index | {str(name): partial(stored, values) for name, values in frame.items()}
