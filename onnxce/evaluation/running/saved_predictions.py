"""Each scored position's label, prediction, confidence and loss, or each document's totals, as one Parquet file."""

from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from onnxce.data.dataset import Source
from onnxce.dtypes import Array
from onnxce.errors import import_extra
from onnxce.evaluation.running.checkpoint import companions
from onnxce.evaluation.running.job import ShardResult
from onnxce.evaluation.running.spool import Spool
from onnxce.evaluation.running.state import State
from onnxce.files import replacing
from onnxce.models.measurements import prediction
from onnxce.models.scores import Scores
from onnxce.results import Result

# As they lie beside a checkpoint. The position is -1 where an example has only one.
_RECORD = np.dtype(
    {
        "names": ["file", "row", "position", "label", "prediction", "confidence", "loss"],
        "formats": ["<i4", "<i8", "<i8", "<i4", "<i4", "<f8", "<f8"],
    }
)
_GROUP_ROWS = 2**16


def predictions_of(scores: Scores, file: int) -> Array:
    records = np.empty(scores.count, _RECORD)
    examples, within = np.nonzero(scores.valid.reshape(len(scores.valid), -1))
    if scores.batch.first_token is not None:
        within = within + scores.batch.first_token[examples]
    positions = within if scores.valid.ndim > 1 else -1
    columns = file, scores.batch.rows[examples], positions, scores.label, scores.of(prediction)
    for name, values in zip(_RECORD.names or (), (*columns, scores.confidence, scores.loss), strict=True):
        records[name] = values
    return records


class SavedPredictions:
    def __init__(self, output: Path, checkpoint: Path | None, state: State, sources: Sequence[Source]) -> None:
        self._output, self._state, self._sources = output, state, sources
        self._arrow, self._parquet = (import_extra(name, "data") for name in ("pyarrow", "pyarrow.parquet"))
        size, checksum = state.predictions
        self.spool = Spool(output, checkpoint, checkpoint and companions(checkpoint).predictions, size)
        self.spool.require(self.spool.checksum == checksum)

    def append(self, shard: ShardResult) -> None:
        for records in shard.predictions:
            self.spool.append(records.tobytes())
        self._state.predictions = self.spool.size, self.spool.checksum

    def finish(self, result: Result) -> None:
        with replacing(self._output) as scratch:
            groups = (np.frombuffer(piece, _RECORD) for piece in self.spool.pieces(_GROUP_ROWS * _RECORD.itemsize))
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
        return self._arrow.table(
            columns | {name: self._arrow.array(each, mask=count == 0) for name, each in figures.items()}
        )

    def _names(self, files: Array) -> Any:
        return self._arrow.array([_in_utf8(source.name) for source in self._sources]).take(files)

    def _table(self, records: Array, has_positions: bool, result: Result) -> Any:
        arrow, sources, classes = self._arrow, self._sources, result.get("classes")
        columns = {name: records[name] for name in _RECORD.names or () if has_positions or name != "position"}
        columns["file"] = self._names(records["file"])
        for name in ("label", "prediction") if classes else ():
            columns[name] = arrow.array(classes).take(records[name])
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
