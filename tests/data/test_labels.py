"""Labels as names, as the values that a model has for its classes, and moved by an offset."""

from pathlib import Path

import numpy as np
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
    id2label,
    linear,
    write_json_lines,
    write_lines,
)

LOGITS = X @ WEIGHTS
pytestmark = pytest.mark.filterwarnings("ignore::onnxce.OnnxceNote")


def evaluate(model, label, *loss, **options):
    return onnxce.evaluate(model, {"X": X, "label": label}, *loss, **options)


@pytest.mark.parametrize(
    "label",
    [
        np.array(["SETOSA ", "Versicolor", "virginica"])[Y],
        np.array(SPECIES, "S")[Y],
        [SPECIES[each] for each in Y],
        np.array(SPECIES)[Y, None],
        Y.astype("f4"),
        Y.astype(str),
        Y,
    ],
)
def test_names_and_numbers_give_the_same_figures(label):
    result = evaluate(classical(SPECIES), label)
    assert_figures(result, LOGITS, Y)
    assert result.classes == SPECIES == [each["name"] for each in result.per_class]
    assert all(each["label_name"] == SPECIES[each["label"]] for each in result.worst_rows)


def test_a_float_that_is_not_whole_is_refused():
    with pytest.raises(onnxce.OnnxceError, match=r"integers, not 0.5 as at row 7"):
        evaluate(linear(), np.where(np.arange(90) == 7, 0.5, Y))


@pytest.mark.parametrize("values", [[1, 2, 3], [30, -1, 20], [2, 0, 1]])
def test_a_number_is_the_value_that_the_model_has_for_a_class(values):
    result = evaluate(classical(values), np.array(values)[Y])
    assert_figures(result, LOGITS, Y)
    assert result.classes == values
    assert_figures(evaluate(linear(), np.array(values, float)[Y], classes=values), LOGITS, Y)
    assert_figures(
        evaluate(classical(values), np.array(values)[Y], Loss(ignore_index=values[0])), LOGITS[Y > 0], Y[Y > 0]
    )
    with pytest.raises(InputError, match="has 7 at row 89: not among the classes of the model"):
        evaluate(classical(values), np.r_[np.array(values)[Y[:-1]], 7])


def test_labels_that_can_only_be_places_are_taken_as_those():
    with pytest.warns(onnxce.OnnxceNote, match="their places"):
        assert_figures(evaluate(classical([1, 2, 3]), Y), LOGITS, Y)


def test_classes_as_a_list_or_a_file(cli):
    write_lines("d.csv", csv_lines())
    Path("classes.txt").write_bytes("\ufeffSetosa\r\n\r\nversicolor, blue flag\r\n virginica \r\n".encode())
    linear("m.onnx", id2label=id2label("abc"))
    for classes in ("classes.txt", "setosa, versicolor,VIRGINICA"):
        assert_figures(cli("eval", "m.onnx", "d.csv", "--classes", classes, "--json").json, LOGITS, Y)
    assert cli("eval", "m.onnx", "d.csv").refused("id2label", "--classes")
    assert cli("eval", "m.onnx", "d.csv", "--classes", ",".join([*SPECIES, "x"])).refused(
        "3 classes", "--classes has 4"
    )
    assert cli("eval", "m.onnx", "d.csv", "--classes", "absent.txt").refused("absent.txt", "no such file")
    Path("config.json").unlink()
    assert cli("eval", "m.onnx", "d.csv").refused("nothing names", "--classes")


def test_synonyms_count_unless_two_classes_share_them():
    classes = ["tabby, tabby cat", "crane, bird", "crane, hoist"]
    assert_figures(evaluate(linear(), np.array(["Tabby_Cat", "bird", "crane, hoist"])[Y], classes=classes), LOGITS, Y)
    with pytest.raises(InputError, match=r"'crane'.*\[1, 2\]"):
        evaluate(linear(), ["crane"] * 90, classes=classes)


def test_classes_that_are_called_by_numbers(tmp_path):
    model = linear(tmp_path / "m.onnx", id2label=id2label("123"))
    assert_figures(evaluate(model, (Y + 1).astype(str)), LOGITS, Y)
    assert_figures(evaluate(model, Y), LOGITS, Y)
    with pytest.raises(InputError, match=r"'0'.*not among"):
        evaluate(model, Y.astype(str))


def test_a_config_that_is_broken_or_of_another_head_only_costs_the_names(tmp_path):
    model = linear(tmp_path / "m.onnx", id2label=id2label("ab"))
    assert evaluate(model, Y).classes is None
    with pytest.raises(InputError, match="3 classes, but id2label"):
        evaluate(model, ["a"] * 90)
    (tmp_path / "config.json").write_text("{")
    with pytest.warns(onnxce.OnnxceNote, match="config.json"):
        assert_figures(evaluate(model, Y), LOGITS, Y)


