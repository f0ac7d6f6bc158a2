"""Classifiers in the forms that converters, quantisers and the hub's cache leave them in."""

from pathlib import Path

import numpy as np
import pytest

import onnxce
from onnxce import InputError, Loss
from tests.classifiers import (
    SPECIES,
    WEIGHTS,
    X,
    Y,
    assert_figures,
    classical,
    linear,
    losses,
    write_json_lines,
    write_lines,
)
from tests.support import assert_close, codes
from tests.tiny_models import build, identity, node, save, tensor

LOGITS, DATA = X @ WEIGHTS, {"X": X, "label": Y}
RANDOM = np.random.default_rng(0)
pytestmark = pytest.mark.filterwarnings("ignore::onnxce.OnnxceNote")


def test_a_zipmap_holds_probabilities_and_margins_have_no_loss():
    result = onnxce.evaluate(classical(SPECIES), DATA)
    assert_figures(result, LOGITS, Y)
    assert result.warnings == []
    margins = onnxce.evaluate(classical(SPECIES, "NONE"), DATA)
    assert (margins.loss, margins.calibration_error, margins.accuracy) == (None, None, result.accuracy)
    assert_figures(onnxce.evaluate(classical(SPECIES, "NONE"), DATA, Loss("logits")), LOGITS, Y)
    with pytest.warns(onnxce.OnnxceNote, match="'maps' is now a matrix"):
        onnxce.lower(classical(SPECIES))
    with pytest.warns(onnxce.OnnxceNote, match="'maps' is now a matrix"):
        attached = onnxce.attach(classical(SPECIES), Loss("probs"), loss_only=True)
    assert_close(onnxce.Session(attached).run(X=X.astype("f4"), label=Y)["loss"], result.loss)


def test_nodes_in_any_order():
    nodes = [node("LogSoftmax", "z", "scores"), node("MatMul", "X w", "z")]
    signature = [tensor("X", "f4", ["n", 4])], [tensor("scores", "f4", ["n", 3])], {"w": WEIGHTS.astype("f4")}
    model = build(nodes, *signature)
    for each in (model, onnxce.lower(model)):
        assert_figures(onnxce.evaluate(each, DATA), LOGITS, Y)
    assert onnxce.diff(model, DATA, baseline=build(nodes[::-1], *signature)).agrees
    with pytest.raises(InputError, match="in a circle"):
        onnxce.evaluate(build([nodes[0], node("Add", "X scores", "z")], *signature), DATA)


@pytest.mark.parametrize(("opset", "version"), [(7, 3), (9, 4), (10, 5)])
def test_an_old_opset_runs_as_it_is(opset, version):
    inputs = [tensor("X", "f4", [1, 4]), tensor("w", "f4", [4, 3])]
    nodes = [node("MatMul", "X w", "z"), node("Clip", "z", "clipped", max=2.0), node("Softmax", "clipped", "p")]
    model = build(nodes, inputs, [tensor("p", "f4", [1, 3])], {"w": WEIGHTS}, opset)
    model.ir_version = version
    result = onnxce.evaluate(model, DATA, baseline=linear())
    assert_close(result.loss, losses(np.minimum(LOGITS, 2), Y).mean())
    assert result.head == "plain: its opset is older than 11"


@pytest.mark.parametrize("kind", ["u1", "i1"])
def test_quantised_integers_are_scored_as_the_numbers_that_they_stand_for(kind):
    zero = np.array(128 if kind == "u1" else -3, kind)
    weights = {"w": WEIGHTS, "scale": np.float32(0.25), "zero": zero, "shape": [-1, 3]}
    nodes = [node("MatMul", "X w", "z"), node("QuantizeLinear", "z scale zero", "q"), node("Reshape", "q shape", "out")]
    model = build(nodes, [tensor("X", "f4", ["n", 4])], [tensor("out", kind, ["n", 3])], weights)
    steps = onnxce.Session(model).run(X=X.astype("f4"))["out"]
    for logits in (None, "out"):
        assert_figures(onnxce.evaluate(model, DATA, logits=logits), (steps.astype(int) - zero) * 0.25, Y)


