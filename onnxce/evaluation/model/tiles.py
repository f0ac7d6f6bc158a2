"""Language models compared a tile of positions at a time, so that no log-probabilities are ever whole."""

import gc
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxce.data.batch import Batch
from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.evaluation.model.checks import checked_label
from onnxce.evaluation.model.compiling import conditions_of
from onnxce.evaluation.model.measurements import kl, log_prob, peak
from onnxce.evaluation.model.model_file import Model
from onnxce.evaluation.model.non_finite import broken_positions, refuse_nan_in_data
from onnxce.evaluation.model.scored import Scored
from onnxce.evaluation.model.scoring_graph import Scoring, ScoringGraph
from onnxce.exporters.losses.positions import Measurement
from onnxce.exporters.schedule.plan import FUSED, head_rows
from onnxce.graph.builder import Builder, declare, dtype_of, fixed
from onnxce.graph.head import Head, NoHeadError, find_head
from onnxce.graph.host import drop_unused_inputs
from onnxce.graph.model_files import opset_of, serialize_in_place
from onnxce.models.alone import ModelAlone
from onnxce.runtime.engine import Engine
from onnxce.runtime.providers import Provider


class Halves:
    """A model as two sessions. The body gives a row for each token: the head's input, or else the logits.

    The other takes some of those rows, and gives their figures. Each is loaded when it is first needed.
    """

    def __init__(self, model: Model, scoring: Scoring, needs: tuple[Measurement, ...], provider: Provider) -> None:
        self.model, self._needs, self._provider = model, tuple(dict.fromkeys([*needs, peak])), provider
        self.scoring = replace(scoring, loss=replace(scoring.loss, input_kind=model.input_kind))
        self._body: ModelAlone | None = None
        self._rest: tuple[ScoringGraph, Engine, str] | None = None
        self._head = FUSED if scoring.fuse else "plain: fusing is turned off"
        self._loading = threading.Lock()

    def _editable(self) -> tuple[ir.Model, ir.Value, Head | None]:
        edited, logits = self.model.editable()
        declare(logits, dtype_of(logits), [None] * 3)
        try:
            return edited, logits, find_head(logits) if self.scoring.fuse else None
        except NoHeadError as error:
            self._head = f"plain: {error}"
            return edited, logits, None

    def rows(self, batch: Batch) -> tuple[Array, float]:
        """With the seconds that they took."""
        with self._loading:
            if self._body is None:
                edited, logits, head = self._editable()
                self._body = ModelAlone(edited, head.hidden if head else logits, self._provider, shares_arena=True)
        padded = batch.filled(self.model.fixed_batch_size or len(batch))
        started = time.perf_counter()
        rows = self._body.run(self.model.feeder.inputs(padded))
        seconds = time.perf_counter() - started
        if rows.shape[:-1] != padded.labels.shape:
            raise InputError(f"for labels of shape {padded.labels.shape}, the model gives {rows.shape}")
        with self._loading:
            if self._rest is None:
                self._rest = self._loaded_rest(rows[0, :1])
                self.model.file.release()
                gc.collect()  # A graph refers to itself, and may hold the weights.
        return rows, seconds

    def _from_rows(self, row: Array, classes: int | None) -> tuple[ir.Model, ir.Value, str]:
        """The model from its rows on, its logits, and the name of its input."""
        edited, logits, head = self._editable()
        op = Builder(edited.graph, opset_of(edited), "onnxce/")
        rows = op.input(op.unique("rows"), row.dtype.name, (None, row.shape[1]))
        if head is None:
            return edited, op.Identity(rows), str(rows.name)
        if classes is not None and not head.dequantises:
            return edited, head.apply(op, rows, classes), str(rows.name)
        head.nodes[0].replace_input_with(0, rows)
        for node in head.nodes:
            node.outputs[0].shape = None
        return edited, logits, str(rows.name)

    def _loaded_rest(self, row: Array) -> tuple[ScoringGraph, Engine, str]:
        if (classes := fixed([None, *(self.model.declared_logits or ())][-1])) is None:
            edited, logits, name = self._from_rows(row, None)
            classes = ModelAlone(edited, logits, self._provider).run({name: row}).shape[-1]
        edited, logits, name = self._from_rows(row, classes)
        scoring = replace(self.scoring, loss=replace(self.scoring.loss, axis=-1))
        dtype = "float64" if row.dtype == np.float64 else "float32"
        graph = ScoringGraph(edited, logits, (1, classes), scoring, self._needs, dtype if kl in self._needs else None)
        drop_unused_inputs(edited)
        serialized, folder = serialize_in_place(edited)
        return graph, Engine(serialized, self._provider, folder, shares_arena=True), name

    @property
    def classes(self) -> int:
        assert self._rest is not None
        return self._rest[0].classes

    def figures(self, rows: Array, label: Array, baseline: Array | None = None) -> dict[str, Array]:
        assert self._rest is not None
        graph, engine, name = self._rest
        if baseline is not None:
            baseline = baseline.astype(graph.config.working_dtype, copy=False)
        results = engine.run(list(graph.outputs.values()), {name: rows} | graph.feed(label, baseline))
        return graph.figures(results, label.shape)

    def conditions(self) -> dict[str, Any]:
        assert self._rest is not None and self._body is not None
        graph, engine, _ = self._rest
        return conditions_of(graph, self._head, self._body.engine, engine)


def suits_tiles(model: Model, scoring: Scoring, provider: Provider) -> bool:
    """On a device, the check against the CPU takes the logits whole anyway."""
    loss = scoring.loss
    is_plain = loss.axis in (-1, 2) and not (loss.soft_label or loss.binary or scoring.upsample or scoring.is_static)
    return is_plain and provider.is_cpu and model.input_kind == "logits" and not (model.why_apart or model.own_label)


def score_in_tiles(batch: Batch, models: Sequence[Halves]) -> list[Scored]:
    """Its errors do not name their cause; scoring the batch whole does."""
    baseline, rows, scores = models[0], {}, {}
    for whose, model in enumerate(models):
        rows[whose], seconds = model.rows(batch)
        label = checked_label(model.scoring.loss, batch, (*batch.labels.shape, model.classes))
        counts = label != model.scoring.loss.ignore_index
        scores[whose] = Scored(batch, counts, {"label": label}, model.classes, None, seconds=seconds)
    refuse_nan_in_data(batch, counts)
    places = np.flatnonzero(counts) if counts.any() else np.zeros(1, np.int64)
    for tile in np.array_split(places, -(-len(places) // head_rows(baseline.classes))):
        at, log_p = np.unravel_index(tile, label.shape), None
        for whose in scores:
            started, scored = time.perf_counter(), scores[whose]
            part = models[whose].figures(rows[whose][at], label[at], log_p)
            log_p, scored.seconds = part.pop(log_prob.__name__, log_p), scored.seconds + time.perf_counter() - started
            for name, values in part.items():
                if name not in scored.figures:
                    scored.figures[name] = np.zeros(label.shape, values.dtype)
                scored.figures[name][at] = values
    for whose, scored in scores.items():
        broken = broken_positions(scored.figures, "logits", baseline.scoring.device)
        if (counts & (broken | np.isnan(scored.figures.get(kl.__name__, 0)))).any():
            raise InputError("a loss or KL is NaN")
        scored.baseline = scores[0] if whose else None
    return list(scores.values())
