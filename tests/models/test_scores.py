"""Which tensor is scored: the one before a last activation, or behind the model's own loss."""

import numpy as np
import onnx
import pytest

import onnxce
from onnxce import Loss
from tests.support import assert_close, log_softmax, require
from tests.tiny_models import build, node, tensor

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(0, 60, (24, 5)).astype("f4"), RANDOM.integers(0, 5, 24)  # Probabilities underflow.
WANT = onnxce.reference(Loss(), X, Y)["loss"]


def ending_in(*nodes, inputs=(), outputs=None, shape=("n", 5)):
    outputs = outputs or [tensor("out", "f4", shape)]
    return build([node("Max", "x x", "z"), *nodes], [tensor("x", "f4", shape), *inputs], outputs, {})


def with_own_loss(label="label", loss="loss", with_logits=False):
    outputs = [tensor(loss, "f4", []), *[tensor("z", "f4", ["n", 5])] * with_logits]
    nodes = node("LogSoftmax", "z", "lp"), node("NegativeLogLikelihoodLoss", f"lp {label}", loss)
    return ending_in(*nodes, inputs=[tensor(label, "i8", ["n"])], outputs=outputs)


@pytest.mark.parametrize(
    ("last", "kind"),
    [("Softmax", "logits"), ("Softmax", "probs"), ("LogSoftmax", "logits"), ("LogSoftmax", "log_probs")],
)
def test_the_logits_before_a_last_activation_are_taken(cli, last, kind):
    onnx.save(ending_in(node(last, "z", "out")), "model.onnx")
    np.savez("data.npz", x=X, label=Y)
    done = cli("eval", "model.onnx", "data.npz", "--input-kind", kind, "--baseline", "model.onnx", "--json")
    assert_close([done.json["loss"], done.json["baseline_loss"]], [WANT, WANT])
    assert done.json["logits"] == "z" and f"note: the model ends in {last}" in done.err and "warning" not in done.err
    done = cli("attach", "model.onnx", "-o", "out.onnx", "--input-kind", kind, "--json")
    assert done.json["logits"] == "z" and "note:" in done.err
    assert_close(onnxce.Session("out.onnx").run(x=X, label=Y)["loss"], WANT)


def test_a_gradient_with_respect_to_probabilities_is_of_those():
    model, small = ending_in(node("Softmax", "z", "out")), X / 60
    got = onnxce.Session(onnxce.attach(model, Loss("probs"), outputs=["grad"])).run(x=small, label=Y)
    assert_close(got["grad"], onnxce.reference(Loss("probs"), got["out"], Y)["grad"])


def test_an_activation_that_is_not_what_the_loss_expects_is_refused():
    for last, loss, words in [
        (node("Softmax", "z", "out"), Loss("log_probs"), "holds probabilities"),
        (node("Softmax", "z", "out", axis=0), Loss(), "--input-kind probs"),
        (node("Sigmoid", "z", "out"), Loss(), "--binary"),
    ]:
        with pytest.raises(onnxce.InputError, match=words):
            onnxce.evaluate(ending_in(last), (X, Y), loss)


def test_qnn_scores_a_masked_log_softmax():
    require("qnn")
    masked = np.where(np.arange(5) < 4, X / 30, -np.inf).astype("f4")
    result = onnxce.evaluate(ending_in(node("LogSoftmax", "z", "out")), (masked, Y % 4), provider="qnn")
    assert_close(result.loss, onnxce.reference(Loss(), masked, Y % 4)["loss"], "float16")


