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
from onnxce.data.collate import ROLES, roles_of
from onnxce.data.corpus import Corpus, rows_of_ids
from onnxce.data.infer.inputs import mask_column
from onnxce.data.padding import SAMPLE_ROWS, ends_are_text, is_additive
from onnxce.data.readers import READERS, is_table, sources_of
from onnxce.data.readers.delimited import DELIMITED_SUFFIXES, read_prose
from onnxce.data.readers.rows import suffix_of
from onnxce.data.spec import MAX_LENGTH, PaddingSpec, Signature, TextOptions, TextSpec, WindowSpec, fixed_size
from onnxce.data.table import Given, Table
from onnxce.errors import InputError, match_name, whole_number
from onnxce.findings import Findings
from onnxce.graph.own_loss import LABEL_NAMES
from onnxce.loss import flag
from onnxce.npy_files import StoredArray, open_npy

Text = Path | Mapping[str, Any] | StoredArray

DEFAULT_CONTEXT = 512

_TEXT, _IDS = "text", "input_ids"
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


def is_running_text(source: Given, model: Signature, scores_each_token: bool, has_column: bool) -> bool:
    """Whether a table or an array is `perplexity`'s kind of data, and not examples to be fed as they are."""
    if (roles := _token_roles(model)) is None:
        return False
    if not has_columns(source):  # A lone array of bytes holds pixels.
        return all(spec.dtype.itemsize > 1 for spec in model.inputs.values())
    if not scores_each_token:
        return False
    first = sources_of(source)[0] if isinstance(source, Path) else source
    with suppress(InputError), closing(Table(first)) as table:
        columns = {str(name).strip().lower(): name for name in table.names}
        ranks = {key: len(table.column(columns[key]).stored.shape) for key in columns.keys() & {_IDS, *LABEL_NAMES}}
        has_token_labels = any(ranks.get(name, 0) > 1 for name in LABEL_NAMES)
        has_other_inputs = any(name.lower() in columns for name in roles if roles[name] in ("positions", "zeros"))
        are_rows_of_ids = not (table.has_rows or has_column or ranks.get(_IDS) == 1 or _TEXT in columns)
        return not (has_token_labels or has_other_inputs or are_rows_of_ids)
    return True  # It is prose in one column.


def as_table(source: Text, column: str | None) -> Table:
    """A lone array is a column of ids."""
    if isinstance(source, StoredArray):
        return Table({_IDS: source})
    if isinstance(source, Path) and not has_columns(source):
        return Table({_IDS: open_npy(source)})
    return Table(source, partial(read_prose, column=column or _TEXT)) if is_delimited(source) else Table(source)


def infer_text(table: Table, options: TextOptions, assets: Assets, findings: Findings) -> TextSpec:
    def find(name: str, flag: str) -> str:
        return match_name(table.names, [name], f"the column {name!r} (see {flag})")

    names = {str(name).strip().lower() for name in table.names}
    usual = _IDS if _IDS in names and _TEXT not in names else _TEXT
    column = table.column(find(options.column or usual, "--column"))
    if column.has_cells and len(column.stored.shape) == 1 and column.name.strip().lower() != _IDS:
        prompt = None if options.prompt is None else find(options.prompt, "--prompt")
        if prompt == column.name:
            raise InputError(f"the column {prompt!r} cannot be both the prompt and the text; see --column")
        return TextSpec(column.name, prompt, options.documents)

    if options.prompt is not None:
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


def infer_bos(assets: Assets, bos: bool | int | None, each_window: bool | None) -> tuple[int | None, bool]:
    """The token that begins each sequence, if any, and whether it begins every window."""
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
    roles, fixed = _roles(models), _fixed_length(models)
    limit = assets.most_positions if fixed is None else fixed
    if options.context is None:
        context = whole_number("context", fixed or min(usual, limit or usual), 2, MAX_LENGTH)
    else:
        context = whole_number("context", options.context, 2, MAX_LENGTH)
    if limit is not None and context > limit:
        raise InputError(f"context {context} is more than the {limit} positions that the model takes")
    stride = context // 2
    if options.stride is not None:
        stride = whole_number(f"the stride, with context {context},", options.stride, 1, context)
    padded_length = fixed or (context if is_static else None)
    has_prompts = options.prompt is not None
    return WindowSpec(roles, context, stride, padded_length, assets.first_position, has_prompts=has_prompts)


def _fixed_length(models: Sequence[Signature]) -> int | None:
    """The sequence length that the models insist on."""
    lengths = set(filter(None, (fixed_size(model.inputs, 1) for model in models)))
    if 1 in lengths:
        found = "the model takes one token at a time, so it is a decoder's later steps alone"
        raise InputError(f"{found}; give the export that reads a whole prompt, such as decoder_model_merged.onnx")
    if len(lengths) > 1:
        raise InputError(f"the model and its baseline have different fixed sequence lengths, {sorted(lengths)}")
    return next(iter(lengths), None)


def _token_roles(model: Signature) -> dict[str, str] | None:
    """None unless the model takes tokens, and nothing but what follows from them."""
    roles = roles_of(model.inputs)
    return roles if "tokens" in roles.values() and roles.keys() == model.inputs.keys() else None


def _roles(models: Sequence[Signature]) -> dict[str, str]:
    roles: dict[str, str] = {}
    for model in models:
        if (own := _token_roles(model)) is None:
            found = f"this does not look like a causal language model: its inputs are {list(model.inputs)}"
            raise InputError(f"{found}, and onnxce can make {', '.join(ROLES)}, num_logits_to_keep and an empty cache")
        roles |= {name: own[name] for name in model.inputs}
    return roles


def with_usual_length(spec: WindowSpec, files: Sequence[Corpus]) -> WindowSpec:
    if spec.padded_length is not None or all(len(set(each.lengths)) < 2 for each in files):
        return spec
    lengths = np.concatenate([np.array(each.lengths) for each in files]) + 1
    read = np.minimum(lengths, spec.context)
    return replace(spec, usual_length=math.ceil(np.average(read, weights=lengths / read)))
