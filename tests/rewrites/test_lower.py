"""`lower` on hand-written graphs. The original, on the CPU, is the reference."""

import json
import warnings

import numpy as np
import onnx
import pytest

import onnxce
from tests.support import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*does not list")
REPLACED = {"SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss", "LogSoftmax", "ReduceLogSumExp"}
SCORES = "float[4, 5, 3] x, int64[4, 3] y"


def parsed(text, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}, "local": 1]> g {text}')


MODELS = {
    "several losses": f"""({SCORES}, float[5] w) => (float a, float[4, 5, 3] lp, float[4, 3] b, float c) {{
        a, lp = SoftmaxCrossEntropyLoss<ignore_index = 2>(x, y, w)
        l = LogSoftmax<axis = 1>(x)
        b = NegativeLogLikelihoodLoss<reduction = "none", ignore_index = 0>(l, y, w)
        c = NegativeLogLikelihoodLoss<reduction = "sum">(x, y) }}""",
    "a LogSoftmax that is an output too": f"""({SCORES}) => (float a, float[4, 5, 3] l) {{
        l = LogSoftmax<axis = 1>(x) a = NegativeLogLikelihoodLoss(l, y) }}""",
    "a LogSoftmax on another axis": f"""({SCORES}) => (float a) {{
        l = LogSoftmax<axis = 2>(x) a = NegativeLogLikelihoodLoss(l, y) }}""",
    "log-sum-exp": """(float[4, 5, 3] x, float[7] v) => (float[5] a, float[1, 1, 1] b, float c, float[7] d) {
        a = ReduceLogSumExp<axes = [0, -1], keepdims = 0>(x) b = ReduceLogSumExp(x)
        c = ReduceLogSumExp<keepdims = 0>(v) d = LogSoftmax<axis = 0>(v) }""",
    "logarithms of probabilities": """(float[4, 5] x) => (float[4, 5] a, float[4, 5] b, float[4, 5] c) {
        p = Softmax(x) a = Log(p) s = Sigmoid(x) b = Log(s)
        one = Constant<value = float {1}>() r = Sub(one, s) c = Log(r) }""",
    "local functions": f"""({SCORES}) => (float a, float[4, 3] b) {{
        a = local.outer<how = "sum">(x, y) b = local.outer<how = "none">(x, y) }}
        <domain: "local", opset_import: ["local": 1]> outer <how> (p, q) => (r) {{
            r = local.inner<how: string = @how>(p, q) }}
        <domain: "local", opset_import: ["": 17]> inner <how> (p, q) => (r) {{
            r = SoftmaxCrossEntropyLoss<reduction: string = @how>(p, q) }}""",
    "branches": f"""({SCORES}, bool c) => (float a) {{ a = If(c) <
        then_branch = t () => (float p) {{ p = SoftmaxCrossEntropyLoss(x, y) }},
        else_branch = e () => (float q) {{ q = ReduceLogSumExp<keepdims = 0>(x) }}> }}""",
    "a scan": """(float[2, 4, 5] x, int64[2, 4] y) => (float[2] a) { a = Scan<num_scan_inputs = 2,
        body = b (float[4, 5] p, int64[4] q) => (float r) { r = SoftmaxCrossEntropyLoss(p, q) }>(x, y) }""",
    "rearranged probabilities": """(float[4, 5] x, int64[5] y) => (float[5, 4] a, float[5, 4] b, float c) {
        p = Softmax(x) t = Transpose(p) a = Log(t) s = Sigmoid(x) u = Transpose(s) b = Log(u)
        l = LogSoftmax<axis = 0>(x) v = Transpose(l) c = NegativeLogLikelihoodLoss(v, y) }""",
    "padded labels": """(float[4, 5, 3] x, int64[3, 2] y) => (float a) {
        p = Constant<value = int64[4] {1, 0, 0, 1}>() none = Constant<value = int64 {-100}>()
        longer = Pad(y, p, none) a = SoftmaxCrossEntropyLoss<ignore_index = -100>(x, longer) }""",
    "labels with other uses": f"""({SCORES}) => (float a, int64[12] flat, int64[4, 3] twice) {{
        s = Constant<value = int64[1] {{12}}>() flat = Reshape(y, s) twice = Mul(y, y)
        three = Constant<value = int64 {{3}}>() none = Constant<value = int64 {{-100}}>()
        pad = Equal(y, three) kept = Where(pad, none, y)
        a = SoftmaxCrossEntropyLoss<ignore_index = -100>(x, kept) }}""",
}


