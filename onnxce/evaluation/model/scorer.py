"""One model with the loss attached: a batch goes in, and a few figures for each position come out."""

import threading
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from onnxce.data.batch import Batch, Past
from onnxce.dtypes import Array, first_position
from onnxce.errors import DeviceError, InputError, ProviderError
from onnxce.evaluation.model.checks import checked_label, refuse_other_shape
from onnxce.evaluation.model.compiling import Compiled, trial_run
from onnxce.evaluation.model.logits_shape import LogitsShape, Sizes
from onnxce.evaluation.model.measurements import peak
from onnxce.evaluation.model.model_file import Model
from onnxce.evaluation.model.non_finite import broken_positions, cause_in_model, refuse_nan_in_data
from onnxce.evaluation.model.own_answers import OWN_LABEL, take_own_answers
from onnxce.evaluation.model.scored import Scored
from onnxce.evaluation.model.scoring_graph import GRID, LOGITS, Scoring
from onnxce.evaluation.model.upsampling import SIZES, upsampled_shape
from onnxce.exporters.losses.positions import Measurement
from onnxce.graph.signature import named_sizes
from onnxce.runtime.providers import Provider


class Scorer:
    """The graph is compiled at the first batch, whose shapes settle what the model leaves open.

    Off the CPU, `explain` is told of figures that are not finite.
    """

    def __init__(
        self,
        model: Model,
        scoring: Scoring,
        measurements: tuple[Measurement, ...],
        provider: Provider,
        batch_size: int,
        explain: Callable[[Batch, Array, Array], None] | None = None,
    ) -> None:
        loss = replace(scoring.loss, input_kind=model.input_kind)
        self._scoring = scoring = replace(
            scoring, loss=loss, gives_logits=scoring.gives_logits or bool(model.own_label)
        )
        self.model = self._model = model
        self._provider, self._whose, self._explain = provider, model.name, explain
        self._batch_size, self._least_size = batch_size, 1
        self._measurements = tuple(dict.fromkeys([*measurements, peak]))
        self._feeder = model.feeder
        self._padded_size = model.fixed_batch_size or (batch_size if scoring.is_static else None)
        # Resize would stretch whatever it gets, and hide a wrong shape.
        declared = None if scoring.upsample else model.declared_logits
        may_guess = not (scoring.is_static or scoring.loss.binary or scoring.upsample)
        self._logits_shape = LogitsShape(declared, scoring.loss.axis, may_guess, scoring.is_static)
        self._classes: int | None = None
        self._compiled: Compiled | None = None
        self._compiled_for: object = None
        self._conditions: dict[str, Any] | None = None
        self._loading = threading.Lock()

    def past_after(self, batch: Batch) -> Past:
        """The cache after one row of tokens, of a model that keeps it."""
        outputs = self._run(batch, self._feeder.inputs(batch), None, [LOGITS], self._model.kept)[2]
        return Past({name: outputs[output] for name, output in self._model.presents.items()}, batch.labels.shape[1])

    def filled(self, batch: Batch) -> Batch:
        """As the model gets it."""
        return batch.filled(self._padded_size or max(len(batch), self._least_size))

    def score(self, batch: Batch, baseline: Array | None = None, keeps_logits: bool = False) -> Scored:
        """`baseline` is a baseline's `log p`, for the graph to compare with."""
        loss, examples, own_label = self._scoring.loss, len(batch), self._model.own_label
        padded = self.filled(batch)
        inputs = self._feeder.inputs(padded)
        unwanted, kept = [] if keeps_logits or own_label else [LOGITS], [own_label] if own_label else []
        try:
            shape, label, figures, seconds = self._run(padded, inputs, baseline, unwanted, kept)
        except DeviceError:
            raise
        except (InputError, ProviderError) as error:  # A stale declaration may be the cause.
            if batch.past is not None:  # The model has run already, so it is not.
                raise
            with self._loading:
                self._scoring, self._compiled = replace(self._scoring, trusts_shapes=False), None
                self._logits_shape.forget()
            if len(padded) == 1 and self._padded_size is None:  # A squeeze would drop the batch's axis.
                self._least_size = min(self._batch_size, 2)
                padded = self.filled(batch)
                inputs = self._feeder.inputs(padded)
            try:
                shape, label, figures, seconds = self._run(padded, inputs, baseline, unwanted, kept)
            except ProviderError:
                raise error from None
        axis, logits, answers = loss.class_axis(shape), figures.pop(LOGITS, None), figures.pop(OWN_LABEL, None)
        figures, label = {name: values[:examples] for name, values in figures.items()}, label[:examples]
        classes = label if not loss.soft_label else label > 0.5 if loss.binary else label.argmax(axis)
        counts = np.full(classes.shape, True) if loss.soft_label else classes != loss.ignore_index
        refuse_nan_in_data(batch, counts)
        broken = counts & broken_positions(figures, loss.input_kind, self._scoring.device)
        if self._explain is not None:
            self._explain(batch, broken, counts & np.isinf(figures["loss"]))
        elif broken.any():
            self._refuse(batch, first_position(broken), inputs, axis)
        soft_label = np.moveaxis(label, axis, -1) if loss.soft_label and not loss.binary else None
        figures["label"] = classes
        scored = Scored(batch, counts, figures, self._scoring.classes(shape), soft_label, seconds=seconds)
        scored.logits, scored.input_kind = logits, loss.input_kind
        if answers is not None and logits is not None:
            take_own_answers(scored, answers[:examples], logits[:examples], self._model)
        return scored

    def _run(
        self,
        batch: Batch,
        inputs: dict[str, Array],
        baseline: Array | None,
        unwanted: Collection[str],
        kept: Collection[str] = (),
    ) -> tuple[Sizes, Array, dict[str, Array], float]:
        """The logits' shape, the checked labels, the graph's figures with the outputs that are `kept`, and the time."""
        loss = self._scoring.loss
        with self._loading:
            given = self._logits_shape.of(
                batch, named_sizes(self._model.feeder.specs, inputs), partial(self._try, batch)
            )
        shape = upsampled_shape(loss, batch.labels.shape, given) if self._scoring.upsample else given
        label, axis = checked_label(loss, batch, shape), loss.class_axis(shape)
        compiled = self._compiled_to_fit(inputs, given, shape, baseline)
        added = compiled.graph.feed(label, baseline, int(batch.rows[0])) | {SIZES: np.array(shape, np.int64)}
        started = time.perf_counter()
        results = compiled.run(inputs | added, unwanted, kept)
        seconds = time.perf_counter() - started
        if GRID in compiled.graph.outputs:
            grid = results[compiled.graph.outputs[GRID]].shape
            actual = grid if loss.binary else (*grid[:axis], shape[axis], *grid[axis + 1 :])
            refuse_other_shape(loss, batch, shape, actual)
        self._conditions, self._classes = compiled.conditions(), compiled.graph.classes
        figures = compiled.graph.figures(results, loss.position_shape(shape))
        figures |= {OWN_LABEL if name == self._model.own_label else name: results[name] for name in kept}
        return shape, label, figures, seconds

    def _refuse(self, batch: Batch, place: tuple[int, ...], inputs: dict[str, Array], axis: int) -> NoReturn:
        """The model alone is run again, to see what is wrong with its scores."""
        loss, (example, *index) = self._scoring.loss, place
        with self._loading:
            scores = trial_run(self._model, self._scoring, self._provider, inputs)
        own = {name: array[example] for name, array in batch.inputs.items()}
        scores = scores if loss.binary else np.moveaxis(scores, axis, -1)
        scores = scores[example] if self._scoring.upsample else scores[place]
        cause = cause_in_model(self._whose, scores, own, loss.input_kind, self._model.has_float16)
        raise InputError(f"the loss is NaN at {batch.describe(example, index)}: {cause}")

    def conditions(self) -> dict[str, Any]:
        """Where and how the last batch ran."""
        assert self._conditions is not None
        return self._conditions

    def _compiled_to_fit(
        self, inputs: dict[str, Array], given: Sizes, shape: Sizes, baseline: Array | None
    ) -> Compiled:
        classes = self._scoring.classes(shape)
        shapes = [shape, *(array.shape for array in inputs.values())] if self._scoring.is_static else None
        with self._loading:
            if self._classes not in (None, classes):
                raise InputError(f"the logits have {classes} classes here, but had {self._classes} before")
            if self._compiled is None or shapes != self._compiled_for:
                self._compiled = None  # Frees the old session before the next is started.
                dtype = None if baseline is None else baseline.dtype.name
                self._compiled = Compiled(
                    self._model, self._scoring, self._measurements, self._provider, inputs, given, shape, dtype
                )
                self._compiled_for = shapes
            return self._compiled

    def _try(self, batch: Batch) -> Sizes:
        """The shape of one example's logits, from the model alone."""
        size = self._padded_size or min(self._batch_size, 2)
        try:
            return self._shape_of(batch.filled(size))
        except (InputError, ProviderError):
            if size > 1 and self._model.fixed_batch_size is None and self._takes_one(batch):
                raise InputError(
                    f"{self._whose} takes one example, but not {size}, as when a batch of 1 is baked into a Reshape; "
                    "use --batch-size 1"
                ) from None
            raise

    def _takes_one(self, batch: Batch) -> bool:
        try:
            self._shape_of(batch.filled(1))
        except (InputError, ProviderError):
            return False
        return True

    def _shape_of(self, batch: Batch) -> Sizes:
        scoring = replace(self._scoring, trusts_shapes=False)
        shape = trial_run(self._model, scoring, self._provider, self._feeder.inputs(batch)).shape
        if shape[:1] != batch.labels.shape[:1]:
            raise InputError(
                f"for {len(batch)} examples the logits have shape {shape}; the batch must come first, "
                "or be on the axis that --batch-axis gives"
            )
        return tuple(shape[1:])
