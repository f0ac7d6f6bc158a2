"""What a language model is scored on: the kind of each file, its columns, the windows and the BOS token."""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from onnxce.data.assets import MAX_TOKEN_ID, Assets
from onnxce.data.collate import DECODER_TOKENS, ROLES, roles_of
from onnxce.data.corpus import Corpus, cells_of, rows_of_ids
from onnxce.data.infer.inputs import holds_words, mask_column
from onnxce.data.padding import SAMPLE_ROWS, ends_are_text, is_additive
from onnxce.data.readers import READERS, is_table, sources_of
from onnxce.data.readers.delimited import DELIMITED_SUFFIXES, read_prose
from onnxce.data.readers.rows import suffix_of
from onnxce.data.spec import (
    MAX_LENGTH,
    EncoderSpec,
    PaddingSpec,
    Signature,
    Specs,
    TextOptions,
    TextSpec,
    WindowSpec,
    fixed_size,
)
from onnxce.data.table import BadCellError, Column, Given, Table, nested
from onnxce.dtypes import is_float
from onnxce.errors import InputError, flag_of, match_name, whole_number
from onnxce.findings import Findings
from onnxce.graph.own_loss import LABEL_NAMES
from onnxce.loss import flag
from onnxce.npy_files import StoredArray, open_npy

Text = Path | Mapping[str, Any] | StoredArray

DEFAULT_CONTEXT = 512

_TOKENS_OF_FEATURES = 512  # What one example of them counts as, for the size of a batch.
_TEXT, _IDS, _MESSAGES = "text", "input_ids", "messages"
_DECODER_ROLES = {DECODER_TOKENS: "tokens", "decoder_attention_mask": "mask"}
_NOT_TEXT = (".onnx", ".gz", ".zip", ".pdf", ".xlsx", ".arrow")


def has_columns(source: Text) -> bool:
    if isinstance(source, Path):
        return source.is_dir() or is_table(source) or source.suffix.lower() in READERS
    return isinstance(source, Mapping)


def is_delimited(source: Text) -> bool:
    return isinstance(source, Path) and suffix_of(source) in DELIMITED_SUFFIXES


def is_plain_text(source: Text) -> bool:
    if not isinstance(source, Path) or has_columns(source):
        return False
    if (suffix := source.suffix.lower()) in _NOT_TEXT:
        raise InputError(f"{source}: expected plain text, .npy or {', '.join(READERS)}, not a {suffix} file")
    return suffix != ".npy"


def is_running_text(source: Given, model: Signature, scores_each_token: bool, column: str | None) -> bool:
    """Whether a table or an array is `perplexity`'s kind of data, and not examples to be fed as they are."""
    roles, is_pair = _token_roles(model.inputs) or {}, DECODER_TOKENS in model.inputs
    if not (roles or is_pair):
        return False
    if not has_columns(source):  # A lone array of bytes holds pixels.
        return all(spec.dtype.itemsize > 1 for spec in model.inputs.values())
    if not scores_each_token:
        return False
    first = sources_of(source)[0] if isinstance(source, Path) else source
    with suppress(InputError), closing(Table(first)) as table:
        columns = {str(name).strip().lower(): name for name in table.names}
        if is_pair:
            return DECODER_TOKENS not in columns
        if holds_words(table, [columns[key] for key in columns.keys() & {str(column).strip().lower()}]):
            return False
        ranks = {key: len(table.column(columns[key]).stored.shape) for key in columns.keys() & {_IDS, *LABEL_NAMES}}
        has_token_labels = any(ranks.get(name, 0) > 1 for name in LABEL_NAMES)
        has_other_inputs = any(name.lower() in columns for name in roles if roles[name] in ("positions", "zeros"))
        are_rows_of_ids = not (table.has_rows or column or ranks.get(_IDS) == 1 or _TEXT in columns)
        return not (has_token_labels or has_other_inputs or are_rows_of_ids)
    return True  # It is prose in one column.


def as_table(source: Text, column: str | None) -> Table:
    """A lone array is a column of ids."""
    if isinstance(source, StoredArray):
        return Table({_IDS: source})
    if isinstance(source, Path) and not has_columns(source):
        return Table({_IDS: open_npy(source)})
    return Table(source, partial(read_prose, column=column or _TEXT)) if is_delimited(source) else Table(source)


