"""Does a model give on its device what it gives on the CPU, and if not, which node is at fault?"""

import os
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
from onnxce.data.infer.tables import TableInference
from onnxce.data.infer.text import is_plain_text, is_running_text
from onnxce.data.labelled import LabelledData, open_labelled
from onnxce.data.model_folder import ModelFolder
from onnxce.data.readers.frames import as_frames
from onnxce.data.spec import Signature, TableOptions, TextOptions, fixed_size
from onnxce.data.table import Given, Table, name_of
from onnxce.data.text import open_text
from onnxce.diagnosis.comparison import Comparison
from onnxce.diagnosis.slicer import GraphSlicer
from onnxce.diagnosis.subgraph import check_reproducer, write_reproducer
from onnxce.dtypes import Array
from onnxce.errors import InputError, InputTypeError, blaming, match_name, whole_number
from onnxce.evaluation.batching import fixed_or_asked
from onnxce.evaluation.options import MAX_BATCH_SIZE, refuse_comparing_with_itself
from onnxce.files import PathLike
from onnxce.findings import as_keys, collected, collecting, note
from onnxce.graph.builder import shape_of
from onnxce.graph.model_files import ModelLike, files_of_model, read_model
from onnxce.graph.own_loss import LABEL_NAMES, own_losses
from onnxce.graph.precompiled import compiled_parts
from onnxce.graph.scores import find_scores
from onnxce.graph.signature import input_specs
from onnxce.loss import WEIGHTS, Loss
from onnxce.models.feeder import Feeder, fitted
from onnxce.npy_files import open_npy
from onnxce.results import DiffResult, Result
from onnxce.runtime.engine import runtime_version, versions
from onnxce.runtime.providers import Provider, ProviderLike, as_provider, as_reference, find_backend
from onnxce.verification.data_sets import read_inputs

# Enough to show a fault that spares the first example. The logits of more would outweigh the model.
_WINDOWS = 2
_OF_TABLES = TableOptions.__annotations__.keys() - TextOptions.__annotations__.keys()
_OF_TEXT = TextOptions.__annotations__.keys() - TableOptions.__annotations__.keys()
_OF_LABELS = {"classes", "label_offset", "shift"}


@collecting()
def diff(
    model: ModelLike,
    data: LabelledData,
    provider: ProviderLike = "cpu",
    *,
    baseline: ModelLike | None = None,
    baseline_provider: ProviderLike = "cpu",
    reproducer: PathLike | None = None,
    batch_size: int | None = None,
    row: int = 0,
    label: str | None = None,
    tokenizer: PathLike | None = None,
    context: int | None = None,
    column: str | Sequence[str] | None = None,
    **options: Any,
) -> Result:
    """Compare one batch, tensor by tensor. docs/diagnosis.md explains the result.

    Args:
        model: An `onnx.ModelProto` or a path.
        data: As for `evaluate` and `perplexity`. Only a model with a loss needs labels.
        provider: Where the model runs.
        baseline: The model to compare with, such as the original of a quantised one; by default the model itself.
        baseline_provider: Where that runs.
        reproducer: A folder for the nodes at fault and their test data.
        batch_size: By default the model's own, or as in an evaluation; for text, 2 windows.
        row: The batch's first example or window.
        label, tokenizer, context, column, options: The keywords by which `evaluate` and `perplexity` read data.
    """
    device, reference = as_provider(provider), as_provider(baseline_provider)
    reference = reference if device.is_cpu else as_reference(reference)
    given = _given(row, batch_size, label=label, tokenizer=tokenizer, context=context, column=column, **options)
    source = Path(data) if isinstance(data, str | os.PathLike) else as_frames(data)
    backends = [find_backend(each) for each in (device, reference)]
    opened = [read_model(model)]
    files = files_of_model(model, opened[0])
    if baseline is not None:
        with blaming("the baseline"):
            opened.append(read_model(baseline))
    elif compiled_parts(opened[0]):
        raise InputError("the model is precompiled, so the CPU cannot run it; give its original as --baseline")
    if reproducer is not None:
        if baseline is not None:
            raise InputError("a reproducer shows a device's fault in one model, so it cannot go with --baseline")
        check_reproducer(Path(reproducer), [*files, *([source] if isinstance(source, Path) else [])])
    is_static = device.target.static_shapes or reference.target.static_shapes
    inputs, examples, mask = read_batch(opened, files[0] if files else None, source, given, is_static)
    if _are_the_same(model, baseline, device, reference):
        refuse_comparing_with_itself(device)
    comparison = Comparison(list(map(GraphSlicer, opened, inputs)), device, reference, examples, mask)
    departure, first, tensors, subgraph = comparison.run()
    if reproducer is not None and subgraph is None:
        note("no_reproducer", f"no nodes are found at fault, so {reproducer} is not written")

    ours, theirs = backends
    where = {"provider": ours.full_name, "device": ours.device, "baseline_provider": theirs.full_name}
    result = DiffResult(agrees=first is None, first=first, output=departure.output.name, output_error=departure.error)
    result.update(where, kl=departure.kl, simulated=backends[0].simulated, placement=comparison.placement)
    result.update(has_baseline=baseline is not None, batch_size=examples, row=row, reproducer=None)
    models = {"model": model, "baseline_model": model if baseline is None else baseline}
    result.update({key: str(each) if isinstance(each, str | os.PathLike) else None for key, each in models.items()})
    result.update(data=[name_of(source)], versions=versions([device.name, reference.name]))
    result.update(as_keys(collected()), tensors=tensors)
    if reproducer is not None and subgraph is not None:
        facts = where | {"provider_options": device.text_options, "onnxruntime": runtime_version()}
        try:
            write_reproducer(Path(reproducer), subgraph, facts | {key: result.first[key] for key in ("cause", "nodes")})
        except InputError as error:
            error.result = result
            raise
        result["reproducer"] = str(reproducer)
    return result


