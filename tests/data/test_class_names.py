"""Labels go by name wherever the data and the model both have names."""

import json
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import onnxce
from onnxce import InputError, Loss
from tests.classifiers import (
    SPECIES,
    WEIGHTS,
    X,
    Y,
    assert_figures,
    classical,
    csv_lines,
    encoded,
    encoder,
    id2label,
    linear,
    write_json_lines,
    write_lines,
)
from tests.tiny_models import identity, save

LOGITS = X @ WEIGHTS
pytestmark = pytest.mark.filterwarnings("ignore::onnxce.OnnxceNote")


def with_names(names, label, in_list=False, path="d.parquet", **inputs):
    """As `datasets` saves a ClassLabel."""
    feature = {"names": names, "_type": "ClassLabel"}
    features = {"label": {"feature": feature, "_type": "List"} if in_list else feature}
    table = pa.table((inputs or {"X": list(X)}) | {"label": label})
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), path)
    return path


def test_each_file_has_its_own_order(cli):
    files = [with_names(["Virginica", "Versicolor", "Setosa"], 2 - Y), with_names(SPECIES, Y, path="e.parquet")]
    for model, classes in (classical(SPECIES), None), (linear(), SPECIES):
        assert_figures(onnxce.evaluate(model, files, classes=classes), np.tile(LOGITS, (2, 1)), np.tile(Y, 2))
    assert_figures(
        onnxce.evaluate(classical([7, 5, 9]), with_names(["5", "7", "9"], np.array([1, 0, 2])[Y])), LOGITS, Y
    )


def test_tags_and_sets_of_labels(cli):
    ids, tags = [[4, 5, 6], [7, 8]], [[2, -100, 0], [1, 2]]
    model = encoder("m.onnx", pooled=False, id2label=id2label(SPECIES))
    result = onnxce.evaluate(model, with_names(SPECIES[::-1], tags, True, input_ids=ids), check=False)
    assert_figures(result, np.concatenate([encoded(row, pooled=False) for row in ids])[[0, 2, 3, 4]], [0, 2, 1, 0])
    yes = LOGITS > 1
    data = with_names(SPECIES[::-1], [(2 - np.flatnonzero(row)).tolist() for row in yes], True)
    assert onnxce.evaluate(linear("m.onnx"), data, Loss(binary=True)).accuracy == ((LOGITS > 0) == yes).mean()


def test_other_names_stop_until_the_order_is_given(cli):
    model, data = linear("m.onnx", id2label=id2label(SPECIES)), with_names(["c", "b", "a"], 2 - Y)
    assert cli("eval", model, data).refused("stands for", "setosa", "--classes", "--label-offset 0")
    assert_figures(cli("eval", model, data, "--classes", "a,b,c", "--json").json, LOGITS, Y)
    assert_figures(onnxce.evaluate(model, with_names(["a", "b", "c"], Y), label_offset=0), LOGITS, Y)
    assert cli("eval", model, with_names(SPECIES, np.r_[Y[:-1], -1])).refused("-1 at row 89", "--ignore-index")


@pytest.mark.parametrize("names", [None, ["LABEL_0", "LABEL_1", "LABEL_2"]])
def test_a_model_without_names_takes_the_numbers(cli, names):
    model = linear("m.onnx", **{"id2label": id2label(names)} if names else {})
    assert_figures(onnxce.evaluate(model, with_names(["c", "a", "b"], Y)), LOGITS, Y)
    assert cli("eval", model, with_names(["1", "10", "2"], Y)).refused("out of order", "--classes")


def test_a_long_list_may_differ_in_a_few_names(cli):
    names = ["crane", *(f"kind {letter}{other}" for letter in "abcdefgh" for other in "abcdefgh"), "crane"]
    model, label = linear("m.onnx", np.eye(66, dtype="f4"), id2label=id2label(names)), np.arange(66)
    data = with_names([*names[:-1], "crane2"], label, X=list(np.eye(66)))
    assert_figures(onnxce.evaluate(model, data), np.eye(66), label)


def test_numbers_as_text_have_no_known_order_beyond_ten(cli):
    model, names = linear("m.onnx", np.eye(12, dtype="f4")), sorted(map(str, range(12)))
    data = write_json_lines("d.jsonl", X=np.eye(12), label=names)
    assert cli("eval", model, data).refused("0, 1, 10", "--classes")
    assert cli("eval", model, data, "--classes", ",".join(names), "--json").json["accuracy"] == 1
    assert cli("eval", model, data, "--label-offset", 0, "--no-check", "--json").json["accuracy"] == 2 / 12
    padded = write_json_lines("d.jsonl", X=np.eye(12), label=[f"{place:02}" for place in range(12)])
    assert cli("eval", model, padded, "--json").json["accuracy"] == 1


@pytest.mark.parametrize(
    ("names", "label", "is_known"),
    [("123", Y + 1, True), ("123", Y, True), ("021", Y, False), (["0", "2", "x"], Y, True), (["2", "1", "x"], Y, True)],
)
def test_the_kind_of_file_does_not_decide_what_a_number_is(cli, names, label, is_known):
    model = linear("m.onnx", id2label=id2label(names))
    pq.write_table(pa.table({"X": list(X), "label": label}), "d.parquet")
    for data in "d.parquet", write_lines("d.csv", csv_lines(label)), write_json_lines("d.jsonl", X=X, label=label):
        outcome = cli("eval", model, data, "--json")
        assert_figures(outcome.json, LOGITS, Y) if is_known else outcome.refused("names or places", "--classes")


