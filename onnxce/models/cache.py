"""A language model's cache: how it starts, and how it carries a row on through a model that reads it in steps."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain, zip_longest

import numpy as np
import onnx_ir as ir

from onnxce.data.batch import Batch, Past
from onnxce.data.collate import roles_of, with_role
from onnxce.data.model_folder import ModelFolder
from onnxce.dtypes import Array, is_float
from onnxce.errors import InputError
from onnxce.graph.builder import fed_inputs, fixed, shape_of
from onnxce.graph.quantised import input_grids
from onnxce.graph.signature import TensorSpec
from onnxce.graph.stages import stage_of

CACHE_SWITCH = "use_cache_branch"  # Of Optimum's merged decoder.
LAST_SLOT, SLOTS = (
    "past_seq_len",
    "total_seq_len",
)  # Olive's: the index of the step's last slot, and the cache's length.
_ROTATIONS = {"position_ids_cos": np.cos, "position_ids_sin": np.sin}  # AI Hub's.
_MASKED = -1e4  # It stays finite in float16.
_ODD_STEPS = 8

_KEYS_OR_VALUES = re.compile(r"past(_key_values|_keys?|_values?)?[._]\d+")
# A convolution's or a recurrent layer's. Unlike keys and values, it does not grow.
_STATE = re.compile(r"past(?=.*[._]\d)[._](.*[._])?(conv|recurrent|ssm|state)s?([._]|$)")
_AFFIXES = re.compile(r"^(past|present)(_key_values)?|_(in|out)$")


def is_of_cache(name: str) -> bool:
    """Whether this input holds the cache, or says how to use it."""
    return _is_past(name) or name in (CACHE_SWITCH, LAST_SLOT, SLOTS, *_ROTATIONS)


def _is_past(name: str) -> bool:
    return bool(_KEYS_OR_VALUES.match(name) or _STATE.match(name))


def let_cache_grow(model: ir.Model) -> None:
    """onnxruntime-genai gives Gemma's sliding windows a ring buffer, which cannot be empty. It only saves memory."""
    for node in model.graph:
        if node.op_type == "GroupQueryAttention":
            node.attributes.pop("sliding_window_cache", None)


