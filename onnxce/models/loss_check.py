"""Checking the loss on the device at the evaluation's own shape, since a compiler's faults come and go with shapes."""

import math
from dataclasses import replace
from functools import lru_cache

import numpy as np

from onnxce.configuration import Configuration
from onnxce.dtypes import Array
from onnxce.findings import DEVICE, stop
from onnxce.graph.host import drop_unused
from onnxce.graph.model_files import serialize_in_place
from onnxce.loss import Loss
from onnxce.models.scoring_graph import SCORES, Scoring, ScoringGraph, scores_alone
from onnxce.numpy_reference import reference
from onnxce.runtime.engine import Engine
from onnxce.verification.cases import hard_cases
from onnxce.verification.comparison import Comparator

# The positions are drawn from a few distinct ones, so that the reference stays small for any batch.
_DISTINCT_POSITIONS, _DISTINCT_ELEMENTS = 256, 2**22


@lru_cache(maxsize=8)  # A baseline usually has the same shape.
def check_loss(scoring: Scoring, shape: tuple[int, ...], dtype: str, opset: int) -> None:
    """Refuse a device that gets any position's loss wrong on ordinary logits of this shape."""
    model, logits = scores_alone(dtype, shape, opset)
    added = ScoringGraph(model, logits, shape, scoring)
    drop_unused(model)
    comparator = Comparator(dtype, scoring.device)
    scores, label, want = _sample(added.config, shape, comparator.precision)
    engine = Engine(serialize_in_place(model)[0], scoring.provider)
    (got,) = engine.run([added.outputs["loss"]], {SCORES: scores} | added.feed(label)).values()
    check = comparator.compare("ordinary", "loss", got.ravel(), want / added.loss_unit)
    if not check.passed:
        where = f"with target {scoring.target.name!r}, {engine.backend.full_name}"
        found = f"it gives {check.got:.4g} for a position whose loss is {check.want:.4g}"
        remedy = "another --batch-size or --target may avoid the fault"
        stop(DEVICE, f"{where} fails a check on logits of shape {shape}: {found}; {remedy}")


def _sample(config: Configuration, shape: tuple[int, ...], precision: str) -> tuple[Array, Array, Array]:
    """Scores, labels, and the loss of each position in order."""
    if config.loss.binary:
        loss = replace(config.loss, reduction="none")
        pool = next(hard_cases(replace(config, loss=loss, shape=shape), precision)).inputs
        return pool["input"], pool["label"], _losses(loss, pool).ravel()
    classes, positions = shape[config.axis], config.loss.position_shape(shape)
    distinct = min(_DISTINCT_POSITIONS, math.prod(positions), max(_DISTINCT_ELEMENTS // classes, 2))
    loss = replace(config.loss, axis=-1, reduction="none")
    pool = next(hard_cases(replace(config, loss=loss, shape=(distinct, classes)), precision)).inputs
    chosen = np.random.default_rng(0).integers(0, distinct, positions)
    scores, label = (
        np.ascontiguousarray(np.moveaxis(values[chosen], -1, config.axis)) if values.ndim == 2 else values[chosen]
        for values in (pool["input"], pool["label"])
    )
    return scores, label, _losses(loss, pool)[chosen].ravel()


def _losses(loss: Loss, inputs: dict[str, Array]) -> Array:
    return reference(loss, inputs["input"], inputs["label"], outputs=["loss"])["loss"]
