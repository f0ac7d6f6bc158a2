"""One batch of a data file, as the inputs of a model and of its baseline."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxce.dtypes import Array, convert
from onnxce.errors import InputError, blaming, match_name, whole_number
from onnxce.evaluation.data.batches import Batch, LastOpened
from onnxce.evaluation.data.classes import Classes
from onnxce.evaluation.data.corpus import Corpus, is_delimited
from onnxce.evaluation.data.json_lines import JSON_LINES_SUFFIXES
from onnxce.evaluation.data.labels import LabelFormat
from onnxce.evaluation.data.readers import READERS, read_arrays
from onnxce.evaluation.data.rows import suffix_of
from onnxce.evaluation.data.sequences import roles_of
from onnxce.evaluation.data.side_files import SideFiles
from onnxce.evaluation.data.tables import Table, TableFormat, longest
from onnxce.evaluation.data.windows import Windows
from onnxce.evaluation.model.feeding import Feeder, data_inputs, fixed_size
from onnxce.evaluation.model.notes import ModelNotes
from onnxce.evaluation.opening import fixed_or_asked
from onnxce.evaluation.options import MAX_BATCH_SIZE
from onnxce.evaluation.perplexity import window_format
from onnxce.evaluation.tasks.classification import usual_batch_size
from onnxce.files import PathLike
from onnxce.findings import report
from onnxce.graph.own_loss import LABEL_NAMES, own_losses
from onnxce.graph.quantised import input_grids
from onnxce.graph.signature import TensorSpec, input_specs
from onnxce.loss import WEIGHTS
from onnxce.npy_files import Openers, StoredArray, open_mapping, open_npy
from onnxce.verification.data_sets import read_inputs

Specs = Mapping[str, TensorSpec]

# Enough to show a fault that spares the first example. The logits of more would outweigh the model.
_WINDOWS = 2


@dataclass(frozen=True)
class Reading:
    """Which examples to take, and how. docs/diagnosis.md explains the fields."""

    batch_size: int | None
    row: int
    label: str | None
    tokenizer: PathLike | None
    context: int | None
    column: str | None

    def __post_init__(self) -> None:
        whole_number("row", self.row, 0)
        if self.batch_size is not None:
            whole_number("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)

    def refuse(self, data: object, kind: str, *options: str) -> None:
        for name in (name for name in options if getattr(self, name) not in (None, 0)):
            raise InputError(f"{name} {getattr(self, name)!r} was given, but {data} is {kind}")

    def rows(self, length: int, size: int) -> tuple[int, int]:
        if self.row >= length:
            raise InputError(f"there are {length:,} examples, so none is number {self.row:,}")
        return self.row, min(self.row + size, length)


def first_inputs(
    models: Sequence[ir.Model], file: Path | None, data: Path | Mapping[str, Any], reading: Reading, is_static: bool
) -> tuple[list[dict[str, Array]], int, Array | None]:
    """Each model's inputs, the number of examples in them, and where rows of tokens are not padding."""
    specs, notes = [input_specs(model.graph) for model in models], ModelNotes.beside(file)
    if not data_inputs(specs[0]):
        raise InputError("the model has no inputs to give the data to")
    if isinstance(data, Path) and (data / "input_0.pb").is_file():
        reading.refuse(data, "a test data set, which is taken whole", *vars(reading))
        inputs = [read_inputs(data, list(each)) for each in specs]
        return inputs, next((len(array) for array in inputs[0].values() if array.ndim), 1), None
    weights = [
        {name: spec for name, spec in each.items() if name in WEIGHTS and _has_loss(m)}
        for m, each in zip(models, specs, strict=True)
    ]
    specs = [
        {name: each[name] for name in each if name not in others} for each, others in zip(specs, weights, strict=True)
    ]
    fixed = [fixed_size(each, 0) for each in specs]
    feeders = [Feeder(each, notes, input_grids(model)) for each, model in zip(specs, models, strict=True)]
    with blaming(data if isinstance(data, Path) else "the data"):
        if isinstance(data, Path) and _is_text(data, specs[0], reading):
            size = fixed_or_asked(fixed, reading.batch_size) or _WINDOWS
            batch = _windows(data, specs, notes, reading, size, is_static)
        else:
            batch = _examples(data, [each.data_specs for each in feeders], notes, reading, fixed, is_static)
        # As in an evaluation, whose last batch has the shape of the others on a static target.
        batch = batch.padded(max(filter(None, [*fixed, is_static and reading.batch_size]), default=len(batch.label)))
        for feeder in feeders:
            report(*feeder.settle(batch, are_real=any(each.takes_floats for each in feeders)))
        inputs = [feeder.inputs(batch) | _whole(data, others) for feeder, others in zip(feeders, weights, strict=True)]
        return inputs, len(batch.label), batch.mask


