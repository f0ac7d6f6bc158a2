"""The metrics of every run."""

from collections.abc import Sequence
from dataclasses import replace

from onnxce.data.spec import DataSpec
from onnxce.evaluation.options import Options
from onnxce.metrics.accuracy import Accuracy, Calibration, TopKAccuracy
from onnxce.metrics.baseline import (
    Agreement,
    BaselineAccuracy,
    KLDivergence,
    LossChange,
    OwnSpeed,
    TurnedAnswers,
)
from onnxce.metrics.extremes import Disagreements, WorstPositions
from onnxce.metrics.intervals import Intervals
from onnxce.metrics.loss import MeanLoss
from onnxce.metrics.metric import Metric
from onnxce.metrics.plausibility import (
    BaselineScoreKind,
    BinaryBaselineScoreKind,
    BinaryScoreKind,
    ScoreKind,
    SoftLabelSums,
)
from onnxce.models.model import Model


def metrics_of(
    model: Model, baseline: Model | None, spec: DataSpec, extras: Sequence[Metric], options: Options
) -> list[Metric]:
    is_paired, is_binary, check = baseline is not None, model.loss.binary, options.check
    is_comparison = (baseline or model).role.is_baseline and (baseline or model).role.is_primary
    metrics = [
        MeanLoss(),
        Intervals(spec.unit, is_paired),
        Accuracy(),
        TopKAccuracy(options.top_k),
        Calibration(),
    ]
    if not (model.activation or model.gives_margins):
        metrics.append((BinaryScoreKind if is_binary else ScoreKind)(model.input_kind, check and model.kind_is_assumed))
    if model.role.is_primary:  # Labels are shared, so they are checked once.
        metrics.append(SoftLabelSums())
    metrics.append(WorstPositions())
    if is_paired and baseline is not None:
        metrics += [KLDivergence(), Agreement(), LossChange(), BaselineAccuracy(), TurnedAnswers()]
        if not (baseline.activation or baseline.gives_margins) and not (baseline.role.is_primary or baseline.is_copy):
            kind = BinaryBaselineScoreKind if is_binary else BaselineScoreKind
            metrics.append(kind(baseline.input_kind, check and baseline.kind_is_assumed))
        metrics.append(Disagreements())
    metrics += [OwnSpeed()] * is_comparison
    return metrics + [replace(each) for each in extras if each.applies_to(model)]
