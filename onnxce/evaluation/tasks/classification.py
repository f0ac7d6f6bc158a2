"""A model on labelled arrays."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from onnxce.errors import InputError, blaming, brief
from onnxce.evaluation.data.batches import Source, name_of
from onnxce.evaluation.data.readers import files_of
from onnxce.evaluation.data.tables import Table, TableFormat
from onnxce.evaluation.metrics.accuracy import PerClass
from onnxce.evaluation.metrics.metric import Metric
from onnxce.evaluation.options import Setup
from onnxce.evaluation.tasks.task import Shard, SideBySide, Task
from onnxce.files import Snapshot

_USUAL_BATCH, _BATCH_BYTES, _BATCH_LABELS = 256, 2**23, 2**12
_GROWN_LABELS = 2**14  # For a small model, where the cost of each batch in Python would otherwise show.
_BATCHES_A_SHARD = 8


class Classification(Task):
    def __init__(self, setup: Setup, format: TableFormat, data: Sequence[Path | Mapping[str, Any]]) -> None:
        super().__init__(setup)
        self.settings = asdict(format) | {"inputs": setup.input_names(with_own_labels=True)}
        self.sources, sizes = [], []
        for source in data:
            snapshot = Snapshot(files_of(source))
            with ExitStack() as resources:
                table = format.open(source, resources)
            part, is_folder = table.part, False
            if isinstance(source, Path):
                # A cluster's workers have a working folder of their own.
                path = source.absolute() if setup.options.scheduler else source
                part, is_folder = partial(format.part_of_file, path, len(table)), source.is_dir()
            self.sources.append(Source(name_of(source), len(table), part, snapshot, is_folder))
            sizes.append(_suitable_batch_size(setup, table))
        # No more than the data has, since a static target would otherwise run mostly padding.
        self.batch_size = setup.batch_size(min(*sizes, max(source.length for source in self.sources) or 1))

    def metrics(self) -> list[Metric]:
        return [*super().metrics(), PerClass()]

    def shard_size(self, batch_size: int) -> int:
        return batch_size * _BATCHES_A_SHARD

    def side_by_side(self, batch_size: int) -> SideBySide:
        """Reading and tallying cost as much as a small model, so one batch runs while another is read or tallied.

        A batch size that the user chose may be all that fits in memory.
        """
        overlaps = self.setup.options.batch_size is None and all(model.is_small for model in self.setup.models)
        return SideBySide(2 if overlaps and (self.length or 0) > batch_size else 1, batch_size)


class StreamedClassification(Classification):
    """An iterable can be read only once, so each of its items is a shard."""

    def __init__(self, setup: Setup, format: TableFormat, items: Iterator[object]) -> None:
        tables = (_as_table(setup, format, item, number) for number, item in enumerate(items))
        first = next(tables)
        self.setup, self.settings, self._tables = setup, asdict(format), chain([first], tables)
        self.sources = [Source(name_of(items), len(first), first.part, Snapshot())]
        self.batch_size = setup.batch_size(_suitable_batch_size(setup, first))

    @property
    def length(self) -> None:
        return None

    def shards(self, size: int, skipped: int) -> Iterator[Shard]:
        done = 0
        for number, table in enumerate(self._tables):
            if len(table):
                yield Shard(0, f"batch {number}", table.part(0, len(table), done))
            done += len(table)


def usual_batch_size(example_bytes: int, labels: int) -> int:
    return max(min(_USUAL_BATCH, _BATCH_BYTES // max(example_bytes, 1), _BATCH_LABELS // max(labels, 1)), 1)


def _suitable_batch_size(setup: Setup, table: Table) -> int:
    example_bytes, labels = max(table.example_bytes, 1), max(table.labels_an_example, 1)
    size = usual_batch_size(example_bytes, labels)
    if setup.can_regroup and all(model.is_small and model.width for model in setup.models):
        width = sum(model.width or 0 for model in setup.models)
        return max(size, min(_BATCH_BYTES // (example_bytes + 4 * width), _GROWN_LABELS // labels))
    return size


def _as_table(setup: Setup, format: TableFormat, batch: object, number: int) -> Table:
    with blaming(f"batch {number}"):
        names = [*format.inputs, format.label or "label"]
        longer = [*setup.input_names(with_own_labels=True), names[-1]]
        if isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[0], Mapping):
            batch = {**batch[0], names[-1]: batch[1]}
        elif isinstance(batch, tuple | list) and len(batch) in (len(names), len(longer)):
            batch = dict(zip(names if len(batch) == len(names) else longer, batch, strict=True))
        if not isinstance(batch, Mapping):
            raise InputError(f"expected a mapping of arrays, or a sequence of {names}, not {brief(batch)}")
        return format.open(batch, ExitStack())
