"""Probabilities, margins and a model's own answers, which no last node gives away."""

from pathlib import Path

import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest

import onnxce
from onnxce import Loss
from tests.classifiers import WEIGHTS, X, Y, assert_figures, losses
from tests.support import assert_close, codes, log_softmax
from tests.tiny_models import build, node, tensor

pytestmark = pytest.mark.filterwarnings("ignore::onnxce.OnnxceNote")

X32, LOGITS, TWO = X.astype("f4"), X @ WEIGHTS, np.minimum(Y, 1)


def after_the_head(*nodes, outputs=(), **weights):
    ports = [tensor("X", "f4", ["n", 4])], [tensor("out", "f4", ["n", None]), *outputs]
    return build([node("MatMul", "X w", "z"), *nodes], *ports, {"w": WEIGHTS, **weights})


def ensemble(activation):
    members = node(activation, "z", "p"), node("Add", "z z", "sharp"), node(activation, "sharp", "q")
    return after_the_head(*members, node("Mean", "p q", "out"))


P = np.exp(log_softmax(LOGITS))
PROBABILITIES = {
    "ensemble": (ensemble("Softmax"), (P + np.exp(log_softmax(2 * LOGITS))) / 2),
    "spelt out": (
        after_the_head(node("Exp", "z", "e"), node("ReduceSum", "e one", "s"), node("Div", "e s", "out"), one=[1]),
        P,
    ),
    "classes merged": (
        after_the_head(node("Softmax", "z", "p"), node("MatMul", "p m", "out"), m=np.eye(3, dtype="f4")),
        P,
    ),
}


@pytest.mark.parametrize(("model", "probabilities"), PROBABILITIES.values(), ids=PROBABILITIES)
def test_eval_and_attach_score_probabilities_as_such(model, probabilities):
    result = onnxce.evaluate(model, (X, Y), strict=True)
    assert_figures(result, np.log(probabilities), Y)
    assert_close(onnxce.Session(onnxce.attach(model)).run(X=X32, label=Y)["loss"], result.loss)


def test_scores_that_are_divided_by_their_sum():
    model, x = (
        after_the_head(node("ReduceSum", "z one", "s"), node("Div", "z s", "out"), one=[1], w=abs(WEIGHTS)),
        abs(X32) + 1,
    )
    want = losses(np.log(x @ abs(WEIGHTS)), Y).mean()
    assert_close(onnxce.Session(onnxce.attach(model)).run(X=x, label=Y)["loss"], want)


def test_percentages_are_not_taken_as_logits():
    model = after_the_head(node("Softmax", "z", "p"), node("Mul", "p k", "out"), k=np.float32(100))
    with pytest.raises(onnxce.InputError, match=r"sums to 100.*--logits"):
        onnxce.evaluate(model, (X, Y))
    assert_figures(onnxce.evaluate(model, (X, Y), logits="z"), LOGITS, Y)


def test_eval_and_attach_take_no_second_sigmoid():
    yes, p = (LOGITS > 1).astype(int), (1 / (1 + np.exp(-LOGITS)) + 1 / (1 + np.exp(-2 * LOGITS))) / 2
    want, model = -np.log(np.where(yes, p, 1 - p)).mean(), ensemble("Sigmoid")
    assert_close(onnxce.evaluate(model, (X, yes), Loss(binary=True)).loss, want)
    assert_close(onnxce.Session(onnxce.attach(model, Loss(binary=True))).run(X=X32, label=yes)["loss"], want)


def test_logits_of_a_linear_layer_that_lie_from_0_to_1_are_logits():
    model = after_the_head(
        node("Mul", "z small", "s"), node("Add", "s half", "out"), small=np.float32(0.01), half=np.float32(0.5)
    )
    yes = (LOGITS > 0).astype(int)
    want = onnxce.reference(Loss(binary=True), LOGITS / 100 + 0.5, yes)["loss"]
    assert_close(onnxce.evaluate(model, (X, yes), Loss(binary=True)).loss, want)


def test_a_label_output_with_a_threshold_of_its_own():
    nodes = node("Softmax", "z", "out"), node("Gather", "out one", "p", axis=1), node("Greater", "p cut", "yes")
    weights = {"w": WEIGHTS[:, :2].copy(), "one": np.int64(1), "cut": np.float32(0.9999)}
    model = after_the_head(
        *nodes, node("Cast", "yes", "label", to=7), outputs=[tensor("label", "i8", ["n"])], **weights
    )
    p = np.exp(log_softmax(LOGITS[:, :2]))
    answers = (p[:, 1] > 0.9999).astype(int)
    result = onnxce.evaluate(model, (X, TWO), top_k=1)
    assert result.accuracy == result.top_k_accuracy == (answers == TWO).mean() != (p.argmax(1) == TWO).mean()
    assert_close(result.loss, losses(LOGITS[:, :2], TWO).mean())
    assert_close(
        sum(each["count"] * each["confidence"] for each in result.reliability), p[np.arange(90), answers].sum()
    )


