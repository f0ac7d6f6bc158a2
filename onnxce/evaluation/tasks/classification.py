"""A model on labelled data."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from onnxce.errors import InputError, blaming, brief
from onnxce.evaluation.data.batches import LastOpened, Source, name_of
from onnxce.evaluation.data.images import check_images
from onnxce.evaluation.data.readers import files_of
from onnxce.evaluation.data.tables import Table, TableFormat, longest
from onnxce.evaluation.metrics.accuracy import PerClass, PerLabel
from onnxce.evaluation.metrics.auroc import Auroc
from onnxce.evaluation.metrics.chance import against_chance
from onnxce.evaluation.metrics.confusion import Confusion
from onnxce.evaluation.metrics.metric import Metric, Metrics
from onnxce.evaluation.metrics.plausibility import Truncation
from onnxce.evaluation.model.behaviour import ALONE, BATCH_AXIS, CLASS_AXIS, PIXELS
from onnxce.evaluation.model.causality import CAUSALITY, FORGOTTEN_SHIFT
from onnxce.evaluation.model.model_file import Model
from onnxce.evaluation.model.unpadding import FIXED_PADDING, OWN_PADDING
from onnxce.evaluation.result import Result
from onnxce.evaluation.tasks.alike import require_alike
from onnxce.evaluation.tasks.naming import are_many_labels, by_value_or_by_place, label_count, name_classes
from onnxce.evaluation.tasks.task import Setup, Shard, SideBySide, Task
from onnxce.files import Snapshot
from onnxce.findings import Finding, note, report
from onnxce.graph.builder import fixed

_USUAL_BATCH, _BATCH_BYTES, _BATCH_LABELS = 256, 2**23, 2**12
_GROWN_LABELS = 2**14  # For a small model, where the cost of each batch in Python would otherwise show.
_SEQUENCES_A_BATCH = 16  # More would mostly add padding.
_BATCHES_A_SHARD = 8

Given = Path | Mapping[str, Any]


class Classification(Task):
    def __init__(self, setup: Setup, format: TableFormat, data: Sequence[Given]) -> None:
        super().__init__(setup)
        snapshots, tables = [Snapshot(files_of(source)) for source in data], partial(_tables, data)
        format = by_value_or_by_place(format, tables)
        if setup.is_static and not isinstance(self, StreamedClassification):
            format = replace(format, lengths=longest(tables(format)))
        self._format, self.sources, sizes = format, [], []
        self._labels_tokens, self._has_many_labels = False, bool(label_count(setup))
        self._most_tokens: int | None = None
        self._columns: dict[str, None] = {}
        self.settings = {
            "inputs": setup.input_names(with_own_labels=True),
            "label": format.label,
            "shift": format.shift,
            "ignore_index": format.labels.ignore_index,
            "column": format.columns or None,
            "label_offset": format.labels.offset or None,
            "upsample": setup.scoring.upsample or None,
            "batch_axis": setup.batch_axis,
            "pad_id": format.side.pad_id if format.side.pad_id_is_given else None,
        }
        for source, snapshot, table in zip(data, snapshots, tables(format), strict=True):
            self._add(source, snapshot, table)
            sizes.append(_suitable_batch_size(setup, table))
            report(*table.plan.findings)
            with blaming(table.name):
                report(*table.unnamed_padding() if setup.options.check else ())
            self._format = table.precedent
        format.side.refuse_unused()
        require_alike(setup, format.side, format.labels.named is not None and format.labels.named.origin == "--classes")
        self.trials = [ALONE, FIXED_PADDING, OWN_PADDING, PIXELS, CAUSALITY]
        is_open = {FORGOTTEN_SHIFT: setup.shift is None, BATCH_AXIS: setup.batch_axis is None}
        is_open[CLASS_AXIS] = "axis" not in setup.scoring.loss.stated and not format.is_binary
        self.trials += filter(is_open.get, is_open)
        self.side_files, self._suitable_size = format.side.used, min(sizes)
        self.telling_size = min(self._suitable_size, _USUAL_BATCH)
        setup.ignore(format.labels.ignored_as)
        # No more than the data has, since a static target would otherwise run mostly padding.
        self.batch_size = setup.batch_size(min(*sizes, max(source.length for source in self.sources) or 1))

    def _add(self, source: Given, snapshot: Snapshot, table: Table) -> None:
        format, part, is_folder, images = table.format, table.part, False, table.images
        if isinstance(source, Path):
            # A cluster's workers have a working folder of their own.
            path = source.absolute() if self.setup.options.scheduler else source
            part, is_folder = partial(format.part_of_file, path, len(table)), source.is_dir()
        if images is not None:
            with blaming(source):
                table.labels.read(0, len(table))
            check_images(images.folder, images.listing)
        names = images.listing.images if images else ()
        self.sources.append(Source(name_of(source), len(table), part, snapshot, is_folder, names))
        # A checkpoint's job has these only where they decide a figure.
        if format.labels.named and (
            format.labels.by_value or table.labels.column.has_cells or table.labels.is_gathered
        ):
            self.settings["classes"] = format.labels.named.names
        if table.plan.made:
            self.settings["tokens"] = table.assembly.most_tokens, format.side.pad_id, format.side.first_position
        self._columns |= dict.fromkeys(each.name for each in table.plan.columns if not table.is_turned)
        self._labels_tokens |= table.labels_tokens
        self.may_pad |= bool(table.assembly.padded_inputs or table.plan.roles)
        self._has_many_labels |= format.is_binary and are_many_labels(self.setup, table.labels.shape)
        self._most_tokens = self._most_tokens or table.assembly.most_tokens

    def metrics(self, model: Model, baseline: Model | None) -> list[Metric]:
        setup, labels, loss = self.setup, self._format.labels, self.setup.scoring.loss
        metrics = [
            *super().metrics(model, baseline),
            PerClass(labels.classes.names if labels.classes else ()),
            Confusion(),
        ]
        if self._has_many_labels:
            metrics.append(PerLabel(labels.named.names if labels.named else ()))
        declared = setup.model.declared_logits or ()
        if loss.binary or not -len(declared) <= loss.axis < len(declared) or fixed(declared[loss.axis]) in (None, 2):
            metrics.append(Auroc())
        if self._most_tokens is not None:
            metrics.append(Truncation(self._most_tokens))
        return metrics

    def findings(self, metrics: Metrics, result: Result) -> Iterable[Finding]:
        per_class, confusion = (
            next((each for each in metrics if type(each) is kind), None) for kind in (PerClass, Confusion)
        )
        if not self.setup.options.check or not isinstance(per_class, PerClass):
            return ()
        cells = confusion.confusion_cells if isinstance(confusion, Confusion) else None
        return against_chance(per_class.per_class, cells, self._format.labels.offset, result.get("auroc"))

    def finish(self, result: Result) -> Result:
        for key in ("confusion", "auroc", "truncated"):
            result.setdefault(key, None)
        if self._has_many_labels and PerLabel.name not in result:  # A checkpoint lacked it.
            result.update(macro_f1=None, mean_iou=None)
        if result["truncated"]:
            note(
                "truncated",
                f"{result['truncated']:,} of the texts were cut to the model's {self._most_tokens:,} tokens",
            )
        result["columns"] = list(self._columns) or None
        name_classes(result)
        return result

    def recount(self, shards: Iterable[Shard]) -> int | None:
        if not self._labels_tokens:
            return None
        with closing(LastOpened()) as files:
            batches = (batch for shard in shards for batch in shard.part(self.batch_size, files))
            return sum(int(np.count_nonzero(batch.label != self._format.labels.ignored_as)) for batch in batches)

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
        first = next(items)
        with blaming("batch 0"):
            super().__init__(setup, format, [_as_mapping(setup, format, first)])
        self._items, self.batch_size = chain([first], items), setup.batch_size(self._suitable_size)

    @property
    def length(self) -> None:
        return None

    def shards(self, size: int, skipped: int) -> Iterator[Shard]:
        done = shards = 0
        for number, item in enumerate(self._items):
            with blaming(f"batch {number}"):
                table = self._format.open(_as_mapping(self.setup, self._format, item), ExitStack())
            if len(table):
                examples = range(done, done + len(table))
                yield Shard(shards, 0, f"batch {number}", examples, table.part(0, len(table), done))
                shards += 1
            done += len(table)


def _tables(data: Sequence[Given], format: TableFormat) -> Iterator[Table]:
    """Each is open until the next is asked for."""
    for source in data:
        with ExitStack() as resources:
            yield (table := format.open(source, resources))
        format = table.precedent


def usual_batch_size(table: Table) -> int:
    most = _SEQUENCES_A_BATCH if table.plan.roles and table.assembly.padded_inputs else _USUAL_BATCH
    return max(
        min(most, _BATCH_BYTES // max(table.example_bytes, 1), _BATCH_LABELS // max(table.labels_an_example, 1)), 1
    )


def _suitable_batch_size(setup: Setup, table: Table) -> int:
    example_bytes, labels, size = max(table.example_bytes, 1), max(table.labels_an_example, 1), usual_batch_size(table)
    is_prepared = table.plan.text or table.images  # One by one, which a larger batch makes no quicker.
    if setup.can_regroup and not is_prepared and all(model.is_small and model.width for model in setup.models):
        width = sum(model.width or 0 for model in setup.models)
        return max(size, min(_BATCH_BYTES // (example_bytes + 4 * width), _GROWN_LABELS // labels))
    return size


def _as_mapping(setup: Setup, format: TableFormat, batch: object) -> Mapping[str, Any]:
    names = [*setup.input_names(), format.label or "label"]
    longer = [*setup.input_names(with_own_labels=True), names[-1]]
    if isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[0], Mapping):
        return {**batch[0], names[-1]: batch[1]}
    if isinstance(batch, tuple | list) and len(batch) in (len(names), len(longer)):
        return dict(zip(names if len(batch) == len(names) else longer, batch, strict=True))
    if not isinstance(batch, Mapping):
        raise InputError(f"expected a mapping of arrays, or a sequence of {names}, not {brief(batch)}")
    return batch
