"""A model and its loss, loaded on a provider: as one body, or as a body and a tail."""

import gc
from collections import Counter, deque
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from onnxce.data.batch import Batch
from onnxce.dtypes import Array
from onnxce.exporters.schedule.plan import FUSED
from onnxce.graph.builder import Builder, declare, dtype_of, fixed, opset_of, shape_of
from onnxce.graph.head import Head, NoHeadError, find_head
from onnxce.graph.host import drop_unused_inputs, fix_shapes, fold_empty_inputs, forget_shapes
from onnxce.models.feeder import Feeder
from onnxce.models.label_shape import Sizes
from onnxce.models.model import Model
from onnxce.models.scoring_graph import Scoring, ScoringGraph, scores_alone
from onnxce.runtime.pipeline import ModelAlone, Pipeline, serialize_stages
from onnxce.runtime.providers import ExactCpu

SIZES = "onnxce/upsampled_sizes"
Inputs = Mapping[str, Array]


class Sessions:
    """On a static target they take just the shapes of `inputs`. The logits are `given` in one shape, and scored in
    another if they are upsampled.

    The loss is in a tail in two cases. A provider takes no node beside a precompiled model, nor does an opset that is
    too old. And where the `scoring` is in tiles, the tail has the model's head too, so that no logits are ever whole.
    """

    def __init__(
        self, model: Model, scoring: Scoring, inputs: Inputs, given: Sizes, shape: Sizes, baseline_dtype: str | None
    ) -> None:
        edited, logits = for_inputs(model, scoring, inputs)
        provider, is_static, self._in_place = scoring.provider, scoring.is_static, model.cache.in_place
        if model.ends_on_cpu:
            scoring = scoring if provider.is_cpu else scoring.on(ExactCpu())
        self._body: ModelAlone | None = None  # None while the loss is a part of it.
        head = None
        if scoring.in_tiles:
            found, head = _head_of(logits, scoring.fuse)
            self._body = ModelAlone(edited, found.hidden if found else logits, provider, shares_arena=True)
            edited, logits = _from_head_on(*for_inputs(model, scoring, inputs), scoring.fuse, shape[-1])
            shape, scoring = (1, shape[-1]), replace(scoring, loss=replace(scoring.loss, axis=-1))
        elif model.why_apart:
            head = f"plain: {model.why_apart}"
            self._body = ModelAlone(edited, logits, provider)
            edited, logits = scores_alone(dtype_of(logits), given, scoring.target.opset)
        self._tail_input = str(edited.graph.inputs[-1].name)
        if model.is_classical and model.input_kind == "probs":  # A forest's 1 - p may round below 0.
            declare(logits, dtype_of(logits), given if scoring.is_static else [None] * len(given))
            logits = Builder(edited.graph, opset_of(edited), "onnxce/").Relu(logits, name="probabilities")
        if scoring.upsample:
            logits = _upsampled(edited, logits, given, shape, scoring.is_static)
        self.graph = ScoringGraph(edited, logits, shape, scoring, baseline_dtype)
        self._head, self._is_apart = head or self.graph.head, bool(model.why_apart)
        if scoring.check and not scoring.provider.is_cpu:
            from onnxce.models.loss_check import check_loss  # It brings the verifier with it.

            loss_alone = replace(scoring, gives_logits=False, measurements=())
            check_loss(loss_alone, shape, self.graph.config.dtype, self.graph.config.opset)
        drop_unused_inputs(edited)
        stages = serialize_stages(edited)
        if not is_static:  # No other shape will need a graph of its own.
            model.file.release()
        edited = logits = found = None  # type: ignore[assignment]
        if not model.is_small:
            gc.collect()  # A graph refers to itself, and may hold the weights.
        self._with_loss = Pipeline(stages, provider, shares_arena=scoring.in_tiles)

    def run(self, inputs: Inputs, unwanted: Collection[str], kept: Collection[str]) -> dict[str, Array]:
        """From the inputs to the loss. `unwanted` outputs stay on the device. `kept` are the model's own."""
        wanted = [output for name, output in self.graph.outputs.items() if name not in unwanted]
        if self._body is None:
            return self._with_loss.run([*wanted, *kept], inputs, self._in_place)
        rows, own = self.run_body(inputs, kept)
        return own | self.run_tail(rows, inputs, wanted)

    def run_body(self, inputs: Inputs, kept: Collection[str]) -> tuple[Array, dict[str, Array]]:
        """What the tail takes, and the outputs that are `kept`."""
        assert self._body is not None
        own = self._body.outputs(inputs, kept, self._in_place)
        return own[self._body.logits], {name: own[name] for name in kept}

    def run_tail(self, rows: Array, others: Inputs, wanted: list[str] | None = None) -> dict[str, Array]:
        wanted = list(self.graph.outputs.values()) if wanted is None else wanted
        return self._with_loss.run(wanted, {**others, self._tail_input: rows})

    def run_info(self) -> dict[str, Any]:
        """Where and how they run."""
        backend, placement = self._with_loss.backend, Counter(self._with_loss.placement)
        info = {
            "provider": backend.full_name,
            "device": backend.device,
            "simulated": backend.simulated,
            "placement": dict(Counter(self._body.engine.placement if self._body else {}) + placement),
            "target": self.graph.config.target.name,
            "fused": self._head == FUSED,
            "head": self._head,
        }
        return info | {"loss_placement": dict(placement)} if self._is_apart else info


