"""The lowerings: three ways from scores to a distribution over classes, and the choice between them."""

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.errors import UnsupportedError
from onnxce.exporters.ops import Ops
from onnxce.exporters.softmax.distribution import Distribution, Primitive
from onnxce.exporters.softmax.loss_operators import NegativeLogLikelihood, SoftmaxCrossEntropy

_DISTRIBUTIONS: dict[str, type[Distribution]] = {
    "sce": SoftmaxCrossEntropy,
    "nll": NegativeLogLikelihood,
    "primitive": Primitive,
}


def lowering_of(config: Configuration) -> str:
    """Settle `auto`, or check that the lowering asked for can express the loss."""
    refusals = {name: lowering.refusal(config) for name, lowering in _DISTRIBUTIONS.items()}
    preferred = next(name for name in (*config.target.lowerings, "primitive") if refusals[name] is None)
    chosen = preferred if config.lowering == "auto" else config.lowering
    if refusals[chosen]:
        found = f"lowering {chosen!r} cannot express this loss: {refusals[chosen]}"
        raise UnsupportedError(f"{found}; lowering {preferred!r} can")
    return chosen


def distribution_of(
    op: Ops, config: Configuration, scores: ir.Value, axis: int, label: ir.Value | None = None
) -> Distribution:
    """Without a label, all that is left of SoftmaxCrossEntropyLoss is the LogSoftmax that `nll` starts with."""
    lowering = "nll" if label is None and config.lowering == "sce" else config.lowering
    return _DISTRIBUTIONS[lowering](op, config, scores, axis, label)
