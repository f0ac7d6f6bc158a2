"""Models, labels and flags that do not belong together, and could still give a plausible number."""

import numpy as np
import pytest

import onnxce
from onnxce import Loss
from tests.support import assert_close, log_softmax
from tests.tiny_models import build, classifier, identity, language_model, node, save, tensor

RANDOM = np.random.default_rng(0)
LOGITS, LABEL = RANDOM.normal(0, 3, (40, 5)), RANDOM.integers(0, 5, 40)
LOG_PROB = log_softmax(LOGITS)
WANT = -LOG_PROB[np.arange(40), LABEL].mean()
SCORES = {"logits": LOGITS, "probs": np.exp(LOG_PROB), "log_probs": LOG_PROB}
MODEL = identity(["n", 5])


@pytest.mark.parametrize(
    ("given", "taken_as", "words"),
    [
        ("probs", "logits", "sum to 1, as probabilities do"),
        ("logits", "log_probs", "do not sum to 1"),
        ("probs", "log_probs", "do not sum to 1"),
    ],
)
def test_one_kind_of_scores_taken_for_another_gives_a_warning(given, taken_as, words):
    with pytest.warns(onnxce.OnnxceWarning, match=words):
        onnxce.evaluate(MODEL, {"x": SCORES[given], "label": LABEL}, Loss(taken_as))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", SCORES)
def test_the_right_kind_of_scores_gives_none(kind):
    assert_close(onnxce.evaluate(MODEL, {"x": SCORES[kind], "label": LABEL}, Loss(kind), baseline=MODEL).loss, WANT)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", SCORES)
def test_a_nan_that_the_model_gives_for_another_class_than_the_label(kind):
    ports = [tensor(name, "f4", ["n", 5]) for name in ("x", "divisor", "y")]
    model = build([node("Div", "x divisor", "y")], ports[:2], ports[2:], {})
    data = {"x": SCORES[kind].copy(), "divisor": np.ones((40, 5)), "label": LABEL.copy()}
    data["x"][7, LABEL[7] - 1] = data["divisor"][7, LABEL[7] - 1] = 0
    with pytest.raises(onnxce.InputError, match=r"NaN.* at row 7"):
        onnxce.evaluate(model, data, Loss(kind))
    data["label"][7] = -100
    assert onnxce.evaluate(model, data, Loss(kind)).count == 39


def averaged_probabilities():
    nodes = [node("Softmax", "x", "p"), node("Mean", "p p", "y")]
    return build(nodes, [tensor("x", "f4", ["n", 5])], [tensor("y", "f4", ["n", 5])], {})


def test_a_baseline_that_gives_probabilities():
    with pytest.warns(onnxce.OnnxceWarning, match="the baseline's scores sum to 1"):
        onnxce.evaluate(MODEL, {"x": LOGITS, "label": LABEL}, Loss("logits"), baseline=averaged_probabilities())
    result = onnxce.evaluate(MODEL, {"x": LOGITS, "label": LABEL}, baseline=averaged_probabilities())
    assert_close([result.loss, result.baseline_loss, result.kl], [WANT, WANT, 0])
    with pytest.warns(onnxce.OnnxceNote, match="the baseline ends in Softmax"):
        result = onnxce.evaluate(classifier(), {"x": np.ones((1, 6)), "label": [0]}, baseline=classifier(softmax=True))
    assert_close([result.loss_change, result.kl], [0, 0])


def test_the_output_that_suits_the_input_kind_is_taken():
    nodes = [node("Abs", "x", "features"), node("Softmax", "x", "p")]
    outputs = [tensor(name, "f4", ["n", 5]) for name in ("features", "p")]
    model = build(nodes, [tensor("x", "f4", ["n", 5])], outputs, {})
    assert_close(onnxce.evaluate(model, {"x": LOGITS, "label": LABEL}, Loss("probs")).loss, WANT)


def test_hidden_states_are_not_taken_for_logits():
    shape = ["n", 5]
    model = build(
        [node("Abs", "x", "last_hidden_state")],
        [tensor("x", "f4", shape)],
        [tensor("last_hidden_state", "f4", shape)],
        {},
    )
    with pytest.raises(onnxce.InputError, match=r"no output looks like.*last_hidden_state"):
        onnxce.evaluate(model, {"x": LOGITS, "label": LABEL})


