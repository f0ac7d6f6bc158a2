"""A user's model, read once, and what is known of it without running it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from onnxce.errors import InputError, blaming, brief
from onnxce.evaluation.data.batches import Batch
from onnxce.evaluation.data.sequences import roles_of
from onnxce.evaluation.model.cache import CACHE_SWITCH, let_cache_grow, presents_of
from onnxce.evaluation.model.feeding import Feeder, data_inputs, fixed_size
from onnxce.evaluation.model.notes import ModelNotes
from onnxce.files import Snapshot
from onnxce.findings import Finding, Severity, report
from onnxce.graph.batch_axis import axis_first, batch_axis, logits_batch_axis, put_batch_first
from onnxce.graph.branches import take_branch
from onnxce.graph.builder import all_values, is_standard, shape_of
from onnxce.graph.classical import class_labels, is_classical, own_label, spaced_categories
from onnxce.graph.head import PER_BATCH_QUANTISERS
from onnxce.graph.host import readers_of, widest_tensor
from onnxce.graph.model_files import ModelLike, opset_of, read_model, weight_files
from onnxce.graph.own_loss import label_inputs, remove_own_loss
from onnxce.graph.own_options import losses_of
from onnxce.graph.precompiled import compiled_parts
from onnxce.graph.quantised import input_grids
from onnxce.graph.scores import Scores, find_scores, what_was_taken
from onnxce.graph.signature import TensorSpec, input_specs
from onnxce.graph.tail import tail_of
from onnxce.loss import Loss, Shape
from onnxce.models.attach import check_host
from onnxce.models.score_kind import needs_a_run, settled_by_a_run, what_the_run_showed
from onnxce.runtime.providers import Provider
from onnxce.targets.target import FIRST_OPSET

# Below this, a call may cost more than the model's own work on a few hundred examples.
_SMALL_WEIGHT_BYTES = 2**22
_COMPARISONS = ("Equal", "Greater", "Sign")
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


class Role(NamedTuple):
    """A model's place in a run. `index` counts from 0, with the baseline first, and messages call it by `name`.

    The files and layout of the one that `is_primary` say how the data is read.
    """

    index: int  # type: ignore[assignment]
    name: str
    is_baseline: bool
    is_primary: bool

    @property
    def is_sole_subject(self) -> bool:
        """Whether a message that names no model is about this one."""
        return self.is_primary and not self.is_baseline

    @property
    def logits_flag(self) -> str:
        return "--baseline-logits" if self.is_baseline else "--logits"

    def blamed(self) -> AbstractContextManager[None]:
        return nullcontext() if self.is_sole_subject else blaming(self.name)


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
    `own_label` is the output that holds its own answers, if it has one.
    """

    kept: frozenset[str] = frozenset()
    has_past = False
    is_copy = False

    def __init__(
        self,
        file: ModelFile,
        logits: str | None,
        loss: Loss,
        batch_axis: int | None,
        role: Role,
        provider: Provider,
    ) -> None:
        self.file, self.role, self.provider, self.loss = file, role, provider, loss
        self.notes = ModelNotes.beside(self.file.path)
        parsed, self._asked = self.file.parsed, (logits, loss, role.logits_flag)
        graph, scores = parsed.graph, find_scores(parsed, *self._asked)
        report(*(finding._replace(model=role.index) for finding in what_was_taken(parsed, scores, role.name)))
        self.logits_name, self.input_kind, self.displaced = scores.name, scores.input_kind, scores.displaced
        self.activation = scores.activation and scores.activation.op_type
        self.factor: tuple[float, ...] | None = None
        self.gives_margins = False
        self.own_loss_shifts = any(own.shifts for own in losses_of(parsed, scores.given))
        answers = None if loss.binary else own_label(parsed, scores.given)
        self.own_label = None if answers is None else str(answers.name)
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
        self.feeder = Feeder(self.inputs, self.notes, input_grids(parsed))
        self.presents = presents_of(self.inputs, (str(value.name) for value in graph.outputs))
        self.fixed_batch_size = fixed_size(self.inputs, 0)
        # Whether an example's figures depend on the others in its batch.
        self.mixes_examples = any(node.op_type in PER_BATCH_QUANTISERS for node in graph.all_nodes())
        self.has_float16 = any(value.dtype == ir.DataType.FLOAT16 for value in all_values(graph))
        is_quantised = any("Quantize" in node.op_type or "NBits" in node.op_type for node in graph.all_nodes())
        self.is_coarse = is_quantised or any(value.dtype in _HALVES for value in all_values(graph))
        self.has_training_norm = any(map(_is_training_norm, graph.all_nodes()))
        roles = roles_of(data_inputs(self.inputs))
        tokens = [value for value in graph.inputs if roles.get(str(value.name)) == "tokens"]
        self.fixed_length = fixed_size({str(value.name): self.inputs[str(value.name)] for value in tokens}, 1)
        self.finds_padding = any(node.op_type in _COMPARISONS for value in tokens for node in _past_casts(value))
        self.is_precompiled, self.why_apart = bool(compiled_parts(parsed)), _why_apart(parsed)
        self.class_labels, self.spellings = class_labels(parsed), spaced_categories(parsed)
        weights = map(ir.convenience.get_const_tensor, all_values(graph))
        self.is_small = sum(tensor.nbytes for tensor in weights if tensor is not None) < _SMALL_WEIGHT_BYTES
        self.is_classical = is_classical(parsed)
        copy, in_copy = self._copy() if CACHE_SWITCH in self.inputs else (parsed, scores)
        self.tail, self._needs_a_run = tail_of(copy, in_copy.given), needs_a_run(copy, in_copy, loss)
        self.kind_is_assumed = False

    @property
    def index(self) -> int:
        return self.role.index

    @property
    def name(self) -> str:
        return self.role.name

    def finding(self, code: str, severity: Severity, message: str) -> Finding:
        return Finding(code, severity, message, self.index)

    @property
    def needs_a_batch(self) -> bool:
        """Whether it has a question left for `settle`."""
        return self._needs_a_run or bool(self.feeder.grids)

    def settle(self, first: Batch, is_beside_float: bool, most: int) -> None:
        """Answer from the data's first batch what the graph leaves open: what it takes, and what it gives.

        It runs on the `most` examples that a batch will have.
        """
        findings = list(self.feeder.settle(first, are_real=is_beside_float))
        if self._needs_a_run:
            inputs = self.feeder.inputs(first.padded(self.fixed_batch_size or min(len(first.label), most)))
            inputs |= {name: np.moveaxis(inputs[name], 0, axis) for name, axis in self.batch_axes.items()}
            where = self.provider if self.is_precompiled else Provider()
            scores = settled_by_a_run(*self._copy(), self._asked[1], [inputs], where)
            self.input_kind, self.factor, self.gives_margins = scores.input_kind, scores.factor, scores.are_margins
            self.kind_is_assumed = not (scores.is_certain or "input_kind" in self._asked[1].stated)
            if self.factor is not None:
                self.declared_logits = (None, len(self.factor))
            findings += what_the_run_showed(scores, self.name)
        report(*(finding._replace(model=self.index) for finding in findings))

    @cached_property
    def width(self) -> int | None:
        """The most numbers in one tensor for one example, on the way to the logits."""
        copy, logits = self.editable()
        copy.graph.outputs.append(logits)
        return widest_tensor(copy)

    def _copy(self) -> tuple[ir.Model, Scores]:
        copy = self.file.parsed.clone()
        take_branch(copy, CACHE_SWITCH, self.has_past)
        let_cache_grow(copy)
        return copy, find_scores(copy, *self._asked)._replace(factor=self.factor)

    @property
    def other_outputs(self) -> frozenset[str]:
        """Those that are read beside the scores."""
        return self.kept.union(filter(None, [self.own_label]))

    def editable(self) -> tuple[ir.Model, ir.Value]:
        """A copy without outputs but its `other_outputs`, and its logits."""
        copy, scores = self._copy()
        kept = [value for value in copy.graph.outputs if value.name in self.other_outputs]
        logits = scores.to_read(copy)
        remove_own_loss(copy, logits, and_other_outputs=True)
        copy.graph.outputs.extend(kept)
        if self.batch_axes:
            logits = put_batch_first(copy, self.batch_axes, logits, self.logits_batch_axis)
        return copy, logits


def _past_casts(value: ir.Value) -> Iterator[ir.Node]:
    for node in readers_of(value):
        yield from _past_casts(node.outputs[0]) if is_standard(node, "Cast") else [node]


def _is_training_norm(node: ir.Node) -> bool:
    """Before opset 14, only its further outputs say so."""
    has_statistics = is_standard(node, "BatchNormalization") and any(each.name for each in node.outputs[1:])
    return has_statistics or bool(node.attributes.get_int("training_mode"))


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
