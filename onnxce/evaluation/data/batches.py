"""What every kind of data is turned into: numbered examples that can be read in batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from onnxce.dtypes import Array
from onnxce.files import Snapshot
from onnxce.findings import Findings


def with_role(roles: Mapping[str, str], role: str) -> str | None:
    """The first input that holds this, such as the tokens."""
    return next((name for name, its in roles.items() if its == role), None)


class Past(NamedTuple):
    """A language model's cache after `length` tokens of one example, by the names of its inputs."""

    arrays: Mapping[str, Array]
    length: int


@dataclass(frozen=True)
class Batch:
    """Arrays by input name, and their labels. `rows` has each example's row in its file.

    `shown` has each example's `text` or `image`, and `truncated` counts the texts that were cut.
    Of rows of tokens, `roles` says what each input holds, `mask` is false at the padding, and `past` is what every
    example goes on from. `predicts_next` says that each label is the next token, and `repeats_input` the same token.
    `goes_on` marks the windows that are not the first of their sequence. `start` is the number of its first
    example or window in its file.
    """

    arrays: dict[str, Array]
    label: Array
    rows: Array
    _: KW_ONLY
    shown: dict[str, list[str]] = field(default_factory=dict)
    truncated: int = 0
    label_offset: int = 0
    findings: Findings = field(default_factory=Findings)
    roles: Mapping[str, str] = field(default_factory=dict)
    mask: Array | None = None
    past: Past | None = None
    predicts_next: bool = False
    repeats_input: bool = False
    goes_on: Array | None = None
    start: int = 0

    def with_role(self, role: str) -> str | None:
        return with_role(self.roles, role)

    def cut(self, places: slice | Array) -> "Batch":
        """These places of each row of tokens, and of the labels and other inputs that have a value for each token."""
        shape = self.arrays[str(self.with_role("tokens"))].shape
        arrays = {name: array[:, places] if array.shape[:2] == shape else array for name, array in self.arrays.items()}
        is_by_token = self.label.shape[:2] == shape
        label, mask = self.label[:, places] if is_by_token else self.label, self.mask
        return Batch(arrays, label, self.rows, roles=self.roles, mask=None if mask is None else mask[:, places])

    def padded(self, size: int) -> Self:
        """Fill up with copies of the last example, which leave per-batch quantisation ranges as they are."""
        if size == len(self.label):
            return self
        index = np.minimum(np.arange(size), len(self.label) - 1)
        arrays = {name: array[index] for name, array in self.arrays.items()}
        mask = None if self.mask is None else self.mask[index]
        return replace(self, arrays=arrays, label=self.label[index], rows=self.rows[index], mask=mask)

    def alone(self, example: int) -> "Batch":
        return self.only(np.array([example]))

    def only(self, examples: Array) -> "Batch":
        """These examples, as they are padded."""
        arrays = {name: array[examples] for name, array in self.arrays.items()}
        mask = None if self.mask is None else self.mask[examples]
        return Batch(arrays, self.label[examples], self.rows[examples], roles=self.roles, mask=mask, start=self.start)

    def position(self, example: int, index: Sequence[int]) -> list[int]:
        """Where in its row of the file the label at this index of an example lies."""
        return list(index)

    def flat_positions(self, examples: Array, indices: Array) -> Array:
        """The same for many, where each example's labels are counted in one run."""
        return indices

    def describe(self, example: int, index: Sequence[int]) -> str:
        return f"row {self.rows[example]}" + (f", position {tuple(index)}" if index else "")

    def check_inputs(self, classes: int) -> None:
        """Refuse inputs that a model with this many classes cannot have."""

    def losses_to_save(self, losses: Array, counts: Array) -> Array:
        return losses


class LastOpened:
    """Keeps one file open, so that the next shard can go on in its stream."""

    def __init__(self) -> None:
        self._resources = ExitStack()
        self._held: tuple[Path, Any] | None = None

    def get(self, path: Path, open: Callable[[Path, ExitStack], Any]) -> Any:
        if self._held is None or self._held[0] != path:
            self.close()
            self._held = path, open(path, self._resources)
        return self._held[1]

    def close(self) -> None:
        self._held = None
        self._resources.close()


# Some examples, in batches of a given size. One that comes from a file can be pickled for a worker.
Part = Callable[[int, LastOpened], Iterator[Batch]]


class Source(NamedTuple):
    """The examples of a file, a folder or some arrays. `part(start, stop)` gives a range of them.

    It has a number of `documents` if its rows are scored alone, each in any number of examples.
    """

    name: str
    length: int
    part: Callable[[int, int], Part]
    snapshot: Snapshot
    is_folder: bool = False
    images: Sequence[str] = ()
    documents: int = 0


def name_of(source: object) -> str:
    return str(source) if isinstance(source, Path) else "the data"
