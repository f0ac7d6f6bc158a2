"""Real providers, with fallback forbidden. The quick QNN cases are part of `make test`.

`in_ci` keeps the cheapest case of each known fault. QNN computes in float16 whatever the graph says, so there one type
is enough for each target.
"""

import importlib
import json

import numpy as np
import onnx
import pytest

import onnxce
from benchmarks.standard_graphs import HARD_INPUTS, hard_input, standard_graph
from onnxce import Loss
from onnxce.configuration import read_settings, split_settings
from onnxce.evaluation.likelihoods import Likelihoods
from onnxce.evaluation.options import Options
from onnxce.loss import OUTPUTS
from onnxce.models import loss_check
from onnxce.runtime.devices import one_node_model
from onnxce.runtime.providers import installed_names
from onnxce.verification.cases import hard_cases
from onnxce.verification.comparison import Comparator
from onnxce.verification.verify import run_cases
from tests import decoders
from tests.evaluation.test_likelihoods import REQUESTS
from tests.exporters import test_binary_and_scales
from tests.models import test_scores
from tests.rewrites import test_lower
from tests.support import (
    DIGITS,
    ROOT,
    assert_close,
    assert_verifies,
    availability,
    log_softmax,
    random_inputs,
    require,
    run_command,
)
from tests.tiny_models import build, identity, node, statically_quantised, tensor

CONFIGS = sorted((ROOT / "models").rglob("*.toml"))
slow = pytest.mark.providers


@pytest.fixture(params=["own", "portable"])
def target(request, provider):
    return provider if request.param == "own" else "portable"


@slow
@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
@pytest.mark.in_ci("*-loss", "*-image_classifier", "qnn-*-distillation", "openvino-own-language_model")
def test_every_example_configuration(provider, target, path):
    loss, settings = split_settings(read_settings(path))
    if onnxce.load_target(target).static_shapes:
        settings["shape"] = [4 if isinstance(size, str) else size for size in settings["shape"]]
    data = DIGITS / "logits.npz" if path.parent == DIGITS else None
    report = assert_verifies(loss, provider=provider, target=target, data=data, **settings)
    assert list(report.placement) == [report.provider]


@slow
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", HARD_INPUTS)
@pytest.mark.in_ci(
    "qnn-own-*-float16", "qnn-portable-*100-float32", "qnn-portable-*65,536-float32", "webgpu-*", "openvino-*"
)
def test_inputs_that_break_the_standard_graph(provider, target, name, dtype):
    data = hard_input(name)
    model = onnxce.export(Loss(), data["input"].shape, dtype, "int32", target)
    got = onnxce.Session(model, provider).run(input=data["input"].astype(dtype), label=data["label"])
    assert_close(got["loss"], onnxce.reference(Loss(), **data)["loss"], "float16" if provider == "qnn" else dtype)


WEIGHTS = [0.5, 1, 2, 0, 4, 0.25, 3]
LOSSES = {
    "smoothed": (Loss(label_smoothing=0.1, weight="input", reduction="none"), (9, 300)),
    "torch-smoothed": (Loss(label_smoothing=0.2, weight=WEIGHTS, convention="torch", axis=1), (3, 7, 5)),
    "soft-weighted": (Loss(soft_label=True, weight="input", axis=0, reduction="sum"), (7, 4, 3)),
    "soft-torch": (Loss(soft_label=True, weight=WEIGHTS, convention="torch", label_smoothing=0.1), (6, 7)),
    "rank-5": (Loss(axis=2, keepdims=True, ignore_index=1, reduction="none"), (2, 3, 7, 2, 3)),
    "inner-many": (Loss(axis=1, ignore_index=255), (2, 301, 3)),
    "probs": (Loss("probs", ignore_index=1, reduction="none"), (3, 5, 6, 7)),
    "soft-probs": (Loss("probs", soft_label=True, label_smoothing=0.1), (30, 70)),
    "log-probs": (Loss("log_probs", axis=1, weight="input", reduction="sum"), (5, 3, 5, 5)),
    "light-weights": (Loss(weight=[0.01, 0.02, 0.01], reduction="sum"), (8, 3)),
    "sequences": (Loss(weight="input", reduction="none"), (4, 33, 300)),
    "rank-4-many": (Loss(), (2, 2, 2, 257)),
    "large-weights": (Loss(weight=[1000, 1, 300, 5, 100]), (8, 5)),
    "tiny-weights": (Loss(weight=[1e-8, 2e-8, 1e-8]), (8, 3)),
}


