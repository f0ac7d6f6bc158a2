"""Tables in memory: pandas' and Polars' frames, Arrow's tables, and the Datasets of `datasets`."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Protocol

import numpy as np

from onnxce.data.readers.arrow import arrow_columns
from onnxce.errors import InputError, brief, import_extra
from onnxce.npy_files import Auxiliary, Openers, StoredArray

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
        return (Frame(_of_rows(rows, data.features)) for rows in data.iter(_STREAMED_ROWS))
    if _is(data, "datasets", "Dataset"):
        return Frame(_of_dataset(data))
    if _is(data, "pandas", "DataFrame"):  # Its columns may hold arrays and images, which Arrow would refuse.
        return Frame(_of_pandas(data))
    if _is(data, "polars", "LazyFrame"):
        data = data.collect()
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "schema"):
        table = import_extra("pyarrow", "data").table(data)
        return Frame(_of_arrow(table.schema, len(table), lambda start, stop: table.slice(start, stop - start)))
    return data


def _is(data: object, library: str, *classes: str) -> bool:
    """No library is imported for this."""
    return (module := sys.modules.get(library)) is not None and isinstance(
        data, tuple(getattr(module, name) for name in classes)
    )


def _require_distinct(names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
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
    """As its own indexing gives it: in its order, with the columns of its format, and through its transform."""
    if dataset.format["type"] != "custom":
        view, features = dataset.with_format("arrow"), dataset.features
        columns = _of_arrow(features.arrow_schema, len(dataset), lambda start, stop: view[start:stop])
        return {
            name: columns[name]
            for name in columns
            if dataset.format["output_all_columns"] or name in dataset.format["columns"]
        }
    held = lru_cache(1)(lambda start, stop: _of_rows(dataset[start:stop], dataset.features))

    def stored(name: str) -> StoredArray:
        first = held(0, 1)[name]()
        shape, may_vary = (len(dataset), *first.shape[1:]), len(first.shape) > 1
        return replace(
            first,
            shape=shape,
            may_vary=may_vary,
            rows=lambda start, stop: held(start, stop)[name]().rows(0, stop - start),
        )

    return {name: partial(stored, name) for name in held(0, 1)}


def _of_rows(rows: Any, features: Any) -> Openers:
    """Of a Dataset's rows as Python's objects."""

    def stored(name: str) -> StoredArray:
        feature = (features or {}).get(name)
        return replace(
            StoredArray.holding(rows[name]),
            class_names=tuple(getattr(getattr(feature, "feature", feature), "names", ())),
        )

    return {name: partial(stored, name) for name in rows} if isinstance(rows, dict) else as_frames(rows)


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
