"""The binary loss, the temperature and the gradient's scale: in the reference, and in every target's graph."""

import numpy as np
import onnx
import pytest

import onnxce
from onnxce import Loss
from onnxce.targets import built_in_names
from tests.support import assert_close, assert_verifies, lowerings_for

Z, Y = np.array([[0.5, -2, 30], [0, 1, -1]]), np.array([[1, 0, 0], [-100, 1, 1]])
BINARY = {
    "hard": (Loss(binary=True), (9, 7)),
    "vector": (Loss(binary=True, ignore_index=255, pos_weight=100), (33,)),
    "soft": (Loss(binary=True, soft_label=True, weight="input", pos_weight="input", reduction="none"), (4, 300)),
    "inner": (Loss(binary=True, axis=1, weight=[1, 0, 3], pos_weight=[2, 5, 0.5], label_smoothing=0.1), (2, 3, 5)),
    "tempered": (Loss(binary=True, temperature=0.5, reduction="sum"), (3, 4)),
    "probs": (Loss("probs", binary=True, soft_label=True, pos_weight=[1, 2, 3, 4]), (6, 4)),
    "rank-5": (Loss("probs", binary=True, axis=1, weight="input", reduction="none"), (2, 3, 2, 2, 3)),
}
TEMPERED = {
    "cold": (Loss(temperature=0.07), (6, 300)),
    "distilled": (Loss(temperature=4, soft_label=True, reduction="sum"), (6, 10)),
    "smoothed": (Loss(temperature=1.7, label_smoothing=0.1, axis=1, weight="input", reduction="none"), (2, 5, 3)),
}
LOSSES = BINARY | TEMPERED


def test_the_definition_of_the_binary_loss():
    loss = Loss(binary=True, weight=[1, 2, 3], pos_weight=[4, 5, 6], label_smoothing=0.2, reduction="none")
    yes, log_p, log_not_p = 0.8 * Y + 0.1, -np.log1p(np.exp(-Z)), -np.log1p(np.exp(Z))
    want = -np.array([1, 2, 3]) * ([4, 5, 6] * yes * log_p + (1 - yes) * log_not_p) * (Y >= 0)
    assert_close(onnxce.reference(loss, Z, Y)["loss"], want, "float64")
    mean = onnxce.reference(Loss(**loss.record() | {"reduction": "mean"}), Z, Y)
    assert list(mean) == ["loss", "total_weight", "grad"] and mean["total_weight"] == 5
    assert_close(mean["loss"], want.sum() / 5, "float64")


@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_of_the_reference_by_differences(name):
    loss, shape = LOSSES[name]
    random = np.random.default_rng(0)
    scores, step = random.uniform(0.1, 0.9, shape), random.normal(size=shape) * 1e-6
    label = random.random(shape) if loss.soft_label else random.integers(0, 2, loss.position_shape(shape))
    weights = {name: random.random(shape[loss.axis]) for name in loss.weight_inputs}
    up, down = (onnxce.reference(loss, scores + way * step, label, **weights)["loss"].sum() for way in (1, -1))
    grad = onnxce.reference(loss, scores, label, **weights, grad_scale=8)["grad"]
    assert (grad * step).sum() == pytest.approx(8 * (up - down) / 2, rel=1e-5)


@pytest.mark.parametrize("target", built_in_names())
@pytest.mark.parametrize("name", LOSSES)
def test_every_target(name, target):
    loss, shape = LOSSES[name]
    dtype, scale = ("float16", 1) if len(name + target) % 2 else ("float32", 4096)
    assert_verifies(loss, shape, dtype=dtype, target=target, outputs=loss.outputs, grad_scale=scale)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
@pytest.mark.parametrize("name", ["hard", "vector", "probs", "distilled"])
def test_symbolic_shapes_and_other_types(name, dtype):
    loss, shape = LOSSES[name]
    assert_verifies(loss, ("batch", *shape[1:]), dtype=dtype, outputs=["loss", "grad"])


@pytest.mark.parametrize("name", TEMPERED)
def test_a_temperature_in_every_lowering(name):
    loss, shape = TEMPERED[name]
    for lowering in lowerings_for(loss):
        assert_verifies(loss, shape, lowering=lowering, outputs=loss.outputs)


