"""Tokens cut into overlapping windows, in which each token is scored at most once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from onnxce.dtypes import Array, first_position
from onnxce.errors import InputError
from onnxce.evaluation.data.batches import Batch, LastOpened, Part
from onnxce.evaluation.data.tokens import Tokens

IGNORED = -100


@dataclass(frozen=True)
class WindowBatch(Batch):
    """`first_token` is the number, in its sequence, of the token that each example's first label stands for."""

    first_token: Array
    tokens: Array

    def position(self, example: int, index: Sequence[int]) -> list[int]:
        return [int(self.first_token[example]) + index[0]]

    def flat_positions(self, examples: Array, indices: Array) -> Array:
        return np.asarray(self.first_token[examples] + indices)

    def describe(self, example: int, index: Sequence[int]) -> str:
        (number,), row = self.position(example, index), self.rows[example]
        return (f"token {number}" if number >= 0 else "the BOS token") + (f" of row {row}" if row else "")

    def check_inputs(self, classes: int) -> None:
        if (bad := (self.tokens < 0) | (self.tokens >= classes)).any():
            example, index = first_position(bad)
            raise InputError(
                f"{self.describe(example, [index - 1])} has the id {self.tokens[example, index]}, "
                f"outside the model's vocabulary of {classes:,}"
            )

    def losses_to_save(self, losses: Array, counts: Array) -> Array:
        return np.asarray(losses[counts])


class Window(NamedTuple):
    """`start` counts the BOS token, if there is one."""

    tokens: Array
    row: int
    start: int


@dataclass(frozen=True)
class WindowFormat:
    """Windows start every `stride` tokens, up to the first that reaches the end of its sequence.

    `roles` says what goes into each input of the model and its baseline.
    """

    roles: tuple[tuple[str, str], ...]
    context: int
    stride: int
    padded_length: int | None
    bos: int | None

    @property
    def _lead(self) -> int:
        return int(self.bos is not None)

    def count(self, tokens: Tokens) -> int:
        length = tokens.length + self._lead
        return tokens.sequences * (1 + -(-max(length - self.context, 0) // self.stride)) if length > 1 else 0

    def part(self, tokens: Tokens, start: int, stop: int) -> Part:
        """It carries its tokens, so that no worker needs the text or the tokenizer."""
        return partial(self._batches, [self._window(tokens, number) for number in range(start, stop)])

    def _window(self, tokens: Tokens, number: int) -> Window:
        row, index = divmod(number, self.count(tokens) // tokens.sequences)
        start, lead = index * self.stride, self._lead
        ids = tokens.read(row, max(start - lead, 0), min(start + self.context - lead, tokens.length)).astype(np.int64)
        return Window(np.insert(ids, 0, self.bos) if self.bos is not None and not start else ids, row, start)

    def _batches(self, windows: Sequence[Window], size: int, _: LastOpened) -> Iterator[Batch]:
        """A short window goes in a batch of its own, so that nothing is padded unless the model needs it."""
        for first in range(0, len(windows), size):
            examples = map(self._example, windows[first : first + size])
            for _length, group in groupby(examples, key=lambda example: len(example[0])):
                tokens, mask, label, rows, first_token = map(np.array, zip(*group, strict=True))
                positions = np.tile(np.arange(tokens.shape[1]), (len(tokens), 1))
                by_role = {"tokens": tokens, "mask": mask, "positions": positions, "zeros": np.zeros_like(tokens)}
                yield WindowBatch({name: by_role[role] for name, role in self.roles}, label, rows, first_token, tokens)

    def _example(self, window: Window) -> tuple[Array, Array, Array, int, int]:
        tokens = window.tokens
        label = np.append(tokens[1:], IGNORED)
        if window.start:  # The window before has scored all that it held.
            label[: max(self.context - self.stride - 1, 0)] = IGNORED
        filler = (0, (self.padded_length or len(tokens)) - len(tokens))
        return (
            np.pad(tokens, filler, "edge"),
            np.pad(np.ones_like(tokens), filler),
            np.pad(label, filler, constant_values=IGNORED),
            window.row,
            window.start + 1 - self._lead,
        )
