"""A language model's cache: the inputs that hold earlier tokens' keys, values and states, and their outputs."""

import re
from collections.abc import Iterable
from itertools import zip_longest

import onnx_ir as ir

from onnxce.data.model_folder import ModelFolder
from onnxce.errors import InputError
from onnxce.graph.builder import fixed
from onnxce.graph.signature import TensorSpec

CACHE_SWITCH = "use_cache_branch"  # Of Optimum's merged decoder.

_KEYS_OR_VALUES = re.compile(r"past(_key_values|_key|_value)?[._]\d+")
# A convolution's or a recurrent layer's. Unlike keys and values, it does not grow.
_STATE = re.compile(r"past(?=.*[._]\d)[._](.*[._])?(conv|recurrent|ssm|state)s?([._]|$)")
_PREFIX = re.compile(r"^(past|present)(_key_values)?")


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
    return (
        {name: by_ending[ending] for name, ending in endings.items()} if by_ending.keys() >= {*endings.values()} else {}
    )


def empty_cache(name: str, spec: TensorSpec, notes: ModelFolder) -> tuple[int | None, ...]:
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
    others, notes = [axis for axis in range(len(shape)) if axis not in sizes], notes.and_above()
    stated = {"number of heads": notes.heads, "head size": notes.head_size} if len(others) == 2 and not is_state else {}
    for axis, what in zip_longest(others, stated):
        sizes[axis] = fixed(shape[axis]) or (stated[what]() if what else notes.size(str(shape[axis])))
        if sizes[axis] is None:
            raise InputError(
                f"the input {name!r} has shape {spec.shape}, and no genai_config.json or config.json "
                f"beside the model gives its {what or f'size {shape[axis]!r}'}"
            )
    return tuple(sizes[axis] for axis in range(len(shape)))
