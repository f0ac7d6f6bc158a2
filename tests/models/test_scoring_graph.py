"""Evaluation goes through the one lowering, and its measurements agree with NumPy in every arrangement."""

import numpy as np
import pytest

import onnxce
from onnxce import Loss
from tests.support import assert_close, log_softmax
from tests.tiny_models import build, identity, node, tensor


def changed(name, **fields):
    return onnxce.load_target(name).model_copy(update={"name": "acme", **fields})


@pytest.mark.parametrize(
    ("target", "dtype", "words"),
    [
        (changed("ipu", operators=tuple(set(onnxce.load_target("ipu").operators) - {"Exp"})), "f4", "no operator Exp"),
        (changed("cpu", refused_types={"Log": ("float32",)}), "f4", "no float32 Log"),
        (changed("ipu"), "f8", "no float64"),
    ],
    ids=["operator", "type of an operator", "type"],
)
def test_the_profiles_limits_hold(target, dtype, words):
    with pytest.raises(onnxce.UnsupportedError, match=f"'acme' has {words}"):
        onnxce.evaluate(identity(["n", 3], dtype), {"x": 2 * np.eye(3), "label": np.arange(3)}, target=target)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("target", ["cpu", "tiny tiles", "onnx", "portable"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((50, 7), 1), ((5, 7, 6, 9), 1), ((5, 6, 7, 9), 2), ((5, 200, 6), 1), ((5, 6, 200), 2), ((30, 1131), 1)],
)
def test_ranks_ties_and_a_baseline(shape, axis, target, soft):
    random, classes = np.random.default_rng(0), shape[axis]
    scores = random.integers(-3, 4, shape).astype("f4")  # Full of ties.
    label = random.integers(0, classes, np.delete(shape, axis))
    if classes > 1000:  # So that the highest lie anywhere in a long row, and the labels are among them.
        scores = np.where(random.random(shape) < 0.003, 4, scores)
        label = np.argsort(-scores, kind="stable")[np.arange(shape[0]), np.arange(shape[0]) % 6]
    half = build(
        [node("Mul", "x half", "logits")],
        *([tensor(n, "f4", ["n", *shape[1:]])] for n in ("x", "logits")),
        {"half": np.float32(0.5)},
    )
    data = {"x": scores, "label": np.moveaxis(np.eye(classes)[label], -1, axis) if soft else label}
    target = changed("cpu", tile_bytes=200) if target == "tiny tiles" else target
    options = {"baseline": half, "target": target, "top_k": 3, "batch_size": 4}
    result = onnxce.evaluate(identity(["n", *shape[1:]]), data, Loss(axis=axis, soft_label=soft), **options)

    rows, label = np.moveaxis(scores, axis, -1).reshape(-1, classes), label.ravel()
    order, ours, theirs = np.argsort(-rows, kind="stable"), log_softmax(rows), log_softmax(rows / 2)
    assert (result.correct, result.top1_agreement) == ((order[:, 0] == label).sum(), 1)
    assert result.top_k_accuracy == (order[:, :3] == label[:, None]).any(1).mean()
    assert_close(result.loss, -ours[np.arange(len(label)), label].mean())
    assert_close(result.kl, (np.exp(theirs) * (theirs - ours)).sum(1).mean())
    assert_close(sum(each["count"] * each["confidence"] for each in result.reliability), np.exp(ours.max(1)).sum())


@pytest.mark.parametrize("scale", [1e-7, 4e4])
@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.1, "convention": "torch"}, {"soft_label": True, "convention": "torch"}]
)
def test_class_weights_come_back_in_their_own_unit(scale, options):
    loss, random = Loss(weight=scale / np.array([50, 5, 1]), **options), np.random.default_rng(0)
    scores, label = random.normal(0, 2, (20, 3)).astype("f4"), random.integers(0, 3, 20)
    label = np.eye(3, dtype="f4")[label] if loss.soft_label else label
    result = onnxce.evaluate(identity(["n", 3]), {"x": scores, "label": label}, loss, target="portable")
    want = onnxce.reference(loss, scores, label)
    np.testing.assert_allclose([result.loss, result.total_weight], [want["loss"], want["total_weight"]], rtol=1e-5)


@pytest.mark.parametrize(("shape", "axis"), [((2, 21, 4, 3), 1), ((2, 3, 4, 21), 3)])
def test_a_batch_without_positions_beside_a_baseline(shape, axis):
    scores = np.random.default_rng(0).normal(size=shape).astype("f4")
    model = identity([21 if index == axis else f"size_{index}" for index in range(4)])
    batches = [{"x": x, "label": x.argmax(axis)} for x in (scores, scores[:, :, :0])]
    result = onnxce.evaluate(model, batches, Loss(axis=axis), baseline=model)
    assert (result.count, result.accuracy, result.kl) == (24, 1, 0)
