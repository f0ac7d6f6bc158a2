"""What every kind of data is turned into: numbered examples that can be read in batches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from onnxce.dtypes import Array


@dataclass(frozen=True)
class Batch:
    """Arrays by input name, and their labels. `rows` has each example's row in its file."""

    arrays: dict[str, Array]
    label: Array
    rows: Array
    # For text: the number, in its sequence, of the token that each example's first label stands for.
    first_token: Array | None = None
    tokens: Array | None = None

    def padded(self, size: int) -> "Batch":
        """Fill up with copies of the last example, which leave per-batch quantisation ranges as they are."""
        if size == len(self.label):
            return self
        index = np.minimum(np.arange(size), len(self.label) - 1)
        return replace(
            self, arrays={name: array[index] for name, array in self.arrays.items()}, label=self.label[index]
        )


class Examples(Protocol):
    """One file's examples."""

    def __len__(self) -> int: ...

    def batches(self, start: int, stop: int, size: int) -> Iterator[Batch]: ...