def enlarged(values, size, axis):
    """Bilinear, with the pixels' centres at halves."""
    places = (np.arange(size) + 0.5) * values.shape[axis] / size - 0.5
    return np.apply_along_axis(lambda line: np.interp(places, np.arange(len(line)), line), axis, values)


@pytest.mark.parametrize(("opset", "target"), [(9, None), (11, None), (17, None), (17, "portable")])
def test_small_logits_are_enlarged_to_the_mask(opset, target):
    small = RANDOM.normal(0, 3, (5, 3, 4, 6)).astype("f4")
    full = np.moveaxis(enlarged(enlarged(small, 15, 2), 24, 3), 1, -1)
    model, label = identity(["n", 3, "h", "w"]), full.argmax(-1)
    model.opset_import[0].version = opset
    result = onnxce.evaluate(model, (small, label), Loss(axis=1), upsample=True, target=target, batch_size=2)
    assert_figures(result, full, label)
    with pytest.raises(InputError, match="they fit --axis 1 and --upsample"):
        onnxce.evaluate(model, (small, label))
    with pytest.raises(InputError, match="use --axis 1"):
        onnxce.evaluate(model, (small, label), upsample=True)


def test_upsampling_with_the_classes_last_or_with_one_logit():
    small = RANDOM.normal(0, 3, (2, 6, 6, 3)).astype("f4")
    full = enlarged(enlarged(small, 12, 1), 12, 2)
    assert_figures(
        onnxce.evaluate(identity(["n", 6, 6, 3]), (small, full.argmax(-1)), upsample=True), full, full.argmax(-1)
    )
    yes, one = (full[..., 0] > 0.5).astype(int), small[:, None, ..., 0]
    result = onnxce.evaluate(identity(["n", 1, 6, 6]), (one, yes), Loss(binary=True, axis=1), upsample=True)
    assert_figures(result, np.stack([0 * yes, full[..., 0]], -1), yes)
    with pytest.raises(InputError, match="needs a map"):
        onnxce.evaluate(linear(), DATA, upsample=True)


def over_time(input_shape, logits_shape):
    """The running sum along axis 0: at each step, or at the last."""
    last = [node("Gather", "sums end", "logits")] if len(logits_shape) == 2 else [node("Identity", "sums", "logits")]
    inputs, outputs = [tensor("x", "f4", input_shape)], [tensor("logits", "f4", logits_shape)]
    return build([node("CumSum", "x zero", "sums"), *last], inputs, outputs, {"zero": 0, "end": -1})


@pytest.mark.parametrize(
    ("input_shape", "logits_shape"),
    [([6, "batch", 3], ["batch", 3]), (["t", "k", 3], ["k", 3]), ([6, 1, 3], [1, 3]), (["t", "batch", 3],) * 2],
)
def test_a_batch_on_another_axis(tmp_path, input_shape, logits_shape):
    x, model = RANDOM.normal(size=(6, 20, 3)).astype("f4"), over_time(input_shape, logits_shape)
    logits = x.cumsum(0) if len(logits_shape) == 3 else x.sum(0)
    label = logits.argmax(-1)
    np.savez_compressed(tmp_path / "d.npz", x=x, label=label)
    rows = write_json_lines(tmp_path / "d.jsonl", x=x.transpose(1, 0, 2), label=label.T)
    for data in (tmp_path / "d.npz", {"x": x, "label": label}, rows):
        with pytest.warns(onnxce.OnnxceNote, match=f"read along axis {int(data is not rows)}"):
            axis = 1 if len(logits_shape) == 3 and data is not rows else None  # Such arrays fit both ways.
            result = onnxce.evaluate(model, data, batch_size=None if 1 in input_shape else 4, batch_axis=axis)
        assert_figures(result, logits, label)
        assert result.warnings == []


