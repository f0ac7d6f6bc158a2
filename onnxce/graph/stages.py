"""A model that comes in several files. They are joined into one graph, which is cut into its stages again to run."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnxce.graph.builder import all_values, fed_inputs, shape_of
from onnxce.graph.cutting import Cutter, operands
from onnxce.graph.precompiled import compiled_parts

# Metadata, since that stays with a node in every copy and part of the graph.
_STAGE, _COMPILED_ENDS = "onnxce.stage", "onnxce.compiled_ends"


class Stage(NamedTuple):
    """One that is `on_cpu` is deployed there, whichever device runs the others."""

    number: int
    name: str
    on_cpu: bool
    opsets: dict[str, int]


class StageFile(NamedTuple):
    """`takes` and `gives` turn the names of its inputs and outputs into those by which stages are joined."""

    name: str
    model: ir.Model
    takes: Callable[[str], str] = str
    gives: Callable[[str], str] = str
    on_cpu: bool = False


def joined(files: Sequence[StageFile], is_output: Callable[[str], bool]) -> ir.Model:
    """It uses up the files' models. An input that no earlier stage gives is an input of the whole."""
    known: dict[str, ir.Value] = {}
    inputs: dict[ir.Value, str] = {}
    owners: dict[ir.Value, str] = {}
    nodes, weights, opsets = list[ir.Node](), list[ir.Value](), dict[str, int]()
    for number, (name, model, takes, gives, on_cpu) in enumerate(files):
        InlinePass()(model)
        own, stage = model.graph, json.dumps(Stage(number, name, on_cpu, dict(model.opset_imports)))
        for node in own:
            node.metadata_props[_STAGE] = stage
        for node in compiled_parts(model):
            ends = [(value.name, None if value.shape is None else shape_of(value)) for value in _ends(node)]
            node.metadata_props[_COMPILED_ENDS] = json.dumps(ends)
        owners |= dict.fromkeys(all_values(own), name)
        taken = {value: takes(str(value.name)) for value in fed_inputs(own)}
        given = {gives(str(value.name)): value for value in own.outputs}
        nodes += own
        weights += own.initializers.values()
        opsets |= model.opset_imports
        for part in (own.inputs, own.outputs, own.initializers):
            part.clear()
        own.remove(list(own))
        for value, joint in taken.items():
            if joint in known:
                known[joint].shape = _surer(known[joint].shape, value.shape)
                value.replace_all_uses_with(known[joint])
                del owners[value]
            else:
                known[joint], inputs[value] = value, joint
        known |= given
    outputs = {value: name for name, value in known.items() if is_output(name) and value not in inputs}
    _name_apart(inputs | outputs, owners)
    graph = ir.Graph(
        list(inputs), list(outputs), nodes=nodes, initializers=weights, opset_imports=opsets, name="stages"
    )
    version = max(file.model.ir_version for file in files)
    return ir.Model(graph, ir_version=version, metadata_props={_STAGE: stage})


def _ends(node: ir.Node) -> list[ir.Value]:
    return [value for value in (*node.inputs, *node.outputs) if value is not None]


def _surer(given: ir.Shape | None, taken: ir.Shape | None) -> ir.Shape | None:
    """With each size that either stage has fixed."""
    if given is None or taken is None or len(given) != len(taken):
        return given if taken is None else taken
    return ir.Shape([ours if isinstance(ours, int) else theirs for ours, theirs in zip(given, taken, strict=True)])


def _name_apart(public: dict[ir.Value, str], owners: dict[ir.Value, str]) -> None:
    """An inner value keeps its name where it can, so that `diff` finds it in a baseline."""
    taken = set(public.values())
    for value, stage in owners.items():
        name = value.name
        while name and name in taken:
            name = f"{stage}/{name}"
        value.name = public.get(value, name)
        taken.add(str(value.name))


@cache
def _read(text: str) -> Stage:
    return Stage(*json.loads(text))


def stage_of(holder: ir.Node | ir.Model) -> Stage | None:
    """A joined model's own is its last."""
    return _read(holder.metadata_props[_STAGE]) if _STAGE in holder.metadata_props else None


def stages_in(model: ir.Model) -> list[Stage]:
    stages = {stage.number: stage for stage in map(stage_of, model.graph) if stage is not None}
    return [stages[number] for number in sorted(stages)]


def cut(model: ir.Model) -> Iterator[tuple[Stage | None, ir.Model, dict[str, str]]]:
    """Each stage as a model, and for each of that one's inputs and outputs, its name in the whole.

    A node that was added since the joining goes with the first stage that needs it, so a loss goes with the head.
    """
    last = stage_of(model) or next(reversed(stages_in(model)), None)
    if last is None:
        yield None, model, {str(value.name): str(value.name) for value in (*model.graph.inputs, *model.graph.outputs)}
        return
    cutter, stages = Cutter(model), dict[ir.Node, Stage]()
    users: dict[ir.Value, list[Stage]] = {}
    for node in reversed(model.graph):
        needed_by = (stage for value in node.outputs for stage in users.get(value, ()))
        stages[node] = stage_of(node) or min(needed_by, default=last)
        for value in operands(node):
            users.setdefault(value, []).append(stages[node])
    made = {value: stage for node, stage in stages.items() for value in node.outputs}
    leaving = [
        value
        for value in reversed(made)
        if value.is_graph_output() or max(users.get(value, [made[value]])) > made[value]
    ]
    for _, stage in sorted({made[value].number: made[value] for value in leaving}.items()):
        given = {value for value in leaving if made[value] != stage}
        part = cutter.model_of(cutter.part([value for value in leaving if value not in given], given))
        part.opset_imports.update(stage.opsets)
        names = {value: str(value.name) for value in chain(part.graph.inputs, part.graph.outputs)}
        for node in compiled_parts(part):  # Its binary knows its tensors by their names and shapes.
            for value, (name, shape) in zip(_ends(node), json.loads(node.metadata_props[_COMPILED_ENDS]), strict=True):
                value.name, value.shape = name, None if shape is None else ir.Shape(shape)
        yield stage, part, {str(value.name): name for value, name in names.items()}
