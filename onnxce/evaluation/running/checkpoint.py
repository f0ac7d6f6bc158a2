"""The file from which another run can continue."""

import hashlib
import json
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from onnxce.data.dataset import Dataset
from onnxce.errors import InputError, whole_number
from onnxce.evaluation.batching import required_batch_size
from onnxce.evaluation.options import Options
from onnxce.evaluation.running.earlier import faults, is_earlier, migrated, recount
from onnxce.evaluation.running.fingerprint import differences, fingerprint, flags_to_resume
from onnxce.evaluation.running.job import checks_everything
from onnxce.evaluation.running.state import State
from onnxce.files import reading, write_atomically, writing
from onnxce.findings import report, stop, warn
from onnxce.metrics.loss import MeanLoss
from onnxce.models.model import Model

FORMAT = "onnxce checkpoint"
FORMAT_VERSION = 1
MAX_BYTES = 2**30

_CHECKSUM = "rows_crc32"


class Companions(NamedTuple):
    losses: Path
    predictions: Path
    lock: Path


def companions(path: Path) -> Companions:
    """The files beside a checkpoint. Links to one checkpoint share the lock."""
    losses, predictions = (path.with_name(f"{path.name}.onnxce-{kind}") for kind in ("rows", "predictions"))
    return Companions(losses, predictions, Path(f"{os.path.realpath(path)}.onnxce-lock"))


class Checkpoint:
    """It is locked until `resources` is closed, or the process ends."""

    def __init__(
        self, path: Path, models: Sequence[Model], data: Dataset, options: Options, resources: ExitStack
    ) -> None:
        import filelock  # Slow to import, and only a checkpoint needs it.

        self.path, self._data, self._options = path, data, options
        lock = companions(path).lock
        with writing(lock):
            try:
                resources.enter_context(filelock.FileLock(lock, timeout=0))
            except filelock.Timeout:
                raise InputError(
                    f"the checkpoint {path} is in use by another run; wait for it, or choose another file"
                ) from None
        resources.callback(_remove, lock)
        self._models, self._fingerprint = models, fingerprint(models, data, options)
        self._next_save = 0.0

    def load_into(self, state: State) -> None:
        """The stored sizes of batch and shard take the place of the defaults, which may have changed since."""
        if not self.path.exists():
            return
        with reading(self.path, "an onnxce checkpoint", MAX_BYTES):
            stored = json.loads(self.path.read_text(encoding="utf-8-sig"))
            self._require_ours(stored)
            sizes = (whole_number(key, stored["fingerprint"][key], 1) for key in ("batch_size", "shard size"))
            state.batch_size, state.shard_size = sizes
            content = migrated(stored["state"], len(self._models) > 1) if is_earlier(stored) else stored["state"]
            lacking, state.row_checksum = state.restore(content), stored.get(_CHECKSUM)
        if MeanLoss.name in lacking:
            raise InputError(f"the checkpoint {self.path} is damaged: it lacks the totals of the loss")
        count = recount(self._data, state)
        if count not in (None, state.totals.count):
            counted = f"it counts {int(state.totals.count):,} labels where there are {count:,}"
            stop("checkpoint", self.was_wrong(f"it took other tokens for padding, so {counted}"))
        for finding in state.findings if not checks_everything(self._models, self._options.check) else ():
            if finding.severity == "wrong":
                report(finding._replace(message=self.was_wrong(finding.message)))
        if lacking:
            warn(
                "left_out",
                f"left out, since the checkpoint {self.path} has no totals for them: {', '.join(lacking)}; "
                "a run from the start gives them",
            )

    def _require_ours(self, stored: Any) -> None:
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise InputError(f"{self.path} is not an onnxce checkpoint")
        if stored["format_version"] != FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {stored['format_version']}, and this onnxce reads {FORMAT_VERSION}"
            )
        if _digest(stored["state"]) != stored["sha256"]:
            raise InputError(f"the checkpoint {self.path} is damaged: its totals do not match their checksum")
        size = required_batch_size(self._models, self._options)
        changed = differences(self._fingerprint | ({"batch_size": size} if size else {}), stored["fingerprint"])
        flags = flags_to_resume(changed, stored["fingerprint"])
        other_job = f"the checkpoint {self.path} is from another job, with another {', '.join(changed)}"
        if flags is None:
            stop("checkpoint", f"{other_job}; delete it or choose another file")
        for fault in faults(self._models, self._options, _CHECKSUM not in stored) if is_earlier(stored) else ():
            stop("checkpoint", self.was_wrong(fault))
        if flags:
            stop("checkpoint", f"{other_job}; it resumes with {' '.join(flags)}, or else choose another file")
        if changed and is_earlier(stored):
            stop("checkpoint", self.was_wrong(f"it read the data with another {', '.join(changed)}"))
        if changed:
            stop("checkpoint", f"{other_job}; give the flags that it began with, or choose another file")

    def was_wrong(self, why: object) -> str:
        return f"the figures in the checkpoint {self.path} were wrong, so delete it and run again: {why}"

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, state: State) -> None:
        started, content = time.monotonic(), state.stored()
        stored = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "fingerprint": self._fingerprint | {"batch_size": state.batch_size, "shard size": state.shard_size},
            "state": content,
            "sha256": _digest(content),
            _CHECKSUM: state.row_checksum,
        }
        write_atomically(self.path, json.dumps(stored).encode())
        # Quick shards are saved in groups, so that saving takes a tenth of the time at most.
        self._next_save = started + 10 * (time.monotonic() - started)


def _remove(lock: Path) -> None:
    """While it is held: filelock tries again if the file that it then gets is gone. On Windows it removes it."""
    with suppress(OSError):
        lock.unlink()


def _digest(state: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()
