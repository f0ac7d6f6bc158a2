"""Does a model give on its device what it gives on the CPU, and if not, which node is at fault?"""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxce.diagnosis.dissection import Arrays, Dissection
from onnxce.diagnosis.first_batch import Reading, first_inputs
from onnxce.diagnosis.outputs import NOTICEABLE, Departure, Expected
from onnxce.diagnosis.points import Point
from onnxce.diagnosis.reproducer import check_reproducer, write_reproducer
from onnxce.diagnosis.search import Search
from onnxce.diagnosis.walk import Record, Walk, shared_points
from onnxce.errors import InputError, OnnxceNote, blaming, brief, collecting_warnings, warn
from onnxce.evaluation.result import Result, UnsavedError
from onnxce.files import PathLike
from onnxce.graph.model_files import ModelLike, files_of_model, read_model
from onnxce.graph.precompiled import compiled_parts
from onnxce.runtime.engine import runtime_version
from onnxce.runtime.providers import ProviderLike, as_provider, find_backend


class Difference(Result):
    """What `diff` returns. True when the model agrees with its reference."""

    def __bool__(self) -> bool:
        return bool(self["agrees"])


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
    column: str | None = None,
) -> Difference:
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
        label, tokenizer, context, column: As for `evaluate` and `perplexity`.
    """
    device, reference = as_provider(provider), as_provider(baseline_provider)
    reading = Reading(batch_size, row, label, tokenizer, context, column)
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
    inputs, examples = first_inputs(opened, files[0].parent if files else None, source, reading, is_static)
    sides = list(map(Dissection, opened, inputs))
    ours, theirs = sides[0], sides[-1]

    with collecting_warnings([]) as warned:
        if ours is theirs and device == reference:
            warn(f"the model is compared with itself on {device.short_name}; give --provider or --baseline", 2)
        with blaming("the baseline" if baseline is not None else "the reference"):
            want, _ = theirs.run_whole(reference)
        outputs = _paired_outputs(ours, theirs)
        got, placement = ours.run_whole(device)
        expected = _expected(ours, outputs, got, want, examples)
        departure = expected.departure(got)
        del got, want
        for side in sides:
            if not compiled_parts(side.model):
                side.survey()
        _warn_of_nan(theirs, expected)
        suspect = None
        if ours is theirs and departure.severity > NOTICEABLE:
            suspect = Search(ours, expected, device, reference).run(departure.severity)
        del expected
        agrees = not (departure.is_material or (suspect is not None and suspect.is_wrong))
        # Exposed, the inner tensors of the nodes at fault could hide it.
        inner = set(suspect.points) - set(suspect.part.outputs) if suspect and suspect.is_wrong else set()
        points = [value for value in ours.points if value not in inner]
        twins = {value: value for value in points} if ours is theirs else shared_points(ours, theirs, outputs)
        tensors = list(Walk((ours, theirs), (device, reference), twins, examples).records(points))

    first = None
    if not agrees:
        first = suspect.describe() if suspect else _unlocated(departure) if ours is theirs else _lossiest(tensors)
    result = Difference(agrees=agrees, first=first, output=departure.output.name, output_error=departure.error)
    result.update(kl=departure.kl, batch_size=examples, row=row, placement=placement, reproducer=None)
    result.update(provider=backends[0].full_name, device=backends[0].device, simulated=backends[0].simulated)
    result.update(baseline_provider=backends[1].full_name, has_baseline=baseline is not None)
    result.update(warnings=warned, tensors=tensors)
    if reproducer is not None and (agrees or suspect is None):
        warnings.warn(f"no nodes are found at fault, so {reproducer} is not written", OnnxceNote, stacklevel=2)
    elif reproducer is not None and suspect is not None:
        facts = {key: result[key] for key in ("provider", "device", "baseline_provider")}
        facts |= {"onnxruntime": runtime_version(), "provider_options": device.text_options}
        try:
            write_reproducer(Path(reproducer), suspect, facts | {key: result.first[key] for key in ("cause", "nodes")})
        except InputError as error:
            raise UnsavedError(str(error), result) from None
        result["reproducer"] = str(reproducer)
    return result


def _paired_outputs(ours: Dissection, theirs: Dissection) -> dict[ir.Value, ir.Value]:
    """By name, and else the scores with the scores, or a lone output with a lone output."""
    named = {value.name: value for value in theirs.outputs}
    pairs = {value: named[value.name] for value in ours.outputs if value.name in named}
    if ours.scores is not None and theirs.scores is not None:
        pairs.setdefault(ours.scores, theirs.scores)
    if not pairs and len(ours.outputs) == len(theirs.outputs) == 1:
        return {ours.outputs[0]: theirs.outputs[0]}
    if not pairs:
        names = [[value.name for value in side.outputs] for side in (ours, theirs)]
        raise InputError(f"the model and the baseline share no output: they have {names[0]} and {names[1]}")
    return pairs


def _expected(ours: Dissection, pairs: Mapping[ir.Value, ir.Value], got: Arrays, want: Arrays, size: int) -> Expected:
    for value, twin in pairs.items():
        if value is not twin and got[value].shape != want[twin].shape:
            raise InputError(
                f"the output {value.name!r} has shape {got[value].shape}, but {want[twin].shape} in the baseline"
            )
    return Expected({value: want[twin] for value, twin in pairs.items()}, ours.scores, size)


def _warn_of_nan(reference: Dissection, expected: Expected) -> None:
    for value, array in expected.values.items():
        if np.isnan(array.max(initial=0)):
            first = reference.first_nan and Point(reference.first_nan).describe()
            where = f"; the first NaN comes from the {first['op_type']} node {first['node']!r}" if first else ""
            warn(f"the reference itself has NaN in {value.name!r}, and those values are not compared{where}", 3)
            return


def _unlocated(departure: Departure) -> Record:
    cause = "the output is wrong in the whole graph, but in no part that could be cut out of it"
    return Point(departure.output).describe() | {"kind": "unlocated", "cause": cause, "error": departure.error}


def _lossiest(tensors: list[Record]) -> Record:
    worst = max(tensors, key=lambda record: record["own_error"] or 0)
    cause = f"the model loses most here: {worst['own_error'] or 0:.1%} beyond what it inherits"
    named = {key: worst[key] for key in ("node", "op_type", "tensor")}
    return named | {"kind": "lossiest", "cause": cause, "error": worst["own_error"]}
