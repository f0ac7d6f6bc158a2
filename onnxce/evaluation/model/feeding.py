"""Turning a batch into the inputs that one model takes."""

from collections.abc import Mapping

import numpy as np

from onnxce.dtypes import Array, convert
from onnxce.errors import InputError
from onnxce.evaluation.data.batches import Batch
from onnxce.evaluation.model.cache import CACHE_SWITCH, empty_cache, is_past
from onnxce.evaluation.model.notes import ModelNotes
from onnxce.graph.builder import fixed
from onnxce.graph.signature import TensorSpec

# Each is the number of tokens in a row, or a vector of their places. Only the last counts those in the cache too.
_OF_LENGTH = ("num_logits_to_keep", "logits_to_keep", "cache_position")


def data_inputs(specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """Without those of a language model that onnxce makes itself."""
    return {name: spec for name, spec in specs.items() if name not in (CACHE_SWITCH, *_OF_LENGTH) and not is_past(name)}


def fixed_size(specs: Mapping[str, TensorSpec], axis: int) -> int | None:
    """The size that the model insists on along an axis of its data inputs."""
    sizes = (spec.shape[axis] for spec in data_inputs(specs).values() if spec.shape and len(spec.shape) > axis)
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


class Feeder:
    def __init__(self, specs: Mapping[str, TensorSpec], notes: ModelNotes) -> None:
        self._specs, self._data = specs, data_inputs(specs)
        self._past = {name: empty_cache(name, spec, notes) for name, spec in specs.items() if is_past(name)}

    def inputs(self, batch: Batch) -> dict[str, Array]:
        inputs, examples = {}, len(batch.label)
        for name, spec in self._data.items():
            inputs[name] = convert(name, batch.arrays[name], spec.dtype, int(batch.rows[0]))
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