@slow
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.in_ci(
    "qnn-own-*-float16", "qnn-*-weights-float32", "qnn-portable-rank-*-float32", "webgpu-*", "openvino-*"
)
def test_every_kind_of_loss_and_output(provider, target, name, dtype):
    loss, shape = LOSSES[name]
    assert_verifies(loss, shape, provider, dtype=dtype, target=target, outputs=OUTPUTS)


@slow
@pytest.mark.parametrize("name", test_binary_and_scales.LOSSES)
def test_binary_losses_and_temperatures(provider, target, name):
    loss, shape = test_binary_and_scales.LOSSES[name]
    # Probabilities have gradients of up to 30,000, which leave float16 no room for a larger scale.
    dtype, scale = ("float32", 64 if loss.input_kind == "logits" else 2) if target == "portable" else ("float16", 1)
    assert_verifies(loss, shape, provider, dtype=dtype, target=target, outputs=loss.outputs, grad_scale=scale)


def test_qnn_tells_a_binary_logit_of_minus_infinity_from_nan(qnn):
    scores, label = np.array([-np.inf, -np.inf, np.nan, -np.nan], "f2"), np.array([0, 1, 1, 0], "i4")
    session = onnxce.Session(onnxce.export(Loss(binary=True, reduction="none"), (4,), "float16", target="qnn"), "qnn")
    np.testing.assert_array_equal(session.run(input=scores, label=label)["loss"], [0, np.inf, np.nan, np.nan])


@slow
@pytest.mark.extended  # CI has a scaled gradient in test_many_classes_or_many_rows.
def test_qnn_keeps_a_long_means_gradient_only_with_a_scale(qnn):
    def check(scale):
        model = onnxce.export(
            Loss(), (512, 8192), "float16", target="qnn", outputs=["grad"], grad_scale=scale, check=False
        )
        session = onnxce.Session(model, "qnn")
        case = next(hard_cases(session.configuration, "float16"))
        comparator = Comparator("float16", session.configuration.target)
        return run_cases(session, session.configuration, comparator, [case])[0]

    with pytest.warns(onnxce.OnnxceWarning, match="grad_scale to 4096"):
        plain = check(1)
    assert not plain.passed and "too small for float16; grad_scale 4096" in plain.note
    assert check(4096).ratio < 0.5  # Every row is within 1% of its scale.


# Lengths with no divisor near the block size, which end just short of a whole block.
UNEVEN = {
    "hard-classes": (Loss(), (4, 1009)),
    "soft-classes": (Loss(soft_label=True, label_smoothing=0.1), (4, 1009)),
    "rows": (Loss(), (251, 3)),
}


@slow
@pytest.mark.parametrize("name", UNEVEN)
@pytest.mark.in_ci("qnn-own-*", "qnn-portable-*-classes", "webgpu-*", "openvino-*")
def test_lengths_that_do_not_fill_their_last_block(provider, target, name):
    assert_verifies(*UNEVEN[name], provider, dtype="float16", target=target)


MANY_CLASSES = ("masked with -inf", "flat", "peaked")
LARGE = {
    "hard-classes": (Loss(reduction="none"), (2, 262144), ("deviation 300", *MANY_CLASSES)),
    "soft-classes": (Loss(soft_label=True, label_smoothing=0.1, weight="input"), (2, 262144), ("flat", "peaked")),
    "hard-rows": (Loss(weight="input"), (100000, 3), ("deviation 300", "impossible target", "all but one row ignored")),
    "soft-rows": (Loss("probs", soft_label=True), (100000, 3), ("ordinary", "peaked")),
}


