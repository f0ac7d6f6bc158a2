"""The file from which another run can continue."""

import hashlib
import json
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from onnxce.checks.device import Coverage
from onnxce.data.dataset import Dataset
from onnxce.errors import InputError, whole_number
from onnxce.evaluation.batching import required_batch_size
from onnxce.evaluation.fingerprint import fingerprint, flags_to_resume
from onnxce.evaluation.job import Extreme, State, Totals
from onnxce.evaluation.migrate import Migration
from onnxce.evaluation.options import Options
from onnxce.files import reading, write_atomically, writing
from onnxce.findings import Finding, Findings, stop, warn
from onnxce.metrics.metric import Metrics
from onnxce.models.model import Model

FORMAT = "onnxce checkpoint"
FORMAT_VERSION = 2
MAX_BYTES = 2**30


def beside(checkpoint: Path, kind: str) -> Path:
    """Where it keeps the rows that are to be saved."""
    return checkpoint.with_name(f"{checkpoint.name}.onnxce-{kind}")


def lock_of(path: Path) -> Path:
    """Links to one checkpoint share it."""
    return Path(f"{os.path.realpath(path)}.onnxce-lock")


class Checkpoint:
    """It is locked until `resources` is closed, or the process ends. One of format 1 has a `migration` once loaded."""

    def __init__(
        self, path: Path, models: Sequence[Model], data: Dataset, options: Options, resources: ExitStack
    ) -> None:
        import filelock  # Slow to import, and only a checkpoint needs it.

        self.path, self._models, self._data, self._options = path, models, data, options
        lock = lock_of(path)
        with writing(lock):
            try:
                resources.enter_context(filelock.FileLock(lock, timeout=0))
            except filelock.Timeout:
                remedy = "wait for it, or choose another file"
                raise InputError(f"the checkpoint {path} is in use by another run; {remedy}") from None
        resources.callback(_remove, lock)
        self._fingerprint = fingerprint(models, data, options)
        self._next_save = 0.0
        self.migration: Migration | None = None

    def load(self, metrics: Sequence[Metrics]) -> State | None:
        """The state so far, in these metrics. Those that it has no totals for are left out."""
        if not self.path.exists():
            return None
        with reading(self.path, "an onnxce checkpoint", MAX_BYTES):
            stored = json.loads(self.path.read_text(encoding="utf-8-sig"))
            self._require_whole(stored)
            if stored["format_version"] == 1:
                self.migration = Migration(beside(self.path, "rows"), stored, self._models, self._data, self._options)
                stored = self.migration.to_format_2(self._fingerprint)
            self._require_same_job(stored["fingerprint"], stored["state"]["batch_size"])
            state = _restored(stored["state"], metrics)
        if self.migration is not None and (fault := self.migration.miscount(state)):
            stop("checkpoint", self.was_wrong(fault))
        pairs = zip(metrics, state.totals.metrics, strict=True)
        missing = (each for wanted, had in pairs for each in wanted if type(each) not in map(type, had))
        lacking = dict.fromkeys(each.name for each in missing)
        if "loss" in lacking:
            raise InputError(f"the checkpoint {self.path} is damaged: it lacks the totals of the loss")
        state.unknown = {name: keys for name, keys in state.unknown.items() if name in lacking}
        if names := [name for name in lacking if name not in state.unknown]:
            found = f"left out, since the checkpoint {self.path} has no totals for them: {', '.join(names)}"
            warn("left_out", f"{found}; a run from the start gives them")
        return state

    def _require_whole(self, stored: Any) -> None:
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise InputError(f"{self.path} is not an onnxce checkpoint")
        if (version := stored["format_version"]) not in (1, FORMAT_VERSION):
            raise InputError(f"{self.path} has format version {version}, and this onnxce reads up to {FORMAT_VERSION}")
        if _digest(stored["state"]) != stored["sha256"]:
            raise InputError(f"the checkpoint {self.path} is damaged: its totals do not match their checksum")

    def _require_same_job(self, stored: Mapping[str, Any], batch_size: int) -> None:
        """Its own batch size takes the place of the default, which may have changed since."""
        theirs = {**stored, "batch_size": batch_size}
        ours = self._fingerprint | {"batch_size": required_batch_size(self._models, self._options) or batch_size}
        changed = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
        flags = flags_to_resume(changed, theirs)
        other_job = f"the checkpoint {self.path} is from another job, with another {', '.join(changed)}"
        if flags is None:
            stop("checkpoint", f"{other_job}; delete it or choose another file")
        if self.migration is not None and (fault := next(self.migration.faults([] if flags else changed), None)):
            stop("checkpoint", self.was_wrong(fault))
        if flags:
            stop("checkpoint", f"{other_job}; it resumes with {' '.join(flags)}, or else choose another file")
        if changed:
            stop("checkpoint", f"{other_job}; give the flags that it began with, or choose another file")

    def was_wrong(self, why: object) -> str:
        return f"the figures in the checkpoint {self.path} were wrong, so delete it and run again: {why}"

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, state: State) -> None:
        started, content = time.monotonic(), _stored(state)
        stored = {"format": FORMAT, "format_version": FORMAT_VERSION, "fingerprint": self._fingerprint}
        write_atomically(self.path, json.dumps(stored | {"state": content, "sha256": _digest(content)}).encode())
        # Quick shards are saved in groups, so that saving takes a tenth of the time at most.
        self._next_save = started + 10 * (time.monotonic() - started)


def _stored(state: State) -> dict[str, Any]:
    totals, models = state.totals, []
    for index, metrics in enumerate(totals.metrics):
        fields = metrics.totals()
        rankings = {name: value for name, value in fields.items() if isinstance(value, list)}
        sums = {name: np.asarray(value, np.float64).tolist() for name, value in fields.items() if name not in rankings}
        coverage = asdict(totals.coverage.get(index, Coverage()))
        models.append({"sums": sums, "rankings": rankings, "run_info": totals.run_info[index], "coverage": coverage})
    findings = [finding._asdict() for finding in totals.findings]
    progress = {key: value for key, value in vars(state).items() if key != "totals"}
    return progress | {"models": models, "findings": findings, "extremes": totals.extremes}


def _restored(stored: Mapping[str, Any], metrics: Sequence[Metrics]) -> State:
    totals = Totals(findings=Findings(Finding(**finding) for finding in stored["findings"]))
    totals.extremes = {kind: Extreme(*each) for kind, each in stored["extremes"].items()}
    for index, (model, wanted) in enumerate(zip(stored["models"], metrics, strict=True)):
        fields = {name: np.array(value) if isinstance(value, list) else value for name, value in model["sums"].items()}
        fields |= model["rankings"]
        totals.metrics.append(Metrics(each for each in wanted.fresh() if each.state().keys() <= fields.keys()))
        for metric in totals.metrics[-1]:
            vars(metric).update({name: fields[name] for name in metric.state()})
        totals.run_info[index], totals.coverage[index] = model["run_info"], Coverage(**model["coverage"])
    batch_size, shard_size = (whole_number(key, stored[key], 1) for key in ("batch_size", "shard_size"))
    return State(totals, batch_size, shard_size, stored["shards"], stored["saved"], stored["unknown"])


def _remove(lock: Path) -> None:
    """While it is held: filelock tries again if the file that it then gets is gone. On Windows it removes it."""
    with suppress(OSError):
        lock.unlink()


def _digest(state: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()
