"""A few of the soak's configurations, and the faults that it has found."""

import numpy as np
import pytest

import onnxce
from onnxce import Loss
from tests.support import assert_close, assert_matches_reference, assert_verifies, require
from tools import soak

HEAVY = [1, 37, 1, 300, 1]


def test_a_short_soak_and_the_replay_of_a_failure(capfd, monkeypatch):
    assert soak.main(["--count", "25"]) == 0 and "25 configurations on cpu" in capfd.readouterr().out

    def wrong(*arguments, **options):
        return {name: each + 1 for name, each in onnxce.reference(*arguments, **options).items()}

    monkeypatch.setattr("onnxce.verification.verify.reference", wrong)
    monkeypatch.setattr(soak.Child, "call", lambda _, function, *arguments: function(*arguments))
    assert soak.main(["--seed", "3", "--first", "7", "--count", "2"]) == 1
    first, second = capfd.readouterr().out.split("FAIL 8")
    assert 'make soak ARGS="--provider cpu --seed 3 --first 7 --count 1"' in first
    assert soak.main(["--seed", "3", "--first", "8", "--count", "1"]) == 1
    assert capfd.readouterr().out.splitlines()[:-1] == f"FAIL 8{second}".splitlines()[:-1]


@pytest.mark.parametrize("lowering", ["sce", "nll", "primitive"])
def test_heavy_weights_do_not_show_the_rounding_of_a_likely_class(lowering):
    assert_verifies(Loss(weight=HEAVY, reduction="none"), (200, 5), lowering=lowering, outputs=["loss", "grad"])
    inputs = {
        "input": np.eye(5, dtype="f4") * np.arange(10, 15, dtype="f4"),
        "label": np.arange(5),
        "weight": np.full(5, 3000, "f4"),
    }
    assert_matches_reference(Loss(weight="input", reduction="none"), inputs, ["loss", "grad"], lowering=lowering)


def test_a_sum_does_not_gather_the_drift_of_an_inner_axis():
    loss = Loss(axis=0, reduction="sum", temperature=0.5)
    assert onnxce.verify(onnxce.export(loss, (100, 3, 4, 8), target="cuda"), seed=2806)


@pytest.mark.providers
@pytest.mark.parametrize(
    ("loss", "outputs"),
    [
        (Loss(weight=HEAVY, reduction="none"), ["loss", "grad"]),
        (Loss("probs", weight=HEAVY, reduction="none"), ["loss"]),
        (Loss("log_probs", weight=HEAVY, label_smoothing=0.01, reduction="none", convention="torch"), ["loss"]),
        (Loss("probs", binary=True, pos_weight=HEAVY, reduction="none"), ["loss", "grad"]),
    ],
    ids=["logits", "probs", "smoothed", "binary"],
)
def test_heavy_weights(provider, loss, outputs):
    model = onnxce.export(loss, (16, 5), target=onnxce.Provider(provider).target, outputs=outputs)
    report = onnxce.verify(model, provider)
    assert all(soak.overflows_visibly(check, report.precision) for check in report.failures), str(report)


def test_on_qnn_a_result_beyond_float16_is_infinite_with_its_sign(qnn):
    loss = Loss(weight=[300, 1], reduction="none")
    model = onnxce.export(loss, (2, 2), "float16", target="qnn", outputs=["loss", "grad"], grad_scale=256)
    got = onnxce.Session(model, "qnn").run(input=np.array([[0, 300], [0, 0]], "f2"), label=np.zeros(2, "i4"))
    assert_close(got["loss"], [np.inf, 300 * np.log(2)], "float16")
    assert_close(got["grad"], [[-np.inf, np.inf], [-38400, 38400]], "float16")


@pytest.mark.parametrize("options", [{"reduction": "sum"}, {"binary": True}])
def test_a_gradient_that_heavy_weights_make_coarse_gets_a_warning(options):
    with pytest.warns(onnxce.OnnxceWarning, match="a weight of 300 multiplies"):
        onnxce.export(Loss(weight=HEAVY, label_smoothing=0.1, **options), (4, 5), target="qnn", outputs=["grad"])


@pytest.mark.parametrize(
    ("loss", "shape"),
    [
        (Loss(axis=2, soft_label=True, reduction="none"), (8, 1, 2, 3)),
        (Loss("probs", 0, soft_label=True, weight="input", reduction="none"), (4, 1, 9, 1)),
        (Loss(axis=0, binary=True, weight="input"), (4, 1, 9, 1)),
    ],
)
def test_on_qnn_an_axis_of_one_does_not_mix_up_the_examples(qnn, loss, shape):
    assert_verifies(loss, shape, "qnn", target="qnn", outputs=["loss", "grad"])


def test_on_qnn_a_bad_label_is_no_number_at_rank_5(qnn):
    model = onnxce.export(Loss(binary=True, reduction="none"), (4, 1, 3, 1, 1), "float16", target="qnn")
    assert onnxce.verify(model, "qnn")


def test_on_qnn_a_mean_fits_where_one_position_does_not(qnn):
    model = onnxce.export(Loss(soft_label=True, weight=[300, 1], convention="torch"), (4, 2), "float16", target="qnn")
    logits = np.array([[0, 400], [0, 0], [0, 0], [0, 0]], "f2")
    got = onnxce.Session(model, "qnn").run(input=logits, label=np.array([[1, 0]] * 4, "f2"))
    assert_close(got["loss"], 300 * (400 + 3 * np.log(2)) / 4, "float16")


def test_on_qnn_a_probability_near_its_soft_label_keeps_its_gradient(qnn):
    loss = Loss("probs", binary=True, soft_label=True, weight="input", reduction="sum")
    model = onnxce.export(loss, (64, 2), "float16", target="qnn", outputs=["loss", "grad"])
    prob = np.linspace(0.02, 0.98, 128, dtype="f2").reshape(64, 2)
    inputs = {"input": prob, "label": prob + np.float16(0.001), "weight": np.array([2, 30], "f2")}
    want = onnxce.reference(loss, **inputs, outputs=["grad"])["grad"]
    assert_close(onnxce.Session(model, "qnn").run(**inputs)["grad"], want, "float16")


@pytest.mark.providers
def test_webgpu_with_many_classes_on_the_first_of_two_axes():
    require("webgpu")
    loss = Loss("probs", 0, soft_label=True, weight="input")
    assert_verifies(loss, (257, 3), "webgpu", target="webgpu", outputs=["loss", "grad"])
