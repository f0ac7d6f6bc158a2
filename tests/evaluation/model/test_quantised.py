"""Models from ONNX Runtime's own static quantiser, whose rewrites must not reach into the loss."""

import numpy as np
import onnx
import pytest

import onnxce
from onnxce import Loss
from tests.support import DIGITS, assert_close, log_softmax
from tests.tiny_models import statically_quantised

DATA = dict(np.load(DIGITS / "test.npz"))


@pytest.fixture(scope="module", params=["QInt8", "QUInt8"])
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("quantised") / "model.onnx"
    return statically_quantised(DIGITS / "model.onnx", path, {"pixels": DATA["pixels"]}, request.param)


@pytest.fixture
def logits(model):
    return onnxce.Session(model).run(pixels=DATA["pixels"])["logits"]


@pytest.mark.parametrize("target", ["cpu", "portable"])
def test_evaluating_gives_the_loss_of_the_model_as_it_runs_alone(model, logits, target):
    result = onnxce.evaluate(model, DIGITS / "test.npz", baseline=DIGITS / "model.onnx", target=target)
    original = log_softmax(onnxce.Session(DIGITS / "model.onnx").run(pixels=DATA["pixels"])["logits"])
    assert_close(result.loss, onnxce.reference(Loss(), logits, DATA["label"])["loss"])
    assert_close(result.kl, (np.exp(original) * (original - log_softmax(logits))).sum(1).mean())


@pytest.mark.parametrize("target", ["onnx", "cpu"])
def test_attaching_leaves_the_logits_as_they_were(model, logits, target):
    attached = onnxce.attach(model, target=target, label_dtype="int32")
    onnx.checker.check_model(attached, full_check=True)
    got = onnxce.Session(attached).run(**DATA)
    assert np.array_equal(got["logits"], logits)
    assert_close(got["loss"], onnxce.reference(Loss(), logits, DATA["label"])["loss"])
