"""The options that `evaluate`, `perplexity` and `compare` share, and the models that they name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

from onnxce.errors import InputError, flag_of, whole_number
from onnxce.evaluation.data.batches import Batch
from onnxce.evaluation.model.feeding import data_inputs
from onnxce.evaluation.model.model_file import BASELINE, MODEL, Model, ModelFile, blaming_model, logits_flag
from onnxce.evaluation.model.notes import ModelNotes
from onnxce.evaluation.model.scoring_graph import Scoring
from onnxce.evaluation.result import Result
from onnxce.files import PathLike
from onnxce.findings import Finding, note, stop
from onnxce.graph.model_files import ModelLike
from onnxce.graph.own_options import own_options
from onnxce.loss import Loss, describe_options
from onnxce.runtime.providers import Provider, ProviderLike, as_provider, as_reference
from onnxce.targets import TargetLike, load_target

MAX_BATCH_SIZE = 2**20
MAX_WORKERS = 256
MAX_TOP_K = 1000


@dataclass(frozen=True)
class Options:
    """
    Args:
        provider: Where to run. Several, such as `["cuda:0", "cuda:1"]`, get a worker each.
        baseline: A model to compare with, such as the original of a quantised one.
        baseline_provider: Where the baseline runs, if elsewhere. Without a baseline, the model itself runs there.
        batch_size: By default the model's own, or one that suits the data.
        top_k: The k of `top_k_accuracy`.
        logits: The tensor that holds the class scores, where the model has several candidates.
        baseline_logits: The same in the baseline, if its name there differs.
        target: What the loss is lowered for; by default the provider's own target.
        fuse: False keeps the model's last layer apart from the loss.
        check: False waives the checks of the model, its labels and its device.
        strict: Raise a `StrictError`, which has the result, if there was a warning.
        save_rows: An .npy file for each position's loss.
        save_predictions: A .parquet file for each scored position's label, prediction, confidence and loss.
        workers: How many local processes share the work.
        scheduler: The address of a Dask cluster to share the work instead.
        checkpoint: A file that records progress, and from which a second run continues.
        progress: Called with the number of examples done, and the total if that is known.
    """

    provider: ProviderLike | Sequence[ProviderLike] = "cpu"
    baseline: ModelLike | ModelFile | None = None
    batch_size: int | None = None
    top_k: int = 5
    logits: str | None = None
    baseline_logits: str | None = None
    target: TargetLike | None = None
    fuse: bool = True
    save_rows: PathLike | None = None
    workers: int | None = None
    scheduler: str | None = None
    checkpoint: PathLike | None = None
    progress: Callable[[int, int | None], None] | None = None
    baseline_provider: ProviderLike | None = None
    check: bool = True
    strict: bool = False
    save_predictions: PathLike | None = None

    def __post_init__(self) -> None:
        whole_number("top_k", self.top_k, 1, MAX_TOP_K)
        if self.batch_size is not None:
            whole_number("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        if self.workers is not None:
            whole_number("workers", self.workers, 1, MAX_WORKERS)
        if self.scheduler is not None and not self.scheduler.strip():
            raise InputError("the scheduler's address is empty")
        if self.baseline_logits is not None and self.baseline is None:
            raise InputError(f"baseline_logits {self.baseline_logits!r} was given without a baseline")
        devices = len(self.providers)
        if self.scheduler is not None and (self.workers is not None or devices > 1):
            raise InputError(
                "a Dask cluster brings its own workers and devices; give --scheduler one provider and no --workers"
            )
        if self.workers is not None and self.workers < devices:
            raise InputError(f"{devices} devices are named, but there are only {self.workers} workers")
        if len({provider.short_name for provider in self.providers}) != 1:
            names = [provider.name for provider in self.providers]
            raise InputError(
                f"workers must share one provider, since providers differ in their last digits, not {names}"
            )

    @property
    def providers(self) -> tuple[Provider, ...]:
        several = [self.provider] if isinstance(self.provider, str | Provider) else self.provider
        return tuple(map(as_provider, several))

    @property
    def processes(self) -> int:
        return self.workers or len(self.providers)

    @property
    def is_spread(self) -> bool:
        return self.scheduler is not None or self.processes > 1


class Candidates(NamedTuple):
    """Several models in place of one. `judge` makes one result of theirs and the baseline's, and the findings."""

    models: Mapping[str, ModelLike | ModelFile]
    judge: Callable[[dict[str, Result], list[Finding]], Result]


