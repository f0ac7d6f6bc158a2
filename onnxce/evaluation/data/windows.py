"""Tokens cut into overlapping windows, in which each token is scored at most once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from onnxce.dtypes import Array, first_position
from onnxce.errors import InputError
from onnxce.evaluation.data.batches import Batch, LastOpened, Part
from onnxce.evaluation.data.sequences import padded
from onnxce.evaluation.data.tokens import Tokens

IGNORED = -100

MOST_PADDING = 0.25  # As a part of a batch's tokens.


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
    """What the model reads, and at each place the token that is to follow, or `IGNORED`."""

    tokens: Array
    label: Array
    row: int
    first_token: int
    goes_on: bool = False


@dataclass(frozen=True)
class WindowInputs:
    """`roles` says what goes into each input of the model and its baseline."""

    roles: Mapping[str, str]
    padded_length: int | None = None
    first_position: int = 0

    def batch(self, windows: Sequence[Window], before: int = 0) -> WindowBatch:
        """Padded on the right, which a causal model cannot see. The windows follow `before` tokens in its cache."""
        lengths = np.array([len(window.tokens) for window in windows])
        length = self.padded_length or int(lengths.max())
        tokens = np.array([np.pad(window.tokens, (0, length - len(window.tokens)), "edge") for window in windows])
        # After a cache, GroupQueryAttention takes the length of each row's past from the sum of its mask.
        unmasked = np.full_like(lengths, before + length) if before else lengths
        mask = (np.arange(before + length) < unmasked[:, None]).astype(np.int64)
        positions = np.tile(np.arange(length) + before + self.first_position, (len(windows), 1))
        by_role = {"tokens": tokens, "mask": mask, "positions": positions, "zeros": np.zeros_like(tokens)}
        return WindowBatch(
            {name: by_role[role] for name, role in self.roles.items()},
            padded([window.label for window in windows], length, IGNORED),
            np.array([window.row for window in windows]),
            np.array([window.first_token for window in windows]),
            tokens,
            roles=self.roles,
            predicts_next=True,
            goes_on=np.array([window.goes_on for window in windows]),
            mask=mask[:, before:] != 0,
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


@dataclass(frozen=True)
class WindowFormat:
    """Windows start every `stride` tokens, up to the first that reaches the end of its sequence.

    After a prompt, the last token is scored without being read, so that as much of the prompt fits as in
    lm-evaluation-harness. Where sequences differ in length, `usual_length` is their windows' mean.
    """

    inputs: WindowInputs
    context: int
    stride: int
    bos: int | None = None
    bos_each_window: bool = False
    has_prompts: bool = False
    usual_length: int | None = None

    @property
    def span(self) -> int:
        return self.context + self.has_prompts

    def batches(self, windows: Sequence[Window], size: int, _: LastOpened) -> Iterator[Batch]:
        """A text's last window goes in a batch of its own, so that nothing is padded unless that saves time."""
        if self.inputs.padded_length is not None:
            limits = np.inf, np.inf
        else:
            limits = (np.inf, 0) if self.usual_length is None else (2 * size * self.usual_length, MOST_PADDING)
        return map(self.inputs.batch, of_like_length(windows, size, *limits))


class Windows:
    """Those of one file. Places in a sequence count its BOS token, if it gets one."""

    def __init__(self, format: WindowFormat, tokens: Tokens) -> None:
        self._format, self._tokens, self._lead = format, tokens, int(format.bos is not None)
        span, stride = format.span, format.stride
        self.lengths = np.array(tokens.lengths, np.int64) + self._lead
        self._scored_from = np.maximum(np.array(tokens.prompts, np.int64) + self._lead, 1)
        # A prompt loses its start until its text fits in one window, or else is kept as long as windows overlap.
        fits = self.lengths - self._scored_from < span
        self.origins = np.maximum(np.where(fits, self.lengths - span, self._scored_from - max(span - stride, 1)), 0)
        self.origins *= format.has_prompts
        later = -(-np.maximum(self.lengths - self.origins - span, 0) // stride)
        self.counts = np.where(self.lengths > self._scored_from, 1 + later, 0)
        self._firsts = np.cumsum(self.counts) - self.counts

    def __len__(self) -> int:
        return int(self.counts.sum())

    def part(self, start: int, stop: int) -> Part:
        """It carries its tokens, so that no worker needs the text or the tokenizer."""
        return partial(self._format.batches, [self._window(number) for number in range(start, stop)])

    def _window(self, number: int) -> Window:
        format, lead, row = self._format, self._lead, int(np.searchsorted(self._firsts, number, side="right")) - 1
        index = number - self._firsts[row]
        start = int(self.origins[row] + index * format.stride)
        opens_with_bos = bool(lead and (format.bos_each_window or not start))
        ids = self._tokens.read(row, start + opens_with_bos - lead, start + format.span - lead)
        ids = np.insert(ids, 0, format.bos or 0) if opens_with_bos else ids
        label = np.append(ids[1:], IGNORED)
        # The window before has scored all that it held.
        label[: max((format.span - format.stride if index else self._scored_from[row] - start) - 1, 0)] = IGNORED
        first_token = start + 1 - lead + self._tokens.skipped[row]
        return Window(ids[: format.context], label[: format.context], row, first_token, bool(index))