class Cache:
    """Makes the inputs that hold the cache. `presents` has the output that each is next to be given, if all have one.

    Most caches start empty, and the model reads a whole row at once. Another model `is_stepped`: it reads `width`
    tokens at a time, or its cache has a set number of slots. It fills those from the left, or else `slides` its
    entries in from the right. A row then has `most_tokens`, and the model's mask is made here too.
    """

    def __init__(
        self, model: ir.Model, specs: Mapping[str, TensorSpec], data: Mapping[str, TensorSpec], folder: ModelFolder
    ) -> None:
        self._specs, self._grids, roles = specs, input_grids(model), roles_of(data)
        pasts = {str(value.name): value for value in fed_inputs(model.graph) if _is_past(str(value.name))}
        outputs = _presents(pasts, model)
        self.presents = {name: str(value.name) for name, value in outputs.items()}
        tokens, self.mask = with_role(roles, "tokens"), with_role(roles, "mask")
        self.width, self._mask_length = (_last_size(specs[name]) if name else None for name in (tokens, self.mask))
        likely = (self._mask_length, (self._mask_length or 0) - (self.width or 0))
        # Of the keys and values:
        self._axes = {
            name: _length_axis(name, specs[name], outputs.get(name), likely) for name in pasts if not _STATE.match(name)
        }
        self._shapes = {name: _shape(name, specs[name], self._axes.get(name), folder) for name in pasts}
        length = min((self._shapes[name][axis] or 0 for name, axis in self._axes.items()), default=0)
        has_long_mask = bool(self._axes and self.width and (self._mask_length or 0) > self.width)
        self.grows = not (length or has_long_mask or LAST_SLOT in specs)
        is_in_steps = self.width == 1 or (self.width is not None and stage_of(model) is not None)
        self.is_stepped = tokens is not None and (not self.grows or (is_in_steps and bool(self.presents)))

        readers = {name: {node.op_type for node in pasts[name].consumers()} for name in self._axes}
        attending = [name for name in self._axes if readers[name] == {"GroupQueryAttention"}]
        is_joined = any(each & {"Concat", "Slice"} for each in readers.values())
        self._slides = self.grows or is_joined or 0 < length < (self._mask_length or 0)
        if self._slides and length and self._mask_length and not self.width:
            self.width = fixed(self._mask_length - length)
        self._is_attention = bool(attending)
        # That operator may write its new entries into the very buffer that it reads.
        self.in_place = {self.presents[name]: name for name in attending if name in self.presents and not self._slides}
        self.most_tokens = self._room(length, folder) if self.is_stepped else None
        rotations = [specs[name] for name in _ROTATIONS if name in specs]
        self.frequencies = _frequencies(rotations[0], folder) if rotations else np.zeros(0)

    def _room(self, length: int, folder: ModelFolder) -> int | None:
        """In whole steps. `length` is the cache's, or 0 if that is open."""
        if self.width and not self.presents:
            return self.width
        step = self.width or 1
        slots = self._mask_length or (length and length + step * self._slides) or folder.size("context_length")
        return slots and slots // step * step

    @property
    def takes_one_row(self) -> bool:
        """GroupQueryAttention goes on from a cache with several tokens only in a batch of one."""
        return self.is_stepped and self._is_attention and self.width != 1

    def has_room(self, tokens: int) -> bool:
        """For a row that goes on from any point, whose last step is then padded."""
        return tokens + (self.width or 1) - 1 <= (self.most_tokens or math.inf)

    def _empty(self, examples: int, is_odd: bool = False) -> Past:
        arrays = {}
        for name, shape in self._shapes.items():
            sizes = [examples if size is None else size for size in shape]
            arrays[name] = np.full(sizes, self._filler(name, is_odd), self._specs[name].dtype)
        return Past(arrays, 0)

    def _filler(self, name: str, is_odd: bool) -> int:
        """What stands for zero; or, for a check, a value in the empty slots that would show if it were read."""
        dtype = self._specs[name].dtype
        zero = np.iinfo(dtype).max // 2 + 1 if dtype.kind == "u" else 0
        return zero + (1 if is_float(dtype) else _ODD_STEPS) * (is_odd and name in self._axes)

    def inputs(self, batch: Batch) -> dict[str, Array]:
        past = batch.past or self._empty(len(batch))
        inputs = {name: self._for_each(name, array, len(batch)) for name, array in past.arrays.items()}
        if CACHE_SWITCH in self._specs:
            inputs[CACHE_SWITCH] = np.full(1, batch.past is not None)
        if self.is_stepped:
            inputs |= self._of_step(past, *batch.tokens.shape)
        elif odd := self._specs.keys() & {LAST_SLOT, SLOTS, *_ROTATIONS}:
            raise InputError(f"the model's input {min(odd)!r} cannot be made, since it has no cache of fixed length")
        return {name: array.astype(self._specs[name].dtype, copy=False) for name, array in inputs.items()}

    def _for_each(self, name: str, array: Array, examples: int) -> Array:
        """Several rows may go on from one example's cache."""
        axis = self._shapes[name].index(None) if None in self._shapes[name] else None
        return array if axis is None or array.shape[axis] == examples else np.repeat(array, examples, axis)

    def _of_step(self, past: Past, examples: int, width: int) -> dict[str, Array]:
        end, inputs = past.length + width, {}
        slots = max((past.arrays[name].shape[axis] for name, axis in self._axes.items()), default=past.length)
        for name, size in (LAST_SLOT, end - 1), (SLOTS, slots):
            if name in self._specs:
                inputs[name] = np.full([fixed(each) or examples for each in self._specs[name].shape or ()], size)
        for name in self._specs.keys() & _ROTATIONS:
            angles = np.outer(np.arange(past.length, end), self.frequencies)
            inputs[name] = np.tile(self._as_taken(name, _ROTATIONS[name](angles)), (examples, 1, 1, 1))
        if self.mask is not None:
            dtype, shape = self._specs[self.mask]
            length = self._mask_length or slots + width * self._slides
            # The number, in its row, of the token that each slot holds.
            held = np.arange(length) - (length - end) * self._slides
            is_seen = (held >= 0) & (held <= np.arange(past.length, end)[:, None])
            if len(shape or ()) <= 2:
                inputs[self.mask] = np.tile(is_seen[-1], (examples, 1))
            else:
                is_additive = is_float(dtype) or dtype.kind == "u" or self.mask in self._grids
                causal = self._as_taken(self.mask, np.where(is_seen, 0, _MASKED)) if is_additive else is_seen
                inputs[self.mask] = np.tile(causal, (examples, *[1] * (len(shape or ()) - 1)))
        return inputs

    def _as_taken(self, name: str, real: Array) -> Array:
        if is_float(dtype := self._specs[name].dtype):
            return real
        if name not in self._grids:
            found = f"the input {name!r} takes {dtype}, and the model does not show its scale"
            raise InputError(f"{found}; give its onnxruntime-genai folder, which has a stage that quantises it")
        return self._grids[name].steps(real).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)

    def first_step(self, batch: Batch) -> Batch:
        width = self.width or batch.tokens.shape[1]
        return replace(_step(batch, 0, width), past=self._opened(batch, len(batch), width))

    def drive(self, batch: Batch, examples: int, run: Callable[[Batch, range], Mapping[str, Array]]) -> Past:
        """Give `run` each step, and the places in the rows that it stands for. `run` returns the presents.

        Steps go as far as the rows have tokens. The last is padded on the right, which a causal model cannot see.
        """
        if (np.diff(batch.is_token, axis=1, prepend=False).sum(axis=1) > 2).any():
            raise InputError("the mask leaves out tokens inside a row, which a model that reads in steps cannot do")
        length = batch.tokens.shape[1]
        end = int(np.flatnonzero(batch.is_token.any(axis=0)).max(initial=0)) + 1
        width, can_go_back = self.width or length, len(self._axes) == len(self._shapes) and bool(self.presents)
        starts = [0, *range(min((can_go_back and batch.first_step) or width, width), end, width)]
        stops = [*starts[1:], end]
        widths = [self.width or stop - start for start, stop in zip(starts, [*starts[1:], length], strict=True)]
        past = self._opened(batch, examples, starts[-1] + widths[-1])
        for places, width in zip(map(range, starts, stops), widths, strict=True):
            outputs = run(replace(_step(batch, places.start, width), past=past), places)
            presents = {name: outputs[output] for name, output in self.presents.items()}
            arrays = {name: self._next(name, past, each, width, len(places)) for name, each in presents.items()}
            past = past._replace(arrays=arrays, length=past.length + len(places))
        return past

    def _opened(self, batch: Batch, examples: int, tokens: int) -> Past:
        """A copy of the cache that the batch goes on from. If the model leaves its length open, that is set here."""
        width, is_odd = self.width or 1, batch.first_step is not None
        past = batch.past or self._empty(examples, is_odd)
        if past.length + tokens > (self.most_tokens or math.inf):
            found = f"a row of {past.length + tokens:,} tokens, with its padding, does not fit in the model's cache"
            raise InputError(f"{found}, which holds {self.most_tokens:,}")
        # By the padded row, so that a device compiles for one length.
        slots = max(math.ceil((past.length + batch.tokens.shape[1]) / width) * width, past.length + tokens)
        slots = (self._mask_length or slots) - width * self._slides
        arrays = {name: np.array(self._for_each(name, array, examples)) for name, array in past.arrays.items()}
        for name, axis in self._axes.items():
            if not (self.grows or self._shapes[name][axis]) and (missing := slots - arrays[name].shape[axis]) > 0:
                sides = [(0, 0)] * axis + [(missing, 0) if self._slides else (0, missing)]
                sides += [(0, 0)] * (arrays[name].ndim - len(sides))
                arrays[name] = np.pad(arrays[name], sides, constant_values=self._filler(name, is_odd))
        return past._replace(arrays=arrays)

    def _next(self, name: str, past: Past, present: Array, width: int, tokens: int) -> Array:
        """A sliding cache's present has the step's entries last, with the older ones or without."""
        if name not in self._axes or not self._slides:
            return present
        axis, old = self._axes[name], past.arrays[name]
        both = np.concatenate([old.swapaxes(0, axis), present.swapaxes(0, axis)[-width:][:tokens]])
        return np.ascontiguousarray(both[0 if self.grows else len(both) - old.shape[axis] :].swapaxes(0, axis))


