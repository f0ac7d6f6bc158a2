"""Extractive question answering, in which a row's tokens are the classes, once for the start and once for the end."""

import numpy as np
import onnx_ir as ir

from onnxce.dtypes import Array, largest
from onnxce.errors import InputError
from onnxce.graph.builder import Builder, declare, dtype_of, opset_of, shape_of
from onnxce.graph.host import free_names
from onnxce.graph.quantised import dequantised
from onnxce.loss import Loss

MAX_SPAN_TOKENS = 2**14
IS_TOKEN = "onnxce/is_token"

_OUTPUTS = ("start_logits", "end_logits")
_OTHER_LOSSES = ("soft_label", "binary", "weight", "label_smoothing", "axis")


def gives_spans(model: ir.Model) -> bool:
    names = {value.name for value in model.graph.outputs}
    return names >= {*_OUTPUTS} and "logits" not in names


def add_span_logits(model: ir.Model, loss: Loss) -> None:
    """An output `logits` of shape (batch, 2, `MAX_SPAN_TOKENS`), and an input that says which classes are tokens.

    The other classes get probability 0, so rows of any length have one loss graph, and padding changes nothing.
    """
    for name in (name for name in _OTHER_LOSSES if getattr(loss, name) != getattr(Loss, name)):
        raise InputError(f"the classes of a span are its row's tokens, so {name} cannot be {getattr(loss, name)}")
    free_names(model, ["logits"])
    op = Builder(model.graph, opset_of(model), "onnxce/spans/")
    given = [value for name in _OUTPUTS for value in model.graph.outputs if value.name == name]
    outputs = [dequantised(model, value) or value for value in given]
    dtype, batch = dtype_of(outputs[0]), shape_of(outputs[0])[0] if outputs[0].shape else None
    is_token, ends = op.input(IS_TOKEN, dtype, (batch, MAX_SPAN_TOKENS)), []
    for scores in outputs:
        classes = op.Slice(op.Concat(op.Flatten(scores), is_token, axis=1), [0], [MAX_SPAN_TOKENS], [1])
        ends.append(op.Unsqueeze(op.Where(op.Greater(is_token, 0.5), classes, -largest("float16")), axes=[1]))
    op.output(declare(op.Concat(*ends, axis=1), dtype, (batch, 2, MAX_SPAN_TOKENS)), "logits")


def which_are_tokens(mask: Array) -> Array:
    """The input `IS_TOKEN`, for rows that have this mask."""
    if mask.shape[1] > MAX_SPAN_TOKENS:
        raise InputError(f"a row has {mask.shape[1]:,} tokens; the limit for finding a span is {MAX_SPAN_TOKENS:,}")
    return np.pad(mask, [(0, 0), (0, MAX_SPAN_TOKENS - mask.shape[1])])


def as_class(spans: Array) -> Array:
    """One number for each first token and last, which are on the last axis."""
    return np.asarray(spans.astype(np.int64) @ [MAX_SPAN_TOKENS, 1])


def span_of(number: Array | int) -> Array:
    return np.stack(np.divmod(number, MAX_SPAN_TOKENS), axis=-1)
