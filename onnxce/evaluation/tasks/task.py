"""What a task tells the code that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from onnxce.errors import blaming
from onnxce.evaluation.data.batches import Batch, LastOpened, Part, Source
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
from onnxce.evaluation.metrics.loss import MeanLoss
from onnxce.evaluation.metrics.metric import Metric, Metrics
from onnxce.evaluation.metrics.plausibility import (
    BaselineScoreKind,
    BinaryBaselineScoreKind,
    BinaryScoreKind,
    ScoreKind,
    SoftLabelSums,
)
from onnxce.evaluation.model.feeding import data_inputs
from onnxce.evaluation.model.model_file import Model
from onnxce.evaluation.model.trying import Trial
from onnxce.evaluation.opening import can_regroup, choose_batch_size, primary_first
from onnxce.evaluation.options import Options
from onnxce.evaluation.result import Result
from onnxce.files import Snapshot
from onnxce.findings import Finding


class Shard(NamedTuple):
    """The `number`-th run of consecutive `examples`, of the `file`-th source. An error in them is put down to `name`.

    The batches that hold one of the examples in `checked` run on the CPU too. One that `is_rerun` has been scored
    already, so only those batches run, and only their findings count. If it `is_scanned` too, the other
    batches are read for their extremes.
    """

    number: int
    file: int
    name: str
    examples: range
    part: Part
    checked: Sequence[int] = ()
    is_rerun: bool = False
    is_scanned: bool = False


class SideBySide(NamedTuple):
    """On the CPU, up to `most` threads may each run `examples` at a time."""

    most: int
    examples: int


class Setup:
    """What a task reads its data for. `models` begin with `model`, whose files say how."""

    def __init__(
        self,
        options: Options,
        models: Sequence[Model],
        shift: bool | None,
        upsample: bool = False,
        batch_axis: int | None = None,
    ) -> None:
        self.options, self.shift, self.batch_axis = options, shift, batch_axis
        self.models = primary_first(models)
        self.model = self.models[0]
        self.scoring = options.scoring(self.model.loss, upsample)
        self.is_static, self.can_regroup = options.is_static, can_regroup(models, options)
        self.notes = self.model.notes.joined(each.notes for each in self.models[1:] if self.model.role.is_baseline)

    def ignore(self, label: int) -> None:
        if label != self.scoring.loss.ignore_index:
            self.scoring = replace(self.scoring, loss=self.scoring.loss.changed(ignore_index=label))

    def input_names(self, with_own_labels: bool = False) -> tuple[str, ...]:
        specs = (model.declared_inputs if with_own_labels else model.inputs for model in self.models)
        return tuple(dict.fromkeys(name for each in specs for name in data_inputs(each)))

    def batch_size(self, suitable: int) -> int:
        return choose_batch_size(self.models, self.options, suitable)


class Task(ABC):
    """`settings` are those of its own that decide the figures, and `side_files` its tokenizer or preprocessor.

    Its `unit` is what the data has independent samples of. `telling_size` examples show what the data is like.
    `may_pad` says that padding could reach a model that minds it.
    """

    sources: list[Source]
    settings: dict[str, Any]
    batch_size: int
    telling_size = 1
    may_pad = False
    side_files = Snapshot()
    unit = "example"
    trials: list[Trial]

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    @property
    def length(self) -> int | None:
        """The number of examples, if it is known."""
        return sum(source.length for source in self.sources)

    def metrics(self, model: Model, baseline: Model | None) -> list[Metric]:
        """Of a model that gets a result."""
        setup, is_paired = self.setup, baseline is not None
        is_binary = setup.scoring.loss.binary
        check = setup.options.check
        metrics = [
            MeanLoss(),
            Intervals(self.unit, is_paired),
            Accuracy(),
            TopKAccuracy(setup.options.top_k),
            Calibration(),
        ]
        if not (model.activation or model.gives_margins):
            metrics.append(
                (BinaryScoreKind if is_binary else ScoreKind)(model.input_kind, check and model.kind_is_assumed)
            )
        if model.role.is_primary:  # Labels are shared, so they are checked once.
            metrics.append(SoftLabelSums())
        metrics.append(WorstPositions())
        if is_paired and baseline is not None:
            metrics += [KLDivergence(), Agreement(), LossChange(), BaselineAccuracy(), TurnedAnswers()]
            if not (baseline.activation or baseline.gives_margins) and not (
                baseline.role.is_primary or baseline.is_copy
            ):
                kind = BinaryBaselineScoreKind if is_binary else BaselineScoreKind
                metrics.append(kind(baseline.input_kind, check and baseline.kind_is_assumed))
            metrics.append(Disagreements())
        return metrics + [OwnSpeed()] * setup.model.role.is_baseline

    def findings(self, metrics: Metrics, result: Result) -> Iterable[Finding]:
        """Of one model's figures as a whole, beside those that its metrics give."""
        return ()

    def first_batch(self) -> Batch | None:
        source = next((source for source in self.sources if source.length), None)
        if source is None:
            return None
        with closing(LastOpened()) as files, blaming(source.name):
            size = max(self.batch_size, self.telling_size)
            return next(source.part(0, min(source.length, size))(size, files))

    @abstractmethod
    def shard_size(self, batch_size: int) -> int: ...

    def shards(self, size: int, skipped: int) -> Iterator[Shard]:
        starts = ((file, start) for file, source in enumerate(self.sources) for start in range(0, source.length, size))
        for number, (file, start) in enumerate(islice(starts, skipped, None), skipped):
            source = self.sources[file]
            examples = range(start, min(start + size, source.length))
            yield Shard(number, file, source.name, examples, source.part(start, examples.stop))

    def recount(self, shards: Iterable[Shard]) -> int | None:
        """The positions that count in these, where that rests on more than the settings, as padding does."""
        return None

    def side_by_side(self, batch_size: int) -> SideBySide:
        return SideBySide(1, batch_size)

    def finish(self, result: Result) -> Result:
        """Add the figures that follow from the metrics' own."""
        return result