def _step(batch: Batch, start: int, width: int) -> Batch:
    first_token = None if batch.first_token is None else batch.first_token + start
    return replace(batch.cut(padded_places(start, width, batch)), first_token=first_token)


def padded_places(start: int, width: int, batch: Batch) -> Array:
    """Beyond the rows, their last place is repeated."""
    return np.arange(start, start + width).clip(max=batch.tokens.shape[1] - 1)


def _last_size(spec: TensorSpec) -> int | None:
    return fixed(spec.shape[-1]) if spec.shape else None


def _presents(pasts: Mapping[str, ir.Value], model: ir.Model) -> dict[str, ir.Value]:
    outputs = (value for value in model.graph.outputs if str(value.name).startswith(("present", "past")))
    by_layer = {_AFFIXES.sub("", str(value.name)): value for value in outputs}
    layers = {name: _AFFIXES.sub("", name) for name in pasts}
    return {name: by_layer[layer] for name, layer in layers.items()} if by_layer.keys() >= {*layers.values()} else {}


def _length_axis(name: str, spec: TensorSpec, present: ir.Value | None, likely: tuple[int | None, ...]) -> int:
    """It is usually the last but one. AI Hub's keys have it last, which shows in their sizes."""
    shape = spec.shape or ()
    if not 3 <= len(shape) <= 5:
        raise InputError(f"cannot make an empty cache for the input {name!r} of shape {spec.shape}")
    usual, axes = len(shape) - 2, range(1 + (len(shape) == 5), len(shape))
    named = (axis for axis in axes if re.search("past|seq", str(shape[axis]).lower()))
    if not fixed(shape[usual]):
        return next(named, usual)
    after = shape_of(present) if present is not None and len(present.shape or ()) == len(shape) else shape
    changed = (axis for axis in axes if fixed(shape[axis]) and fixed(after[axis]) not in (None, shape[axis]))
    as_mask = (axis for axis in (usual, *axes) if fixed(shape[axis]) and shape[axis] in likely)
    return next(chain(named, changed, as_mask), usual)


