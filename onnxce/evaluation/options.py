"""The options that `evaluate`, `perplexity` and `compare` share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NoReturn

from onnxce.errors import InputError, whole_number
from onnxce.exporters.ops.limits import needs_static_shapes
from onnxce.files import PathLike
from onnxce.findings import stop
from onnxce.graph.model_files import ModelLike
from onnxce.loss import Loss
from onnxce.models.model import ModelFile
from onnxce.models.scoring_graph import Scoring
from onnxce.runtime.providers import Provider, ProviderLike, as_provider, as_reference
from onnxce.targets import Target, TargetLike, load_target

MAX_BATCH_SIZE = 2**20
MAX_WORKERS = 256
MAX_TOP_K = 1000


@dataclass(frozen=True)
class Options:
    """docs/reference.md explains them."""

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
    length: int | None = None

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
            remedy = "give --scheduler one provider and no --workers"
            raise InputError(f"a Dask cluster brings its own workers and devices; {remedy}")
        if self.workers is not None and self.workers < devices:
            raise InputError(f"{devices} devices are named, but there are only {self.workers} workers")
        if len({provider.short_name for provider in self.providers}) != 1:
            rule = "workers must share one provider, since providers differ in their last digits"
            raise InputError(f"{rule}, not {[provider.name for provider in self.providers]}")

    @property
    def providers(self) -> tuple[Provider, ...]:
        several = [self.provider] if isinstance(self.provider, str | Provider) else self.provider
        return tuple(map(as_provider, several))

    @cached_property
    def other_provider(self) -> Provider | None:
        """Where the baseline runs, if that is not where the models do."""
        if self.baseline_provider is None:
            return None
        other = as_provider(self.baseline_provider)
        if not self.providers[0].is_cpu:
            other = as_reference(other)
        return None if (other,) == self.providers else other

    @property
    def all_providers(self) -> list[Provider]:
        return [self.providers[0], *filter(None, [self.other_provider])]

    @property
    def is_on_cpu(self) -> bool:
        return all(provider.is_cpu for provider in self.all_providers)

    @cached_property
    def loaded_target(self) -> Target:
        return self.providers[0].target if self.target is None else load_target(self.target)

    @property
    def is_static(self) -> bool:
        """Whether some model is compiled for one shape of batch."""
        if self.other_provider is not None and needs_static_shapes(self.other_provider.target):
            return True
        return needs_static_shapes(self.loaded_target)

    def scoring(self, loss: Loss, upsample: bool = False) -> Scoring:
        device = self.providers[0].profile(self.loaded_target)
        return Scoring(loss, self.providers[0], self.loaded_target, device, self.fuse, self.check, upsample)

    @property
    def saved(self) -> dict[str, Path]:
        """The file for each kind of rows that is saved."""
        files = {"rows": self.save_rows, "predictions": self.save_predictions}
        return {kind: Path(file) for kind, file in files.items() if file is not None}

    @property
    def processes(self) -> int:
        return self.workers or len(self.providers)

    @property
    def is_spread(self) -> bool:
        return self.scheduler is not None or self.processes > 1


def refuse_comparing_with_itself(provider: Provider) -> NoReturn:
    """Any model at all would pass."""
    found = f"the model would be compared with itself on {provider.short_name}"
    stop("no_effect", f"{found}; name a device with --provider, or another model with --baseline")
