"""Labelled data, from a file or from memory, cut into batches."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from onnxce.errors import InputError, blaming, match_name
from onnxce.evaluation.data.assembly import Assembly, TableBatch, require_lengths
from onnxce.evaluation.data.batches import Batch, LastOpened, Part
from onnxce.evaluation.data.columns import Column
from onnxce.evaluation.data.images import ImageFiles
from onnxce.evaluation.data.inputs import Specs, plan_inputs, split_names
from onnxce.evaluation.data.labels import LabelFormat, Labels
from onnxce.evaluation.data.layout import BatchAxes
from onnxce.evaluation.data.padding import TELLING_ROWS, ends_are_text, unnamed_padding
from onnxce.evaluation.data.readers import is_table, read_arrays
from onnxce.evaluation.data.sequences import has_decoder, lengths_of, padded
from onnxce.evaluation.data.side_files import SideFiles
from onnxce.evaluation.data.token_labels import shifted, without_padding
from onnxce.findings import Finding
from onnxce.graph.classical import Spellings
from onnxce.graph.signature import TensorSpec
from onnxce.npy_files import Openers, open_mapping

MAX_EXAMPLE_BYTES = 2**31

_CELL_BYTES = 64  # Of a Python object.
_SCANNED_ROWS = 256


@dataclass(frozen=True)
class TableFormat:
    """What to take from a file for these `models`. With `shift`, each position is scored against the next one's label.

    `lengths` are those that inputs are always padded to, if the target `is_static`.
    Binary labels have no mask and no class count.
    `spellings` give an input's categories back the spaces that its model knows them by.
    """

    models: tuple[Specs, ...]
    side: SideFiles
    label: str | None = None
    columns: tuple[str, ...] = ()
    labels: LabelFormat = field(default_factory=LabelFormat)
    shift: bool = False
    is_binary: bool = False
    batch_axes: BatchAxes = field(default_factory=BatchAxes)
    lengths: Mapping[str, int] = field(default_factory=dict)
    spellings: Spellings = field(default_factory=dict)
    is_static: bool = False

    def open(self, source: Path | Mapping[str, ArrayLike], resources: ExitStack) -> "Table":
        if isinstance(source, Mapping):
            return Table(self, open_mapping(source), None)
        openers = read_arrays(source, resources)
        with blaming(source):
            return Table(self, openers, resources, is_table(source), str(source))

    def part_of_file(self, path: Path, length: int, start: int, stop: int) -> Part:
        """Whoever runs this part opens the file."""
        return partial(self._read, path, length, start, stop)

    def _read(self, path: Path, length: int, start: int, stop: int, size: int, files: LastOpened) -> Iterator[Batch]:
        table: Table = files.get(path, self.open)
        if len(table) != length:
            raise InputError(f"{path} has {len(table):,} examples here, but had {length:,} when the job began")
        return table.batches(start, stop, size)


class Table:
    """Inputs and labels, all of one length. It has `resources` if it is a file.

    `precedent` is the format with what was taken here, so that further data cannot be read in another way.
    """

    def __init__(
        self,
        format: TableFormat,
        openers: Openers,
        resources: ExitStack | None,
        has_rows: bool = False,
        name: str = "the data",
    ) -> None:
        self.format, self.name, names = format, name, list(openers)
        column = cache(lambda name: Column(name, openers[name]()))
        if format.label is None:
            labels = [match_name(names, ["label", "labels"], "the labels ('label' or 'labels'; see --label)")]
        else:
            labels = split_names([format.label], names, "the labels ({!r}; see --label)")
        is_hard = not (format.labels.soft_label or format.is_binary)
        label_shape = column(labels[0]).stored.shape if is_hard else ()
        self.plan = plan = plan_inputs(format.models, names, labels, format.columns, column, label_shape)
        axes, label_columns = format.batch_axes, list(map(column, labels))
        is_turned = (replace(axes, is_in_data=False) if has_rows else axes).data_has_them(plan, label_columns[0])
        self.is_turned = bool(is_turned)
        self.labels = Labels(
            format.labels, axes.rows_first(plan, label_columns, resources) if is_turned else label_columns
        )
        axes = axes if has_rows or is_turned is None else replace(axes, is_in_data=is_turned)
        self.precedent = replace(format, columns=format.columns or plan.in_order, batch_axes=axes)
        label = self.labels.column
        for name, array in (*plan.columns, *self.labels.columns):
            if not array.shape or array.shape[:1] != label.stored.shape[:1]:
                raise InputError(
                    f"{name!r} has shape {array.shape} and {label.name!r} has shape {label.stored.shape}; "
                    "each needs one row for each example"
                    + ", unless --batch-axis gives another axis"
                    * bool(set(label.stored.shape[:1]) & set(array.shape))
                )
        self.example_bytes = sum(
            math.prod(each.stored.shape[1:]) * (_CELL_BYTES if each.has_cells else each.stored.dtype.itemsize)
            for each in (*plan.columns, *self.labels.columns)
        )
        self.labels_an_example = 1 if format.labels.soft_label else math.prod(self.labels.shape[1:])
        if self.example_bytes > MAX_EXAMPLE_BYTES:
            raise InputError(f"one example takes {self.example_bytes:,} bytes; the limit is {MAX_EXAMPLE_BYTES:,}")
        if format.shift and (format.labels.soft_label or len(self.labels.shape) != 2):
            raise InputError(f"--shift needs hard labels of shape (examples, positions), not {self.labels.shape}")
        self.labels_tokens = (
            is_hard and len(self.labels.shape) == 2 and bool(plan.roles) and not has_decoder(plan.specs)
        )
        tokens = plan.fed.get(plan.with_role("tokens") or "", [None])[0]
        is_aligned = self.labels_tokens and tokens is not None and tokens.stored.shape == self.labels.shape
        self.assembly = Assembly(plan, format.side, format.lengths, format.spellings, is_aligned, format.shift)
        if is_aligned and tokens and len(self) and format.side.pad_is_a_token_too:
            self.assembly.keeps_ends = self._ends_are_text(tokens)
        is_padding_sought = is_aligned or {plan.roles[name] for name in plan.made} - {"zeros"}
        seeks_padding = bool(plan.roles and is_padding_sought and not plan.text)
        pads_itself = self.assembly.padded_inputs and (
            format.is_static or self.assembly.has_fixed_length or plan.with_role("mask") is None
        )
        if format.side.pad_id_is_given and not (seeks_padding or (plan.roles and pads_itself)):
            raise InputError(f"pad_id {format.side.pad_id} was given, but there is no mask to make from token ids")
        has_mask = plan.spare_mask is not None or plan.with_role("mask") in plan.fed
        # Rows of ids, of which nothing says where they are padded.
        self._may_hide_padding = seeks_padding and tokens is not None and not (has_mask or format.side.pad_id_is_given)
        self.images = next((each.stored for each in plan.columns if isinstance(each.stored, ImageFiles)), None)
        if self.images is not None:
            self.example_bytes = sum(array.nbytes for array in self.assembly.inputs(0, 1).arrays.values())

    def __len__(self) -> int:
        return self.labels.shape[0]

    def lengths(self) -> Iterator[tuple[str, int]]:
        """For each stretch of rows, the longest of each input that is padded."""
        for start in range(0, len(self) if self.assembly.padded_inputs else 0, _SCANNED_ROWS):
            batch = self.assembly.inputs(start, min(start + _SCANNED_ROWS, len(self)))
            yield from ((name, int(lengths.max())) for name, lengths in batch.lengths.items())

    def _ends_are_text(self, tokens: Column) -> bool:
        stop = min(len(self), TELLING_ROWS)
        are_ignored = [row == self.format.labels.ignored_as for row in self.labels.read(0, stop)]
        return ends_are_text(
            list(tokens.for_input(0, stop, TensorSpec(np.dtype("int64"), None))), self.format.side, are_ignored
        )

    def unnamed_padding(self) -> Iterator[Finding]:
        """In the first rows and the last, since they may be sorted by length."""
        starts = {0, max(len(self) - TELLING_ROWS, 0)} if self._may_hide_padding and len(self) else ()
        for start in sorted(starts):
            batch = self.assembly.inputs(start, min(start + TELLING_ROWS, len(self)))
            if batch.mask is None:
                return
            tokens, label = batch.arrays[str(batch.with_role("tokens"))], self._labelled(batch).label
            rows = [row[is_token] for row, is_token in zip(tokens, batch.mask, strict=True)]
            # Labels that are ignored at the rows' ends mark the padding themselves.
            is_marked = label.shape == tokens.shape and (label[:, -2:] == self.format.labels.ignored_as).all(1).any()
            yield from unnamed_padding(rows, at_ends=not is_marked)

    def part(self, start: int, stop: int, first_row: int = 0) -> Part:
        """For this process alone. Rows are numbered from `first_row`."""
        return lambda size, _: self.batches(start, stop, size, first_row)

    def batches(self, start: int, stop: int, size: int, first_row: int = 0) -> Iterator[Batch]:
        for first in range(start, stop, size):
            batch = self._labelled(self.assembly.inputs(first, min(first + size, stop)))
            yield replace(batch, rows=batch.rows + first_row)

    def _labelled(self, batch: TableBatch) -> TableBatch:
        format, column, start = self.format, self.labels.column, int(batch.rows[0])
        values, lengths = self.labels.read(start, start + len(batch.rows)), None
        if batch.lengths and column.stored.may_vary and not (format.labels.soft_label or self.labels.is_gathered):
            own = lengths_of(values)
            if name := next((name for name, theirs in batch.lengths.items() if (theirs == own).all()), None):
                values, lengths = padded(values, batch.arrays[name].shape[1], format.labels.ignored_as), own
            elif (own != self.labels.shape[1]).any():
                require_lengths(column, own, next(iter(batch.lengths.values())), batch.rows)
        label = values if lengths is not None or self.labels.is_gathered else column.regular(values, start)
        label = np.asarray(label)
        batch = replace(batch, label=label, label_lengths=lengths, label_offset=format.labels.offset)
        if self.labels_tokens and batch.mask is not None and batch.mask.shape == label.shape:
            pad = None if self.assembly.keeps_ends else format.side.pad_id
            batch = without_padding(batch, batch.mask, format.labels.ignored_as, format.shift, pad)
        elif format.shift:
            batch = replace(batch, label=shifted(label, format.labels.ignored_as, start))
        classes = format.labels.classes
        is_relied_on = (
            classes and (self.labels.has_used_names or classes.origin == "--classes") and not format.is_binary
        )
        return replace(batch, classes=classes) if is_relied_on else batch


def longest(tables: Iterable[Table]) -> dict[str, int]:
    """Of each input that is padded."""
    lengths: dict[str, int] = {}
    for table in tables:
        with blaming(table.name):
            for name, length in table.lengths():
                lengths[name] = max(lengths.get(name, 0), length)
    return lengths
