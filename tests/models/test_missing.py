"""Missing values reach a model as NaN, if it has a way to deal with them."""

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import onnxce
from tests.classifiers import FEATURES, WEIGHTS, X, Y, assert_figures, write_json_lines, write_lines
from tests.support import require
from tests.tiny_models import build, node, tensor

IS_MISSING = np.random.default_rng(0).random(X.shape) < 0.1
IS_MISSING[0, 0] = True
WITH_GAPS = np.where(IS_MISSING, np.nan, X)
IMPUTING = [node("IsNaN", "X", "gap"), node("Where", "gap two X", "full")]


def model(nodes):
    weights = {"w": WEIGHTS, "two": np.float32(2), "order": np.array([1, 1, 2, 3])}
    inputs, outputs = [tensor("X", "f4", ["n", 4])], [tensor("logits", "f4", ["n", 3])]
    return build([*nodes, node("MatMul", "full w", "logits")], inputs, outputs, weights)


def test_every_kind_of_file(cli):
    cells, whole = np.where(IS_MISSING, None, X.round()), X.round().astype(int)
    columns = dict(zip(FEATURES, cells.T.tolist(), strict=True)) | {"label": Y.tolist()}
    integers = {name: pa.array(whole[:, place], mask=IS_MISSING[:, place]) for place, name in enumerate(FEATURES)}
    pq.write_table(pa.table(columns), "floats.parquet")
    pq.write_table(pa.table(columns | integers), "integers.parquet")
    pq.write_table(pa.table({"X": cells.tolist(), "label": Y}), "lists.parquet")
    files = ["floats.parquet", "integers.parquet", "lists.parquet", write_json_lines("d.json", **columns)]
    for number, word in enumerate(["", " ", "NA", "n/a", "NaN", "null"]):
        rows = (",".join(map(str, row)) for row in np.c_[np.where(IS_MISSING, word, whole), Y])
        files.append(write_lines(f"{number}.csv", ["a,b,c,d,label", *rows]))
    for file in files:
        result = onnxce.evaluate(model(IMPUTING), file)
        assert_figures(result, np.where(IS_MISSING, 2, whole) @ WEIGHTS, Y)
        assert "missing" in [each["code"] for each in result.findings] and not result.warnings


def test_a_column_that_the_model_drops():
    data = np.c_[WITH_GAPS[:, 0], X[:, 1:]], Y
    result = onnxce.evaluate(model([node("Gather", "X order", "full", axis=1)]), data)
    assert_figures(result, X[:, [1, 1, 2, 3]] @ WEIGHTS, Y)


def test_a_model_that_loses_a_nan_by_chance_is_refused():
    nodes = [node("Cast", "X", "whole", to=6), node("Cast", "whole", "back", to=1), node("Tanh", "back", "full")]
    with pytest.raises(onnxce.InputError, match=r"NaN in X at row 0.*no node that deals with one"):
        onnxce.evaluate(model(nodes), (WITH_GAPS, Y))


def test_a_device_that_loses_a_nan_gives_no_figure():
    require("qnn")
    with pytest.raises(onnxce.InputError, match=r"NaN in X at row 0.*gives NaN"):
        onnxce.evaluate(model([node("Identity", "X", "full")]), (WITH_GAPS, Y), provider="qnn")


@pytest.mark.parametrize(("tracks_true", "leaf", "warnings"), [(1, 0, 0), (0, 1, 1)])
def test_a_tree_takes_the_branch_that_it_has_for_them(tracks_true, leaf, warnings):
    nodes = {"treeids": [0] * 3, "nodeids": [0, 1, 2], "featureids": [0] * 3, "values": [0.0] * 3}
    nodes |= {"modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0]}
    nodes |= {"missing_value_tracks_true": [tracks_true, 0, 0]}
    targets = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, 1], "weights": [1.0, 1.0]}
    attributes = {f"nodes_{key}": each for key, each in nodes.items()} | {
        f"target_{key}": each for key, each in targets.items()
    }
    tree = model([node("TreeEnsembleRegressor", "X", "full", domain="ai.onnx.ml", n_targets=4, **attributes)])
    tree.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    result = onnxce.evaluate(tree, (WITH_GAPS, Y), check=False)
    assert_figures(result, WEIGHTS[np.where(IS_MISSING[:, 0], leaf, X[:, 0] > 0)], Y)
    assert sum("false branch" in each for each in result.warnings) == warnings
