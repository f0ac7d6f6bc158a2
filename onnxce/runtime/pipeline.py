"""A model loaded as one session for each of its stages. Most models have just one."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxce.dtypes import Array
from onnxce.errors import blaming
from onnxce.graph.builder import fed_inputs
from onnxce.graph.host import drop_unused_inputs
from onnxce.graph.model_files import serialize_in_place
from onnxce.graph.stages import Stage, cut
from onnxce.runtime.engine import Engine
from onnxce.runtime.providers import ExactCpu, Provider, find_backend


class Serialized(NamedTuple):
    """One stage. `inputs` and `outputs` lead from its own names to those in the whole model."""

    stage: Stage | None
    model: bytes
    weights_folder: str | None
    inputs: dict[str, str]
    outputs: dict[str, str]


def serialize_stages(model: ir.Model) -> list[Serialized]:
    stages = []
    for stage, part, names in cut(model):
        ends = fed_inputs(part.graph), part.graph.outputs
        inputs, outputs = ({str(value.name): names[str(value.name)] for value in end} for end in ends)
        stages.append(Serialized(stage, *serialize_in_place(part), inputs, outputs))
    return stages


class Pipeline:
    """`options` are those of each `Engine`."""

    def __init__(self, stages: Sequence[Serialized], provider: Provider, **options: Any) -> None:
        self.backend = find_backend(provider)
        cpu = provider if provider.is_cpu else ExactCpu(threads=provider.threads, spin=provider.spin)
        self._stages: list[tuple[Engine, dict[str, str], dict[str, str]]] = []
        for stage, model, folder, inputs, outputs in stages:
            with blaming(f"the stage {stage.name!r}") if stage else nullcontext():
                where = cpu if stage and stage.on_cpu else provider
                engine = Engine(model, where, folder, takes_turns=len(stages) > 1, **options)
            self._stages.append((engine, inputs, outputs))
        self._passed_on = {name for _, inputs, _ in self._stages for name in inputs.values()}

    @property
    def placement(self) -> dict[str, int]:
        """How many nodes each provider took."""
        return dict(sum((Counter(engine.placement) for engine, *_ in self._stages), Counter()))

    def run(
        self, outputs: Sequence[str], inputs: Mapping[str, Array], in_place: Mapping[str, str] | None = None
    ) -> dict[str, Array]:
        """`in_place` has, for some outputs, the input whose array they are written into."""
        held, wanted = dict(inputs), self._passed_on.union(outputs)
        for engine, takes, gives in self._stages:
            buffers = {own: held[in_place[name]] for own, name in gives.items() if name in in_place} if in_place else {}
            fed = {own: held[name] for own, name in takes.items()}
            results = engine.run([own for own, name in gives.items() if name in wanted], fed, buffers)
            held |= {gives[own]: array for own, array in results.items()}
        return {name: held[name] for name in outputs}


class ModelAlone:
    """A model without a loss. It edits the model, so that it gives these `logits` too."""

    def __init__(self, edited: ir.Model, logits: ir.Value, provider: Provider, **options: Any) -> None:
        if not logits.is_graph_output():
            edited.graph.outputs.append(logits)
        drop_unused_inputs(edited)
        self.logits, self.engine = str(logits.name), Pipeline(serialize_stages(edited), provider, **options)

    def run(self, inputs: Mapping[str, Array]) -> Array:
        return self.outputs(inputs)[self.logits]

    def outputs(
        self, inputs: Mapping[str, Array], others: Collection[str] = (), in_place: Mapping[str, str] | None = None
    ) -> dict[str, Array]:
        return self.engine.run([self.logits, *others], inputs, in_place)