def infer_text(
    table: Table, options: TextOptions, encoder: EncoderSpec | None, assets: Assets, findings: Findings
) -> TextSpec:
    def find(name: str, flag: str) -> str:
        return match_name(table.names, [name], f"the column {name!r} (see {flag})")

    names = {str(name).strip().lower(): name for name in table.names}
    usual = next(filter(names.__contains__, (_TEXT, "labels") if encoder else (_TEXT, _IDS, _MESSAGES)), _TEXT)
    column = table.column(find(options.column or usual, "--column"))
    features = next(iter(encoder.inputs)) if encoder and not encoder.roles else None
    prompt = find(asked, "--prompt") if (asked := options.prompt or features) else None
    if prompt == column.name:
        raise InputError(f"the column {prompt!r} cannot be both the prompt and the text; see --column")
    if options.column is None and usual != _MESSAGES and _MESSAGES in names:
        taken = f"the column {column.name!r} is scored; --column {_MESSAGES} scores the assistant's turns alone"
        findings.add("columns", "note", taken)
    if _holds_chats(column):
        if prompt is not None or options.masked:
            raise InputError(f"{column.name!r} holds chats, which need a causal model, and no --prompt or --masked")
        return TextSpec(column.name, are_chats=True, tools=names.get("tools"))
    if column.has_cells and len(column.stored.shape) == 1 and column.name.strip().lower() != _IDS:
        return TextSpec(column.name, prompt, options.documents)
    if encoder is not None and len(column.stored.shape) == 2:
        return TextSpec(column.name, prompt, are_ids=True)

    if prompt is not None:
        raise InputError(f"a prompt needs one text in each row, but {column.name!r} holds numbers or lists")
    stored, mask = column.stored, mask_column(table)
    is_one_column = stored.shape[1:] == (1,) and not stored.may_vary
    if len(stored.shape) not in (1, 2) or is_one_column or not (stored.dtype.kind in "iu" or stored.may_vary):
        wanted = "integers of shape (tokens,) or (sequences, tokens)"
        raise InputError(f"token ids must be {wanted}, not {stored.dtype} {stored.shape}")
    if mask is not None and (shape := table.column(mask).stored.shape) != stored.shape:
        raise InputError(f"{mask!r} has shape {shape}, and {column.name!r} has shape {stored.shape}")
    if "labels" in names:
        findings.add("labels", "note", "the labels are not read; `eval --shift` scores just those")
    padding = PaddingSpec(
        mask_is_additive=mask is not None and is_additive(rows_of_ids(table.column(mask))),
        keeps_ends=len(stored.shape) == 2 and ends_are_text(list(islice(rows_of_ids(column), SAMPLE_ROWS)), assets),
    )
    return TextSpec(column.name, are_ids=True, mask=mask, padding=padding)


def _holds_chats(column: Column) -> bool:
    """By its first cell, which may be JSON, as in a CSV file."""
    with suppress(BadCellError):
        first = nested(next(cells_of(column), None)) if column.has_cells else None
        if isinstance(first, list) and first and all(isinstance(each, Mapping) for each in first):
            return len(column.stored.shape) > 1 or "role" in first[0]
    return False


def infer_bos(assets: Assets, options: TextOptions) -> tuple[int | None, bool]:
    """The token that begins each sequence, if any, and whether it begins every window."""
    bos, each_window = options.bos, options.bos_each_window
    if options.masked:
        _refuse_given(options, ("bos", "bos_each_window"), "with --masked, each window has all its special tokens")
        _ = assets.mask_id  # Before a long text is read.
    if each_window is None:
        each_window = assets.added_bos is not None and bos is not False
    elif flag("bos_each_window", each_window) and bos is False:
        raise InputError("--no-bos and --bos-each-window contradict each other")
    if not isinstance(bos, bool | None):
        return whole_number("bos", bos, 0, MAX_TOKEN_ID), each_window
    if not (bos or each_window):
        return assets.added_bos if bos is None else None, False
    if assets.bos_id is None:
        raise InputError("neither the tokenizer nor the model's files name a beginning-of-sequence token; use --bos-id")
    return assets.bos_id, each_window


