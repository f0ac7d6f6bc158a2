"""From a model to a session on a provider: with the loss attached, or alone for a trial."""

import gc
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from onnxce.dtypes import Array
from onnxce.evaluation.model.logits_shape import Sizes
from onnxce.evaluation.model.model_file import Model
from onnxce.evaluation.model.scoring_graph import SCORES, Scoring, ScoringGraph, scores_alone
from onnxce.evaluation.model.upsampling import upsample
from onnxce.exporters.losses.positions import Measurement
from onnxce.exporters.schedule.plan import FUSED
from onnxce.graph.builder import Builder, declare, dtype_of
from onnxce.graph.host import drop_unused_inputs, fix_shapes, fold_empty_inputs, forget_shapes
from onnxce.graph.model_files import opset_of, serialize_in_place
from onnxce.models.alone import ModelAlone
from onnxce.runtime.engine import Engine
from onnxce.runtime.providers import Provider


class Compiled:
    """The scoring graph, loaded. On a static target it takes just the shapes of `inputs`.

    A provider takes no node beside a precompiled model, so there the loss gets a second session on the same device.
    So it does with a model whose opset is too old for it.
    """

    def __init__(
        self,
        model: Model,
        scoring: Scoring,
        measurements: tuple[Measurement, ...],
        provider: Provider,
        inputs: Mapping[str, Array],
        given_shape: Sizes,
        logits_shape: Sizes,
        baseline_dtype: str | None,
    ) -> None:
        """The two shapes differ where the logits are upsampled."""
        edited, logits = for_inputs(model, scoring, inputs)
        self._why_apart, dtype = model.why_apart, dtype_of(logits)
        self._model_alone = ModelAlone(edited, logits, provider) if model.why_apart else None
        if self._model_alone is not None:
            edited, logits = scores_alone(dtype, given_shape, scoring.target.opset)
        if model.is_classical and model.input_kind == "probs":  # A forest's 1 - p may round below 0.
            declare(logits, dtype, given_shape if scoring.is_static else [None] * len(given_shape))
            logits = Builder(edited.graph, opset_of(edited), "onnxce/").Relu(logits, name="probabilities")
        if scoring.upsample:
            logits = upsample(edited, logits, given_shape, logits_shape, scoring.is_static)
        self.graph = graph = ScoringGraph(edited, logits, logits_shape, scoring, measurements, baseline_dtype)
        if scoring.check and not provider.is_cpu:
            from onnxce.evaluation.model.loss_check import check_loss  # It brings the verifier with it.

            check_loss(
                replace(scoring, gives_logits=False), logits_shape, graph.config.dtype, graph.config.opset, provider
            )
        self._taken = drop_unused_inputs(edited)
        serialized, folder = serialize_in_place(edited)
        if not scoring.is_static:  # No other shape will need a graph of its own.
            model.file.release()
        del edited, logits
        if not model.is_small:
            gc.collect()  # A graph refers to itself, and may hold the weights.
        self._engine = Engine(serialized, provider, folder)

    def run(
        self, inputs: Mapping[str, Array], unwanted: Collection[str] = (), kept: Collection[str] = ()
    ) -> dict[str, Array]:
        """`unwanted` figures stay on the device. `kept` are outputs of the model's own."""
        wanted, own = [output for name, output in self.graph.outputs.items() if name not in unwanted], {}
        if self._model_alone is None:
            wanted += kept
        else:
            own = self._model_alone.outputs(inputs, kept)
            inputs = {**inputs, SCORES: own[self._model_alone.logits]}
        return own | self._engine.run(wanted, {name: inputs[name] for name in self._taken})

    def conditions(self) -> dict[str, Any]:
        """Where and how it runs."""
        if self._model_alone is None:
            return conditions_of(self.graph, self.graph.head, self._engine)
        both = conditions_of(self.graph, f"plain: {self._why_apart}", self._model_alone.engine, self._engine)
        return both | {"loss_placement": self._engine.placement}


def conditions_of(graph: ScoringGraph, head: str, *engines: Engine) -> dict[str, Any]:
    backend = engines[-1].backend
    return {
        "provider": backend.full_name,
        "device": backend.device,
        "simulated": backend.simulated,
        "placement": dict(sum((Counter(engine.placement) for engine in engines), Counter())),
        "target": graph.config.target.name,
        "fused": head == FUSED,
        "head": head,
    }


def trial_run(model: Model, scoring: Scoring, provider: Provider, inputs: Mapping[str, Array]) -> Array:
    """The logits of the model alone."""
    return ModelAlone(*for_inputs(model, scoring, inputs), provider).run(inputs)


def for_inputs(model: Model, scoring: Scoring, inputs: Mapping[str, Array]) -> tuple[ir.Model, ir.Value]:
    edited, logits = model.editable()
    if not (scoring.trusts_shapes or model.is_precompiled):
        forget_shapes(edited)
    if scoring.is_static:
        fix_shapes(edited, model.feeder.specs, inputs)
        fold_empty_inputs(edited)
    return edited, logits