def _given(row: int, batch_size: int | None, **reading: Any) -> dict[str, Any]:
    """The keywords that say something."""
    defaults = vars(TableOptions()) | vars(TextOptions())
    del defaults["upsample"]  # It is about the loss.
    if unknown := [name for name in reading if name not in defaults]:
        raise InputTypeError(f"unknown option {unknown[0]!r}; choose from {', '.join(defaults)}")
    given = {name: value for name, value in reading.items() if value is not None and value is not defaults[name]}
    if batch_size is not None:
        given["batch_size"] = whole_number("batch_size", batch_size, 1, MAX_BATCH_SIZE)
    return given | ({"row": row} if whole_number("row", row, 0) else {})


def _are_the_same(model: ModelLike, baseline: ModelLike | None, *providers: Provider) -> bool:
    paths = [os.path.realpath(each) for each in (model, baseline) if isinstance(each, str | os.PathLike)]
    is_same_model = baseline is None or baseline is model or (len(paths) == 2 and paths[0] == paths[1])
    ours, theirs = ((find_backend(each), each.threads) for each in providers)
    return is_same_model and ours == theirs


class Fed(NamedTuple):
    """Each model's inputs, the number of examples in them, and where rows of tokens are not padding."""

    inputs: list[dict[str, Array]]
    examples: int
    mask: Array | None = None


def read_batch(
    models: Sequence[ir.Model], file: Path | None, data: Any, given: Mapping[str, Any], is_static: bool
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
            count = "too few" if dataset.length is None else f"{dataset.length:,}"
            raise InputError(f"there are {count} examples, so none is number {row:,}")
    if required and (is_static or any(fixed_size(each.inputs, 0) for each in signatures)):
        batch = batch.filled(required)  # As in an evaluation, whose last batch then has the shape of the others.
    are_real = any(feeder.takes_floats for feeder in feeders)
    with blaming(dataset.sources[0].name):
        inputs = [
            feeder.settled(batch, are_real).inputs_as_declared(batch) | _for_own_loss(model, feeder, batch, data)
            for model, feeder in zip(models, feeders, strict=True)
        ]
    return Fed(inputs, len(batch), None if batch.with_role("tokens") in signatures[0].batch_axes else batch.mask)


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
    data: Any, models: Sequence[ir.Model], signatures: Sequence[Signature], options: dict[str, Any], is_static: bool
) -> AbstractContextManager[Dataset]:
    assets = Assets(signatures[0].folder, *map(options.get, ("tokenizer", "preprocessor", "pad_id")))
    if isinstance(data, Path | Mapping) and _is_text(data, models[0], signatures[0], options):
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
    return is_running_text(data, signature, has_token_labels or len(signature.logits or ()) == 3, "column" in options)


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