def test_an_offset_leaves_ignored_labels_ignored():
    label = np.where(np.arange(90) < 10, 0, Y + 1).astype("u1")
    assert_figures(evaluate(linear(), label, Loss(ignore_index=0), label_offset=-1), LOGITS[10:], Y[10:])
    with pytest.raises(InputError, match="use --label-offset -1"):
        evaluate(linear(), Y + 1)
    with pytest.raises(InputError, match="with --label-offset -1, below 0"):
        evaluate(linear(), Y, label_offset=-1)
    with pytest.raises(InputError, match="with --label-offset 1 added"):
        evaluate(linear(), Y, label_offset=1)
    with pytest.raises(InputError, match="cannot move"):
        evaluate(classical(SPECIES), np.array(SPECIES)[Y], label_offset=1)
    with pytest.raises(InputError, match="soft"):
        evaluate(linear(), np.eye(3)[Y], Loss(soft_label=True), label_offset=1)


@pytest.mark.parametrize(
    ("words", "classes"), [(["no", "Yes"], None), (["False", "TRUE"], None), (["ham", "spam"],) * 2]
)
def test_labels_of_one_logit(words, classes):
    model, yes = linear(weights=WEIGHTS[:, :1]), (LOGITS[:, 0] > 0.3).astype(int)
    result = evaluate(model, np.array(words)[yes], Loss(binary=True), classes=classes)
    assert_figures(result, np.c_[np.zeros(90), LOGITS[:, 0]], yes)
    assert result.classes == classes


def test_a_baseline_with_its_classes_in_another_order():
    with pytest.raises(onnxce.InputError, match="another order"):
        evaluate(classical(SPECIES), Y, baseline=classical(SPECIES[::-1]))


def test_classes_that_are_numbers_in_quotes(tmp_path):
    names = ["0", "2", "1"]  # As "10" sorts before "2".
    values = np.array(names, int)[Y]
    assert onnxce.evaluate(classical(names), (X, values)).accuracy == (LOGITS.argmax(1) == Y).mean()
    model = linear(tmp_path / "m.onnx", id2label=id2label(names))
    with pytest.raises(onnxce.InputError, match=r"names or places.*--classes, or give 0,1,2"):
        onnxce.evaluate(model, (X, Y))
    assert_figures(onnxce.evaluate(model, (X, Y), classes="0,1,2"), LOGITS, Y)
    for result in onnxce.evaluate(model, (X, values), classes=names), onnxce.evaluate(model, (X, values.astype(str))):
        assert_figures(result, LOGITS, Y)
        assert result.warnings == []


def test_labels_of_minus_one_and_one_get_their_flag():
    model, signs = linear(weights=WEIGHTS[:, :1]), np.sign(LOGITS[:, 0]).astype(int)
    with pytest.raises(InputError, match="--classes -1,1"):
        onnxce.evaluate(model, (X, signs), Loss(binary=True))
    assert onnxce.evaluate(model, (X, signs), Loss(binary=True), classes="-1,1").accuracy == 1


def test_many_labels_go_by_their_names(cli):
    model, yes = linear("m.onnx", id2label=id2label(SPECIES)), LOGITS > 1
    right = ((LOGITS > 0) == yes).mean()
    assert not yes.any(1).all()
    columns = {"X": X.tolist()} | dict(zip(SPECIES, yes.T.tolist(), strict=True))
    arguments = ["eval", model, write_json_lines("d.jsonl", **columns), "--binary", "--json"]
    result = cli(*arguments, "--label", ",".join(SPECIES[::-1]), "--save-predictions", "p.parquet").json
    assert (result["accuracy"], [each["count"] for each in result["per_label"]]) == (right, yes.sum(0).tolist())
    assert all(each["position_name"] == SPECIES[each["position"][0]] for each in result["worst_rows"])
    assert pq.read_table("p.parquet")["position_name"].to_pylist() == SPECIES * 90
    assert cli(*arguments, "--label", ",".join(SPECIES), "--classes", "a,setosa,c").refused("'setosa'", "reorder")

    places = [np.flatnonzero(row).tolist() for row in yes]
    for lists in places, [[SPECIES[each].upper() for each in row] for row in places]:
        pq.write_table(pa.table({"X": X.tolist(), "labels": lists}), "s.parquet")
        for data in "s.parquet", write_json_lines("s.jsonl", X=X, labels=lists):
            assert cli("eval", model, data, "--binary", "--json").json["accuracy"] == right
    too_wide = write_json_lines("s.jsonl", X=X, labels=[[0, 1, 0, 0]] * 90)
    assert cli("eval", model, too_wide, "--binary").refused("row 0", "neither 3 answers")
