"""The files that a run writes. A failure to write them never costs its figures."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from onnxce.dtypes import Array
from onnxce.errors import InputError, warn
from onnxce.evaluation.options import Options
from onnxce.evaluation.result import Result, UnsavedError
from onnxce.evaluation.running.checkpoint import Checkpoint, companions
from onnxce.evaluation.running.saved_losses import SavedLosses
from onnxce.evaluation.running.state import State
from onnxce.evaluation.tasks.task import Task
from onnxce.files import check_outputs


def check_output_files(options: Options, inputs: list[Path]) -> None:
    if options.save_rows is not None and Path(options.save_rows).suffix.lower() != ".npy":
        raise InputError(f"rows are saved as a NumPy array, so the name must end in .npy, not {options.save_rows}")
    check_outputs([options.save_rows, options.checkpoint], inputs)
    if options.checkpoint is not None:
        check_outputs([options.save_rows, *companions(Path(options.checkpoint))], inputs)


class Outputs:
    """Opening them brings `state` up to the checkpoint. A file that fails once is not written again."""

    def __init__(self, task: Task, state: State, resources: ExitStack) -> None:
        options, self._state = task.setup.options, state
        self._checkpoint: Checkpoint | None = None
        self._losses: SavedLosses | None = None
        self._failures: list[str] = []
        self._warned = 0
        if options.checkpoint is not None:
            self._checkpoint = Checkpoint(Path(options.checkpoint), task, resources)
            self._checkpoint.load_into(state)
        if options.save_rows is not None:
            self._losses = SavedLosses(Path(options.save_rows), self._checkpoint, state)
            resources.callback(self._losses.close)

    def record(self, losses: Iterable[Array]) -> None:
        """After each shard."""
        for failure in self._failures[self._warned :]:
            warn(f"{failure}; the run goes on without that file")
        self._warned = len(self._failures)
        self._save(losses, last=False)

    def finish(self, result: Result) -> None:
        self._save((), last=True)
        if self._failures:
            raise UnsavedError("; ".join(self._failures), result)

    def _save(self, losses: Iterable[Array], last: bool) -> None:
        checkpoint = self._checkpoint
        is_due = checkpoint is not None and self._state.totals.count and (last or checkpoint.is_due)
        try:
            if self._losses is not None:
                for of_batch in losses:
                    self._losses.append(of_batch)
                if is_due:
                    self._losses.sync()
            if checkpoint is not None and is_due:
                self._save_checkpoint(checkpoint)
            if self._losses is not None and last:
                self._losses.finish()
        except InputError as error:
            self._failures.append(str(error))
            self._losses = self._checkpoint = None  # A checkpoint must not get ahead of its rows.

    def _save_checkpoint(self, checkpoint: Checkpoint) -> None:
        try:
            checkpoint.save(self._state)
        except InputError as error:
            self._failures.append(str(error))
            self._checkpoint = None
