"""From a batch's rows to totals."""

from dataclasses import dataclass

import numpy as np

from onnxce.dtypes import Array
from onnxce.evaluation.batches import Batch
from onnxce.evaluation.doubts import is_one
from onnxce.evaluation.totals import KEPT_EXTREMES, Record, Totals

CALIBRATION_BINS = 15
POSITION_BINS = 32
PASSAGE_TOKENS = 48
# KL is counted in bins half a percent wide, from 1e-9 to 1e4. Bin 0 is all that lies below.
KL_EDGES = np.geomspace(1e-9, 1e4, 6001)


@dataclass(frozen=True)
class Tally:
    """One batch's figures. `context` is the window's length for text, and None for other data."""

    batch: Batch
    file: int
    figures: dict[str, Array]
    baseline: dict[str, Array] | None
    classes: int
    context: int | None

    def add_to(self, totals: Totals) -> None:
        scored, row_loss = self.figures["scored"].ravel(), self._of("loss")
        loss, share, confidence = row_loss[scored], self._of("share")[scored], self._of("confidence")[scored]
        label, prediction = (self.figures[name][scored].astype(np.int64) for name in ("label", "prediction"))
        correct = label == prediction
        with np.errstate(invalid="ignore"):
            products = {"loss_loss": loss * loss, "loss_share": loss * share, "share_share": share * share}
        for name, values in {"loss": loss, "share": share, "correct": correct, **products}.items():
            totals.add(name, values.sum())
        # Logits that lie within 1 of each other, as probabilities do, cannot be surer than this.
        totals.add("decisive", (confidence > 1.02 * np.e / (np.e + self.classes - 1)).sum())
        totals.add("unit_mass", is_one(self._of("mass")[scored]).sum())
        totals.add("odd_labels", self.figures["odd_label"].sum())
        totals.add("count", len(loss))
        totals.add("examples", len(self.batch.label))
        totals.add("in_top_k", (self._of("in_top_k")[scored] > 0.5).sum())  # QNN returns 1 as 1.0000001.
        bins = np.clip(np.ceil(confidence * CALIBRATION_BINS).astype(np.int64) - 1, 0, CALIBRATION_BINS - 1)
        totals.add("calibration", _binned(bins, CALIBRATION_BINS, None, confidence, correct))
        totals.offer("worst_rows", self._worst_rows(row_loss))

        if self.context is None:
            predicted = _binned(prediction, self.classes, None)
            totals.add("per_class", [*_binned(label, self.classes, None, correct, loss, share), *predicted])
        else:
            position = np.nonzero(self.figures["scored"])[1] // position_bin_width(self.context)
            totals.add("by_position", _binned(position, POSITION_BINS, None, loss))
            totals.offer("hardest_passages", self._passages(row_loss))
        if self.baseline is not None:
            self._add_comparison(totals, self.baseline, scored)

    def _add_comparison(self, totals: Totals, baseline: dict[str, Array], scored: Array) -> None:
        kl = np.maximum(self._of("kl"), 0)  # Rounding can leave equal distributions just below zero.
        prediction = baseline["prediction"][scored]
        totals.add("kl", kl[scored].sum())
        totals.add("kl_bins", np.bincount(np.searchsorted(KL_EDGES, kl[scored]), minlength=len(KL_EDGES) + 1))
        totals.add("agreed", (prediction == self.figures["prediction"][scored]).sum())
        totals.add("baseline_correct", (prediction == self.figures["label"][scored]).sum())
        totals.add("baseline_loss", baseline["loss"][scored].astype(np.float64).sum())
        totals.add("baseline_unit_mass", is_one(baseline["mass"][scored]).sum())
        totals.offer("disagreements", self._worst_rows(kl))
        if self.context is not None:
            totals.offer("disagreeing_passages", self._passages(kl))

    def _of(self, name: str) -> Array:
        return self.figures[name].astype(np.float64)

    def _worst_rows(self, score: Array) -> list[Record]:
        scored = self.figures["scored"]
        candidates = np.flatnonzero(scored)
        if len(candidates) > KEPT_EXTREMES:
            least = np.partition(score[candidates], -KEPT_EXTREMES)[-KEPT_EXTREMES]
            candidates = candidates[score[candidates] >= least]
        records = []
        for index in candidates[np.argsort(-score[candidates], kind="stable")[:KEPT_EXTREMES]]:
            example, *position = map(int, np.unravel_index(index, scored.shape))
            record = self._place(example, position) | {"score": float(score[index])}
            record |= {name: self.figures[name][index].item() for name in ("loss", "label", "prediction", "confidence")}
            if self.baseline is not None:
                record["baseline_prediction"] = int(self.baseline["prediction"][index])
            records.append(record)
        return records

    def _passages(self, score: Array) -> list[Record]:
        """Runs of scored tokens, with their mean score. A short remainder joins the runs before it."""
        scored = self.figures["scored"]
        tokens, score = self.figures["label"].reshape(scored.shape), score.reshape(scored.shape)
        records = []
        for example in np.flatnonzero(scored.any(axis=1)):
            positions = np.flatnonzero(scored[example])
            for run in np.array_split(positions, max(len(positions) // PASSAGE_TOKENS, 1)):
                values = score[example, run]
                content = {
                    "score": float(values.mean()),
                    "tokens": tokens[example, run].tolist(),
                    "values": values.tolist(),
                }
                records.append(self._place(int(example), [int(run[0])]) | content)
        return records

    def _place(self, example: int, position: list[int]) -> Record:
        if self.batch.first_token is not None:
            position = [int(self.batch.first_token[example]) + position[0]]
        return {"file": self.file, "row": int(self.batch.rows[example]), "position": position}


def position_bin_width(context: int) -> int:
    return -(-context // POSITION_BINS)


def _binned(bins: Array, size: int, *weights: Array | None) -> list[Array]:
    return [np.bincount(bins, weight, size) for weight in weights]
