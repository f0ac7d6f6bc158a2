"""An evaluation cut into shards, and the work on one shard."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxce.dtypes import Array
from onnxce.errors import blaming
from onnxce.evaluation.batches import Batch, Examples
from onnxce.evaluation.lanes import plan_lanes
from onnxce.evaluation.scorer import Scorer
from onnxce.evaluation.scoring_graph import Scoring
from onnxce.evaluation.tables import TableFormat
from onnxce.evaluation.tally import Tally
from onnxce.evaluation.totals import Totals
from onnxce.evaluation.windows import WindowFormat
from onnxce.graph.model_files import ModelLike
from onnxce.runtime.providers import Provider


@dataclass(frozen=True)
class Job:
    """All that a worker needs. It is sent with each shard, so for workers it holds paths and no arrays."""

    model: ModelLike
    baseline: ModelLike | None
    scoring: Scoring
    format: TableFormat | WindowFormat
    providers: tuple[Provider, ...]
    batch_size: int
    keep_rows: bool
    key: str = field(default_factory=lambda: uuid.uuid4().hex)


class Shard(NamedTuple):
    """Examples `start` to `stop` of the `file`-th source, which has `length` of them."""

    file: int
    source: Any
    length: int
    start: int
    stop: int


class ShardResult(NamedTuple):
    totals: Totals
    conditions: dict[str, Any]
    rows: list[Array]


def cut_into_shards(sources: Sequence[Any], lengths: Sequence[int], size: int) -> Iterator[Shard]:
    for file, (source, length) in enumerate(zip(sources, lengths, strict=True)):
        for start in range(0, length, size):
            yield Shard(file, source, length, start, min(start + size, length))


def name_of(source: object) -> str:
    return str(source) if isinstance(source, Path) else "the data"


class Worker:
    """Holds one session for each model, and the file that it last read."""

    def __init__(self, job: Job, provider: Provider) -> None:
        self.job = job
        self._context = job.format.context if isinstance(job.format, WindowFormat) else None
        self._scorer = Scorer(job.model, job.scoring, job.batch_size)
        self._baseline = None
        if job.baseline is not None:
            self._baseline = Scorer(job.baseline, job.scoring, job.batch_size, as_baseline=True)
        can_split = all(scorer.can_split_batch for scorer in (self._scorer, self._baseline) if scorer)
        self._lanes = plan_lanes(provider, job.batch_size, self._context, can_split)
        self._resources = ExitStack()
        self._open: tuple[int, Examples] | None = None

    def examples(self, shard: Shard) -> Examples:
        if self._open is None or self._open[0] != shard.file:
            self.close()
            self._open = shard.file, self.job.format.open(shard.source, self._resources)
        return self._open[1]

    def run(self, shard: Shard) -> ShardResult:
        batches = self.examples(shard).batches(shard.start, shard.stop, self._lanes.examples)
        with blaming(name_of(shard.source)):
            return self.score(batches, shard.file)

    def score(self, batches: Iterable[Batch], file: int) -> ShardResult:
        totals, rows = Totals(), []
        with ThreadPoolExecutor(self._lanes.threads) as lanes:
            each = lanes.map if self._lanes.threads > 1 else map
            for batch, figures, baseline in each(self._score_batch, batches):
                Tally(batch, file, figures, baseline, self._scorer.classes, self._context).add_to(totals)
                if self.job.keep_rows:
                    loss = figures["loss"].astype(np.float64).reshape(figures["scored"].shape)
                    rows.append(loss if self._context is None else loss[figures["scored"]])
        return ShardResult(totals, self._scorer.conditions(), rows)

    def _score_batch(self, batch: Batch) -> tuple[Batch, dict[str, Array], dict[str, Array] | None]:
        provider = self._lanes.provider
        if self._baseline is None:
            return batch, self._scorer.score(batch, provider), None
        with blaming("the baseline"):
            baseline = self._baseline.score(batch, provider)
        return batch, self._scorer.score(batch, provider, baseline.pop("log_prob")), baseline

    def close(self) -> None:
        self._open = None
        self._resources.close()
