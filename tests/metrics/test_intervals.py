import json

import numpy as np
import pytest
from scipy import stats

import onnxce
from onnxce.data.batch import Batch
from onnxce.metrics.intervals import Intervals, critical_t
from onnxce.metrics.metric import Metrics
from onnxce.models.scores import Scores
from tests.classifiers import write_lines
from tests.support import log_softmax
from tests.tiny_models import build, language_model, node, save, save_tokenizer, tensor

pytestmark = pytest.mark.filterwarnings("ignore::onnxce.OnnxceWarning")


def reader_of(name, shape):
    return build(
        [node("Max", f"{name} {name}", "logits")], [tensor(name, "f4", shape)], [tensor("logits", "f4", shape)], {}
    )


def test_students_t():
    for degrees in (*range(1, 40), 100, 999, 10**5, 10**7, 10**12):
        assert critical_t(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=2e-7)


@pytest.mark.parametrize("shape", [(2, 4), (57, 4), (23, 6, 4), (9, 3, 5, 4)], ids=str)
def test_intervals_are_those_of_a_paired_t_test_on_examples(shape):
    random = np.random.default_rng(1)
    label, a = random.integers(0, 4, shape[:-1]), random.normal(size=shape).astype("f4")
    b = a + random.normal(size=shape).astype("f4") * 2
    models = [reader_of(name, ["n", *shape[1:]]) for name in "ab"]
    (result,) = onnxce.compare(*models, data={"a": a, "b": b, "label": label}, batch_size=5).candidates

    def means(values):
        return values.reshape(len(values), -1).mean(1)

    losses = [means(-np.take_along_axis(log_softmax(each), label[..., None], -1)) for each in (b, a)]
    right = [each.argmax(-1) == label for each in (b, a)]
    assert result.loss_change_interval == pytest.approx(stats.ttest_rel(*losses).confidence_interval(), abs=1e-5)
    by_t_test = tuple(stats.ttest_rel(*map(means, right)).confidence_interval())
    unseen = stats.binomtest(0, shape[0], alternative="less").proportion_ci().high
    assert result.accuracy_change_interval == pytest.approx(by_t_test if np.ptp(by_t_test) else (-unseen, unseen))
    assert result.loss_standard_error == result.loss_standard_error_by_unit
    assert result.loss_standard_error_by_unit == pytest.approx(stats.sem(losses[0]), rel=1e-5)
    assert (result.turned_right, result.turned_wrong) == ((right[0] > right[1]).sum(), (right[0] < right[1]).sum())
    assert (result.unit, result.units) == ("example", shape[0])


def test_weights_and_ignored_examples():
    random, weight = np.random.default_rng(0), np.array([1, 5, 0.5])
    x, label = random.normal(size=(40, 3)).astype("f4"), random.integers(0, 3, 40)
    ignored = np.where(np.arange(40) % 4, label, -100)
    result = onnxce.evaluate(reader_of("x", ["n", 3]), {"x": x, "label": ignored}, onnxce.Loss(weight=weight))
    # With one position in each example, the two standard errors are one.
    assert result.units == 30 and result.loss_standard_error_by_unit == pytest.approx(result.loss_standard_error)


def test_one_unit_gives_no_interval():
    data = {"a": np.eye(4, dtype="f4")[None], "b": np.zeros((1, 4, 4), "f4"), "label": np.arange(4)[None]}
    (result,) = onnxce.compare(
        *(reader_of(name, ["n", 4, 4]) for name in "ab"), data=data, loss=onnxce.Loss(axis=-1)
    ).candidates
    assert result.loss_change_interval is result.accuracy_change_interval is result.loss_standard_error_by_unit is None


@pytest.mark.parametrize("batch_size", [1, 3, 64])
def test_a_document_is_one_unit_over_any_batches_and_shards(cli, tmp_path, batch_size):
    random = np.random.default_rng(0)
    texts = ["".join(random.choice(list("abcdefg "), size)) for size in (400, 9, 1, 30, 700, 12, 12, 90, 250)]
    save_tokenizer(tmp_path, "xyz")
    save(language_model(), tmp_path / "a.onnx"), save(language_model(seed=1), tmp_path / "b.onnx")
    for name, part in {"1.jsonl": texts[:4], "2.jsonl": texts[4:]}.items():
        write_lines(name, (json.dumps({"text": text}) for text in part))
    options = {"documents": True, "context": 16, "batch_size": batch_size}
    (result,) = onnxce.compare("a.onnx", "b.onnx", text=["1.jsonl", "2.jsonl"], **options).candidates

    def losses(model):
        onnxce.perplexity(model, ["1.jsonl", "2.jsonl"], save_rows="rows.npy", **options)
        return np.load("rows.npy")

    counts = np.array([len(text) - 1 for text in texts if len(text) > 1])
    changes = np.add.reduceat(losses("b.onnx") - losses("a.onnx"), np.cumsum(counts) - counts)
    mean = changes.sum() / counts.sum()
    error = stats.sem((changes - mean * counts) / counts.mean())
    assert (result.unit, result.units) == ("document", 8)
    assert result.loss_change_interval == pytest.approx(stats.t.interval(0.95, 7, mean, error), abs=1e-5)


def test_running_text_has_windows_for_units():
    result = onnxce.perplexity(language_model(), np.arange(100) * 7 % 300, context=20, stride=10)
    assert (result.unit, result.units) == ("window", 9)


def test_coverage_with_correlated_tokens():
    """Each document has an effect of its own, on both the loss and the chance that an answer turns wrong."""
    random, runs, documents, longest = np.random.default_rng(0), 1000, 40, 50
    covered = np.zeros(3)
    for _ in range(runs):
        counts = np.arange(longest) < random.integers(10, longest, (documents, 1))
        change = (0.07 + random.normal(0, 0.3, (documents, 1)) + random.normal(0, 0.3, counts.shape)) * counts
        turns = random.random(counts.shape) < random.uniform(0, 0.4, (documents, 1))
        zeros, batch = np.zeros(counts.shape), Batch({}, counts, counts, np.arange(documents))
        figures = {"label": zeros, "share": counts * 1.0, "loss": zeros, "prediction": zeros}
        baseline = Scores(batch, counts, figures, 2, None)
        scored = Scores(batch, counts, figures | {"loss": change, "prediction": turns}, 2, baseline=baseline)
        result = Metrics([Intervals("document")]).of_batch(scored, 0).compute([])
        by_token = stats.ttest_1samp(change[counts], 0).confidence_interval()
        intervals = result["loss_change_interval"], result["accuracy_change_interval"], by_token
        covered += [low <= truth <= high for (low, high), truth in zip(intervals, (0.07, -0.2, 0.07), strict=True)]
    loss, accuracy, as_if_independent = covered / runs
    assert 0.93 <= loss <= 0.97 and 0.93 <= accuracy <= 0.97 and as_if_independent < 0.5


def test_an_interval_has_width_when_no_answer_turns():
    a = np.random.default_rng(0).normal(size=(20, 4)).astype("f4")
    data = {"a": a, "b": 2 * a, "label": a.argmax(1)}
    (result,) = onnxce.compare(
        *(reader_of(name, ["n", 4]) for name in "ab"), data=data, max_accuracy_drop=0.01
    ).candidates
    assert result.accuracy_change_interval == pytest.approx([-0.1391, 0.1391], abs=1e-4)
    assert result.gates[0]["within_noise"]
