import os
import threading

import numpy as np
import pytest

import onnxce
from onnxce import Loss
from onnxce.runtime.native_output import silenced
from tests.support import assert_close
from tests.tiny_models import identity

X, Y = np.zeros((2, 3), np.float32), np.array([0, 2])


@pytest.fixture(scope="module")
def model():
    return onnxce.export(Loss(), ("batch", 3))


@pytest.mark.parametrize("name", ["cpu", " CPU", "CPUExecutionProvider", onnxce.Provider(threads=1)])
def test_short_and_full_names(model, name):
    session = onnxce.Session(model, name)
    assert list(session.placement) == [session.provider] == ["CPUExecutionProvider"]


@pytest.mark.parametrize(
    ("inputs", "error", "words"),
    [
        ({"input": X}, ValueError, "'label'"),
        ({"input": X, "label": Y, "weight": X}, ValueError, "'weight'"),
        ({"input": X.astype(float), "label": Y}, TypeError, "float64.*float32"),
        ({"input": X.T, "label": Y}, ValueError, r"\(3, 2\)"),
        ({"input": X, "label": Y[:1]}, ValueError, "batch = 1"),
        ({"input": X, "label": np.array([0, -1])}, ValueError, "label -1 at row 1"),
    ],
)
def test_inputs_are_checked(model, inputs, error, words):
    with pytest.raises(error, match=words):
        onnxce.Session(model).run(**inputs)


@pytest.mark.parametrize("name", ["migraphx", "nonsense"])
def test_a_missing_provider_lists_those_available(model, name):
    with pytest.raises(onnxce.ProviderError, match=f"'{name}' is not available.*cpu"):
        onnxce.Session(model, name)


def test_options_and_libraries_are_never_ignored(model, tmp_path):
    with pytest.raises(onnxce.ProviderError, match="no options"):
        onnxce.Session(model, "cpu", {"speed": "high"})
    (tmp_path / "libacme.so").write_text("not a library")
    with pytest.raises(onnxce.ProviderError, match=r"libacme\.so"):
        onnxce.Session(model, onnxce.Provider("acme", library=tmp_path / "libacme.so"))


def test_threads_that_load_at_once_give_the_output_back(capfd):
    """The first to come is also the first to go."""
    steps = [threading.Event() for _ in range(3)]

    def second():
        steps[0].wait()
        with silenced():
            steps[1].set()
            steps[2].wait()
            os.write(1, b"noise")

    thread = threading.Thread(target=second)
    thread.start()
    with silenced():
        steps[0].set()
        steps[1].wait()
    steps[2].set()
    thread.join()
    os.write(1, b"out")
    os.write(2, b"err")
    assert tuple(capfd.readouterr()) == ("out", "err")


def test_a_gradient_that_float16_loses_at_this_batch_size_is_refused():
    with pytest.warns(onnxce.OnnxceWarning, match="as many as 1,024 positions"):
        session = onnxce.Session(onnxce.export(onnxce.Loss(), ("batch", 1000), "float16", outputs=["grad"]))

    def run(rows):
        return session.run(input=np.zeros((rows, 1000), np.float16), label=np.zeros(rows, np.int32))["grad"]

    assert run(8)[0, 1] == pytest.approx(1 / 8000, rel=1e-2)
    with pytest.raises(onnxce.InputError, match=r"2,048 positions.*--grad-scale"):
        run(2048)


def test_heavy_run_time_weights_of_soft_labels_get_the_warning_that_built_in_ones_do(recwarn):
    loss = onnxce.Loss(soft_label=True, weight="input", reduction="sum")
    session = onnxce.Session(onnxce.export(loss, (1, 2), outputs=["grad"]))
    inputs = {"input": np.zeros((1, 2), "f4"), "label": np.full((1, 2), 0.5, "f4")}
    session.run(**inputs, weight=np.float32([1, 2]))
    assert not recwarn
    with pytest.warns(onnxce.OnnxceWarning, match="a weight of 500"):
        session.run(**inputs, weight=np.float32([1, 500]))


def test_an_evaluation_with_a_fixed_batch_and_many_classes():
    """The runtime then folds a branch of the loss, which its oldest version could not do with a long constant."""
    scores, label = np.random.default_rng(0).normal(size=(4, 300)).astype("f4"), np.arange(4)
    result = onnxce.evaluate(identity([4, 300]), {"x": scores, "label": label})
    assert_close(result.loss, onnxce.reference(onnxce.Loss(), scores, label)["loss"])
