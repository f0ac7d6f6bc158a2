"""Nothing in a graph says how its cache is to be filled and masked, so the way that onnxce took is tried."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxce.checks.check import Check, tolerance_of
from onnxce.data.batch import Batch
from onnxce.findings import Finding
from onnxce.models.runner import Runner
from onnxce.models.scores import EXACT, Scores

_LEAST_TOKENS = 16
_BEYOND_ROUNDING = 4  # Times the tolerance. A quantised cache is coarser than the entries of the step in hand.


def _other_steps(scores: Sequence[Scores], runner: Runner) -> Iterator[Finding]:
    """A row must score the same when its steps begin at other tokens, and the empty slots hold other values."""
    stepped = [model for model in runner.models if model.cache.is_stepped]
    if not stepped:
        return
    row = scores[0].batch.take([int(scores[0].batch.is_token.sum(axis=1).argmax())])
    width = max(model.cache.width or 1 for model in stepped)
    first = (width if width > 1 else _LEAST_TOKENS) // 2
    rooms = (model.cache.most_tokens - width + min(first, width) for model in stepped if model.cache.most_tokens)
    count = min([max(width + first, _LEAST_TOKENS), *rooms])
    is_tried = row.is_token & (np.arange(row.tokens.shape[1]) < count)
    row = replace(row, mask=is_tried, valid=is_tried, labels=np.where(row.valid, row.labels, row.tokens))
    row = row.cut(slice(count)) if runner.takes_any_length else row
    usual, other = runner.score(row), runner.score(replace(row, first_step=first))
    for model in stepped:
        before, after = usual[model.index].loss, other[model.index].loss
        is_finite, tolerance = np.isfinite(before), tolerance_of(model, runner.is_on_cpu)
        moved = np.abs(after[is_finite] - before[is_finite]).sum() / (1 + (1 + before[is_finite]).sum())
        if moved <= tolerance:
            continue
        found = f"{model.name}'s loss is {before.mean():.4g} or {after.mean():.4g}, by where its steps begin"
        found += " and what the empty slots of its cache hold"
        if tolerance == EXACT or moved > _BEYOND_ROUNDING * tolerance:
            cause = "it has no mask for those, or lays out its cache in a way that onnxce does not know"
            yield model.finding("cache", "wrong", f"{found}; {cause}")
        else:
            yield model.finding("cache", "unverified", f"{found}; unless rounding is the cause, its cache is misread")


def _tokens_in(batch: Batch) -> int:
    is_by_token = batch.mask is not None and batch.mask.shape == batch.labels.shape
    return min(int(batch.is_token.sum(axis=1).max()), 2 * _LEAST_TOKENS) if is_by_token else 0


CACHE = Check(_other_steps, _tokens_in)
