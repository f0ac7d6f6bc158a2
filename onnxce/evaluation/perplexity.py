"""Perplexity of a causal language model, by Hugging Face's sliding-window recipe."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from onnxce.configuration import LOSS_KEYS
from onnxce.dtypes import Array
from onnxce.errors import InputError, from_keywords, whole_number
from onnxce.evaluation.data.corpus import Corpus, Given, has_columns
from onnxce.evaluation.data.readers import sources_of
from onnxce.evaluation.data.sequences import ROLES, roles_of
from onnxce.evaluation.data.side_files import MAX_TOKEN_ID, SideFiles
from onnxce.evaluation.data.windows import IGNORED, WindowFormat, WindowInputs
from onnxce.evaluation.model.feeding import data_inputs, fixed_size
from onnxce.evaluation.opening import Openable, Opener, open_one
from onnxce.evaluation.options import Options
from onnxce.evaluation.result import Result
from onnxce.evaluation.running.conclusion import delivered
from onnxce.evaluation.running.run import run
from onnxce.evaluation.tasks.language_modelling import LanguageModelling
from onnxce.evaluation.tasks.task import Setup
from onnxce.files import PathLike
from onnxce.findings import collecting
from onnxce.graph.signature import TensorSpec
from onnxce.loss import Loss, flag
from onnxce.npy_files import StoredArray

DEFAULT_CONTEXT = 512
MAX_CONTEXT = 2**21
# Perplexity has one definition, whatever a model's own loss has. Only the kind of scores is left to the model.
NEXT_TOKEN_LOSS = Loss(ignore_index=IGNORED).with_defaults(
    **{key: getattr(Loss, key) for key in LOSS_KEYS if key != "input_kind"}
)

Data = PathLike | Sequence[PathLike] | Array | Sequence[Sequence[int]] | Mapping[str, Any]
Specs = Sequence[Mapping[str, TensorSpec]]


@collecting()
def perplexity(
    model: Openable,
    data: Data,
    *,
    tokenizer: PathLike | None = None,
    context: int | None = None,
    stride: int | None = None,
    bos: bool | int | None = None,
    column: str | None = None,
    documents: bool = False,
    prompt: str | None = None,
    bos_each_window: bool | None = None,
    pad_id: int | None = None,
    **options: Any,
) -> Result:
    """Score each token once, in the first window where it is not the first token.

    Args:
        model: An `onnx.ModelProto` or a path.
        data: Files of text, tables or token ids; or token ids, or a mapping of columns. Windows never span files.
        tokenizer: A tokenizer.json, its folder or a hub name; by default the one beside the model.
        context: Tokens in a window; by default the model's fixed length, or 512.
        stride: Tokens from one window's start to the next; by default half the context.
        bos: Put the beginning-of-sequence token, or the token with this id, before each sequence. By default that
            is done if the tokenizer adds one.
        column: A table's column of text or token ids; by default `text`, or else `input_ids`.
        documents: Score each row of text alone, in place of joining them.
        prompt: A column that is read before each row's text, and not scored. It implies `documents`.
        bos_each_window: Begin every window with the beginning-of-sequence token, or the one that `bos` names.
            By default that is done if the tokenizer adds one, unless `bos` is false.
        pad_id: The token that rows of ids are padded with; by default the one that the model's files name.
        options: As for `evaluate`.
    """
    chosen = from_keywords(Options, options)
    reading = (tokenizer, context, stride, bos, column, documents, prompt, bos_each_window, pad_id)
    results = perplexity_of_all(partial(open_one, model, chosen), data, chosen, *reading)
    return delivered(results[-1], chosen.strict)


def perplexity_of_all(
    open_models: Opener,
    data: Data,
    options: Options,
    tokenizer: PathLike | None = None,
    context: int | None = None,
    stride: int | None = None,
    bos: bool | int | None = None,
    column: str | None = None,
    documents: bool = False,
    prompt: str | None = None,
    bos_each_window: bool | None = None,
    pad_id: int | None = None,
) -> list[Result]:
    sources, models = _sources(data), open_models(NEXT_TOKEN_LOSS, None)
    setup = Setup(options, models, shift=True)
    if column is not None and not any(map(has_columns, sources)):
        raise InputError(f"column {column!r} was given, but no file is a table")
    side = SideFiles(setup.notes, tokenizer, pad_id=pad_id)
    first, is_in_each = _bos(side, bos, bos_each_window)
    is_bos_sought = bos is True or (bos is None and bos_each_window is True)
    uses_tokenizer = tokenizer is not None or (is_bos_sought and side.tokenizer_if_any is not None)

    format = window_format([each.inputs for each in setup.models], side, context, stride, setup.is_static)
    format = replace(format, bos=first, bos_each_window=is_in_each, has_prompts=prompt is not None)
    corpus = Corpus(side, column, prompt, flag("documents", documents) or prompt is not None, first)
    with TemporaryFile() as spool:  # The system removes it, even after a kill.
        return run(models, LanguageModelling(setup, format, corpus, sources, uses_tokenizer, spool), options)


def _bos(side: SideFiles, bos: bool | int | None, each_window: bool | None) -> tuple[int | None, bool]:
    """The token that begins each sequence, if any, and whether it begins every window."""
    if each_window is None:
        each_window = side.added_bos is not None and bos is not False
    elif flag("bos_each_window", each_window) and bos is False:
        raise InputError("--no-bos and --bos-each-window contradict each other")
    if not isinstance(bos, bool | None):
        return whole_number("bos", bos, 0, MAX_TOKEN_ID), each_window
    if not (bos or each_window):
        return side.added_bos if bos is None else None, False
    if side.bos_id is None:
        raise InputError("neither the tokenizer nor the model's files name a beginning-of-sequence token; use --bos-id")
    return side.bos_id, each_window


def window_format(
    specs: Specs,
    side: SideFiles,
    context: int | None,
    stride: int | None,
    is_static: bool,
    usual: int = DEFAULT_CONTEXT,
) -> WindowFormat:
    """Unless it is given or fixed, the context is the `usual` one, or the model's limit if that is less."""
    roles, fixed, limit = _roles(specs), _fixed_length(specs), side.most_positions
    limit = fixed or limit
    context = whole_number(
        "context", fixed or min(usual, limit or usual) if context is None else context, 2, MAX_CONTEXT
    )
    if limit is not None and context > limit:
        raise InputError(f"context {context} is more than the {limit} positions that the model takes")
    stride = (
        context // 2 if stride is None else whole_number(f"the stride, with context {context},", stride, 1, context)
    )
    inputs = WindowInputs(roles, fixed or (context if is_static else None), side.first_position)
    return WindowFormat(inputs, context, stride)


