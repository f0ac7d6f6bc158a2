"""A model with one batch of inputs, of which any part can be run on any provider."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from onnxce.diagnosis.tensors import NUMERIC, is_cut_point, peak_of
from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.graph.builder import declare, is_standard
from onnxce.graph.cutting import Cutter, Part, depending_on
from onnxce.graph.host import drop_unused_inputs, fix_shapes, inline_functions_with
from onnxce.graph.model_files import all_nodes
from onnxce.graph.own_loss import own_losses
from onnxce.graph.scores import find_scores
from onnxce.graph.shapes import infer_shapes
from onnxce.graph.signature import input_specs
from onnxce.loss import Loss
from onnxce.runtime.pipeline import Pipeline, serialize_stages
from onnxce.runtime.providers import Provider

Arrays = dict[ir.Value, Array]

_BYTES_AT_ONCE, _POINTS_AT_ONCE = 2**26, 64
_KEPT_BYTES, _SESSION_BYTES = 2**28, 2**23


class CompiledParts:
    """The latest parts that a device has compiled, as far as memory allows, since a search comes back to them."""

    def __init__(self) -> None:
        self._engines: dict[tuple[Provider, bytes], tuple[Pipeline, int]] = {}

    def engine(self, model: ir.Model, provider: Provider) -> Pipeline:
        weights = (value.const_value for value in model.graph.initializers.values())
        size = _SESSION_BYTES + sum(each.nbytes for each in weights if each is not None)
        stages = serialize_stages(model)
        if provider.is_cpu or size > _KEPT_BYTES:
            return Pipeline(stages, provider, runs_once=True)
        if (key := (provider, hashlib.sha256(b"".join(each.model for each in stages)).digest())) not in self._engines:
            self._engines[key] = Pipeline(stages, provider, runs_once=True), size
        while sum(size for _, size in self._engines.values()) > _KEPT_BYTES:
            del self._engines[next(iter(self._engines))]
        return self._engines[key][0]


class GraphSlicer:
    """It edits the model. `outputs` are its numeric ones, and its logits, which a loss or a Softmax could hide.

    Until `survey` has run, the outputs are its only `points`.
    """

    def __init__(self, model: ir.Model, inputs: Mapping[str, Array], compiled: CompiledParts | None = None) -> None:
        self._compiled = compiled or CompiledParts()
        inline_functions_with(model, {node.op_type for node in all_nodes(model)})
        self.model, graph = model, model.graph
        self.scores, self.inner_logits = _scores_of(model)
        # A lone output may be anything, such as a depth map.
        is_named = self.scores is not None and "logit" in str(self.scores.name).lower()
        self.is_classifier = is_named or self.inner_logits is not None or any(own_losses(model))
        outputs = [value for value in graph.outputs if _is_numeric(value) and value.producer() is not None]
        self.outputs = list(dict.fromkeys([*outputs, *filter(None, [self.scores, self.inner_logits])]))
        if not self.outputs:
            raise InputError("the model computes no output that is a tensor of numbers")
        graph.outputs.clear()
        graph.outputs.extend(self.outputs)
        taken = drop_unused_inputs(model)
        self.inputs: Arrays = {value: inputs[str(value.name)] for value in graph.inputs if value.name in taken}
        self.cutter = Cutter(model)
        self.points = list(self.outputs)
        self.peaks = {value: peak_of(array) for value, array in self.inputs.items()}
        self.first_nan: ir.Value | None = None

    def run_whole(self, provider: Provider) -> tuple[Arrays, dict[str, int]]:
        """The outputs and the nodes' placement. Sizes stay symbolic where an evaluation leaves them so."""
        copy, named = self.model.clone(), {str(value.name): array for value, array in self.inputs.items()}
        if provider.target.static_shapes:
            fix_shapes(copy, input_specs(copy.graph), named)
        engine = CompiledParts().engine(copy, provider)
        results = engine.run([str(value.name) for value in self.outputs], named)
        return {value: results[str(value.name)] for value in self.outputs}, engine.placement

    def load(self, part: Part, provider: Provider) -> Callable[[Arrays], Arrays]:
        engine = self._compiled.engine(self.cutter.model_of(part), provider)

        def run(held: Arrays) -> Arrays:
            inputs = {str(value.name): held[value] if value in held else self.inputs[value] for value in part.inputs}
            results = engine.run([str(value.name) for value in part.outputs], inputs)
            return {value: results[str(value.name)] for value in part.outputs}

        return run

    def compute(self, outputs: Iterable[ir.Value], held: Arrays, provider: Provider) -> Arrays:
        part = self.cutter.part(outputs, held)
        return self.load(part, provider)(held) if part.outputs else {}

    def survey(self) -> None:
        """Run it node by node on the CPU, to learn each tensor's type, shape and size. Shapes then become constants."""
        graph = self.model.graph
        for value, array in self.inputs.items():
            declare(value, array.dtype.name, array.shape)
        infer_shapes(self.model)
        for value in (value for node in graph for value in node.outputs):
            value.shape = None  # A declaration may be stale.
        steps = [[value for value in node.outputs if _can_be_held(value)] for node in depending_on(self.inputs, graph)]
        surveyed = {value for step in steps for value in step}
        parts = [self.cutter.part(step, surveyed) for step in steps if step]
        held: Arrays = {}
        shapes: Arrays = {}
        for part, spent in zip(parts, spent_after(parts), strict=True):
            for value, array in self.load(part, Provider())(held).items():
                held[declare(value, array.dtype.name, array.shape)], self.peaks[value] = array, peak_of(array)
                if is_standard(value.producer(), "Shape", "Size") and not value.is_graph_output():
                    shapes[value] = array
                if self.first_nan is None and np.isnan(array.max(initial=0)):
                    self.first_nan = value
            for value in spent:
                held.pop(value, None)
        for value, array in shapes.items():
            constant = ir.val(value.name, value.dtype, value.shape, const_value=ir.tensor(array, name=value.name))
            value.name = f"{value.name}/computed"
            graph.register_initializer(constant)
            value.replace_all_uses_with(constant)
        drop_unused_inputs(self.model)
        varying = [value for node in depending_on(self.inputs, graph) for value in node.outputs]
        self.points = [value for value in varying if value in surveyed and is_cut_point(value)]


