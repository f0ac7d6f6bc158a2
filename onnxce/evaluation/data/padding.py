"""Telling a row's tokens from the padding that it was saved with, where no mask says which is which."""

import numpy as np

from onnxce.dtypes import Array
from onnxce.evaluation.data.batches import NOTE
from onnxce.evaluation.data.side_files import SideFiles

_SUSPECT_ZEROS, _SUSPECT_RUN = 3, 5
_REMEDY = "if that is padding, add an attention_mask, or a pad_token_id in config.json, or give --pad-id"


def unpadded(row: Array, side: SideFiles, findings: dict[str, str], is_masked: bool = False) -> slice:
    """Of a language model's tokens. Where the pad token is an ordinary one too, a mask that kept it is believed."""
    start, stop, pad = 0, len(row), None if is_masked and side.pad_is_a_token_too else side.pad_id
    if pad is not None:
        stop -= _run_of(pad, row[::-1])
        start = _run_of(pad, row[:stop])
    if start and side.pad_is_a_token_too:
        start *= start > 1
        if start:
            findings["opening run"] = (
                f"rows begin with runs of token {pad}, which are taken as padding, but a single one is taken as the "
                f"start of a text; add an attention_mask, or give --pad-id {pad} if every one is padding"
            )
    if stop - start < len(row):
        findings[f"{NOTE}padding"] = f"the pad token, {pad}, does not count at the ends of a row"
    return slice(start, stop)


def doubt_closing_run(counted: Array, findings: dict[str, str]) -> None:
    if len(counted) >= _SUSPECT_RUN and (counted[-_SUSPECT_RUN:] == (last := counted[-1])).all():
        findings.setdefault(
            "padding", f"rows end in a long run of token {last}, and all of it counts; {_REMEDY} {last}"
        )


def _run_of(token: int, row: Array) -> int:
    return int(np.argmax(np.append(row != token, True)))


def causal_mask(tokens: Array, mask: Array, side: SideFiles, findings: dict[str, str], is_masked: bool) -> Array:
    """`mask` without the padding at the ends of each row."""
    kept = np.zeros(tokens.shape, bool)
    for example, places in enumerate(map(np.flatnonzero, mask)):
        kept[example, places[unpadded(tokens[example, places], side, findings, is_masked)]] = True
    return kept


def encoder_mask(tokens: Array, mask: Array, side: SideFiles, findings: dict[str, str]) -> Array:
    """`mask` without the pad token."""
    if side.pad_id is None:
        ends = np.where(mask, tokens, 1)[:, -_SUSPECT_ZEROS:]
        if ends.shape[1] == _SUSPECT_ZEROS and not ends.any(axis=1).all():
            findings["padding"] = f"rows end in zeros, which count as tokens; {_REMEDY} 0"
        return mask
    is_token = mask & (tokens != side.pad_id)
    if side.pad_is_a_token_too:  # Only a run at the end can be padding.
        is_token = np.logical_or.accumulate(is_token[:, ::-1], axis=1)[:, ::-1]
    return np.asarray(is_token)


def kept_by(mask: Array) -> Array:
    """Where a mask keeps a token. An additive one does so with 0."""
    is_additive = mask.min(initial=0) < 0 or (mask.dtype.kind not in "iub" and not mask.any())
    return np.asarray(mask == 0 if is_additive else mask != 0)
