import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file

import onnxce
from onnxce import Loss
from tests.support import DIGITS, assert_close, log_softmax, random_inputs
from tests.tiny_models import classifier, identity, language_model, save

MODEL = DIGITS / "model.onnx"
DATA = dict(np.load(DIGITS / "test.npz"))
LOG_PROB = log_softmax(onnxce.Session(MODEL).run(pixels=DATA["pixels"])["logits"])
ROWS = -LOG_PROB[np.arange(360), DATA["label"]]


def assert_digits(result):
    assert_close(result["loss"], ROWS.mean())
    assert (result["count"], result["correct"]) == (360, 350)


@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"target": "portable", "batch_size": 32}, {"batch_size": 7}])
def test_every_figure_agrees_with_numpy(options, tmp_path):
    result = onnxce.evaluate(MODEL, DIGITS / "test.npz", top_k=2, save_rows=tmp_path / "rows.npy", **options)
    label, prediction, confidence = DATA["label"], LOG_PROB.argmax(1), np.exp(LOG_PROB.max(1))
    assert_digits(result)
    assert_close(np.load(tmp_path / "rows.npy"), ROWS)
    assert_close(result.loss_standard_error, ROWS.std(ddof=1) / np.sqrt(360))
    assert result.top_k_accuracy == (np.argsort(-LOG_PROB)[:, :2] == label[:, None]).any(1).mean()
    bins = np.ceil(confidence * 15).astype(int)
    assert_close(result.calibration_error, np.abs(np.bincount(bins, (prediction == label) - confidence)).sum() / 360)
    eights = result.per_class[8]
    want = [
        ROWS[label == 8].mean(),
        (prediction[label == 8] == 8).mean(),
        (label[prediction == 8] == 8).mean(),
    ]
    assert_close(np.array([eights["loss"], eights["accuracy"], eights["precision"]]), np.array(want))
    assert [record["row"] for record in result.worst_rows] == np.argsort(-ROWS)[:20].tolist()


def write_parquet(path, arrays, **options):
    pq.write_table(pa.table({name: pa.array(array.tolist()) for name, array in arrays.items()}), path, **options)


def write_folder(path, arrays):
    path.mkdir()
    for name, array in arrays.items():
        np.save(path / name, np.asfortranarray(array))