def spent_after(parts: Sequence[Part]) -> list[list[ir.Value]]:
    """For each of some parts that run in turn, the tensors that no later one takes."""
    last = {value: number for number, part in enumerate(parts) for value in (*part.outputs, *part.inputs)}
    spent: list[list[ir.Value]] = [[] for _ in parts]
    for value, number in last.items():
        spent[number].append(value)
    return spent


def in_groups(points: Sequence[ir.Value]) -> Iterator[list[ir.Value]]:
    """As many as may be in memory at once."""
    group: list[ir.Value] = []
    total = 0
    for value in points:
        size = 4 * math.prod(size for size in value.shape or () if isinstance(size, int))
        if group and (total + size > _BYTES_AT_ONCE or len(group) == _POINTS_AT_ONCE):
            yield group
            group, total = [], 0
        group.append(value)
        total += size
    yield group


def _is_numeric(value: ir.Value) -> bool:
    return value.type is None or (isinstance(value.type, ir.TensorType) and value.dtype in NUMERIC)


def _can_be_held(value: ir.Value) -> bool:
    return bool(value.name) and (bool(value.uses()) or value.is_graph_output()) and _is_numeric(value)


def _scores_of(model: ir.Model) -> tuple[ir.Value | None, ir.Value | None]:
    """The tensor that `eval` would take, and the logits before it if it comes from a Softmax."""
    with suppress(InputError):
        scores = find_scores(model, None, Loss())
        found = scores.given, scores.activation and scores.activation.logits
        given, logits = (value if value is not None and value.producer() else None for value in found)
        return given, logits
    return None, None
