"""Running parts of a model, within the time that a repair has."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from onnxce.diagnosis.slicer import Arrays
from onnxce.dtypes import Array
from onnxce.graph.cutting import Cutter
from onnxce.graph.model_files import serialize_in_place
from onnxce.runtime.engine import Engine
from onnxce.runtime.providers import ExactCpu, Provider

CPU = ExactCpu(spin=False)  # Many sessions take turns.


class UnrepairedError(Exception):
    """Ends a repair, with a `record` of what remains. Unlike an `OnnxceError`, it never passes for a failed attempt."""

    def __init__(self, kind: str, cause: str) -> None:
        self.record = {"kind": kind, "cause": cause, "nodes": [], "tried": []}


class Clock:
    """`step` says what is being done."""

    def __init__(self, limit: float | None, progress: Callable[[str], None] | None) -> None:
        self._started, self._limit, self._progress = time.monotonic(), limit or math.inf, progress
        self.step = ""

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def share_spent(self) -> float:
        return self.seconds / self._limit

    def check(self) -> None:
        if self.seconds > self._limit:
            raise UnrepairedError("time", f"the time limit of {self._limit:g} s ran out while {self.step}")

    def lift_limit(self) -> None:
        self._limit = math.inf

    def begin(self, step: str) -> None:
        self.step = self.step or step
        self.check()
        self.step = step
        if self._progress is not None:
            self._progress(f"{self.seconds:4.0f} s: {step}")


class Loaded:
    """It takes the model over."""

    def __init__(self, model: ir.Model, provider: Provider = CPU) -> None:
        self._inputs = [str(value.name) for value in model.graph.inputs if not value.is_initializer()]
        self._outputs = [str(value.name) for value in model.graph.outputs]
        serialized, folder = serialize_in_place(model)
        self.engine = Engine(serialized, provider, folder, runs_once=True)

    def __call__(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self.engine.run(self._outputs, {name: inputs[name] for name in self._inputs})


def computed(cutter: Cutter, values: Sequence[ir.Value], inputs: Mapping[str, Array]) -> Arrays:
    """On the CPU."""
    results = Loaded(cutter.model_of(cutter.part(values, ())))(inputs) if values else {}
    return {value: results[str(value.name)] for value in values}
