"""A user's model, read once, and what is known of it without running it."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from onnxce.data.batch import Batch
from onnxce.data.collate import roles_of
from onnxce.data.model_folder import GENAI, ModelFolder
from onnxce.data.spec import fixed_size
from onnxce.errors import ProviderError, blaming
from onnxce.files import Snapshot
from onnxce.findings import Finding, Severity, report
from onnxce.graph.activations import tail_of
from onnxce.graph.builder import all_values, is_standard, opset_of, shape_of
from onnxce.graph.classical import is_classical, own_label
from onnxce.graph.head import PER_BATCH_QUANTISERS
from onnxce.graph.host import readers_of, take_branch, widest_tensor
from onnxce.graph.model_files import ModelLike, all_nodes, weight_bytes
from onnxce.graph.own_loss import label_inputs, remove_own_loss
from onnxce.graph.own_options import losses_of
from onnxce.graph.precompiled import compiled_parts
from onnxce.graph.scores import ScoredTensor, find_scores, what_was_taken
from onnxce.graph.signature import put_batch_first
from onnxce.graph.spans import add_span_logits, gives_spans
from onnxce.graph.stages import stage_of, stages_in
from onnxce.loss import Loss
from onnxce.models.attach import check_host
from onnxce.models.cache import CACHE_SWITCH, let_cache_grow
from onnxce.models.feeder import Feeder, data_inputs
from onnxce.models.folders import open_model
from onnxce.models.score_kind import needs_a_run, settled_by_a_run, what_the_run_showed
from onnxce.runtime.providers import Provider
from onnxce.targets.target import FIRST_OPSET

# Below this, a call may cost more than the model's own work on a few hundred examples.
_SMALL_WEIGHT_BYTES = 2**22
_COMPARISONS = ("Equal", "Greater", "Sign")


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
    def is_reported(self) -> bool:
        """A baseline gets a result of its own only where candidates are compared with it."""
        return self.is_primary or not self.is_baseline

    @property
    def logits_flag(self) -> str:
        return "--baseline-logits" if self.is_baseline else "--logits"

    def blamed(self) -> AbstractContextManager[None]:
        return nullcontext() if self.is_sole_subject else blaming(self.name)


class ModelFile:
    """Holds the parsed model until a session takes over. A pickled copy reads its files again, where they then are."""

    def __init__(self, source: ModelLike, with_encoder: bool = False) -> None:
        self.path = Path(source) if isinstance(source, str | os.PathLike) else None
        self.snapshot = Snapshot([self.path] if self.path and not self.path.is_dir() else [])
        self._source, self._with_encoder = source, with_encoder
        self._parsed: ir.Model | None
        self._parsed, files = self._open()
        self.snapshot.add(files[len(self.snapshot.files) :])

    def _open(self) -> tuple[ir.Model, list[Path]]:
        model, files = open_model(self._source, self._with_encoder)
        if not _why_apart(model):
            check_host(model)
        return model, files

    @property
    def parsed(self) -> ir.Model:
        """Not to be edited; `clone` shares its weights."""
        if self._parsed is None:
            self._parsed, _ = self._open()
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
    """One model of a run: its file, its logits, and what its graph says of it.

    A copy that works with its cache has the names of the outputs that are `kept`, or says that it `has_past` tokens.
    One that `is_copy` is the run's own model again, as its baseline on another provider.
    """

    kept: frozenset[str] = frozenset()
    has_past = is_copy = False
    # What only a run can tell:
    factor: tuple[float, ...] | None = None
    gives_margins = kind_is_assumed = False

    def __init__(
        self,
        file: ModelFile,
        role: Role,
        provider: Provider,
        loss: Loss,
        logits: str | None,
        batch_axis: int | None,
        length: int | None,
    ) -> None:
        self.file, self.role, self.provider, self.loss = file, role, provider, loss
        self._asked_logits = logits
        self._gives_spans = logits is None and gives_spans(file.parsed)
        parsed = self._clone() if self._gives_spans else file.parsed
        nodes = list(parsed.graph.all_nodes())

        scores = find_scores(parsed, logits, loss, role.logits_flag)
        report(*(finding._replace(model=role.index) for finding in what_was_taken(parsed, scores, role.name)))
        self.logits_name, self.input_kind, self.displaced = scores.name, scores.input_kind, scores.displaced
        self.activation = scores.activation and scores.activation.op_type
        self.own_loss_shifts = any(own.shifts for own in losses_of(parsed, scores.given))
        answers = None if loss.binary else own_label(parsed, scores.given)
        self.own_label = None if answers is None else str(answers.name)  # The output that holds its own answers.

        declared = None if scores.given.shape is None else shape_of(scores.given)
        labels = {str(value.name) for value in label_inputs(parsed, scores.given)}
        self.feeder = Feeder(parsed, ModelFolder.beside(file.path), declared, labels, batch_axis, length)
        self.signature = self.feeder.signature
        self.declared_logits = self.signature.logits
        self.cache = self.feeder.cache
        if self.cache.is_stepped:
            self.kept = frozenset(self.cache.presents.values())
        self.fixed_batch_size = fixed_size(self.signature.inputs, 0)
        roles = roles_of(data_inputs(self.feeder.specs))
        tokens = {name: spec for name, spec in self.signature.inputs.items() if roles.get(name) == "tokens"}
        self.fixed_length = fixed_size(tokens, 1)
        readers = (node for value in parsed.graph.inputs if value.name in tokens for node in _past_casts(value))
        self.finds_padding = any(node.op_type in _COMPARISONS for node in readers)

        types = {value.dtype for value in all_values(parsed.graph)}
        is_quantised = any("Quantize" in node.op_type or "NBits" in node.op_type for node in nodes)
        self.has_float16 = ir.DataType.FLOAT16 in types
        self.is_coarse = is_quantised or self.has_float16 or ir.DataType.BFLOAT16 in types
        self.is_small = weight_bytes(parsed) < _SMALL_WEIGHT_BYTES
        # Whether an example's figures depend on the others in its batch.
        self.mixes_examples = any(node.op_type in PER_BATCH_QUANTISERS for node in nodes)
        self.has_training_norm = any(map(_is_training_norm, nodes))
        self.is_classical = is_classical(parsed)
        self.expects_nan = any(map(_tells_nan, all_nodes(parsed)))
        self.has_trees = any(node.op_type.startswith("TreeEnsemble") for node in nodes)
        self.is_precompiled = bool(compiled_parts(parsed))
        self.why_apart = _why_apart(parsed)
        self.ends_on_cpu = (last := stage_of(parsed)) is not None and last.on_cpu
        report(*self._about_placement(parsed))
        if self.cache.is_stepped and self.cache.width and not self.cache.presents:
            found = f"no outputs of {self.name} are named as its next cache, such as present.0.key"
            report(self.finding("no_cache", "warning", f"{found}, so it reads {self.cache.width} tokens at most"))

        branch, in_branch = self._copy() if CACHE_SWITCH in self.feeder.specs else (parsed, scores)
        self.classes_are_last = tail_of(branch, in_branch.given).classes_are_last
        self._needs_a_run = needs_a_run(branch, in_branch, loss)

    def _about_placement(self, parsed: ir.Model) -> Iterator[Finding]:
        if self.is_precompiled and self.provider.is_cpu:
            made_for = compiled_parts(parsed)[0].attributes.get_string("source") or "a device"
            found = f"{self.name} is precompiled for {made_for}, so the CPU cannot run it"
            raise ProviderError(f"{found}; name its device with --provider")
        if not (on_cpu := [stage.name for stage in stages_in(parsed) if stage.on_cpu]):
            return
        taken = f"{self.name}'s stages {', '.join(on_cpu)} run on the CPU, as they do when it is deployed"
        if self.provider.is_cpu:
            taken = f"{self.name}'s {GENAI} puts stages on a device; all run on the CPU here, see --provider"
        yield self.finding("stages", "note", taken)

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
        """Whether it has a question left for `settled`."""
        return self._needs_a_run or bool(self.feeder.grids)

    def settled(self, first: Batch, is_beside_float: bool, batch_size: int) -> "Model":
        """A copy that knows from the data's first batch what the graph leaves open: what it takes and gives."""
        model = copy(self)
        model.feeder = self.feeder.settled(first, is_beside_float, self.index)
        if not self._needs_a_run:
            return model
        inputs = model.feeder.inputs_as_declared(first.filled(self.fixed_batch_size or min(len(first), batch_size)))
        provider = self.provider if self.is_precompiled else Provider()
        scores = settled_by_a_run(*self._copy(), self.loss, [inputs], provider)
        model.input_kind, model.factor, model.gives_margins = scores.input_kind, scores.factor, scores.are_margins
        model.kind_is_assumed = not (scores.is_certain or "input_kind" in self.loss.stated)
        if scores.factor is not None:
            model.declared_logits = (None, len(scores.factor))
        report(*(finding._replace(model=self.index) for finding in what_the_run_showed(scores, self.name)))
        return model

    @cached_property
    def width(self) -> int | None:
        """The most numbers in one tensor for one example, on the way to the logits."""
        edited, logits = self.editable()
        edited.graph.outputs.append(logits)
        return widest_tensor(edited)

    def _clone(self) -> ir.Model:
        edited = self.file.parsed.clone()
        if self._gives_spans:
            add_span_logits(edited, self.loss)
        return edited

    def _copy(self) -> tuple[ir.Model, ScoredTensor]:
        edited = self._clone()
        take_branch(edited, CACHE_SWITCH, self.has_past or self.cache.is_stepped)
        let_cache_grow(edited)
        scores = find_scores(edited, self._asked_logits, self.loss, self.role.logits_flag)
        return edited, scores._replace(factor=self.factor)

    def editable(self) -> tuple[ir.Model, ir.Value]:
        """A copy that takes its batch first, and its logits. Its only outputs are those that are read beside them."""
        edited, scores = self._copy()
        kept = [value for value in edited.graph.outputs if value.name in (*self.kept, self.own_label)]
        logits = scores.to_read(edited)
        remove_own_loss(edited, logits, and_other_outputs=True)
        edited.graph.outputs.extend(kept)
        if self.signature.batch_axes:
            logits = put_batch_first(edited, self.signature.batch_axes, logits, self.signature.logits_batch_axis)
        return edited, logits


def _past_casts(value: ir.Value) -> Iterator[ir.Node]:
    for node in readers_of(value):
        yield from _past_casts(node.outputs[0]) if is_standard(node, "Cast") else [node]


def _tells_nan(node: ir.Node) -> bool:
    is_self_comparison = node.op_type == "Equal" and node.inputs[0] is node.inputs[1]
    has_branch_for_it = any(node.attributes.get_ints("nodes_missing_value_tracks_true", ()))
    return node.op_type in ("Imputer", "IsNaN") or is_self_comparison or has_branch_for_it


def _is_training_norm(node: ir.Node) -> bool:
    """Before opset 14, only its further outputs say so."""
    has_statistics = is_standard(node, "BatchNormalization") and any(each.name for each in node.outputs[1:])
    return has_statistics or bool(node.attributes.get_int("training_mode"))


def _why_apart(model: ir.Model) -> str | None:
    """Why the loss must be a graph of its own. Converting an old opset could change what the model computes."""
    if any(stage_of(node) == stage_of(model) for node in compiled_parts(model)):
        return "it is precompiled"
    return f"its opset is older than {FIRST_OPSET}" if opset_of(model) < FIRST_OPSET else None
