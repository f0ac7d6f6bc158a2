"""The options that `evaluate` and `perplexity` share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnxce.errors import InputError, blaming, whole_number
from onnxce.evaluation.feeding import fixed_size
from onnxce.evaluation.job import Job
from onnxce.evaluation.scoring_graph import Scoring
from onnxce.evaluation.tables import TableFormat
from onnxce.evaluation.windows import WindowFormat
from onnxce.files import PathLike
from onnxce.graph.model_files import ModelLike
from onnxce.graph.signature import TensorSpec, input_specs
from onnxce.loss import Loss
from onnxce.runtime.providers import Provider, ProviderLike, as_provider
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
        batch_size: By default the model's own, or one that suits the data.
        top_k: The k of `top_k_accuracy`.
        logits: The tensor that holds the class scores, where the model has several candidates.
        baseline_logits: The same in the baseline, if its name there differs.
        target: What the loss is lowered for; by default the provider's own target.
        fuse: False keeps the model's last layer apart from the loss.
        save_rows: An .npy file for each row's loss.
        workers: How many local processes share the work.
        scheduler: The address of a Dask cluster to share the work instead.
        checkpoint: A file that records progress, and from which a second run continues.
        progress: Called with the number of examples done, and the total if that is known.
    """

    provider: ProviderLike | Sequence[ProviderLike] = "cpu"
    baseline: ModelLike | None = None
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

    def scoring(self, loss: Loss) -> Scoring:
        target = self.providers[0].target if self.target is None else load_target(self.target)
        return Scoring(loss, target, self.logits, self.baseline_logits or self.logits, self.fuse, self.top_k)

    def job(self, model: ModelLike, scoring: Scoring, format: TableFormat | WindowFormat, batch_size: int) -> Job:
        return Job(model, self.baseline, scoring, format, self.providers, batch_size, self.save_rows is not None)

    def specs(self, model: ModelLike, scoring: Scoring) -> list[dict[str, TensorSpec]]:
        """The inputs of the model, and of its baseline if there is one."""
        specs = [input_specs(scoring.open(model)[0].graph)]
        if self.baseline is not None:
            with blaming("the baseline"):
                specs.append(input_specs(scoring.open(self.baseline, as_baseline=True)[0].graph))
        return specs

    def settled_batch_size(self, specs: Sequence[Mapping[str, TensorSpec]], default: int) -> int:
        fixed = min(filter(None, (fixed_size(each, 0) for each in specs)), default=None)
        if fixed is not None and self.batch_size not in (None, fixed):
            raise InputError(f"the model has a fixed batch size of {fixed}, so batch_size cannot be {self.batch_size}")
        return fixed or self.batch_size or default
