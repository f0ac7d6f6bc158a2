import numpy as np
import pytest

from onnxce import Loss, functional, reference
from tests.support import assert_close
from tests.test_reference import Q, W, X

LABEL = np.array([2, -100, 1])


def test_cross_entropy():
    assert_close(functional.cross_entropy(X, LABEL, W), 0.894731)
    assert_close(functional.cross_entropy(X, LABEL.astype(np.int8), label_smoothing=0.1), 1.163294)
    assert_close(functional.cross_entropy(X.T, Q.T, W, soft_label=True, axis=0), 1.141834)
    assert_close(functional.cross_entropy(Q, [2, 0, 1], use_softmax=False, reduction="sum"), -np.log(0.7 * 0.5))
    assert_close(functional.CrossEntropyLoss(W, name="mine")(X, LABEL), 0.894731)


def test_the_unreduced_shape_follows_the_label():
    for label, soft, shape in ((LABEL, False, (3,)), (LABEL[:, None], False, (3, 1)), (Q, True, (3, 1))):
        assert functional.cross_entropy(X, label, soft_label=soft, reduction="none").shape == shape


def test_nll_loss_has_classes_on_axis_1():
    scores, label = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32), np.ones((2, 4), int)
    assert_close(functional.nll_loss(scores, label, reduction="none"), -scores[:, 1])
    assert_close(functional.NLLLoss(W, reduction="sum")(scores, label), -2 * scores[:, 1].sum())


def test_softmax_with_cross_entropy():
    want = reference(Loss(keepdims=True, reduction="none"), X, LABEL[:, None])
    loss, softmax = functional.softmax_with_cross_entropy(
        X, LABEL[:, None], numeric_stable_mode=False, return_softmax=True
    )
    assert_close(loss, want["loss"], "float64")
    assert_close(softmax, want["softmax"], "float64")


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: functional.cross_entropy(X, LABEL, reduction="avg"), ValueError),
        (lambda: functional.cross_entropy(X, LABEL, reduction=["sum"]), TypeError),
        (lambda: functional.cross_entropy(X, Q, soft_label=True, ignore_index=0), ValueError),
        (lambda: functional.cross_entropy(X, LABEL, [1.0, 2.0]), ValueError),
        (lambda: functional.cross_entropy(X, [0, 1, -1]), ValueError),
        (lambda: functional.cross_entropy(X, Q), TypeError),
        (lambda: functional.cross_entropy(X, LABEL, provider="nonsense"), ValueError),
        (lambda: functional.cross_entropy(X, LABEL, use_softmax="false"), TypeError),
        (lambda: functional.nll_loss(X[0], LABEL), ValueError),
        (lambda: functional.NLLLoss(reduction="avg"), ValueError),
    ],
)
def test_errors(call, error):
    with pytest.raises(error):
        call()


def test_repeated_calls_build_no_graph_and_the_cache_is_bounded():
    functional.cross_entropy(X, LABEL, W)
    built = functional._session.cache_info().misses
    functional.cross_entropy(X[:2], LABEL[:2], [3, 2, 1])
    assert functional._session.cache_info().misses == built
    for classes in range(2, functional.CACHED_GRAPHS + 5):
        assert_close(functional.cross_entropy(np.zeros((1, classes)), [0]), np.log(classes))
    assert functional._session.cache_info().currsize == functional.CACHED_GRAPHS


def test_weights_too_small_for_float16():
    assert_close(functional.cross_entropy(X.astype(np.float16), LABEL, np.multiply(W, 1e-9)), 0.894731, "float16")
