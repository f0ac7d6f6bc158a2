"""From a model to a session on a provider: with the loss attached, or alone for a trial."""

import gc
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from onnxce.dtypes import Array
from onnxce.evaluation.model.logits_shape import Sizes, named_sizes
from onnxce.evaluation.model.model_file import Model
from onnxce.evaluation.model.scoring_graph import Scoring, ScoringGraph
from onnxce.exporters.losses.positions import Measurement
from onnxce.exporters.schedule.plan import FUSED
from onnxce.graph.host import drop_unused, fix_dimensions
from onnxce.graph.model_files import serialize_in_place
from onnxce.runtime.engine import Engine
from onnxce.runtime.providers import Provider


class Compiled:
    """The scoring graph, loaded. On a static target it takes just the shapes of `inputs`."""

    def __init__(
        self,
        model: Model,
        scoring: Scoring,
        measurements: tuple[Measurement, ...],
        provider: Provider,
        inputs: Mapping[str, Array],
        logits_shape: Sizes,
        baseline_dtype: str | None,
    ) -> None:
        edited, logits = _for_inputs(model, scoring, inputs)
        self.graph = graph = ScoringGraph(edited, logits, logits_shape, scoring, measurements, baseline_dtype)
        if scoring.is_static and provider.short_name != "cpu":
            from onnxce.evaluation.model.device_check import check_device  # It brings the verifier with it.

            check_device(scoring, logits_shape, graph.config.dtype, graph.config.opset, provider)
        self._taken = _drop_unused(edited)
        serialized, folder = serialize_in_place(edited)
        if not scoring.is_static:  # No other shape will need a graph of its own.
            model.file.release()
        del edited, logits
        if not model.is_small:
            gc.collect()  # A graph refers to itself, and may hold the weights.
        self._engine = Engine(serialized, provider, folder)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._engine.run(list(self.graph.outputs.values()), {name: inputs[name] for name in self._taken})

    def conditions(self) -> dict[str, Any]:
        """Where and how it runs."""
        return {
            "provider": self._engine.backend.full_name,
            "simulated": self._engine.backend.simulated,
            "placement": self._engine.placement,
            "target": self.graph.config.target.name,
            "fused": self.graph.head == FUSED,
            "head": self.graph.head,
        }


def trial_run(model: Model, scoring: Scoring, provider: Provider, inputs: Mapping[str, Array]) -> Array:
    """The logits of the model alone."""
    edited, logits = _for_inputs(model, scoring, inputs)
    edited.graph.outputs.append(logits)
    serialized, folder = serialize_in_place(edited)
    (values,) = Engine(serialized, provider, folder).run([str(logits.name)], inputs).values()
    return values


def _for_inputs(model: Model, scoring: Scoring, inputs: Mapping[str, Array]) -> tuple[ir.Model, ir.Value]:
    edited, logits = model.editable()
    if scoring.is_static:
        fix_dimensions(edited, named_sizes(model.inputs, inputs))
        for value in edited.graph.inputs:
            if value.name in inputs:
                value.shape = ir.Shape(inputs[str(value.name)].shape)
    return edited, logits


def _drop_unused(model: ir.Model) -> list[str]:
    """Returns the inputs that are left. With an unused one, OpenVINO binds the others by their old positions."""
    drop_unused(model)
    fed = [value for value in model.graph.inputs if not value.is_initializer()]
    for value in fed:
        if not value.uses():
            model.graph.inputs.remove(value)
    return [str(value.name) for value in fed if value.uses()]
