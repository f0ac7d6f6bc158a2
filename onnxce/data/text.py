"""Text or token ids, tokenised once and opened as a dataset of windows."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxce.data.assets import Assets
from onnxce.data.chats import add_chats
from onnxce.data.corpus import Corpus
from onnxce.data.dataset import Dataset, Source
from onnxce.data.infer import text as infer
from onnxce.data.masked import SAME_TOKENS, MaskedWindows
from onnxce.data.pairs import Pairs, add_pairs
from onnxce.data.readers import files_of, sources_of
from onnxce.data.readers.frames import Frame, TableLike, as_frames
from onnxce.data.spec import DataSpec, Signature, TextOptions, WindowSpec
from onnxce.data.table import name_of
from onnxce.data.windows import NEXT_TOKENS, Windows
from onnxce.dtypes import Array
from onnxce.errors import InputError, blaming
from onnxce.files import PathLike, Snapshot, temporary_file
from onnxce.findings import Finding, Findings, report
from onnxce.npy_files import StoredArray

TextData = PathLike | Sequence[PathLike] | Array | Sequence[Sequence[int]] | Mapping[str, Any] | TableLike

_TOKENS_A_BATCH, _MAX_WINDOWS_A_BATCH = 2048, 64


@contextmanager
def open_text(
    data: TextData, models: Sequence[Signature], options: TextOptions, assets: Assets, is_static: bool, checks: bool
) -> Iterator[Dataset]:
    given = _sources(data)
    if options.column is not None and not any(map(infer.has_columns, given)):
        raise InputError(f"column {options.column!r} was given, but no file is a table")
    spec = infer.infer_windows(models, assets, options, is_static)
    bos, in_each_window = (None, False) if spec.encoder else infer.infer_bos(assets, options)
    spec = spec if options.masked else replace(spec, bos=bos, bos_each_window=in_each_window)
    snapshots = [Snapshot(files_of(source)) for source in given]
    with ExitStack() as resources:
        spool = resources.enter_context(temporary_file("the tokens"))
        files = [_read(source, Corpus(spool, assets, bos), options, spec, assets, resources) for source in given]
        has_text = [each.text_bytes is not None for each in files]
        if assets.pad_id_is_given and all(has_text):
            raise InputError(f"pad_id {assets.pad_id} was given, but the data is text, which has no padding")
        seeks_bos = options.bos is True or (options.bos is None and options.bos_each_window is True)
        if any(has_text) or (seeks_bos and assets.tokenizer_if_any is not None):
            _ = assets.tokenizer  # It decides the figures, so it is among the files that are used.

        spec = _for_data(spec, files, options, partial(infer.infer_windows, models, assets, options, is_static))
        spec, are_chats = infer.with_lengths_of_data(spec, files, is_static), files[0].chats_digest is not None
        windows = [_windows(spec, each, options, assets) for each in files]
        totals = _totals(files, spec, options.masked)
        if not any(windows):
            why = f"a sequence needs two tokens or more, and the data has {totals['tokens']} in all"
            raise InputError(f"nothing was scored: {'no chat has a turn of the assistant' if are_chats else why}")
        findings = Findings()
        findings.merge(found for each in files for found in each.findings if checks or found.code != "padding")
        findings.merge(_about_rows(spec, files, windows))
        if not (are_chats or spec.encoder or options.masked):
            findings.merge(_about_bos(spec, files, windows, assets.added_bos))
        report(*findings)

        settings = {
            "roles": list(spec.roles.items()),
            "context": spec.context,
            "stride": spec.stride,
            "padded_length": spec.padded_length,
            "bos": spec.bos,
            "column": options.column or "text",
            "first_position": spec.first_position or None,
            "bos_each_window": spec.bos_each_window or None,
            "documents": spec.are_documents or None,
            "prompt": options.prompt,
            "pad_id": assets.pad_id if findings.has("pad_token") else None,
            "first token": findings.has("has_bos") or None,
            "kind of file": any(map(infer.is_delimited, given)) or None,
            "masked": [assets.mask_id, assets.tokenizer.frame] if options.masked else None,
            "text of the chats": [each.chats_digest for each in files] if are_chats else None,
            "encoder": spec.encoder and [spec.encoder.most_tokens, assets.decoder_start_id],
        }
        whole = DataSpec(
            settings=settings,
            labels=SAME_TOKENS if options.masked else NEXT_TOKENS,
            batch_size=max(min(_TOKENS_A_BATCH // (spec.usual_length or spec.context), _MAX_WINDOWS_A_BATCH), 1),
            unit="document" if spec.are_documents else "window",
            windows=spec,
            totals=totals,
        )
        sources = [
            Source(name_of(source), len(own), own.part, snapshot, documents=len(own.counts) * spec.are_documents)
            for source, own, snapshot in zip(given, windows, snapshots, strict=True)
        ]
        yield Dataset(whole, sources, assets)


def _for_data(
    spec: WindowSpec, files: Sequence[Corpus], options: TextOptions, with_context: Callable[[int], WindowSpec]
) -> WindowSpec:
    """Chats and an encoder's targets are read whole, if the model can. A chat's template decides on its BOS token."""
    if len(kinds := {each.chats_digest is not None for each in files}) > 1:
        raise InputError("some of the files hold chats and others do not; score the two kinds apart")
    if not (any(kinds) or spec.encoder):
        return spec
    longest = max(max(each.lengths, default=0) for each in files)
    is_asked = options.bos is not None or options.bos_each_window
    has_bos = spec.bos is not None and (is_asked or any(any(each.had_bos) for each in files))
    whole = replace(with_context(max(longest + bool(has_bos), options.stride or 0, 2)), are_documents=True)
    return replace(whole, bos=spec.bos, bos_each_window=spec.bos_each_window) if has_bos else whole


def _sources(data: TextData) -> list[infer.Text]:
    if isinstance(data := as_frames(data), Mapping):
        return [data]
    if isinstance(data, np.ndarray):
        return [StoredArray.holding(data)]
    items: Any = [data] if isinstance(data, str | os.PathLike) else list(data)
    if all(isinstance(item, str | os.PathLike) for item in items):
        return [source for item in items for source in sources_of(Path(item))]
    if all(isinstance(item, Frame) for item in items):  # Of a table that is streamed.
        raise InputError("a text is read whole before it is scored, so give a Dataset, not an IterableDataset")
    return [StoredArray.holding(items)]


def _windows(spec: WindowSpec, corpus: Corpus, options: TextOptions, assets: Assets) -> Windows:
    if options.masked:
        return MaskedWindows(spec, corpus, assets)
    return Pairs(spec, corpus) if spec.encoder else Windows(spec, corpus)


def _read(
    source: infer.Text, corpus: Corpus, options: TextOptions, spec: WindowSpec, assets: Assets, resources: ExitStack
) -> Corpus:
    if not infer.has_columns(source):
        if spec.encoder is not None:
            raise InputError(f"an encoder-decoder model needs a table with two columns, which {name_of(source)} is not")
        if options.prompt is not None:
            raise InputError(f"prompt {options.prompt!r} names a column, but {name_of(source)} is not a table")
        options = replace(options, column=None)
    if isinstance(source, Path) and infer.is_plain_text(source):
        corpus.add_plain_text(source)
        if options.documents:
            corpus.findings.add("one_document", "note", "a text file is one document; a table has one in each row")
        return corpus
    with blaming(name_of(source)), ExitStack() as reading:
        table, findings = reading.enter_context(closing(infer.as_table(source, options.column))), Findings()
        columns = infer.infer_text(table, options, spec.encoder, assets, findings)
        if spec.encoder is not None:
            add_pairs(corpus, table, columns, spec.encoder, assets)
            if not spec.encoder.roles:
                resources.push(reading.pop_all())
        elif columns.are_chats:
            tools = None if columns.tools is None else table.column(columns.tools)
            add_chats(corpus, table.column(columns.column), tools, assets.tokenizer)
        else:
            corpus.add_table(table, columns)
        corpus.findings.merge(findings)
    return corpus


def _totals(files: Sequence[Corpus], spec: WindowSpec, is_masked: bool) -> dict[str, Any]:
    is_text = all(each.text_bytes is not None for each in files)
    totals = {
        "tokens": sum(each.scored_tokens for each in files),
        "bytes": sum(each.text_bytes or 0 for each in files) if is_text else None,
        "joined_rows": sum(each.joined_rows for each in files) or None,
    }
    if is_masked:
        totals["masked"] = True
    if spec.encoder is not None:  # There are no windows to describe.
        totals |= {"context": None, "stride": None}
    if spec.are_documents:
        totals["documents"] = sum(len(each.lengths) for each in files)
        totals["words"] = sum(each.words for each in files) if totals["bytes"] else None
    return totals


def _about_rows(spec: WindowSpec, files: Sequence[Corpus], windows: Sequence[Windows]) -> Iterator[Finding]:
    if joined := sum(each.joined_rows for each in files):
        yield Finding("joined", "note", f"{joined:,} rows are joined into running text; --documents scores each alone")
    if short := sum(np.count_nonzero(each.counts == 0) for each in windows):
        yield Finding("short", "note", f"{short:,} of the sequences have no token to score")
    if cut := sum(np.count_nonzero(each.origins * each.counts) for each in windows):
        yield Finding("cut", "warning", f"{cut:,} of the prompts lose their start, to fit in --context {spec.context}")
    if files[0].chats_digest and (long := sum(np.count_nonzero(each.counts > 1) for each in windows)):
        found = f"{long:,} of the chats are longer than --context {spec.context}"
        yield Finding("cut", "warning", f"{found}, so their later turns are scored without their start")


def _about_bos(
    spec: WindowSpec, files: Sequence[Corpus], windows: Sequence[Windows], added: int | None
) -> Iterator[Finding]:
    """`added` is the token that the tokenizer puts before every text."""
    bos = spec.bos
    if count := sum(np.count_nonzero(own.counts * each.had_bos) for each, own in zip(files, windows, strict=True)):
        taken = f"{count:,} of the sequences already begin with token {bos}, so they get no second"
        yield Finding("has_bos", "note", taken)
    has_later = any((each.counts > 1).any() or (each.origins * each.counts).any() for each in windows)
    if spec.bos_each_window and bos == added:
        yield Finding("bos", "note", f"every window begins with token {bos}, which the tokenizer adds; see --no-bos")
    elif bos is None and added is not None:
        yield Finding("bos", "note", f"token {added}, which the tokenizer puts before every text, is not added")
    elif bos is not None and has_later and not spec.bos_each_window:
        found = f"the windows that start inside a sequence lack token {bos}"
        yield Finding("bos", "note", f"{found}; a model that relies on it, such as Gemma, needs --bos-each-window")