def test_a_label_output_that_only_names_the_top_class_otherwise():
    nodes = node("Relu", "z", "out"), node("ArgMax", "out", "top", axis=1, keepdims=0), node("Add", "top one", "label")
    model = after_the_head(*nodes, outputs=[tensor("label", "i8", ["n"])], one=np.int64(1))
    assert_figures(onnxce.evaluate(model, (X, Y)), np.maximum(LOGITS, 0), Y)


@pytest.fixture
def converted():
    """Fits one of scikit-learn's estimators, and gives it with its export."""
    to_onnx = pytest.importorskip("skl2onnx").to_onnx
    estimators = dict(pytest.importorskip("sklearn.utils").all_estimators("classifier"))

    def convert(name, label, options=None, **settings):
        estimator = estimators[name](**settings).fit(X32, label)
        model = to_onnx(estimator, X32[:1], options=options)
        for each in (each for each in model.opset_import if not each.domain and each.version == 9):
            each.version = 11  # As `attach` needs. Their casts are the same in both.
        return estimator, model

    return convert


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["SVC", "LinearSVC", "RidgeClassifier", "SGDClassifier"])
@pytest.mark.parametrize("label", [TWO, Y, 4 * TWO + 3], ids=["two", "three", "by value"])
def test_margins_give_the_estimators_accuracy_and_no_loss(converted, name, label):
    from sklearn.metrics import roc_auc_score

    estimator, model = converted(name, label, random_state=0)
    result = onnxce.evaluate(model, (X32, label), strict=True)
    assert result.accuracy == estimator.score(X32, label) and "margins" in codes(result, "note")
    assert (
        result.loss is result.calibration_error is result.per_class[0]["loss"] is result.worst_rows[0]["loss"] is None
    )
    if label is not Y:
        assert result.auroc == pytest.approx(roc_auc_score(label, estimator.decision_function(X32)))
    with pytest.raises(onnxce.InputError, match="margins"):
        onnxce.attach(model, loss_only=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["GradientBoostingClassifier", "RandomForestClassifier", "GaussianNB", "MLPClassifier"]
)
@pytest.mark.parametrize("label", [TWO, 4 * TWO + 3, np.array(["a", "b", "c"])[Y]], ids=["two", "by value", "names"])
def test_estimators_that_have_probabilities(converted, name, label):
    from sklearn.metrics import log_loss

    estimator, model = converted(name, label)
    result = onnxce.evaluate(model, (X32, label))
    assert result.accuracy == estimator.score(X32, label)
    assert result.loss == pytest.approx(log_loss(label, estimator.predict_proba(X32)), rel=1e-3, abs=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_raw_scores_of_a_logistic_regression_give_its_log_loss(converted):
    estimator, model = converted("LogisticRegression", TWO, {"raw_scores": True})
    assert_figures(onnxce.evaluate(model, (X32, TWO)), estimator.predict_log_proba(X32), TWO)
    attached = onnxce.Session(onnxce.attach(model, loss_only=True))
    assert_close(attached.run(X=X32, label=TWO)["loss"], losses(estimator.predict_log_proba(X32), TWO).mean())


@pytest.mark.filterwarnings("ignore")
def test_every_output_copes_with_margins(converted, cli):
    for name in ("SVC", "LogisticRegression"):
        onnx.save(converted(name, Y)[1], f"{name}.onnx")
    np.savez("d.npz", X=X32, label=Y)
    assert cli("eval", "SVC.onnx", "d.npz", "--report", "a.html", "--save-predictions", "p.parquet").status == 0
    assert pq.read_table("p.parquet")["loss"].null_count == 90 and Path("a.html").exists()
    assert cli("eval", "SVC.onnx", "d.npz", "--save-rows", "rows.npy").refused("margins")
    for models in (["SVC.onnx", "LogisticRegression.onnx"], ["LogisticRegression.onnx", "SVC.onnx"]):
        job = "compare", *models, "--data", "d.npz", "--report", "b.html"
        assert cli(*job, "--max-accuracy-drop", "20%").status == 0
        assert "KL is missing" in cli(*job, "--max-kl", 9).out
        assert cli("eval", models[0], "d.npz", "--baseline", models[1], "--report", "c.html").status == 0
