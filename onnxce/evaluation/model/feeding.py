"""Turning a batch into the inputs that one model takes."""

import re
from collections.abc import Mapping

import numpy as np

from onnxce.dtypes import Array, convert
from onnxce.errors import InputError
from onnxce.evaluation.data.batches import Batch
from onnxce.evaluation.model.notes import ModelNotes
from onnxce.graph.signature import TensorSpec

_PAST = re.compile(r"past(_key_values|_key|_value)?[._]\d+")
_CACHE_SWITCH = "use_cache_branch"


def is_cache_input(name: str) -> bool:
    """Whether this input belongs to a language model's key-value cache, which onnxce leaves empty."""
    return name == _CACHE_SWITCH or _PAST.match(name) is not None


def data_inputs(specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    return {name: spec for name, spec in specs.items() if not is_cache_input(name)}


def fixed_size(specs: Mapping[str, TensorSpec], axis: int) -> int | None:
    """The size that the model insists on along an axis of its data inputs."""
    sizes = (spec.shape[axis] for spec in data_inputs(specs).values() if spec.shape and len(spec.shape) > axis)
    return next((size for size in sizes if isinstance(size, int) and size > 0), None)


class Feeder:
    def __init__(self, specs: Mapping[str, TensorSpec], notes: ModelNotes) -> None:
        self._specs = data_inputs(specs)
        self._switch = {name: np.zeros(1, spec.dtype) for name, spec in specs.items() if name == _CACHE_SWITCH}
        self._past = {
            name: (spec.dtype, _empty_past(name, spec, notes)) for name, spec in specs.items() if _PAST.match(name)
        }

    def inputs(self, batch: Batch) -> dict[str, Array]:
        inputs = dict(self._switch)
        for name, spec in self._specs.items():
            inputs[name] = convert(name, batch.arrays[name], spec.dtype, int(batch.rows[0]))
            if not spec.fits(inputs[name].shape):
                raise InputError(
                    f"a batch of {name!r} has shape {inputs[name].shape}, but the model takes {spec.shape}"
                )
        for name, (dtype, shape) in self._past.items():
            inputs[name] = np.zeros([len(batch.label) if size is None else size for size in shape], dtype)
        return inputs


def _empty_past(name: str, spec: TensorSpec, notes: ModelNotes) -> tuple[int | None, ...]:
    """The shape (batch, heads, 0, head size), with None for the batch. GPT-2's old form has a 2 in front."""
    if spec.shape is None or len(spec.shape) not in (4, 5):
        raise InputError(f"cannot make an empty cache for the input {name!r} of shape {spec.shape}")
    *front, _, heads, length, width = spec.shape
    if isinstance(length, int) and length > 0:
        raise InputError(f"the input {name!r} has a fixed cache length of {length}; it must be able to be empty")
    heads = heads if isinstance(heads, int) else notes.size("num_key_value_heads", "num_attention_heads", "n_head")
    width = width if isinstance(width, int) else notes.head_size()
    if heads is None or width is None:
        raise InputError(
            f"the input {name!r} has shape {spec.shape}, and no genai_config.json or config.json "
            f"beside the model gives its {'number of heads' if heads is None else 'head size'}"
        )
    return (*[2] * len(front), None, heads, 0, width)