@slow
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.in_ci("qnn-own-hard-rows", "webgpu-own-*", "openvino-own-*")
def test_many_classes_or_many_rows(provider, target, name):
    """One family takes QNN's simulator up to half a minute, so it runs those in which the size matters."""
    loss, shape, families = LARGE[name]
    dtype = "float32" if target == "portable" else "float16"
    scale = 1024 if (loss.input_kind, loss.reduction) == ("logits", "mean") else 1
    model = onnxce.export(loss, shape, dtype, target=target, outputs=OUTPUTS, grad_scale=scale)
    session = onnxce.Session(model, provider)
    config, comparator = session.configuration, Comparator(dtype, onnxce.load_target(provider))
    cases = [case for case in hard_cases(config, comparator.precision) if provider != "qnn" or case.family in families]
    assert [check for check in run_cases(session, config, comparator, cases) if not check.passed] == []
    assert len(cases) >= len(families)


@slow
@pytest.mark.parametrize("name", ["smoothed", "soft-weighted", "rank-5", "inner-many"])
@pytest.mark.in_ci("*-rank-5")
def test_symbolic_rows_where_the_target_has_them(provider, name):
    loss, shape = LOSSES[name]
    symbolic = [size if axis == loss.class_axis(shape) else f"d{axis}" for axis, size in enumerate(shape)]
    if onnxce.load_target(provider).static_shapes:
        with pytest.raises(onnxce.UnsupportedError, match="static shapes"):
            onnxce.export(loss, symbolic, target=provider)
    else:
        assert_verifies(loss, symbolic, provider, target=provider, outputs=OUTPUTS)


@slow
@pytest.mark.in_ci("webgpu-own", "openvino-own")
def test_mean_over_millions_of_rows(provider, target):
    rows = 1_000_000 if provider == "qnn" else 20_000_000  # Its simulator takes half a minute a million.
    shape = (rows if onnxce.load_target(target).static_shapes else "batch", 2)
    session = onnxce.Session(onnxce.export(Loss(), shape, label_dtype="int32", target=target), provider)
    got = session.run(input=np.zeros((rows, 2), np.float32), label=np.zeros(rows, np.int32))["loss"]
    assert_close(got, np.log(2), "float16" if provider == "qnn" else "float32")


@slow
def test_bfloat16_is_right_or_refused(provider):
    if "bfloat16" in onnxce.load_target(provider).types:
        assert_verifies(Loss(), (16, 300), provider, dtype="bfloat16", target=provider, outputs=OUTPUTS)
    else:
        with pytest.raises(onnxce.UnsupportedError, match="no bfloat16"):
            onnxce.export(Loss(), (16, 300), "bfloat16", target=provider)


@slow
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_fallback_is_an_error_unless_allowed(provider, dtype):
    element = {"float16": "float16", "float32": "float"}[dtype]
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> g ({element}[2, 2] x) => ({element}[2, 2] y, float d)'
        "{ y = Exp(x) f = Cast<to = 1>(y) s = Cast<to = 8>(f) t = Cast<to = 1>(s) d = Det(t) }"
    )
    with pytest.raises(onnxce.ProviderError, match=r"it leaves .*Det.*--allow-fallback"):
        onnxce.Session(model, provider)
    session = onnxce.Session(model, onnxce.Provider(provider, allow_fallback=True))
    assert session.placement["CPUExecutionProvider"] > 0
    assert_close(session.run(x=np.eye(2, dtype=dtype))["d"], np.e**2 - 1, "float16")


@slow
def test_a_float16_node_on_the_cpu_is_reported(provider):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float16[2, 2] x) => (float16 y) { a = Exp(x) [d] y = Det(a) }'
    )
    with pytest.raises(onnxce.ProviderError, match="it leaves Det 'd';"):
        onnxce.Session(model, provider)
    session = onnxce.Session(model, onnxce.Provider(provider, allow_fallback=True))
    session.run(x=np.eye(2, dtype=np.float16))
    assert session.placement["CPUExecutionProvider"] > 0