def infer_windows(
    models: Sequence[Signature], assets: Assets, options: TextOptions, is_static: bool, usual: int = DEFAULT_CONTEXT
) -> WindowSpec:
    """Unless it is given or fixed, the context is the `usual` one, or the model's limit if that is less."""
    inputs, encoder = [model.inputs for model in models], _encoder(models, assets, options)
    if encoder is not None:
        inputs = [{name: own[name] for name in _DECODER_ROLES if name in own} for own in inputs]
    roles = {name: _DECODER_ROLES[name] for own in inputs for name in own} if encoder else _roles(inputs)
    fixed = _fixed_length(inputs)
    limit = min(filter(None, [fixed or assets.most_positions, *(each.most_tokens for each in models)]), default=None)
    if options.context is None:
        context = whole_number("context", min(fixed or usual, limit or usual), 2, MAX_LENGTH)
    else:
        context = whole_number("context", options.context, 2, MAX_LENGTH)
    if limit is not None and context > limit:
        raise InputError(f"context {context} is more than the {limit} positions that the model takes")
    stride = context // 2
    if options.stride is not None:
        stride = whole_number(f"the stride, with context {context},", options.stride, 1, context)
    padded_length = fixed or (context if is_static else None)
    spec = WindowSpec(roles, context, stride, padded_length, assets.first_position, encoder=encoder)
    has_prompts = options.prompt is not None or encoder is not None
    if options.masked and has_prompts:
        raise InputError("--masked scores a text by itself, so it goes with neither --prompt nor an encoder-decoder")
    return replace(spec, has_prompts=has_prompts, are_documents=options.documents or has_prompts)


def _encoder(models: Sequence[Signature], assets: Assets, options: TextOptions) -> EncoderSpec | None:
    if len(kinds := {DECODER_TOKENS in model.inputs for model in models}) > 1:
        raise InputError("only some of the models have an encoder and a decoder, so they cannot be compared")
    if not any(kinds):
        return None
    _refuse_given(options, ("stride", "bos", "bos_each_window"), "an encoder-decoder model scores each target whole")
    inputs = {name: spec for model in models[::-1] for name, spec in model.inputs.items() if name not in _DECODER_ROLES}
    if (roles := _token_roles(inputs)) is None:
        if len(inputs) != 1 or not all(is_float(spec.dtype) for spec in inputs.values()):
            raise InputError(f"onnxce gives an encoder tokens or one array of features, but it takes {list(inputs)}")
        return EncoderSpec(inputs, {})
    if options.prompt is None:
        raise InputError("an encoder-decoder model needs the column that its encoder reads; name it with --prompt")
    fixed = fixed_size(inputs, 1)
    most = min(filter(None, [assets.max_tokens_of_text(fixed), options.context]), default=None)
    return EncoderSpec(inputs, roles, most, fixed, assets.pad_id or 0)


def _refuse_given(options: TextOptions, names: Sequence[str], why: str) -> None:
    for name in (name for name in names if getattr(options, name) is not None):
        raise InputError(f"{flag_of(name)} was set, but {why}")


def _fixed_length(inputs: Sequence[Specs]) -> int | None:
    """The sequence length that the models insist on."""
    lengths = set(filter(None, (fixed_size(own, 1) for own in inputs)))
    if 1 in lengths:
        found = "the model takes one token at a time, and gives no cache to go on from"
        raise InputError(f"{found}; give the export that reads a whole prompt, such as decoder_model_merged.onnx")
    if len(lengths) > 1:
        raise InputError(f"the model and its baseline have different fixed sequence lengths, {sorted(lengths)}")
    return next(iter(lengths), None)


def _token_roles(inputs: Specs) -> dict[str, str] | None:
    """None unless a model takes tokens, and nothing but what follows from them."""
    roles = roles_of(inputs)
    return roles if "tokens" in roles.values() and roles.keys() == inputs.keys() else None


def _roles(of_models: Sequence[Specs]) -> dict[str, str]:
    roles: dict[str, str] = {}
    for inputs in of_models:
        if (own := _token_roles(inputs)) is None:
            found = f"this does not look like a causal language model: its inputs are {list(inputs)}"
            raise InputError(f"{found}, and onnxce can make {', '.join(ROLES)}, num_logits_to_keep and a cache")
        roles |= {name: own[name] for name in inputs}
    return roles


def with_lengths_of_data(spec: WindowSpec, files: Sequence[Corpus], is_static: bool) -> WindowSpec:
    if spec.encoder is not None:
        prompts = [each.prompts for each in files if isinstance(each.prompts, Corpus)]
        lengths = np.array([length for each in prompts for length in each.lengths] or [_TOKENS_OF_FEATURES])
        length = spec.encoder.padded_length or (int(lengths.max()) if is_static else None)
        usual = math.ceil(lengths.mean()) + spec.context // 2
        return replace(spec, usual_length=usual, encoder=replace(spec.encoder, padded_length=length))
    if spec.padded_length is not None or all(len(set(each.lengths)) < 2 for each in files):
        return spec
    lengths = np.concatenate([np.array(each.lengths) for each in files]) + 1
    read = np.minimum(lengths, spec.context)
    return replace(spec, usual_length=math.ceil(np.average(read, weights=lengths / read)))