def _has_loss(model: ir.Model) -> bool:
    return any(own_losses(model))


def _whole(data: Path | Mapping[str, Any], specs: Specs) -> dict[str, Array]:
    """Class weights, which have no batch axis."""
    with ExitStack() as resources:
        openers = _open(data, resources, "") if specs else {}
        stored = {name: openers[match_name(openers, [name], f"the model's input {name!r}")]() for name in specs}
        return {
            name: convert(name, each.rows(0, [*each.shape, 1][0]), specs[name].dtype) for name, each in stored.items()
        }


def _open(data: Path | Mapping[str, Any], resources: ExitStack, lone_name: str) -> Openers:
    if isinstance(data, Mapping):
        return open_mapping(data)
    return {lone_name: lambda: open_npy(data)} if data.suffix.lower() == ".npy" else read_arrays(data, resources)


def _is_text(path: Path, specs: Specs, reading: Reading) -> bool:
    if path.suffix.lower() == ".npy":
        return all(spec.dtype.kind in "iu" and spec.dtype.itemsize > 1 for spec in data_inputs(specs).values())
    if is_delimited(path):
        return False
    if suffix_of(path) in JSON_LINES_SUFFIXES:
        return "tokens" in roles_of(data_inputs(specs)).values()
    return reading.column is not None or (path.is_file() and path.suffix.lower() not in READERS)


def _examples(
    data: Path | Mapping[str, Any],
    specs: Sequence[Specs],
    notes: ModelNotes,
    reading: Reading,
    fixed: list[int | None],
    is_static: bool,
) -> Batch:
    """Labels are needed only by a model that takes them, but they have a say in an evaluation's batch size."""
    reading.refuse("it", "not text", "context", *(() if is_delimited(data) else ("tokenizer", "column")))
    own_label = next((name for each in specs for name in each if name.lower() in LABEL_NAMES), None)
    models = tuple({name: spec for name, spec in data_inputs(each).items() if name != own_label} for each in specs)
    labels, side = (
        LabelFormat(classes=Classes.beside(notes) if own_label else None),
        SideFiles(notes, reading.tokenizer),
    )
    format = TableFormat(models, side, reading.label, tuple(filter(None, [reading.column])), labels)
    with ExitStack() as resources:
        openers = _open(data, resources, next(iter(models[0]), ""))
        if not (own_label or reading.label or any(str(name).strip().lower() in LABEL_NAMES for name in openers)):
            rows = _any_input(openers, models[0]).shape[:1]
            openers["label"] = lambda: StoredArray.holding(np.broadcast_to(0, rows))
        table = Table(format, openers, resources)
        if is_static:  # Padded as in an evaluation, since a compiler's faults come and go with shapes.
            table = Table(replace(format, lengths=longest([table])), openers, resources)
        side.refuse_unused()
        size = fixed_or_asked(fixed, reading.batch_size) or usual_batch_size(table)
        start, stop = reading.rows(len(table), size)
        if own_label is None:
            return replace(table.assembly.inputs(start, stop), label=np.zeros(stop - start))
        batch = next(table.batches(start, stop, size))
    return replace(batch, arrays=batch.arrays | {own_label: batch.label})


def _any_input(openers: Openers, specs: Specs) -> StoredArray:
    inputs = {name.lower() for name in specs}
    names = [name for name in openers if str(name).strip().lower() in inputs] or list(openers)
    return openers[match_name(names[:1], names[:1], f"the model's inputs {list(specs)}")]()


def _windows(
    path: Path,
    specs: Sequence[Specs],
    notes: ModelNotes,
    reading: Reading,
    size: int,
    static: bool,
) -> Batch:
    """A model with a loss gets its tokens as its labels."""
    reading.refuse("it", "text", "label")
    side = SideFiles(notes, reading.tokenizer)
    labels = {name for each in specs for name in each if name.lower() in LABEL_NAMES}
    plain = [{name: spec for name, spec in each.items() if name not in labels} for each in specs]
    format = window_format(plain, side, reading.context, None, static)
    inputs = replace(format.inputs, roles={**format.inputs.roles, **dict.fromkeys(labels, "tokens")})
    format = replace(format, inputs=inputs, bos=side.added_bos, bos_each_window=side.added_bos is not None)
    with TemporaryFile() as spool, closing(LastOpened()) as files:
        windows = Windows(format, Corpus(side, reading.column, bos=format.bos).tokens_of(path, spool))
        return next(windows.part(*reading.rows(len(windows), size))(size, files))