@pytest.mark.parametrize("made_by", ["the exporter", "lower", "attach"])
def test_a_model_with_a_loss_is_scored_and_given_another(made_by):
    model = with_own_loss()
    model = {"lower": onnxce.lower, "attach": onnxce.attach}.get(made_by, lambda same: same)(model)
    for batch in ({"x": X, "label": Y}, (X, Y), (X, Y, Y)):
        assert_close(onnxce.evaluate(model, batch).loss, WANT)
    loss = Loss(label_smoothing=0.1)
    with pytest.warns(onnxce.OnnxceNote, match="dropped, with 'loss', 'label'"):
        session = onnxce.Session(onnxce.attach(model, loss))
    assert_close(session.run(x=X, label=Y)["loss"], onnxce.reference(loss, X, Y)["loss"])


def test_a_loss_under_other_names_stays_beside_the_logits():
    model = with_own_loss("y", "own", with_logits=True)
    with pytest.warns(onnxce.OnnxceNote, match="'own', stays"):
        got = onnxce.Session(onnxce.attach(model)).run(x=X, y=Y, label=Y)
    assert_close([got["own"], got["loss"]], [WANT, WANT])
    for session in map(
        onnxce.Session, (onnxce.attach(model, loss_only=True), onnxce.attach(with_own_loss("y", "own")))
    ):
        assert (list(session.inputs), session.outputs) == (["x", "label"], ["loss"])


def test_a_loss_on_an_inner_axis_keeps_that_axis():
    own = node("SoftmaxCrossEntropyLoss", "z label", "loss")
    model = ending_in(
        own, inputs=[tensor("label", "i8", ["n", 5])], outputs=[tensor("loss", "f4", [])], shape=["n", 5, 5]
    )
    batch = RANDOM.normal(size=(3, 5, 5)).astype("f4"), Y[:15].reshape(3, 5)
    with pytest.raises(onnxce.InputError, match="--axis 1"):
        onnxce.evaluate(model, batch, Loss(axis=-1))
    assert_close(onnxce.evaluate(model, batch).loss, onnxce.reference(Loss(axis=1), *batch)["loss"])


BINARY = {
    "one output": (Loss(binary=True), (24, 1), (24,)),
    "no class axis": (Loss(binary=True, label_smoothing=0.1), (24,), (24,)),
    "many labels": (Loss(binary=True, pos_weight=[1, 2, 3, 4, 5], weight=[2]), (24, 5), (24, 5)),
    "soft mask": (Loss(binary=True, soft_label=True, axis=1, weight=[1, 3]), (24, 2, 3, 4), (24, 2, 3, 4)),
}


def assert_binary_figures(name, dtype="float32", **options):
    loss, shape, label_shape = BINARY[name]
    random = np.random.default_rng(1)
    x = random.normal(0, 10, shape).astype("f2").astype("f4")
    label = random.random(shape).astype("f4") if loss.soft_label else random.choice([0, 1, -100], shape)
    model = ending_in(node("Sigmoid", "z", "out"), shape=["n", *shape[1:]])
    baseline = build([node("Neg", "x", "logits")], model.graph.input, [tensor("logits", "f4", ["n", *shape[1:]])], {})
    result = onnxce.evaluate(model, (x, label.reshape(label_shape)), loss, baseline=baseline, batch_size=10, **options)
    counts, log_q = label >= 0, log_softmax(np.stack([0 * x, x], -1))
    kl = (np.exp(log_q[..., ::-1]) * (log_q[..., ::-1] - log_q)).sum(-1)[counts].mean()
    want = [onnxce.reference(loss, x, label)["loss"], onnxce.reference(loss, -x, label)["loss"], kl]
    assert_close([result.loss, result.baseline_loss, result.kl], want, dtype)
    assert (result.count, result.correct) == (counts.sum(), ((x > 0) == (label > 0.5))[counts].sum())


@pytest.mark.parametrize("target", ["cpu", "portable"])
@pytest.mark.parametrize("name", BINARY)
def test_a_sigmoid_model_is_scored_with_a_binary_loss(name, target):
    assert_binary_figures(name, target=target)