@pytest.mark.parametrize("soft", [False, True])
def test_a_single_sigmoid_output_is_refused(soft):
    label = (LABEL[:, None] > 2).astype("f4" if soft else "i8")
    with pytest.raises(onnxce.InputError, match="needs --binary"):
        onnxce.evaluate(identity(["n", 1]), {"x": LOGITS[:, :1], "label": label}, Loss(soft_label=soft))


def test_soft_labels_along_another_axis():
    logits = RANDOM.normal(size=(2, 3, 4, 5)).astype("f4")
    label = np.moveaxis(np.eye(3, dtype="f4")[RANDOM.integers(0, 3, (2, 4, 5))], -1, 1)
    model, right = identity(["n", 3, 4, 5]), Loss(soft_label=True, axis=1)
    with pytest.raises(onnxce.InputError, match="they fit --axis 1"):
        onnxce.evaluate(model, (logits, label), Loss(soft_label=True))
    assert_close(onnxce.evaluate(model, (logits, label), right).loss, onnxce.reference(right, logits, label)["loss"])


def test_soft_labels_that_are_no_distribution_count_with_a_warning():
    label = np.eye(5)[LABEL]
    label[:3] *= 2
    with pytest.warns(onnxce.OnnxceWarning, match="in 3 of 40 rows"):
        result = onnxce.evaluate(MODEL, (LOGITS, label), Loss(soft_label=True))
    assert_close(result.loss, -(label * LOG_PROB).sum(1).mean())


@pytest.mark.parametrize("dtype", [bool, "u1", "i8"])
def test_one_hot_labels_of_any_type(dtype):
    assert_close(onnxce.evaluate(MODEL, (LOGITS, np.eye(5, dtype=dtype)[LABEL]), Loss(soft_label=True)).loss, WANT)


def test_true_and_false_are_classes():
    logits, label = LOGITS[:, :2], LABEL > 2
    want = -log_softmax(logits)[np.arange(40), label.astype(int)].mean()
    assert_close(onnxce.evaluate(identity(["n", 2]), (logits, label)).loss, want)


@pytest.mark.parametrize("dtype", ["u2", "u8"])
def test_unsigned_labels_can_be_shifted(dtype):
    result = onnxce.evaluate(identity(["n", 40, 5]), (LOGITS[None], LABEL[None].astype(dtype)), shift=True)
    assert_close(result.loss, -LOG_PROB[np.arange(39), LABEL[1:]].mean())


@pytest.mark.parametrize("wrong", [(2, 7, 6), (2, 3, 7)])
def test_labels_of_another_shape_in_a_later_file(cli, tmp_path, wrong):
    model = save(identity(["n", 3, "height", "width"], declared=[None] * 4), tmp_path / "m.onnx")
    np.savez("first.npz", x=np.zeros((2, 3, 4, 5)), label=np.zeros((2, 4, 5), int))
    np.savez("good.npz", x=np.zeros((2, 3, 6, 7)), label=np.zeros((2, 6, 7), int))
    np.savez("bad.npz", x=np.zeros((2, 3, 6, 7)), label=np.zeros(wrong, int))
    assert cli("eval", model, "first.npz", "good.npz", "--axis", 1, "--json").json["count"] == 40 + 84
    assert cli("eval", model, "first.npz", "bad.npz", "--axis", 1).refused("bad.npz", str(wrong), "(2, 6, 7)")


def test_arguments_of_the_wrong_kind(tmp_path):
    with pytest.raises(onnxce.InputTypeError, match=r"unknown option 'batchsize'.*batch_size"):
        onnxce.evaluate(MODEL, (LOGITS, LABEL), batchsize=4)
    with pytest.raises(onnxce.InputTypeError, match=r"unknown option 'shifted'.*shift"):
        onnxce.attach(MODEL, shifted=True)
    with pytest.raises(onnxce.InputError, match=r"expected an onnxce\.Loss"):
        onnxce.evaluate(MODEL, (LOGITS, LABEL), "cpu")
    with pytest.raises(onnxce.InputError, match=r"expected an onnxce\.Loss, not 'out\.onnx'"):
        onnxce.attach(MODEL, "out.onnx")
    with pytest.raises(onnxce.InputError, match="token ids must be integers"):
        onnxce.perplexity(language_model(), [[1, 2, 3], [4, 5.5]])
    with pytest.raises(onnxce.InputError, match=r"\.html"):
        onnxce.write_report(onnxce.evaluate(MODEL, (LOGITS, LABEL)), tmp_path / "model.onnx")
