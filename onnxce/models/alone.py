"""A model without a loss, which gives its scores."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from onnxce.dtypes import Array
from onnxce.graph.host import drop_unused_inputs
from onnxce.graph.model_files import serialize_in_place
from onnxce.runtime.engine import Engine
from onnxce.runtime.providers import Provider


class ModelAlone:
    def __init__(self, edited: ir.Model, logits: ir.Value, provider: Provider, shares_arena: bool = False) -> None:
        if not logits.is_graph_output():
            edited.graph.outputs.append(logits)
        self._taken, self.logits = drop_unused_inputs(edited), str(logits.name)
        serialized, folder = serialize_in_place(edited)
        self.engine = Engine(serialized, provider, folder, shares_arena=shares_arena)

    def run(self, inputs: Mapping[str, Array]) -> Array:
        return self.outputs(inputs)[self.logits]

    def outputs(self, inputs: Mapping[str, Array], others: Collection[str] = ()) -> dict[str, Array]:
        return self.engine.run([self.logits, *others], {name: inputs[name] for name in self._taken})
