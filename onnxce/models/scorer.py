"""One model with the loss attached: a batch goes in, and a few numbers for each position come out."""

import threading
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxce.data.batch import Batch, Past
from onnxce.divergence import kl_divergence
from onnxce.dtypes import Array, first_position
from onnxce.errors import DeviceError, InputError, ProviderError, blaming
from onnxce.findings import DEVICE, Finding, stop
from onnxce.graph.builder import fixed
from onnxce.graph.signature import named_sizes
from onnxce.models.cache import padded_places
from onnxce.models.label_shape import Sizes, checked_label, refuse_other_shape, upsampled_shape
from onnxce.models.measurements import kl, log_prob, mass, peak
from onnxce.models.missing import check_missing_values
from onnxce.models.model import Model
from onnxce.models.non_finite import broken_positions, cause_in_model, cause_on_device
from onnxce.models.scores import LABEL, LOSS, Scores, of_whole_spans, with_own_answers
from onnxce.models.scoring_graph import GRID, LOGITS, Scoring
from onnxce.models.sessions import SIZES, Sessions, dry_run
from onnxce.runtime.providers import ExactCpu

KL, LOG_PROB = kl.__name__, log_prob.__name__
_HIDDEN = "hidden"


@dataclass
class Run:
    """One batch on its way through a model's sessions. Arrays have the examples that fill it up, too."""

    batch: Batch
    sessions: Sessions
    shape: Sizes  # Of the logits.
    labels: Array
    baseline: Array | None  # The baseline's `log p`.
    hidden: Array | None = None  # What the body gave, if the tail is yet to run on it in tiles.
    outputs: dict[str, Array] = field(default_factory=dict)
    kept: dict[str, Array] = field(default_factory=dict)  # Outputs of the model's own, by their names there.
    seconds: float = 0.0
    findings: list[Finding] = field(default_factory=list)
    past: Past | None = None  # The cache after it, if it ran in steps.


