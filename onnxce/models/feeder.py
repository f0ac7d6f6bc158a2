"""Turning a batch into the inputs that one model takes."""

from collections.abc import Collection, Mapping
from copy import copy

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
from onnxce.graph.spans import IS_TOKEN, which_are_tokens
from onnxce.loss import Shape
from onnxce.models.cache import Cache, is_of_cache

# Each is the number of tokens in a row, or a vector of their places. Only the last counts those in the cache too.
_OF_LENGTH = ("num_logits_to_keep", "logits_to_keep", "cache_position")
_JUST_OUTSIDE, _FAR_OUTSIDE = 1.1, 4  # As multiples of a quantised input's range. Calibration may clip outliers.
_POSITION_ROWS = 3


def data_inputs(specs: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """Without those of a language model that onnxce makes itself."""
    return {name: spec for name, spec in specs.items() if name not in (*_OF_LENGTH, IS_TOKEN) and not is_of_cache(name)}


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
        self._data = data_inputs(self.specs)
        self.cache = cache = Cache(model, self.specs, self._data, folder)
        if cache.is_stepped:  # The data has rows of any length, of which the model gets a step at a time.
            rows = {name: spec for name, spec in self._data.items() if name != cache.mask}
            self._data = {name: _of_any_length(spec, cache.takes_one_row) for name, spec in rows.items()}
        self.grids = {name: grid for name, grid in input_grids(model).items() if name in self._data}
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
            most_tokens=cache.most_tokens,
            has_spans=IS_TOKEN in self.specs,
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
        for name in self.grids:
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
        """Of one run. For a model that reads in steps, a batch that is not one of them stands for its first."""
        if self.cache.is_stepped and batch.past is None:
            batch = self.cache.first_step(batch)
        inputs = self.cache.inputs(batch)
        for name, spec in self._data.items():
            values = batch.inputs[name]
            if name in self.quantised and (self._are_real or values.dtype != spec.dtype):
                limits = np.iinfo(spec.dtype)
                values = self.grids[name].steps(values).clip(limits.min, limits.max)
            if values.ndim == 2 and spec.shape and has_position_rows(name, spec):
                values = np.repeat(values[:, None], fixed(spec.shape[1]) or _POSITION_ROWS, axis=1)
            deployed = spec if self.cache.is_stepped else spec._replace(shape=self.signature.inputs[name].shape)
            inputs[name] = fitted(name, values, deployed, int(batch.rows[0]))
        if IS_TOKEN in self.specs:
            inputs[IS_TOKEN] = which_are_tokens(batch.is_token).astype(self.specs[IS_TOKEN].dtype)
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


def _of_any_length(spec: TensorSpec, takes_one_row: bool) -> TensorSpec:
    rows, *inner, _ = spec.shape if spec.shape and len(spec.shape) > 1 else (None, None)
    return spec._replace(shape=(1 if takes_one_row else rows, *inner, None))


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
