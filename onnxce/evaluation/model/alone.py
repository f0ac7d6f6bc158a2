"""A model without a loss, which gives its scores."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxce.dtypes import Array
from onnxce.errors import ProviderError
from onnxce.evaluation.model.checks import is_distribution
from onnxce.graph.builder import fixed
from onnxce.graph.host import drop_unused_inputs
from onnxce.graph.model_files import serialize_in_place
from onnxce.graph.signature import TensorSpec
from onnxce.runtime.engine import Engine
from onnxce.runtime.providers import Provider


class ModelAlone:
    def __init__(self, edited: ir.Model, logits: ir.Value, provider: Provider, shares_arena: bool = False) -> None:
        edited.graph.outputs.append(logits)
        self._taken, self._logits = drop_unused_inputs(edited), str(logits.name)
        serialized, folder = serialize_in_place(edited)
        self.engine = Engine(serialized, provider, folder, shares_arena=shares_arena)

    def run(self, inputs: Mapping[str, Array]) -> Array:
        return self.engine.run([self._logits], {name: inputs[name] for name in self._taken})[self._logits]


def gives_probabilities(edited: ir.Model, scores: ir.Value, specs: Mapping[str, TensorSpec]) -> bool:
    """For an example of zeros. Where that cannot tell, they are presumed, since the run then checks their sums."""
    inputs = {
        name: np.full([fixed(size) or 1 for size in spec.shape or (1, 1)], "" if spec.is_text else 0, spec.dtype)
        for name, spec in specs.items()
    }
    try:
        values = ModelAlone(edited, scores, Provider()).run(inputs)
    except ProviderError:
        return True
    return not np.isfinite(values).all() or bool(is_distribution(values.round(5), -1).all())
