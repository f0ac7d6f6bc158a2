"""Make a model right on its device, or win back what quantisation lost, and prove it."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnx_ir as ir

from onnxce.data.labelled import LabelledData
from onnxce.data.table import name_of
from onnxce.errors import InputError, OnnxceError, blaming, positive_number
from onnxce.evaluation.feeding import as_data, feeding, given_options, refuse_options
from onnxce.files import PathLike
from onnxce.findings import as_keys, collected, collecting, stop, warn
from onnxce.graph.builder import Builder, opset_of
from onnxce.graph.classical import ZIPPED
from onnxce.graph.host import inline_functions_with
from onnxce.graph.model_files import ModelLike, all_nodes, files_of_model, read_model
from onnxce.graph.precompiled import compiled_parts
from onnxce.loss import Loss
from onnxce.repairing.examples import read_examples
from onnxce.repairing.mixed.editing import Editor
from onnxce.repairing.mixed.measuring import Scoring
from onnxce.repairing.mixed.recovery import Recovery
from onnxce.repairing.outputs import Outputs
from onnxce.repairing.rounds import Rounds
from onnxce.repairing.running import Clock, UnrepairedError
from onnxce.results import RepairResult, Result
from onnxce.runtime.engine import versions
from onnxce.runtime.providers import ProviderLike, as_provider, find_backend

DEFAULT_MAX_KL = 0.01

_UNKNOWN_AS_YET = "output kl_before kl error_before error cpu_error placement reproducer batches checked_batches"
_AGAINST_BASELINE = "kl_interval size speed_before speed before_is_on_cpu precisions mixes evaluations unit"


@collecting()
def repair(
    model: ModelLike,
    data: LabelledData,
    output: PathLike,
    provider: ProviderLike = "cpu",
    *,
    baseline: ModelLike | None = None,
    max_kl: float | None = None,
    logits: str | None = None,
    axis: int | None = None,
    binary: bool | None = None,
    batch_size: int | None = None,
    length: int | None = None,
    time_limit: float | None = None,
    reproducer: PathLike | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> Result:
    """Write a model that gives on the device what this one gives on the CPU, or else is near its `baseline`.

    The result is false if none was found.

    Args:
        model: An `onnx.ModelProto` or a path. It is not changed.
        data: As for `evaluate` and `perplexity`. It needs no labels, and enough examples to keep some unseen.
        output: Where to save the model. External weights are copied to `OUTPUT.data`.
        provider: The device.
        baseline: The float model that this one was quantised from.
        max_kl: The most that the mean KL from the baseline may be, in nats; by default 0.01.
        logits, axis, binary: Where the scores for that KL are, as for `evaluate` and `Loss`.
        batch_size: The one that is deployed; by default as for `diff`.
        length: The tokens in a row, as deployed; by default the data's longest, or a window's context.
        time_limit: In seconds.
        reproducer: A folder for nodes that cannot be mended; by default the output's name with `.reproducer`.
        progress: Is called with a line of text at each step.
        options: The keywords by which `evaluate` and `perplexity` read data.
    """
    clock = Clock(None if time_limit is None else positive_number("time_limit", time_limit), progress)
    device, given, source = as_provider(provider), given_options(batch_size, length=length, **options), as_data(data)
    of_kl = {"max_kl": max_kl, "logits": logits, "axis": axis, "binary": binary or None}
    stated: dict[str, Any] = {name: value for name, value in of_kl.items() if value is not None}
    if baseline is None:
        refuse_options(stated, stated, "there is no baseline; name the float model with --baseline")
    if baseline is None and device.is_cpu:
        remedy = "name a device with --provider, or a quantised model's float original with --baseline"
        stop("no_effect", f"the CPU is what a model is repaired to match; {remedy}")
    if reproducer is not None and device.is_cpu:
        stop("no_effect", "a reproducer shows a device's fault; name the device with --provider")
    limit = positive_number("max_kl", stated.pop("max_kl", DEFAULT_MAX_KL))
    scoring = Scoring(stated.pop("logits", None), Loss(**stated))
    backend, opened = find_backend(device), _opened(model)
    with blaming("the baseline"):
        original = None if baseline is None else _opened(baseline)
    files, sources = files_of_model(model, opened), source if isinstance(source, list) else [source]
    baseline_files = [] if baseline is None else files_of_model(baseline, original)
    paths = [each for each in sources if isinstance(each, Path)]
    outputs = Outputs(output, reproducer, files, baseline_files, paths, given)

    where = {"provider": backend.full_name, "device": backend.device}
    result = RepairResult(passed=False, changes=[], remaining=[], held_out=0, shapes={}, folded=[])
    result.update(dict.fromkeys(_UNKNOWN_AS_YET.split()), **where, simulated=backend.simulated)
    result.update(model=str(files[0]) if files else None, data=list(map(name_of, paths or [source])))
    result["versions"] = versions([device.name])
    size = model.ByteSize() if isinstance(model, onnx.ModelProto) else sum(file.stat().st_size for file in files)
    if original is not None:
        result.update(dict.fromkeys(_AGAINST_BASELINE.split()), max_kl=limit, size_before=size)
        result["baseline_model"] = str(baseline_files[0]) if baseline_files else None
    course: Rounds | Recovery | None = None
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        editor = None if original is None else Editor(opened, original, size, Path(scratch), not device.is_cpu)
        try:
            clock.begin("reading the data")
            models = [opened] if original is None else [original, opened]
            with feeding(models, outputs.described_by, source, given, not device.is_cpu, windows_overlap=False) as fed:
                if editor is None:
                    course = Rounds(opened, device, read_examples(fed, clock.check), clock)
                else:
                    course = Recovery(editor, fed, scoring, limit, device, clock)
            course.run()
        except UnrepairedError as error:
            result.remaining.append(error.record)
        if course is not None:
            course.conclude(result)
        if course is not None and not result.remaining:
            size = outputs.write_model(course.model, is_unchanged=device.is_cpu and not result.changes)
            result.update({"size": size} if editor else {}, passed=True, output=str(output))
        elif outputs.model.exists():
            warn("earlier_output", f"{output} is from before this run, and is left as it is")
        if course is not None and course.unmended:
            facts = where | {key: result.remaining[0][key] for key in ("cause", "nodes")}
            try:
                outputs.write_reproducer(course.unmended[0].fault, facts)
                result["reproducer"] = str(outputs.reproducer)
            except OnnxceError as error:  # What remains is still worth knowing.
                warn("no_reproducer", f"no reproducer is written: {error}")
    result.update(as_keys(collected()), seconds=clock.seconds)
    return result


def _opened(source: ModelLike) -> ir.Model:
    """With its functions spelt out, and a name of its own for each node."""
    if isinstance(source, str | Path) and Path(source).is_dir():
        raise InputError(f"{source} is a folder, and repair takes one .onnx file")
    model = read_model(source)
    if compiled_parts(model):
        raise InputError("the model is precompiled, so its nodes cannot be changed; repair its original")
    for name in model.graph.meta.get(ZIPPED, ()):
        raise InputError(f"no device gives a ZipMap's dictionaries, as in {name!r}; export with zipmap turned off")
    model.ir_version = max(model.ir_version, 4)  # Before that, every constant had to be an input too.
    for value in [value for value in model.graph.inputs if value.is_initializer()]:
        model.graph.inputs.remove(value)  # A runtime does not take it for a constant otherwise.
    inline_functions_with(model, {node.op_type for node in all_nodes(model)})
    names, taken = Builder(model.graph, opset_of(model)), {None, ""}
    for node in model.graph:
        if node.name in taken:
            node.name = names.unique(f"{node.op_type}_{node.outputs[0].name}")
        taken.add(node.name)
    return model