def inputs_for(model):
    random = np.random.default_rng(0)
    arrays = {}
    for name, spec in onnxce.Session(model).inputs.items():
        shape = [size if isinstance(size, int) else 6 for size in spec.shape]
        values = random.normal(0, 2, shape) if spec.dtype.kind == "f" else random.integers(0, 5, shape)
        arrays[name] = np.asarray(np.abs(values) if name == "w" else values).astype(spec.dtype)
    return arrays


def operators(graph):
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from operators(attribute.g)


def assert_same_results(original, lowered, provider="cpu", dtype="float32"):
    onnx.checker.check_model(lowered, full_check=True)
    assert not REPLACED & {each for graph in (lowered.graph, *lowered.functions) for each in operators(graph)}
    inputs, session = inputs_for(original), onnxce.Session(lowered, provider)
    want = onnxce.Session(original).run(**inputs)
    got = session.run(**{name: array.astype(session.inputs[name].dtype) for name, array in inputs.items()})
    assert list(got) == list(want)
    for name, values in got.items():
        assert values.dtype == want[name].dtype
        assert_close(values, want[name], dtype)


@pytest.mark.parametrize("target", ["onnx", "cpu", "webgpu", "portable"])
@pytest.mark.parametrize("name", MODELS)
def test_results_names_and_types_stay_and_a_second_time_changes_nothing(name, target):
    original = parsed(MODELS[name])
    lowered = onnxce.lower(original, target=target)
    assert_same_results(original, lowered)
    assert original == parsed(MODELS[name])
    if (label := onnxce.Session(lowered).inputs.get("y")) is not None:
        assert label.dtype == ("int64" if target in ("onnx", "cpu") else "int32")
    assert onnxce.lower(lowered, target=target) == lowered


@pytest.mark.parametrize("opset", [7, 9, 11, 12, 13, 18, 21, 23])
def test_portable_at_any_opset(opset):
    """Before opset 13, LogSoftmax works on its axis and all later ones."""
    original = parsed("(float[4, 5, 3] x) => (float[4, 5, 3] a) { a = LogSoftmax<axis = 1>(x) }", opset)
    lowered = onnxce.lower(original, target="portable")
    assert_same_results(original, lowered)
    assert lowered.opset_import[0].version == max(opset, 11)


@pytest.mark.parametrize(
    ("target", "dtype", "length", "stays"),
    [
        ("webgpu", "float16", 16384, True),
        ("webgpu", "float16", 16385, False),
        ("webgpu", "float", 128256, True),
        ("portable", "float", 20000, False),
        ("qnn", "float16", 128256, True),
    ],
)
def test_a_softmax_is_replaced_only_where_it_is_unsafe(target, dtype, length, stays):
    original = parsed(f"({dtype}[2, {length}] x) => ({dtype}[2, {length}] p) {{ p = Softmax(x) }}")
    lowered = onnxce.lower(original, target=target)
    assert ("Softmax" in operators(lowered.graph)) == stays
    assert_same_results(original, lowered, dtype="float16")


def test_a_label_that_is_no_class_gives_no_plausible_number():
    lowered = onnxce.lower(parsed(f"({SCORES}) => (float a) {{ a = SoftmaxCrossEntropyLoss(x, y) }}"))
    for label in (-100, 5):
        inputs = {"x": np.zeros((4, 5, 3), "f4"), "y": np.full((4, 3), label)}
        assert np.isnan(onnxce.Session(lowered).run_unchecked(inputs)["a"])
        with pytest.raises(onnxce.InputError, match=f"label {label} at row 0"):
            onnxce.Session(lowered).run(**inputs)


@pytest.mark.parametrize("target", ["onnx", "webgpu"])
def test_sizes_declared_as_minus_one(target):
    original = parsed("(float[-1, 5] x, int64[-1] y) => (float a) { a = SoftmaxCrossEntropyLoss(x, y) }")
    lowered = onnxce.lower(original, target=target)
    assert_same_results(original, lowered)
    assert onnxce.lower(lowered, target=target) == lowered


def test_after_an_operator_whose_shapes_onnx_does_not_know():
    original = parsed(f"""({SCORES}) => (float a, float[4, 5, 3] b) {{
        h = com.microsoft.Gelu(x) a = SoftmaxCrossEntropyLoss(h, y)
        g = com.microsoft.Gelu(x) s = Sigmoid(g) b = Log(s) }}""")
    original.opset_import.add(domain="com.microsoft", version=1)
    assert_same_results(original, onnxce.lower(original))


