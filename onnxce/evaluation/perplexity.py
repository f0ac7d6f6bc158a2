"""Perplexity of a causal language model, by Hugging Face's sliding-window recipe."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import InputError, from_keywords, whole_number
from onnxce.evaluation.feeding import data_inputs, fixed_size
from onnxce.evaluation.model_notes import ModelNotes, folder_of
from onnxce.evaluation.options import Options
from onnxce.evaluation.run import run_job
from onnxce.evaluation.summary import Result
from onnxce.evaluation.tally import position_bin_width
from onnxce.evaluation.texts import has_columns
from onnxce.evaluation.tokenizer import Tokenizer, load_tokenizer, locate_tokenizer
from onnxce.evaluation.windows import IGNORED, ROLES, WindowFormat
from onnxce.files import PathLike
from onnxce.graph.model_files import ModelLike
from onnxce.graph.signature import TensorSpec
from onnxce.loss import Loss

DEFAULT_CONTEXT = 512
MAX_CONTEXT = 2**21

_TOKENS_A_BATCH = 2048
_WINDOWS_A_SHARD = 8


def perplexity(
    model: ModelLike,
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
    scoring = chosen.scoring(Loss(ignore_index=IGNORED))
    specs = chosen.specs(model, scoring)
    is_text = any(isinstance(source, Path) and source.suffix.lower() != ".npy" for source in sources)
    if column is not None and not any(isinstance(source, Path) and has_columns(source) for source in sources):
        raise InputError(f"column {column!r} was given, but no file is JSON Lines or Parquet")
    tokenizer_file = words = None
    if is_text or tokenizer is not None or bos is True:
        tokenizer_file = locate_tokenizer(tokenizer, folder_of(model)).absolute()
        words = load_tokenizer(tokenizer_file)
    notes = ModelNotes(folder_of(model), folder_of(tokenizer_file))

    context, fixed_length = _context(context, specs, notes)
    stride = (
        context // 2 if stride is None else whole_number(f"the stride, with context {context},", stride, 1, context)
    )
    padded_length = fixed_length or (context if scoring.target.static_shapes else None)
    bos_id = _bos_id(bos, words, notes)
    format = WindowFormat(_roles(specs), context, stride, padded_length, bos_id, tokenizer_file, column or "text")
    batch_size = chosen.settled_batch_size(specs, max(min(_TOKENS_A_BATCH // context, 64), 1))
    job = chosen.job(model, scoring, format, batch_size)

    lengths, tokens, sizes = [], 0, []
    for source in sources:
        with ExitStack() as resources:
            windows = format.open(source, resources)
        lengths.append(len(windows))
        tokens += windows.tokens
        sizes.append(windows.text_bytes)
    if not any(lengths):
        raise InputError(f"nothing was scored: a sequence needs two tokens or more, and the data has {tokens} in all")
    result, totals = run_job(job, chosen, sources, lengths, math.ceil(_WINDOWS_A_SHARD / batch_size) * batch_size)

    text_bytes = None if None in sizes else sum(filter(None, sizes))
    figures = Result(
        perplexity=_exp(result["loss"]),
        # Unscored tokens are taken to cost the mean; leaving them free would flatter the model.
        bits_per_byte=result["loss"] * tokens / text_bytes / math.log(2) if text_bytes else None,
        tokens=tokens,
        unscored=tokens - result["count"],
        bytes=text_bytes,
        context=context,
        stride=stride,
        bos=bos_id,
    )
    if "baseline_loss" in result:
        figures["baseline_perplexity"] = _exp(result["baseline_loss"])
        figures["perplexity_change"] = figures["perplexity"] - figures["baseline_perplexity"]
    count, loss = totals.sums["by_position"].tolist()
    result["loss_by_position"] = [
        {
            "position": index * position_bin_width(context) + 1,
            "count": int(count[index]),
            "loss": loss[index] / count[index],
        }
        for index in np.flatnonzero(count).tolist()
    ]
    for passage in (*result["hardest_passages"], *result.get("disagreeing_passages", ())):
        passage["text"] = words.pieces(passage["tokens"]) if words else [f" {token}" for token in passage["tokens"]]
    return Result(figures | result)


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
        own = {name: ROLES.get(name.lower()) for name in inputs}
        unknown = [name for name, role in own.items() if role is None]
        if "tokens" not in own.values() and len(unknown) == 1 and inputs[unknown[0]].dtype.kind in "iu":
            own[unknown.pop()] = "tokens"
        if unknown or "tokens" not in own.values():
            raise InputError(
                f"this does not look like a causal language model: its inputs are {list(inputs)}, "
                f"and onnxce can make {', '.join(ROLES)} and an empty past_key_values"
            )
        roles |= {name: str(role) for name, role in own.items()}
    return tuple(roles.items())


def _bos_id(bos: bool | int, words: Tokenizer | None, notes: ModelNotes) -> int | None:
    if not isinstance(bos, bool):
        return whole_number("bos", bos, 0, 2**31 - 1)
    found = words.bos_id(notes) if bos and words else None
    if bos and found is None:
        raise InputError("neither the tokenizer nor the model's files name a beginning-of-sequence token; use --bos-id")
    return found


def _exp(loss: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(loss))