def test_a_temperature_in_tiles():
    tiny_tiles = onnxce.load_target("cpu").model_copy(update={"tile_bytes": 256})
    assert_verifies(Loss(temperature=3), (64, 40), target=tiny_tiles)


@pytest.mark.parametrize("target", ["onnx", "portable"])
def test_infinite_and_confident_logits(target):
    loss = Loss(binary=True, reduction="none")
    session = onnxce.Session(onnxce.export(loss, (6,), label_dtype="int32", target=target))
    logits = np.array([np.inf, -np.inf, np.inf, -20, 1e5, np.nan], "f4")
    got = session.run(input=logits, label=np.array([1, 0, 0, 0, 0, -100], "i4"))["loss"]
    np.testing.assert_allclose(got, [0, 0, np.inf, np.exp(-20), 1e5, 0], rtol=1e-5, atol=1e-16)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Loss(pos_weight=[1, 2]), "pos_weight is for a binary loss"),
        (lambda: Loss(binary=True, keepdims=True), "keepdims"),
        (lambda: Loss(binary=True, convention="torch"), "convention"),
        (lambda: Loss("log_probs", binary=True), "log_probs"),
        (lambda: Loss("probs", temperature=2), "divides logits"),
        (lambda: Loss(temperature=0), "positive"),
        (lambda: Loss(temperature=float("nan")), "positive"),
        (lambda: onnxce.export(Loss(binary=True), outputs=["softmax"]), "binary loss 'softmax'"),
        (lambda: onnxce.export(Loss(binary=True), lowering="sce"), "no binary form"),
        (lambda: onnxce.export(Loss(binary=True, weight=[1, 2], pos_weight=[1, 2, 3]), ("n", "c")), "has 3 values"),
        (lambda: onnxce.export(Loss(), grad_scale=8), "add grad to the outputs"),
        (lambda: onnxce.export(Loss(), outputs=["grad"], grad_scale=-1), "positive"),
        (lambda: onnxce.export(Loss(temperature=1e-6), (2, 3), target="qnn"), "too far from 1 for float16"),
        (lambda: onnxce.reference(Loss(binary=True), Z, Y + 1), r"label 2 at row 0.*outside \[0, 2\)"),
        (lambda: onnxce.reference(Loss(binary=True, soft_label=True), Z, Y / 1), r"-100.0 at row 1.*\[0, 1\]"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(onnxce.InputError, match=words):
        call()


def test_flags_files_and_metadata(cli, tmp_path):
    top = 'shape = [4, 2]\noutputs = ["grad"]\nGrad_Scale = 64'
    loss = "binary = true\npos_weight = [2, 3]\ntemperature = 2"
    (tmp_path / "loss.toml").write_text(f"{top}\n[loss]\n{loss}")
    flags = [
        "--shape",
        "4,2",
        "--outputs",
        "grad",
        "--grad-scale",
        "64",
        "--binary",
        "--pos-weight",
        "2,3",
        "--temperature",
        "2",
    ]
    assert cli("export", "loss.toml", "-o", "a.onnx").status == cli("export", *flags, "-o", "b.onnx").status == 0
    assert onnx.load("a.onnx") == onnx.load("b.onnx")
    config = onnxce.Session("a.onnx").configuration
    assert (config.loss, config.grad_scale) == (Loss(binary=True, pos_weight=[2, 3], temperature=2), 64)
    assert cli("verify", "a.onnx", "--seed", 1, "--reduction", "mean").status == 0
    assert cli("verify", "a.onnx", "--grad-scale", 32).status == cli("verify", "a.onnx", "--temperature", 3).status == 1


@pytest.mark.parametrize(
    ("shape", "options", "scale"),
    [((512, 8192), {"dtype": "float16"}, 4096), ((1024, 1000), {"target": "qnn"}, 1024)],
)
def test_export_names_a_scale_where_the_gradient_would_underflow(shape, options, scale, recwarn):
    with pytest.raises(onnxce.InputError, match=f"set grad_scale to {scale} "):
        onnxce.export(Loss(), shape, outputs=["grad"], **options)
    onnxce.export(Loss(), shape, outputs=["grad"], grad_scale=scale, **options)
    onnxce.export(Loss(reduction="sum"), shape, outputs=["grad"], **options)
    onnxce.export(Loss(), shape, outputs=["grad"])
    assert not recwarn