@slow
@pytest.mark.parametrize("lowering", ["sce", "nll"])
def test_webgpu_takes_the_standard_operators_in_float16_up_to_a_number_of_classes(lowering):
    require("webgpu")
    for shape in ((8, 10), (2, 16384)):
        assert_verifies(Loss(), shape, "webgpu", dtype="float16", target="webgpu", lowering=lowering)
    with pytest.warns(onnxce.OnnxceWarning, match="65,504"):
        vocabulary = onnxce.export(Loss(), (2, 128256), "float16", target="webgpu", lowering=lowering, check=False)
    assert "flat" in {check.family for check in onnxce.verify(vocabulary, "webgpu").failures}
    with pytest.raises(onnxce.InputError, match="known to be wrong"):
        onnxce.Session(vocabulary, "webgpu")
    with pytest.raises(onnxce.UnsupportedError, match="no float32"):
        onnxce.export(Loss(), (8, 10), target="webgpu", lowering=lowering)


@pytest.mark.parametrize("kind", ["probs", pytest.param("log_probs", marks=slow)])
def test_qnn_takes_nll_where_there_is_no_log_softmax(qnn, kind):
    assert_verifies(Loss(kind), (16, 200), "qnn", dtype="float16", target="qnn", lowering="nll")


def test_qnn_refuses_a_graph_for_a_target_without_its_remedies(qnn):
    model = onnxce.export(Loss(soft_label=True), (16, 100), "float16")
    with pytest.raises(onnxce.InputError, match=r"target 'onnx'.*--target qnn"):
        onnxce.Session(model, "qnn")
    assert not onnxce.verify(model, "qnn")
    onnxce.Session(onnxce.export(Loss(), (16, 100), target="portable"), "qnn")


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_qnn_gets_run_time_weights_of_any_size_right(qnn, reduction):
    loss, inputs = Loss(weight="input", reduction=reduction), random_inputs(Loss(), (8, 5), label_dtype="int32")
    session = onnxce.Session(onnxce.export(loss, (8, 5), target="qnn", outputs=["loss", "total_weight"]), "qnn")
    inputs["label"] = inputs["label"].clip(max=3)
    for weight in ([1e-9, 2e-9, 4e-9, 8e-9, 1], [1e5, 2e5, 4e5, 8e5, 1], [1, 2, 4, 8, 1e12]):
        inputs["weight"] = np.float32(weight)
        got, want = session.run(**inputs), onnxce.reference(loss, **inputs)
        assert [got[name] / want[name] for name in got] == pytest.approx([1, 1], rel=1e-2)


def test_qnn_refuses_run_time_weights_that_cannot_be_scaled(qnn):
    session = onnxce.Session(onnxce.export(Loss(binary=True, pos_weight="input"), (2, 3), target="qnn"), "qnn")
    with pytest.raises(onnxce.InputError, match=r"'pos_weight' is 1e\+06"):
        session.run(input=np.ones((2, 3), "f4"), label=np.ones((2, 3), "i4"), pos_weight=np.float32([1, 1, 1e6]))


@slow
def test_webgpu_fails_on_an_empty_batch_and_session_answers_it():
    require("webgpu")
    session = onnxce.Session(onnxce.export(Loss(), ("batch", 4), target="webgpu", outputs=OUTPUTS), "webgpu")
    empty = {"input": np.zeros((0, 4), "f4"), "label": np.zeros(0, "i4")}
    with pytest.raises(onnxce.ProviderError):
        session.engine.run(OUTPUTS, empty)
    answers = {name: (values.tolist(), values.shape) for name, values in session.run(**empty).items()}
    assert answers == {name: (0.0, ()) if name in ("loss", "total_weight") else ([], (0, 4)) for name in OUTPUTS}


@slow
def test_functional_runs_on_the_provider(provider):
    data = hard_input("half of the classes -inf")
    got = onnxce.functional.cross_entropy(**data, provider=provider)
    assert_close(got, onnxce.reference(Loss(), **data)["loss"], "float16")