@pytest.mark.parametrize("examples", [6, 20])
def test_a_layout_that_is_open_is_refused_and_a_flag_decides(examples):
    rows, model = RANDOM.normal(size=(examples, 6, 3)).astype("f4"), over_time(["t", "batch", 3], ["t", "batch", 3])
    logits = rows.cumsum(1)
    with pytest.raises(InputError, match=r"fits both ways.*--batch-axis 0 or --batch-axis 1"):
        onnxce.evaluate(model, (rows, logits.argmax(-1)))
    assert_figures(onnxce.evaluate(model, (rows, logits.argmax(-1)), batch_axis=0), logits, logits.argmax(-1))
    unnamed, data = over_time(["T", "N", 3], ["T", "N", 3]), (rows.transpose(1, 0, 2), logits.argmax(-1).T)
    for size in (1, 4):
        with pytest.raises(InputError, match="--batch-axis"):
            onnxce.evaluate(unnamed, (rows, logits.argmax(-1)), batch_size=size)
    assert_figures(onnxce.evaluate(unnamed, data, batch_axis=1, batch_size=4), logits, logits.argmax(-1))
    with pytest.raises(InputError, match="no input can have its batch there"):
        onnxce.evaluate(model, data, batch_axis=2)


def test_the_first_batch_settles_the_layout():
    rows, model = RANDOM.normal(size=(16, 6, 3)).astype("f4"), over_time(["t", "batch", 3], ["batch", 3])
    label = rows.sum(1).argmax(1)
    assert_figures(onnxce.evaluate(model, [(rows[:10], label[:10]), (rows[10:], label[10:])]), rows.sum(1), label)


def test_a_channel_is_not_taken_for_the_batch_of_a_stale_output():
    nodes = [node("Flatten", "X", "flat"), node("MatMul", "flat w", "logits")]
    model = build(nodes, [tensor("X", "f4", ["samples", 1, 4])], [tensor("logits", "f4", [1, 3])], {"w": WEIGHTS})
    assert_figures(onnxce.evaluate(model, (X[:, None], Y), batch_size=32), LOGITS, Y)


@pytest.mark.parametrize("batch", [1, 7])
def test_a_fixed_batch_that_no_tile_divides(batch):
    assert_figures(onnxce.evaluate(identity([batch, 3]), (LOGITS, Y)), LOGITS, Y)


def test_a_squeeze_and_a_last_batch_of_one():
    nodes = [node("MatMul", "X w", "scores"), node("Squeeze", "scores", "logits")]
    model = build(nodes, [tensor("X", "f4", ["n", 4])], [tensor("logits", "f4", ["n", 3])], {"w": WEIGHTS})
    assert_figures(onnxce.evaluate(model, DATA, batch_size=89, baseline=model), LOGITS, Y)


@pytest.mark.parametrize("padded", [0, 2])
def test_a_mask_that_is_added_keeps_its_zeros(padded):
    inputs = [tensor("input_ids", "i8", ["n", "s"]), tensor("attention_mask", "f4", ["n", "s"])]
    model = build(
        [node("Gather", "w input_ids", "logits")], inputs, [tensor("logits", "f4", ["n", "s", 3])], {"w": WEIGHTS}
    )
    ids, mask = RANDOM.integers(0, 4, (5, 6)), np.tile([0.0] * (6 - padded) + [-1e4] * padded, (5, 1))
    logits = WEIGHTS[ids]
    result = onnxce.evaluate(model, (ids, mask, logits.argmax(-1)))
    assert_figures(result, logits[mask == 0], logits[mask == 0].argmax(-1))


@pytest.mark.parametrize("opset", [9, 17])
def test_a_probability_that_rounds_below_zero_is_zero(opset):
    nodes = [node("Scaler", "X", "p", domain="ai.onnx.ml", offset=[1e-7, -1.0], scale=[1.0, 1.0])]
    model = build(nodes, [tensor("X", "f4", ["n", 2])], [tensor("p", "f4", ["n", 2])], {}, opset)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    with pytest.warns(onnxce.OnnxceWarning, match="probability 0"):
        result = onnxce.evaluate(model, (np.zeros((8, 2)), np.arange(8) % 2), batch_size=5)
    assert (result.accuracy, result.loss, len(result.warnings)) == (0.5, np.inf, 1)


