"""A causal language model on text or token ids."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO

import numpy as np

from onnxce.errors import InputError
from onnxce.evaluation.data.batches import Source, name_of
from onnxce.evaluation.data.corpus import Corpus, Given, is_delimited
from onnxce.evaluation.data.readers import files_of
from onnxce.evaluation.data.tokens import Tokens
from onnxce.evaluation.data.windows import WindowFormat, Windows
from onnxce.evaluation.metrics.extremes import DisagreeingPassages, HardestPassages
from onnxce.evaluation.metrics.loss import LossByPosition
from onnxce.evaluation.metrics.metric import Metric
from onnxce.evaluation.model.causality import CAUSALITY
from onnxce.evaluation.model.model_file import Model
from onnxce.evaluation.result import Result
from onnxce.evaluation.tasks.alike import require_alike
from onnxce.evaluation.tasks.task import Setup, SideBySide, Task
from onnxce.files import Snapshot
from onnxce.findings import Finding, Findings, report

_TOKENS_A_BATCH, _MOST_WINDOWS_A_BATCH = 2048, 64
_WINDOWS_A_SHARD = 8
_LEAST_TOKENS_A_THREAD = 512


class LanguageModelling(Task):
    """Text is tokenised here, once, into `spool`. `uses_tokenizer` says that an option relies on the tokenizer."""

    def __init__(
        self,
        setup: Setup,
        format: WindowFormat,
        corpus: Corpus,
        data: Sequence[Given],
        uses_tokenizer: bool,
        spool: IO[bytes],
    ) -> None:
        super().__init__(setup)
        snapshots = [Snapshot(files_of(source)) for source in data]
        self._files = files = [corpus.tokens_of(source, spool) for source in data]
        self._corpus, self._format = corpus, (format := _with_usual_length(format, files))
        self.unit = "document" if corpus.documents else "window"
        self._tokens = sum(sum(each.lengths) - sum(each.prompts) for each in files)
        has_text = [each.text_bytes is not None for each in files]
        self._bytes = sum(each.text_bytes or 0 for each in files) if all(has_text) else None
        self._words = corpus.side.tokenizer if uses_tokenizer or any(has_text) else None
        self.side_files = corpus.side.used
        if corpus.side.pad_id_is_given and all(has_text):
            raise InputError(f"pad_id {corpus.side.pad_id} was given, but the data is text, which has no padding")

        windows = [Windows(format, each) for each in files]
        self.sources = [
            Source(name_of(source), len(own), own.part, snapshot, documents=len(own.counts) * corpus.documents)
            for source, own, snapshot in zip(data, windows, snapshots, strict=True)
        ]
        if not self.length:
            raise InputError(
                f"nothing was scored: a sequence needs two tokens or more, and the data has {self._tokens} in all"
            )
        findings, self.trials = Findings(), [CAUSALITY]
        for each in files:
            findings.merge(found for found in each.findings if setup.options.check or found.code != "padding")
        findings.merge([*self._about_rows(windows), *self._about_bos(windows)])
        require_alike(setup, corpus.side)
        report(*findings)
        self._length = format.usual_length or format.context
        self.batch_size = setup.batch_size(max(min(_TOKENS_A_BATCH // self._length, _MOST_WINDOWS_A_BATCH), 1))
        self.settings = {
            "roles": list(format.inputs.roles.items()),
            "context": format.context,
            "stride": format.stride,
            "padded_length": format.inputs.padded_length,
            "bos": format.bos,
            "column": corpus.column or "text",
            # These are null unless they decide a figure, as in a checkpoint from before they could.
            "first_position": format.inputs.first_position or None,
            "bos_each_window": format.bos_each_window or None,
            "documents": corpus.documents or None,
            "prompt": corpus.prompt,
            "pad_id": corpus.side.pad_id if findings.has("pad_token") else None,
            "first token": findings.has("has_bos") or None,
            "kind of file": any(map(is_delimited, data)) or None,
        }

    def _about_rows(self, windows: Sequence[Windows]) -> Iterator[Finding]:
        if joined := sum(each.joined_rows for each in self._files):
            yield Finding(
                "joined", "note", f"{joined:,} rows are joined into running text; --documents scores each alone"
            )
        if short := sum(int((each.counts == 0).sum()) for each in windows):
            yield Finding("short", "note", f"{short:,} of the sequences have no token to score")
        if cut := sum(np.count_nonzero(each.origins * each.counts) for each in windows):
            lost = f"{cut:,} of the prompts lose their start, to fit in --context {self._format.context}"
            yield Finding("cut", "warning", lost)

    def _about_bos(self, windows: Sequence[Windows]) -> Iterator[Finding]:
        bos, added = self._format.bos, self._corpus.side.added_bos
        firsts = (np.array(each.firsts)[own.counts > 0] for each, own in zip(self._files, windows, strict=True))
        if bos is not None and (count := sum(np.count_nonzero(each == bos) for each in firsts)):
            taken = f"{count:,} of the sequences already begin with token {bos}, so they get no second"
            yield Finding("has_bos", "note", taken)
        has_later = any((each.counts > 1).any() or (each.origins * each.counts).any() for each in windows)
        if self._format.bos_each_window and bos == added:
            yield Finding(
                "bos", "note", f"every window begins with token {bos}, which the tokenizer adds; see --no-bos"
            )
        elif bos is None and added is not None:
            yield Finding("bos", "note", f"token {added}, which the tokenizer puts before every text, is not added")
        elif bos is not None and has_later and not self._format.bos_each_window:
            yield Finding(
                "bos",
                "note",
                f"the windows that start inside a sequence lack token {bos}; "
                "a model that relies on it, such as Gemma, needs --bos-each-window",
            )

    def metrics(self, model: Model, baseline: Model | None) -> list[Metric]:
        compared = [DisagreeingPassages()] if baseline else []
        return [*super().metrics(model, baseline), LossByPosition(self._format.context), HardestPassages(), *compared]

    def shard_size(self, batch_size: int) -> int:
        return math.ceil(_WINDOWS_A_SHARD / batch_size) * batch_size

    def side_by_side(self, batch_size: int) -> SideBySide:
        """Many of a transformer's operators use one core, and one window's attention fits in the cache.

        So a window on each core is quicker than a batch across all of them, and takes a fraction of the memory.
        """
        windows = math.ceil(_LEAST_TOKENS_A_THREAD / self._length)
        if self.setup.can_regroup and self.setup.options.is_on_cpu and windows <= batch_size:
            return SideBySide(batch_size // windows, windows)
        return super().side_by_side(batch_size)

    def finish(self, result: Result) -> Result:
        # Unscored tokens are taken to cost the mean; leaving them free would flatter the model.
        format, total = self._format, result["loss"] * self._tokens
        figures = Result(
            perplexity=_exp(result["loss"]),
            bits_per_byte=total / self._bytes / math.log(2) if self._bytes else None,
            tokens=self._tokens,
            unscored=self._tokens - result["count"],
            bytes=self._bytes,
            context=format.context,
            stride=format.stride,
            bos=format.bos,
            bos_each_window=format.bos_each_window,
            joined_rows=sum(each.joined_rows for each in self._files) or None,
        )
        if self._corpus.documents:
            words = sum(each.words for each in self._files) if self._bytes else None
            figures["documents"], figures["words"] = sum(source.documents for source in self.sources), words
            figures["word_perplexity"] = _exp(total / words) if words else None
        if "baseline_loss" in result:
            figures["baseline_perplexity"] = _exp(result["baseline_loss"])
            figures["perplexity_change"] = figures["perplexity"] - figures["baseline_perplexity"]
        for passage in (*result.get(HardestPassages.name, ()), *result.get(DisagreeingPassages.name, ())):
            tokens = passage["tokens"]
            passage["text"] = self._words.pieces(tokens) if self._words else [f" {token}" for token in tokens]
        return Result(figures | result)


def _with_usual_length(format: WindowFormat, files: Sequence[Tokens]) -> WindowFormat:
    if format.inputs.padded_length is not None or all(len(set(each.lengths)) < 2 for each in files):
        return format
    lengths = np.concatenate([np.array(each.lengths) for each in files]) + 1
    read = np.minimum(lengths, format.context)
    return replace(format, usual_length=math.ceil(np.average(read, weights=lengths / read)))


def _exp(loss: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(loss))
