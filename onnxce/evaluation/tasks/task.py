"""What a task tells the code that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from onnxce.evaluation.data.batches import Part, Source
from onnxce.evaluation.metrics.accuracy import Accuracy, Calibration, TopKAccuracy
from onnxce.evaluation.metrics.baseline import (
    Agreement,
    BaselineAccuracy,
    KLDivergence,
    LossChange,
    OwnSpeed,
    TurnedAnswers,
)
from onnxce.evaluation.metrics.extremes import Disagreements, WorstPositions
from onnxce.evaluation.metrics.intervals import Intervals
from onnxce.evaluation.metrics.loss import MeanLoss, StandardError
from onnxce.evaluation.metrics.metric import Metric
from onnxce.evaluation.metrics.plausibility import (
    BaselineScoreKind,
    BinaryBaselineScoreKind,
    BinaryScoreKind,
    ScoreKind,
    SoftLabelSums,
)
from onnxce.evaluation.model.trying import Trial
from onnxce.evaluation.options import Setup
from onnxce.evaluation.result import Result
from onnxce.files import Snapshot


class Shard(NamedTuple):
    """Consecutive examples of the `file`-th source. An error in them is put down to `name`.

    `may_try` says that, when the shard was handed out, no batch was known to have run on the CPU too.
    `is_first` marks the one that has the data's first batch.
    """

    file: int
    name: str
    part: Part
    may_try: bool = False
    is_first: bool = False


class SideBySide(NamedTuple):
    """On the CPU, up to `most` threads may each run `examples` at a time."""

    most: int
    examples: int


class Task(ABC):
    """`settings` are those of its own that decide the figures, and `side_files` its tokenizer or preprocessor.

    Its `unit` is what the data has independent samples of.
    """

    sources: list[Source]
    settings: dict[str, Any]
    batch_size: int
    side_files = Snapshot()
    unit = "example"
    trials: tuple[Trial, ...] = ()

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @property
    def length(self) -> int | None:
        """The number of examples, if it is known."""
        return sum(source.length for source in self.sources)

    def metrics(self, whose: str) -> list[Metric]:
        """Of a model that gets a result."""
        setup, is_paired = self.setup, self.setup.is_paired(whose)
        model, baseline, is_binary = setup.named[whose], setup.baseline, setup.scoring.loss.binary
        metrics = [MeanLoss(), StandardError(), Intervals(self.unit, is_paired), Accuracy()]
        metrics += [TopKAccuracy(setup.options.top_k), Calibration()]
        if not model.kind_is_certain:
            metrics.append((BinaryScoreKind if is_binary else ScoreKind)(model.input_kind))
        metrics += [SoftLabelSums()] * (model is setup.model) + [WorstPositions()]
        if is_paired and baseline is not None:
            metrics += [KLDivergence(), Agreement(), LossChange(), BaselineAccuracy(), TurnedAnswers()]
            if not baseline.kind_is_certain and baseline is not setup.model:
                metrics.append((BinaryBaselineScoreKind if is_binary else BaselineScoreKind)(baseline.input_kind))
            metrics.append(Disagreements(of_devices=baseline is model or setup.is_checked_by_baseline))
        return metrics + [OwnSpeed()] * (setup.candidates is not None)

    @abstractmethod
    def shard_size(self, batch_size: int) -> int: ...

    def shards(self, size: int, skipped: int) -> Iterator[Shard]:
        starts = ((file, start) for file, source in enumerate(self.sources) for start in range(0, source.length, size))
        for number, (file, start) in enumerate(islice(starts, skipped, None), skipped):
            source = self.sources[file]
            yield Shard(file, source.name, source.part(start, min(start + size, source.length)), is_first=not number)

    def recount(self, shards: Iterable[Shard]) -> int | None:
        """The positions that count in these, where that rests on more than the settings, as padding does."""
        return None

    def side_by_side(self, batch_size: int) -> SideBySide:
        return SideBySide(1, batch_size)

    def finish(self, result: Result) -> Result:
        """Add the figures that follow from the metrics' own."""
        return result