def _shape(name: str, spec: TensorSpec, length: int | None, folder: ModelFolder) -> tuple[int | None, ...]:
    """Before the first token, with None for the batch. `length` is the axis of that, which a state lacks."""
    shape = spec.shape or ()
    if not 2 <= len(shape) <= 5:
        raise InputError(f"cannot make an empty cache for the input {name!r} of shape {spec.shape}")
    sizes: dict[int, int | None] = {0: fixed(shape[0])}
    if length is not None:
        if len(shape) == 5:  # GPT-2's old form has keys and values in front.
            sizes = {0: 2, 1: fixed(shape[1])}
        sizes[length] = fixed(shape[length]) or 0
    others, folder = [axis for axis in range(len(shape)) if axis not in sizes], folder.and_above()
    is_attention = len(others) == 2 and length is not None
    stated = {"number of heads": folder.heads, "head size": folder.head_size} if is_attention else {}
    for axis, what in zip_longest(others, stated):
        sizes[axis] = fixed(shape[axis]) or (stated[what]() if what else folder.size(str(shape[axis])))
        if sizes[axis] is None:
            found = f"the input {name!r} has shape {spec.shape}, and no genai_config.json or config.json"
            raise InputError(f"{found} beside the model gives its {what or f'size {shape[axis]!r}'}")
    return tuple(sizes[axis] for axis in range(len(shape)))


def _frequencies(spec: TensorSpec, folder: ModelFolder) -> Array:
    """Of plain rotary embeddings. A scaled kind has a formula of its own, which a bundle has in its first stage."""
    settings = folder.find("rope_scaling", "rope_parameters") or {}
    base, pairs = settings.get("rope_theta") or folder.find("rope_theta"), _last_size(spec)
    is_plain = settings.get("rope_type", settings.get("type", "default")) == "default"
    if not (base and pairs and is_plain and 2 * pairs == folder.head_size()):
        needs = "needs a config.json with the head size and rope_theta, and with no rope scaling"
        raise InputError(f"making position_ids_cos of shape {spec.shape} {needs}; or give its onnxruntime-genai folder")
    return np.asarray(float(base) ** (-np.arange(pairs) / pairs))
