"""Checkpoints of format 1: their conversion to format 2, and the ways in which their figures may have been wrong."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from onnxce.checks.padding import UNPADDED
from onnxce.configuration import LOSS_KEYS
from onnxce.data.corpus import texts_of
from onnxce.data.dataset import Dataset
from onnxce.data.infer.text import is_delimited
from onnxce.evaluation.fingerprint import SCORING, digest
from onnxce.evaluation.job import State, Task
from onnxce.evaluation.opening import primary_first
from onnxce.evaluation.options import Options
from onnxce.findings import Finding
from onnxce.models.model import Model
from onnxce.models.scores import OWN_LABEL
from onnxce.weights import suit_float16

# The metrics that came later than the format, and their keys, which are null if a checkpoint lacks them.
_LATER_METRICS = {
    "auroc": [],
    "confusion": [],
    "per_label": ["macro_f1", "mean_iou"],
    "intervals": ["unit", "units", "loss_standard_error", "loss_standard_error_by_unit"],
    "accuracy_change": ["accuracy_change", "turned_right", "turned_wrong"],
}
_PIECE_BYTES = 2**20


class Migration:
    """Most checkpoints of format 1 record neither how they scored nor any check: they `lack_checks`."""

    def __init__(self, rows: Path, stored: Mapping[str, Any], models: Sequence[Model], data: Dataset, options: Options):
        self._rows, self._stored, self._models, self._data, self._options = rows, stored, models, data, options
        self.lacks_checks = "checks" not in stored["state"]
        self._is_first_release = "rows_crc32" not in stored

    def to_format_2(self, ours: Mapping[str, Any]) -> dict[str, Any]:
        """`ours` is the job's fingerprint, which stands in for what format 1 did not record."""
        fingerprint, state = self._stored["fingerprint"], self._stored["state"]
        # Its warnings are dropped, since the checks run again. Only the baseline's infinite loss could escape them.
        infinite = state.get("findings", {}).get("baseline_loss")
        findings = [Finding("infinite_loss", "warning", infinite, 0)._asdict()] if infinite else []
        checks = state.get("checks", {"findings": findings, "coverage": {}, "extremes": {}})
        models = list(map(_model, [state, *state.get("other models", ())]))
        has_baseline = fingerprint["baseline"] != digest([])
        if len(models) > 1:  # The baseline came last.
            models.insert(0, models.pop())
        elif has_baseline:
            models.insert(0, _baseline_of(models[0]))
        for index, model in enumerate(models):
            model["coverage"] = checks["coverage"].get(str(index), {})
        unknown = {name: list(keys) for name, keys in _LATER_METRICS.items()}
        if has_baseline:
            unknown["intervals"] += ["loss_change_interval", "accuracy_change_interval"]
        size, checksum = state.get("predictions", (0, 0))
        rows = {"size": 8 * state["row_count"], "crc32": self._checksum_of_rows(), "shape": state["row_shape"]}
        converted = {
            "batch_size": fingerprint["batch_size"],
            "shard_size": fingerprint["shard size"],
            "shards": state["shards"],
            "saved": {"rows": rows, "predictions": {"size": size, "crc32": checksum}},
            "unknown": unknown,
            "models": models,
            "findings": checks["findings"],
            "extremes": checks["extremes"],
        }
        return {"fingerprint": self._fingerprint(fingerprint, ours, has_baseline), "state": converted}

    def _fingerprint(self, old: Mapping[str, Any], ours: Mapping[str, Any], has_baseline: bool) -> dict[str, Any]:
        new = {key: old[key] for key in (*ours, *LOSS_KEYS, "classes", "tokens") if key in old}
        new["baseline"] = old["baseline"] if has_baseline else None
        new["candidates"] = old.get("candidates") and old["candidates"][:-1]
        new["save_predictions"] = bool(old.get("save_predictions"))
        if isinstance(ours["target"], str) and old.get("target is built in", True):
            new["target"] = old["target"]["name"]
        unrecorded = [key for key in (SCORING, "pad token") if key in ours and key not in old]
        if ours["tokenizer"] == digest([]):  # It had one wherever it took a pad token from it.
            unrecorded.append("tokenizer")
        assets = self._data.assets
        is_vocabulary = any(file.endswith(("vocab.txt", "vocab.json")) for file in assets.used.files)
        if is_vocabulary and assets.tokenizer.backend.truncation_side == "right":
            unrecorded.append("tokenizer setting")  # It had transformers load those too.
        if old.get("soft_label"):  # It never had an effect there.
            unrecorded.append("ignore_index")
        if (
            "classes" in ours
            and "classes" not in old
            and not any(each.labels.needs_classes for each in self._data.spec.tables)
        ):
            unrecorded.append("classes")  # They come from where it did not look, and no label rests on them.
        primary = primary_first(self._models)[0]
        if primary.is_classical and primary.input_kind == old["input_kind"] == "probs":  # It had the kind found.
            unrecorded.append("input_kind")
        return new | {key: ours[key] for key in unrecorded}

    def _checksum_of_rows(self) -> int | None:
        """The first release kept none, so its rows must at least add up to its total."""
        state, file = self._stored["state"], self._rows
        if not (self._is_first_release and state["row_count"] and file.is_file()):
            return self._stored.get("rows_crc32", 0)  # type: ignore[no-any-return]
        checksum, total, size = 0, 0.0, 8 * min(state["row_count"], file.stat().st_size // 8)
        with file.open("rb") as stream, np.errstate(all="ignore"):
            for start in range(0, size, _PIECE_BYTES):
                piece = stream.read(min(_PIECE_BYTES, size - start))
                checksum, total = zlib.crc32(piece, checksum), total + np.frombuffer(piece, "<f8").sum()
        return checksum if math.isclose(total, state["totals"]["sums"]["loss"], rel_tol=1e-11) else None

    def faults(self, changed: Sequence[str]) -> Iterator[str]:
        """How it scored these models, where that was wrong. `changed` are the differences that no flag undoes."""
        if not self.lacks_checks:
            return
        for model in primary_first(self._models):
            was_settled = model.is_classical and not self._is_first_release and not model.loss.binary
            if model.input_kind != model.loss.input_kind and not (model.activation or was_settled):
                yield f"it took {model.name}'s {model.input_kind} as logits"
            if model.factor is not None:
                yield f"it took {model.name}'s raw scores as logits"
            if model.displaced is not None:
                yield f"it scored {model.displaced!r}, which {model.name}'s own loss does not read"
            if model.feeder.quantised:
                yield f"it did not quantise the data of {model.feeder.quantised[0]!r}"
            if self._is_first_release:
                yield from self._faults_of_first_release(model)
        if any(self._texts_that_spaces_change()):
            yield "it dropped the spaces around the texts of a CSV file"
        if changed:
            yield f"it read the data with another {', '.join(changed)}"

    def _texts_that_spaces_change(self) -> Iterator[str]:
        data = self._data
        for source, spec in zip(data.sources, data.spec.tables, strict=False):
            for name in spec.inputs.text if is_delimited(Path(source.name)) else ():
                encode, column = data.assets.tokenizer.encode, data.tables.open(Path(source.name)).column(name)
                yield from (
                    text for text in texts_of(column) if text != text.strip() and encode(text) != encode(text.strip())
                )

    def _faults_of_first_release(self, model: Model) -> Iterator[str]:
        if model.signature.batch_axes:
            yield f"it took axis 0 for {model.name}'s batch"
        if model.activation and (model.has_float16 or not self._options.is_on_cpu):  # Else it is as good as logits.
            yield f"it scored the result of {model.name}'s own {model.activation}, which float16 and devices spoil"
        is_narrow = self._options.providers[0].target.precision == "float16"
        if is_narrow and isinstance(model.loss.weight, tuple) and not suit_float16(model.loss.weight):
            yield "it lost class weights this far from 1 in float16"

    def miscount(self, state: State) -> str | None:
        """It did not record its pad token, so the labels of tokens are counted again."""
        data = self._data
        if not any(table.labels.are_per_token for table in data.spec.tables):
            return None
        shards = islice(data.shards(state.shard_size), state.shards)
        batches = (batch for shard in shards for batch in shard.batches(state.batch_size, data.tables))
        count = sum(int(batch.valid.sum()) for batch in batches)
        if count == state.total("count"):
            return None
        counted = f"it counts {state.total('count'):,.0f} labels where there are {count:,}"
        return f"it took other tokens for padding, so {counted}"

    def widened(self, tasks: Iterable[Task]) -> Iterator[Task]:
        """It recorded no extremes, so all of its data is read for them where padding or a device could matter.

        Any row may show that a model's own label is not its top score, and models that have one are quick.
        """
        may_pad = any(table.padding.inputs or table.inputs.roles for table in self._data.spec.tables)
        for task in tasks:
            if any(model.own_label for model in self._models):
                task = task._replace(checked=task.shard.examples)
            yield task._replace(is_scanned=may_pad or not self._options.is_on_cpu)

    @staticmethod
    def spoilers(findings: Iterable[Finding]) -> list[Finding]:
        """The notes that say that a batch was put right, as it did not do."""
        return [each._replace(severity="wrong") for each in findings if each.code in (OWN_LABEL, UNPADDED)]


def _model(stored: Mapping[str, Any]) -> dict[str, Any]:
    sums = {"weight" if name == "share" else name: value for name, value in stored["totals"]["sums"].items()}
    if "unit_moments" not in sums and {"loss_loss", "weight"} <= sums.keys() and sums["count"] == sums["examples"]:
        sums |= _moments_of_positions(sums)
    return {"sums": sums, "rankings": stored["totals"]["extremes"], "run_info": stored["conditions"]}


def _baseline_of(model: Mapping[str, Any]) -> dict[str, Any]:
    """An evaluation kept its baseline's totals among its model's."""
    own = {"loss": "baseline_loss", "unit_mass": "baseline_unit_mass", "decisive": "count"}
    names = {name: name for name in ("weight", "count", "examples", "beyond_unit")} | own
    sums = {name: model["sums"][old] for name, old in names.items() if old in model["sums"]}
    return {"sums": sums, "rankings": {"worst_rows": []}, "run_info": {}}


def _moments_of_positions(sums: Mapping[str, float]) -> dict[str, Any]:
    """The state of `Intervals`, from sums over positions that are each an example. Changes then have no interval."""
    count, weight, loss = sums["count"], sums["weight"], sums["loss"]
    size = 6 if "baseline_loss" in sums else 4
    moments, rows = np.full((size, size), math.nan), [0, 1, 2, -1]
    moments[np.ix_(rows, rows)] = [
        [count, weight, loss, count],
        [weight, sums["share_share"], sums["loss_share"], weight],
        [loss, sums["loss_share"], sums["loss_loss"], loss],
        [count, weight, loss, count],
    ]
    return {"unit_lead": 0.0, "unit_tail": [0.0] * (size - 1), "unit_moments": moments.tolist()}