def test_binary_scores_and_labels_that_do_not_fit():
    model, loss, yes = ending_in(node("Abs", "z", "out")), Loss(binary=True), (X > 0).astype("i8")
    with pytest.raises(onnxce.InputError, match="--input-kind probs"):
        onnxce.evaluate(model, (np.tanh(X), yes), loss)
    with pytest.raises(onnxce.InputError, match=r"with --binary need \(24, 5\)"):
        onnxce.evaluate(model, (X, Y), loss)
    with pytest.raises(onnxce.InputError, match=r"label 2 .* outside \[0, 2\)"):
        onnxce.evaluate(model, (X, 2 * yes), loss)
    with pytest.raises(onnxce.InputTypeError, match="--soft-label"):
        onnxce.evaluate(model, (X, yes / 2), loss)


def parsed(text, inputs="float[n, 5] x", outputs="float[n, 5] out"):
    imports = '["": 17, "local": 1, "com.microsoft": 1]'
    return onnx.parser.parse_model(f"<ir_version: 8, opset_import: {imports}> g ({inputs}) => ({outputs}) {text}")


HIDDEN = {
    "reshaped": """<int64[3] a = {-1, 2, 5}, int64[2] b = {-1, 5}>
        { z = Reshape(x, a) p = Softmax(z) out = Reshape(p, b) }""",
    "transposed": "{ z = Transpose(x) p = Softmax<axis = 0>(z) out = Transpose(p) }",
    "in a function": """{ z = Max(x, x) out = local.last(z) }
        <domain: "local", opset_import: ["": 17]> last (a) => (b) { b = Softmax(a) }""",
    "in float64": "{ z = Cast<to = 11>(x) p = Softmax(z) out = Cast<to = 1>(p) }",
}


@pytest.mark.parametrize("is_lowered", [False, True])
@pytest.mark.parametrize("name", HIDDEN)
def test_an_activation_is_found_behind_what_only_rearranges_it(name, is_lowered):
    model, cpu = parsed(HIDDEN[name]), onnxce.load_target("cpu")
    if is_lowered:
        model = onnxce.lower(model, target=cpu.model_copy(update={"refused_types": {"Softmax": cpu.types}}))
        assert "Softmax" not in {each.op_type for each in model.graph.node}
    assert_close(onnxce.evaluate(model, (X, Y)).loss, WANT)
    for options in ({}, {"loss_only": True}):
        got = onnxce.Session(onnxce.attach(model, Loss("probs"), **options)).run(x=X, label=Y)["loss"]
        assert got.dtype == np.float32
        assert_close(got, WANT)


@pytest.mark.parametrize("loss_only", [False, True])
def test_types_follow_the_output_and_not_the_logits_before_it(loss_only):
    model = parsed("{ z = Cast<to = 10>(x) p = Softmax(z) out = Cast<to = 1>(p) }")
    got = onnxce.Session(onnxce.attach(model, Loss("probs", reduction="none"), loss_only=loss_only)).run(x=X, label=Y)
    assert_close(got["loss"], onnxce.reference(Loss(reduction="none"), X.astype("f2"), Y)["loss"])


def test_an_activation_that_must_stay_is_named():
    with pytest.warns(onnxce.OnnxceNote, match="own LogSoftmax makes the scores"):
        onnxce.evaluate(parsed("{ p = LogSoftmax(x) out = Clip(p) }"), (X, Y), Loss("log_probs"))
    quantised = """<float s = {0.05}, int8 o = {0}>
        { a = QuantizeLinear(x, s, o) b = com.microsoft.QLinearSigmoid(a, s, o, s, o)
          out = DequantizeLinear(b, s, o) }"""
    assert onnxce.Session(onnxce.attach(parsed(quantised), Loss(binary=True))).configuration.loss.input_kind == "probs"
    with pytest.raises(onnxce.InputError, match="--input-kind probs"):
        onnxce.attach(parsed(quantised), Loss("logits", binary=True))
    with pytest.raises(onnxce.InputError, match="own LogSoftmax, which is known to be wrong"):
        onnxce.attach(
            parsed("{ out = LogSoftmax(x) }"), Loss("log_probs"), outputs=["grad"], target="qnn", dims={"n": 4}
        )


