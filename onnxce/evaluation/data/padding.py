"""Telling a row's tokens from the padding that it was saved with, where no mask says which is which."""

from collections.abc import Sequence

import numpy as np

from onnxce.dtypes import Array
from onnxce.evaluation.data.batches import NOTE
from onnxce.evaluation.data.side_files import SideFiles

TELLING_ROWS = 64

_SUSPECT_ZEROS, _SUSPECT_RUN = 3, 5
_REMEDY = "if that is padding, add an attention_mask, or a pad_token_id in config.json, or give --pad-id"


def unpadded(
    row: Array, side: SideFiles, findings: dict[str, str], is_masked: bool = False, keeps_end: bool = False
) -> slice:
    """Of a language model's tokens. Where the pad token is an ordinary one too, a mask that kept it is believed."""
    start, stop, pad = 0, len(row), None if is_masked and side.pad_is_a_token_too else side.pad_id
    if pad is not None:
        stop -= 0 if keeps_end else _run_of(pad, row[::-1])
        start = _run_of(pad, row[:stop])
    if start == 1 and side.pad_is_a_token_too:
        start = 0
        findings[f"{NOTE}opening"] = (
            f"a single token {pad} that begins a row is taken as text, unless --pad-id names it"
        )
    elif start and side.pad_is_a_token_too:
        findings["opening run"] = (
            f"rows begin with runs of token {pad}, which are taken as padding, but a single one is taken as the "
            f"start of a text; add an attention_mask, or give --pad-id {pad} if every one is padding"
        )
    if stop - start < len(row):
        findings[f"{NOTE}padding"] = f"the pad token, {pad}, does not count at the ends of a row"
    if stop < len(row) and side.pad_is_a_token_too:
        findings[f"{NOTE}closing"] = f"token {pad} also ends texts; to score it there, add an attention_mask"
    return slice(start, stop)


def ends_are_text(rows: Sequence[Array], side: SideFiles, are_ignored: Sequence[Array] = ()) -> bool:
    """Whether a pad token that closes a row is that text's EOS, by a file's first rows and which labels are ignored.

    It is if the rows were never padded, or if the labels mark the padding themselves.
    """
    is_padded = [_run_of(side.pad_id or 0, row[::-1]) > 1 for row in rows]
    is_marked = any(padded and ignored[-2:].all() for padded, ignored in zip(is_padded, are_ignored, strict=False))
    return side.pad_is_a_token_too and (is_marked or (len(set(map(len, rows))) > 1 and not any(is_padded)))


def doubt_runs(read: Array, counted: Array, findings: dict[str, str]) -> None:
    """Of a row's tokens. Those at its start matter even if they are only read."""
    for end, run in (("end in", counted[-_SUSPECT_RUN:]), ("begin with", read[:_SUSPECT_RUN])):
        if len(run) == _SUSPECT_RUN and (run == run[0]).all():
            doubt = f"rows {end} a long run of token {run[0]}, which is taken as text; {_REMEDY} {run[0]}"
            findings.setdefault("padding", doubt)


def _run_of(token: int, row: Array) -> int:
    return int(np.argmax(np.append(row != token, True)))


def trimmed_mask(
    tokens: Array, mask: Array, side: SideFiles, findings: dict[str, str], is_masked: bool, keeps_end: bool
) -> Array:
    """`mask` without the padding at the ends of each row."""
    kept = np.zeros(tokens.shape, bool)
    for example, places in enumerate(map(np.flatnonzero, mask)):
        kept[example, places[unpadded(tokens[example, places], side, findings, is_masked, keeps_end)]] = True
    return kept


def mask_without_pad(tokens: Array, mask: Array, side: SideFiles, findings: dict[str, str]) -> Array:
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


def is_additive(masks: Sequence[Array]) -> bool:
    """Whether they keep a token with 0. It takes several rows to tell, since one may be empty."""
    values = np.concatenate([np.zeros(0, bool), *(each.ravel() for each in masks if each.size)])
    return bool(values.min(initial=0) < 0 or (values.dtype.kind not in "iub" and not values.any()))
