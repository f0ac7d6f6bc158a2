"""Warnings for a result that is right as defined, but is unlikely to be what was meant."""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import OnnxceWarning
from onnxce.evaluation.totals import Totals

_SUM_SLACK = 0.03  # Allows for 16-bit rounding.
_NEARLY_ALL = 0.9
_ENOUGH_ROWS = 20


def is_one(sums: Array) -> Array:
    return np.asarray(np.abs(sums - 1) < _SUM_SLACK)


def is_distribution(values: Array, axis: int) -> Array:
    """Which rows of soft labels have no negative value and sum to 1."""
    return np.asarray(is_one(values.sum(axis, np.float64)) & (values.min(axis) >= 0))


def warn_of_doubts(result: Mapping[str, Any], totals: Totals, input_kind: str) -> None:
    for doubt in _doubts(result, totals, input_kind):
        warnings.warn(doubt, OnnxceWarning, stacklevel=5)


def _doubts(result: Mapping[str, Any], totals: Totals, input_kind: str) -> Iterator[str]:
    count = result["count"]
    models = {"model": totals["unit_mass"]} | ({"baseline": totals["baseline_unit_mass"]} if "kl" in result else {})
    for model, unit_rows in models.items():
        if input_kind != "logits" and unit_rows < _NEARLY_ALL * count:
            yield (
                f"the {model}'s scores are taken as {input_kind}, but in {count - unit_rows:,.0f} of {count:,} rows "
                "the probabilities do not sum to 1; check --input-kind and --axis"
            )
        elif input_kind == "logits" and unit_rows >= _NEARLY_ALL * count:
            yield (
                f"the {model}'s scores sum to 1, as probabilities do, but are taken as logits; "
                "use its logits, or eval with --input-kind probs"
            )
        elif input_kind == "logits" and model == "model" and _is_timid(result, totals):
            yield "the model's scores vary as little as probabilities do; if they are, use --input-kind probs"
    if odd := totals["odd_labels"]:
        yield f"in {odd:,.0f} of {count:,} rows the soft labels are negative or do not sum to 1; they count as they are"
    if math.isinf(result["loss"]):
        first = result["worst_rows"][0]
        position = f", position {first['position']}" if first["position"] else ""
        yield f"the loss is not finite at {first['file']}, row {first['row']}{position}: its label has probability 0"


def _is_timid(result: Mapping[str, Any], totals: Totals) -> bool:
    """Right far more often than its confidence says, with scores that never lie more than 1 apart."""
    confidence = totals.sums["calibration"][1].sum() / result["count"]
    return not totals["decisive"] and result["count"] >= _ENOUGH_ROWS and result["accuracy"] > confidence + 0.1
