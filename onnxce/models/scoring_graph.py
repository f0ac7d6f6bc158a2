"""A model with its outputs replaced by a few numbers for each position."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.dtypes import Array, convert
from onnxce.errors import InputError
from onnxce.exporters.losses.categorical import Extras, Measurement
from onnxce.exporters.lowering import lower, scores_of
from onnxce.exporters.ops import Ops, read_back
from onnxce.exporters.ops.limits import needs_static_shapes
from onnxce.exporters.ops.safe import MeasuringOps
from onnxce.exporters.schedule.plan import choose_head, is_matrix
from onnxce.graph.builder import Builder, declare, dtype_of, opset_of
from onnxce.loss import Loss
from onnxce.models.label_shape import Sizes
from onnxce.models.measurements import log_prob, rank
from onnxce.runtime.providers import Provider
from onnxce.targets import Target

# One class of the logits. Positions are flattened, so without it labels of another shape could pass unnoticed.
GRID = "grid"
SCORES, LOGITS = "scores", "model_scores"


@dataclass(frozen=True)
class Scoring:
    """How positions are scored. The loss is lowered for `target`, and `device` is the profile of the `provider`.

    With `gives_logits`, the graph has the model's scores as an output too.
    """

    loss: Loss
    provider: Provider
    target: Target
    device: Target
    fuse: bool
    check: bool
    upsample: bool = False
    measurements: tuple[Measurement, ...] = ()
    in_tiles: bool = False  # Whether the head and the loss run apart, on some positions at a time.
    kl_on_host: bool = False
    trusts_shapes: bool = True
    gives_logits: bool = False

    def on(self, provider: Provider) -> "Scoring":
        """The same on another provider, with that one's own target."""
        return replace(self, provider=provider, target=provider.target, device=provider.target)

    @property
    def is_static(self) -> bool:
        return needs_static_shapes(self.target)

    def classes(self, logits: tuple[int, ...]) -> int:
        """Under a binary loss, each element is a position with the classes no and yes."""
        return 2 if self.loss.binary else logits[self.loss.axis]


def scores_alone(dtype: str, shape: tuple[int, ...], opset: int) -> tuple[ir.Model, ir.Value]:
    """An empty model, and its input for the logits."""
    graph = ir.Graph([], [], nodes=[], name="loss", opset_imports={"": opset})
    return ir.Model(graph, ir_version=8), Builder(graph, opset).input(SCORES, dtype, shape)


class ScoringGraph:
    """Adds the loss and the measurements to `model`, whose logits have the shape `actual` for one batch.

    `baseline_dtype` adds an input for a baseline's `log p`.
    """

    def __init__(
        self, model: ir.Model, logits: ir.Value, actual: Sizes, scoring: Scoring, baseline_dtype: str | None = None
    ) -> None:
        static, axis, binary = scoring.is_static, scoring.loss.axis % len(actual), scoring.loss.binary
        known = range(len(actual)) if static else () if binary else [axis]
        shape = [size if index in known else f"onnxce_size_{index}" for index, size in enumerate(actual)]
        # The model settles the opset. This graph goes to no other tool, and the provider refuses one that it lacks.
        target = scoring.target.at_any_opset()
        config = Configuration.of(scoring.loss, shape, dtype_of(logits), None, target, "primitive", opset_of(model))
        declare(logits, config.dtype, shape)
        head, self.head = choose_head(config, logits, scoring.fuse)
        if head is not None and scoring.gives_logits:
            head, self.head = None, "plain: its scores are checked or read whole"
        self.config, self._is_matrix = config, binary or head is not None or is_matrix(config, has_extras=True)
        self.classes, self._device = scoring.classes(actual), scoring.device

        op = (MeasuringOps if MeasuringOps.suits(target) else Ops)(model.graph, config.opset, target, "onnxce/")
        label = op.input(op.unique("label"), *config.inputs()["label"])
        baseline = []
        if baseline_dtype is not None:
            matrix = (math.prod(scoring.loss.position_shape(actual)) if static else None, self.classes)
            baseline.append(op.input(op.unique("baseline"), baseline_dtype, matrix if self._is_matrix else shape))
        self._inputs = [str(value.name) for value in (label, *baseline)]
        scores, outputs = scores_of(op, config, model, logits, head), {}
        if (binary or len(actual) > 2) and not static:
            grid = op.Identity(scores) if binary else op.Slice(scores, [0], [1], [axis], name="one_class")
            outputs[GRID] = op.output(grid, op.unique(GRID))
        if scoring.gives_logits:
            outputs[LOGITS] = op.output(op.Identity(scores), op.unique(LOGITS))
        by_name = {measure.__name__: measure for measure in scoring.measurements}
        by_name |= {rank.__name__: rank} if rank in scoring.measurements else {}  # The whole rank serves all.
        extras = Extras(by_name, [op.cast(value, config.working_dtype) for value in baseline])
        values, self._units = lower(op, config, scores, label, head=head, extras=extras)
        outputs |= {name: op.output(value, op.unique(name)) for name, value in values.items()}
        self.outputs = {name: str(value.name) for name, value in outputs.items()}

    def feed(self, label: Array, baseline: Array | None = None, first_row: int = 0) -> dict[str, Array]:
        """The added inputs. `baseline` has its classes last, and may lack the examples that only fill the batch."""
        config, arrays = self.config, [convert("label", label, self.config.label_dtype, first_row)]
        if baseline is not None:
            if baseline.shape[-1] != self.classes:
                raise InputError(f"the baseline has {baseline.shape[-1]} classes, and the model {self.classes}")
            if filler := len(label) - len(baseline):
                baseline = np.pad(baseline, [(0, filler), *[(0, 0)] * (baseline.ndim - 1)])
            if self._is_matrix:
                arrays.append(baseline.reshape(-1, baseline.shape[-1]))
            else:
                positions = config.loss.position_shape(label.shape) if config.loss.soft_label else label.shape
                arrays.append(np.moveaxis(baseline.reshape(*positions, self.classes), -1, config.axis))
        return dict(zip(self._inputs, arrays, strict=True))

    def by_position(self, results: Mapping[str, Array], positions: tuple[int, ...]) -> dict[str, Array]:
        """Each output in the shape of the positions. `log_prob` gets a last axis, and `LOGITS` stay as they are."""
        outputs = {}
        for name in (name for name, output in self.outputs.items() if name != GRID and output in results):
            values = results[self.outputs[name]]
            if name in self._units:
                values, unit = read_back(self._device, values), self._units[name]
                values = values if unit == 1 else values * unit
            if name == LOGITS:
                outputs[name] = values
            elif name == log_prob.__name__:
                values = np.moveaxis(values, 1 if self._is_matrix else self.config.axis, -1)
                outputs[name] = values.reshape(*positions, self.classes)
            else:
                outputs[name] = values.reshape(positions)
        return outputs

    @property
    def loss_unit(self) -> float:
        """What a loss of 1 on the device stands for."""
        return self._units["loss"]