class Scorer:
    """The sessions are loaded at the first batch, whose shapes settle what the model leaves open."""

    def __init__(self, model: Model, scoring: Scoring, batch_size: int, baseline_kind: str | None = None) -> None:
        self.model, self.provider = model, scoring.provider
        self._batch_size, self._baseline_kind = batch_size, baseline_kind
        wanted = (log_prob if each is kl and scoring.kl_on_host else each for each in scoring.measurements)
        scoring = replace(scoring, measurements=tuple(dict.fromkeys([*wanted, peak])))
        loss = replace(scoring.loss, input_kind=model.input_kind)
        self.scoring = replace(scoring, loss=loss, gives_logits=scoring.gives_logits or bool(model.own_label))
        self._fixed_size = model.fixed_batch_size or (batch_size if scoring.is_static else None)
        self._least_size = 1
        if scoring.is_static and model.cache.is_stepped and model.cache.grows:
            found = f"{model.name}'s cache grows with each step, and target {scoring.target.name!r} needs static shapes"
            raise InputError(f"{found}; export it with a cache of fixed length, or for a whole prompt")
        self._dry_run: tuple[list[Sizes], Sizes] | None = None  # The shapes of one example, and of its logits.
        self._sessions: Sessions | None = None
        self._loaded_for: object = None
        self._classes: int | None = None
        self._has_seen_infinity = False
        self._loading = threading.RLock()
        self.run_info: dict[str, Any] = {}

    def score(self, batch: Batch, keeps_logits: bool = False) -> Scores:
        """Of a model that runs by itself."""
        return self.scores(self.run(batch, None, keeps_logits), None)

    @cached_property
    def _cpu_reference(self) -> "Scorer":
        cpu = ExactCpu(threads=self.provider.threads, spin=False)  # It idles for most of the run.
        # With the head apart, as on a device: fusing would round a float16 model's hidden states.
        scoring = replace(self.scoring.on(cpu), fuse=False, gives_logits=True, in_tiles=False, measurements=(mass,))
        return Scorer(self.model, scoring, self._batch_size)

    def score_on_cpu(self, batch: Batch) -> Scores:
        """With its logits, and at any shape."""
        if self.model.is_precompiled:
            raise ProviderError("it is precompiled; give its original as --baseline, with --baseline-provider cpu")
        return self._cpu_reference.score(batch, keeps_logits=True)

    def past_after(self, batch: Batch) -> Past:
        """The cache after one row of tokens, of a model that keeps it."""
        run, presents = self._run(batch, None, [LOGITS], self.model.kept), self.model.cache.presents
        return run.past or Past({name: run.kept[output] for name, output in presents.items()}, batch.labels.shape[1])

    def filled(self, batch: Batch) -> Batch:
        """As the model gets it."""
        return batch.filled(self._fixed_size or max(len(batch), self._least_size))

    def run(self, batch: Batch, baseline: Array | None, keeps_logits: bool) -> Run:
        """`baseline` is a baseline's `log p`, to compare with.

        Exporters often declare the shapes of their one example, which only a failure shows to be stale. The same graph
        then runs without them, and a note says so.
        """
        own_label = self.model.own_label
        unwanted = [] if keeps_logits or own_label else [LOGITS]
        kept = [own_label] if own_label else []
        try:
            return self._run(batch, baseline, unwanted, kept)
        except (InputError, ProviderError) as error:
            if isinstance(error, DeviceError) or batch.past is not None:  # The model has run already.
                raise
            self._forget_shapes(batch)
            try:
                run = self._run(batch, baseline, unwanted, kept)
            except ProviderError:
                raise error from None
        taken = f"{self.model.name} does not keep to the shapes that its file declares, so those are not relied on"
        run.findings.append(self.model.finding("stale_shapes", "note", taken))
        return run

    def _forget_shapes(self, batch: Batch) -> None:
        with self._loading:
            self.scoring = replace(self.scoring, trusts_shapes=False)
            self._sessions = self._dry_run = None
            if len(batch) == 1:  # A squeeze would drop the batch's axis.
                self._least_size = min(self._batch_size, 2)

    def _run(self, given: Batch, baseline: Array | None, unwanted: Collection[str], kept: Collection[str]) -> Run:
        if not self.model.cache.is_stepped:
            return self._run_once(given, baseline, unwanted, kept)
        batch, length, steps = self.filled(given), given.tokens.shape[1], list[Run]()
        outputs: dict[str, Array] = {}

        def run_step(step: Batch, places: range) -> dict[str, Array]:
            width = step.tokens.shape[1]
            log_p = None if baseline is None else baseline[:, padded_places(places.start, width, given)]
            run = self._run_once(step, log_p, unwanted, self.model.kept)
            for name, values in (run.outputs if run.hidden is None else {_HIDDEN: run.hidden}).items():
                values = values.reshape(len(values), width, *[-1] * (name in (LOGITS, LOG_PROB, _HIDDEN)))
                if name not in outputs:  # It stays 0 where there is only padding.
                    outputs[name] = np.zeros((len(values), length, *values.shape[2:]), values.dtype)
                outputs[name][:, places.start : places.stop] = values[:, : len(places)]
            steps.append(Run(given, run.sessions, run.shape, run.labels, None, seconds=run.seconds))
            return run.kept

        past = self.model.cache.drive(given, len(batch), run_step)
        shape, seconds = (len(batch), length, steps[-1].shape[-1]), sum(step.seconds for step in steps)
        labels, hidden = checked_label(self.scoring.loss, batch, shape), outputs.pop(_HIDDEN, None)
        return Run(given, steps[-1].sessions, shape, labels, baseline, hidden, outputs, seconds=seconds, past=past)

    def _run_once(self, given: Batch, baseline: Array | None, unwanted: Collection[str], kept: Collection[str]) -> Run:
        loss, batch = self.scoring.loss, self.filled(given)
        inputs = self.model.feeder.inputs(batch)
        with self._loading:
            own_shape = self._logits_shape(batch, inputs)
        shape = upsampled_shape(loss, batch.labels.shape, own_shape) if self.scoring.upsample else own_shape
        labels = checked_label(loss, batch, shape)
        in_graph = None if self.scoring.kl_on_host else baseline
        sessions = self._loaded(inputs, own_shape, shape, in_graph)
        run = Run(given, sessions, shape, labels, baseline)
        if self.scoring.in_tiles:
            started = time.perf_counter()
            run.hidden, run.kept = sessions.run_body(inputs, kept)
            run.seconds = time.perf_counter() - started
            refuse_other_shape(loss, batch, shape, (*run.hidden.shape[:-1], shape[-1]))
            if self._classes is None:  # So that a stale number of classes fails here, and not in a tile.
                self.run_tile(run, (np.zeros(1, int),) * 2, np.zeros((1, shape[-1])) if self._baseline_kind else None)
        else:
            added = sessions.graph.feed(labels, in_graph, int(batch.rows[0])) | {SIZES: np.array(shape, np.int64)}
            started = time.perf_counter()
            results = sessions.run(inputs | added, unwanted, kept)
            run.seconds = time.perf_counter() - started
            if GRID in sessions.graph.outputs:
                grid, axis = results[sessions.graph.outputs[GRID]].shape, loss.class_axis(shape)
                actual = grid if loss.binary else (*grid[:axis], shape[axis], *grid[axis + 1 :])
                refuse_other_shape(loss, batch, shape, actual)
            run.outputs = sessions.graph.by_position(results, loss.position_shape(shape))
            run.kept = {name: results[name] for name in kept}
        self._classes, self.run_info = sessions.graph.classes, sessions.run_info()
        if baseline is not None and self.scoring.kl_on_host:
            run.outputs[KL] = self._kl(baseline, run.outputs.pop(LOG_PROB), len(given))
        return run

    def run_tile(self, run: Run, at: tuple[Array, ...], baseline: Array | None) -> Array | None:
        """Add the outputs of these positions to the run. A baseline gives back its `log p` of them."""
        assert run.hidden is not None
        graph, started = run.sessions.graph, time.perf_counter()
        if baseline is not None:
            baseline = baseline.astype(np.float32, copy=False)
        results = run.sessions.run_tail(run.hidden[at], graph.feed(run.labels[at], baseline))
        outputs = graph.by_position(results, at[0].shape)
        own = outputs.pop(LOG_PROB, None)
        for name, values in outputs.items():
            run.outputs.setdefault(name, np.zeros(run.labels.shape, values.dtype))[at] = values
        run.seconds += time.perf_counter() - started
        return own

    def _kl(self, log_p: Array, log_q: Array, examples: int) -> Array:
        if log_p.shape[-1] != log_q.shape[-1]:
            raise InputError(f"the baseline has {log_p.shape[-1]} classes, and the model {log_q.shape[-1]}")
        are_logits = self._baseline_kind == self.model.input_kind == "logits"
        return kl_divergence(log_p.reshape(log_q[:examples].shape), log_q[:examples], are_logits)

    def scores(self, run: Run, baseline: Scores | None) -> Scores:
        """The run's outputs, once they are known to be numbers."""
        loss, batch, axis = self.scoring.loss, run.batch, self.scoring.loss.class_axis(run.shape)
        outputs = {name: values[: len(batch)] for name, values in run.outputs.items() if name not in (LOGITS, LOG_PROB)}
        labels, logits, soft_label = run.labels[: len(batch)], run.outputs.get(LOGITS), None
        if not loss.soft_label:
            outputs[LABEL] = labels
        elif loss.binary:
            outputs[LABEL] = labels > 0.5
        else:
            outputs[LABEL], soft_label = labels.argmax(axis), np.moveaxis(labels, axis, -1)
        valid = np.ones(outputs[LABEL].shape, bool) if loss.soft_label else batch.valid.reshape(labels.shape)
        broken = valid & broken_positions(outputs, loss.input_kind, self.scoring.device)
        run.findings += check_missing_values(self.model, self.scoring, batch, outputs, valid, broken, self.score_on_cpu)
        if not self.provider.is_cpu:
            self._refuse_on_device(batch, broken, valid & np.isinf(outputs[LOSS]))
        elif broken.any():
            self._refuse_on_cpu(batch, first_position(broken), axis)
        if baseline is not None:
            self._refuse_undefined_kl(run, np.isnan(outputs[KL]) & valid)
        classes = self.scoring.classes(run.shape)
        scores = Scores(batch, valid, outputs, classes, soft_label, baseline, logits, run.seconds, run.findings)
        if self.model.signature.has_spans:
            return of_whole_spans(scores)
        if self.model.own_label is None:
            return scores
        return with_own_answers(scores, run.kept[self.model.own_label][: len(batch)], self.model)

    def _refuse_on_cpu(self, batch: Batch, place: tuple[int, ...], axis: int) -> None:
        """The model alone is run again, to see what is wrong with its scores."""
        loss, (example, *index) = self.scoring.loss, place
        with self._loading:
            if self.model.cache.is_stepped:
                scores = self._cpu_reference.run(batch, None, keeps_logits=True).outputs[LOGITS]
            else:
                scores = dry_run(self.model, self.scoring, self.model.feeder.inputs(self.filled(batch)))
        scores = scores if loss.binary else np.moveaxis(scores, axis, -1)
        scores = scores[example] if self.scoring.upsample else scores[place]
        own = {name: array[example] for name, array in batch.inputs.items()}
        cause = cause_in_model(self.model.name, scores, own, loss.input_kind, self.model.has_float16)
        raise InputError(f"the loss is NaN at {batch.describe(example, index)}: {cause}")

    def _refuse_on_device(self, batch: Batch, broken: Array, infinite: Array) -> None:
        """An infinite loss stands if the CPU has it too. After that the mean is infinite, so once is enough."""
        if not broken.any() and (self._has_seen_infinity or not infinite.any()):
            return
        self._has_seen_infinity, want = True, None
        with suppress(ProviderError), blaming("on the CPU too"):
            want = self.score_on_cpu(batch).outputs
        if want is not None:
            broken = broken | (infinite & np.isfinite(want[LOSS]))
        if not broken.any():
            return
        example, *index = place = first_position(broken)
        cause = "it has a NaN or an overflow, and the CPU cannot run it to say which"
        if want is not None:
            cause = cause_on_device(want[peak.__name__][place], want[LOSS][place], self.scoring.device)
        found = f"on {self.provider.short_name}, {self.model.name}'s output or loss is not finite"
        stop(DEVICE, f"{found} at {batch.describe(example, index)}: {cause}", self.model.index)

    def _refuse_undefined_kl(self, run: Run, undefined: Array) -> None:
        """The loss reads the label's class alone, so it does not show a score that has no logarithm."""
        if undefined.any():
            example, *index = place = first_position(undefined)
            is_baseline = run.baseline is not None and np.isnan(run.baseline.reshape(*undefined.shape, -1)[place]).any()
            cause = f"the {'baseline' if is_baseline else 'model'}'s output there has a NaN or a negative probability"
            raise InputError(f"KL is undefined at {run.batch.describe(example, index)}: {cause}")

    def _loaded(self, inputs: dict[str, Array], given: Sizes, shape: Sizes, baseline: Array | None) -> Sessions:
        classes = self.scoring.classes(shape)
        shapes = [shape, *(array.shape for array in inputs.values())] if self.scoring.is_static else None
        with self._loading:
            if self._classes not in (None, classes):
                raise InputError(f"the logits have {classes} classes here, but had {self._classes} before")
            if self._sessions is None or shapes != self._loaded_for:
                self._sessions = None  # Frees the old ones before the next are started.
                dtype = None if baseline is None else baseline.dtype.name
                if self.scoring.in_tiles and self._baseline_kind:
                    dtype = "float32"
                self._sessions = Sessions(self.model, self.scoring, inputs, given, shape, dtype)
                self._loaded_for = shapes
            return self._sessions

    def _logits_shape(self, batch: Batch, inputs: dict[str, Array]) -> Sizes:
        """As the model declares it, or else from a dry run. Either may be wrong, so each run is checked."""
        scoring, labels = self.scoring, batch.labels
        # Resize would stretch whatever it gets, and hide a wrong shape.
        declared = self.model.declared_logits if scoring.trusts_shapes and not scoring.upsample else None
        if declared and scoring.in_tiles and (classes := fixed(declared[-1])):
            return (*labels.shape, classes)
        sizes = named_sizes(self.model.feeder.specs, inputs)
        first, *rest = [sizes.get(size) if isinstance(size, str) else size for size in declared or [None]]
        if rest and None not in rest and first in (None, len(batch)):
            return (len(batch), *(int(size or 0) for size in rest))
        example = [array.shape[1:] for array in (labels, *(batch.inputs.values() if scoring.is_static else ()))]
        if self._dry_run is not None and self._dry_run[0] != example:
            # A dry run loads the whole model, so other lengths are taken from the labels where that is safe.
            may_guess = not (scoring.is_static or scoring.loss.binary or scoring.upsample)
            if may_guess and labels.ndim == len(self._dry_run[1]):
                axis = scoring.loss.axis % (labels.ndim + 1)
                return (*labels.shape[:axis], self._dry_run[1][axis - 1], *labels.shape[axis:])
            self._dry_run = None
        if self._dry_run is None:
            self._dry_run = example, self._shape_of_one(batch)
        return (len(batch), *self._dry_run[1])

    def _shape_of_one(self, batch: Batch) -> Sizes:
        """The shape of one example's logits, from the model alone."""

        def shape_in(size: int) -> Sizes:
            inputs = self.model.feeder.inputs(replace(batch, past=None).filled(size))
            shape = _logits_alone(self.model, replace(self.scoring, trusts_shapes=False), inputs).shape
            if shape[:1] != (size,):
                rule = "the batch must come first, or be on the axis that --batch-axis gives"
                raise InputError(f"for {size} examples the logits have shape {shape}; {rule}")
            return tuple(shape[1:])

        size = self._fixed_size or min(self._batch_size, 2)
        try:
            return shape_in(size)
        except (InputError, ProviderError) as error:
            if size == 1 or self.model.fixed_batch_size is not None:
                raise
            try:
                shape_in(1)
            except (InputError, ProviderError):
                raise error from None
        cause = "as when a batch of 1 is baked into a Reshape"
        raise InputError(f"{self.model.name} takes one example, but not {size}, {cause}; use --batch-size 1")


def _logits_alone(model: Model, scoring: Scoring, inputs: dict[str, Array]) -> Array:
    """On the CPU if it can run the model, since a device would compile it once more."""
    if not (scoring.provider.is_cpu or model.is_precompiled):
        with suppress(ProviderError):
            return dry_run(model, scoring.on(ExactCpu(threads=scoring.provider.threads)), inputs)
    return dry_run(model, scoring, inputs)