def _head_of(logits: ir.Value, may_fuse: bool) -> tuple[Head | None, str]:
    """A language model's head, and how the result describes it."""
    declare(logits, dtype_of(logits), [None] * 3)
    if not may_fuse:
        return None, "plain: fusing is turned off"
    try:
        return find_head(logits), FUSED
    except NoHeadError as error:
        return None, f"plain: {error}"


def _from_head_on(edited: ir.Model, logits: ir.Value, may_fuse: bool, classes: int) -> tuple[ir.Model, ir.Value]:
    """The model with a last input for a matrix of the body's rows, and the logits of those."""
    head, _ = _head_of(logits, may_fuse)
    edited.graph.outputs.clear()
    op = Builder(edited.graph, opset_of(edited), "onnxce/")
    if head is None:
        return edited, op.Identity(op.input(op.unique("rows"), dtype_of(logits), (None, classes)))
    rows = op.input(op.unique("rows"), dtype_of(head.hidden), (None, fixed(shape_of(head.hidden)[-1])))
    if not head.dequantises:
        return edited, head.apply(op, rows, classes)
    head.nodes[0].replace_input_with(0, rows)
    for node in head.nodes:
        node.outputs[0].shape = None
    return edited, logits


def _upsampled(model: ir.Model, logits: ir.Value, given: Sizes, shape: Sizes, is_static: bool) -> ir.Value:
    """As PyTorch's bilinear `interpolate`. Unless it is static, the graph takes the new shape as its input `SIZES`."""
    op, dtype = Builder(model.graph, opset_of(model), "onnxce/"), dtype_of(logits)
    sizes = op.constant(shape, "int64") if is_static else op.input(SIZES, "int64", [len(shape)])
    unused = None if op.opset >= 13 else op.constant([], "float32")
    declare(logits, dtype, given if is_static else [None] * len(shape))
    return op.Resize(logits, unused, unused, sizes, mode="linear", name="upsampled")


def dry_run(model: Model, scoring: Scoring, inputs: Inputs) -> Array:
    """The logits of the model alone."""
    return ModelAlone(*for_inputs(model, scoring, inputs), scoring.provider).run(inputs)


def last_step(model: ir.Model, feeder: Feeder, batch: Batch) -> Batch:
    """With the cache that the CPU has filled before it, since a first step hardly reads its cache."""
    edited, steps = model.clone(), deque[Batch](maxlen=1)
    presents = [value for value in edited.graph.outputs if value.name in feeder.cache.presents.values()]
    if not presents:
        return feeder.cache.first_step(batch)
    edited.graph.outputs.clear()
    edited.graph.outputs.extend(presents)
    on_cpu = ModelAlone(edited, presents[0], ExactCpu())

    def run(step: Batch, _: range) -> dict[str, Array]:
        steps.append(step)
        return on_cpu.outputs(feeder.inputs_as_declared(step), [str(value.name) for value in presents[1:]])

    feeder.cache.drive(batch, len(batch), run)
    return steps[0]


def for_inputs(model: Model, scoring: Scoring, inputs: Inputs) -> tuple[ir.Model, ir.Value]:
    edited, logits = model.editable()
    if not (scoring.trusts_shapes or model.is_precompiled):
        forget_shapes(edited)
    if scoring.is_static:
        fix_shapes(edited, model.feeder.specs, inputs)
        fold_empty_inputs(edited)
    return edited, logits