Evaluated = ModelLike | ModelFile | Candidates


class Setup:
    """The options, with the target loaded and the models read. `named` has those by what messages call them.

    `model` is the one whose files and layout say how data is read: among candidates, their baseline. `indices` number
    the models for findings. Those in `checked` run off the CPU, and are compared with it.
    """

    def __init__(
        self,
        options: Options,
        model: Evaluated,
        loss: Loss,
        shift: bool | None,
        upsample: bool = False,
        batch_axis: int | None = None,
    ) -> None:
        self.options, self.shift, self.batch_axis = options, shift, batch_axis
        provider, other = options.providers[0], options.baseline_provider
        target = provider.target if options.target is None else load_target(options.target)
        other = None if other is None else as_provider(other)
        other = other if other is None or provider.is_cpu else as_reference(other)
        self.baseline_provider = elsewhere = None if other is None or (other,) == options.providers else other
        if other is not None and elsewhere is None and options.baseline is None:
            refuse_comparing_with_itself(provider)
        self.providers = [provider, *filter(None, [elsewhere])]
        self.logits = options.logits, options.baseline_logits or options.logits
        self.candidates = model if isinstance(model, Candidates) else None
        judged = model.models if isinstance(model, Candidates) else {MODEL: model}
        has_baseline = options.baseline is not None or other is not None
        self.indices = {whose: index for index, whose in enumerate([BASELINE, *judged] if has_baseline else judged)}
        files = _opened(judged if options.baseline is None else {**judged, BASELINE: options.baseline})
        loss = self._with_own_options(files, loss)
        self.loss_options = describe_options(loss)
        self.scoring = Scoring(loss, target, provider.profile(target), options.fuse, options.check, upsample)
        self.named: dict[str, Model] = {}
        for whose, file in files.items():
            with blaming_model(whose):
                name = self.logits[whose == BASELINE]
                self.named[whose] = Model(file, name, loss, batch_axis, whose, self.indices[whose])
        if other is not None and BASELINE not in self.named:
            self.named[BASELINE] = self.named[MODEL]
        self.baseline, self.model = self.named.get(BASELINE), self.named[BASELINE if self.candidates else MODEL]
        self.models = list(dict.fromkeys([self.model, *self.named.values()]))
        self.reported = list(self.named) if self.candidates else [MODEL]
        self.is_on_cpu = all(each.is_cpu for each in self.providers)
        self.off_cpu = [whose for whose in self.named if not self.provider_of(whose).is_cpu]
        # The CPU cannot run a precompiled model, so its original there is the only check that there can be.
        is_against_cpu = elsewhere is not None and elsewhere.is_cpu
        originals = (
            whose for whose in self.off_cpu if self.named[whose] is self.baseline or self.named[whose].is_precompiled
        )
        self.of_baseline = list(originals) if is_against_cpu else []
        self.checked = self.off_cpu if options.check else self.of_baseline
        self.checks_everything = is_against_cpu and bool(self.checked)
        self.is_static = self.scoring.is_static or (elsewhere is not None and self.scoring.on(elsewhere).is_static)

    def _with_own_options(self, files: Mapping[str, ModelFile], loss: Loss) -> Loss:
        """All models are held to one loss, so those that have one of their own must agree on it."""
        taken: dict[str, Any] | None = None
        for whose, file in files.items():
            with blaming_model(whose):
                name, flag = self.logits[whose == BASELINE], logits_flag(whose)
                own = own_options(file.parsed, name, loss, flag, whose)
            if own is None:
                continue
            for key in (
                key for key in {**own, **(taken or {})} if taken is not None and own.get(key) != taken.get(key)
            ):
                stop("own_loss", f"the models' own losses differ in their {key}; choose with {flag_of(key)}")
            if own and taken is None:
                note(
                    "own_loss",
                    f"the options of {whose}'s own loss are kept: {describe_options(own)}",
                    self.indices[whose],
                )
            taken = own
        return loss.with_defaults(**taken or {})

    def provider_of(self, whose: str) -> Provider:
        return self.providers[-1 if whose == BASELINE else 0]

    def settle(self, first: Callable[[], Batch | None], batch_size: int) -> None:
        """Let the data's first batch answer what the models' graphs leave open."""
        unsettled = [model for model in self.models if model.needs_a_batch]
        if unsettled and (batch := first()) is not None:
            is_beside_float = any(model.feeder.takes_floats for model in self.models)
            for model in unsettled:
                with blaming_model(model.whose):
                    model.settle(batch, self.provider_of(model.whose), is_beside_float, batch_size)

    def is_paired(self, whose: str) -> bool:
        return self.baseline is not None and whose != BASELINE

    @property
    def notes(self) -> ModelNotes:
        """A candidate's files serve where the baseline has none."""
        return self.model.notes.joined(each.notes for each in self.models[1:] if self.candidates)

    def ignore(self, label: int) -> None:
        """Have the loss ignore this label, in place of the data's own."""
        if label != self.scoring.loss.ignore_index:
            self.scoring = replace(self.scoring, loss=self.scoring.loss.changed(ignore_index=label))

    def input_names(self, with_own_labels: bool = False) -> tuple[str, ...]:
        """What the data must provide, and if asked also the label inputs of the models' own losses."""
        specs = (model.declared_inputs if with_own_labels else model.inputs for model in self.models)
        return tuple(dict.fromkeys(name for each in specs for name in data_inputs(each)))

    @property
    def can_regroup(self) -> bool:
        """Whether examples give the same figures, and need no other graph, in batches of any size."""
        rigid = (model.fixed_batch_size or model.mixes_examples for model in self.models)
        return not self.is_static and not any(rigid)

    @property
    def required_batch_size(self) -> int | None:
        """The one that the figures depend on, if they do and the user named none, or else the user's."""
        is_free = not any(model.fixed_batch_size for model in self.models)
        return self.options.batch_size or (
            1 if is_free and any(model.mixes_examples for model in self.models) else None
        )

    def batch_size(self, suitable: int) -> int:
        size = settled_batch_size([each.fixed_batch_size for each in self.models], self.required_batch_size, suitable)
        for model in (model for model in self.models if model.mixes_examples):
            taken = f"its figures are those of batches of {size}" if size > 1 else "each example runs alone"
            note(
                "per_batch",
                f"{model.whose} is quantised anew for each batch, so {taken}; see --batch-size",
                model.index,
            )
        return size


def refuse_comparing_with_itself(provider: Provider) -> NoReturn:
    """Any model at all would pass."""
    found = f"the model would be compared with itself on {provider.short_name}"
    stop("no_effect", f"{found}; name a device with --provider, or another model with --baseline")


def _opened(sources: Mapping[str, ModelLike | ModelFile]) -> dict[str, ModelFile]:
    files = {}
    for whose, source in sources.items():
        with blaming_model(whose):
            files[whose] = source if isinstance(source, ModelFile) else ModelFile(source)
    return files


def settled_batch_size(of_models: Sequence[int | None], asked: int | None, suitable: int) -> int:
    fixed = min(filter(None, of_models), default=None)
    if fixed is not None and asked not in (None, fixed):
        raise InputError(f"the model has a fixed batch size of {fixed}, so batch_size cannot be {asked}")
    return fixed or asked or suitable
