"""Tokens cut into overlapping windows, in which each token is scored at most once."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from onnxce.data.batch import Batch, Past
from onnxce.data.collate import lengths_of, mask_of, pad, shifted, token_inputs
from onnxce.data.corpus import Corpus
from onnxce.data.spec import LabelSpec, WindowSpec
from onnxce.data.table import OpenTables
from onnxce.dtypes import Array

MAX_PADDING = 0.25  # As a part of a batch's tokens.
NEXT_TOKENS = LabelSpec(are_per_token=True, shift=True)


class Window(NamedTuple):
    """What the model reads, the token that is to follow at each place, and where that is scored."""

    tokens: Array
    labels: Array
    valid: Array
    row: int
    first_token: int
    continues: bool = False

    def cut(self, start: int, stop: int | None = None) -> "Window":
        tokens, labels, valid = (array[start:stop] for array in self[:3])
        return Window(tokens, labels, valid, self.row, self.first_token + start, self.continues)


def batch_of(windows: Sequence[Window], spec: WindowSpec, past: Past | None = None) -> Batch:
    """Padded on the right, which a causal model cannot see."""
    tokens, labels, valid, rows, first_tokens, continues = zip(*windows, strict=True)
    lengths = lengths_of(tokens)
    length = spec.padded_length or int(lengths.max())
    # After a cache, GroupQueryAttention takes the length of each row's past from the sum of its mask.
    mask = mask_of(lengths, length) if past is None else np.ones((len(windows), past.length + length), bool)
    return Batch(
        token_inputs(spec.roles, pad(tokens, length, None), mask, spec.first_position),
        pad(labels, length, 0),
        pad(valid, length, 0),
        np.array(rows),
        label_spec=NEXT_TOKENS,
        roles=spec.roles,
        mask=mask[:, -length:],
        past=past,
        first_token=np.array(first_tokens),
        continues=np.array(continues),
    )


def of_like_length(windows: Sequence[Window], most: int, most_tokens: float, padding: float) -> Iterator[list[Window]]:
    """Consecutive ones, as long as no more than the part `padding` need be added to them."""
    group: list[Window] = []
    longest = total = 0
    for window in windows:
        length = len(window.tokens)
        area = (len(group) + 1) * max(longest, length)
        if group and (len(group) == most or area > min(most_tokens, (1 + padding) * (total + length))):
            yield group
            group, longest, total = [], 0, 0
        group.append(window)
        longest, total = max(longest, length), total + length
    if group:
        yield group


class Windows:
    """Those of one file. Places in a sequence count its BOS token, if it gets one."""

    def __init__(self, spec: WindowSpec, corpus: Corpus) -> None:
        self._spec, self._corpus, self._lead = spec, corpus, int(spec.bos is not None)
        lengths = np.array(corpus.lengths, np.int64) + self._lead
        scored_from = np.maximum(np.array(corpus.first_scored, np.int64) + self._lead, 1)
        self.origins = np.zeros_like(lengths)
        if spec.has_prompts:  # One loses its start until its text fits in a window, or else keeps one overlap.
            fits = lengths - scored_from < spec.span
            overlap = max(spec.span - spec.stride, 1)
            self.origins = np.maximum(np.where(fits, lengths - spec.span, scored_from - overlap), 0)
        later = -(-np.maximum(lengths - self.origins - spec.span, 0) // spec.stride)
        self.counts = np.where(lengths > scored_from, 1 + later, 0)
        self._firsts = np.cumsum(self.counts) - self.counts

    def __len__(self) -> int:
        return int(self.counts.sum())

    def part(self, start: int, stop: int) -> partial[Iterator[Batch]]:
        """It carries its tokens, so that no worker needs the text or the tokenizer."""
        return partial(batches_of, [self._window(number) for number in range(start, stop)], self._spec)

    def _window(self, number: int) -> Window:
        spec, lead = self._spec, self._lead
        row = int(np.searchsorted(self._firsts, number, side="right")) - 1
        index = number - self._firsts[row]
        start = int(self.origins[row] + index * spec.stride)
        opens_with_bos = bool(lead and (spec.bos_each_window or not start))
        ids, is_scored = self._corpus.read(row, start + opens_with_bos - lead, start + spec.span - lead)
        if opens_with_bos:
            ids, is_scored = np.insert(ids, 0, spec.bos or 0), np.insert(is_scored, 0, False)
        valid = shifted(is_scored)
        if index:  # The window before has scored all that it held.
            valid[: max(spec.span - spec.stride - 1, 0)] = False
        first_token = start + 1 - lead + self._corpus.skipped[row]
        return Window(ids, shifted(ids), valid, row, first_token, bool(index) and spec.are_documents).cut(
            0, spec.context
        )


def batches_of(windows: Sequence[Window], spec: WindowSpec, size: int, _: OpenTables) -> Iterator[Batch]:
    """A text's last window goes in a batch of its own, so that nothing is padded unless that saves time."""
    if spec.padded_length is not None:
        groups = of_like_length(windows, size, np.inf, np.inf)
    elif spec.usual_length is None:
        groups = of_like_length(windows, size, np.inf, 0)
    else:
        groups = of_like_length(windows, size, 2 * size * spec.usual_length, MAX_PADDING)
    return (batch_of(group, spec) for group in groups)
