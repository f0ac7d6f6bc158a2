"""Labelled data, from files, arrays or an iterable, opened as a dataset."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from onnxce.data.assets import Assets
from onnxce.data.batch import Batch
from onnxce.data.dataset import Dataset, Part, Shard, Source
from onnxce.data.examples import Examples
from onnxce.data.infer.tables import TableInference
from onnxce.data.readers import files_of, read_unlabelled, sources_of
from onnxce.data.readers.frames import TableLike, as_frames
from onnxce.data.readers.images import file_of, name_in, opened
from onnxce.data.spec import DataSpec, TableSpec
from onnxce.data.table import OpenTables, Table, name_of
from onnxce.errors import InputError, blaming, brief
from onnxce.files import PathLike, Snapshot

LabelledData = PathLike | Sequence[PathLike] | Mapping[str, Any] | TableLike | Iterable[Any]

_IMAGES_AT_ONCE = 256


@contextmanager
def open_labelled(data: LabelledData, inference: TableInference, is_remote: bool = False) -> Iterator[Dataset]:
    """`is_remote` says that workers on a cluster read it, which have a working folder of their own."""
    data = as_frames(data)
    if not isinstance(data, Iterable | os.PathLike) and not hasattr(data, "__getitem__"):
        raise InputError(f"expected files, a table, a mapping of arrays or an iterable of batches, not {brief(data)}")
    is_one_batch = isinstance(data, tuple) and data and all(hasattr(item, "shape") for item in data)
    items: Iterator[Any] = iter([data] if is_one_batch or isinstance(data, str | os.PathLike | Mapping) else data)
    first = next(items, None)
    if first is None:
        raise InputError("nothing was scored: no data was given")
    items = chain([first], items)
    is_stream = not isinstance(data, Mapping) and not isinstance(first, str | os.PathLike)
    unlabelled = partial(read_unlabelled, column=next(iter(inference.options.columns), None))
    with closing(OpenTables() if inference.needs_labels else OpenTables(unlabelled)) as tables:
        with blaming("batch 0") if is_stream else nullcontext():
            places: list[Any]
            if isinstance(first, str | os.PathLike):
                places = [source for path in items for source in sources_of(Path(path))]
            else:
                places = [_as_table(first, inference)]
            snapshots = [Snapshot(files_of(place)) for place in places]
            spec = inference.of_all(places, tables, is_whole=not is_stream)
        sources = []
        for place, snapshot, own in zip(places, snapshots, spec.tables, strict=True):
            with blaming(name_of(place)):
                images = _checked_images(tables.open(place), own, inference.assets, snapshot) if own.is_images else ()
            rows = _Rows(place.absolute() if is_remote and isinstance(place, Path) else place, own, inference.assets)
            is_folder = isinstance(place, Path) and place.is_dir()
            sources.append(Source(name_of(place), own.length, rows.part, snapshot, is_folder, images))
        yield Dataset(spec, sources, inference.assets, tables, _stream(items, inference, spec) if is_stream else None)


@dataclass(frozen=True)
class _Rows:
    """Whoever reads a part opens the file. Rows are numbered from `first_row`."""

    place: Path | Table
    spec: TableSpec
    assets: Assets
    first_row: int = 0

    def part(self, start: int, stop: int) -> Part:
        return partial(self._batches, start, stop)

    def _batches(self, start: int, stop: int, size: int, tables: OpenTables) -> Iterator[Batch]:
        examples = Examples(tables.open(self.place), self.spec, self.assets)
        length = examples.column(self.spec.inputs.all_columns[0]).stored.shape[0]
        if length != self.spec.length:
            found = f"{self.place} has {length:,} examples here"
            raise InputError(f"{found}, but had {self.spec.length:,} when the job began")
        for first in range(start, stop, size):
            batch = examples.batch(first, min(first + size, stop))
            yield replace(batch, rows=batch.rows + self.first_row) if self.first_row else batch


def _checked_images(table: Table, spec: TableSpec, assets: Assets, snapshot: Snapshot) -> Sequence[str]:
    """The names of the images' files, if they have such, so that a bad one or a bad label ends no run hours later."""
    examples, names = Examples(table, spec, assets), []
    images = examples.column(str(spec.inputs.image)).stored
    if file_of(images.rows(0, 1)[0], table.folder) is None:
        return ()
    for start in range(0, spec.length, _IMAGES_AT_ONCE):
        stop = min(start + _IMAGES_AT_ONCE, spec.length)
        if spec.labels.columns:
            labels = np.asarray(examples.labels.as_written(start, stop))
            examples.labels.renumbered(labels, labels != spec.labels.ignore_index, start)
        for row, cell in enumerate(images.rows(start, stop), start):
            names.append(name_in(cell) or "")
            if snapshot.files and not table.is_folder:
                snapshot.add([file_of(cell, table.folder) or snapshot.files[0]])
            if spec.labels.columns:
                with blaming(images.where(row)), opened(cell, table.folder):
                    pass
    return names


def _stream(items: Iterator[object], inference: TableInference, spec: DataSpec) -> Iterator[Shard]:
    done = shards = 0
    for number, item in enumerate(items):
        with blaming(f"batch {number}"):
            table = _as_table(item, inference)
            own = inference.of_further(table, spec) if number else spec.tables[0]
        if own.length:
            part = _Rows(table, own, inference.assets, done).part(0, own.length)
            yield Shard(shards, 0, f"batch {number}", range(done, done + own.length), part)
            shards += 1
        done += own.length


def _as_table(batch: object, inference: TableInference) -> Table:
    """A tuple has the models' inputs, with or without the label inputs of their own losses, and then the labels."""
    if isinstance(batch := as_frames(batch), Mapping):
        return Table(batch)
    label = inference.options.label or "label"
    names = [*dict.fromkeys(name for model in inference.models for name in model.inputs), label]
    longer = [*dict.fromkeys(name for model in inference.models for name in model.inputs_and_labels), label]
    if isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[0], Mapping):
        return Table({**batch[0], label: batch[1]})
    if isinstance(batch, tuple | list) and len(batch) in (len(names), len(longer)):
        return Table(dict(zip(names if len(batch) == len(names) else longer, batch, strict=True)))
    arrays = batch if isinstance(batch, tuple | list) else [batch]
    if not inference.needs_labels and len(arrays) == len(names) - 1 and all(hasattr(each, "shape") for each in arrays):
        return Table(dict(zip(names, arrays, strict=False)))
    raise InputError(f"expected a mapping of arrays, or a sequence of {names}, not {brief(batch)}")
