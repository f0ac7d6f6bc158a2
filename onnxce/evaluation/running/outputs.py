"""The files that a run writes. A failure to write them never costs its figures."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from onnxce.data.dataset import Dataset
from onnxce.data.readers.parquet import PARQUET_SUFFIXES
from onnxce.errors import InputError
from onnxce.evaluation.options import Options
from onnxce.evaluation.running.checkpoint import Checkpoint, companions
from onnxce.evaluation.running.job import ShardResult
from onnxce.evaluation.running.saved_losses import SavedLosses
from onnxce.evaluation.running.saved_predictions import SavedPredictions
from onnxce.evaluation.running.state import State
from onnxce.files import check_outputs
from onnxce.findings import Finding, record, warn
from onnxce.models.model import Model
from onnxce.results import Result

_Saved = SavedLosses | SavedPredictions


def check_output_files(options: Options, inputs: list[str]) -> None:
    rows, predictions, checkpoint = options.save_rows, options.save_predictions, options.checkpoint
    if rows is not None and Path(rows).suffix.lower() != ".npy":
        raise InputError(f"rows are saved as a NumPy array, so the name must end in .npy, not {rows}")
    if predictions is not None and Path(predictions).suffix.lower() not in PARQUET_SUFFIXES:
        raise InputError(f"predictions are saved as Parquet, so the name must end in .parquet, not {predictions}")
    check_outputs([rows, predictions, checkpoint], inputs)
    if checkpoint is not None:
        check_outputs([rows, predictions, *companions(Path(checkpoint))], inputs)


class Outputs:
    """Opening them brings `state` up to the checkpoint. A file that fails once is not written again."""

    def __init__(
        self, models: Sequence[Model], data: Dataset, options: Options, state: State, resources: ExitStack
    ) -> None:
        self._state = state
        self.checkpoint: Checkpoint | None = None
        self._saved: list[_Saved] = []
        self._failures: list[str] = []
        self._warned = 0
        path = None if options.checkpoint is None else Path(options.checkpoint)
        if path is not None:
            self.checkpoint = Checkpoint(path, models, data, options, resources)
            self.checkpoint.load_into(state)
        if options.save_rows is not None:
            self._add(SavedLosses(Path(options.save_rows), path, state), resources)
        if options.save_predictions is not None:
            self._add(SavedPredictions(Path(options.save_predictions), path, state, data.sources), resources)

    def _add(self, saved: _Saved, resources: ExitStack) -> None:
        self._saved.append(saved)
        resources.callback(saved.spool.close)

    def record(self, shard: ShardResult) -> None:
        for failure in self._failures[self._warned :]:
            warn("unsaved", f"{failure}; the run goes on without that file")
        self._warned = len(self._failures)
        for saved in list(self._saved):
            with self._given_up_on_failure(saved):
                saved.append(shard)
        if self.checkpoint is not None and self.checkpoint.is_due:
            self.save_checkpoint()

    def finish(self, result: Result) -> None:
        for saved in list(self._saved):
            with self._given_up_on_failure(saved):
                saved.finish(result)
        if self._failures:
            record(Finding("unsaved", "wrong", "; ".join(self._failures)))

    def save_checkpoint(self) -> None:
        for saved in list(self._saved) if self.checkpoint is not None else ():
            with self._given_up_on_failure(saved):
                saved.spool.sync()
        if self.checkpoint is not None and self._state.totals.count:
            with self._given_up_on_failure(None):
                self.checkpoint.save(self._state)

    @contextmanager
    def _given_up_on_failure(self, saved: _Saved | None) -> Iterator[None]:
        """The checkpoint too, which must not get ahead of its rows."""
        try:
            yield
        except InputError as error:
            self._failures.append(str(error))
            self._saved, self.checkpoint = [each for each in self._saved if each is not saved], None
