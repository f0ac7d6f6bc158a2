"""One model with the loss attached: batches go in, and a few numbers for each row come out."""

import gc
import math
import threading
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxce.dtypes import Array, convert, largest
from onnxce.errors import InputError, ProviderError
from onnxce.evaluation.batches import Batch
from onnxce.evaluation.device_check import check_device
from onnxce.evaluation.doubts import is_distribution
from onnxce.evaluation.feeding import Feeder, fixed_size
from onnxce.evaluation.logits_shape import LogitsShape, Sizes, named_sizes
from onnxce.evaluation.model_notes import ModelNotes, folder_of
from onnxce.evaluation.row_checks import checked_label, refuse_nan
from onnxce.evaluation.scoring_graph import Scoring, ScoringGraph, add_scoring
from onnxce.exporters.schedule import FUSED
from onnxce.graph.builder import shape_of
from onnxce.graph.head import PER_BATCH_QUANTISERS
from onnxce.graph.host import drop_unused, fix_dimensions
from onnxce.graph.model_files import ModelLike, serialize_in_place
from onnxce.graph.signature import input_specs
from onnxce.runtime.engine import Engine
from onnxce.runtime.providers import Provider


class Scorer:
    """The graph is built at the first batch, whose shapes settle what the model leaves open."""

    def __init__(self, model: ModelLike, scoring: Scoring, batch_size: int, as_baseline: bool = False) -> None:
        self._model, self._scoring, self._as_baseline = model, scoring, as_baseline
        opened, logits = scoring.open(model, as_baseline)
        self._specs = input_specs(opened.graph)
        self._feeder = Feeder(self._specs, ModelNotes(folder_of(model)))
        self._static = scoring.target.static_shapes
        self._padded_size = fixed_size(self._specs, 0) or (batch_size if self._static else None)
        quantised_per_batch = any(node.op_type in PER_BATCH_QUANTISERS for node in opened.graph.all_nodes())
        # Whether a batch gives the same figures when it is run in parts.
        self.can_split_batch = self._padded_size is None and not quantised_per_batch
        declared = None if logits.shape is None else shape_of(logits)
        self._logits_shape = LogitsShape(declared, scoring.loss.axis, may_guess=not self._static)
        self._loaded: tuple[ScoringGraph, Engine] | None = None
        self._loaded_for: object = None
        self._unused: list[str | None] = []
        self._loading = threading.Lock()

    def score(self, batch: Batch, provider: Provider, baseline_log_prob: Array | None = None) -> dict[str, Array]:
        """The figures of the batch's rows, in order. `label` is each row's class, and `scored` whether it counts."""
        loss, examples = self._scoring.loss, len(batch.label)
        padded = batch.padded(self._padded_size or examples)
        inputs = self._feeder.inputs(padded)
        trial_run = partial(self._trial_run, padded, provider)
        with self._loading:
            shape = self._logits_shape.of(padded, named_sizes(self._specs, inputs), trial_run)
        label, axis = checked_label(loss, padded, shape), loss.class_axis(shape)
        try:
            results = self._run(inputs, padded, label, shape, provider, baseline_log_prob)
        except ProviderError:
            with suppress(ProviderError):  # A stale declaration is the cause to name, if there is one.
                self._refuse_other_shape(padded, shape, (len(label), *trial_run()))
            raise
        if (grid := results.pop("grid", None)) is not None:
            self._refuse_other_shape(padded, shape, (*grid.shape[:axis], shape[axis], *grid.shape[axis + 1 :]))

        label = label[:examples]
        classes = label.argmax(axis) if loss.soft_label else label
        figures = {name: values[: classes.size] for name, values in results.items()}
        figures = {name: values if name == "log_prob" else values[:, 0] for name, values in figures.items()}
        scored = np.full(classes.shape, True) if loss.soft_label else classes != loss.ignore_index
        if self._scoring.target.has("no_infinity"):
            figures["loss"] = np.where(figures["loss"] >= largest("float16"), np.inf, figures["loss"])
        refuse_nan(batch, scored, figures["loss"].reshape(scored.shape), loss.input_kind)
        odd = ~is_distribution(label, axis) if loss.soft_label else np.zeros(0, bool)
        return figures | {"label": classes.ravel(), "scored": scored, "odd_label": odd}

    def _run(
        self,
        inputs: dict[str, Array],
        batch: Batch,
        label: Array,
        shape: Sizes,
        provider: Provider,
        baseline: Array | None,
    ) -> dict[str, Array]:
        with self._loading:
            graph, engine = self._load(inputs, shape, provider, baseline)
        classes = self.classes
        feed = {name: inputs[name] for name in inputs.keys() - self._unused}
        feed[graph.label] = convert("label", label, graph.config.label_dtype, int(batch.rows[0]))
        if graph.baseline is not None and baseline is not None:
            if baseline.shape[1] != classes:
                raise InputError(f"the baseline has {baseline.shape[1]} classes, and the model {classes}")
            filler = math.prod(shape) // classes - len(baseline)
            feed[graph.baseline] = np.pad(baseline, ((0, filler), (0, 0))) if filler else baseline
        results = engine.run(list(graph.outputs.values()), feed)
        return {name: results[output] for name, output in graph.outputs.items()}

    @property
    def classes(self) -> int:
        assert self._loaded is not None
        return self._loaded[0].config.classes or 0

    def conditions(self) -> dict[str, Any]:
        """Where and how the last batch ran."""
        assert self._loaded is not None
        graph, engine = self._loaded
        return {
            "provider": engine.backend.full_name,
            "simulated": engine.backend.simulated,
            "placement": engine.placement,
            "target": self._scoring.target.name,
            "fused": graph.head == FUSED,
            "head": graph.head,
        }

    def _load(
        self, inputs: dict[str, Array], shape: Sizes, provider: Provider, baseline: Array | None
    ) -> tuple[ScoringGraph, Engine]:
        shapes = [array.shape for array in inputs.values()] if self._static else None
        if self._loaded is not None and shape[self._scoring.loss.axis] != self.classes:
            raise InputError(
                f"the logits have {shape[self._scoring.loss.axis]} classes here, but had {self.classes} before"
            )
        if self._loaded is None or shapes != self._loaded_for:
            self._loaded = None  # Frees the old session before the next is started.
            model, logits = self._open(inputs)
            baseline_dtype = None if baseline is None else baseline.dtype.name
            graph = add_scoring(model, logits, shape, self._scoring, baseline_dtype, self._as_baseline)
            if self._static and provider.short_name != "cpu":
                check_device(self._scoring, shape, graph.config.dtype, graph.config.opset, provider)
            drop_unused(model)
            self._unused = [
                value.name for value in model.graph.inputs if not value.uses() and not value.is_initializer()
            ]
            for value in [value for value in model.graph.inputs if value.name in self._unused]:
                model.graph.inputs.remove(value)  # OpenVINO would bind the others by their old positions.
            serialized, folder = serialize_in_place(model)
            del model, logits
            gc.collect()  # The graph refers to itself, and may hold a copy of the weights.
            self._loaded, self._loaded_for = (graph, Engine(serialized, provider, folder)), shapes
        return self._loaded

    def _trial_run(self, batch: Batch, provider: Provider) -> Sizes:
        """The shape of one example's logits, from the model alone."""
        batch = batch.padded(self._padded_size or 2)
        inputs = self._feeder.inputs(batch)
        model, logits = self._open(inputs)
        model.graph.outputs.append(logits)
        serialized, folder = serialize_in_place(model)
        (values,) = Engine(serialized, provider, folder).run([str(logits.name)], inputs).values()
        if values.shape[:1] != batch.label.shape[:1]:
            raise InputError(
                f"for {len(batch.label)} examples the logits have shape {values.shape}; the batch must come first"
            )
        return tuple(values.shape[1:])

    def _refuse_other_shape(self, batch: Batch, expected: Sizes, actual: Sizes) -> None:
        if actual != expected:
            checked_label(self._scoring.loss, batch, actual)
            raise InputError(f"from row {batch.rows[0]}, the logits have shape {actual}, not the expected {expected}")

    def _open(self, inputs: dict[str, Array]) -> tuple[ir.Model, ir.Value]:
        """The model without its outputs, and with static shapes if the target needs them."""
        model, logits = self._scoring.open(self._model, self._as_baseline)
        if self._static:
            fix_dimensions(model, named_sizes(self._specs, inputs))
            for value in model.graph.inputs:
                if value.name in inputs:
                    value.shape = ir.Shape(inputs[value.name].shape)
        model.graph.outputs.clear()
        return model, logits
