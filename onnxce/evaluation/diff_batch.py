"""The one batch that `diff` compares. It is read as an evaluation reads its data."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxce.data.assets import Assets
from onnxce.data.batch import Batch
from onnxce.data.collate import roles_of
from onnxce.data.dataset import Dataset
from onnxce.data.infer.labels import has_labels
from onnxce.data.infer.tables import TableInference
from onnxce.data.infer.text import is_plain_text
from onnxce.data.labelled import open_labelled
from onnxce.data.model_folder import ModelFolder
from onnxce.data.readers import sources_of
from onnxce.data.spec import Signature, TableOptions, TextOptions, fixed_size
from onnxce.data.table import Given, Table
from onnxce.data.text import open_text
from onnxce.dtypes import Array
from onnxce.errors import InputError, blaming, match_name
from onnxce.evaluation.batching import fixed_or_asked
from onnxce.graph.builder import shape_of
from onnxce.graph.own_loss import LABEL_NAMES, own_losses
from onnxce.graph.scores import find_scores
from onnxce.graph.signature import input_specs
from onnxce.loss import WEIGHTS, Loss
from onnxce.models.feeder import Feeder, fitted
from onnxce.npy_files import open_npy
from onnxce.verification.data_sets import read_inputs

# Enough to show a fault that spares the first example. The logits of more would outweigh the model.
_WINDOWS = 2
_OF_TABLES = TableOptions.__annotations__.keys() - TextOptions.__annotations__.keys()
_OF_TEXT = TextOptions.__annotations__.keys() - TableOptions.__annotations__.keys()
_OF_LABELS = {"classes", "label_offset", "shift"}


class Fed(NamedTuple):
    """Each model's inputs, the number of examples in them, and where rows of tokens are not padding."""

    inputs: list[dict[str, Array]]
    examples: int
    mask: Array | None = None


def read_batch(
    models: Sequence[ir.Model], file: Path | None, data: Given, given: Mapping[str, Any], is_static: bool
) -> Fed:
    """`given` has those of `row`, `batch_size` and the options of the data that the user gave."""
    if isinstance(data, Path) and (data / "input_0.pb").is_file():
        _refuse(given, given, f"{data} is a test data set, which is taken whole")
        inputs = [read_inputs(data, list(input_specs(model.graph))) for model in models]
        return Fed(inputs, next((len(array) for array in inputs[0].values() if array.ndim), 1))
    options, folder = dict(given), ModelFolder.beside(file)
    row, asked_size = options.pop("row", 0), options.pop("batch_size", None)
    feeders = [_feeder(model, folder, options.get("batch_axis")) for model in models]
    signatures = [feeder.signature for feeder in feeders]
    if not signatures[0].inputs:
        raise InputError("the model has no inputs to give the data to")
    with _opened(data, models, signatures, options, is_static) as dataset:
        required = fixed_or_asked([fixed_size(each.inputs, 0) for each in signatures], asked_size)
        batch = dataset.batch(row, required or (_WINDOWS if dataset.spec.windows else dataset.spec.batch_size))
        if batch is None:
            raise InputError(f"there are {dataset.length:,} examples, so none is number {row:,}")
    if required and (is_static or any(fixed_size(each.inputs, 0) for each in signatures)):
        batch = batch.filled(required)  # As in an evaluation, whose last batch then has the shape of the others.
    are_real = any(feeder.takes_floats for feeder in feeders)
    with blaming(dataset.sources[0].name):
        inputs = [
            feeder.settled(batch, are_real).inputs_as_declared(batch) | _for_own_loss(model, feeder, batch, data)
            for model, feeder in zip(models, feeders, strict=True)
        ]
    return Fed(inputs, len(batch), None if signatures[0].batch_axes else batch.mask)


def _refuse(names: Collection[str], given: Mapping[str, Any], why: str) -> None:
    for name in given:
        if name in names:
            raise InputError(f"{name} {given[name]!r} was given, but {why}")


def _label_inputs(model: ir.Model) -> list[str]:
    return [name for name in input_specs(model.graph) if name.lower() in LABEL_NAMES]


def _feeder(model: ir.Model, folder: ModelFolder, batch_axis: int | None) -> Feeder:
    """Any graph can be compared, so it need not have logits."""
    logits = None
    with suppress(InputError):
        scores = find_scores(model.clone(), None, Loss(), "--logits").given
        logits = None if scores.shape is None else shape_of(scores)
    weights = WEIGHTS if any(own_losses(model)) else ()
    return Feeder(model, folder, logits, [*_label_inputs(model), *weights], batch_axis)


def _opened(
    data: Given, models: Sequence[ir.Model], signatures: Sequence[Signature], options: dict[str, Any], is_static: bool
) -> AbstractContextManager[Dataset]:
    assets = Assets(signatures[0].folder, *map(options.get, ("tokenizer", "preprocessor", "pad_id")))
    if _is_text(data, models[0], signatures[0], options):
        _refuse(_OF_TABLES, options, "the data is text")
        columns = TableOptions(column=options.pop("column", None)).columns
        if len(columns) > 1:
            raise InputError(f"a language model reads one column, not {list(columns)}; see --prompt")
        reading = TextOptions(**options, column=columns[0] if columns else None)
        return open_text(data, signatures, reading, assets, is_static, checks=False)
    _refuse(_OF_TEXT, options, "the data is not text")
    if isinstance(data, Path) and data.suffix.lower() == ".npy":
        data = {next(iter(signatures[0].inputs)): open_npy(data)}
    own = next((own for model in models for own in own_losses(model)), None)
    loss = Loss(ignore_index=own.options.get("ignore_index", Loss.ignore_index)) if own else Loss()
    needs_labels = any(map(_label_inputs, models)) or bool(_OF_LABELS & options.keys())
    return open_labelled(
        data, TableInference(signatures, TableOptions(**options), loss, assets, is_static, False, needs_labels)
    )


def _is_text(data: Given, model: ir.Model, signature: Signature, options: Mapping[str, Any]) -> bool:
    """Whether `perplexity` would be the command for this model and data."""
    if is_plain_text(data):
        return True
    if "tokens" not in roles_of(signature.inputs).values():
        return False
    if _OF_TEXT & options.keys():
        return True
    specs = input_specs(model.graph)
    has_token_labels = any(len(specs[name].shape or ()) == 2 for name in _label_inputs(model))
    if _OF_TABLES & options.keys() or not (has_token_labels or len(signature.logits or ()) == 3):
        return False
    first = next(sources_of(data)) if isinstance(data, Path) else data
    with suppress(InputError), closing(Table(first)) as table:
        return not has_labels(table)
    return True  # It is a lone array of ids, or prose in one column.


def _for_own_loss(model: ir.Model, feeder: Feeder, batch: Batch, data: Given) -> dict[str, Array]:
    """Its labels, which for text are the tokens, and its class weights, which have no batch axis."""
    inputs = {}
    for name, spec in input_specs(model.graph).items():
        if name.lower() in LABEL_NAMES:
            labels = batch.labels_or(batch.label_spec.ignore_index) if batch.first_token is None else batch.tokens
            axis = feeder.signature.logits_batch_axis
            inputs[name] = fitted(name, np.moveaxis(labels, 0, axis if labels.ndim > axis else 0), spec)
        elif name not in feeder.specs:
            with closing(Table(data)) as table:
                stored = table.column(match_name(table.names, [name], f"the model's input {name!r}")).stored
                inputs[name] = fitted(name, stored.rows(0, stored.shape[0] if stored.shape else 1), spec)
    return inputs
