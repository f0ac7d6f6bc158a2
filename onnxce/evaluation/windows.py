"""Tokens cut into overlapping windows, in which each token is scored at most once."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import InputError, blaming
from onnxce.evaluation.batches import Batch
from onnxce.evaluation.texts import read_text
from onnxce.evaluation.tokenizer import load_tokenizer
from onnxce.npy_files import StoredArray, open_npy

IGNORED = -100

# What a model's inputs can be: "tokens", "mask", "positions" or "zeros".
ROLES = {
    "input_ids": "tokens",
    "attention_mask": "mask",
    "position_ids": "positions",
    "token_type_ids": "zeros",
}


@dataclass(frozen=True)
class WindowFormat:
    """How a file becomes windows. `roles` says what goes into each input of the model and its baseline."""

    roles: tuple[tuple[str, str], ...]
    context: int
    stride: int
    padded_length: int | None
    bos: int | None
    tokenizer: Path | None
    column: str

    def open(self, source: Path | Array, resources: ExitStack) -> "Windows":
        if isinstance(source, np.ndarray):
            return self._of_ids(StoredArray.holding(source))
        if source.suffix.lower() == ".npy":
            stored = open_npy(source)
            with blaming(source):
                return self._of_ids(stored)
        return self._of_text(source, resources)

    def _of_ids(self, ids: StoredArray) -> "Windows":
        if ids.dtype.kind not in "iu" or len(ids.shape) not in (1, 2) or ids.shape[1:] == (1,):
            raise InputError(
                f"token ids must be integers of shape (tokens,) or (sequences, tokens), not {ids.dtype} {ids.shape}"
            )
        if len(ids.shape) == 1:
            return Windows(self, 1, ids.shape[0], lambda _, start, stop: ids.rows(start, stop))
        row = lru_cache(maxsize=1)(lambda number: ids.rows(number, number + 1)[0])
        return Windows(self, ids.shape[0], ids.shape[1], lambda number, start, stop: row(number)[start:stop])

    def _of_text(self, path: Path, resources: ExitStack) -> "Windows":
        assert self.tokenizer is not None
        # On disk, so that memory does not grow with the text. The system removes the file, even after a kill.
        spool = resources.enter_context(TemporaryFile())  # noqa: SIM115
        text_bytes = 0

        def counted() -> Iterator[str]:
            nonlocal text_bytes
            for piece in read_text(path, self.column):
                text_bytes += len(piece.encode(errors="replace"))
                yield piece

        for tokens in load_tokenizer(self.tokenizer).stream(counted()):
            spool.write(np.array(tokens, np.int32).tobytes())

        def read(_: int, start: int, stop: int) -> Array:
            spool.seek(4 * start)
            return np.frombuffer(spool.read(4 * (stop - start)), np.int32)

        return Windows(self, 1, spool.tell() // 4, read, text_bytes)


class Windows:
    """Windows start every `stride` tokens, up to the first that reaches the end of its sequence."""

    def __init__(
        self,
        format: WindowFormat,
        sequences: int,
        length: int,
        read: Callable[[int, int, int], Array],
        text_bytes: int | None = None,
    ) -> None:
        self._format, self._sequences, self._read = format, sequences, read
        self.tokens, self.text_bytes = sequences * length, text_bytes
        self._lead = int(format.bos is not None)
        self._length = length + self._lead
        beyond_first = max(self._length - format.context, 0)
        self._per_sequence = 1 + -(-beyond_first // format.stride) if self._length > 1 else 0

    def __len__(self) -> int:
        return self._sequences * self._per_sequence

    def batches(self, start: int, stop: int, size: int) -> Iterator[Batch]:
        """A short window goes in a batch of its own, so that nothing is padded unless the model needs it."""
        for first in range(start, stop, size):
            windows = [self._window(number) for number in range(first, min(first + size, stop))]
            for _, group in groupby(windows, key=lambda window: len(window[0])):
                tokens, mask, label, rows, first_token = map(np.array, zip(*group, strict=True))
                positions = np.tile(np.arange(tokens.shape[1]), (len(tokens), 1))
                by_role = {
                    "tokens": tokens,
                    "mask": mask,
                    "positions": positions,
                    "zeros": np.zeros_like(tokens),
                }
                yield Batch(
                    {name: by_role[role] for name, role in self._format.roles},
                    label,
                    rows,
                    first_token,
                    tokens,
                )

    def _window(self, number: int) -> tuple[Array, Array, Array, int, int]:
        format, lead = self._format, self._lead
        sequence, index = divmod(number, self._per_sequence)
        start = index * format.stride
        stop = min(start + format.context, self._length)
        tokens = self._read(sequence, max(start - lead, 0), stop - lead).astype(np.int64)
        if format.bos is not None and start == 0:
            tokens = np.insert(tokens, 0, format.bos)
        label = np.append(tokens[1:], IGNORED)
        if index:  # The window before has scored all that it held.
            label[: max(format.context - format.stride - 1, 0)] = IGNORED
        filler = (0, (format.padded_length or len(tokens)) - len(tokens))
        mask = np.pad(np.ones_like(tokens), filler)
        return (
            np.pad(tokens, filler, "edge"),
            mask,
            np.pad(label, filler, constant_values=IGNORED),
            sequence,
            start + 1 - lead,
        )
