"""The search's own logic, on a CPU that is made to get chosen nodes wrong. Real providers have their own tests."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxce
from onnxce.diagnosis import slicer
from onnxce.diagnosis.tensors import gap
from tests import classifiers
from tests.support import assert_close
from tests.tiny_models import (
    build,
    classifier,
    convolutional,
    images,
    language_model,
    node,
    save,
    save_tokenizer,
    statically_quantised,
    tensor,
)

DEVICE = onnxce.Provider(threads=1)
X = {"x": np.random.default_rng(0).normal(size=(4, 8)).astype("f4")}


def chain(*operators):
    """Each operator, as `t0`, `t1` and so on, is followed by a matrix product, `m0`, `m1` and so on."""
    random, nodes, weights, last = np.random.default_rng(0), [], {}, "x"
    for number, operator in enumerate(operators):
        weights[f"w{number}"] = np.linalg.qr(random.normal(size=(8, 8)))[0].astype("f4")
        nodes += [node(operator, last, f"t{number}"), node("MatMul", f"t{number} w{number}", f"m{number}")]
        last = f"m{number}"
    return build(nodes, [tensor("x", "f4", ["n", 8])], [tensor(last, "f4", ["n", 8])], weights)


@pytest.fixture
def spoil(monkeypatch):
    """On DEVICE, multiplies a tensor by `factor`; with `fused`, only where that other tensor stays inside."""
    faults, sound = [], slicer.CompiledParts.engine

    def faulty(parts, model, provider):
        values = ir.convenience.create_value_mapping(model.graph)
        for name, factor, fused in faults if provider == DEVICE else ():
            value, inner = values.get(name), values.get(fused)
            if value is None or value.producer() is None:
                continue
            if fused and (inner is None or inner.producer() is None or inner.is_graph_output()):
                continue
            by = ir.node("Constant", [], {"value": ir.tensor(np.float32(factor))})
            product = ir.node("Mul", [None, by.outputs[0]])
            model.graph.insert_after(value.producer(), [by, product])
            ir.convenience.replace_all_uses_with(value, product.outputs[0], replace_graph_outputs=True)
            product.replace_input_with(0, value)
            value.name, product.outputs[0].name = f"{name}_sound", name
            product.outputs[0].type, product.outputs[0].shape = value.type, value.shape
        return sound(parts, model, provider)

    monkeypatch.setattr(slicer.CompiledParts, "engine", faulty)
    return lambda name, factor, fused=None: faults.append((name, factor, fused))


def statuses(result):
    return {each["tensor"]: each["status"] for each in result.tensors}


@pytest.mark.parametrize("place", range(6))
def test_the_first_wrong_node_is_named_and_later_ones_inherit(spoil, place):
    spoil(f"t{place}", 1.5)
    spoil("m5", -1)
    result = onnxce.diff(chain(*["Tanh"] * 6), X, DEVICE)
    assert not result and result.first["kind"] == "wrong" and result.first["error"] == pytest.approx(0.5, rel=1e-3)
    assert [result.first[key] for key in ("node", "op_type", "tensor")] == [f"make_t{place}", "Tanh", f"t{place}"]
    want = ["rounding"] * 2 * place + ["departs"] + ["inherited"] * (10 - 2 * place) + ["departs"]
    assert list(statuses(result).values()) == want


def test_a_fault_that_exposing_a_tensor_hides(spoil, tmp_path):
    spoil("t2", 2, fused="m1")
    result = onnxce.diff(chain("Tanh", "Sin", "Atan", "Tanh"), X, DEVICE, reproducer=tmp_path / "out")
    assert [each["node"] for each in result.first["nodes"]] == ["make_m1", "make_t2"]
    assert statuses(result)["t2"] == "departs" and "m1" not in statuses(result)

    files = {file.stem: onnx.numpy_helper.to_array(onnx.load_tensor(file)) for file in tmp_path.glob("out/*/*.pb")}
    onnx.checker.check_model(tmp_path / "out/model.onnx", full_check=True)
    assert_close(onnxce.Session(tmp_path / "out/model.onnx").run(t1=files["input_0"])["t2"], files["output_0"])
    assert_close(files["device_output_0"], 2 * files["output_0"])
    assert json.loads((tmp_path / "out/reproducer.json").read_text())["cause"] == result.first["cause"]
    assert not onnxce.diff(tmp_path / "out/model.onnx", tmp_path / "out/test_data_set_0", DEVICE)


@pytest.mark.parametrize(
    ("factor", "kind", "words", "examples"),
    [
        (np.nan, "nan", "NaN", None),
        (np.inf, "overflow", "infinity", None),
        ([[1], [3], [1], [3]], "examples", "1, 3 of 4", [1, 3]),
    ],
)
def test_causes(spoil, factor, kind, words, examples):
    spoil("t1", factor)
    first = onnxce.diff(chain("Tanh", "Cosh", "Neg"), X, DEVICE).first
    assert (first["tensor"], first["kind"], first["examples"]) == ("t1", kind, examples) and words in first["cause"]


def test_an_error_that_the_outputs_do_not_feel_is_not_blamed(spoil):
    spoil("m0", 5)
    model = chain("Tanh", "Sign", "Tanh")
    assert onnxce.diff(model, X, DEVICE)
    spoil("t2", 2)
    assert onnxce.diff(model, X, DEVICE).first["tensor"] == "t2"


def test_rounding_that_builds_up_is_told_from_a_fault_after_it(spoil, tmp_path):
    model = chain(*["Neg"] * 12)
    for number in range(10):
        spoil(f"t{number}", 1.004)
    with pytest.warns(onnxce.OnnxceNote, match="not written"):
        result = onnxce.diff(model, X, DEVICE, reproducer=tmp_path / "out")
    assert result and result.output_error == pytest.approx(1.004**10 - 1, rel=1e-2) and not list(tmp_path.iterdir())
    spoil("t11", 2)
    assert onnxce.diff(model, X, DEVICE).first["tensor"] == "t11"


def test_rounding_that_a_later_node_amplifies_is_called_rounding(spoil):
    nodes = [node("Add", "x big", "raised"), node("Sub", "raised big", "y")]
    spoil("raised", 1.001)
    model = build(nodes, [tensor("x", "f4", [4, 8])], [tensor("y", "f4", [4, 8])], {"big": np.float32(1000)})
    first = onnxce.diff(model, X, DEVICE).first
    assert (first["tensor"], first["kind"]) == ("raised", "rounding")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{}, {"loss_only": True}, {"loss_only": True, "target": "portable"}], ids=str)
def test_an_attached_model_takes_its_labels_and_weights(spoil, options):
    model = onnxce.attach(classifier(4), onnxce.Loss(weight="input"), **options)
    data = {"x": X["x"][:, :6], "Labels": np.array([0, 4, -100, 2], "i2"), "weight": np.arange(1.0, 6)}
    assert onnxce.diff(model, data, DEVICE).output_error == 0
    spoil("hidden", -1)
    assert onnxce.diff(model, data, DEVICE).first["tensor"] == "hidden"


@pytest.mark.parametrize("attached", [False, True])
def test_a_language_model_on_text(spoil, tmp_path, attached):
    (tmp_path / "book.txt").write_text(text := "the cat sat on the mat " * 20)
    model = language_model(cache=True)
    path = save(onnxce.attach(model, shift=True) if attached else model, tmp_path / "model.onnx", external=True)
    save_tokenizer(tmp_path, text)
    (tmp_path / "config.json").write_text('{"head_dim": 8}')
    spoil("so_far", 1.3)
    result = onnxce.diff(path, tmp_path / "book.txt", DEVICE, context=16, row=3, reproducer=tmp_path / "out")
    assert (result.first["op_type"], result.batch_size) == ("CumSum", 2)
    assert {file.name for file in (tmp_path / "out").iterdir()} == {"model.onnx", "reproducer.json", "test_data_set_0"}


def test_the_batch_is_chosen_by_row_and_size(spoil):
    spoil("t0", 2)
    data = {"x": np.concatenate([np.zeros((4, 8)), X["x"]])}
    assert onnxce.diff(chain("Tanh"), data, DEVICE, batch_size=4)
    assert not onnxce.diff(chain("Tanh"), data, DEVICE, batch_size=4, row=4)


def test_a_nan_of_the_reference_is_named():
    with pytest.warns(onnxce.OnnxceWarning, match="Log node 'make_t0'"):
        assert onnxce.diff(chain("Log"), {"x": [[2.0] * 8, [-1.0] * 8]}, DEVICE).warnings
    with pytest.raises(onnxce.InputError, match=r"all NaN.*'make_t0'"):
        onnxce.diff(chain("Log"), {"x": -np.ones((2, 8))}, DEVICE)


def test_an_output_that_is_not_logits_has_no_kl(spoil):
    model = build(
        [node("Mul", "x far", "depth")],
        [tensor("x", "f4", [4, 8])],
        [tensor("depth", "f4", [4, 8])],
        {"far": np.float32(1e4)},
    )
    spoil("depth", 1 + 0.002 * np.arange(8))
    result = onnxce.diff(model, {"x": np.ones((4, 8))}, DEVICE)
    assert result and result.kl is None


def test_a_flipped_tie_is_rounding_and_a_wrong_index_is_not(spoil):
    nodes = [node("Abs", "x", "size"), node("Neg", "size", "logits"), node("ArgMax", "logits", "class", axis=1)]
    outputs = [tensor("class", "i8", [4, 1]), tensor("logits", "f4", [4, 8])]
    spoil("size", 1 - 1e-4 * np.arange(8))
    assert onnxce.diff(build(nodes, [tensor("x", "f4", [4, 8])], outputs, {}), {"x": np.ones((4, 8))}, DEVICE)
    spoil("logits", np.arange(8, 0, -1))
    assert not onnxce.diff(build(nodes, [tensor("x", "f4", [4, 8])], outputs[:1], {}), X, DEVICE)


def test_probabilities_are_compared_with_the_baselines_probabilities():
    """The model stands for a precompiled one, in which no Softmax can be seen."""
    model, baseline = classifier(), classifier(softmax=True)
    model.graph.node.extend([node("Exp", "scores", "e"), node("LpNormalization", "e", "p", p=1)])
    model.graph.output[0].name = "p"
    result = onnxce.diff(model, {"x": X["x"][:, :6]}, baseline=baseline)
    assert result and result.output_error < 1e-5 and result.kl < 1e-9


@pytest.fixture
def quantised(cli, tmp_path):
    np.savez("data.npz", **images(16))
    statically_quantised(save(convolutional(), tmp_path / "float.onnx"), tmp_path / "int8.onnx", {"x": images(16)["x"]})
    return onnx.load("int8.onnx")


def test_a_quantised_model_shows_where_it_loses_most(cli, quantised, tmp_path):
    sound = cli("diff", "int8.onnx", "data.npz", "--baseline", "float.onnx", "--json")
    assert sound.status == 0 and sound.json["first"] is None
    assert {"relu1", "relu2", "relu3"} <= {each["tensor"] for each in sound.json["tensors"]}
    assert all(each["own_error"] < 0.05 for each in sound.json["tensors"])

    weight = next(each for each in quantised.graph.initializer if each.name == "w2_quantized")
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) // 64 * 64, weight.name))
    onnx.save(quantised, "coarse.onnx")
    coarse = cli("diff", "coarse.onnx", "data.npz", "--baseline", "float.onnx", "--report", "page.html")
    assert coarse.status == 1 and "Conv 'make_conv2'" in coarse.out.partition("loses most")[2]
    result = onnxce.diff("coarse.onnx", "data.npz", baseline="float.onnx")
    assert (statuses(result)["relu2"], statuses(result)["relu3"]) == ("departs", "inherited")
    assert result.kl == pytest.approx(onnxce.evaluate("coarse.onnx", "data.npz", baseline="float.onnx").kl, rel=1e-3)
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "Diff FAILED" in page and "Chart: Error along the graph" in page


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--row", 16], ["16 examples", "number 16"]),
        (["--context", 8], ["context 8", "not text"]),
        (["--label", "nothing"], ["'nothing'"]),
        (["--baseline", "float.onnx", "--reproducer", "out"], ["--baseline"]),
        (["--baseline", "other.onnx"], ["model takes"]),
        (["--reproducer", "no/such"], ["no folder"]),
        (["--reproducer", "theirs"], ["not written by"]),
        (["--report", "data.npz"], ["same file"]),
        (["--provider", "nonsense"], ["not available"]),
    ],
)
def test_bad_input(cli, quantised, tmp_path, flags, words):
    save(classifier(), tmp_path / "other.onnx")
    save(classifier(), tmp_path / "theirs" / "model.onnx")
    assert cli("diff", "int8.onnx", "data.npz", *flags).refused(*words)


def test_comparing_the_cpu_with_itself_is_refused(cli, quantised):
    for flags in ([], ["--provider", "CPUExecutionProvider"], ["--baseline", "./float.onnx"]):
        assert cli("diff", "float.onnx", "data.npz", *flags).refused("compared with itself", "--provider")


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([3, -131008, 4], [3, -3e38, 4], 0),
        ([3, 131008, 4], [3, np.inf, 4], 0),
        ([3, 7, 4.5], [3, np.nan, 4], 0.1),
        ([3, 0, 4], [3, -np.inf, 4], np.inf),
        ([3, np.nan, 4], [3, 0, 4], np.inf),
    ],
)
def test_masks_and_infinities_in_a_comparison(got, want, error):
    assert gap(np.array([got], "f4"), np.array([want], "f4"), 1).error == pytest.approx(error)


def test_a_classifiers_json_lines_are_its_examples_and_not_prose(cli):
    classifiers.save_word_tokenizer(classifiers.encoder("a/model.onnx").parent)
    classifiers.encoder("b/model.onnx")
    classifiers.write_json_lines("d.jsonl", text=["very good film", "dull", "bad"], label=["yes", "no", "meh"])
    flags = "diff", "a/model.onnx", "d.jsonl", "--baseline", "b/model.onnx", "--json"
    result = cli(*flags, "--classes", "no,yes,meh").json
    assert result["agrees"] and result["batch_size"] == 3
    assert {tuple(each["shape"]) for each in result["tensors"]} >= {(3, 5, 3), (3, 3)}
    assert cli(*flags, "--classes", "no,yes,other").refused("'meh'", "row 2")


def test_arrays_are_read_along_the_batch_axis(spoil):
    nodes = [node("ReduceSum", "x zero", "sum", keepdims=0), node("Tanh", "sum", "logits")]
    model = build(
        nodes, [tensor("x", "f4", ["time", "batch", 3])], [tensor("logits", "f4", ["batch", 3])], {"zero": [0]}
    )
    data = {"x": np.random.default_rng(0).normal(size=(6, 4, 3)).astype("f4")}
    assert [onnxce.diff(model, data, DEVICE, batch_axis=axis).batch_size for axis in (0, 1)] == [6, 4]


def logits_shape(model, data):
    return next(each["shape"] for each in onnxce.diff(model, data, DEVICE).tensors if each["tensor"] == "logits")


def test_a_language_models_arrays_are_fed_as_they_were_saved(tmp_path):
    ids = np.random.default_rng(0).integers(1, 30, (4, 16))
    with_positions = {"input_ids": ids, "position_ids": np.tile(np.arange(16), (4, 1))}
    classifiers.write_json_lines(tmp_path / "d.jsonl", **{name: each.tolist() for name, each in with_positions.items()})
    for data in ({"input_ids": ids}, with_positions, tmp_path / "d.jsonl"):
        assert logits_shape(language_model(), data)[:2] == [4, 16]
    assert logits_shape(language_model(), {"input_ids": ids[:, :1]})[:2] == [4, 1]


def test_an_encoder_decoders_arrays_are_not_text():
    nodes = [node("Add", "input_ids decoder_input_ids", "both"), node("Gather", "table both", "logits")]
    inputs = [tensor(name, "i8", ["b", "s"]) for name in ("input_ids", "decoder_input_ids")]
    model = build(nodes, inputs, [tensor("logits", "f4", ["b", "s", 5])], {"table": np.eye(5, dtype="f4")})
    assert logits_shape(model, dict.fromkeys(["input_ids", "decoder_input_ids"], np.ones((3, 4), int))) == [3, 4, 5]


def test_a_language_models_texts_and_ids_are_cut_into_windows(tmp_path):
    model, text = save(language_model(), tmp_path / "model.onnx"), "the cat sat on the mat " * 200
    save_tokenizer(tmp_path, text)
    classifiers.write_json_lines(tmp_path / "reviews.jsonl", text=[text, text], label=[0, 1])
    np.save(tmp_path / "ids.npy", ids := np.arange(2000) % 29 + 1)
    for data in (tmp_path / "reviews.jsonl", tmp_path / "ids.npy", {"input_ids": ids}):
        assert logits_shape(model, data)[:2] == [2, 512]
