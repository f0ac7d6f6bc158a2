"""The files that a run writes. A failure to write them never costs its figures."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from onnxce.dtypes import Array
from onnxce.errors import InputError, OnnxceWarning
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
    """Opening them brings `state` up to the checkpoint. After a failure nothing more is written."""

    def __init__(self, task: Task, state: State, resources: ExitStack) -> None:
        options, self._state = task.setup.options, state
        self._checkpoint: Checkpoint | None = None
        self._losses: SavedLosses | None = None
        self._failure: str | None = None
        self._warned = False
        if options.checkpoint is not None:
            self._checkpoint = Checkpoint(Path(options.checkpoint), task, resources)
            self._checkpoint.load_into(state)
        if options.save_rows is not None:
            self._losses = SavedLosses(Path(options.save_rows), self._checkpoint, state)
            resources.callback(self._losses.close)

    def record(self, losses: Iterable[Array]) -> None:
        """After each shard."""
        if self._failure and not self._warned:
            self._warned = True
            warnings.warn(f"{self._failure}; the run goes on, and saves nothing more", OnnxceWarning, stacklevel=4)
        self._attempt(lambda: self._save(losses, last=False))

    def finish(self, result: Result) -> None:
        self._attempt(lambda: self._save((), last=True))
        if self._losses is not None:
            self._attempt(self._losses.finish)
        if self._failure:
            raise UnsavedError(self._failure, result)

    def _attempt(self, write: Callable[[], None]) -> None:
        try:
            if not self._failure:
                write()
        except InputError as error:
            self._failure = str(error)

    def _save(self, losses: Iterable[Array], last: bool) -> None:
        for of_batch in losses:
            assert self._losses is not None
            self._losses.append(of_batch)
        if self._checkpoint is not None and self._state.totals.count and (last or self._checkpoint.is_due):
            if self._losses is not None:
                self._losses.sync()
            self._checkpoint.save(self._state)
