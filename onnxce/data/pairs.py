"""An encoder-decoder model's examples: a prompt for its encoder, and a target on which its decoder is scored."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, islice

import numpy as np

from onnxce.data.assets import Assets
from onnxce.data.batch import Batch
from onnxce.data.collate import lengths_of, mask_of, pad, token_inputs, with_role
from onnxce.data.corpus import Corpus, rows_of_ids, texts_of
from onnxce.data.spec import EncoderSpec, TextSpec, WindowSpec
from onnxce.data.table import Column, OpenTables, Table
from onnxce.data.windows import Window, Windows, batch_of
from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.loss import Loss


def add_pairs(corpus: Corpus, table: Table, spec: TextSpec, encoder: EncoderSpec, assets: Assets) -> None:
    """Features are read when they are needed, so their table must stay open."""
    targets, prompts, start = table.column(spec.column), table.column(str(spec.prompt)), assets.decoder_start_id
    if prompts.stored.shape[:1] != targets.stored.shape[:1]:
        shapes = f"{prompts.name!r} has shape {prompts.stored.shape} and {targets.name!r} has {targets.stored.shape}"
        raise InputError(f"{shapes}; each needs one row for each example")
    corpus.prompts = _tokenised_prompts(corpus, prompts, encoder.most_tokens, assets) if encoder.roles else prompts
    for ids in _saved_targets(targets, assets) if spec.are_ids else _tokenised_targets(corpus, targets, assets):
        # Whisper's tokenizer begins with the decoder's own first token, which is never predicted.
        corpus.add([([start], False), (ids[ids[:1] == [start] :], True)], skipped=-1)


def _tokenised_prompts(corpus: Corpus, column: Column, most: int | None, assets: Assets) -> Corpus:
    prompts, cut = corpus.beside(), 0
    for number, row in enumerate(texts_of(column)):
        try:
            example = assets.tokenizer.example([row], most)
        except InputError as error:
            raise column.error(number, row, error) from None
        prompts.add([(example.ids, False)])
        cut += example.is_cut
    if cut:
        corpus.findings.add("cut", "warning", f"{cut:,} of the prompts are cut to {most:,} tokens")
    return prompts


def _tokenised_targets(corpus: Corpus, column: Column, assets: Assets) -> Iterator[list[int]]:
    """A text that begins with the decoder's first token has all its special tokens written out."""
    tokenizer, start = assets.tokenizer, [assets.decoder_start_id]
    added = tokenizer.target("")
    for row in texts_of(column):
        corpus.measure(row)
        if (ids := tokenizer.encode(row))[:1] != start:
            ids = tokenizer.target(row)
            if len(added) > 1 and not corpus.findings.has("task"):  # More than the token that ends a text.
                found = f"the tokenizer adds {''.join(tokenizer.pieces(added))} to each target"
                remedy = f"write them all in the text, from {tokenizer.pieces(start)[0]} on"
                corpus.findings.add("task", "note", f"{found}; for another language or task, {remedy}")
        yield ids


def _saved_targets(column: Column, assets: Assets) -> Iterator[list[int]]:
    """Where the pad token also ends a text, the first of a closing run of them is that end."""
    for number, row in enumerate(rows_of_ids(column)):
        if row.size and row.dtype.kind not in "iu":
            raise column.error(number, row.tolist(), "token ids must be integers")
        if (row[: np.count_nonzero(row != Loss.ignore_index)] == Loss.ignore_index).any():
            raise column.error(number, row.tolist(), "the decoder reads its target, so -100 may stand only at the end")
        row = row[row != Loss.ignore_index]
        yield row[: np.flatnonzero(row != assets.pad_id).max(initial=-1) + 1 + assets.pad_is_a_token_too].tolist()


class Pairs(Windows):
    """Those of one file. Each target is one window."""

    def __init__(self, spec: WindowSpec, corpus: Corpus) -> None:
        super().__init__(spec, corpus)
        for row in np.flatnonzero(np.array(corpus.lengths) > spec.span)[:1]:
            found = f"the target of row {row} has {corpus.lengths[row] - 1:,} tokens"
            raise InputError(f"{found}, and the decoder takes {spec.context:,}; see --context")

    def part(self, start: int, stop: int) -> partial[Iterator[Batch]]:
        windows = [self._window(number) for number in range(start, stop)]
        return partial(_batches, [(self._prompt(window.row), window) for window in windows], self._spec)

    def _prompt(self, row: int) -> Array:
        prompts, encoder = self._corpus.prompts, self._spec.encoder
        assert prompts is not None and encoder is not None
        if isinstance(prompts, Column):
            (tensor,) = encoder.inputs.values()
            return np.asarray(prompts.for_input(row, row + 1, tensor)[0])
        return prompts.read(row, 0, prompts.lengths[row])[0]


def _batches(pairs: Sequence[tuple[Array, Window]], spec: WindowSpec, size: int, _: OpenTables) -> Iterator[Batch]:
    """Features are never padded, so those of a batch have one shape."""
    encoder = spec.encoder
    assert encoder is not None
    for _shape, alike in groupby(pairs, lambda pair: None if encoder.roles else pair[0].shape):
        while group := list(islice(alike, size)):
            prompts, windows = zip(*group, strict=True)
            yield _with_prompts(batch_of(windows, spec), prompts, encoder)


def _with_prompts(batch: Batch, prompts: Sequence[Array], encoder: EncoderSpec) -> Batch:
    """The batch's own tokens are the decoder's."""
    if not encoder.roles:
        return replace(batch, inputs={**batch.inputs, **dict.fromkeys(encoder.inputs, np.stack(prompts))})
    lengths = lengths_of(prompts)
    length = encoder.padded_length or int(lengths.max())
    inputs = token_inputs(encoder.roles, pad(prompts, length, encoder.pad_id), mask_of(lengths, length), 0)
    tokens = with_role(encoder.roles, "tokens")
    roles = {**batch.roles, **{name: f"encoder's {role}" for name, role in encoder.roles.items() if name != tokens}}
    return replace(batch, inputs={**batch.inputs, **inputs}, lengths=dict.fromkeys(inputs, lengths), roles=roles)
