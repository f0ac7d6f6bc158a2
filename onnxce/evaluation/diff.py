"""Does a model give on its device what it gives on the CPU, and if not, which node is at fault?"""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxce.data.labelled import LabelledData
from onnxce.data.readers.frames import as_frames
from onnxce.data.spec import fixed_size
from onnxce.data.table import Table, name_of
from onnxce.diagnosis.comparison import Comparison
from onnxce.diagnosis.slicer import GraphSlicer
from onnxce.diagnosis.subgraph import check_reproducer, write_reproducer
from onnxce.errors import InputError, blaming, whole_number
from onnxce.evaluation.feeding import Fed, feeding, given_options, refuse_options
from onnxce.evaluation.options import refuse_comparing_with_itself
from onnxce.files import PathLike
from onnxce.findings import as_keys, collected, collecting, note
from onnxce.graph.host import fix_shapes, fold_empty_inputs
from onnxce.graph.model_files import ModelLike
from onnxce.graph.precompiled import compiled_parts
from onnxce.graph.signature import input_specs
from onnxce.models.folders import ENCODED, needs_encoder, open_model
from onnxce.results import DiffResult, Result
from onnxce.runtime.engine import versions
from onnxce.runtime.providers import Provider, ProviderLike, as_provider, as_reference, find_backend
from onnxce.verification.data_sets import read_inputs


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
        label, tokenizer, context, column, options: The keywords by which `evaluate` and `perplexity` read data,
            and `length`.
    """
    device, reference = as_provider(provider), as_provider(baseline_provider)
    reference = reference if device.is_cpu else as_reference(reference)
    given = given_options(batch_size, label=label, tokenizer=tokenizer, context=context, column=column, **options)
    row = whole_number("row", row, 0)
    source = Path(data) if isinstance(data, str | os.PathLike) else as_frames(data)
    backends = [find_backend(each) for each in (device, reference)]
    first_model, files = _opened(model, source, given)
    opened = [first_model]
    if baseline is not None:
        with blaming("the baseline"):
            opened.append(_opened(baseline, source, given)[0])
    elif compiled_parts(opened[0]):
        raise InputError("the model is precompiled, so the CPU cannot run it; give its original as --baseline")
    if reproducer is not None:
        if baseline is not None:
            raise InputError("a reproducer shows a device's fault in one model, so it cannot go with --baseline")
        check_reproducer(Path(reproducer), [*files, *([source] if isinstance(source, Path) else [])])
    is_static = device.target.static_shapes or reference.target.static_shapes
    inputs, examples, mask = read_batch(opened, files[0] if files else None, source, given, is_static, row)
    if _are_the_same(model, baseline, device, reference):
        refuse_comparing_with_itself(device)
    for each, own in zip(opened, inputs, strict=True) if is_static else ():
        fix_shapes(each, {}, {name: array for name, array in own.items() if not array.size})
        fold_empty_inputs(each)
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
        facts = where | {key: result.first[key] for key in ("cause", "nodes")}
        try:
            write_reproducer(Path(reproducer), subgraph, device, facts)
        except InputError as error:
            error.result = result
            raise
        result["reproducer"] = str(reproducer)
    return result


def _opened(source: ModelLike, data: Any, given: Mapping[str, Any]) -> tuple[ir.Model, list[Path]]:
    """A decoder comes with its encoder, unless the data has what that would give."""
    model, files = open_model(source)
    is_wanted = "prompt" in given
    if needs_encoder(model) and isinstance(data, Path | Mapping):
        with suppress(InputError), closing(Table(data)) as table:
            is_wanted |= ENCODED not in {str(name).strip().lower() for name in table.names}
    return open_model(source, with_encoder=True) if is_wanted and needs_encoder(model) else (model, files)


def _are_the_same(model: ModelLike, baseline: ModelLike | None, *providers: Provider) -> bool:
    paths = [os.path.realpath(each) for each in (model, baseline) if isinstance(each, str | os.PathLike)]
    is_same_model = baseline is None or baseline is model or (len(paths) == 2 and paths[0] == paths[1])
    ours, theirs = ((find_backend(each), each.threads) for each in providers)
    return is_same_model and ours == theirs


def read_batch(
    models: Sequence[ir.Model], file: Path | None, data: Any, given: Mapping[str, Any], is_static: bool, row: int = 0
) -> Fed:
    if isinstance(data, Path) and (data / "input_0.pb").is_file():
        given = {**given, "row": row} if row else given
        refuse_options(given, given, f"{data} is a test data set, which is taken whole")
        inputs = [read_inputs(data, list(input_specs(model.graph))) for model in models]
        return Fed(inputs, next((len(array) for array in inputs[0].values() if array.ndim), 1))
    with feeding(models, file, data, given, is_static) as source:
        batch = source.dataset.batch(row, source.batch_size)
    if batch is None:
        count = "too few" if source.dataset.length is None else f"{source.dataset.length:,}"
        raise InputError(f"there are {count} examples, so none is number {row:,}")
    if source.required and (is_static or any(fixed_size(each.signature.inputs, 0) for each in source.feeders)):
        batch = batch.filled(source.required)  # As in an evaluation, whose last batch then has the shape of the others.
    return source.fed(batch)
