"""The definition of the loss: known values, identities, and the gradient by finite differences."""

from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest

import onnxce
from onnxce import Loss, reference
from tests.support import assert_close, lowerings_for, random_inputs

X = np.array([[1, 2, 3], [1, 0, -1], [0.5, 0.5, 2]])
W = [1, 2, 4]
Q = np.array([[0.1, 0.2, 0.7], [0.5, 0.5, 0], [0, 1, 0]])
ROWS = [0.407606, 0.407606, 1.868981]
KNOWN = [
    ([2, 0, 1], {"reduction": "none"}, ROWS, ROWS),
    ([2, -100, 1], {}, 1.138294, 1.138294),
    ([2, -100, 1], {"weight": W}, 0.894731, 0.894731),
    (Q, {"weight": W, "soft_label": True}, 1.141834, 2.431490),
    ([2, 0, 1], {"label_smoothing": 0.1}, 0.944731, 0.944731),
    ([2, -100, 1], {"label_smoothing": 0.1}, 1.163294, 1.163294),
    ([2, -100, 1], {"label_smoothing": 0.1, "weight": W}, 0.962117, 0.882681),
]


@pytest.mark.parametrize(("label", "options", "paddle", "torch"), KNOWN)
def test_known_values(label, options, paddle, torch):
    for convention, want in (("paddle", paddle), ("torch", torch)):
        loss = Loss(convention=convention, **options)
        np.testing.assert_allclose(reference(loss, X, label)["loss"], want, atol=5e-7)
        for lowering in lowerings_for(loss):
            session = onnxce.Session(onnxce.export(loss, X.shape, "float64", lowering=lowering))
            np.testing.assert_allclose(session.run(input=X, label=label)["loss"], want, atol=5e-7)


@pytest.mark.parametrize("kind", ["logits", "probs", "log_probs"])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("convention", ["paddle", "torch"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_gradient_by_finite_differences(kind, soft, convention, reduction):
    loss = Loss(kind, 1, soft, weight=W, label_smoothing=0.2, reduction=reduction, convention=convention)
    inputs = random_inputs(loss, (2, 3, 2), "float64")
    x, label = inputs["input"], inputs["label"] * (0.8 if soft else 1)
    numeric = np.zeros_like(x)
    for index in np.ndindex(x.shape):
        step = np.zeros_like(x)
        step[index] = 1e-6
        above, below = (reference(loss, x + sign * step, label)["loss"].sum() for sign in (1, -1))
        numeric[index] = (above - below) / 2e-6
    np.testing.assert_allclose(reference(loss, x, label)["grad"], numeric, rtol=1e-6, atol=1e-7)


def test_hard_labels_equal_one_hot_ones():
    loss, label = Loss(weight=W, label_smoothing=0.3), np.array([2, 0, 1])
    hard, soft = reference(loss, X, label), reference(replace(loss, soft_label=True), X, np.eye(3)[label])
    for name in hard:
        assert_close(soft[name], hard[name], "float64")


def test_moving_the_axis_changes_nothing():
    inputs = random_inputs(Loss(), (2, 4, 3), "float64")
    last = reference(Loss(weight=W), **inputs)
    first = reference(Loss(axis=0, weight=W), np.moveaxis(inputs["input"], -1, 0), inputs["label"])
    assert_close(first["loss"], last["loss"], "float64")
    assert_close(np.moveaxis(first["grad"], 0, -1), last["grad"], "float64")


@pytest.mark.parametrize(
    ("options", "input", "label", "error", "words"),
    [
        ({}, X[0], 0, ValueError, "rank 2"),
        ({}, np.zeros((3, 0)), [0, 0, 0], ValueError, "no classes"),
        ({"axis": 2}, X, [0, 0, 0], ValueError, "axis 2"),
        ({}, X, [0, 0], ValueError, r"shape \(2,\)"),
        ({"keepdims": True}, X, [0, 0, 0], ValueError, r"\(3, 1\)"),
        ({"weight": [1, 2]}, X, [0, 0, 0], ValueError, "2 values"),
        ({"weight": "input"}, X, [0, 0, 0], ValueError, "no weight array"),
        ({"weight": [1, float("nan"), 2]}, X, [0, 0, 0], ValueError, "finite"),
        ({"reduction": "avg"}, X, [0, 0, 0], ValueError, "mean, sum, none"),
        ({"label_smoothing": 1.5}, X, [0, 0, 0], ValueError, "1.5"),
        ({"label_smoothing": float("nan")}, X, [0, 0, 0], ValueError, "nan"),
        ({}, X, [0, -1, 0], ValueError, "label -1 at row 1"),
        ({}, X[None], [[0, 0, 3]], ValueError, r"label 3 .*\(0, 2\)"),
        ({}, X.astype(int), [0, 0, 0], TypeError, "floating"),
        ({}, X, [0.0, 1.0, 2.0], TypeError, "soft_label"),
        ({"soft_label": "no"}, X, Q, TypeError, "true or false"),
    ],
)
def test_refusals(options, input, label, error, words):
    with pytest.raises(error, match=words):
        reference(Loss(**options), input, label)


def test_a_loss_is_a_frozen_value():
    assert len({Loss(weight=np.array([1, 2])), Loss(weight=[1.0, 2.0], reduction="MEAN")}) == 1
    with pytest.raises(FrozenInstanceError):
        Loss().axis = 0
