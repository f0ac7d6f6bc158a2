"""What holds for every metric, and for one that is added."""

from dataclasses import dataclass

import numpy as np
import pytest

import onnxce
from onnxce.evaluation import evaluate as evaluation
from onnxce.metrics.metric import Metric, total
from onnxce.models.measurements import rank
from tests.support import assert_close
from tests.tiny_models import classifier, identity, save

SCORES, LABEL = np.random.default_rng(0).normal(0, 2, (100, 5)).astype("f4"), np.arange(100) % 5


@dataclass
class ReciprocalRank(Metric):
    name, needs = "reciprocal_rank", (rank,)
    reciprocal_ranks: float = total()
    count: float = total()

    def update(self, scored):
        self.reciprocal_ranks += (1 / (1 + scored.of(rank))).sum(dtype=float)
        self.count += scored.count

    def compute(self):
        return {self.name: self.reciprocal_ranks / self.count}


def test_a_new_metric_is_one_class_and_older_checkpoints_leave_it_out(tmp_path, monkeypatch):
    np.savez(tmp_path / "data.npz", x=SCORES, label=LABEL)
    model, usual = save(identity(["n", 5]), tmp_path / "m.onnx"), evaluation._metrics

    def evaluate(checkpoint):
        return onnxce.evaluate(model, tmp_path / "data.npz", batch_size=3, checkpoint=tmp_path / checkpoint)

    evaluate("old")
    monkeypatch.setattr(evaluation, "_metrics", lambda *job: [*usual(*job), ReciprocalRank()])
    want = (1 / (SCORES[np.arange(100), LABEL, None] <= SCORES).sum(1)).mean()
    assert_close(evaluate("new").reciprocal_rank, want)
    assert_close(evaluate("new").reciprocal_rank, want)
    with pytest.warns(onnxce.OnnxceWarning, match="left out.*reciprocal_rank"):
        assert "reciprocal_rank" not in evaluate("old")


def test_batches_in_which_nothing_counts_change_no_figure():
    x, label = np.random.default_rng(0).normal(size=(12, 6)), np.r_[[-100] * 4, 0, 1, 2, 3, [-100] * 4]
    whole, counted = (
        onnxce.evaluate(classifier(), (x[rows], label[rows]), baseline=classifier(seed=1), batch_size=4)
        for rows in (slice(None), slice(4, 8))
    )
    for key in whole.keys() - {"seconds", "rows_per_second", "worst_rows", "disagreements"}:
        assert whole[key] == counted[key], key
    assert [each["row"] - 4 for each in whole.worst_rows] == [each["row"] for each in counted.worst_rows]
