"""From rows of any length to a model's inputs. Tables, texts and windows are all padded, masked and shifted here."""

from collections.abc import Mapping, Sequence

import numpy as np

from onnxce.dtypes import Array
from onnxce.graph.signature import TensorSpec

# What an input holds. Token types are "zeros" unless a tokenizer gives them.
ROLES = {
    "input_ids": "tokens",
    "attention_mask": "mask",
    "input_mask": "mask",
    "position_ids": "positions",
    "token_type_ids": "zeros",
    "segment_ids": "zeros",
}
DECODER_TOKENS = "decoder_input_ids"  # Of an encoder-decoder model.


def roles_of(specs: Mapping[str, TensorSpec]) -> dict[str, str]:
    """What each input holds. If none is named as the tokens, a lone unknown input of integers holds them."""
    roles = {name: ROLES[name.lower()] for name in specs if name.lower() in ROLES}
    unknown = [name for name in specs if name not in roles]
    if "tokens" not in roles.values() and len(unknown) == 1 and specs[unknown[0]].dtype.kind in "iu":
        roles[unknown[0]] = "tokens"
    return roles


def has_position_rows(name: str, spec: TensorSpec) -> bool:
    """Whether it has a row of positions for each of time, height and width, as Qwen's do. For text they are equal."""
    return ROLES.get(name.lower()) == "positions" and len(spec.shape or ()) == 3


def with_role(roles: Mapping[str, str], role: str) -> str | None:
    """The first input that holds this, such as the tokens."""
    return next((name for name, its in roles.items() if its == role), None)


def lengths_of(rows: Array | Sequence[Array]) -> Array:
    return np.full(len(rows), rows.shape[1]) if isinstance(rows, np.ndarray) else np.array([len(row) for row in rows])


def pad(rows: Array | Sequence[Array], length: int, filler: int | None, is_left: bool = False) -> Array:
    """Without a `filler`, each row repeats its last value."""
    if is_left:
        return pad([row[::-1] for row in rows], length, filler)[:, ::-1]
    if isinstance(rows, np.ndarray) and rows.shape[1] == length:
        return rows
    dtype = np.result_type(*{row.dtype for row in rows}, np.min_scalar_type(filler) if filler else bool)
    padded = np.empty((len(rows), length, *rows[0].shape[1:]), dtype)
    for place, row in enumerate(rows):
        padded[place, : len(row)] = row
        padded[place, len(row) :] = row[-1] if filler is None else filler
    return padded


def mask_of(lengths: Array, length: int) -> Array:
    return np.asarray(np.arange(length) < lengths[:, None])


def token_inputs(roles: Mapping[str, str], tokens: Array, mask: Array, first_position: int) -> dict[str, Array]:
    """Each input by its role. A mask that is longer than the rows begins with the tokens in the model's cache."""
    # Counted over the tokens, so that padding on the left does not move them.
    positions = np.maximum(np.cumsum(mask, axis=1) - 1, 0)[:, -tokens.shape[1] :] + first_position
    by_role = {"tokens": tokens, "mask": mask.astype(np.int64), "positions": positions, "zeros": np.zeros_like(tokens)}
    return {name: by_role[role] for name, role in roles.items()}


def shifted(values: Array) -> Array:
    """The next place's value at each place along the last axis. The last place gets 0, or false."""
    return np.concatenate([values[..., 1:], np.zeros_like(values[..., :1])], axis=-1)