@slow
@pytest.mark.parametrize("which", ["own", "portable"])
@pytest.mark.in_ci("*-own")
def test_evaluating_the_digits(cli, provider, which):
    flags = [
        "--provider",
        provider,
        "--baseline",
        DIGITS / "model.onnx",
        *["--target", "portable"] * (which != "own"),
    ]
    result = cli("eval", DIGITS / "model.onnx", DIGITS / "test.npz", "--top-k", 2, "--json", *flags).json
    data = np.load(DIGITS / "test.npz")
    log_prob = log_softmax(onnxce.Session(DIGITS / "model.onnx").run(pixels=data["pixels"])["logits"])
    # TensorRT multiplies the model's float32 matrices in TF32, which has float16's precision.
    dtype = "float16" if provider in ("qnn", "tensorrt") else "float32"
    assert_close(result["loss"], -log_prob[np.arange(360), data["label"]].mean(), dtype)
    assert result["top_k_accuracy"] == (np.argsort(-log_prob)[:, :2] == data["label"][:, None]).any(1).mean()
    assert (result["count"], result["correct"], result["kl"]) == (360, 350, 0)
    assert result["device_kl"] < 1e-5 and result["warnings"] == []
    assert list(result["placement"]) == [result["provider"]] != ["CPUExecutionProvider"]


@slow
def test_evaluating_sequences_row_by_row(provider, target, tmp_path):
    data = random_inputs(Loss(), (6, 33, 300))
    options = {"provider": provider, "target": target, "batch_size": 4, "save_rows": tmp_path / "rows.npy"}
    result = onnxce.evaluate(identity(["n", 33, 300]), (data["input"], data["label"]), **options)
    want = onnxce.reference(Loss(reduction="none"), **data)["loss"]
    assert_close(np.load(tmp_path / "rows.npy"), want, "float16" if provider == "qnn" else "float32")
    assert result.count == (data["label"] >= 0).sum()


@slow
@pytest.mark.parametrize("name", test_scores.BINARY)
def test_evaluating_with_a_binary_loss(provider, name):
    test_scores.assert_binary_figures(name, "float16" if provider == "qnn" else "float32", provider=provider)


@slow
@pytest.mark.parametrize("name", ["several losses", "log-sum-exp", "logarithms of probabilities", "local functions"])
def test_lowered_models(provider, target, name):
    original = test_lower.parsed(test_lower.MODELS[name])
    lowered = onnxce.lower(original, target=target)
    test_lower.assert_same_results(original, lowered, provider, "float16" if provider == "qnn" else "float32")


@slow
def test_attaching_with_a_shift(provider):
    data = random_inputs(Loss(), (2, 6, 9), label_dtype="int32")
    model = onnxce.attach(identity([2, 6, 9]), shift=True, loss_only=True, target=provider, label_dtype="int32")
    got = onnxce.Session(model, provider).run(x=data["input"], label=data["label"])["loss"]
    assert_close(got, onnxce.reference(Loss(), data["input"][:, :-1], data["label"][:, 1:])["loss"], "float16")


@slow
@pytest.mark.parametrize("length", [16384, 128256])
def test_a_lowered_float16_softmax_sums_to_1(provider, length):
    model = test_lower.parsed(f"(float16[2, {length}] x) => (float16[2, {length}] p) {{ p = Softmax(x) }}")
    scores = np.random.default_rng(0).normal(0, [[0], [2]], (2, length)).astype("f2")
    got = onnxce.Session(onnxce.lower(model, target=provider), provider).run(x=scores)["p"]
    assert (np.abs(got - np.exp(log_softmax(scores))).sum(1) < 0.02).all()


