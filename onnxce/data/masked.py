"""A masked language model's examples: one for each token, which is hidden in its window."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from onnxce.data.assets import Assets
from onnxce.data.batch import Batch
from onnxce.data.corpus import Corpus
from onnxce.data.spec import LabelSpec, WindowSpec
from onnxce.data.table import OpenTables
from onnxce.data.windows import Window, Windows, batches_of
from onnxce.errors import InputError

SAME_TOKENS = LabelSpec(are_per_token=True)


class MaskedWindows(Windows):
    """Those of one file. Every window has the tokenizer's special tokens around it.

    In a long sequence, a token is scored in the window that has it nearest to its middle.
    """

    def __init__(self, spec: WindowSpec, corpus: Corpus, assets: Assets) -> None:
        super().__init__(spec, corpus)
        self._mask_id = assets.mask_id
        self._before, self._after = assets.tokenizer.frame
        self._special = {*self._before, *self._after, self._mask_id, assets.pad_id}
        self._width = spec.context - len(self._before) - len(self._after)
        if self._width < 1:
            raise InputError(f"context {spec.context} leaves no room between the tokenizer's special tokens")
        self._stride = min(spec.stride, self._width)
        self.counts = np.array([self._length(row) for row in range(len(corpus.lengths))], np.int64)
        self._firsts = np.cumsum(self.counts) - self.counts

    def _length(self, row: int) -> int:
        """Saved ids may have the closing tokens already. The corpus has taken off the opening one."""
        length = self._corpus.lengths[row]
        end, _ = self._corpus.read(row, max(length - len(self._after), 0), length)
        return length - len(self._after) if end.tolist() == self._after else length

    def part(self, start: int, stop: int) -> partial[Iterator[Batch]]:
        return partial(_batches, [self._window(number) for number in range(start, stop)], self._spec)

    def _window(self, number: int) -> Window:
        row = int(np.searchsorted(self._firsts, number, side="right")) - 1
        token = number - self._firsts[row]
        start = self._start(row, token)
        ids, _ = self._corpus.read(row, start, min(start + self._width, self.counts[row]))
        labels = np.array([*self._before, *ids, *self._after], np.int64)
        is_hidden = np.arange(len(labels)) == len(self._before) + token - start
        valid = is_hidden & (ids[token - start] not in self._special)
        continues = token > 0 and (self._spec.are_documents or start == self._start(row, token - 1))
        first_token = start - len(self._before) + self._corpus.skipped[row]
        return Window(np.where(is_hidden, self._mask_id, labels), labels, valid, row, first_token, continues)

    def _start(self, row: int, token: int) -> int:
        margin = (self._width - self._stride) // 2
        return int(max(min((token - margin) // self._stride * self._stride, self.counts[row] - self._width), 0))


def _batches(windows: Sequence[Window], spec: WindowSpec, size: int, tables: OpenTables) -> Iterator[Batch]:
    """This model sees its padding, so the batch says where that is, for the checks."""
    for batch in batches_of(windows, replace(spec, usual_length=None), size, tables):
        assert batch.mask is not None
        lengths = batch.mask.sum(axis=1)
        yield replace(batch, label_spec=SAME_TOKENS, lengths=dict.fromkeys(spec.roles, lengths), label_lengths=lengths)
