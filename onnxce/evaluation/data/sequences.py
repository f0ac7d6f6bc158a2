"""Rows of different lengths, padded for each batch, and the inputs that follow from token ids."""

from collections.abc import Iterable, Mapping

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


def roles_of(specs: Mapping[str, TensorSpec]) -> dict[str, str]:
    """Of the inputs that have one. If none is named as the tokens, a lone unknown input of integers holds them."""
    roles = {name: ROLES[name.lower()] for name in specs if name.lower() in ROLES}
    unknown = [name for name in specs if name not in roles]
    if "tokens" not in roles.values() and len(unknown) == 1 and specs[unknown[0]].dtype.kind in "iu":
        roles[unknown[0]] = "tokens"
    return roles


def has_decoder(inputs: Iterable[str]) -> bool:
    """Whether the tokens are an encoder's, and the labels belong to a decoder."""
    return any(name.lower().startswith("decoder") for name in inputs)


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


def positions_of(mask: Array, side: SideFiles) -> Array:
    """Counted over the tokens, so that padding on the left does not move them."""
    return np.asarray(np.maximum(np.cumsum(mask != 0, axis=1) - 1, 0) + side.first_position)
