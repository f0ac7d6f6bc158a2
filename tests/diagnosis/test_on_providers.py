"""Whole models on real providers: the check in an evaluation, and `diff`."""

from contextlib import nullcontext

import numpy as np
import onnx
import pytest

import onnxce
from tests.rewrites import test_lower
from tests.support import DIGITS, assert_close, codes, log_softmax, require
from tests.tiny_models import (
    build,
    convolutional,
    embedded_and_normalised,
    identity,
    images,
    node,
    save,
    statically_quantised,
    tensor,
)

slow = pytest.mark.providers


def kl(first, second):
    log_p, log_q = log_softmax(first), log_softmax(second)
    return (np.exp(log_p) * (log_p - log_q)).sum(-1).mean()


def logits_on(provider, model, x):
    fixed = onnx.ModelProto.FromString(model.SerializeToString())
    for value in (*fixed.graph.input, *fixed.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = len(x)
    return onnxce.Session(fixed, provider).run(x=x)["logits"]


@pytest.fixture
def faulty(qnn, cli, tmp_path):
    model, data = embedded_and_normalised()
    np.savez("data.npz", **data)
    save(model, tmp_path / "model.onnx")
    return kl(*(logits_on(each, model, data["x"]) for each in ("cpu", "qnn")))


EVAL = ["eval", "model.onnx", "data.npz", "--provider", "qnn", "--json"]


def test_qnn_evaluation_stops_at_a_layer_that_it_gets_wrong(cli, faulty):
    outcome = cli(*EVAL)
    assert (outcome.status, outcome.out) == (1, "") and "`onnxce diff` with --batch-size 4 --row 0" in outcome.err
    unchecked = cli(*EVAL, "--no-check", "--checkpoint", "state")
    assert (unchecked.status, unchecked.json["device_kl"]) == (0, None)
    assert codes(unchecked.json, "unverified") == ["waived", "device_unchecked"]
    assert cli(*EVAL, "--no-check", "--checkpoint", "state", "--strict").status == 1
    resumed = cli(*EVAL, "--checkpoint", "state")
    assert (resumed.status, resumed.out) == (1, "") and "checkpoint state were wrong" in resumed.err


def test_qnn_against_the_cpu_over_the_whole_data(cli, faulty, tmp_path):
    flags = *EVAL, "--baseline-provider", "cpu", "--checkpoint", "state", "--report", "page.html"
    outcome = cli(*flags, "--no-check")
    result = outcome.json
    assert outcome.status == 1 and codes(result, "wrong") == ["device"] and result["checked_count"] == result["count"]
    assert result["kl"] == pytest.approx(faulty, rel=0.02) == result["device_kl"] and faulty > 0.4
    assert "onnxce diff" in outcome.err and "onnxce diff" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert_close(result["baseline_loss"], onnxce.evaluate("model.onnx", "data.npz").loss)
    assert (result["baseline_provider"], result["device"]) == ("CPUExecutionProvider", "a simulator")
    assert cli(*flags, "--no-check").status == 1


def test_qnn_passes_no_gate_where_it_is_wrong(cli, faulty):
    job = "compare", "model.onnx", "model.onnx", "--data", "data.npz", "--provider", "qnn", "--max-kl", 100
    stopped, judged, waived = cli(*job), cli(*job, "--baseline-provider", "cpu"), cli(*job, "--no-check")
    assert (stopped.status, stopped.out) == (1, "") and "onnxce diff" in stopped.err
    assert judged.status == 1 and "PASS" not in judged.out and "FAIL model.onnx: the device is wrong" in judged.out
    assert waived.status == 0 and "unverified: " in waived.out.splitlines()[-1]


def test_qnn_diff_names_the_pair_and_writes_a_reproducer(cli, faulty):
    outcome = cli("diff", "model.onnx", "data.npz", "--provider", "qnn", "--reproducer", "out", "--json")
    first = outcome.json["first"]
    assert (outcome.status, first["node"], first["examples"]) == (1, "make_normal", [1, 2, 3])
    assert [each.op_type for each in onnx.load("out/model.onnx").graph.node] == ["Add", "LayerNormalization"]
    assert cli("diff", "out/model.onnx", "out/test_data_set_0", "--provider", "qnn").status == 1


@slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loss_only", [False, True])
def test_qnn_diff_finds_it_under_an_attached_loss(faulty, loss_only):
    model = onnxce.attach("model.onnx", target="qnn", dims={"n": 4}, loss_only=loss_only)
    assert onnxce.diff(model, "data.npz", "qnn").first["node"] == "make_normal"


@pytest.mark.parametrize("gain", [pytest.param(2e4, marks=slow), 1e5, pytest.param(1e8, marks=slow)])
def test_qnn_diff_names_the_first_layer_that_overflows(qnn, gain):
    first = onnxce.diff(convolutional(gain), images(), "qnn").first
    assert (first["tensor"], first["op_type"], first["kind"]) == ("conv2", "Conv", "overflow")


@slow
def test_qnn_diff_names_an_underflow_and_an_overflow_in_the_reference(qnn):
    assert onnxce.diff(convolutional(1e-8), images(), "qnn").first["kind"] == "underflow"
    assert onnxce.diff(convolutional(1e5), images(), baseline_provider="qnn").first["kind"] == "overflow"


def clipping():
    """On QNN, its logits stop at 6.55, where a tensor overflows."""
    nodes = [node("Mul", "x up", "large"), node("Relu", "large", "kept"), node("Mul", "kept down", "logits")]
    ports = [tensor("x", "f4", ["n", 2])], [tensor("logits", "f4", ["n", 2])]
    return build(nodes, *ports, {"up": np.float32(1e4), "down": np.float32(1e-4)})


@pytest.mark.parametrize(("top", "is_wrong"), [(6.5, False), (7, True), pytest.param(20, True, marks=slow)])
def test_qnn_evaluation_and_diff_agree_on_confident_rows_where_kl_shows_nothing(qnn, top, is_wrong):
    data = {"x": np.array([[top, 0]] * 2), "label": np.zeros(2, int)}
    verdict = onnxce.diff(clipping(), data, "qnn")
    assert verdict.agrees != is_wrong and verdict.kl < 0.002
    with pytest.raises(onnxce.DeviceError, match=f"off by {verdict.output_error:.1%}") if is_wrong else nullcontext():
        assert onnxce.evaluate(clipping(), data, provider="qnn").device_error == verdict.output_error


def sorted_rows(count):
    x = np.c_[np.linspace(3, 4, count), np.zeros(count)]
    return {"x": x, "label": np.zeros(count, int)}


@pytest.mark.parametrize("kind", ["arrays", "batches", pytest.param("workers", marks=slow)])
def test_qnn_is_checked_on_the_one_batch_of_largest_inputs(qnn, cli, tmp_path, kind):
    data, options = sorted_rows(400), {"provider": "qnn", "batch_size": 4}
    data["x"][333, 0] = 30
    np.savez("data.npz", **data)
    batches = ({name: array[start : start + 8] for name, array in data.items()} for start in range(0, 400, 8))
    options |= {"workers": 2, "checkpoint": "state"} if kind == "workers" else {}
    with pytest.raises(onnxce.DeviceError, match="--batch-size 4 --row 332 "):
        onnxce.evaluate(save(clipping(), tmp_path / "m.onnx"), batches if kind == "batches" else "data.npz", **options)
    if kind == "workers":
        with pytest.raises(onnxce.DeviceError, match="checkpoint state were wrong"):
            onnxce.evaluate("m.onnx", "data.npz", **options, check=False)


def test_qnn_is_checked_on_the_largest_inputs_of_a_checkpoint_that_waived_it(qnn, cli, tmp_path):
    data = sorted_rows(400)
    data["x"][333, 0] = 30
    np.savez("data.npz", **data)
    job = "eval", save(clipping(), tmp_path / "m.onnx"), "data.npz", "--provider", "qnn", "--batch-size", 4
    assert cli(*job, "--checkpoint", "state", "--no-check").status == 0
    outcome = cli(*job, "--checkpoint", "state")
    assert outcome.status == 1 and "--row 332 " in outcome.err


def test_qnn_passes_a_lone_logit_that_is_near_zero_by_chance(qnn):
    w, x = np.random.default_rng(0).normal(size=(2, 32, 1)).astype("f4")
    x = 3 * (x - w * (x.T @ w) / (w.T @ w)).T
    model = build(
        [node("MatMul", "x w", "logits")], [tensor("x", "f4", [1, 32])], [tensor("logits", "f4", [1, 1])], {"w": w}
    )
    result = onnxce.evaluate(model, (x, np.ones((1, 1), int)), onnxce.Loss(binary=True), provider="qnn")
    assert result.device_error > 0.002 and result.warnings == [] and onnxce.diff(model, {"x": x}, "qnn").agrees


def test_qnn_is_checked_on_the_batch_of_highest_loss_and_says_how_much(qnn, cli, tmp_path):
    data, flags = sorted_rows(400), ["--provider", "qnn", "--batch-size", 4]
    np.savez("data.npz", **data)
    outcome = cli("eval", save(clipping(), tmp_path / "m.onnx"), "data.npz", *flags, "--strict")
    assert outcome.status == 0 and "checked against the CPU on 16 batches, 16% of the count" in outcome.out
    data["x"][[0, 333]] = [[6, -50], [0, 30]]  # The first has the largest input, which the Relu hides.
    np.savez("data.npz", **data)
    assert "--row 332 " in cli("eval", "m.onnx", "data.npz", *flags).err


@slow
def test_qnn_stops_where_a_lowering_spoils_only_the_loss_of_widely_spread_logits(qnn, monkeypatch):
    monkeypatch.setattr("onnxce.exporters.ops.safe._EXP_FLOOR", -11.0)
    x = np.c_[np.zeros(4), np.full((4, 4999), -100.0)]
    with pytest.raises(onnxce.DeviceError, match="scores are right, but its loss"):
        onnxce.evaluate(identity(["n", 5000]), (x, np.zeros(4, int)), provider="qnn", batch_size=4)


@pytest.mark.parametrize("whose", ["the model", "the baseline"])
def test_qnn_names_a_row_that_overflows_float16(qnn, whose):
    ports = [tensor("x", "f4", ["n", 5])], [tensor("logits", "f4", ["n", 5])]
    large = build([node("Mul", "x gain", "logits")], *ports, {"gain": np.float32(1000)})
    data = {"x": np.random.default_rng(0).normal(0, 0.001, (8, 5)), "label": np.zeros(8, int)}
    data["x"][6, 2] = 300
    model, baseline = (large, None) if whose == "the model" else (identity(["n", 5]), large)
    with pytest.raises(onnxce.ProviderError, match=rf"{whose}'s output .* row 6: .* 3e\+05 .* overflow of float16"):
        onnxce.evaluate(model, data, provider="qnn", baseline=baseline, batch_size=4)


@slow
def test_qnn_keeps_an_infinite_loss_that_the_cpu_has_too(qnn):
    data = {"x": np.array([[0, 1, -np.inf]] * 2), "label": np.array([0, 2])}
    with pytest.warns(onnxce.OnnxceWarning, match="row 1: its label has probability 0"):
        result = onnxce.evaluate(identity(["n", 3]), data, provider="qnn")
    assert result.loss == np.inf and result.device_kl < 1e-4


@slow
@pytest.mark.filterwarnings("error::onnxce.OnnxceWarning")
@pytest.mark.parametrize("activations", [None, "QUInt8", "QUInt16"])
def test_sound_models_pass(provider, tmp_path, activations):
    path, data = save(convolutional(), tmp_path / "model.onnx"), images(8)
    if activations:
        statically_quantised(path, path, {"x": data["x"]}, activations)
    device = onnxce.Provider(provider, allow_fallback=activations is not None and provider != "qnn")
    result = onnxce.diff(path, data, device)
    assert result and {each["status"] for each in result.tensors} <= {"rounding", "inherited"}
    evaluated = onnxce.evaluate(path, data, provider=device, strict=True)
    assert evaluated.device_kl < 2e-3 and evaluated.device


@slow
@pytest.mark.filterwarnings("ignore")
def test_attached_and_lowered_models_pass(provider):
    data = images()
    attached = onnxce.attach(convolutional(), target=provider, dims={"n": 4}, outputs=["loss", "grad"])
    own = convolutional()
    own.graph.node.append(node("SoftmaxCrossEntropyLoss", "logits label", "loss"))
    own.graph.input.append(tensor("label", "i4", ["n"]))
    own.graph.output[0].CopyFrom(tensor("loss", "f4", []))
    lowered = onnxce.lower(own, target=provider, dims={"n": 4})
    for model in (attached, lowered):
        result = onnxce.diff(model, data, provider)
        assert result and result.tensors[-1]["tensor"] in ("loss", "grad")


@slow
@pytest.mark.filterwarnings("error::onnxce.OnnxceWarning")
def test_quantised_probabilities_raise_no_alarm(provider, tmp_path):
    model = convolutional()
    model.graph.node.append(node("Softmax", "logits", "probs"))
    model.graph.output[0].name = "probs"
    path, data = save(model, tmp_path / "model.onnx"), images(8)
    statically_quantised(path, path, {"x": data["x"]})
    data["label"] = onnxce.Session(path).run(x=data["x"])["probs"].argmax(1)
    device = onnxce.Provider(provider, allow_fallback=provider != "qnn")
    assert onnxce.evaluate(path, data, onnxce.Loss("probs"), provider=device).device_kl < 0.005


@slow
def test_webgpu_diff_names_a_float16_sum_that_overflows():
    require("webgpu")
    model = test_lower.parsed("(float16[2, 128256] x) => (float16[2, 128256] y) { a = Abs(x) y = LogSoftmax(a) }")
    first = onnxce.diff(model, {"x": np.zeros((2, 128256))}, "webgpu").first
    assert (first["tensor"], first["kind"]) == ("y", "overflow")


def precompile(folder, embedded):
    import onnxruntime as ort

    from onnxce.runtime.providers import find_backend

    model, backend, options = (
        onnx.load(DIGITS / "model.onnx"),
        find_backend(onnxce.Provider("qnn")),
        ort.SessionOptions(),
    )
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 100
    options.add_provider_for_devices([backend.plugin_device], backend.options)
    for key, value in {"enable": 1, "file_path": folder / "compiled.onnx", "embed_mode": int(embedded)}.items():
        options.add_session_config_entry(f"ep.context_{key}", str(value))
    ort.InferenceSession(save(model, folder / "source.onnx"), options)
    return folder / "compiled.onnx"


@pytest.mark.parametrize("embedded", [False, pytest.param(True, marks=slow)])
def test_qnn_runs_a_precompiled_model(qnn, cli, tmp_path, embedded):
    path, data = precompile(tmp_path / "shipped", embedded), np.load(DIGITS / "test.npz")
    want = onnxce.Session(DIGITS / "model.onnx").run(pixels=data["pixels"].astype("f4"))["logits"]
    assert kl(want[:100], onnxce.Session(path, "qnn").run(pixels=data["pixels"][:100].astype("f4"))["logits"]) < 1e-5
    outcome = cli("eval", path, DIGITS / "test.npz", "--provider", "qnn", "--json")
    result = outcome.json
    assert_close(result["loss"], onnxce.reference(onnxce.Loss(), want, data["label"])["loss"], "float16")
    assert list(result["loss_placement"]) == list(result["placement"]) == ["QNNExecutionProvider"]
    assert result["device_kl"] is None and len(outcome.err.splitlines()) == 1 and "unchecked" in outcome.err
    assert cli("diff", path, DIGITS / "test.npz", "--provider", "qnn").refused("precompiled", "--baseline")
    assert cli("diff", path, DIGITS / "test.npz", "--provider", "qnn", "--baseline", DIGITS / "model.onnx").status == 0
    checked = ["eval", path, DIGITS / "test.npz", "--provider", "qnn", "--baseline-provider", "cpu", "--strict"]
    assert cli(*checked, "--baseline", DIGITS / "model.onnx").status == 0
    other = onnx.load(DIGITS / "model.onnx")
    other.graph.node.append(node("Neg", "logits", "negated"))
    other.graph.output[0].name = "negated"
    outcome = cli(*checked[:-1], "--baseline", save(other, tmp_path / "other.onnx"))
    assert outcome.status == 1 and "does not give on qnn" in outcome.err and "accuracy" in outcome.out
    assert "precompiled" in cli("attach", path, "-o", "attached.onnx").err
    for binary in path.parent.glob("*.bin"):
        binary.unlink()
        assert cli("eval", path, DIGITS / "test.npz", "--provider", "qnn").refused("binary is missing", binary.name)
