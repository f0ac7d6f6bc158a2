"""The commands that score models on data: `eval`, `perplexity` and `compare`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import onnxce
from onnxce.cli.delivery import deliver
from onnxce.cli.options import (
    Flags,
    Json,
    Length,
    Logits,
    Model,
    NoFuse,
    ProviderFlags,
    ReadingFlags,
    ReportFile,
    RowLossFlags,
    ScoredLabelFlags,
    TextFlags,
    text,
)
from onnxce.errors import InputError, brief, flag_of

if TYPE_CHECKING:
    from onnxce.models.model import ModelFile
    from onnxce.results import Result


Texts = Annotated[list[Path] | None, text("Text, as for perplexity; repeatable.", "FILE")]
TABLES = "CSV, JSON Lines, Parquet, .npz or .safetensors files, or folders of images, shards or .npy."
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
    length: Length = None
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
        options |= {key: getattr(self, key) for key in (*same, "length")}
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

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("scoring", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def evaluate(
    *,
    model: Model,
    data: Annotated[list[Path], Argument(help=TABLES)],
    baseline: Baseline = None,
    reading: ReadingFlags,
    labelled: ScoredLabelFlags,
    loss: RowLossFlags,
    scoring: ScoringFlags,
    rows: RowFlags,
) -> None:
    """Report a model's loss, accuracy, F1 and calibration on labelled data."""
    keywords = {"data": data} | labelled.keywords(reading, loss) | rows.given()
    scoring.run(onnxce.evaluate, [model], baseline, data, keywords)


def perplexity(
    *,
    model: Model,
    data: Annotated[list[Path], Argument(help="Text files, tables with a column of text or chats, or token ids.")],
    baseline: Baseline = None,
    reading: ReadingFlags,
    windows: TextFlags,
    scoring: ScoringFlags,
    rows: RowFlags,
) -> None:
    """Measure a language model's perplexity."""
    scoring.run(onnxce.perplexity, [model], baseline, data, {"data": data} | windows.keywords(reading) | rows.given())


@dataclass
class GateFlags(Flags):
    title = "Gates, which give exit status 1"
    max_kl: Annotated[float | None, text("The most that the mean KL may be, in nats.", "X")] = None
    max_accuracy_drop: Annotated[str | None, text("The most that it may fall: 0.01 or 1%.", "X")] = None
    max_loss_increase: Annotated[float | None, text("The most that the mean loss may rise.", "X")] = None

    def given(self) -> dict[str, Any]:
        flags = super().given()
        if (drop := self.max_accuracy_drop) is not None:
            try:
                flags["max_accuracy_drop"] = float(drop.replace(" ", "").replace("%", "e-2"))
            except ValueError:
                raise InputError(f"--max-accuracy-drop takes a number, as in 0.01 or 1%, not {brief(drop)}") from None
        return flags


def compare(
    *,
    baseline: Annotated[Path, Argument(help="The model to compare with, such as the float original.")],
    models: Annotated[list[Path], Argument(help="The candidates.")],
    data: Annotated[list[Path] | None, text("Labelled data, as for eval; repeatable.", "FILE")] = None,
    text: Texts = None,
    gates: GateFlags,
    reading: ReadingFlags,
    labelled: ScoredLabelFlags,
    loss: RowLossFlags,
    windows: TextFlags,
    scoring: ScoringFlags,
) -> bool:
    """Say which candidates are as good as their baseline, with 95% intervals."""
    if bool(data) == bool(text):
        raise InputError("give either --data, as for eval, or --text, as for perplexity")
    files = data or text or []
    given, other = ("--data", "--text") if data else ("--text", "--data")
    for stray in (each for each in models if each.suffix == files[0].suffix != baseline.suffix and each.is_file()):
        raise InputError(f"{stray} stands among the models; repeat {given} for each file")
    for flag in windows.given() if data else labelled.given() | loss.given():
        raise InputError(f"{flag_of(flag)} goes with {other}, but {given} was given")
    keywords = {"data": data} | labelled.keywords(reading, loss) if data else {"text": text} | windows.keywords(reading)

    def job(*opened: "ModelFile", baseline: "ModelFile", **rest: Any) -> "Result":
        return onnxce.compare(baseline, *opened, **rest)

    return scoring.run(job, models, baseline, files, keywords | gates.given())
