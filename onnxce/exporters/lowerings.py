"""Choosing the lowering."""

import warnings
from dataclasses import replace

from onnxce.configuration import Configuration
from onnxce.errors import OnnxceWarning, UnsupportedError
from onnxce.exporters.distribution import Distribution
from onnxce.exporters.nll import NegativeLogLikelihood
from onnxce.exporters.primitive import Primitive
from onnxce.exporters.sce import SoftmaxCrossEntropy

DISTRIBUTIONS: dict[str, type[Distribution]] = {
    "sce": SoftmaxCrossEntropy,
    "nll": NegativeLogLikelihood,
    "primitive": Primitive,
}


def lowering_of(config: Configuration) -> str:
    """Settle `auto`, or check that the lowering asked for can express the loss."""
    refusals = {name: lowering.refusal(config) for name, lowering in DISTRIBUTIONS.items()}
    preferred = next(name for name in (*config.target.lowerings, "primitive") if refusals[name] is None)
    chosen = preferred if config.lowering == "auto" else config.lowering
    if refusals[chosen]:
        raise UnsupportedError(
            f"lowering {chosen!r} cannot express this loss: {refusals[chosen]}; lowering {preferred!r} can"
        )
    return chosen


def with_lowering(config: Configuration) -> Configuration:
    """The configuration with its lowering settled, and a warning if that one is known to be wrong."""
    target, chosen = config.target, lowering_of(config)
    if chosen in target.wrong_lowerings:
        warnings.warn(
            f"lowering {chosen!r} is known to be wrong on target {target.name!r}: {target.wrong_lowerings[chosen]}",
            OnnxceWarning,
            stacklevel=4,
        )
    return replace(config, lowering=chosen)
