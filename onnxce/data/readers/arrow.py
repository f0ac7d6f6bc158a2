"""Arrow's columns as arrays, with what pandas and `datasets` note of them in the schema."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.npy_files import Auxiliary, Openers, StoredArray, ragged

# Gives a range of one column's rows, as consecutive Arrow arrays.
Pieces = Callable[[int, int], Iterable[Any]]


def arrow_columns(schema: Any, length: int, open_column: Callable[[str], Pieces]) -> Openers:
    def stored(field: Any) -> StoredArray:
        rows: Callable[[int, int], Array] = partial(_rows, field.name, open_column(field.name))
        first = rows(0, 1) if length else np.empty(0)
        if first.dtype == object:  # Images and text are read again to be shown, and a stream would start over.
            rows = lru_cache(1)(rows)
        may_vary = first.ndim > 1 and not (hasattr(field.type, "list_size") or hasattr(field.type, "storage_type"))
        return StoredArray(
            (length, *first.shape[1:]), first.dtype, rows, may_vary, class_names=names.get(field.name, ())
        )

    names = class_names_in(schema)
    index = _noted(schema, b"pandas", "index_columns") or ()
    return {field.name: (Auxiliary if field.name in index else partial)(stored, field) for field in schema}


def class_names_in(schema: Any) -> dict[str, tuple[str, ...]]:
    features = _noted(schema, b"huggingface", "info", "features")
    return {name: _class_names(feature) for name, feature in features.items()} if isinstance(features, dict) else {}


def _noted(schema: Any, *keys: Any) -> Any:
    with suppress(LookupError, TypeError, ValueError):
        found = json.loads(schema.metadata[keys[0]])
        for key in keys[1:]:
            found = found[key]
        return found
    return None


def _class_names(feature: Any) -> tuple[str, ...]:
    """Of a ClassLabel, which may be within lists."""
    if isinstance(feature, list) and feature:
        return _class_names(feature[0])
    if not isinstance(feature, dict):
        return ()
    return tuple(map(str, feature.get("names") or ())) or _class_names(feature.get("feature"))


def _rows(name: str, pieces: Pieces, start: int, stop: int) -> Array:
    parts = []
    for piece in pieces(start, stop):
        parts.append(_to_numpy(name, piece, start))
        start += len(piece)
    if all(isinstance(part, np.ndarray) and part.shape[1:] == np.shape(parts[0])[1:] for part in parts):
        return np.concatenate(parts)
    return np.fromiter((row for part in parts for row in part), object)


def _to_numpy(name: str, values: Any, first_row: int) -> Array | list[Array]:
    """A null is NaN among floats, and None among other single values."""
    whole, shape = values, [len(values)]
    while True:
        stored = getattr(values, "storage", values)  # As of the arrays that `datasets` defines.
        if hasattr(stored, "keys"):
            raise InputError(f"column {name!r} has type {stored.type}, not numbers or lists of them")
        if not hasattr(stored, "value_lengths"):
            has_none = stored.null_count and stored.type not in ("float16", "float32", "float64")
            if has_none or hasattr(stored, "dictionary"):  # pyarrow has no other way for Polars' categories.
                return np.fromiter(stored.to_pylist(), object).reshape(shape)
            return np.asarray(stored.to_numpy(zero_copy_only=False)).reshape(shape)
        if values.null_count:
            place = int(np.argmax(values.is_null().to_numpy(zero_copy_only=False)))
            raise InputError(f"column {name!r} has no value at row {first_row + place // (len(values) // shape[0])}")
        if hasattr(values, "to_numpy_ndarray"):  # Arrow's fixed-shape tensors.
            return np.asarray(values.to_numpy_ndarray())
        if not len(values):
            raise ragged(name, f"row {first_row}")
        lengths = stored.value_lengths().to_numpy()
        if (lengths != lengths[0]).any() and shape[0] > 1:
            return [_to_numpy(name, whole.slice(row, 1), first_row + row)[0] for row in range(len(whole))]
        if (lengths != lengths[0]).any():
            raise ragged(name, f"row {first_row}")
        shape.append(int(lengths[0]))
        values = stored.flatten()
