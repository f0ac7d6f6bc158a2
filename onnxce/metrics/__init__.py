"""One class for each metric."""

from onnxce.metrics.accuracy import Accuracy, Calibration, TopKAccuracy
from onnxce.metrics.baseline import AgainstBaseline, KLDivergence, OwnSpeed, TurnedAnswers
from onnxce.metrics.extremes import Disagreements, WorstPositions
from onnxce.metrics.intervals import Intervals
from onnxce.metrics.loss import MeanLoss
from onnxce.metrics.metric import Metric
from onnxce.metrics.plausibility import BinaryScoreKind, ScoreKind, SoftLabelSums


def usual_metrics(unit: str, top_k: int, may_stop: bool) -> list[Metric]:
    """Those of every run. Each says which of its models it applies to."""
    of_one = [MeanLoss(), Intervals(unit), Accuracy(), TopKAccuracy(top_k), Calibration(), WorstPositions(), OwnSpeed()]
    of_inputs = [ScoreKind(may_stop), BinaryScoreKind(may_stop), SoftLabelSums()]
    paired = [KLDivergence(), AgainstBaseline(), TurnedAnswers(), Disagreements()]
    return [*of_inputs, *of_one, *paired]
