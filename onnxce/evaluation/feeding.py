"""Data as the inputs of any model, read as `eval` or `perplexity` would. `diff` and `repair` share this."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxce.data.assets import Assets
from onnxce.data.batch import Batch
from onnxce.data.collate import roles_of
from onnxce.data.dataset import Dataset
from onnxce.data.infer.tables import TableInference
from onnxce.data.infer.text import infer_windows, is_plain_text, is_running_text
from onnxce.data.labelled import open_labelled
from onnxce.data.model_folder import ModelFolder
from onnxce.data.readers.frames import as_frames
from onnxce.data.spec import Signature, TableOptions, TextOptions, fixed_size
from onnxce.data.table import Given, Table
from onnxce.data.text import open_text
from onnxce.dtypes import Array
from onnxce.errors import InputError, InputTypeError, blaming, match_name, whole_number
from onnxce.evaluation.batching import fixed_or_asked
from onnxce.evaluation.options import MAX_BATCH_SIZE
from onnxce.graph.builder import shape_of
from onnxce.graph.own_loss import LABEL_NAMES, own_losses
from onnxce.graph.precompiled import compiled_parts
from onnxce.graph.scores import find_scores
from onnxce.graph.signature import input_specs
from onnxce.loss import WEIGHTS, Loss
from onnxce.models.cache import padded_places
from onnxce.models.feeder import Feeder, fitted
from onnxce.models.sessions import last_step
from onnxce.npy_files import open_npy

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


@dataclass
class Feeding:
    """`required` is the batch size that the user or a model asks for, if any."""

    dataset: Dataset
    models: Sequence[ir.Model]
    feeders: Sequence[Feeder]
    data: Any
    required: int | None
    _is_settled: bool = False

    @property
    def batch_size(self) -> int:
        return self.required or (_WINDOWS if self.dataset.spec.windows else self.dataset.spec.batch_size)

    def fed(self, batch: Batch) -> Fed:
        with blaming(self.dataset.sources[0].name):
            if not self._is_settled:
                are_real = any(feeder.takes_floats for feeder in self.feeders)
                self.feeders, self._is_settled = [each.settled(batch, are_real) for each in self.feeders], True
            steps = self._steps(batch)
            inputs = [
                feeder.inputs_as_declared(step) | _for_own_loss(model, feeder, step, self.data)
                for model, feeder, step in zip(self.models, self.feeders, steps, strict=True)
            ]
        is_time_first = batch.with_role("tokens") in self.feeders[0].signature.batch_axes
        return Fed(inputs, len(batch), None if is_time_first else steps[0].mask)

    def _steps(self, batch: Batch) -> list[Batch]:
        """What each model gets in one run. Only models that take the same steps can be compared on a later one."""
        widths = {feeder.cache.width if feeder.cache.is_stepped else None for feeder in self.feeders}
        if widths == {None}:
            return [batch] * len(self.models)
        if len(widths) == 1 and not any(map(compiled_parts, self.models)):
            return [last_step(model, feeder, batch) for model, feeder in zip(self.models, self.feeders, strict=True)]
        if len(fixed := sorted(filter(None, widths))) > 1:
            found = f"one model takes {fixed[0]} tokens in a step and the other {fixed[1]}, so their tensors differ"
            raise InputError(f"{found}; `onnxce compare` compares their losses")
        return [batch.cut(padded_places(0, fixed[0], batch))] * len(self.models)


def as_data(data: Any) -> Any:
    """A path, a list of several, a table in memory or an iterable."""
    are_paths = isinstance(data, list | tuple) and data and all(isinstance(each, str | os.PathLike) for each in data)
    if are_paths:
        return Path(data[0]) if len(data) == 1 else list(map(Path, data))
    return Path(data) if isinstance(data, str | os.PathLike) else as_frames(data)


def given_options(batch_size: int | None, **reading: Any) -> dict[str, Any]:
    """The keywords that say something."""
    defaults = vars(TableOptions()) | vars(TextOptions()) | {"length": None}
    del defaults["upsample"]  # It is about the loss.
    if unknown := [name for name in reading if name not in defaults]:
        raise InputTypeError(f"unknown option {unknown[0]!r}; choose from {', '.join(defaults)}")
    given = {name: value for name, value in reading.items() if value is not None and value is not defaults[name]}
    if batch_size is not None:
        given["batch_size"] = whole_number("batch_size", batch_size, 1, MAX_BATCH_SIZE)
    return given


@contextmanager
def feeding(
    models: Sequence[ir.Model],
    file: Path | None,
    data: Any,
    given: Mapping[str, Any],
    is_static: bool,
    windows_overlap: bool = True,
) -> Iterator[Feeding]:
    """`file` is the first model's, and `given` comes from `given_options`."""
    options, folder = dict(given), ModelFolder.beside(file)
    asked_size, length = options.pop("batch_size", None), options.pop("length", None)
    feeders = [_feeder(model, folder, options.get("batch_axis"), length) for model in models]
    signatures = [feeder.signature for feeder in feeders]
    if not signatures[0].inputs:
        raise InputError("the model has no inputs to give the data to")
    with _opened(data, models, signatures, options, is_static, windows_overlap) as dataset:
        required = fixed_or_asked([fixed_size(each.inputs, 0) for each in signatures], asked_size)
        yield Feeding(dataset, models, feeders, data, required)


