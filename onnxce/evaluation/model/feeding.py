"""Turning a batch into the inputs that one model takes."""

from collections.abc import Iterator, Mapping

import numpy as np

from onnxce.dtypes import Array, convert, is_float
from onnxce.errors import InputError
from onnxce.evaluation.data.batches import Batch
from onnxce.evaluation.model.cache import CACHE_SWITCH, empty_cache, is_past
from onnxce.evaluation.model.notes import ModelNotes
from onnxce.findings import Finding, stop
from onnxce.graph.builder import fixed
from onnxce.graph.quantised import Grid
from onnxce.graph.signature import TensorSpec

# Each is the number of tokens in a row, or a vector of their places. Only the last counts those in the cache too.
_OF_LENGTH = ("num_logits_to_keep", "logits_to_keep", "cache_position")
_JUST_OUTSIDE, _FAR_OUTSIDE = 1.1, 4  # As multiples of a quantised input's range. Calibration may clip outliers.


def data_inputs(specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """Without those of a language model that onnxce makes itself."""
    return {name: spec for name, spec in specs.items() if name not in (CACHE_SWITCH, *_OF_LENGTH) and not is_past(name)}


def fixed_size(specs: Mapping[str, TensorSpec], axis: int) -> int | None:
    """The size that the model insists on along an axis of its data inputs."""
    sizes = (spec.shape[axis] for spec in data_inputs(specs).values() if spec.shape and len(spec.shape) > axis)
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


class Feeder:
    """`grids` are those of the quantised inputs. `quantised` names the ones whose data is real numbers."""

    def __init__(self, specs: Mapping[str, TensorSpec], notes: ModelNotes, grids: Mapping[str, Grid]) -> None:
        self._specs, self._data, self.grids = specs, data_inputs(specs), grids
        self._past = {name: empty_cache(name, spec, notes) for name, spec in specs.items() if is_past(name)}
        self.quantised: list[str] = []
        self._are_real = False

    @property
    def data_specs(self) -> dict[str, TensorSpec]:
        """What the data is read as. That of a quantised input may be real numbers."""
        real = np.dtype(np.float32)
        return {name: spec._replace(dtype=real) if name in self.grids else spec for name, spec in self._data.items()}

    @property
    def takes_floats(self) -> bool:
        return not self.grids and any(is_float(spec.dtype) for spec in self._data.values())

    def settle(self, first: Batch, are_real: bool) -> Iterator[Finding]:
        """Tell the input's own integers from real numbers, by the first batch. `are_real`: a float model reads them."""
        self._are_real = are_real
        for name in (name for name in self.grids if name in self._data):
            dtype = self._data[name].dtype
            if are_real or not self._are_own_integers(name, first.arrays[name]):
                self.quantised.append(name)
                taken = f"the data of {name!r} is quantised to {dtype}, by that input's own scale and zero point"
            else:
                taken = f"the data of {name!r} is taken as that input's own {dtype} values"
            yield Finding("quantised_input", "note", taken)

    def _are_own_integers(self, name: str, values: Array) -> bool:
        """Whole numbers of another type may be either, so they go by how far they lie outside the real range."""
        dtype = self._data[name].dtype
        limits = np.iinfo(dtype)
        if values.dtype == dtype:
            return True
        if not ((values == np.round(values)) & (limits.min <= values) & (values <= limits.max)).all():
            return False
        middle, half = (limits.max + limits.min) / 2, (limits.max - limits.min) / 2
        reach = np.abs(self.grids[name].steps(values) - middle).max() / half
        if _JUST_OUTSIDE < reach < _FAR_OUTSIDE:
            stop(
                "quantised_input",
                f"the data of {name!r} may be real numbers or that input's own {dtype} values; "
                f"save its own values as {dtype}, or give the float model as --baseline",
            )
        return bool(reach >= _FAR_OUTSIDE)

    def inputs(self, batch: Batch) -> dict[str, Array]:
        inputs, examples = {}, len(batch.label)
        for name, spec in self._data.items():
            values = batch.arrays[name]
            if name in self.quantised and (self._are_real or values.dtype != spec.dtype):
                limits = np.iinfo(spec.dtype)
                values = self.grids[name].steps(values).clip(limits.min, limits.max)
            inputs[name] = convert(name, values, spec.dtype, int(batch.rows[0]))
            if not spec.fits(inputs[name].shape):
                raise InputError(
                    f"a batch of {name!r} has shape {inputs[name].shape}, but the model takes {spec.shape}"
                )
        for name, shape in self._past.items():
            if batch.past is None:
                inputs[name] = np.zeros([examples if size is None else size for size in shape], self._specs[name].dtype)
            else:
                past = batch.past.arrays[name]
                inputs[name] = past if examples == 1 else np.repeat(past, examples, shape.index(None))
        if CACHE_SWITCH in self._specs:
            inputs[CACHE_SWITCH] = np.full(1, batch.past is not None, self._specs[CACHE_SWITCH].dtype)
        return inputs | {name: self._of_length(name, batch) for name in _OF_LENGTH if name in self._specs}

    def _of_length(self, name: str, batch: Batch) -> Array:
        dtype, shape = self._specs[name]
        if (tokens := batch.with_role("tokens")) is None or batch.arrays[tokens].ndim != 2:
            raise InputError(f"the model's input {name!r} cannot be made, since it takes no rows of input_ids")
        length = batch.arrays[tokens].shape[1]
        if name == "cache_position":
            before = 0 if batch.past is None else batch.past.length
            return np.arange(before, before + length, dtype=dtype)
        return (
            np.arange(length, dtype=dtype)
            if shape and fixed(shape[0]) != 1
            else np.full([1] * len(shape or ()), length, dtype)
        )
