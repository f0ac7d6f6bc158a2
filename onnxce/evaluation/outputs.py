"""The files that a run writes. Rows gather on disk as it goes, and a failure to write never costs its figures."""

import math
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO, ClassVar

import numpy as np
from numpy.lib import format as npy_format

from onnxce.data.collate import mask_of
from onnxce.data.dataset import Dataset, Source
from onnxce.data.readers.parquet import PARQUET_SUFFIXES
from onnxce.dtypes import Array
from onnxce.errors import InputError, import_extra
from onnxce.evaluation.checkpoint import Checkpoint, beside, lock_of
from onnxce.evaluation.job import ShardResult, State
from onnxce.evaluation.options import Options
from onnxce.files import check_outputs, replacing, writing
from onnxce.findings import Finding, record, warn
from onnxce.graph.spans import span_of
from onnxce.models.measurements import prediction
from onnxce.models.scores import LOSS, Scores
from onnxce.results import Result

_PIECE_BYTES, _GROUP_ROWS = 2**20, 2**16
# As they lie beside a checkpoint. The position is -1 where an example has only one.
_PLACE = [("file", "<i4"), ("row", "<i8"), ("position", "<i8")]
_RECORD = np.dtype([*_PLACE, ("label", "<i4"), ("prediction", "<i4"), ("confidence", "<f8"), ("loss", "<f8")])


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
    def _given_up_on_failure(self, saved: "Saved | None") -> Iterator[None]:
        """The checkpoint too, which must not get ahead of its rows."""
        try:
            yield
        except InputError as error:
            self._failures.append(str(error))
            self._saved = [each for each in self._saved if each is not saved]
            self._checkpoint = None


class Saved:
    """`progress` has the `size` and `crc32` of the rows so far. They lie beside the checkpoint, if any."""

    kind: ClassVar[str]

    def __init__(
        self, output: Path, checkpoint: Path | None, progress: dict[str, Any], sources: Sequence[Source]
    ) -> None:
        self._output, self._checkpoint, self._progress, self._sources = output, checkpoint, progress, sources
        self._kept = kept = checkpoint and beside(checkpoint, self.kind)
        size = progress.setdefault("size", 0)
        if kept is not None and size and (not kept.is_file() or kept.stat().st_size < size):
            raise InputError(f"{kept}, which holds the checkpoint's rows, is missing or truncated")
        with writing(output):
            self._file: BinaryIO = TemporaryFile(dir=output.parent) if kept is None else kept.open("a+b")  # noqa: SIM115
            self._file.truncate(size)
        checksum = 0
        for piece in self._pieces():
            checksum = zlib.crc32(piece, checksum)
        if checksum != progress.setdefault("crc32", 0):
            self.close()
            raise InputError(f"{kept}, which holds the checkpoint's rows, is damaged; delete both files to start again")

    @staticmethod
    def rows_of(scores: Scores, file: int) -> Array:
        raise NotImplementedError

    def finish(self, result: Result) -> None:
        raise NotImplementedError

    def append(self, rows: Array) -> None:
        content = rows.tobytes()
        with writing(self._output):
            self._file.write(content)
        self._progress["size"] += len(content)
        self._progress["crc32"] = zlib.crc32(content, self._progress["crc32"])

    def _pieces(self, size: int = _PIECE_BYTES) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(lambda: self._file.read(size), b"")

    def sync(self) -> None:
        with writing(self._output):
            self._file.flush()
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):  # All that is needed was flushed by `sync` or `_pieces`, which report a failure.
            self._file.close()
        if self._kept is not None and self._checkpoint is not None and not self._checkpoint.exists():
            self._kept.unlink(missing_ok=True)


