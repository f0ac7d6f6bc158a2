"""Turning a batch into the inputs that one model takes, a language model's cache among them."""

import re
from collections.abc import Collection, Iterable, Mapping
from copy import copy
from itertools import zip_longest

import numpy as np
import onnx_ir as ir

from onnxce.data.batch import Batch
from onnxce.data.classes import Classes
from onnxce.data.collate import has_position_rows
from onnxce.data.model_folder import ModelFolder
from onnxce.data.spec import Signature
from onnxce.dtypes import Array, convert, is_float
from onnxce.errors import InputError, brief
from onnxce.findings import note, stop
from onnxce.graph.builder import fixed
from onnxce.graph.classical import class_labels, spaced_categories
from onnxce.graph.quantised import input_grids
from onnxce.graph.signature import TensorSpec, axis_first, batch_axis, input_specs, logits_batch_axis
from onnxce.loss import Shape

# Each is the number of tokens in a row, or a vector of their places. Only the last counts those in the cache too.
_OF_LENGTH = ("num_logits_to_keep", "logits_to_keep", "cache_position")
_JUST_OUTSIDE, _FAR_OUTSIDE = 1.1, 4  # As multiples of a quantised input's range. Calibration may clip outliers.
_POSITION_ROWS = 3
CACHE_SWITCH = "use_cache_branch"  # Of Optimum's merged decoder.

_KEYS_OR_VALUES = re.compile(r"past(_key_values|_key|_value)?[._]\d+")
# A convolution's or a recurrent layer's. Unlike keys and values, it does not grow.
_STATE = re.compile(r"past(?=.*[._]\d)[._](.*[._])?(conv|recurrent|ssm|state)s?([._]|$)")
_PREFIX = re.compile(r"^(past|present)(_key_values)?")