WRITERS = {
    "a.npz": lambda path, arrays: np.savez(path, **arrays, notes=np.array([{}])),
    "fortran.npz": lambda path, arrays: np.savez_compressed(
        path, **{k: np.asfortranarray(v) for k, v in arrays.items()}
    ),
    "folder": write_folder,
    "a.safetensors": lambda path, arrays: save_file(arrays, path),
    "a.PARQUET": lambda path, arrays: write_parquet(path, arrays, row_group_size=100),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_with_safe_conversions(name, tmp_path):
    WRITERS[name](
        tmp_path / name,
        {"Pixels": DATA["pixels"].astype(float), "labels": DATA["label"].astype(int)[:, None]},
    )
    assert_digits(onnxce.evaluate(MODEL, tmp_path / name, batch_size=7))


def test_several_files_and_a_named_label(cli, tmp_path):
    np.savez("first.npz", pixels=DATA["pixels"][:5], digit=DATA["label"][:5])
    write_parquet("second.parquet", {"pixels": DATA["pixels"][5:], "digit": DATA["label"][5:]})
    assert_digits(cli("eval", MODEL, "first.npz", "second.parquet", "--label", "digit", "--json").json)


def test_iterables_of_batches():
    parts = list(zip(np.split(DATA["pixels"], [1, 300]), np.split(DATA["label"], [1, 300]), strict=True))
    assert_digits(onnxce.evaluate(MODEL, iter(parts)))
    assert_digits(onnxce.evaluate(MODEL, ({"pixels": x, "label": y} for x, y in parts), target="portable"))
    assert_digits(onnxce.evaluate(MODEL, DATA))


def test_a_fixed_batch_is_padded_with_rows_that_do_not_count():
    data = {"x": np.random.default_rng(0).normal(size=(11, 6)), "label": np.arange(11) % 5}
    fixed, free = (onnxce.evaluate(classifier(batch), data, baseline=classifier(seed=1)) for batch in (4, "n"))
    assert fixed.count == 11
    assert_close(np.array([fixed.loss, fixed.kl]), np.array([free.loss, free.kl]))
    with pytest.raises(ValueError, match="fixed batch size of 4"):
        onnxce.evaluate(classifier(4), data, batch_size=8)


@pytest.mark.filterwarnings("ignore:.*do not sum to 1")  # The random probabilities are not normalised.
@pytest.mark.parametrize("target", ["cpu", "portable"])
@pytest.mark.parametrize(
    "loss",
    [
        Loss(axis=1, ignore_index=255, weight=[1, 2, 4], label_smoothing=0.1),
        Loss(axis=1, soft_label=True, weight=[1, 2, 4], convention="torch"),
        Loss("probs", axis=1),
        Loss("log_probs"),
    ],
)
def test_any_loss_on_a_model_that_declares_no_sizes(loss, target):
    inputs = random_inputs(loss, (9, 3, 4, 5))
    model = identity(["n", 3, "h", "w"], declared=[None] * 4)
    result = onnxce.evaluate(model, {"x": inputs["input"], "label": inputs["label"]}, loss, batch_size=4, target=target)
    assert_close(result.loss, onnxce.reference(loss, **inputs)["loss"])
    classes = inputs["label"].argmax(1) if loss.soft_label else inputs["label"]
    assert result.correct == (inputs["input"].argmax(loss.axis) == classes).sum()


@pytest.mark.parametrize("target", ["cpu", "portable"])
def test_ties_do_not_all_count_as_right(target):
    result = onnxce.evaluate(identity(["n", 10]), {"x": np.zeros((10, 10)), "label": np.arange(10)}, target=target)
    assert (result.accuracy, result.top_k_accuracy) == (0.1, 0.5)


def test_shift():
    ids = np.random.default_rng(0).integers(0, 256, (5, 9)).astype(np.uint8)
    data = {
        "input_ids": ids,
        "attention_mask": np.ones((5, 9), int),
        "position_ids": np.tile(np.arange(9), (5, 1)),
    }
    result = onnxce.evaluate(language_model(), data, label="input_ids", shift=True)
    logits = onnxce.Session(language_model()).run(**data | {"input_ids": ids.astype(int)})["logits"]
    assert_close(result.loss, onnxce.reference(Loss(), logits[:, :-1], ids[:, 1:])["loss"])


@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"target": "portable"}])
def test_a_baseline(options):
    data = {"x": np.random.default_rng(0).normal(size=(500, 6)).astype("f4"), "label": np.arange(500) % 5}
    ours, theirs = (log_softmax(onnxce.Session(classifier(seed=seed)).run(x=data["x"])["scores"]) for seed in (0, 1))
    kl = (np.exp(theirs) * (theirs - ours)).sum(1)
    result = onnxce.evaluate(classifier(), data, baseline=classifier(seed=1), **options)
    assert_close(result.kl, kl.mean())
    for rank, value in result.kl_percentiles.items():
        assert value == pytest.approx(np.percentile(kl, float(rank)), rel=3e-3)
    assert result.top1_agreement == (ours.argmax(1) == theirs.argmax(1)).mean()
    assert_close(result.loss_change, (theirs - ours)[np.arange(500), data["label"]].mean())
    same = onnxce.evaluate(classifier(), data, baseline=classifier(), **options)
    assert (same.kl, same.kl_percentiles["99"], same.top1_agreement, same.loss_change) == (0, 0, 1, 0)


