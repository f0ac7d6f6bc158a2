"""Does a model give on its device what it gives on the CPU, and if not, which node is at fault?"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxce.data.spec import TableOptions, TextOptions
from onnxce.data.table import name_of
from onnxce.diagnosis.comparison import Comparison
from onnxce.diagnosis.dissection import Dissection
from onnxce.diagnosis.reproducer import check_reproducer, write_reproducer
from onnxce.errors import InputError, InputTypeError, blaming, brief, whole_number
from onnxce.evaluation.diff_batch import read_batch
from onnxce.evaluation.options import MAX_BATCH_SIZE, refuse_comparing_with_itself
from onnxce.files import PathLike
from onnxce.findings import as_keys, collected, collecting, note
from onnxce.graph.model_files import ModelLike, files_of_model, read_model
from onnxce.graph.precompiled import compiled_parts
from onnxce.results import DiffResult, Result
from onnxce.runtime.engine import runtime_version
from onnxce.runtime.providers import Provider, ProviderLike, as_provider, as_reference, find_backend
from onnxce.runtime.versions import versions


@collecting()
def diff(
    model: ModelLike,
    data: PathLike | Mapping[str, Any],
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
    **reading: Any,
) -> Result:
    """Compare one batch, tensor by tensor. docs/diagnosis.md explains the result.

    Args:
        model: An `onnx.ModelProto` or a path.
        data: Arrays, text or token ids, as for `evaluate` and `perplexity`. Only a model with a loss needs labels.
        provider: Where the model runs.
        baseline: The model to compare with, such as the original of a quantised one; by default the model itself.
        baseline_provider: Where that runs.
        reproducer: A folder for the nodes at fault and their test data.
        batch_size: By default the model's own, or as in an evaluation; for text, 2 windows.
        row: The batch's first example or window.
        label, tokenizer, context, column, reading: The keywords by which `evaluate` and `perplexity` read data.
    """
    device, reference = as_provider(provider), as_provider(baseline_provider)
    reference = reference if device.is_cpu else as_reference(reference)
    given = _given(row, batch_size, label=label, tokenizer=tokenizer, context=context, column=column, **reading)
    if not isinstance(data, str | os.PathLike | Mapping):
        raise InputError(f"expected the path of a data file, or a mapping of arrays, not {brief(data)}")
    source = data if isinstance(data, Mapping) else Path(data)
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
    comparison = Comparison(list(map(Dissection, opened, inputs)), device, reference, examples, mask)
    departure, first, tensors, suspect = comparison.run()
    if reproducer is not None and suspect is None:
        note("no_reproducer", f"no nodes are found at fault, so {reproducer} is not written")

    where = {
        "provider": backends[0].full_name,
        "device": backends[0].device,
        "baseline_provider": backends[1].full_name,
    }
    result = DiffResult(agrees=first is None, first=first, output=departure.output.name, output_error=departure.error)
    result.update(where, kl=departure.kl, simulated=backends[0].simulated, placement=comparison.placement)
    result.update(has_baseline=baseline is not None, batch_size=examples, row=row, reproducer=None)
    models = {"model": model, "baseline_model": model if baseline is None else baseline}
    result.update({key: str(each) if isinstance(each, str | os.PathLike) else None for key, each in models.items()})
    result.update(data=[name_of(source)], versions=versions([device.name, reference.name]))
    result.update(as_keys(collected()), tensors=tensors)
    if reproducer is not None and suspect is not None:
        facts = where | {"provider_options": device.text_options, "onnxruntime": runtime_version()}
        try:
            write_reproducer(Path(reproducer), suspect, facts | {key: result.first[key] for key in ("cause", "nodes")})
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
