"""Make a model right on its device, and prove it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxce.data.labelled import LabelledData
from onnxce.data.table import name_of
from onnxce.diagnosis.outputs import NOTICEABLE
from onnxce.errors import InputError, OnnxceError, positive_number
from onnxce.evaluation.feeding import as_data, feeding, given_options
from onnxce.files import PathLike
from onnxce.findings import as_keys, collected, collecting, note, report, stop, warn
from onnxce.graph.builder import Builder, fed_inputs, opset_of
from onnxce.graph.classical import ZIPPED
from onnxce.graph.host import inline_functions_with
from onnxce.graph.model_files import ModelLike, all_nodes, files_of_model, read_model
from onnxce.graph.precompiled import compiled_parts
from onnxce.repairing.draft import Draft, Job
from onnxce.repairing.examples import read_examples
from onnxce.repairing.outputs import Outputs
from onnxce.repairing.proof import Original
from onnxce.repairing.rounds import Rounds
from onnxce.repairing.running import Clock, UnrepairedError
from onnxce.repairing.shapes import deploy
from onnxce.results import RepairResult, Result
from onnxce.rewrites.remedy import sizes_of
from onnxce.runtime.engine import versions
from onnxce.runtime.providers import ProviderLike, as_provider, find_backend

_UNKNOWN_AS_YET = (
    "output",
    "kl_before",
    "kl",
    "error_before",
    "error",
    "cpu_error",
    "placement",
    "reproducer",
    "batches",
    "checked_batches",
)


@collecting()
def repair(
    model: ModelLike,
    data: LabelledData,
    output: PathLike,
    provider: ProviderLike = "cpu",
    *,
    batch_size: int | None = None,
    length: int | None = None,
    time_limit: float | None = None,
    reproducer: PathLike | None = None,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> Result:
    """Write a model that gives on the device what this one gives on the CPU. The result is false if none was found.

    Args:
        model: An `onnx.ModelProto` or a path. It is not changed.
        data: As for `evaluate` and `perplexity`. It needs no labels, and at least two batches.
        output: Where to save the model. External weights are copied to `OUTPUT.data`.
        provider: The device.
        batch_size: The one that is deployed; by default as for `diff`.
        length: The tokens in a row, as deployed; by default the data's longest, or a window's context.
        time_limit: In seconds.
        reproducer: A folder for nodes that cannot be mended; by default the output's name with `.reproducer`.
        progress: Is called with a line of text at each step.
        options: The keywords by which `evaluate` and `perplexity` read data.
    """
    clock = Clock(None if time_limit is None else positive_number("time_limit", time_limit), progress)
    device, given, source = as_provider(provider), given_options(batch_size, length=length, **options), as_data(data)
    if device.is_cpu:
        stop("no_effect", "the CPU is what a model is repaired to match; name a device with --provider")
    backend, opened = find_backend(device), _opened(model)
    files, sources = files_of_model(model, opened), source if isinstance(source, list) else [source]
    file, paths = files[0] if files else None, [each for each in sources if isinstance(each, Path)]
    outputs = Outputs(output, reproducer, files, paths, given)

    where = {"provider": backend.full_name, "device": backend.device}
    result = RepairResult(passed=False, changes=[], remaining=[], held_out=0, shapes={}, folded=[])
    result.update(dict.fromkeys(_UNKNOWN_AS_YET), **where, simulated=backend.simulated, model=file and str(file))
    result.update(data=list(map(name_of, paths or [source])), versions=versions([device.name]))
    rounds = None
    try:
        clock.begin("reading the data")
        with feeding([opened], file, source, given, is_static=True, windows_overlap=False) as fed:
            examples = read_examples(fed, clock.check)
        clock.begin("fixing the shapes")
        original = Original(opened, examples.search[0])
        result["folded"] = deploy(opened, examples.search[0].inputs)
        result["shapes"] = {value.name: sizes_of(value) for value in fed_inputs(opened.graph)}
        job = Job(device, examples, clock, {str(node.name) for node in opened.graph})
        rounds = Rounds(Draft(opened, job), original)
        rounds.run()
    except UnrepairedError as error:
        result.remaining.append(error.record)
    if rounds is not None:
        _conclude(result, rounds)
    if rounds is not None and result.passed:
        outputs.write_model(rounds.draft.model)
        result["output"] = str(output)
    elif outputs.model.exists():
        warn("earlier_output", f"{output} is from before this run, and is left as it is")
    if rounds is not None and rounds.unmended:
        facts = where | {key: result.remaining[0][key] for key in ("cause", "nodes")}
        try:
            outputs.write_reproducer(rounds.unmended[0].fault, original, facts)
            result["reproducer"] = str(outputs.reproducer)
        except OnnxceError as error:  # What remains is still worth knowing.
            warn("no_reproducer", f"no reproducer is written: {error}")
    result.update(as_keys(collected()), seconds=clock.seconds)
    return result


def _opened(source: ModelLike) -> ir.Model:
    """With its functions spelt out, and a name of its own for each node."""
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


def _conclude(result: Result, rounds: Rounds) -> None:
    result.remaining[:0] = [each.fault.describe() | {"tried": each.tried} for each in rounds.unmended]
    result.update(passed=not result.remaining, changes=list(rounds.draft.changes), cpu_error=rounds.cpu_error)
    result.update(kl_before=rounds.before.kl, error_before=rounds.before.error)
    if result.passed:
        held_out = rounds.draft.job.examples.held_out
        result.update(kl=rounds.after.kl, error=rounds.after.error, held_out=rounds.draft.job.examples.unseen)
        result.update(placement=rounds.proof.loaded.engine.placement, checked_batches=rounds.proof.batches_run)
        result["batches"] = len(held_out) + len(rounds.draft.job.examples.search)
        if result.error > NOTICEABLE:
            note("rounding_error", f"the outputs are still off by {result.error:.1%}, by rounding: no node is wrong")
        report(*max(map(rounds.proof.departure, held_out), key=lambda each: each.kl or 0).rounding_findings())
