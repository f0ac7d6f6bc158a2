"""Which batches a device is checked on. Data is often sorted and an overflow comes late, so the first will not do."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice

import numpy as np

from onnxce.checks.padding import most_padding
from onnxce.data.batch import Batch
from onnxce.data.dataset import Dataset, Shard
from onnxce.evaluation.job import Job, State, Task
from onnxce.models.scores import Scores

SPREAD = 16
# A device may be a hundred times as quick as the CPU. Then some of the spread is left out, so that the checks take
# no more than these seconds, and this part of the run.
_FREE_SECONDS, _PART_OF_THE_RUN = 2.0, 1 / 8


def extremes_of(batch: Batch, scores: Sequence[Scores] = ()) -> dict[str, float]:
    """The batches in which one of these is largest are checked too. Of tokens, the input's size is the longest row's.

    The row is for an iterable, which does not say which batch is its last. A batch that is only read has no loss.
    """
    numbers = [each for name, each in batch.inputs.items() if name not in batch.roles and each.dtype.kind not in "OSU"]
    size = max((max(float(each.max(initial=0)), -float(each.min(initial=0))) for each in numbers), default=0.0)
    if not numbers and batch.mask is not None:
        size = float(batch.mask.sum(axis=1).max())
    extremes = {"input": size if math.isfinite(size) else 0.0}
    if not scores:
        return extremes | {"padding": most_padding(batch)}
    losses = (each.loss[np.isfinite(each.loss)] for each in scores)
    return extremes | {"loss": max(float(each.max(initial=0)) for each in losses), "row": batch.start}


class Sampling:
    """Marks the examples whose batches are checked, in shards that are yet to run and in some that run again."""

    def __init__(self, job: Job, data: Dataset, state: State) -> None:
        self._job, self._data, self._state = job, data, state
        self._started = time.perf_counter()
        self._firsts = [0, *accumulate(source.length for source in data.sources)]
        # An iterable cannot be read again, so the shards that may be wanted are kept.
        self._kept: dict[int, Shard] = {}

    def marked(self, shards: Iterable[Shard]) -> Iterator[Task]:
        for shard in shards:
            if self._job.checks_everything:
                yield Task(shard, shard.examples)
            elif self._job.checked:
                self._keep(shard)
                yield Task(shard, self._affordable(shard))
            else:
                yield Task(shard)

    def _affordable(self, shard: Shard) -> list[int]:
        """The data's first example and its last are always checked."""
        total, elapsed = self._data.length, time.perf_counter() - self._started
        has_time = self._state.totals.seconds_checking <= _FREE_SECONDS + _PART_OF_THE_RUN * elapsed
        if total is None:  # Then in batches 0, 1, 2, 4, 8 and so on.
            is_due = not shard.number or (has_time and shard.number.bit_count() == 1)
            return sorted({shard.examples[0], shard.examples[-1]}) if is_due else []
        return self._spread(shard, total, SPREAD if has_time else 2)

    def _spread(self, shard: Shard, total: int, count: int) -> list[int]:
        """Its part of `count` examples that lie evenly over the first `total`."""
        examples = {(total - 1) * place // (count - 1) - self._firsts[shard.file] for place in range(count)}
        return sorted(example for example in examples if example in shard.examples)

    def _keep(self, shard: Shard) -> None:
        if self._data.length is None:
            wanted = {extreme.shard for extreme in self._state.totals.extremes.values()}
            wanted.update(range(self._state.shards, shard.number))  # Their results are yet to come.
            self._kept = {number: each for number, each in self._kept.items() if number in wanted}
            self._kept[shard.number] = shard

    def finished(self) -> Iterator[Task]:
        """Those of a checkpoint that was written without the checks."""
        done = int(self._state.total("examples"))
        for shard in islice(self._data.shards(self._state.shard_size), self._state.shards):
            yield Task(shard, self._spread(shard, done, SPREAD), is_rerun=True)

    def extremes(self) -> Iterator[Task]:
        """Those that are left to check, once all the data has been seen."""
        places = {(each.shard, each.example) for each in self._state.totals.extremes.values() if not each.is_checked}
        for number, example in sorted(places):
            shard = self._kept.get(number) or next(self._data.shards(self._state.shard_size, number))
            yield Task(shard, [example], is_rerun=True)
