"""A user's model, read once, and what is known of it without running it."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxce.evaluation.model.feeding import fixed_size
from onnxce.evaluation.model.notes import ModelNotes
from onnxce.exporters.attach import check_host
from onnxce.files import Snapshot
from onnxce.graph.builder import all_values, shape_of
from onnxce.graph.head import PER_BATCH_QUANTISERS
from onnxce.graph.host import widest_tensor
from onnxce.graph.model_files import ModelLike, read_model, weight_files
from onnxce.graph.own_loss import label_inputs, remove_own_loss
from onnxce.graph.precompiled import compiled_parts
from onnxce.graph.scores import find_scores, say_what_was_taken
from onnxce.graph.signature import input_specs
from onnxce.loss import Loss

# Below this, a call may cost more than the model's own work on a few hundred examples.
_SMALL_WEIGHT_BYTES = 2**22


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
            if not compiled_parts(self._parsed):  # Its loss is a graph of its own.
                check_host(self._parsed)
        return self._parsed

    def release(self) -> None:
        self._parsed = None

    def __getstate__(self) -> dict[str, Any]:
        # A cluster's workers have a working folder of their own.
        return vars(self) | {"_parsed": None, "_source": self.path and self.path.absolute()}


class Model:
    """A model and its logits. `inputs` are the `declared_inputs` without the labels of a loss of its own."""

    def __init__(
        self, source: ModelLike | ModelFile, logits: str | None, loss: Loss, shift: bool, is_baseline: bool = False
    ) -> None:
        self.file = source if isinstance(source, ModelFile) else ModelFile(source)
        self.folder = self.file.path and self.file.path.parent
        self.notes = ModelNotes(self.folder) if self.folder else ModelNotes()
        parsed, self._asked = self.file.parsed, (logits, loss, "--baseline-logits" if is_baseline else "--logits")
        graph, scores = parsed.graph, find_scores(parsed, *self._asked)
        say_what_was_taken(parsed, scores, loss, shift, "the baseline" if is_baseline else "the model")
        self.logits_name, self.input_kind = scores.name, scores.input_kind
        self.kind_is_certain = scores.activation is not None
        self.declared_logits = None if scores.given.shape is None else shape_of(scores.given)
        self.declared_inputs = input_specs(graph)
        labels = {value.name for value in label_inputs(parsed, scores.given)}
        self.inputs = {name: spec for name, spec in self.declared_inputs.items() if name not in labels}
        self.fixed_batch_size = fixed_size(self.inputs, 0)
        # Whether an example's figures depend on the others in its batch.
        self.mixes_examples = any(node.op_type in PER_BATCH_QUANTISERS for node in graph.all_nodes())
        self.has_float16 = any(value.dtype == ir.DataType.FLOAT16 for value in all_values(graph))
        self.is_precompiled = bool(compiled_parts(parsed))
        weights = map(ir.convenience.get_const_tensor, all_values(graph))
        self.is_small = sum(tensor.nbytes for tensor in weights if tensor is not None) < _SMALL_WEIGHT_BYTES

    @cached_property
    def width(self) -> int | None:
        """The most numbers in one tensor for one example, on the way to the logits."""
        copy, logits = self.editable()
        copy.graph.outputs.append(logits)
        return widest_tensor(copy)

    def editable(self) -> tuple[ir.Model, ir.Value]:
        """A copy without outputs, and its logits."""
        copy = self.file.parsed.clone()
        logits = find_scores(copy, *self._asked).to_read(copy)
        remove_own_loss(copy, logits, and_other_outputs=True)
        return copy, logits
