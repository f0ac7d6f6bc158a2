"""F1, IoU, the confusion matrix and AUROC, against scikit-learn; and how they are shown and saved."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import onnxce
from onnxce import Loss
from onnxce.metrics import confusion
from tests.classifiers import (
    SPECIES,
    WEIGHTS,
    X,
    Y,
    csv_lines,
    id2label,
    linear,
    losses,
    write_lines,
)
from tests.support import assert_close, log_softmax, require
from tests.tiny_models import identity, language_model, save

RANDOM = np.random.default_rng(0)


@pytest.fixture
def sklearn():
    return pytest.importorskip("sklearn.metrics")


def noisy(rows, classes):
    logits = RANDOM.normal(0, 3, (rows, classes)).astype("f4")
    return logits, (logits + RANDOM.gumbel(size=logits.shape)).argmax(1)


@pytest.mark.parametrize("size", [7, 500])
def test_f1_iou_and_the_matrix(sklearn, size):
    logits, label = noisy(500, 6)
    logits[:, 5], label = -99, np.where(label >= 4, -100, label)  # One class is only predicted, and one is absent.
    result = onnxce.evaluate(identity(["n", 6]), (logits, label), batch_size=size)
    pair = label[label >= 0], logits.argmax(1)[label >= 0]
    assert_close(result.macro_f1, sklearn.f1_score(*pair, average="macro"))
    assert_close(result.mean_iou, sklearn.jaccard_score(*pair, average="macro"))
    assert result.confusion == sklearn.confusion_matrix(*pair, labels=range(6)).tolist()
    assert result.auroc is result.classes is None


def test_many_classes_keep_only_their_largest_mistakes(sklearn, monkeypatch):
    (logits, label), names = noisy(9000, 60), [f"c{number}" for number in range(60)]
    result = onnxce.evaluate(identity(["n", 60]), (logits, label), classes=names, batch_size=99)
    matrix = sklearn.confusion_matrix(label, logits.argmax(1)) * (1 - np.eye(60, dtype=int))
    assert [cell["count"] for cell in result.confusion] == sorted(matrix.ravel())[::-1][:100]
    for cell in result.confusion:
        assert matrix[cell["label"], cell["prediction"]] == cell["count"] and cell["label_name"] == names[cell["label"]]
    monkeypatch.setattr(confusion, "MAX_CELLS", 500)
    assert onnxce.evaluate(identity(["n", 60]), (logits, label), batch_size=99).confusion is None


SCORES = {
    "ordinary": lambda z: z,
    "ties": np.round,
    "certain": lambda z: 40 + 30 * z,
    "close together": lambda z: 100 + z / 100,
    "tiny": lambda z: z * 1e-20,
}


@pytest.mark.parametrize("rows", [300, 300_000])
@pytest.mark.parametrize("spread", SCORES.values(), ids=SCORES)
def test_auroc(sklearn, spread, rows):
    label = (RANDOM.random(rows) < 0.3).astype(int)
    z = spread(label + RANDOM.normal(size=rows)).astype("f4")
    one = onnxce.evaluate(identity(["n"]), (z, label), Loss(binary=True), check=False)
    two = onnxce.evaluate(identity(["n", "c"]), (np.c_[-z, z], label), check=False, batch_size=rows // 7)
    for result in (one, two):
        assert result.auroc == pytest.approx(sklearn.roc_auc_score(label, z), abs=1e-4 if rows > 300 else 1e-12)


def test_auroc_of_probabilities_of_one_class_and_beyond_its_levels(sklearn, monkeypatch):
    logits, label = noisy(2000, 2)
    probs = np.exp(log_softmax(logits * 9)).astype("f4").clip(1e-30)
    result = onnxce.evaluate(identity(["n", 2]), (probs, label), Loss("probs"))
    assert_close(result.auroc, sklearn.roc_auc_score(label, probs[:, 1]))
    assert onnxce.evaluate(identity(["n", 2]), (logits[:9], np.ones(9))).auroc is None
    monkeypatch.setattr(confusion, "MAX_LEVELS", 8)
    with pytest.warns(onnxce.OnnxceWarning, match="auroc is certain only to"):
        assert (
            len({onnxce.evaluate(identity(["n", 2]), (logits, label), batch_size=size).auroc for size in (5, 999)}) == 1
        )


def test_auroc_on_qnn(sklearn):
    require("qnn")
    logits, label = noisy(512, 2)
    result = onnxce.evaluate(linear(weights=np.eye(2, dtype="f4")), (logits, label), provider="qnn")
    assert result.auroc == pytest.approx(sklearn.roc_auc_score(label, logits[:, 1] - logits[:, 0]), abs=1e-3)


def test_many_labels_at_once(sklearn, cli):
    logits = X @ WEIGHTS
    np.savez("d.npz", X=X, label=(label := (logits + RANDOM.normal(size=logits.shape) > 1).astype(int)))
    arguments = ["eval", linear("m.onnx", id2label=id2label(SPECIES)), "d.npz", "--binary"]
    result = cli(*arguments, "--json").json
    assert_close(result["macro_f1"], sklearn.f1_score(label, logits > 0, average="macro"))
    assert_close(result["mean_iou"], sklearn.jaccard_score(label, logits > 0, average="macro"))
    assert_close(result["auroc"], sklearn.roc_auc_score(label, logits, average="micro"))
    assert [each["name"] for each in result["per_label"]] == SPECIES
    assert "pooled" in (table := cli(*arguments).out) and "versicolor" in table
    assert cli(*arguments, "--classes", "a,b").refused("3 names")


def test_tables_have_names_and_no_top_5_of_few_classes(cli):
    names = ["<b>[red]", "two\x1b[31m", "three"]
    np.savez("d.npz", X=X, label=Y)
    arguments = ["eval", linear("m.onnx", id2label=id2label(names)), "d.npz"]
    table, page = cli(*arguments, "--report", "page.html").out, Path("page.html").read_text(encoding="utf-8")
    assert table.count("<b>[red]") == 3 and "\x1b" not in table and "<b>" not in page and "&lt;b&gt;[red]" in page
    assert "top-5" not in table + page and "top-2" in cli(*arguments, "--top-k", 2).out
    assert cli(*arguments, "--json").json["top_k_accuracy"] == 1


def test_saved_predictions(cli):
    arguments = ["eval", linear("m.onnx", id2label=id2label(SPECIES)), write_lines("d.csv", csv_lines())]
    assert cli(*arguments, "--save-predictions", "p.parquet", "--ignore-index", 1, "--batch-size", 4).status == 0
    saved, rows = pq.read_table("p.parquet").to_pydict(), np.flatnonzero(Y != 1)
    logits = (X @ WEIGHTS)[rows]
    assert list(saved) == ["file", "row", "label", "prediction", "confidence", "loss"] and saved["row"] == rows.tolist()
    assert [saved["label"], saved["prediction"]] == np.array(SPECIES)[[Y[rows], logits.argmax(1)]].tolist()
    assert_close(saved["confidence"], np.exp(log_softmax(logits)).max(1))
    assert_close(saved["loss"], losses(logits, Y[rows]))
    assert cli(*arguments, "--save-predictions", "p.csv").refused(".parquet")
    assert cli(
        "eval",
        "m.onnx",
        "p.parquet",
        "--label",
        "label",
        "--column",
        "row,confidence,loss,prediction",
        "--save-predictions",
        "p.parquet",
    ).refused("same file")


def test_saved_predictions_of_tokens(cli):
    np.save("ids.npy", ids := RANDOM.integers(0, 300, 50))
    model = save(language_model(), Path("lm.onnx"))
    cli("perplexity", model, "ids.npy", "--context", 16, "--save-predictions", "p.parquet", "--save-rows", "rows.npy")
    saved = pq.read_table("p.parquet").to_pydict()
    assert (saved["position"], saved["label"]) == (list(range(1, 50)), ids[1:].tolist())
    assert saved["loss"] == np.load("rows.npy").tolist()


def test_an_interrupted_run_gives_the_same_figures_and_predictions(cli):
    def interrupt(done, _):
        if done > 30:
            raise KeyboardInterrupt

    model, data = (
        linear("m.onnx", WEIGHTS[:, :2]),
        write_lines("d.csv", csv_lines((X @ WEIGHTS)[:, :2].argmax(1) | (Y == 2))),
    )
    whole = onnxce.evaluate(model, data, batch_size=2, save_predictions="whole.parquet")
    options = {"batch_size": 2, "save_predictions": "p.parquet", "checkpoint": "state"}
    with pytest.raises(KeyboardInterrupt):
        onnxce.evaluate(model, data, progress=interrupt, **options)
    resumed = onnxce.evaluate(model, data, workers=2, **options)
    assert 0 < resumed.resumed_rows < 90 and pq.read_table("p.parquet") == pq.read_table("whole.parquet")
    assert all(resumed[key] == whole[key] is not None for key in ("loss", "macro_f1", "confusion", "auroc"))
    with pytest.raises(onnxce.InputError, match="another save_predictions"):
        onnxce.evaluate(model, data, checkpoint="state")
    Path("state.onnxce-predictions").write_bytes(bytes(10_000))
    with pytest.raises(onnxce.InputError, match="damaged"):
        onnxce.evaluate(model, data, **options)


@pytest.mark.parametrize("width", [3, None])
def test_macro_f1_counts_a_label_that_never_occurs(sklearn, width):
    z = RANDOM.normal(size=(80, 3)).astype("f4") - np.float32([0, 0, 50])
    yes = (z + RANDOM.normal(size=z.shape) > 0).astype(int)
    result = onnxce.evaluate(identity(["n", 3], declared=["n", width]), (z, yes), Loss(binary=True))
    scores = (each(yes, z > 0, average="macro", zero_division=0) for each in (sklearn.f1_score, sklearn.jaccard_score))
    assert [result.macro_f1, result.mean_iou] == pytest.approx(list(scores))