@pytest.mark.parametrize("activation", ["Softmax", "Sigmoid"])
def test_the_log_of_an_activation_of_unknown_shape_is_replaced_or_named(activation):
    def model(last):
        result = parsed(
            f"(float[4, 4] x) => (float[4, 4] a) {{ h = com.microsoft.Gelu(x) p = {activation}(h) {last} }}"
        )
        result.opset_import.add(domain="com.microsoft", version=1)
        return result

    lowered = onnxce.lower(model("a = Log(p)"), target="qnn")
    assert_same_results(model("a = Log(p)"), lowered)
    assert (onnxce.Session(lowered).run(x=200 * np.eye(4, dtype="f4"))["a"] > -201).all()
    assert activation not in {node.op_type for node in lowered.graph.node}
    with pytest.raises(onnxce.InputError, match=f"Log of a {activation} is wrong.*shape of 'h' is unknown"):
        onnxce.lower(model("t = Transpose(p) a = Log(t)"), target="qnn")
    with pytest.warns(onnxce.OnnxceNote, match="shape of 'h' is unknown"):  # Float32 holds those probabilities.
        onnxce.lower(model("t = Transpose(p) a = Log(t)"), target="cpu")


SYMBOLIC = """(float[n, 6] x, int64[n] y, float[6, 5] w) => (float a) {
    z = MatMul(x, w) r = Relu(z) [own_loss] a = SoftmaxCrossEntropyLoss(r, y) }"""


def test_the_command_lists_what_it_did_and_what_it_cannot_vouch_for(cli):
    onnx.save(parsed(SYMBOLIC), "model.onnx")
    flags = ["--target", "qnn", "--dim", "n=6"]
    assert cli("lower", "model.onnx", "-o", "out.onnx", *flags[:2]).refused("own_loss", "--dim n=SIZE")
    with warnings.catch_warnings():
        warnings.simplefilter("default")
        done = cli("lower", "model.onnx", "-o", "out.onnx", *flags)
    assert "SoftmaxCrossEntropyLoss  own_loss  (6, 5)" in done.out and "'y' is now int32" in done.out
    assert "MatMul (1), Relu (1)" in done.err
    assert_same_results(onnx.load("model.onnx"), onnx.load("out.onnx"))
    again = cli("lower", "out.onnx", "-o", "again.onnx", *flags, "--label-dtype", "int32", "--json").json
    assert (again["replaced"], again["target"]) == ([], "qnn")
    assert onnx.load("again.onnx") == onnx.load("out.onnx")
    (record,) = (json.loads(each.value) for each in onnx.load("out.onnx").metadata_props)
    assert [each["node"] for each in record["replaced"]] == ["own_loss"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["model.onnx", "-o", "model.onnx"], "same file"),
        (["model.onnx", "-o", "out.onnx", "--dim", "m=3"], "no dimension 'm'"),
        (["model.onnx", "-o", "out.onnx", "--target", "webgpu", "--label-dtype", "int64"], "no int64"),
        (["lowered.onnx", "-o", "out.onnx", "--target", "qnn"], "for target 'onnx'"),
        (["lowered.onnx", "-o", "out.onnx", "--label-dtype", "int32"], "no effect"),
    ],
)
def test_refusals_write_nothing(cli, tmp_path, arguments, words):
    onnx.save(parsed(SYMBOLIC), "model.onnx")
    onnxce.lower("model.onnx", "lowered.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert cli("lower", *arguments).refused(words)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("opset", [9, 17])
def test_external_weights_are_copied_and_never_loaded(tmp_path, monkeypatch, opset):
    original = parsed("(float[4, 6] x) => (float[4, 5] a) { z = MatMul(x, w) a = LogSoftmax(z) }", opset)
    original.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(30, dtype="f4").reshape(6, 5) / 9, "w"))
    onnx.save(original, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    (tmp_path / "out").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr("onnx_ir.ExternalTensor._load", lambda _: pytest.fail("a weight was loaded"))
        onnxce.lower(tmp_path / "model.onnx", tmp_path / "out" / "lowered.onnx", "portable")
    assert (tmp_path / "out" / "lowered.onnx.data").stat().st_size == 120
    assert_same_results(onnx.load(tmp_path / "model.onnx"), onnx.load(tmp_path / "out" / "lowered.onnx"))
