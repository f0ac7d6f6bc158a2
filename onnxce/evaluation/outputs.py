"""The files that a run writes. A failure to write them never costs its figures."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from onnxce.data.dataset import Dataset
from onnxce.data.readers.parquet import PARQUET_SUFFIXES
from onnxce.errors import InputError
from onnxce.evaluation.checkpoint import Checkpoint, lock_of
from onnxce.evaluation.job import ShardResult, State
from onnxce.evaluation.options import Options
from onnxce.evaluation.saved import SAVED, Saved, beside
from onnxce.files import check_outputs
from onnxce.findings import Finding, record, warn
from onnxce.results import Result


def check_output_files(options: Options, inputs: list[str]) -> None:
    rows, predictions, checkpoint = options.save_rows, options.save_predictions, options.checkpoint
    if rows is not None and Path(rows).suffix.lower() != ".npy":
        raise InputError(f"rows are saved as a NumPy array, so the name must end in .npy, not {rows}")
    if predictions is not None and Path(predictions).suffix.lower() not in PARQUET_SUFFIXES:
        raise InputError(f"predictions are saved as Parquet, so the name must end in .parquet, not {predictions}")
    check_outputs([rows, predictions, checkpoint], inputs)
    if checkpoint is not None:
        path = Path(checkpoint)
        check_outputs([rows, predictions, *(beside(path, kind) for kind in SAVED), lock_of(path)], inputs)


class Outputs:
    """A file that fails once is not written again."""

    def __init__(
        self, data: Dataset, options: Options, checkpoint: Checkpoint | None, state: State, resources: ExitStack
    ) -> None:
        self._checkpoint, self._state = checkpoint, state
        self._saved: list[Saved] = []
        self._failures: list[str] = []
        self._warned = 0
        for kind, path in options.saved.items():
            progress = state.saved.setdefault(kind, {})
            self._saved.append(SAVED[kind](path, checkpoint.path if checkpoint else None, progress, data.sources))
            resources.callback(self._saved[-1].close)

    def record(self, shard: ShardResult) -> None:
        for failure in self._failures[self._warned :]:
            warn("unsaved", f"{failure}; the run goes on without that file")
        self._warned = len(self._failures)
        for saved in self._saved:
            with self._given_up_on_failure(saved):
                for rows in shard.rows:
                    saved.append(rows[saved.kind])
        if self._checkpoint is not None and self._checkpoint.is_due:
            self.save_checkpoint()

    def finish(self, result: Result) -> None:
        for saved in self._saved:
            with self._given_up_on_failure(saved):
                saved.finish(result)
        if self._failures:
            record(Finding("unsaved", "wrong", "; ".join(self._failures)))

    def save_checkpoint(self) -> None:
        if self._checkpoint is not None:
            for saved in self._saved:
                with self._given_up_on_failure(saved):
                    saved.sync()
        if self._checkpoint is not None and self._state.total("count"):
            with self._given_up_on_failure(None):
                self._checkpoint.save(self._state)

    @contextmanager
    def _given_up_on_failure(self, saved: Saved | None) -> Iterator[None]:
        """The checkpoint too, which must not get ahead of its rows."""
        try:
            yield
        except InputError as error:
            self._failures.append(str(error))
            self._saved = [each for each in self._saved if each is not saved]
            self._checkpoint = None