@slow
def test_qnn_evaluates_a_statically_quantised_model(qnn, tmp_path):
    data = dict(np.load(DIGITS / "test.npz"))
    model = statically_quantised(DIGITS / "model.onnx", tmp_path / "model.onnx", {"pixels": data["pixels"]})
    # QNN has integer kernels of its own, so the logits to compare with come from it too.
    fixed = onnx.load(model)
    for value in (*fixed.graph.input, *fixed.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 360
    logits = onnxce.Session(fixed, "qnn").run(pixels=data["pixels"])["logits"]
    # A CPU without VNNI saturates this model's sums, which as a reference it must not.
    for options in ({}, {"baseline_provider": "cpu"}):
        result = onnxce.evaluate(model, data, provider="qnn", batch_size=360, strict=True, **options)
        assert_close(result.loss, onnxce.reference(Loss(), logits, data["label"])["loss"], "float16")
    assert onnxce.diff(model, data, "qnn", batch_size=360).agrees


@slow
def test_qnn_evaluation_is_refused_where_a_profile_misses_a_fault(qnn):
    profile = onnxce.load_target("qnn")
    careless = profile.model_copy(update={"operators": (*profile.operators, "Pad")})
    loss = Loss(soft_label=True)
    batch = tuple(random_inputs(loss, (4, 1009)).values())
    with pytest.raises(onnxce.ProviderError, match=r"fails a check on logits of shape \(4, 1009\)"):
        onnxce.evaluate(identity(["n", 1009]), batch, loss, provider="qnn", target=careless, batch_size=4)


@slow
def test_openvino_gets_the_profile_of_the_precision_that_it_really_has():
    """HETERO leaves a CPU that has bfloat16 at that precision, though no option says so."""
    require("openvino")
    device = onnxce.Provider("openvino", {"device_type": "HETERO:CPU,CPU"})
    session = onnxce.Session(one_node_model("MatMul"), device)
    is_narrow = session.run(x=np.eye(2, dtype="f4") * np.float32(1 + 2**-13))["y"][0, 0] == 1
    assert (device.target.precision != "float32") == is_narrow and session.device == "HETERO:CPU,CPU"


@slow
def test_the_loss_is_tried_before_any_evaluation(provider, monkeypatch):
    """With a reference that is made wrong, since these providers are right."""
    monkeypatch.setattr(loss_check, "_losses", lambda loss, inputs: np.full(len(inputs["input"]), 99.0))
    batch = tuple(random_inputs(Loss(), (3, 11)).values())
    with pytest.raises(onnxce.ProviderError, match="fails a check"):
        onnxce.evaluate(identity(["n", 11]), batch, provider=provider)
    assert onnxce.evaluate(identity(["n", 11]), batch, provider=provider, check=False).device_kl is None


@slow
def test_device_0_runs_and_an_absent_one_is_refused(provider):
    assert onnxce.Session(one_node_model(), f"{provider}:0").device
    with pytest.raises(onnxce.ProviderError):
        onnxce.Session(one_node_model(), f"{provider}:63")


@slow
def test_the_newest_opset_of_the_profile(provider):
    opset = onnxce.load_target(provider).opsets[1]
    assert_verifies(LOSSES["smoothed"][0], (9, 300), provider, target=provider, opset=opset, outputs=OUTPUTS)


@slow
def test_gpu_build_runs_on_cuda_or_refuses():
    """With no GPU, ONNX Runtime itself would only warn, and run on the CPU."""
    if "cuda" not in installed_names():
        pytest.skip("needs onnxruntime-gpu")
    assert run_command("verify", "--shape", "4,3").returncode == 0
    for flags in ([], ["--allow-fallback"]):
        done = run_command("verify", "--shape", "4,3", "--provider", "cuda", "--json", *flags)
        if availability("cuda").available:
            assert list(json.loads(done.stdout)["placement"]) == ["CUDAExecutionProvider"]
        else:
            assert (done.returncode, done.stdout) == (2, "") and "CUDAExecutionProvider" in done.stderr


@slow
def test_the_provider_is_listed(cli, provider):
    listed = {entry["name"]: entry for entry in cli("providers", "--json").json["providers"]}
    assert listed[provider]["available"] and listed[provider]["target"] == provider


def test_qnn_fails_the_standard_graph_and_passes_ours(qnn):
    bare = standard_graph("nll", (64, 40), "float16", "int32", ignore_index=-100)
    report = onnxce.verify(bare, "qnn", config=Loss())
    assert {"deviation 100", "masked with -inf"} <= {check.family for check in report.failures}
    assert all(check.passed for check in report.checks if check.family == "ordinary")
    assert_verifies(Loss(), (64, 40), "qnn", dtype="float16", target="qnn", outputs=OUTPUTS)


def test_qnn_holds_float32_to_the_float16_tolerance_and_says_so(qnn):
    report = assert_verifies(Loss(soft_label=True), (8, 10), "qnn", target="qnn")
    assert report.precision == "float16" and "float32 graphs in float16" in report.tolerance_note


@pytest.mark.parametrize("scale", [1e-7, 4e4])
def test_qnn_evaluates_with_class_weights_far_from_1(qnn, scale):
    loss = Loss(weight=scale / np.array([50, 20, 5, 2, 1]))
    data = random_inputs(loss, (64, 5))
    result = onnxce.evaluate(identity(["n", 5]), (data["input"], data["label"]), loss, provider="qnn")
    want = onnxce.reference(loss, **data)
    np.testing.assert_allclose([result.loss, result.total_weight], [want["loss"], want["total_weight"]], rtol=1e-2)


def test_qnn_says_when_a_sum_is_beyond_float16(qnn):
    report = onnxce.verify(onnxce.export(Loss(reduction="sum"), (4096, 10), "float16", target="qnn"), "qnn")
    notes = {check.family: check.note for check in report.checks}
    assert report, str(report)
    assert "65,504" in notes["deviation 300"] and not notes["ordinary"]


@pytest.mark.slow
def test_qnn_table_of_lowerings_is_clean_json(qnn):
    done = run_command(
        "verify",
        DIGITS / "loss.toml",
        "--shape",
        "32,1000",
        "--provider",
        "qnn",
        "--lowering",
        "all",
        "--json",
    )
    rows = {row["lowering"]: (row["loads"], row["passed"]) for row in json.loads(done.stdout)["lowerings"]}
    assert rows == {"sce": (False, None), "nll": (True, False), "primitive": (True, True)}
    assert (done.returncode, done.stderr) == (1, "")


def test_qnn_from_a_library_path_with_options(qnn):
    package = importlib.import_module("onnxruntime_qnn")
    flags = ["--provider", "QNNExecutionProvider", "--provider-library", package.get_library_path()]
    good = run_command(
        "verify", "--shape", "8,10", *flags, "--provider-option", f"backend_path={package.get_qnn_htp_path()}"
    )
    assert good.returncode == 0 and "target qnn" in good.stdout
    bad = run_command("verify", "--shape", "8,10", *flags, "--provider-option", "backend_path=missing.so")
    assert bad.returncode == 2 and bad.stderr.startswith("error:")


@slow
@pytest.mark.in_ci("webgpu", "openvino")
def test_likelihoods_of_continuations(provider):
    """Each position sees its own token alone, which every provider can run."""
    nodes = [node("Gather", "embedding input_ids", "hidden"), node("MatMul", "hidden head", "logits")]
    logits = tensor("logits", "f4", ["b", "s", len(decoders.EMBEDDING)])
    model = build(
        nodes,
        [tensor("input_ids", "i4", ["b", "s"])],
        [logits],
        {"embedding": decoders.EMBEDDING, "head": decoders.HEAD},
    )
    table = log_softmax(decoders.EMBEDDING @ decoders.HEAD)
    want = [table[[given[-1], *rest[:-1]], rest].sum() for given, rest in REQUESTS]
    scorer = Likelihoods(model, Options(provider))
    assert_close([each.log_likelihood for each in scorer.of(REQUESTS)], want, "float16")
    assert scorer.run_info["device_kl"] < 1e-3 and "CPUExecutionProvider" not in scorer.run_info["placement"]


@pytest.mark.slow
def test_an_empty_cache_on_qnn(qnn, tmp_path):
    """In a process of its own, since QNN crashes on an empty input."""
    np.save(tmp_path / "ids.npy", np.arange(12))
    done = run_command(
        "perplexity", decoders.saved(tmp_path), tmp_path / "ids.npy", "--context", 16, "--provider", "qnn", "--json"
    )
    assert done.returncode == 0, done.stderr
    assert_close(json.loads(done.stdout)["loss"], decoders.losses(np.arange(12)).mean(), "float16")


def test_qnn_gives_no_number_for_a_nan_of_either_sign(qnn):
    session = onnxce.Session(onnxce.export(Loss(binary=True, reduction="none"), (2,), target="qnn"), "qnn")
    assert not (session.run(input=np.float32([np.nan, -np.nan]), label=np.zeros(2, "i4"))["loss"] < 1e4).any()
