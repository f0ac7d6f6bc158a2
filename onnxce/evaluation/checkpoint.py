"""The state of a run, and the file from which another run can continue it."""

import hashlib
import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxce.errors import InputError
from onnxce.evaluation.totals import Totals
from onnxce.files import reading, write_atomically

FORMAT = "onnxce checkpoint"
FORMAT_VERSION = 1
MAX_BYTES = 2**30


@dataclass
class State:
    """The merged totals of the first `shards` shards. Shards merge in order, so this is all there is to keep."""

    shards: int = 0
    totals: Totals = field(default_factory=Totals)
    conditions: dict[str, Any] = field(default_factory=dict)
    row_count: int = 0
    row_shape: list[int] | None = None


def digest_files(files: Iterable[Path]) -> str:
    """Of contents and order, not of paths, so that a job can move to another machine."""
    combined = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            combined.update(hashlib.file_digest(file, "sha256").digest())
    return combined.hexdigest()


class Checkpoint:
    def __init__(self, path: Path, fingerprint: Mapping[str, Any]) -> None:
        self.path = path
        self._fingerprint = json.loads(json.dumps(fingerprint))
        self._next_save = 0.0

    def load(self) -> State:
        if not self.path.exists():
            return State()
        with reading(self.path, "an onnxce checkpoint", MAX_BYTES):
            stored = json.loads(self.path.read_text(encoding="utf-8-sig"))
            if not isinstance(stored, dict) or stored.get("format") != FORMAT:
                raise InputError(f"{self.path} is not an onnxce checkpoint")
            if stored["format_version"] != FORMAT_VERSION:
                raise InputError(
                    f"{self.path} has format version {stored['format_version']}, and this onnxce reads {FORMAT_VERSION}"
                )
            if changed := [key for key, value in self._fingerprint.items() if stored["fingerprint"].get(key) != value]:
                raise InputError(
                    f"the checkpoint {self.path} is from another job, with another {', '.join(changed)}; "
                    "delete it or choose another file"
                )
            state = stored["state"]
            if _digest(state) != stored["sha256"]:
                raise InputError(f"the checkpoint {self.path} is damaged: its totals do not match their checksum")
            return State(**state | {"totals": Totals.from_dict(state["totals"])})

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, state: State) -> None:
        started = time.monotonic()
        content = vars(state) | {"totals": state.totals.to_dict()}
        header = {"format": FORMAT, "format_version": FORMAT_VERSION, "fingerprint": self._fingerprint}
        write_atomically(self.path, json.dumps(header | {"state": content, "sha256": _digest(content)}).encode())
        # Quick shards are saved in groups, so that saving takes a tenth of the time at most.
        self._next_save = started + 10 * (time.monotonic() - started)


def _digest(state: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()
