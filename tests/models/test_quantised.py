"""Models from ONNX Runtime's own static quantiser, whose rewrites must not reach into the loss."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxce
from onnxce import Loss
from tests.classifiers import WEIGHTS, X, Y, assert_figures, csv_lines, linear, write_lines
from tests.support import DIGITS, assert_close, log_softmax
from tests.tiny_models import build, node, save, statically_quantised, tensor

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


def with_quantised_input(dtype, scale, zero_point):
    nodes = [node("DequantizeLinear", "X scale zero", "real"), node("MatMul", "real w", "logits")]
    weights = {"w": WEIGHTS, "scale": np.float32(scale), "zero": np.array(zero_point, dtype)}
    return build(nodes, [tensor("X", dtype, ["n", 4])], [tensor("logits", "f4", ["n", 3])], weights)


@pytest.mark.parametrize(("scale", "zero_point"), [(1 / 32, 128), ([1 / 32, 1 / 16, 1 / 8, 1 / 4], [128, 100, 50, 20])])
def test_real_numbers_are_quantised_by_the_inputs_own_scale(cli, scale, zero_point):
    model = save(with_quantised_input("u1", scale, zero_point), Path("npu.onnx"))
    steps = (np.rint(X.astype("f4") / np.float32(scale)) + zero_point).clip(0, 255)
    logits = (steps - zero_point) * scale @ WEIGHTS
    for data in ((X, Y), write_lines("d.csv", csv_lines(Y)), (steps.astype("u1"), Y), (steps, Y)):
        assert_figures(onnxce.evaluate(model, data), logits, Y)
    assert_figures(onnxce.compare(linear(), model, data=(X, Y)).candidates[0], logits, Y)
    assert onnxce.diff(model, {"X": X}, baseline=linear()).output_error < 0.1


def test_whole_numbers_within_the_inputs_range_are_real_numbers():
    whole = np.round(X * 2)
    assert_figures(onnxce.evaluate(with_quantised_input("i1", 1 / 8, 0), (whole, Y)), whole @ WEIGHTS, Y)


def test_the_inputs_own_integers_in_a_table_of_few_large_values():
    steps = np.where(np.arange(360).reshape(90, 4) % 31, 0, 200)
    assert_figures(onnxce.evaluate(with_quantised_input("u1", 1 / 255, 0), (steps, Y)), steps / 255 @ WEIGHTS, Y)


def test_whole_numbers_that_could_be_either_are_settled_by_their_type_or_the_float_model():
    model, whole = with_quantised_input("u1", 14 / 255, 0), np.arange(360).reshape(90, 4) % 17
    with pytest.raises(onnxce.InputError, match="may be real numbers or that input's own uint8"):
        onnxce.evaluate(model, (whole, Y))
    assert_figures(onnxce.evaluate(model, (whole.astype("u1"), Y)), whole * 14 / 255 @ WEIGHTS, Y)
    rounded = np.rint(whole.astype("f4") / np.float32(14 / 255)).clip(0, 255) * 14 / 255
    assert_figures(onnxce.evaluate(model, (whole, Y), baseline=linear()), rounded @ WEIGHTS, Y)
