"""What every kind of data is turned into."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from onnxce.data.collate import with_role
from onnxce.data.spec import LabelSpec
from onnxce.dtypes import Array
from onnxce.findings import Finding


class Past(NamedTuple):
    """A language model's cache after `length` tokens, by the names of its inputs."""

    arrays: Mapping[str, Array]
    length: int


@dataclass(frozen=True)
class Batch:
    """Some examples of a table, or windows of a text. Every array has the examples on its first axis."""

    inputs: Mapping[str, Array]
    labels: Array
    valid: Array  # Which labels count. Soft labels always do, so theirs has one value for each example.
    rows: Array  # Each example's row in its file.
    _: KW_ONLY
    start: int = 0  # The number of the first example or window in its file.
    label_spec: LabelSpec = field(default_factory=LabelSpec)
    shown: Mapping[str, Array] = field(default_factory=dict)  # Each example's `text` or `image`.
    findings: Sequence[Finding] = ()
    first_missing: tuple[int, str] | None = None  # The row and the cell of a table's first missing value.
    # Of rows that are padded:
    lengths: Mapping[str, Array] = field(default_factory=dict)  # Of each input, before onnxce padded it.
    label_lengths: Array | None = None
    padding_is_meant: bool = False  # Whether the user or the model's files stand for the padding.
    # Of rows of tokens:
    roles: Mapping[str, str] = field(default_factory=dict)
    mask: Array | None = None  # False at the padding.
    truncated: int = 0  # How many texts were cut.
    past: Past | None = None  # What every example goes on from.
    first_step: int | None = None  # For a check: a model that reads in steps takes only so many tokens in its first.
    words: Array | None = None  # At each token that has a word's label, the number of that word.
    # Of windows:
    first_token: Array | None = None  # The number, in its sequence, of the token that is each window's first label.
    continues: Array | None = None  # Which examples go with the one before, as a document's windows do.

    def __len__(self) -> int:
        return len(self.rows)

    def with_role(self, role: str) -> str | None:
        return with_role(self.roles, role)

    @property
    def tokens(self) -> Array:
        return self.inputs[str(self.with_role("tokens"))]

    @property
    def is_token(self) -> Array:
        """The mask, also where nothing is known of any padding."""
        return np.ones(self.tokens.shape, bool) if self.mask is None else self.mask

    def labels_or(self, ignored: int) -> Array:
        """The labels, with this number wherever one does not count."""
        return self.labels if self.valid.all() else np.where(self.valid, self.labels, np.int64(ignored))

    def added_padding(self) -> Array:
        """How much onnxce added to each example."""
        added = (self.inputs[name].shape[1] - lengths for name, lengths in self.lengths.items())
        return sum(added, np.zeros(len(self), np.int64))

    def take(self, examples: Array | Sequence[int]) -> "Batch":
        """These examples, as they are padded."""
        changes: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                changes[name] = value[examples]
            elif name in ("inputs", "shown", "lengths"):
                changes[name] = {key: array[examples] for key, array in value.items()}
        return replace(self, **changes)

    def filled(self, size: int) -> "Batch":
        """Fill up with copies of the last example, which leave per-batch quantisation ranges as they are."""
        return self if size == len(self) else self.take(np.minimum(np.arange(size), len(self) - 1))

    def cut(self, places: slice | Array) -> "Batch":
        """These places of each row of tokens, and of all else that has a value for each token."""

        def cut(array: Array) -> Array:
            return array[:, places] if array.shape[:2] == self.tokens.shape else array

        inputs = {name: cut(array) for name, array in self.inputs.items()}
        mask = None if self.mask is None else self.mask[:, places]
        labels, valid = cut(self.labels), cut(self.valid)
        if self.label_spec.are_spans:  # They count from the row's start.
            labels, valid = self.labels - np.arange(self.tokens.shape[1])[places][0], self.valid
        return replace(self, inputs=inputs, labels=labels, valid=valid, mask=mask, lengths={}, label_lengths=None)

    def unpadded(self) -> "Batch":
        """Without the padding that onnxce added. The examples must be of one length."""
        inputs = {name: self.inputs[name][:, : lengths[0]] for name, lengths in self.lengths.items()}
        batch = replace(self, inputs={**self.inputs, **inputs})
        if self.label_lengths is not None:
            length = self.label_lengths[0]
            batch = replace(batch, labels=self.labels[:, :length], valid=self.valid[:, :length])
        return batch if self.mask is None else replace(batch, mask=self.mask[:, : batch.tokens.shape[1]])

    def position(self, example: int, index: Sequence[int]) -> list[int]:
        """Where in its row of the file the label at this index of an example lies."""
        if self.words is not None:
            return [int(self.words[example, index[0]])]
        return list(index) if self.first_token is None else [int(self.first_token[example]) + index[0]]

    def describe(self, example: int, index: Sequence[int]) -> str:
        row = self.rows[example]
        if self.first_token is None:
            return f"row {row}, position {tuple(index)}" if index else f"row {row}"
        (number,) = self.position(example, index)
        token = f"token {number}" if number >= 0 else "the BOS token"
        return f"{token} of row {row}" if row else token