@pytest.mark.parametrize("is_lowered", [False, True])
def test_options_of_a_models_own_loss_are_kept(is_lowered):
    text = "<float[5] w = {9, 1, 1, 1, 1}> { z = Max(x, x) loss = SoftmaxCrossEntropyLoss<ignore_index = 0>(z, y, w) }"
    model = parsed(text, "float[n, 5] x, int64[n] y", "float loss")
    model = onnxce.lower(model) if is_lowered else model
    own, attached = onnxce.Session(model).run(x=X, y=Y)["loss"], onnxce.attach(model)
    for source in (model, attached):
        assert_close(onnxce.evaluate(source, (X, Y)).loss, own)
    assert_close(onnxce.Session(attached).run(x=X, label=Y)["loss"], own)
    assert_close(onnxce.evaluate(model, (X, Y), Loss(ignore_index=-100, weight=None)).loss, WANT)
    smoothed = Loss(ignore_index=0, weight=[9, 1, 1, 1, 1], label_smoothing=0.1, convention="torch")
    assert_close(
        onnxce.evaluate(model, (X, Y), Loss(label_smoothing=0.1)).loss, onnxce.reference(smoothed, X, Y)["loss"]
    )


def test_own_weights_that_the_file_lacks_and_own_losses_that_differ_are_refused():
    inputs, plain = "float[n, 5] x, int64[n] y", "{ z = Max(x, x) loss = SoftmaxCrossEntropyLoss(z, y) }"
    weighted = parsed(plain.replace("y)", "y, w)"), f"{inputs}, float[5] w", "float loss")
    with pytest.raises(onnxce.InputError, match="--weight"):
        onnxce.evaluate(weighted, (X, Y))
    other = parsed(plain.replace("Loss", "Loss<ignore_index = 0>"), inputs, "float loss")
    with pytest.raises(onnxce.InputError, match="--ignore-index"):
        onnxce.compare(parsed(plain, inputs, "float loss"), other, data=(X, Y))


def test_what_the_own_loss_reads_comes_before_an_output():
    inputs, own = "float[n, 5] x, int64[n] y", "loss = SoftmaxCrossEntropyLoss(z, y)"
    doubled = parsed(f"{{ out = Max(x, x) z = Add(out, out) {own} }}", inputs, "float loss, float[n, 5] out")
    assert_close(onnxce.evaluate(doubled, (X, Y)).loss, onnxce.Session(doubled).run(x=X, y=Y)["loss"])
    assert_close(onnxce.evaluate(doubled, (X, Y), logits="out").loss, WANT)
    features = parsed(f"{{ out = Concat<axis = 1>(x, x) z = Max(x, x) {own} }}", inputs, "float loss, float[n, 10] out")
    assert onnxce.evaluate(features, (X, Y)).logits == "z"


@pytest.mark.parametrize(
    "read",
    [
        "z = Sin(x)",
        "five = Constant<value_int = 5>() values = Constant<value_floats = [0.0, 2.0]>() "
        "margin = OneHot(y, five, values) z = Sub(out, margin)",
    ],
    ids=["second head", "margin"],
)
def test_an_own_loss_that_reads_other_scores_than_the_output_leaves_the_choice(read):
    text = f"{{ out = Max(x, x) {read} loss = SoftmaxCrossEntropyLoss(z, y) }}"
    model = parsed(text, "float[n, 5] x, int64[n] y", "float loss, float[n, 5] out")
    with pytest.raises(onnxce.InputError, match=r"reads 'z', and not its output 'out'.*--logits"):
        onnxce.evaluate(model, (X, Y))
    assert_close(onnxce.evaluate(model, (X, Y), logits="out").loss, WANT)