class SavedLosses(Saved):
    """Each position's loss, as one .npy file."""

    kind = "rows"

    @staticmethod
    def rows_of(scores: Scores, file: int) -> Array:
        """Rows of one length keep their shape. Of others, and of windows, only the scored places are saved."""
        batch, losses = scores.batch, scores.outputs[LOSS].astype("<f8")
        if batch.first_token is not None or batch.words is not None:
            return np.asarray(losses[scores.valid])
        if batch.label_lengths is None or batch.label_lengths.min() == losses.shape[1]:
            return losses
        return np.asarray(losses[mask_of(batch.label_lengths, losses.shape[1])])

    def append(self, rows: Array) -> None:
        super().append(rows)
        shape = list(rows.shape[1:])  # Examples of different shapes can only be saved as one flat array.
        self._progress["shape"] = shape if self._progress.get("shape") in (None, shape) else []

    def finish(self, result: Result) -> None:
        inner = self._progress.get("shape") or []
        shape = (self._progress["size"] // 8 // math.prod(inner), *inner)
        with replacing(self._output) as scratch, scratch.open("wb") as file:
            npy_format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": shape})
            file.writelines(self._pieces())


class SavedPredictions(Saved):
    """Each scored position's label, prediction, confidence and loss, or each document's totals, as Parquet."""

    kind = "predictions"

    def __init__(self, *arguments: Any) -> None:
        self._arrow, self._parquet = (import_extra(name, "data") for name in ("pyarrow", "pyarrow.parquet"))
        super().__init__(*arguments)

    @staticmethod
    def rows_of(scores: Scores, file: int) -> Array:
        records = np.empty(scores.count, _RECORD)
        examples, within = np.nonzero(scores.valid.reshape(len(scores.valid), -1))
        if scores.batch.words is not None:
            within = scores.batch.words[examples, within]
        elif scores.batch.first_token is not None:
            within = within + scores.batch.first_token[examples]
        positions = within if scores.valid.ndim > 1 else -1
        columns = file, scores.batch.rows[examples], positions, scores.label, scores.of(prediction)
        for name, values in zip(_RECORD.names or (), (*columns, scores.confidence, scores.loss), strict=True):
            records[name] = values
        return records

    def finish(self, result: Result) -> None:
        with replacing(self._output) as scratch:
            groups = (np.frombuffer(piece, _RECORD) for piece in self._pieces(_GROUP_ROWS * _RECORD.itemsize))
            if any(source.documents for source in self._sources):
                self._parquet.write_table(self._by_document(groups), scratch)
                return
            first = next(groups)
            has_positions = bool(first["position"][0] >= 0)
            schema = self._table(first, has_positions, result).schema
            with self._parquet.ParquetWriter(scratch, schema) as writer:
                for records in chain([first], groups):
                    writer.write_table(self._table(records, has_positions, result))

    def _by_document(self, groups: Iterable[Array]) -> Any:
        """A document with no token to score has no loss."""
        sizes = [source.documents for source in self._sources]
        firsts, files = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(sizes)), sizes)
        count, correct, total = sums = np.zeros((3, len(files)))
        for records in groups:
            values = np.ones(len(records)), records["label"] == records["prediction"], records["loss"]
            for each, value in zip(sums, values, strict=True):
                np.add.at(each, firsts[records["file"]] + records["row"], value)
        with np.errstate(all="ignore"):
            figures = {"log_likelihood": -total, "loss": total / count, "perplexity": np.exp(total / count)}
        columns = {"file": self._names(files), "row": np.arange(len(files)) - firsts[files]}
        columns |= {"count": count.astype(np.int64), "correct": correct.astype(np.int64)}
        columns |= {name: self._arrow.array(each, mask=count == 0) for name, each in figures.items()}
        return self._arrow.table(columns)

    def _names(self, files: Array) -> Any:
        return self._arrow.array([_in_utf8(source.name) for source in self._sources]).take(files)

    def _table(self, records: Array, has_positions: bool, result: Result) -> Any:
        arrow, sources, classes = self._arrow, self._sources, result.get("classes")
        columns = {name: records[name] for name in _RECORD.names or () if has_positions or name != "position"}
        columns["file"] = self._names(records["file"])
        for name in ("label", "prediction") if classes else ():
            columns[name] = arrow.array(classes).take(records[name])
        for name in ("label", "prediction") if result.get("spans") else ():
            columns[name] = arrow.FixedSizeListArray.from_arrays(span_of(records[name]).ravel(), 2)
        for name in ("confidence", "loss") if result["loss"] is None else ():  # A model's margins give neither.
            columns[name] = arrow.nulls(len(records), arrow.float64())
        if labels := result.get("per_label"):
            columns["position_name"] = arrow.array(each["name"] for each in labels).take(records["position"])
        if all(source.images for source in sources):
            places = zip(records["file"].tolist(), records["row"].tolist(), strict=True)
            columns["image"] = arrow.array(_in_utf8(sources[file].images[row]) for file, row in places)
        return arrow.table(columns)


def _in_utf8(name: str) -> str:
    """A file's name may be any bytes."""
    return name.encode(errors="backslashreplace").decode()


SAVED: dict[str, type[Saved]] = {each.kind: each for each in (SavedLosses, SavedPredictions)}