def _sources(data: Data) -> list[Given]:
    if isinstance(data, Mapping):
        return [data]
    items: Any = [data] if isinstance(data, str | os.PathLike) else data if isinstance(data, np.ndarray) else list(data)
    if isinstance(items, list) and all(isinstance(item, str | os.PathLike) for item in items):
        return [source for item in items for source in sources_of(Path(item))]
    return [StoredArray.holding(items)]


def _fixed_length(specs: Specs) -> int | None:
    """The sequence length that the models insist on."""
    lengths = set(filter(None, (fixed_size(each, 1) for each in specs)))
    if 1 in lengths:
        raise InputError(
            "the model takes one token at a time, so it is a decoder's later steps alone; "
            "give the export that reads a whole prompt, such as decoder_model_merged.onnx"
        )
    if len(lengths) > 1:
        raise InputError(f"the model and its baseline have different fixed sequence lengths, {sorted(lengths)}")
    return next(iter(lengths), None)


def _roles(specs: Specs) -> dict[str, str]:
    roles: dict[str, str] = {}
    for inputs in map(data_inputs, specs):
        own = roles_of(inputs)
        if own.keys() != inputs.keys() or "tokens" not in own.values():
            raise InputError(
                f"this does not look like a causal language model: its inputs are {list(inputs)}, "
                f"and onnxce can make {', '.join(ROLES)}, num_logits_to_keep and an empty cache"
            )
        roles |= {name: own[name] for name in inputs}
    return roles
