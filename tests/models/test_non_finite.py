"""Rows that are not numbers, warnings in the result, and a baseline on a provider of its own."""

import warnings

import numpy as np
import pytest

import onnxce
from onnxce import Loss
from tests.support import assert_close, log_softmax
from tests.tiny_models import build, classifier, identity, node, save, tensor

PLAIN = identity(["n", 3])
ELSEWHERE = onnxce.Provider(threads=1)


def changed_by(operator, operand, dtype="f4"):
    ports = [tensor("x", dtype, ["n", 3])], [tensor("logits", dtype, ["n", 3])]
    return build([node(operator, "x operand", "logits")], *ports, {"operand": np.array(operand, dtype)})


def data(row=(0.2, 0.3, 0.5)):
    return {"x": np.array([[0.2, 0.3, 0.5]] * 4 + [row]), "label": np.zeros(5, int)}


@pytest.mark.parametrize("whose", ["the model", "the baseline"])
@pytest.mark.parametrize(
    ("model", "row", "cause"),
    [
        (changed_by("Mul", 1000, "f2"), [0, 100, 1], r"has \+inf, as after an overflow of float16"),
        (changed_by("Mul", 1e30), [0, 1e30, 1], r"has \+inf$"),
        (changed_by("Mul", 1e30), [-1e30] * 3, "is all -inf"),
        (changed_by("Pow", 0.5), [1, -1, 1], "has a NaN"),
    ],
)
def test_a_broken_row_is_named_with_its_model_and_cause(whose, model, row, cause):
    models = (model, PLAIN) if whose == "the model" else (PLAIN, model)
    with pytest.raises(onnxce.InputError, match=f"at row 4: {whose}'s output there {cause}"):
        onnxce.evaluate(models[0], data(row), baseline=models[1])


def test_an_overflow_that_only_the_fused_head_meets():
    nodes = [node("Mul", "x up", "hidden"), node("MatMul", "hidden w", "logits")]
    weights = {"up": np.float16(1000), "w": np.full((3, 3), 1e-4, "f2")}
    model = build(nodes, [tensor("x", "f2", ["n", 3])], [tensor("logits", "f2", ["n", 3])], weights)
    with pytest.raises(onnxce.InputError, match=r"row 4: .*overflow of float16"):
        onnxce.evaluate(model, data([100, -100, 1]))


@pytest.mark.parametrize("provider", [None, ELSEWHERE])
@pytest.mark.parametrize("whose", ["the model", "the baseline"])
def test_a_negative_probability_never_becomes_a_kl(whose, provider):
    models = [changed_by("Sub", [-0.1, 0.1, 0]), PLAIN][:: 1 if whose == "the model" else -1]
    with pytest.raises(onnxce.InputError, match=f"row 4: {whose}'s output there has a NaN or a negative"):
        onnxce.evaluate(
            models[0], data([0.5, 0.05, 0.45]), Loss("probs"), baseline=models[1], baseline_provider=provider
        )


@pytest.mark.filterwarnings("ignore")
def test_infinite_figures_are_put_down_to_the_right_model():
    masking = changed_by("Mul", [1e30, 1, 1])
    result = onnxce.evaluate(PLAIN, data([-1e30, 0, 0]), baseline=masking)
    assert result.warnings == ["the baseline's loss is not finite at the data, row 4: its label has probability 0"]
    result = onnxce.evaluate(changed_by("Add", [0, -np.inf, 0]), data([1, 2, 3]), baseline=PLAIN)
    assert result.kl == np.inf and "KL is not finite at the data, row 0" in result.warnings[-1]


@pytest.mark.filterwarnings("ignore")
def test_figures_stay_in_range_for_probabilities_that_are_not():
    result = onnxce.evaluate(PLAIN, data([2000, 1, 1]), Loss("probs"))
    assert 0 <= result.calibration_error <= 1 and max(row["confidence"] for row in result.worst_rows) == 1


def test_a_large_finite_loss_under_portable_on_the_cpu():
    result = onnxce.evaluate(PLAIN, {"x": np.array([[0, 1e5, 0]]), "label": np.array([0])}, target="portable")
    assert (result.loss, result.warnings, result.device, result.device_kl) == (1e5, [], "CPU", None)


def test_warnings_are_kept_whatever_the_filters_and_strict_fails(cli, tmp_path):
    with warnings.catch_warnings(action="ignore"), pytest.raises(onnxce.StrictError, match="sum to 1") as raised:
        onnxce.evaluate(PLAIN, data(), Loss("logits"), strict=True)
    assert raised.value.result.count == 5
    np.savez("data.npz", **data())
    save(PLAIN, tmp_path / "model.onnx")
    outcome = cli(
        "eval", "model.onnx", "data.npz", "--input-kind", "logits", "--strict", "--json", "--report", "page.html"
    )
    assert outcome.status == 1 and outcome.json["warnings"] == raised.value.result.warnings
    assert "<h2>Warnings</h2>" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert cli("eval", "model.onnx", "data.npz", "--strict", "--input-kind", "probs").status == 0


def test_a_note_is_no_warning():
    with pytest.warns(onnxce.OnnxceNote):
        assert not onnxce.evaluate(classifier(softmax=True), (np.ones((2, 6)), np.zeros(2, int)), strict=True).warnings


@pytest.mark.parametrize(
    "loss", [Loss(), Loss(axis=1, temperature=2), Loss(binary=True)], ids=["last", "inner", "binary"]
)
def test_kl_across_providers_is_that_within_one(loss):
    ports = [tensor("x", "f4", ["n", 4, 3])], [tensor("logits", "f4", ["n", 4, 3])]
    model, random = build([node("Tanh", "x", "logits")], *ports, {}), np.random.default_rng(0)
    x = random.normal(0, 2, (7, 4, 3))
    batch = {"x": x, "label": random.integers(0, 2, loss.position_shape(x.shape))}
    within, across = (
        onnxce.evaluate(model, batch, loss, baseline=identity(["n", 4, 3]), baseline_provider=provider, batch_size=3)
        for provider in (None, ELSEWHERE)
    )
    assert_close([across.kl, across.loss_change], [within.kl, within.loss_change])
    if loss == Loss():
        assert_close(across.kl, (np.exp(log_softmax(x)) * (log_softmax(x) - log_softmax(np.tanh(x)))).sum(-1).mean())


def test_the_baselines_provider_belongs_to_a_checkpoints_job(cli, tmp_path):
    np.savez("data.npz", **data([1, 2, 3]))
    flags = ["eval", save(PLAIN, tmp_path / "model.onnx"), "data.npz", "--checkpoint", "state", "--json"]
    assert cli(*flags, "--baseline-provider", "cpu").refused("compared with itself on cpu")
    assert onnxce.evaluate("model.onnx", "data.npz", checkpoint="state", baseline_provider=ELSEWHERE).kl == 0
    assert cli(*flags).refused("another job")
    assert cli(*flags, "--baseline-provider", "nonsense").refused("'nonsense' is not available")