def changed(name, row, value):
    array = DATA[name].astype(type(value))
    array[row] = value
    return DATA | {name: array}


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        (changed("label", 300, -1), ["label -1 at row 300"]),
        (changed("label", 300, 0.5), ["integers"]),
        (changed("pixels", 301, np.nan), ["NaN in pixels at row 301"]),
        (changed("pixels", 302, np.inf), ["NaN at row 302"]),
        (changed("pixels", 303, 1e300), ["row 303", "float32 cannot hold"]),
        (changed("label", slice(None), -100), ["nothing was scored"]),
        ({name: array[:0] for name, array in DATA.items()}, ["nothing was scored"]),
        ({"a": DATA["pixels"], "b": DATA["pixels"], "label": DATA["label"]}, ["'pixels'", "'b'", "--column"]),
        (DATA | {"labels": DATA["label"]}, ["could each be"]),
        (DATA | {"label": DATA["label"][:10]}, ["(360, 64)", "(10,)"]),
        (DATA | {"label": np.eye(10)[DATA["label"]]}, ["--soft-label"]),
        (DATA | {"pixels": DATA["pixels"][:, :60]}, ["60", "64"]),
        (DATA | {"label": DATA["label"].astype(object)}, ["pickle"]),
    ],
)
def test_bad_data_is_reported_with_its_file_and_row(cli, tmp_path, arrays, words):
    np.savez("data.npz", **arrays)
    assert cli("eval", MODEL, "data.npz", "--save-rows", "rows.npy").refused("data.npz", *words)
    assert [file.name for file in tmp_path.iterdir()] == ["data.npz"]


def test_a_wrong_class_axis(cli, tmp_path):
    np.savez("data.npz", x=np.zeros((2, 3, 4, 5)), label=np.zeros((2, 4, 5), int))
    assert cli("eval", save(identity(["n", 3, 4, 5]), tmp_path / "m.onnx"), "data.npz").refused("data.npz", "--axis 1")


def test_bad_parquet_rows(cli):
    pixels = DATA["pixels"].tolist()
    for row, value in ((200, None), (201, [1.0])):
        pq.write_table(
            pa.table({"pixels": [*pixels[:row], value, *pixels[row + 1 :]], "label": DATA["label"]}),
            "d.parquet",
        )
        assert cli("eval", MODEL, "d.parquet").refused("d.parquet", f"row {row}")


def test_an_impossible_label_gives_infinity_and_valid_json(cli, tmp_path):
    np.savez("data.npz", x=np.eye(2), label=[0, 0])
    outcome = cli("eval", save(identity(["n", 2]), tmp_path / "m.onnx"), "data.npz", "--input-kind", "probs", "--json")
    assert (outcome.json["loss"], outcome.json["accuracy"]) == ("Infinity", 0.5) and "row 1" in outcome.err


@pytest.mark.parametrize("fuse", [True, False])
def test_a_stale_class_count_gives_way_to_what_the_model_returns(fuse):
    model, data, loss = classifier(), {"x": np.ones((3, 6)), "label": [0, 1, 2]}, Loss(label_smoothing=0.3)
    want = onnxce.evaluate(model, data, loss).loss
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 7
    assert_close(onnxce.evaluate(model, data, loss, fuse=fuse).loss, want)
    with pytest.raises(onnxce.InputError, match=r"label 6 at row 2 is outside \[0, 5\)"):
        onnxce.evaluate(model, data | {"label": [0, 1, 6]}, loss, fuse=fuse)


def test_batches_of_many_lengths_but_one_class_count():
    batches = [(np.full((2, length, 3), [-2.0, 0, 5]), np.zeros((2, length), int)) for length in (4, 5, 6)]
    model = identity(["n", "length", "classes"], declared=[None] * 3)
    assert onnxce.evaluate(model, batches).count == 30
    with pytest.raises(ValueError, match="4 classes here"):
        onnxce.evaluate(identity(["n", "length", "classes"]), [*batches, (np.zeros((2, 4, 4)), batches[0][1])])


def test_probabilities_are_scored_as_such():
    model, data = identity(["n", 10]), {"x": np.exp(LOG_PROB), "label": DATA["label"]}
    assert_close(onnxce.evaluate(model, data).loss, -LOG_PROB[np.arange(360), DATA["label"]].mean())
    data["x"][100:] *= 0.5
    with pytest.raises(onnxce.InputError, match=r"260 of 360 rows.*--input-kind"):
        onnxce.evaluate(model, [{name: array[rows] for name, array in data.items()} for rows in np.s_[:100, 100:]])
