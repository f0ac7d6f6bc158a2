"""Perplexity of a causal language model, by Hugging Face's sliding-window recipe."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import InputError, from_keywords, whole_number
from onnxce.evaluation.data.sequences import ROLES, roles_of
from onnxce.evaluation.data.texts import has_columns
from onnxce.evaluation.data.tokenizer import Tokenizer, load_tokenizer, locate_tokenizer
from onnxce.evaluation.data.windows import IGNORED, WindowFormat
from onnxce.evaluation.model.feeding import data_inputs, fixed_size
from onnxce.evaluation.model.model_file import ModelFile
from onnxce.evaluation.model.notes import ModelNotes
from onnxce.evaluation.options import Options, Setup
from onnxce.evaluation.result import Result
from onnxce.evaluation.running.run import run
from onnxce.evaluation.tasks.language_modelling import LanguageModelling, needs_tokenizer
from onnxce.files import PathLike
from onnxce.graph.model_files import ModelLike
from onnxce.graph.signature import TensorSpec
from onnxce.loss import Loss

DEFAULT_CONTEXT = 512
MAX_CONTEXT = 2**21


def perplexity(
    model: ModelLike | ModelFile,
    data: PathLike | Sequence[PathLike] | Array,
    *,
    tokenizer: PathLike | None = None,
    context: int | None = None,
    stride: int | None = None,
    bos: bool | int = False,
    column: str | None = None,
    **options: Any,
) -> Result:
    """Score each token once, in the first window where it is not the first token.

    Args:
        model: An `onnx.ModelProto` or a path.
        data: Text, JSON Lines, Parquet or .npy files, or an array of token ids. Windows never span files.
        tokenizer: A tokenizer.json, its folder or a hub name; by default the one beside the model.
        context: Tokens in a window; by default the model's fixed length, or 512.
        stride: Tokens from one window's start to the next; by default half the context.
        bos: Put the beginning-of-sequence token, or the token with this id, before each sequence.
        column: The text column of JSON Lines and Parquet files; by default `text`.
        options: As for `evaluate`.
    """
    chosen, sources = from_keywords(Options, options), _sources(data)
    setup = Setup(chosen, model, Loss(ignore_index=IGNORED), shift=True)
    specs, notes, words = [each.inputs for each in setup.models], setup.model.notes, None
    if column is not None and not any(isinstance(source, Path) and has_columns(source) for source in sources):
        raise InputError(f"column {column!r} was given, but no file is JSON Lines or Parquet")
    if any(map(needs_tokenizer, sources)) or tokenizer is not None or bos is True:
        tokenizer_file = locate_tokenizer(tokenizer, notes).absolute()
        words, notes = load_tokenizer(tokenizer_file), notes.also_in(tokenizer_file.parent)

    format = window_format(specs, notes, context, stride, _bos_id(bos, words, notes), setup.is_static)
    with ExitStack() as resources:
        return run(LanguageModelling(setup, format, sources, words, column or "text", resources))


def window_format(
    specs: Sequence[Mapping[str, TensorSpec]],
    notes: ModelNotes,
    context: int | None,
    stride: int | None,
    bos: int | None,
    is_static: bool,
) -> WindowFormat:
    context, fixed_length = _context(context, specs, notes)
    stride = (
        context // 2 if stride is None else whole_number(f"the stride, with context {context},", stride, 1, context)
    )
    return WindowFormat(_roles(specs), context, stride, fixed_length or (context if is_static else None), bos)


def _sources(data: PathLike | Sequence[PathLike] | Array) -> list[Any]:
    if isinstance(data, str | os.PathLike):
        return [Path(data)]
    if isinstance(data, np.ndarray):
        return [data]
    items = list(data)
    if all(isinstance(item, str | os.PathLike) for item in items):
        return [Path(item) for item in items]
    try:
        return [np.asarray(items)]
    except ValueError:
        raise InputError("sequences of token ids must all have one length; put others in files of their own") from None


def _context(asked: int | None, specs: Sequence[Mapping[str, TensorSpec]], notes: ModelNotes) -> tuple[int, int | None]:
    """The window's length, and the sequence length that the model insists on."""
    lengths = set(filter(None, (fixed_size(each, 1) for each in specs)))
    if len(lengths) > 1:
        raise InputError(f"the model and its baseline have different fixed sequence lengths, {sorted(lengths)}")
    fixed = next(iter(lengths), None)
    limit = fixed or notes.size("context_length", "max_position_embeddings", "n_positions")
    context = fixed or min(DEFAULT_CONTEXT, limit or DEFAULT_CONTEXT) if asked is None else asked
    whole_number("context", context, 2, MAX_CONTEXT)
    if limit is not None and context > limit:
        raise InputError(f"context {context} is more than the {limit} positions that the model takes")
    return context, fixed


def _roles(specs: Sequence[Mapping[str, TensorSpec]]) -> tuple[tuple[str, str], ...]:
    roles: dict[str, str] = {}
    for inputs in map(data_inputs, specs):
        own = roles_of(inputs)
        if own.keys() != inputs.keys() or "tokens" not in own.values():
            raise InputError(
                f"this does not look like a causal language model: its inputs are {list(inputs)}, "
                f"and onnxce can make {', '.join(ROLES)} and an empty past_key_values"
            )
        roles |= {name: own[name] for name in inputs}
    return tuple(roles.items())


def _bos_id(bos: bool | int, words: Tokenizer | None, notes: ModelNotes) -> int | None:
    if not isinstance(bos, bool):
        return whole_number("bos", bos, 0, 2**31 - 1)
    found = words.bos_id(notes) if bos and words else None
    if bos and found is None:
        raise InputError("neither the tokenizer nor the model's files name a beginning-of-sequence token; use --bos-id")
    return found
