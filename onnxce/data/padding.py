"""Telling a row's tokens from the padding that it was saved with, where no mask says which is which."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from onnxce.data.assets import Assets
from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.findings import Finding, Findings

SAMPLE_ROWS = 64

_LEAST_RUN, _LONG_RUN = 2, 5
_NEARLY_ALL = 0.9
_REMEDY = "add an attention_mask, or a pad_token_id in config.json, or give --pad-id"


def unpadded(row: Array, assets: Assets, findings: Findings, is_masked: bool = False, keeps_end: bool = False) -> slice:
    """Of a language model's tokens. Where the pad token is an ordinary one too, a mask that kept it is believed."""
    start, stop, pad = 0, len(row), None if is_masked and assets.pad_is_a_token_too else assets.pad_id
    if pad is not None:
        stop -= 0 if keeps_end else _run_of(pad, row[::-1])
        start = _run_of(pad, row[:stop])
    if start == 1 and assets.pad_is_a_token_too:
        start = 0
        taken = f"a single token {pad} that begins a row is taken as text, unless --pad-id names it"
        findings.add("opening_token", "note", taken)
    elif start and assets.pad_is_a_token_too:
        findings.add("opening_run", "note", f"a run of token {pad} that begins a row is taken as padding")
    if findings.has("opening_token") and findings.has("opening_run"):  # Either all texts begin with it, or none does.
        found = f"rows begin with one token {pad} or with several, and it is both padding and the start of a text"
        remedy = f"add an attention_mask, or give --pad-id {pad} if every one is padding"
        findings.add("padding", "wrong", f"{found}; {remedy}")
    if stop - start < len(row):
        findings.add("pad_token", "note", f"the pad token, {pad}, does not count at the ends of a row")
    if stop < len(row) and assets.pad_is_a_token_too:
        findings.add("closing_run", "note", f"token {pad} also ends texts; to score it there, add an attention_mask")
    return slice(start, stop)


def ends_are_text(rows: Sequence[Array], assets: Assets, are_ignored: Sequence[Array] = ()) -> bool:
    """Whether a pad token that closes a row is that text's EOS, by a file's first rows and which labels are ignored.

    It is if the rows were never padded, or if the labels mark the padding themselves.
    """
    is_padded = [_run_of(assets.pad_id or 0, row[::-1]) > 1 for row in rows]
    is_marked = any(padded and ignored[-2:].all() for padded, ignored in zip(is_padded, are_ignored, strict=False))
    return assets.pad_is_a_token_too and (is_marked or (len(set(map(len, rows))) > 1 and not any(is_padded)))


def unnamed_padding(rows: Sequence[Array], at_ends: bool = True) -> Iterator[Finding]:
    """Runs of one token at an end of the rows, where it hardly occurs otherwise. Spaces and dots do, in any text.

    It is certain where such runs fill several rows up to one length. Without `at_ends`, only their starts matter.
    """
    rows = [row for row in rows if len(row) >= _LEAST_RUN]
    for end, step in {"end in": -1, "begin with": 1}.items() if at_ends else [("begin with", 1)]:
        turned = [row[::step] for row in rows]
        tokens = Counter(int(row[0]) for row in turned if row[0] == row[1])
        for token, _ in tokens.most_common(1):
            runs = np.array([_run_of(token, row) for row in turned])
            if runs.sum() < _NEARLY_ALL * sum(np.count_nonzero(row == token) for row in rows):
                continue
            padded = runs[runs >= _LEAST_RUN]
            fills_rows = len(padded) >= max(2, len(rows) / 4) and len(set(map(len, rows))) == 1
            found = f"rows {end} a run of token {token}, which hardly occurs elsewhere"
            if fills_rows and (runs.max() >= _LONG_RUN or len(set(runs)) > 1):
                yield Finding("padding", "wrong", f"{found}, so padding would count as text; {_REMEDY} {token}")
            elif runs.max() >= _LONG_RUN:
                yield Finding("padding", "warning", f"{found}; it counts as text; if it is padding, {_REMEDY} {token}")


def _run_of(token: int, row: Array) -> int:
    return int(np.argmax(np.append(row != token, True)))


def trimmed_mask(
    tokens: Array, mask: Array, assets: Assets, findings: Findings, is_masked: bool, keeps_end: bool
) -> Array:
    """`mask` without the padding at the ends of each row."""
    kept = np.zeros(tokens.shape, bool)
    for example, places in enumerate(map(np.flatnonzero, mask)):
        kept[example, places[unpadded(tokens[example, places], assets, findings, is_masked, keeps_end)]] = True
    return kept


def mask_without_pad(tokens: Array, mask: Array, assets: Assets) -> Array:
    """`mask` without the pad token."""
    if assets.pad_id is None:
        return mask
    is_token = mask & (tokens != assets.pad_id)
    if assets.pad_is_a_token_too:  # Only a run at the end can be padding.
        is_token = np.logical_or.accumulate(is_token[:, ::-1], axis=1)[:, ::-1]
    return np.asarray(is_token)


def kept_by_mask(mask: Array, is_additive: bool) -> Array:
    return np.asarray(mask == 0 if is_additive else mask > 0)


def is_additive(rows: Iterable[Array], earlier: bool | None = None) -> bool:
    """Whether a mask keeps a token with 0. A row of zeros may be empty or unpadded, so the first other row decides.

    `earlier` is the answer for an iterable's first batch.
    """
    kinds = set()
    for row in rows:
        if row.any():
            return bool(row.max() <= 0)
        kinds.add(row.dtype.kind if row.size else "")
    if earlier is None and "i" in kinds:
        found = "the mask is 0 everywhere, so either no token counts, or it is additive and all do"
        raise InputError(f"{found}; mark each token that counts with 1")
    return earlier or "f" in kinds