def data_inputs(specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """Without those of a language model that onnxce makes itself."""
    return {name: spec for name, spec in specs.items() if name not in (CACHE_SWITCH, *_OF_LENGTH) and not is_past(name)}


class Feeder:
    """Feeds all of a model's inputs but those that are `left_out`. Its `specs` have the batch first.

    `grids` are those of the quantised inputs, and `quantised` names the ones whose data is real numbers.
    """

    quantised: tuple[str, ...] = ()
    _are_real = False

    def __init__(
        self,
        model: ir.Model,
        folder: ModelFolder,
        logits: Shape | None,
        left_out: Collection[str],
        asked_axis: int | None,
        length: int | None,
    ) -> None:
        declared = input_specs(model.graph)
        self.specs = {name: spec for name, spec in declared.items() if name not in left_out}
        axes, logits_axis = _batch_axes(self.specs, logits, asked_axis), 0
        for name, axis in axes.items():
            shape = self.specs[name].shape or ()
            self.specs[name] = self.specs[name]._replace(shape=axis_first(shape, axis))
            if not has_position_rows(name, self.specs[name]):
                logits_axis = logits_batch_axis(logits, shape[axis], axis)
        self._data, self.grids = data_inputs(self.specs), input_grids(model)
        self._past = {name: empty_cache(name, spec, folder) for name, spec in self.specs.items() if is_past(name)}
        real = np.dtype(np.float32)  # The data of a quantised input may be real numbers.
        as_real = {name: spec._replace(dtype=real) for name, spec in self._data.items() if name in self.grids}
        self.own_classes = own = class_labels(model)
        self.signature = Signature(
            inputs=self._data | as_real,
            inputs_and_labels=tuple(data_inputs(declared)),
            logits=logits and axis_first(logits, logits_axis),
            batch_axes=axes,
            logits_batch_axis=logits_axis,
            classes=Classes.stated(own, "the model") if own else Classes.in_metadata(model.metadata_props),
            spellings=spaced_categories(model),
            folder=folder,
        )
        if length is not None:
            self.signature = self.signature.at_length(length)

    @property
    def takes_floats(self) -> bool:
        return not self.grids and any(is_float(spec.dtype) for spec in self._data.values())

    def settled(self, first: Batch, are_real: bool, index: int | None = None) -> "Feeder":
        """A copy that has told each quantised input's own integers from real numbers, by the data's first batch.

        `are_real` says that a float model reads the same data.
        """
        feeder = copy(self)
        feeder._are_real = are_real
        for name in (name for name in self.grids if name in self._data):
            dtype = self._data[name].dtype
            if are_real or not self._are_own_integers(name, first.inputs[name]):
                feeder.quantised += (name,)
                taken = f"quantised to {dtype}, by that input's own scale and zero point"
            else:
                taken = f"taken as that input's own {dtype} values"
            note("quantised_input", f"the data of {name!r} is {taken}", index)
        return feeder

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
            found = f"the data of {name!r} may be real numbers or that input's own {dtype} values"
            stop("quantised_input", f"{found}; save its own values as {dtype}, or give the float model as --baseline")
        return bool(reach >= _FAR_OUTSIDE)

    def inputs(self, batch: Batch) -> dict[str, Array]:
        inputs = {}
        for name, spec in self._data.items():
            values = batch.inputs[name]
            if name in self.quantised and (self._are_real or values.dtype != spec.dtype):
                limits = np.iinfo(spec.dtype)
                values = self.grids[name].steps(values).clip(limits.min, limits.max)
            if values.ndim == 2 and spec.shape and has_position_rows(name, spec):
                values = np.repeat(values[:, None], fixed(spec.shape[1]) or _POSITION_ROWS, axis=1)
            deployed = spec._replace(shape=self.signature.inputs[name].shape)
            inputs[name] = fitted(name, values, deployed, int(batch.rows[0]))
        for name, shape in self._past.items():
            if batch.past is None:
                sizes = [len(batch) if size is None else size for size in shape]
                inputs[name] = np.zeros(sizes, self.specs[name].dtype)
            else:
                past = batch.past.arrays[name]
                inputs[name] = past if len(batch) == 1 else np.repeat(past, len(batch), shape.index(None))
        if CACHE_SWITCH in self.specs:
            inputs[CACHE_SWITCH] = np.full(1, batch.past is not None, self.specs[CACHE_SWITCH].dtype)
        return inputs | {name: self._of_length(name, batch) for name in _OF_LENGTH if name in self.specs}

    def inputs_as_declared(self, batch: Batch) -> dict[str, Array]:
        """With the batch on the axis where the model's file has it."""
        inputs = self.inputs(batch)
        return inputs | {name: np.moveaxis(inputs[name], 0, axis) for name, axis in self.signature.batch_axes.items()}

    def _of_length(self, name: str, batch: Batch) -> Array:
        dtype, shape = self.specs[name]
        if batch.with_role("tokens") is None or batch.tokens.ndim != 2:
            raise InputError(f"the model's input {name!r} cannot be made, since it takes no rows of input_ids")
        length = batch.tokens.shape[1]
        if name == "cache_position":
            before = 0 if batch.past is None else batch.past.length
            return np.arange(before, before + length, dtype=dtype)
        if shape and fixed(shape[0]) != 1:
            return np.arange(length, dtype=dtype)
        return np.full([1] * len(shape or ()), length, dtype)


def fitted(name: str, values: Array, spec: TensorSpec, first_row: int = 0) -> Array:
    if not spec.fits(values.shape):
        raise InputError(f"a batch of {name!r} has shape {values.shape}, but the model takes {spec.shape}")
    return convert(name, values, spec.dtype, first_row)


def _batch_axes(specs: Mapping[str, TensorSpec], logits: Shape | None, asked: int | None) -> dict[str, int]:
    """Of the inputs whose batch is not first."""
    shapes = {name: spec.shape for name, spec in data_inputs(specs).items()}
    axes = {name: axis for name, shape in shapes.items() if (axis := batch_axis(shape, logits, asked))}
    if asked and asked not in axes.values():
        raise InputError(f"batch_axis is {asked}, but no input can have its batch there: {brief(shapes)}")
    rows_first = (name for name, shape in shapes.items() if shape and has_position_rows(name, specs[name]))
    return axes | {name: 1 for name in rows_first if (shapes[name] or ())[0] in (_POSITION_ROWS, _POSITION_ROWS + 1)}


def is_past(name: str) -> bool:
    return bool(_KEYS_OR_VALUES.match(name) or _STATE.match(name))


def let_cache_grow(model: ir.Model) -> None:
    """onnxruntime-genai gives Gemma's sliding windows a ring buffer, which cannot be empty. It only saves memory."""
    for node in model.graph:
        if node.op_type == "GroupQueryAttention":
            node.attributes.pop("sliding_window_cache", None)


def presents_of(inputs: Iterable[str], outputs: Iterable[str]) -> dict[str, str]:
    """The output that each input of the cache is next to be given, or nothing unless all have one."""
    by_ending = {_PREFIX.sub("", name): name for name in outputs if name.startswith("present")}
    endings = {name: _PREFIX.sub("", name) for name in inputs if is_past(name)}
    is_whole = by_ending.keys() >= {*endings.values()}
    return {name: by_ending[ending] for name, ending in endings.items()} if is_whole else {}


def empty_cache(name: str, spec: TensorSpec, folder: ModelFolder) -> tuple[int | None, ...]:
    """The shape of this input's zeros before the first token, with None for the batch."""
    shape, is_state = spec.shape or (), _STATE.match(name) is not None
    if not (2 if is_state else 3) <= len(shape) <= 5:
        raise InputError(f"cannot make an empty cache for the input {name!r} of shape {spec.shape}")
    sizes: dict[int, int | None] = {0: None}
    if not is_state:
        sizes = {0: 2, 1: None} if len(shape) == 5 else sizes  # GPT-2's old form has keys and values in front.
        named = (axis for axis in range(len(sizes), len(shape)) if re.search("past|seq", str(shape[axis]).lower()))
        sizes[length := next(named, len(shape) - 2)] = 0
        if fixed(shape[length]):
            raise InputError(
                f"the input {name!r} has a fixed cache length of {shape[length]}, so the model cannot begin a text "
                "with an empty cache; export it with a cache of any length, or with none"
            )
    others, folder = [axis for axis in range(len(shape)) if axis not in sizes], folder.and_above()
    is_attention = len(others) == 2 and not is_state
    stated = {"number of heads": folder.heads, "head size": folder.head_size} if is_attention else {}
    for axis, what in zip_longest(others, stated):
        sizes[axis] = fixed(shape[axis]) or (stated[what]() if what else folder.size(str(shape[axis])))
        if sizes[axis] is None:
            found = f"the input {name!r} has shape {spec.shape}, and no genai_config.json or config.json"
            raise InputError(f"{found} beside the model gives its {what or f'size {shape[axis]!r}'}")
    return tuple(sizes[axis] for axis in range(len(shape)))