def reshaping(shape, declared):
    nodes = [node("Reshape", "X shape", "flat"), node("MatMul", "flat w", "logits")]
    model = build(
        nodes, [tensor("X", "f4", ["n", 4])], [tensor("logits", "f4", declared)], {"w": WEIGHTS, "shape": shape}
    )
    model.graph.value_info.append(tensor("flat", "f4", [1, 4]))
    return model


@pytest.mark.parametrize("target", ["cpu", "portable"])
@pytest.mark.parametrize("declared", [[1, 3], ["n", 3], ["n", 2], ["n", 7], ["n", 1, 3]])
def test_stale_shapes_give_way_and_a_baked_batch_is_named(declared, target):
    assert_figures(onnxce.evaluate(reshaping([-1, 4], declared), DATA, target=target), LOGITS, Y)
    with pytest.raises(InputError, match="use --batch-size 1"):
        onnxce.evaluate(reshaping([1, 4], declared), DATA, target=target)
    assert_figures(onnxce.evaluate(reshaping([1, 4], declared), DATA, target=target, batch_size=1), LOGITS, Y)


def test_a_note_says_when_declared_shapes_are_not_relied_on():
    stale, true = (onnxce.evaluate(reshaping([-1, 4], ["n", classes]), DATA) for classes in (7, 3))
    assert "stale_shapes" in codes(stale, "note") and "stale_shapes" not in codes(true)


def test_a_model_in_the_hubs_cache(tmp_path):
    saved = save(linear(weights=np.tile(WEIGHTS, (10, 1))), tmp_path / "saved" / "model.onnx", external=True)
    repository, shared = tmp_path / "models--a--b", tmp_path / "blobs" / "9f"
    folder = repository / "snapshots" / "main" / "onnx"
    for each in (folder, shared, repository / "blobs"):
        each.mkdir(parents=True)
    (folder / "model.onnx").symlink_to(saved.rename(repository / "blobs" / "1a"))
    (folder / "weights.bin").symlink_to(saved.with_name("weights.bin").rename(shared / "9f2"))
    (folder.parent / "config.json").write_text('{"id2label": {"0": "a", "1": "b", "2": "c"}}')
    result = onnxce.evaluate(folder / "model.onnx", (np.tile(X, 10) / 10, np.array(list("abc"))[Y]))
    assert_figures(result, LOGITS, Y)


@pytest.mark.parametrize("name", ["m.onnx", "weights.bin", "d.csv"])
def test_a_git_lfs_pointer_is_called_that(cli, name):
    save(linear(weights=np.tile(WEIGHTS, (10, 1))), Path("m.onnx"), external=True)
    write_lines(name, ["version https://git-lfs.github.com/spec/v1", f"oid sha256:{'0' * 64}", "size 4096"])
    assert cli("eval", "m.onnx", "d.csv").refused(name, "Git LFS pointer")


ESTIMATORS = [
    "linear_model.LogisticRegression",
    "ensemble.GradientBoostingClassifier",
    "naive_bayes.GaussianNB",
    "neural_network.MLPClassifier",
]


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("labels", [np.array(SPECIES)[Y], (Y > 0) * 2 - 1], ids=["names", "signs"])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_what_skl2onnx_writes(name, labels, zipmap):
    to_onnx, metrics = pytest.importorskip("skl2onnx").to_onnx, pytest.importorskip("sklearn.metrics")
    module, kind = name.split(".")
    estimator, x = getattr(pytest.importorskip(f"sklearn.{module}"), kind)(), X.astype("f4")
    estimator.set_params(**{key: 0 for key in estimator.get_params() if key == "random_state"}).fit(x, labels)
    result = onnxce.evaluate(to_onnx(estimator, x[:1], options={"zipmap": zipmap}), (x, labels))
    assert result.loss == pytest.approx(metrics.log_loss(labels, estimator.predict_proba(x)), abs=1e-5)
    assert (result.accuracy, result.classes, result.warnings) == (
        estimator.score(x, labels),
        list(estimator.classes_),
        [],
    )
