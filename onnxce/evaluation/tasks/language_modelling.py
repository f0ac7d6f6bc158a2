"""A causal language model on text or token ids."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import InputError, blaming
from onnxce.evaluation.data.batches import Source, name_of
from onnxce.evaluation.data.readers import files_of
from onnxce.evaluation.data.texts import read_text
from onnxce.evaluation.data.tokenizer import Tokenizer
from onnxce.evaluation.data.tokens import Tokens, given_tokens, tokenise
from onnxce.evaluation.data.windows import WindowFormat
from onnxce.evaluation.metrics.extremes import DisagreeingPassages, HardestPassages
from onnxce.evaluation.metrics.loss import LossByPosition
from onnxce.evaluation.metrics.metric import Metric
from onnxce.evaluation.options import Setup
from onnxce.evaluation.result import Result
from onnxce.evaluation.tasks.task import SideBySide, Task
from onnxce.files import Snapshot
from onnxce.npy_files import StoredArray, open_npy

_TOKENS_A_BATCH, _MOST_WINDOWS_A_BATCH = 2048, 64
_WINDOWS_A_SHARD = 8
_LEAST_TOKENS_A_THREAD = 512


def needs_tokenizer(source: Path | Array) -> bool:
    return isinstance(source, Path) and source.suffix.lower() != ".npy"


def tokens_of(source: Path | Array, words: Tokenizer | None, column: str, spool: Callable[[], IO[bytes]]) -> Tokens:
    """`spool` opens the file that holds a text's tokens."""
    if not isinstance(source, Path):
        return given_tokens(StoredArray.holding(source))
    if needs_tokenizer(source):
        assert words is not None
        return tokenise(read_text(source, column), words, spool())
    with blaming(source):
        return given_tokens(open_npy(source))


class LanguageModelling(Task):
    """Text is tokenised here, once. Its tokens last as long as `resources`."""

    def __init__(
        self,
        setup: Setup,
        format: WindowFormat,
        data: Sequence[Path | Array],
        words: Tokenizer | None,
        column: str,
        resources: ExitStack,
    ) -> None:
        super().__init__(setup)
        self._format, self._words = format, words
        # The system removes the file, even after a kill.
        spool = cache(lambda: resources.enter_context(TemporaryFile()))  # noqa: SIM115
        self.settings = asdict(format) | {"column": column}
        self.side_files = words.snapshot if words else Snapshot()
        self.batch_size = setup.batch_size(max(min(_TOKENS_A_BATCH // format.context, _MOST_WINDOWS_A_BATCH), 1))
        self.sources, self._tokens, sizes = [], 0, []
        for source in data:
            snapshot, tokens = Snapshot(files_of(source)), tokens_of(source, words, column, spool)
            self.sources.append(Source(name_of(source), format.count(tokens), partial(format.part, tokens), snapshot))
            self._tokens += tokens.sequences * tokens.length
            sizes.append(tokens.text_bytes)
        self._bytes = None if None in sizes else sum(filter(None, sizes))
        if not self.length:
            raise InputError(
                f"nothing was scored: a sequence needs two tokens or more, and the data has {self._tokens} in all"
            )

    def metrics(self) -> list[Metric]:
        compared = [DisagreeingPassages()] if self.setup.baseline is not None else []
        return [*super().metrics(), LossByPosition(self._format.context), HardestPassages(), *compared]

    def shard_size(self, batch_size: int) -> int:
        return math.ceil(_WINDOWS_A_SHARD / batch_size) * batch_size

    def side_by_side(self, batch_size: int) -> SideBySide:
        """Many of a transformer's operators use one core, and one window's attention fits in the cache.

        So a window on each core is quicker than a batch across all of them, and takes a fraction of the memory.
        """
        windows = math.ceil(_LEAST_TOKENS_A_THREAD / self._format.context)
        if self.setup.can_regroup and self.setup.is_on_cpu and windows <= batch_size:
            return SideBySide(batch_size // windows, windows)
        return super().side_by_side(batch_size)

    def finish(self, result: Result) -> Result:
        format, loss = self._format, result["loss"]
        figures = Result(
            perplexity=_exp(loss),
            # Unscored tokens are taken to cost the mean; leaving them free would flatter the model.
            bits_per_byte=loss * self._tokens / self._bytes / math.log(2) if self._bytes else None,
            tokens=self._tokens,
            unscored=self._tokens - result["count"],
            bytes=self._bytes,
            context=format.context,
            stride=format.stride,
            bos=format.bos,
        )
        if "baseline_loss" in result:
            figures["baseline_perplexity"] = _exp(result["baseline_loss"])
            figures["perplexity_change"] = figures["perplexity"] - figures["baseline_perplexity"]
        for passage in (*result.get(HardestPassages.name, ()), *result.get(DisagreeingPassages.name, ())):
            tokens = passage["tokens"]
            passage["text"] = self._words.pieces(tokens) if self._words else [f" {token}" for token in tokens]
        return Result(figures | result)


def _exp(loss: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(loss))
