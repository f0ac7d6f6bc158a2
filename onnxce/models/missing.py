"""Missing values reach a model as NaN. What it then answers must rest on its design, and not on a kernel's."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from onnxce.data.batch import Batch
from onnxce.dtypes import Array, is_float
from onnxce.errors import InputError, ProviderError
from onnxce.findings import DEVICE, Finding, stop
from onnxce.models.measurements import peak
from onnxce.models.model import Model
from onnxce.models.scores import COARSE, EXACT, LOSS, Scores
from onnxce.models.scoring_graph import Scoring


def check_missing_values(
    model: Model,
    scoring: Scoring,
    batch: Batch,
    outputs: Mapping[str, Array],
    valid: Array,
    broken: Array,
    score_on_cpu: Callable[[Batch], Scores],
) -> list[Finding]:
    """A Relu may turn a NaN into 0, and a device may lose it anywhere. So such batches run once more, on the CPU."""

    def refuse(positions: Array, why: str) -> None:
        if (examples := missing & positions.reshape(len(batch), -1).any(axis=1)).any():
            found = f"{_describe(batch, int(examples.argmax()))}: a missing value, {why}"
            stop("missing" if scoring.provider.is_cpu else DEVICE, found, model.index)

    def differ(other: Scores, tolerance: float) -> Array:
        close = [np.isclose(outputs[key], other.outputs[key], tolerance, tolerance) for key in (LOSS, peak.__name__)]
        return np.asarray(valid & ~np.logical_and(*close))

    if not (missing := _with_missing_values(batch, valid)).any():
        return []
    if not scoring.provider.is_cpu:
        try:
            want = score_on_cpu(batch)
        except ProviderError as error:
            found = _describe(batch, int(missing.argmax()))
            raise InputError(f"{found}: a missing value, and the CPU cannot show what that gives: {error}") from None
        if scoring.check:
            refuse(differ(want, COARSE), f"which {scoring.provider.short_name} treats otherwise than the CPU")
    else:
        refuse(broken, f"for which {model.name} gives NaN")
        if not (model.expects_nan or model.has_trees):
            refuse(differ(score_on_cpu(_filled_in(batch)), EXACT), f"but {model.name} has no node that deals with one")
    if model.has_trees and not model.expects_nan:
        found = f"missing values reach {model.name} as NaN, and its trees send them all down the false branch"
        return [model.finding("missing", "warning", f"{found}; the library that trained it may do otherwise")]
    return [model.finding("missing", "note", f"missing values reach {model.name} as NaN")]


def first_missing_value(batch: Batch) -> str | None:
    examples = np.flatnonzero(np.any([_with_nan(array) for array in batch.inputs.values()], axis=0))
    return _describe(batch, int(examples[0])) if examples.size else None


def _with_missing_values(batch: Batch, valid: Array) -> Array:
    """Which of the examples that count have a NaN in an input. One in their labels is refused."""
    counts, missing = valid.reshape(len(batch), -1).any(axis=1), np.zeros(len(batch), bool)
    if (spoilt := counts & _with_nan(batch.labels)).any():
        raise InputError(f"there is a NaN in the labels at row {batch.rows[np.argmax(spoilt)]}")
    for array in batch.inputs.values():
        missing |= _with_nan(array)
    return np.asarray(counts & missing)


def _describe(batch: Batch, example: int) -> str:
    if batch.first_missing is not None and batch.first_missing[0] == batch.rows[example]:
        return batch.first_missing[1]
    name = next(name for name, array in batch.inputs.items() if _with_nan(array)[example])
    return f"there is a NaN in {name} at row {batch.rows[example]}"


def _filled_in(batch: Batch) -> Batch:
    """With 1 for each missing value."""
    inputs = {
        name: np.where(each != each, each.dtype.type(1), each)
        for name, each in batch.inputs.items()
        if is_float(each.dtype)
    }
    return replace(batch, inputs={**batch.inputs, **inputs})


def _with_nan(array: Array) -> Array:
    has_any = is_float(array.dtype) and _has_nan(array)
    return np.asarray(np.isnan(array).reshape(len(array), -1).any(axis=1)) if has_any else np.zeros(len(array), bool)


def _has_nan(array: Array) -> bool:
    """The maximum is the quickest pass, but for 16-bit types, which NumPy converts one by one."""
    return bool(np.isnan(array if array.itemsize < 4 else array.max(initial=0)).any())
