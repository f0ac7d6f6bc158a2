"""Rows of different lengths, padded for each batch, and the inputs that follow from token ids."""

from collections.abc import Mapping

import numpy as np

from onnxce.dtypes import Array
from onnxce.evaluation.data.columns import Values
from onnxce.evaluation.data.side_files import SideFiles
from onnxce.graph.signature import TensorSpec

# What a model's inputs can be: "tokens", "mask", "positions", or "zeros" for token types.
ROLES = {
    "input_ids": "tokens",
    "attention_mask": "mask",
    "input_mask": "mask",
    "position_ids": "positions",
    "token_type_ids": "zeros",
    "segment_ids": "zeros",
}

_SUSPECT_RUN = 3


def roles_of(specs: Mapping[str, TensorSpec]) -> dict[str, str]:
    """Of the inputs that have one. If none is named as the tokens, a lone unknown input of integers holds them."""
    roles = {name: ROLES[name.lower()] for name in specs if name.lower() in ROLES}
    unknown = [name for name in specs if name not in roles]
    if "tokens" not in roles.values() and len(unknown) == 1 and specs[unknown[0]].dtype.kind in "iu":
        roles[unknown[0]] = "tokens"
    return roles


def lengths_of(values: Values) -> Array:
    return np.array([len(row) for row in values]) if isinstance(values, list) else np.full(len(values), values.shape[1])


def padded(values: Values, length: int, filler: int) -> Array:
    if not isinstance(values, list) and values.shape[1] == length:
        return values
    dtype = np.result_type(*{row.dtype for row in values}, np.min_scalar_type(filler))
    result = np.full((len(values), length, *values[0].shape[1:]), filler, dtype)
    for place, row in enumerate(values):
        result[place, : len(row)] = row
    return result


def mask_of(tokens: Array, lengths: Array | None, side: SideFiles, findings: dict[str, str]) -> Array:
    """Ones but for padding: ours, beyond `lengths`, and any that the data came with."""
    mask = np.arange(tokens.shape[1]) < (np.full(len(tokens), np.inf) if lengths is None else lengths)[:, None]
    if side.pad_id is None:
        ends = np.where(mask, tokens, 1)[:, -_SUSPECT_RUN:]
        if ends.shape[1] == _SUSPECT_RUN and not ends.any(axis=1).all():
            findings["padding"] = (
                "rows end in zeros, which count as tokens, since the data has no attention_mask; "
                "if they are padding, add one, or a config.json with pad_token_id beside the model"
            )
        return mask.astype(np.int64)
    is_token = mask & (tokens != side.pad_id)
    if side.pad_is_a_token_too:  # Only a run at the end can be padding.
        is_token = np.logical_or.accumulate(is_token[:, ::-1], axis=1)[:, ::-1]
    return np.asarray(is_token, np.int64)


def positions_of(mask: Array, side: SideFiles) -> Array:
    """Counted over the tokens, so that padding on the left does not move them."""
    return np.asarray(np.maximum(np.cumsum(mask != 0, axis=1) - 1, 0) + side.first_position)