def refuse_options(names: Collection[str], given: Mapping[str, Any], why: str) -> None:
    for name in given:
        if name in names:
            raise InputError(f"{name} {given[name]!r} was given, but {why}")


def _label_inputs(model: ir.Model) -> list[str]:
    return [name for name in input_specs(model.graph) if name.lower() in LABEL_NAMES]


def _feeder(model: ir.Model, folder: ModelFolder, batch_axis: int | None, length: int | None) -> Feeder:
    """Any graph can be compared, so it need not have logits."""
    logits = None
    with suppress(InputError):
        scores = find_scores(model.clone(), None, Loss(), "--logits").given
        logits = None if scores.shape is None else shape_of(scores)
    weights = WEIGHTS if any(own_losses(model)) else ()
    return Feeder(model, folder, logits, [*_label_inputs(model), *weights], batch_axis, length)


def _opened(
    data: Any,
    models: Sequence[ir.Model],
    signatures: Sequence[Signature],
    options: dict[str, Any],
    is_static: bool,
    windows_overlap: bool,
) -> AbstractContextManager[Dataset]:
    assets = Assets(signatures[0].folder, *map(options.get, ("tokenizer", "preprocessor", "pad_id")))
    first = data[0] if isinstance(data, list) and data and isinstance(data[0], Path) else data
    if isinstance(first, Path | Mapping) and _is_text(first, models[0], signatures[0], options):
        refuse_options(_OF_TABLES, options, "the data is text")
        columns = TableOptions(column=options.pop("column", None)).columns
        if len(columns) > 1:
            raise InputError(f"a language model reads one column, not {list(columns)}; see --prompt")
        reading = TextOptions(**options, column=columns[0] if columns else None)
        if not windows_overlap and reading.stride is None:
            reading = replace(reading, stride=infer_windows(signatures, assets, reading, is_static).context)
        return open_text(data, signatures, reading, assets, is_static, checks=False)
    refuse_options(_OF_TEXT, options, "the data is not text")
    if isinstance(data, Path) and data.suffix.lower() == ".npy":
        data = {next(iter(signatures[0].inputs)): open_npy(data)}
    own = next((own for model in models for own in own_losses(model)), None)
    loss = Loss(ignore_index=own.options.get("ignore_index", Loss.ignore_index)) if own else Loss()
    needs_labels = any(map(_label_inputs, models)) or bool(_OF_LABELS & options.keys())
    inference = TableInference(signatures, TableOptions(**options), loss, assets, is_static, False, needs_labels)
    return open_labelled(data, inference)


def _is_text(data: Given, model: ir.Model, signature: Signature, options: Mapping[str, Any]) -> bool:
    """Whether `perplexity` would be the command for this model and data."""
    if is_plain_text(data):
        return True
    if (_OF_TEXT | _OF_TABLES) & options.keys() and "tokens" in roles_of(signature.inputs).values():
        return bool(_OF_TEXT & options.keys())
    specs = input_specs(model.graph)
    has_token_labels = any(len(specs[name].shape or ()) == 2 for name in _label_inputs(model))
    column = next(iter(TableOptions(column=options.get("column")).columns), None)
    return is_running_text(data, signature, has_token_labels or len(signature.logits or ()) == 3, column)


def _for_own_loss(model: ir.Model, feeder: Feeder, batch: Batch, data: object) -> dict[str, Array]:
    """Its labels, which for text are the tokens, and its class weights, which have no batch axis."""
    inputs = {}
    for name, spec in input_specs(model.graph).items():
        if name.lower() in LABEL_NAMES:
            labels = batch.labels_or(batch.label_spec.ignore_index) if batch.first_token is None else batch.tokens
            axis = feeder.signature.logits_batch_axis
            inputs[name] = fitted(name, np.moveaxis(labels, 0, axis if labels.ndim > axis else 0), spec)
        elif name not in feeder.specs:
            if not isinstance(data, Path | Mapping):
                raise InputError(f"the model's input {name!r} has no batch axis, so give it in a mapping of arrays")
            with closing(Table(data)) as table:
                stored = table.column(match_name(table.names, [name], f"the model's input {name!r}")).stored
                inputs[name] = fitted(name, stored.rows(0, stored.shape[0] if stored.shape else 1), spec)
    return inputs
