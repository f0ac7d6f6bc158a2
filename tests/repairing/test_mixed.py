"""`repair --baseline`, on what ONNX Runtime's quantisers make. Each result is checked in plain ONNX Runtime."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx.reference
import pytest
from onnxruntime.quantization import QuantFormat, QuantType

import onnxce
from onnxce.errors import InputError
from onnxce.graph.model_files import write_model
from onnxce.repairing import running
from onnxce.repairing.mixed import measuring
from onnxce.repairing.mixed.editing import Editor
from onnxce.repairing.mixed.masks import mend_masks
from onnxce.repairing.repair import _opened
from tests.repairing.quantised import (
    WIDTH,
    attention,
    dynamic,
    features,
    four_bits,
    kl_between,
    layers,
    normal,
    outputs_of,
    sentences,
    static,
)
from tests.support import DIGITS, codes
from tests.tiny_models import build, language_model, node, save, tensor

pytestmark = [pytest.mark.usefixtures("cli"), pytest.mark.filterwarnings("ignore::onnxce.OnnxceNote")]

A16 = {"activation_type": QuantType.QUInt16, "weight_type": QuantType.QUInt8}
U8 = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}


def repaired(model, baseline, data, max_kl, provider="cpu", **options):
    return onnxce.repair(model, data, "out.onnx", provider, baseline=baseline, max_kl=max_kl, **options)


def raised(result):
    return {name: change["rule"] for change in result.changes for name in change.get("tensors", ())}


def operators(path):
    return Counter(each.op_type for each in onnx.load(path).graph.node)


def test_a_mask_and_the_fault_that_it_hides_are_both_mended(cli):
    baseline = save(attention(outlier=400), Path("float/model.onnx"), external=True)
    model = static(attention(outlier=400), sentences(64, seed=1), **U8)
    np.savez("data.npz", **sentences(400))
    before = model.read_bytes()
    flags = "--baseline", baseline, "--max-kl", 0.02, "-o", "out.onnx"
    result = cli("repair", model, "data.npz", *flags, "--json", "--report", "page.html").json
    rules = {name: change["rule"] for change in result["changes"] for name in change["tensors"]}
    assert result["passed"] and rules["masked"] == "mend_range" and rules["stream"] == "widen_activation"
    unseen = sentences(2000, seed=2)
    assert kl_between(baseline, "out.onnx", unseen) < 0.02 < 0.2 < kl_between(baseline, model, unseen)
    assert result["kl_interval"][0] <= result["kl"] <= result["kl_interval"][1] <= 0.02 < result["kl_before"]
    assert 32 <= result["held_out"] < 400 and result["evaluations"] == len(result["mixes"]) <= 60

    graph = onnx.load("out.onnx").graph
    types = {each.name: each.data_type for each in graph.initializer}
    widths = Counter(types[each.input[2]] for each in graph.node if each.op_type == "QuantizeLinear")
    counts = result["precisions"]["activations"]
    assert (widths[onnx.TensorProto.UINT8], widths[onnx.TensorProto.UINT16]) == (counts["8 bits"], counts["16 bits"])
    assert counts["8 bits"] > counts["16 bits"] and result["precisions"]["weights"] == {"8 bits": 6}
    assert result["size"] == Path("out.onnx").stat().st_size and result["size_before"] == len(before)
    assert model.read_bytes() == before and not Path("out.onnx.data").exists()
    onnx.checker.check_model("out.onnx", full_check=True)
    assert "KL against size" in (page := Path("page.html").read_text()) and "stream" in page

    table = cli("repair", model, "data.npz", *flags).out
    assert "8 bits to 16 bits" in table and "these alone add a KL of" in table and "95% interval" in table
    assert "examples a second" in table and "PASS: out.onnx is within a KL of 0.02" in table


@pytest.mark.parametrize(
    ("form", "mask", "options"),
    [
        ("where", -3.4e38, A16),
        ("where", -3.4e38, {"extra_options": {"ActivationSymmetric": True}}),
        ("where", -1e4, U8),
        ("product", -3.4e38, U8),
        ("product", -1e9, A16),
        ("fill", -65504, U8),
    ],
)
def test_a_mask_of_any_form_is_mended_at_no_cost(form, mask, options):
    baseline = attention(mask, form)
    model = static(baseline, sentences(256, seed=1), **options)
    limit = kl_between(baseline, model, sentences(500)) / 4
    result = repaired(model, baseline, sentences(200), limit)
    assert result and [change["rule"] for change in result.changes] == ["mend_range"] and result.evaluations == 2
    assert kl_between(baseline, "out.onnx", sentences(500, seed=2)) < limit
    padded = sentences(50, seed=3)
    other = padded | {"input_ids": np.where(padded["attention_mask"], padded["input_ids"], 7)}
    np.testing.assert_allclose(outputs_of("out.onnx", other), outputs_of("out.onnx", padded), atol=1e-3)


def test_scores_that_are_large_without_a_mask_keep_their_range():
    weights = {"w": normal(np.random.default_rng(0), WIDTH, 4, scale=3000), "b": np.arange(4, dtype="f4")}
    nodes = [node("MatMul", "x w", "raw"), node("Add", "raw b", "scores"), node("Softmax", "scores", "y")]
    baseline = build(nodes, [tensor("x", "f4", ["n", WIDTH])], [tensor("y", "f4", ["n", 4])], weights)
    assert mend_masks(_opened(static(baseline, features(64), **U8))) == []


def test_an_output_of_integers_stays_so():
    baseline = layers(loud_column=60)
    model = onnx.load(static(baseline, features(256, seed=1), **U8))
    (last,) = (each for each in model.graph.node if each.output == ["logits"])
    model.graph.node.remove(last)
    model.graph.output[0].CopyFrom(tensor(last.input[0], "u1", ["n", 8]))
    result = repaired(model, baseline, features(200), 0.02)
    assert result.kl < 0.02 < result.kl_before and "stays_quantised" in codes(result)
    assert outputs_of("out.onnx", features(2)).dtype == np.uint8


def convolutions():
    random = np.random.default_rng(0)
    weights = {
        "k": normal(random, 6, 2, 3, 3),
        "b": normal(random, 6),
        "w": normal(random, 4, 6),
        "shape": [-1, 2, 4, 4],
    }
    nodes = [node("Reshape", "x shape", "image"), node("Conv", "image k b", "sums"), node("Relu", "sums", "maps")]
    nodes += [node("GlobalAveragePool", "maps", "means"), node("Flatten", "means", "flat")]
    nodes.append(node("Gemm", "flat w", "logits", transB=1))
    return build(nodes, [tensor("x", "f4", ["n", WIDTH])], [tensor("logits", "f4", ["n", 4])], weights, opset=12)


def tokens(count, seed=0):
    ids = np.random.default_rng(seed).integers(0, 300, (count, 6))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.ones_like(ids).cumsum(1) - 1}


def renamed(path):
    """As a tool that simplifies the quantised model might leave it."""
    model = onnx.load(path)
    kept = {each.name for each in (*model.graph.input, *model.graph.output)} | {""}
    del model.graph.value_info[:]
    for each in model.graph.initializer:
        each.name += "!"
    for names in (names for each in model.graph.node for names in (each.input, each.output)):
        names[:] = [name if name in kept else f"{name}!" for name in names]
    return save(model, path)


def tied_blocks(baseline, _):
    """As onnxruntime-genai writes a table that is tied to the head."""
    table = onnx.numpy_helper.to_array(baseline.graph.initializer[0])
    ends = [tensor("x", "f4", ["n", WIDTH])], [tensor("y", "f4", None)]
    head = onnx.load(four_bits(build([node("MatMul", "x w", "y")], *ends, {"w": table.T}), is_symmetric=True)).graph
    weights = {
        each.name: onnx.numpy_helper.to_array(each) for each in (*baseline.graph.initializer[1:], *head.initializer)
    }
    options = {"domain": "com.microsoft", "bits": 4, "block_size": 32}
    nodes = [
        node("Reshape", "w_Q4 rows", "packed"),
        node("GatherBlockQuantized", "packed input_ids w_scales", "embedded", **options),
    ]
    nodes += [
        *baseline.graph.node[1:-2],
        node("MatMulNBits", "hidden w_Q4 w_scales", "logits", K=WIDTH, N=len(table), **options),
    ]
    return build(nodes, baseline.graph.input, baseline.graph.output, weights | {"rows": [0, -1]}, opset=21)


QUANTISED = {
    "relu": (layers, features, lambda model, data: static(model, data, **U8)),
    "relu renamed": (layers, features, lambda model, data: renamed(static(model, data, **U8))),
    "relu6": (lambda: layers(clip=1.5), features, lambda model, data: static(model, data, per_channel=True)),
    "a16w8": (layers, features, lambda model, data: static(model, data, **A16)),
    "a8w4": (layers, features, lambda model, data: static(model, data, weight_type=QuantType.QInt4)),
    "a4w8": (
        layers,
        features,
        lambda model, data: static(model, data, activation_type=QuantType.QUInt4, weight_type=QuantType.QUInt8),
    ),
    "pairs per channel": (
        layers,
        features,
        lambda model, data: static(model, data, per_channel=True, extra_options={"AddQDQPairToWeight": True}),
    ),
    "pairs": (layers, features, lambda model, data: static(model, data, extra_options={"AddQDQPairToWeight": True})),
    "convolutions": (convolutions, features, lambda model, data: static(model, data, **U8)),
    "dynamic": (layers, features, lambda model, _: dynamic(model)),
    "dynamic per channel": (layers, features, lambda model, _: dynamic(model, per_channel=True)),
    "dynamic convolutions": (convolutions, features, lambda model, _: dynamic(model)),
    "dynamic tied": (lambda: language_model("tied"), tokens, lambda model, _: dynamic(model)),
    "static tied": (lambda: language_model("tied"), tokens, lambda model, data: static(model, data, **U8)),
    "blocks": (layers, features, lambda model, _: four_bits(model)),
    "symmetric blocks": (layers, features, lambda model, _: four_bits(model, is_symmetric=True, block_size=16)),
    "blocks in QDQ": (layers, features, lambda model, _: four_bits(model, quant_format=QuantFormat.QDQ)),
    "tied blocks": (lambda: language_model("tied"), tokens, tied_blocks),
    "table": (language_model, tokens, lambda model, _: four_bits(model, op_types_to_quantize=("MatMul", "Gather"))),
}


@pytest.mark.parametrize("name", QUANTISED)
def test_each_level_is_nearer_and_the_last_is_the_float_model(name, tmp_path):
    make, data, quantise = QUANTISED[name]
    baseline, inputs = make(), data(64)
    editor = Editor(_opened(quantise(baseline, inputs)), _opened(baseline), 0, tmp_path, is_for_device=False)
    tensors, want, errors = editor.tensors, outputs_of(baseline, inputs), []
    for level in range(1 + max(each.top for each in tensors.raisable)):
        mix = tensors.with_neighbours({each: min(level, each.top) for each in tensors.raisable})
        write_model(editor.edited(mix).model, "mix.onnx", [])
        sizes = Counter(int(np.prod(each.dims)) for each in onnx.load("mix.onnx").graph.initializer)
        assert "tied" not in name or sizes[300 * WIDTH] + sizes[300 * WIDTH // 2] == 1  # It is stored once.
        errors.append(np.linalg.norm(outputs_of("mix.onnx", inputs) - want) / np.linalg.norm(want))
    assert errors == sorted(set(errors), reverse=True) and errors[-1] < 1e-6 and errors[0] > 1e-3
    assert not any("Quantize" in each or each.endswith(("Integer", "NBits")) for each in operators("mix.onnx"))


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_weight_whose_one_scale_is_spoilt_gets_one_for_each_channel(is_dynamic):
    baseline = layers(loud_column=60)
    model = dynamic(baseline) if is_dynamic else static(baseline, features(512, seed=1), **U8)
    result = repaired(model, baseline, features(200), 0.02)
    assert result and raised(result)["w1"] == "per_channel" and result.precisions["weights"] == {"8 bits": 3}
    assert kl_between(baseline, "out.onnx", features(500, seed=2), alone=True) < 0.02
    if is_dynamic:
        assert operators("out.onnx")["MatMulInteger"] == 3 and "per_batch" in codes(result)


def test_only_the_weight_that_needs_it_goes_to_8_bits():
    random = np.random.default_rng(0)
    weights = {"loud": normal(random, WIDTH, 64), "faint": normal(random, WIDTH, 64, scale=0.05)}
    nodes = [node("MatMul", "x loud", "a"), node("MatMul", "x faint", "b"), node("Add", "a b", "logits")]
    baseline = build(nodes, [tensor("x", "f4", ["n", WIDTH])], [tensor("logits", "f4", ["n", 64])], weights)
    result = repaired(four_bits(baseline), baseline, features(200), 0.005)
    assert raised(result) == {"loud": "raise_weight"} and result.precisions["weights"] == {"8 bits": 1, "4 bits": 1}
    assert kl_between(baseline, "out.onnx", features(500, seed=2)) < 0.005 < result.kl_before


def test_a_language_model_has_the_kl_that_compare_gives(monkeypatch):
    baseline, ids = language_model(), np.random.default_rng(0).integers(0, 300, 4096)
    np.save("text.npy", ids)
    model, text = four_bits(baseline), Path("text.npy")
    want = onnxce.compare(baseline, model, text=text, context=128, stride=128).candidates[0].kl
    result = repaired(model, baseline, text, 2 * want, context=128)
    assert result.kl == pytest.approx(want, rel=1e-4) and (result.held_out, result.unit) == (32, "windows")
    monkeypatch.setattr(measuring, "_MOST_STORED", 32 * 40 * 300)  # Of each window, 40 positions.
    assert 0 < abs(repaired(model, baseline, text, 2 * want, context=128).kl / want - 1) < 0.05
    assert repaired(model, baseline, text, want / 2, context=128).kl < want / 2
    with pytest.raises(InputError, match=r"4 different windows, and at least 8 .* 4,096 tokens, or a smaller"):
        repaired(model, baseline, {"input_ids": ids[None, :2048]}, want, context=512)
    with pytest.raises(InputError, match="would share text"):
        repaired(model, baseline, text, want, context=128, stride=2)


@pytest.mark.parametrize("is_static", [False, True])
def test_a_last_softmax_is_not_taken_twice(is_static):
    baseline = layers(last="probabilities")
    model = static(baseline, features(512, seed=1), **U8) if is_static else four_bits(baseline)
    result = repaired(model, baseline, features(200), 0.004)
    p, q = (outputs_of(each, features(1000, seed=2)) for each in (baseline, "out.onnx"))
    assert result and result.kl_before > 0.004 > (p * np.log(p / q)).sum(1).mean()


def test_other_layouts_of_scores_must_be_named():
    random = np.random.default_rng(0)
    nodes = [node("Conv", "x k", "logits")]
    baseline = build(
        nodes, [tensor("x", "f4", ["n", 2, 5])], [tensor("logits", "f4", ["n", 3, 5])], {"k": normal(random, 3, 2, 1)}
    )
    data = {"x": normal(random, 80, 2, 5)}
    model = static(baseline, data, **U8)
    with pytest.raises(InputError, match="--axis"):
        repaired(model, baseline, data, 1)
    z, other = (outputs_of(each, data).astype(float) for each in (baseline, model))
    p, q = (np.exp(each) / np.exp(each).sum(1, keepdims=True) for each in (z, other))
    assert repaired(model, baseline, data, 1, axis=1).kl == pytest.approx((p * np.log(p / q)).sum(1).mean(), rel=1e-3)
    p, q = (1 / (1 + np.exp(-each)) for each in (z, other))
    want = (p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))).mean()
    assert repaired(model, baseline, data, 1, binary=True).kl == pytest.approx(want, rel=1e-3)


def test_a_model_within_the_limit_comes_back_unchanged(cli):
    model, flags = DIGITS / "int8.onnx", ("--baseline", DIGITS / "model.onnx", "-o", "out.onnx")
    result = cli("repair", model, DIGITS / "test.npz", *flags, "--json").json
    assert result["passed"] and result["changes"] == [] and result["held_out"] == 360 and result["max_kl"] == 0.01
    assert Path("out.onnx").read_bytes() == model.read_bytes() and result["evaluations"] == 1
    want = onnxce.compare(DIGITS / "model.onnx", model, data=DIGITS / "test.npz").candidates[0].kl
    assert result["kl"] == result["kl_before"] == pytest.approx(want, rel=0.01)
    assert "is unchanged" in cli("repair", model, DIGITS / "test.npz", *flags).out


def test_a_model_that_is_within_the_limit_only_by_noise_is_raised():
    models, data = (DIGITS / "int4.onnx", DIGITS / "model.onnx"), DIGITS / "test.npz"
    limit = 1.05 * onnxce.compare(*models[::-1], data=data).candidates[0].kl
    result = repaired(*models, data, limit)
    assert result.changes and result.kl_interval[1] <= limit


@pytest.fixture
def runs(monkeypatch):
    """Each model that is measured, with the first examples of the batches that it ran."""
    found, loaded = [], measuring.Scoring.loaded

    def recording(self, *arguments):
        run = loaded(self, *arguments)
        found.append(rows := [])
        return lambda inputs, size: rows.extend(map(float, inputs["x"][:, 0])) or run(inputs, size)

    monkeypatch.setattr(measuring.Scoring, "loaded", recording)
    return found


def test_a_mix_that_fails_on_unseen_data_is_not_delivered(runs):
    baseline, data = layers(), features(400)
    model = static(baseline, features(512, seed=1), **U8)
    limit = kl_between(baseline, model, data) / 2
    assert repaired(model, baseline, data, limit)
    whole, _, *searched, first_fold = runs
    assert len(whole) == 400 and not set(first_fold) & {row for rows in searched for row in rows}
    assert any(len(rows) < max(map(len, searched)) for rows in searched)  # Some stopped early.

    # These lie beyond the calibrated range, which the search's own examples do not show.
    data["x"][np.isin(data["x"][:, 0], first_fold[::4]), 1:] *= 3
    runs.clear()
    result = repaired(model, baseline, data, limit)
    _, _, *searched, last_fold = runs
    failed = [each for each in result.mixes if each["kind"] == "unconfirmed"]
    assert result and failed and result.kl_interval[1] <= limit < failed[0]["kl"] and result.evaluations <= 60
    assert result.held_out == len(last_fold) and not set(last_fold) & {row for rows in searched for row in rows}
    assert kl_between(baseline, "out.onnx", data) < limit


def test_a_confirmed_mix_is_within_its_limit_where_the_calibration_was_too_narrow():
    """A few inputs in a hundred are clipped, and make most of the KL."""
    baseline, plenty = layers(head_scale=1.5), features(20_000, seed=99)
    model = static(baseline, features(64), **U8)
    limit, ratios = 0.4 * kl_between(baseline, model, plenty), []
    for seed in range(1, 7):
        result = repaired(model, baseline, features(200, seed), limit)
        ratios += [kl_between(baseline, "out.onnx", plenty) / limit] if result else []
    assert len(ratios) >= 5 and max(ratios) < 1


def test_a_fault_that_only_a_fused_kernel_has_is_found():
    """The CPU may round the 16-bit input of a quantised Gemm to 8 bits, which it does for no group alone."""
    baseline = attention(outlier=400)
    result = repaired(static(baseline, sentences(64), **A16), baseline, sentences(400, seed=1), 0.01)
    assert result.precisions["weights"]["8 bits"] >= 4 and kl_between(baseline, "out.onnx", sentences(999, 2)) < 0.01


def test_every_position_is_sampled(monkeypatch):
    baseline = language_model()
    places = next(each for each in baseline.graph.initializer if each.name == "places")
    model = onnx.load(four_bits(baseline))
    spoilt = onnx.numpy_helper.to_array(places) * (np.arange(512) > 0)[:, None]
    next(each for each in model.graph.initializer if each.name == "places").raw_data = spoilt.tobytes()
    text = {"input_ids": np.random.default_rng(0).integers(0, 300, (1, 8192))}
    whole = repaired(model, baseline, text, 1, context=16).kl
    monkeypatch.setattr(measuring, "_MOST_STORED", 512 * 4 * 300)
    assert repaired(model, baseline, text, 1, context=16).kl == pytest.approx(whole, rel=0.2)


def test_outputs_that_are_not_judged_are_named():
    baseline = layers()
    baseline.graph.output.append(tensor("h1", "f4", ["n", WIDTH]))
    result = repaired(four_bits(baseline), baseline, features(64), 1)
    assert any("only 'logits'" in each["message"] and "h1" in each["message"] for each in result.findings)


def test_with_no_unseen_data_left_nothing_is_delivered(runs):
    baseline, data = layers(), features(64)
    model = static(baseline, features(512, seed=1), **U8)
    limit = kl_between(baseline, model, data) / 2
    assert repaired(model, baseline, data, limit)
    Path("out.onnx").unlink()
    data["x"][np.isin(data["x"][:, 0], runs[-1]), 1:] *= 4
    result = repaired(model, baseline, data, limit)
    (fault,) = result.remaining
    assert not result and fault["kind"] == "unconfirmed" and "give about 128 examples" in fault["cause"]
    assert result.kl > limit and result.held_out == 0 and not Path("out.onnx").exists()


def test_a_limit_that_only_the_float_model_meets_fails_with_the_best_figure(cli):
    flags = "--baseline", DIGITS / "model.onnx", "--max-kl", 1e-12, "-o", "out.onnx", "--report", "page.html"
    outcome = cli("repair", DIGITS / "int4.onnx", DIGITS / "test.npz", *flags, "--json")
    result = outcome.json
    assert outcome.status == 1 and result["remaining"][0]["kind"] == "limit" and not Path("out.onnx").exists()
    assert 1e-12 < result["kl"] < result["kl_before"] / 100 and result["evaluations"] <= 60
    assert "not confirmed" in Path("page.html").read_text()


@pytest.mark.parametrize("checks", [3, 150])
def test_time_runs_out(cli, monkeypatch, checks):
    ticks = iter(range(10**6))
    monkeypatch.setattr(running.Clock, "seconds", property(lambda _: next(ticks)))
    flags = "--baseline", DIGITS / "model.onnx", "--max-kl", 1e-4, "-o", "out.onnx", "--time-limit", checks
    outcome = cli("repair", DIGITS / "int4.onnx", DIGITS / "test.npz", *flags)
    assert outcome.status == 1 and "time limit" in outcome.out and not Path("out.onnx").exists()
    assert ("best" in outcome.out) == (checks > 3)


def test_bad_input_is_named(cli):
    model, data, baseline = DIGITS / "int4.onnx", DIGITS / "test.npz", ("--baseline", DIGITS / "model.onnx")
    pixels = np.load(data)["pixels"]
    np.savez("few.npz", pixels=pixels[:40])
    np.savez("repeated.npz", pixels=np.tile(pixels[:20], (10, 1)))
    other = onnx.load(DIGITS / "model.onnx")
    for each in other.graph.initializer:
        each.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(each), each.name))
    save(other, Path("other.onnx"))
    operator_form = static(layers(), features(8), quant_format=QuantFormat.QOperator, **U8)
    np.savez("x.npz", **features(99))
    for arguments, words in [
        ((model, "few.npz", *baseline), ["40 different examples", "at least 64"]),
        ((model, "repeated.npz", *baseline), ["20 different examples"]),
        ((model, data, *baseline, "--batch-size", 350), ["at least 700"]),
        ((model, data, "--max-kl", 0.1), ["max_kl 0.1", "--baseline"]),
        ((model, data), ["--provider", "--baseline"]),
        ((model, data, *baseline, "--axis", 0), ["no classes on axis 0"]),
        ((model, data, *baseline, "--max-kl", 0), ["max_kl must be positive"]),
        ((model, data, *baseline, "--reproducer", "folder"), ["--provider"]),
        ((model, data, "--baseline", "other.onnx"), ["not in the baseline"]),
        ((model, data, "--baseline", "missing.onnx"), ["the baseline", "missing.onnx"]),
        ((baseline[1], data, "--baseline", model), ["nothing to raise"]),
        ((operator_form, "x.npz", "--baseline", save(layers(), Path("layers.onnx"))), ["QOperator"]),
    ]:
        assert cli("repair", *arguments, "-o", "out.onnx").refused(*words)
    assert cli("repair", model, data, "--baseline", "other.onnx", "-o", "other.onnx").refused("other.onnx")
    assert not Path("out.onnx").exists()


def test_the_output_has_its_own_weights_and_the_baselines_side_files():
    baseline = save(language_model(), Path("float/model.onnx"), external=True)
    Path("float/config.json").write_text("{}")
    model = save(onnx.load(four_bits(language_model())), Path("small/model.onnx"), external=True)
    np.save("text.npy", np.random.default_rng(0).integers(0, 300, 2048))
    result = repaired(model, baseline, "text.npy", 0.002, context=64)
    assert result and result.size == Path("out.onnx").stat().st_size + Path("out.onnx.data").stat().st_size
    Path("float").rename("a"), Path("small").rename("b")
    assert kl_between(language_model(), "out.onnx", tokens(50)) < 0.002 and Path("config.json").exists()


def test_the_quantisers_leave_logging_alone():
    script = "from onnxce.runtime.quantisers import *; in_blocks(np.ones((32, 2), 'f'), 32, True)"
    script += "; print(logging.root.handlers)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def on_qnn(data, baseline):
    """The KL in a session of its own, without fallback."""
    session, want = onnxce.Session("out.onnx", "qnn"), outputs_of(baseline, data)
    got = np.concatenate(
        [session.run(**{k: v[at : at + 16] for k, v in data.items()})["logits"] for at in range(0, len(want), 16)]
    )
    return float(measuring.kl_divergence(want, got, True).mean())


@pytest.mark.parametrize("options", [A16, {"per_channel": True}], ids=["a16w8", "int8"])
def test_a_mix_is_mended_and_confirmed_on_qnn(qnn, options):
    baseline = attention(outlier=400)
    (relu,) = (each for each in baseline.graph.node if each.op_type == "Relu")
    relu.op_type = "Softsign"  # QNN refuses it.
    model = static(baseline, sentences(256, seed=1), **options)
    result = repaired(model, baseline, sentences(128), 0.02, "qnn", batch_size=16)
    rules = {change["rule"] for change in result.changes}
    assert result and {"mend_range", "write_out"} <= rules and "fold_constant" not in rules
    assert list(result.placement) == ["QNNExecutionProvider"] and result.before_is_on_cpu
    assert options is A16 or raised(result)["stream"] == "widen_activation"
    assert on_qnn(sentences(256, seed=2), baseline) < 0.02 < result.kl_before


def test_a_move_that_qnn_refuses_is_not_made(qnn):
    """It takes a scale for each channel only inside a quantised product."""
    baseline = attention(-30.0)
    table = onnx.numpy_helper.to_array(
        kept := next(each for each in baseline.graph.initializer if each.name == "table")
    )
    loud = np.where(np.arange(len(table))[:, None] + np.arange(WIDTH) == 0, 150, table).astype("f4")
    kept.CopyFrom(onnx.numpy_helper.from_array(loud, "table"))
    model = static(
        baseline,
        sentences(256, seed=1) | {"attention_mask": np.ones((256, 8), "i8")},
        op_types_to_quantize=["Gather", "Gemm"],
        **U8,
    )
    data = sentences(128) | {"attention_mask": np.ones((128, 8), "i8")}
    assert raised(repaired(model, baseline, data, 0.1))["table"] == "per_channel"
    result = repaired(model, baseline, data, 0.1, "qnn", batch_size=16)
    assert result and raised(result)["table"] == "to_float" and not result.before_is_on_cpu
    assert any("refuses" in change["cause"] for change in result.changes) and on_qnn(data, baseline) < 0.1


def test_an_empty_cell_that_spoils_the_baseline_is_named():
    baseline, cells = layers(), features(128)["x"].astype(str)
    cells[70, 3] = ""
    np.savetxt("data.csv", cells, "%s", ",", header=",".join(f"f{at}" for at in range(WIDTH)), comments="")
    with pytest.raises(InputError, match=r"column 'f3' has '' at row 70 \(line 72\): a missing value"):
        repaired(dynamic(baseline), baseline, "data.csv", 0.01)


def test_qnn_gets_no_dynamic_quantisation_that_overflows_and_no_float_model(qnn):
    baseline = layers(loud_column=60)
    result = repaired(dynamic(baseline), baseline, features(128), 0.01, "qnn", batch_size=16)
    assert result and raised(result) == {"h0": "to_float", "w1": "to_float"}
    assert result.precisions["weights"] == {"8 bits": 2, "float": 1} and operators("out.onnx")["MatMulInteger"] == 2
    assert on_qnn(features(64, seed=2), baseline) < 0.01
    Path("out.onnx").unlink()
    result = repaired(four_bits(baseline), baseline, features(128), 0.01, "qnn", batch_size=16)
    assert not result and "only in float" in result.remaining[0]["cause"] and not Path("out.onnx").exists()


def test_qnn_takes_a_large_model_whose_output_is_dequantised(qnn):
    """Only a large one is tried for refusals first."""
    weights = {"w": normal(np.random.default_rng(0), WIDTH, 4096)}
    ends = [tensor("x", "f4", [4, WIDTH])], [tensor("y", "f4", [4, 4096])]
    model = static(build([node("MatMul", "x w", "y")], *ends, weights), features(4), **A16)
    result = onnxce.diff(model, features(4), "qnn")
    assert result.agrees and list(result.placement) == ["QNNExecutionProvider"]


@pytest.mark.parametrize(("options", "last"), [({}, "MatMul"), (A16, "Max")], ids=["shared weight", "a16w8"])
def test_the_cpu_reference_computes_as_onnx_defines_it(options, last):
    nodes = [node("MatMul", "x w", "once"), node(last, "once w" if last == "MatMul" else "once x", "y")]
    ends = [tensor("x", "f4", ["n", WIDTH])], [tensor("y", "f4", ["n", WIDTH])]
    weights, data = {"w": normal(np.random.default_rng(0), WIDTH, WIDTH, scale=0.2)}, features(16)
    model = onnx.load(static(build(nodes, *ends, weights, opset=21), data, **options))
    (want,) = onnx.reference.ReferenceEvaluator(model).run(None, data)
    np.testing.assert_allclose(running.Loaded(_opened(model))(data)["y"], want, atol=1e-3)
