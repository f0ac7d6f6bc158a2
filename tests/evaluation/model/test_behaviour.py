"""The checks that run the model: each warns of its mistake and names the remedy, and a sound job gets no warning."""

import numpy as np
import pytest

import onnxce
from onnxce.runtime.engine import Engine
from tests.classifiers import WEIGHTS, X, Y, linear
from tests.support import DIGITS
from tests.tiny_models import build, identity, node, tensor

pytestmark = pytest.mark.filterwarnings("ignore::onnxce.OnnxceWarning")


def before_the_head(nodes, batch="n", **weights):
    inputs, outputs = [tensor("X", "f4", [batch, 4])], [tensor("logits", "f4", [batch, 3])]
    return build([*nodes, node("MatMul", "h w", "logits")], inputs, outputs, {"w": WEIGHTS, **weights})


ONES, ZEROS = np.ones(4, "f4"), np.zeros(4, "f4")
CENTRED = [node("ReduceMean", "X", "mean", axes=[0]), node("Sub", "X mean", "h")]
UNSOUND = {
    "batch norm": (
        before_the_head([node("BatchNormalization", "X a b b a", "h m v", training_mode=1)], a=ONES, b=ZEROS),
        "model.eval()",
    ),
    "spelt out": (before_the_head(CENTRED), "model.eval()"),
    "with a fixed batch": (before_the_head(CENTRED, batch=16), "model.eval()"),
    "dropout": (before_the_head([node("Dropout", "X p on", "h", seed=1)], p=np.float32(0.5), on=True), "model.eval()"),
    "quantised per batch": (
        before_the_head([node("DynamicQuantizeLinear", "X", "q s z"), node("DequantizeLinear", "q s z", "h")]),
        "quantised anew for each batch",
    ),
}


@pytest.mark.parametrize(("model", "remedy"), UNSOUND.values(), ids=UNSOUND)
def test_an_example_that_scores_otherwise_alone(model, remedy):
    (warning,) = onnxce.evaluate(model, (X, Y)).warnings
    assert warning.startswith("the model") and remedy in warning
    (warning,) = onnxce.evaluate(linear(), (X, Y), baseline=model).warnings
    assert warning.startswith("the baseline") and remedy in warning
    assert onnxce.evaluate(model, (X, Y), check=False).warnings == []


def test_batches_of_one_mend_quantisation_but_not_training_mode():
    warned = {
        name
        for name, (model, _) in UNSOUND.items()
        if name != "with a fixed batch" and onnxce.evaluate(model, (X, Y), batch_size=1).warnings
    }
    assert warned == UNSOUND.keys() - {"quantised per batch", "with a fixed batch"}


def test_a_batch_on_an_axis_that_nothing_names():
    nodes, x = [node("ReduceSum", "x zero", "logits", keepdims=0)], np.random.default_rng(0).normal(size=(8, 8, 3))
    model = build(nodes, [tensor("x", "f4", [None, None, 3])], [tensor("logits", "f4", [None, 3])], {"zero": [0]})
    (warning,) = onnxce.evaluate(model, (x, x.sum(1).argmax(1))).warnings
    assert "--batch-axis" in warning
    result = onnxce.evaluate(model, (x, x.sum(0).argmax(1)), batch_axis=1)
    assert (result.accuracy, result.warnings) == (1, [])


@pytest.mark.parametrize("offset", [1, -1])
def test_labels_that_are_off_by_one(offset):
    logits = np.random.default_rng(0).normal(size=(60, 12)).astype("f4")
    logits[:, [0, -1]] = -9
    data = logits, logits.argmax(1) - offset
    (warning,) = onnxce.evaluate(identity(["n", 12]), data).warnings
    assert warning.endswith(f"use --label-offset {offset}") and "100.0%" in warning
    assert onnxce.evaluate(identity(["n", 12]), data, label_offset=offset).warnings == []


def test_accuracy_that_is_no_better_than_chance():
    for data in ((X, np.roll(Y, 1)), (X[:30], ((X[:30] @ WEIGHTS).argmax(1) + 1) % 3), (X, np.array([2, 0, 1])[Y])):
        (warning,) = onnxce.evaluate(linear(), data).warnings
        assert "no better than chance" in warning and "--classes" in warning


@pytest.mark.parametrize(("share", "signal", "rows"), [(0.02, 1.5, 5000), (0.5, 0.3, 2000), (1, 2, 200), (0.5, 2, 12)])
def test_weak_models_rare_classes_and_few_rows_are_sound(share, signal, rows):
    random = np.random.default_rng(0)
    label = (random.random(rows) < share).astype(int)
    score = signal * (2 * label - 1) + random.normal(size=rows) - 3 * (share < 0.1)
    assert onnxce.evaluate(identity(["n", 2]), (np.c_[-score, score], label)).warnings == []


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_pixels_that_were_not_scaled(dtype):
    random = np.random.default_rng(0)
    weights, pixels = random.normal(size=(48, 5)).astype("f4"), random.integers(0, 256, (100, 48)).astype(dtype)
    weights -= weights.mean(0)
    label = (pixels / 255 @ weights + random.gumbel(size=(100, 5))).argmax(1)
    (warning,) = onnxce.evaluate(linear(weights=weights), (pixels, label)).warnings
    assert "integer pixels" in warning and "255" in warning and "--preprocessor" in warning
    assert onnxce.evaluate(linear(weights=weights), (pixels / 255, label)).warnings == []
    assert onnxce.evaluate(linear(weights=weights / 255), (pixels, label)).warnings == []


def test_the_trials_of_a_sound_model_cost_four_examples(monkeypatch):
    examples, run = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda *call: examples.append(len(call[2]["pixels"])) or run(*call))
    assert onnxce.evaluate(DIGITS / "model.onnx", DIGITS / "test.npz", batch_size=10).warnings == []
    assert sum(examples) == 360 + 4
