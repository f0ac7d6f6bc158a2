"""What `eval`, `perplexity` and `compare` share: their flags, the progress bar, and showing the result."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from onnxce.cli.delivery import deliver
from onnxce.cli.options import Flags, Json, Logits, NoFuse, ProviderFlags, ReportFile, text

if TYPE_CHECKING:
    from onnxce.models.model import ModelFile
    from onnxce.results import Result


Baseline = Annotated[Path | None, text("Compare with this model: KL, agreement, change in loss.", "MODEL")]


@dataclass
class _DeviceFlags(ProviderFlags):
    baseline_provider: Annotated[str | None, text("Run the baseline there; without one, the model itself.")] = None
    target: Annotated[str | None, text("What the loss is lowered for (default: the provider's).")] = None
    threads: Annotated[int | None, text("CPU threads for each session (default: every core).", "N")] = None


@dataclass
class _ModelFlags(Flags):
    title = "Running the model"
    batch_size: Annotated[int | None, text("Examples in a batch (default: to suit the data).", "N")] = None
    logits: Logits = None
    baseline_logits: Annotated[str | None, text("The same in the baseline, if its name differs.")] = None
    no_fuse: NoFuse = False
    no_check: Annotated[bool, Option("--no-check", help="Waive the checks of the model and device.")] = False


@dataclass
class _LongRunFlags(Flags):
    title = "Long runs"
    workers: Annotated[int | None, text("Local processes; devices go as --provider cuda:0,cuda:1.", "N")] = None
    scheduler: Annotated[str | None, text("Use this Dask cluster.", "ADDRESS")] = None
    checkpoint: Annotated[Path | None, text("Record progress here, and continue from it.", "FILE")] = None


@dataclass
class RowFlags(Flags):
    title = "Results"
    save_rows: Annotated[Path | None, text("Write each row's loss.", "FILE.npy")] = None
    save_predictions: Annotated[Path | None, text("Write each label, prediction and loss.", "FILE.parquet")] = None


@dataclass
class _ResultFlags(Flags):
    title = "Results"
    json: Json = False
    report: ReportFile = None
    strict: Annotated[bool, Option("--strict", help="Exit with 1 if there is a warning.")] = False
    top_k: Annotated[int, text("The k of top-k accuracy (default 5).", "N")] = 5


@dataclass
class ScoringFlags(_ResultFlags, _LongRunFlags, _ModelFlags, _DeviceFlags):
    def run(
        self,
        job: Callable[..., "Result"],
        models: Sequence[Path],
        baseline: Path | None,
        data: Sequence[Path],
        options: dict[str, Any],
    ) -> bool:
        """Call `job` with the opened models and the options that the flags stand for, and show what it returns."""
        from onnxce.errors import blaming
        from onnxce.models.model import ModelFile

        opened = list(map(ModelFile, models))
        with blaming("the baseline"):
            options["baseline"] = ModelFile(baseline) if baseline else None
        if self.report is not None:
            self._check_report(self.report, [*opened, *filter(None, [options["baseline"]])], data, options)
        providers = [replace(self.choose(name), threads=self.threads) for name in (self.provider or "cpu").split(",")]
        same = ("batch_size", "top_k", "logits", "baseline_logits", "target", "workers", "scheduler", "checkpoint")
        options |= {key: getattr(self, key) for key in same}
        options |= {"provider": providers, "fuse": not self.no_fuse, "check": not self.no_check}
        if self.baseline_provider is not None:
            options["baseline_provider"] = replace(self.other(self.baseline_provider), threads=self.threads)

        def with_progress() -> "Result":
            with _progress_bar() as progress:
                return job(*opened, progress=progress, **options)

        return deliver(with_progress, self.json, self.report)

    def _check_report(
        self, report: Path, models: "list[ModelFile]", data: Sequence[Path], options: dict[str, Any]
    ) -> None:
        from onnxce.data.readers import files_of
        from onnxce.files import check_outputs
        from onnxce.reports.pages import check_report

        inputs = [*(model.snapshot.files for model in models), *map(files_of, data)]
        check_report(report, [*(file for each in inputs for file in each), self.target, options.get("tokenizer")])
        check_outputs([report, options.get("save_rows"), options.get("save_predictions"), self.checkpoint], [])


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int | None], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task("scoring", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
