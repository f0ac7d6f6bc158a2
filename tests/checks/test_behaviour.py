"""The checks that run the model: each stops at its mistake and names the remedy, and a sound job goes on."""

import numpy as np
import pytest

import onnxce
from onnxce.runtime.engine import Engine
from tests.classifiers import WEIGHTS, X, Y, assert_figures, linear
from tests.support import DIGITS, codes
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
}


@pytest.mark.parametrize(("model", "remedy"), UNSOUND.values(), ids=UNSOUND)
def test_an_example_that_scores_otherwise_alone(model, remedy):
    with pytest.raises(onnxce.InputError, match=f"the model.*{remedy}"):
        onnxce.evaluate(model, (X, Y))
    with pytest.raises(onnxce.InputError, match=f"the baseline.*{remedy}") as raised:
        onnxce.evaluate(linear(), (X, Y), baseline=model)
    assert [(each.severity, each.model) for each in raised.value.findings] == [("wrong", 0)]
    assert codes(onnxce.evaluate(model, (X, Y), check=False), "unverified") == ["waived"]


@pytest.mark.parametrize("name", ["batch norm", "dropout"])
def test_batches_of_one_do_not_hide_training_mode(name):
    with pytest.raises(onnxce.InputError, match="inference mode"):
        onnxce.evaluate(UNSOUND[name][0], (X, Y), batch_size=1)


def test_a_model_that_quantises_per_batch_gets_each_example_alone():
    model = before_the_head([node("DynamicQuantizeLinear", "X", "q s z"), node("DequantizeLinear", "q s z", "h")])
    x, session = (X * np.where(np.arange(90) % 30, 1, 100)[:, None]).astype("f4"), onnxce.Session(model)
    alone, together = np.concatenate([session.run(X=row[None])["logits"] for row in x]), session.run(X=x)["logits"]
    for result, logits in (
        (onnxce.evaluate(model, (x, Y)), alone),
        (onnxce.evaluate(model, (x, Y), batch_size=90), together),
    ):
        assert_figures(result, logits, Y)
        assert "per_batch" in codes(result, "note") and result.warnings == []


def test_a_batch_on_an_axis_that_nothing_names():
    nodes, x = [node("ReduceSum", "x zero", "logits", keepdims=0)], np.random.default_rng(0).normal(size=(8, 8, 3))
    model = build(nodes, [tensor("x", "f4", [None, None, 3])], [tensor("logits", "f4", [None, 3])], {"zero": [0]})
    with pytest.raises(onnxce.InputError, match="--batch-axis"):
        onnxce.evaluate(model, (x, x.sum(1).argmax(1)))
    result = onnxce.evaluate(model, (x, x.sum(0).argmax(1)), batch_axis=1)
    assert (result.accuracy, result.warnings) == (1, [])


def test_labels_that_fit_two_class_axes():
    x = np.random.default_rng(0).normal(0, 3, (4, 5, 5, 5)).astype("f4")
    with pytest.raises(onnxce.InputError, match="--axis 1, or --axis -1"):
        onnxce.evaluate(identity(["n", 5, 5, 5]), (x, x.argmax(1)))
    assert onnxce.evaluate(identity(["n", 5, 5, 5]), (x, x.argmax(1)), onnxce.Loss(axis=1)).accuracy == 1
    assert onnxce.evaluate(identity(["n", "h", "w", 5]), (x, x.argmax(-1))).accuracy == 1


def test_a_model_that_is_meant_to_give_its_input_back():
    nodes = [
        node("Gather", "table input_ids", "own"),
        node("ReduceMean", "own", "all", axes=[1]),
        node("Add", "own all", "logits"),
    ]
    ports = [tensor("input_ids", "i8", ["n", "s"])], [tensor("logits", "f4", ["n", "s", 9])]
    ids = np.random.default_rng(0).integers(0, 9, (6, 12))
    result = onnxce.evaluate(build(nodes, *ports, {"table": 4 * np.eye(9, dtype="f4")}), (ids, ids))
    assert (result.accuracy, codes(result, "warning")) == (1, ["shift"])


@pytest.mark.parametrize("offset", [1, -1])
def test_labels_that_are_off_by_one(offset):
    logits = np.random.default_rng(0).normal(size=(60, 12)).astype("f4")
    logits[:, [0, -1]] = -9
    data = logits, logits.argmax(1) - offset
    with pytest.raises(onnxce.InputError, match=f"100.0%.*use --label-offset {offset}$"):
        onnxce.evaluate(identity(["n", 12]), data)
    assert onnxce.evaluate(identity(["n", 12]), data, label_offset=offset).warnings == []


def test_a_model_that_always_gives_the_next_class_is_only_bad():
    logits, label = np.tile(np.float32([0, 5, 0]), (100, 1)), (np.arange(100) % 10 == 0).astype(int)
    assert codes(onnxce.evaluate(identity(["n", 3]), (logits, label)), "warning") == ["chance"]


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
    with pytest.raises(onnxce.InputError, match=r"integer pixels.*255.*--preprocessor"):
        onnxce.evaluate(linear(weights=weights), (pixels, label))
    assert onnxce.evaluate(linear(weights=weights), (pixels / 255, label)).warnings == []
    assert onnxce.evaluate(linear(weights=weights / 255), (pixels, label)).warnings == []


@pytest.mark.parametrize("gain", [1, 1 / 255])
@pytest.mark.parametrize("rows", [8, 200])
def test_an_untrained_model_of_pixels_never_stops(gain, rows):
    for seed in range(8):
        random = np.random.default_rng(seed)
        weights, pixels = gain * random.normal(0, 0.2, (48, 5)), random.integers(0, 256, (rows, 48))
        assert (
            onnxce.evaluate(linear(weights=weights.astype("f4")), (pixels, random.integers(0, 5, rows))).count == rows
        )


def test_the_trials_of_a_sound_model_cost_four_examples(monkeypatch):
    examples, run = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda *call: examples.append(len(call[2]["pixels"])) or run(*call))
    assert onnxce.evaluate(DIGITS / "model.onnx", DIGITS / "test.npz", batch_size=10).warnings == []
    assert sum(examples) == 360 + 4
