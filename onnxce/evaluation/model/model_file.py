"""A user's model, read once, and what is known of it without running it."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from onnxce.errors import InputError, blaming, brief, warn
from onnxce.evaluation.model.alone import gives_probabilities
from onnxce.evaluation.model.cache import CACHE_SWITCH, let_cache_grow, presents_of
from onnxce.evaluation.model.feeding import Feeder, data_inputs, fixed_size
from onnxce.evaluation.model.notes import ModelNotes
from onnxce.exporters.attach import check_host
from onnxce.files import Snapshot
from onnxce.graph.batch_axis import axis_first, batch_axis, logits_batch_axis, put_batch_first
from onnxce.graph.branches import take_branch
from onnxce.graph.builder import all_values, shape_of
from onnxce.graph.classical import class_labels, is_classical, spaced_categories
from onnxce.graph.head import PER_BATCH_QUANTISERS
from onnxce.graph.host import widest_tensor
from onnxce.graph.model_files import ModelLike, opset_of, read_model, weight_files
from onnxce.graph.own_loss import label_inputs, remove_own_loss
from onnxce.graph.precompiled import compiled_parts
from onnxce.graph.scores import find_scores, say_what_was_taken
from onnxce.graph.signature import TensorSpec, input_specs
from onnxce.loss import Loss, Shape
from onnxce.targets.target import FIRST_OPSET

# What messages call the two. Candidates go by their files' names.
MODEL, BASELINE = "the model", "the baseline"

# Below this, a call may cost more than the model's own work on a few hundred examples.
_SMALL_WEIGHT_BYTES = 2**22
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def blaming_model(whose: str) -> AbstractContextManager[None]:
    return nullcontext() if whose == MODEL else blaming(whose)


class ModelFile:
    """Holds the parsed model until a session takes over. A pickled copy reads the file again, where it then is."""

    def __init__(self, source: ModelLike) -> None:
        self.path = Path(source) if isinstance(source, str | os.PathLike) else None
        self.snapshot = Snapshot([self.path] if self.path else [])
        self._source = source
        self._parsed: ir.Model | None = None
        self.snapshot.add(weight_files(self.parsed))

    @property
    def parsed(self) -> ir.Model:
        """Not to be edited; `clone` shares its weights."""
        if self._parsed is None:
            self._parsed = read_model(self._source)
            if not _why_apart(self._parsed):
                check_host(self._parsed)
        return self._parsed

    @property
    def name(self) -> str | None:
        return None if self.path is None else str(self.path)

    @property
    def size(self) -> int:
        """In bytes, with external weights."""
        in_memory = self._source.ByteSize() if isinstance(self._source, onnx.ModelProto) else 0
        return in_memory + sum(map(os.path.getsize, self.snapshot.files))

    def release(self) -> None:
        self._parsed = None

    def __getstate__(self) -> dict[str, Any]:
        # A cluster's workers have a working folder of their own.
        return vars(self) | {"_parsed": None, "_source": self.path and self.path.absolute()}


class Model:
    """A model and its logits. `inputs` are the `declared_inputs` without the labels of a loss of its own.

    `inputs`, `declared_logits` and `editable` have the batch first. `batch_axes` says where the file has it otherwise.
    A copy that works with its cache has the names of the outputs that are `kept`, or says that it `has_past` tokens.
    """

    kept: frozenset[str] = frozenset()
    has_past = False

    def __init__(
        self,
        source: ModelLike | ModelFile,
        logits: str | None,
        loss: Loss,
        shift: bool,
        batch_axis: int | None = None,
        whose: str = MODEL,
    ) -> None:
        self.file = source if isinstance(source, ModelFile) else ModelFile(source)
        self.notes = ModelNotes.beside(self.file.path)
        parsed, self._asked = self.file.parsed, (logits, loss, "--baseline-logits" if whose == BASELINE else "--logits")
        graph, scores = parsed.graph, find_scores(parsed, *self._asked)
        say_what_was_taken(parsed, scores, loss, shift, whose)
        self.logits_name, self.input_kind = scores.name, scores.input_kind
        self.kind_is_certain = scores.activation is not None
        declared = None if scores.given.shape is None else shape_of(scores.given)
        self.declared_inputs = input_specs(graph)
        labels = {value.name for value in label_inputs(parsed, scores.given)}
        self.inputs = {name: spec for name, spec in self.declared_inputs.items() if name not in labels}
        self.batch_axes, self.logits_batch_axis = _batch_axes(self.inputs, declared, batch_axis), 0
        for name, axis in self.batch_axes.items():
            shape = self.inputs[name].shape or ()
            self.inputs[name] = self.inputs[name]._replace(shape=axis_first(shape, axis))
            self.logits_batch_axis = logits_batch_axis(declared, shape[axis], axis)
        self.declared_logits = declared and axis_first(declared, self.logits_batch_axis)
        self.feeder = Feeder(self.inputs, self.notes)
        self.presents = presents_of(self.inputs, (str(value.name) for value in graph.outputs))
        self.fixed_batch_size = fixed_size(self.inputs, 0)
        # Whether an example's figures depend on the others in its batch.
        self.mixes_examples = any(node.op_type in PER_BATCH_QUANTISERS for node in graph.all_nodes())
        self.has_float16 = any(value.dtype == ir.DataType.FLOAT16 for value in all_values(graph))
        is_quantised = any("Quantize" in node.op_type or "NBits" in node.op_type for node in graph.all_nodes())
        self.is_coarse = is_quantised or any(value.dtype in _HALVES for value in all_values(graph))
        self.has_training_norm = any(node.attributes.get_int("training_mode") for node in graph.all_nodes())
        self.is_precompiled, self.why_apart = bool(compiled_parts(parsed)), _why_apart(parsed)
        self.class_labels, self.spellings = class_labels(parsed), spaced_categories(parsed)
        weights = map(ir.convenience.get_const_tensor, all_values(graph))
        self.is_small = sum(tensor.nbytes for tensor in weights if tensor is not None) < _SMALL_WEIGHT_BYTES
        self.is_classical = is_classical(parsed)
        if (
            self.is_classical
            and scores.given.is_graph_output()
            and self.input_kind == "logits"
            and not self.kind_is_certain
        ):
            self._settle_kind(whose)

    def _settle_kind(self, whose: str) -> None:
        """A converter gives probabilities where the estimator has them, and else its margins, under the same name."""
        if gives_probabilities(*self.editable(), self.inputs):
            self.input_kind = "probs"
        elif self.class_labels is not None:
            warn(
                f"{whose}'s scores are not probabilities, so they are taken as logits; if they are margins, as an "
                "SVM's are, its loss and calibration mean little, and its own label may differ from the top score; "
                "export an estimator that has probabilities, as with probability=True or CalibratedClassifierCV"
            )

    @cached_property
    def width(self) -> int | None:
        """The most numbers in one tensor for one example, on the way to the logits."""
        copy, logits = self.editable()
        copy.graph.outputs.append(logits)
        return widest_tensor(copy)

    def editable(self) -> tuple[ir.Model, ir.Value]:
        """A copy without outputs but those that are `kept`, and its logits."""
        copy = self.file.parsed.clone()
        take_branch(copy, CACHE_SWITCH, self.has_past)
        let_cache_grow(copy)
        kept = [value for value in copy.graph.outputs if value.name in self.kept]
        logits = find_scores(copy, *self._asked).to_read(copy)
        remove_own_loss(copy, logits, and_other_outputs=True)
        copy.graph.outputs.extend(kept)
        if self.batch_axes:
            logits = put_batch_first(copy, self.batch_axes, logits, self.logits_batch_axis)
        return copy, logits


def _why_apart(model: ir.Model) -> str | None:
    """Why the loss must be a graph of its own. Converting an old opset could change what the model computes."""
    if compiled_parts(model):
        return "it is precompiled"
    return f"its opset is older than {FIRST_OPSET}" if opset_of(model) < FIRST_OPSET else None


def _batch_axes(specs: Mapping[str, TensorSpec], logits: Shape | None, asked: int | None) -> dict[str, int]:
    """Of the inputs whose batch is not first."""
    shapes = {name: spec.shape for name, spec in data_inputs(specs).items()}
    axes = {name: axis for name, shape in shapes.items() if (axis := batch_axis(shape, logits, asked))}
    if asked and asked not in axes.values():
        raise InputError(f"batch_axis is {asked}, but no input can have its batch there: {brief(shapes)}")
    return axes