def test_numbers_among_words_are_names(cli):
    names, order = ["7", "0", "x"], np.argsort(Y)  # The first word comes late.
    lines = csv_lines(np.array(names)[Y])
    data = write_lines("d.csv", [lines[0], *np.array(lines[1:])[order]])
    assert_figures(onnxce.evaluate(linear("m.onnx", id2label=id2label(names)), data), LOGITS, Y)


def test_truth_values_go_by_name_in_every_kind_of_file(cli):
    model, label = linear("m.onnx", WEIGHTS[:, :2], id2label=id2label(["True", "False"])), LOGITS[:, :2].argmax(1)
    np.savez("d.npz", X=X, label=label == 0)
    for data in (
        "d.npz",
        write_lines("d.csv", csv_lines(label == 0)),
        write_json_lines("d.jsonl", X=X, label=label == 0),
    ):
        assert_figures(onnxce.evaluate(model, data), LOGITS[:, :2], label)


@pytest.mark.parametrize("metadata", [{"names": str(dict(enumerate(SPECIES)))}, {"classes": json.dumps(SPECIES)}])
def test_names_in_the_file_of_the_model(metadata):
    model = linear()
    onnx.helper.set_model_props(model, metadata | {"labels": "not a list"})
    assert_figures(onnxce.evaluate(model, (X, np.array(SPECIES)[Y])), LOGITS, Y)


@pytest.mark.parametrize(
    "content",
    [
        "virginica,2\nsetosa,0\nversicolor,1",
        'id;name\r\n1; "versicolor"\r\n0; "setosa"\r\n2; "virginica"\r\n',
        'Flowers,,\n,,\n"name","id",\n"virginica","2",\n"setosa","0",\n"versicolor","1",',
        "2 virginica\n0 setosa\n1 versicolor",
        "virginica\t3\nsetosa\t1\nversicolor\t2",
        "0: setosa\n1: versicolor, blue flag\n2: virginica",
        json.dumps(SPECIES, indent=1),
        json.dumps({"virginica": 2, "setosa": 0, "versicolor": 1}),
        json.dumps({"id2label": dict(reversed(id2label(SPECIES).items()))}),
        json.dumps({place: [f"n0{place}", name] for place, name in enumerate(SPECIES)}),
    ],
)
def test_a_file_of_classes(cli, content):
    Path("classes").write_text(content)
    assert_figures(onnxce.evaluate(linear(), (X, np.array(SPECIES)[Y]), classes="classes"), LOGITS, Y)


def test_a_number_within_a_name_is_no_id(cli):
    ranges, grades = ["0 to 2", "3 to 9", "10 to 19"], ["0 - none", "1 - mild", "2 - severe"]
    for names in (
        ["3 stars", "1 star", "2 stars"],
        ["class 2", "class 0", "class 1"],
        ranges,
        grades,
        ["4:3", "16:9", "21:9"],
    ):
        data = X, np.array(names)[Y]
        assert_figures(onnxce.evaluate(linear(), data, classes=write_lines("classes", names)), LOGITS, Y)


@pytest.mark.parametrize(
    "content", ["a,0\nb,2\nc,3", "a,0\nb,1\nc,1", "1,0\n2,1\n0,2", '{"a": 0, "b": 5}', '{"0": 1, "1": 2, "2": 0}']
)
def test_ids_that_give_no_order_are_refused(cli, content):
    Path("classes").write_text(content)
    with pytest.raises(InputError, match="from 0"):
        onnxce.evaluate(linear(), (X, Y), classes="classes")


def test_masks_that_the_preprocessor_would_reduce(cli):
    logits = np.random.default_rng(0).normal(size=(6, 3, 4, 5))
    model, label, counts = save(identity(["n", 3, 4, 5]), Path("m.onnx")), logits.argmax(1), logits[:, 0] > -1
    Path("preprocessor_config.json").write_text('{"do_reduce_labels": true}')

    def evaluate(masks, valid, **options):
        result = onnxce.evaluate(model, (logits, masks.astype("u1")), Loss(axis=1, ignore_index=255), **options)
        assert_figures(result, np.moveaxis(logits, 1, -1)[valid], label[valid])

    evaluate(np.where(counts, label + 1, 0), counts)
    evaluate(np.where(counts, label, 255), counts, label_offset=0)
    counts &= label < 2  # Without the last class, raw masks look like reduced ones.
    evaluate(np.where(counts, label + 1, 0), counts, label_offset=-1)
    with pytest.raises(InputError, match=r"do_reduce_labels.*--label-offset -1"):
        evaluate(np.where(counts, label + 1, 0), counts)


def test_a_partition_keeps_the_names_of_its_column(cli):
    pq.write_to_dataset(pq.read_table(with_names(SPECIES[::-1], 2 - Y)), "set", ["label"])
    assert_figures(onnxce.evaluate(classical(SPECIES), "set"), LOGITS, Y)


def test_names_that_are_integers_are_not_taken_for_ids(cli):
    names, label = {0: 2, 1: 0, 2: 1}, np.array(["2", "0", "1"])[Y]
    assert_figures(onnxce.evaluate(linear("m.onnx", id2label=names), (X, label)), LOGITS, Y)
    assert_figures(onnxce.evaluate(linear(), (X, label), classes=names), LOGITS, Y)


def test_labels_may_be_the_ids_of_the_file_of_classes(cli):
    classes = write_lines("classes", ["2,b", "1,a", "3,c"])
    assert_figures(onnxce.evaluate(linear(), (X[Y < 2], Y[Y < 2] + 1), classes=classes), LOGITS[Y < 2], Y[Y < 2])
    assert_figures(onnxce.evaluate(linear(), with_names(["c", "b", "a"], 2 - Y), classes=classes), LOGITS, Y)
