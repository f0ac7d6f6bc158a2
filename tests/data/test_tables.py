"""CSV, JSON Lines and Parquet shards: the same figures however they were saved, or a message that names the cell."""

import gzip
from decimal import Decimal
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import onnxce
from onnxce.data import readers
from onnxce.data.readers import delimited, dialect, rows
from tests.classifiers import (
    FEATURES,
    SPECIES,
    WEIGHTS,
    X,
    Y,
    assert_figures,
    csv_lines,
    fed,
    id2label,
    linear,
    write_json_lines,
    write_lines,
)
from tests.support import log_softmax
from tests.tiny_models import build, identity, node, save, tensor

LOGITS = X @ WEIGHTS
CLEAN = csv_lines()


@pytest.fixture(autouse=True)
def model(cli):
    return linear("m.onnx", id2label=id2label(SPECIES))


def quoted(line, between=","):
    return between.join(f'"{cell}"' for cell in line.split(","))


SAVED_AS = {
    "clean": "\n".join(CLEAN),
    "semicolons": "\n".join(csv_lines(separator=";")),
    "tabs": "\n".join(csv_lines(separator="\t")),
    "bars": "\n".join(csv_lines(separator="|")),
    "mark and CRLF": "\ufeff" + "\r\n".join(CLEAN) + "\r\n",
    "CR": "\r".join(CLEAN),
    "blank rows": "\n\n" + "\n  \n,,,,\n".join(CLEAN) + "\n\n",
    "spaces": "\n".join(f" {line} " for line in csv_lines(separator=" , ")),
    "quotes and spaces": "\n".join(quoted(line, " , ") + " " for line in CLEAN),
    "letter case": "\n".join(CLEAN).upper(),
    "title": "Flowers, measured in 1936\n\n" + "\n".join(CLEAN),
    "a spreadsheet's title": "Flowers,,,,\n" + "\n".join(CLEAN),
    "a separator at each end": "\n".join(f"{line}," for line in CLEAN),
    "pandas' index": "\n".join(f"{number - 1 if number else ''},{line}" for number, line in enumerate(CLEAN)),
}


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_a_csv_file_however_it_was_saved(cli, content):
    Path("d.csv").write_bytes(content.encode())
    outcome = cli("eval", "m.onnx", "d.csv", "--batch-size", 7, "--json")
    assert_figures(outcome.json, LOGITS, Y)
    assert outcome.json["warnings"] == [] and "sepal length" in outcome.err.lower()


def changed(row, column, cell):
    cells = CLEAN[row + 1].split(",")
    cells[column] = cell
    return [*CLEAN[: row + 1], ",".join(cells), *CLEAN[row + 2 :]]


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (changed(70, 1, "n/a"), ["'sepal width'", "row 70 (line 72)", "'n/a'"]),
        (changed(70, 1, ""), ["'sepal width'", "row 70", "''"]),
        (changed(70, 1, "NaN"), ["'sepal width'", "row 70", "'NaN'"]),
        (changed(70, 1, "1e39"), ["'sepal width'", "row 70", "float32"]),
        (changed(70, 4, "rose"), ["'label'", "row 70", "'rose'", "setosa"]),
        (changed(70, 4, "1.5"), ["'label'", "row 70", "1.5"]),
        (changed(70, 1, "1,2"), ["line 72", "6 cells"]),
        (changed(70, 4, '"setosa'), ["line 72", "quote"]),
        (changed(70, 1, '"1,250"'), ["'sepal width'", "row 70", "'1,250'", "decimals or thousands"]),
        ([*CLEAN, "Total,90"], ["line 92", "2 cells"]),
        ([f"id,{CLEAN[0]}", *(f"7,{line}" for line in CLEAN[1:])], ["takes 4 values", "5 columns", "--column"]),
        ([CLEAN[0].replace("petal", "sepal"), *CLEAN[1:]], ["'sepal length' twice"]),
        (CLEAN[1:], ["--label"]),
        (CLEAN[:1], ["nothing was scored"]),
        (["words"], ["no header"]),
    ],
)
def test_a_bad_csv_file_is_refused_with_the_place_and_the_value(cli, lines, words):
    assert cli("eval", "m.onnx", write_lines("d.csv", lines)).refused("d.csv", *words)


def test_text_that_is_not_utf8_is_refused(cli):
    Path("d.csv").write_text("\n".join(CLEAN), encoding="utf-16")
    assert cli("eval", "m.onnx", "d.csv").refused("UTF-8")


def test_columns_are_chosen_and_ordered(cli):
    write_lines("d.csv", [f"id,{CLEAN[0]}", *(f"7,{line}" for line in CLEAN[1:])])
    outcome = cli(
        "eval", "m.onnx", "d.csv", "--column", "Petal Width, petal length", "--column", "id,sepal width", "--json"
    )
    assert_figures(outcome.json, np.c_[X[:, 3], X[:, 2], np.full(90, 7), X[:, 1]] @ WEIGHTS, Y)
    assert cli("eval", "m.onnx", "d.csv", "--column", "id,label,sepal width").refused("holds the labels")
    assert cli("eval", "m.onnx", "d.csv", "--column", "id,petal width,sepal width,ID").refused("'id'", "twice")
    assert cli("eval", "m.onnx", "d.csv", "--column", "stem").refused("'stem'", "--column")


def test_json_lines_and_gzip(cli):
    write_json_lines("lists.jsonl", features=X, label=[SPECIES[each] for each in Y])
    write_json_lines("cells.jsonl", **dict(zip(FEATURES, X.T.tolist(), strict=True)), label=Y.astype(float).tolist())
    write_lines("d.tsv", csv_lines(separator="\t"))
    for name in ("lists.jsonl", "cells.jsonl", "d.tsv"):
        Path(f"{name}.GZ").write_bytes(gzip.compress(Path(name).read_bytes()))
        assert_figures(cli("eval", "m.onnx", name, f"{name}.GZ", "--json").json, np.tile(LOGITS, (2, 1)), np.tile(Y, 2))
    Path("cut.tsv.gz").write_bytes(Path("d.tsv.GZ").read_bytes()[:-30])
    assert cli("eval", "m.onnx", "cut.tsv.gz").refused("cut.tsv.gz")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"x": [1, 2, null, 4], "label": 0}', ["'x'", "None", "row 1 (line 3)"]),
        ('{"x": [1, 2, 3], "label": 0}', ["'x'", "another length", "row 1"]),
        ('{"x": 5, "label": 0}', ["'x'", "row 1"]),
        ('{"x": [1, 2, 3, 4], "label": null}', ["'label'", "None", "row 1"]),
        ('{"x": [1, 2, 3, 4], "label": [0, 1]}', ["'label'", "row 1"]),
        ('{"x": [1, 2, 3, 4]}', ["line 3", "'label'"]),
        ("[1]", ["line 3", "JSON object"]),
    ],
)
def test_bad_json_lines(cli, line, words):
    write_lines("d.jsonl", ['{"x": [1, 2, 3, 4], "label": 0}', "", line])
    assert cli("eval", "m.onnx", "d.jsonl").refused("d.jsonl", *words)


def test_inputs_go_by_name_and_may_be_strings(cli):
    nodes = [
        node(
            "LabelEncoder", "home_town", "town", domain="ai.onnx.ml", keys_strings=["Ely", "1"], values_floats=[1.0, -1]
        ),
        node("Cast", "age", "years", to=1),
        node("Concat", "town years", "logits", axis=1),
    ]
    inputs = [tensor("home_town", "O", [None, 1]), tensor("age", "i8", [None, 1])]
    model = build(nodes, inputs, [tensor("logits", "f4", [None, 2])], {})
    model.opset_import[1].domain, model.opset_import[1].version = "ai.onnx.ml", 2
    write_lines("d.csv", ["label,Age,note,home town", '0,0,"a,\nb",Ely', "1,2.0,,1"])
    assert_figures(onnxce.evaluate(model, "d.csv", logits="logits"), [[1, 0], [-1, 2]], [0, 1])
    with pytest.raises(onnxce.InputError, match=r"'Age' has '2.5' at row 0 \(line 2\): not a whole number"):
        onnxce.evaluate(model, write_lines("d.csv", ["label,Age,home town", "0,2.5,Ely"]))
    with pytest.raises(onnxce.InputError, match="go by name"):
        onnxce.evaluate(model, "d.csv", column="Age")


def test_several_columns_of_labels(cli):
    yes, soft = (LOGITS > 0.5).astype(int), np.exp(log_softmax(LOGITS / 2))
    for labels, flag in ((yes, "--binary"), (soft, "--soft-label")):
        write_lines("d.csv", ["p,q,r,s,a,b,c", *(",".join(map(str, row)) for row in np.c_[X, labels].tolist())])
        np.savez("d.npz", X=X, label=labels)
        got = cli("eval", "m.onnx", "d.csv", "--label", "a,b,c", flag, "--json").json
        assert got["loss"] == cli("eval", "m.onnx", "d.npz", flag, "--json").json["loss"]


def test_columns_fill_an_input_of_several_axes(cli):
    save(identity(["n", 2, 2]), Path("grid.onnx"))
    write_lines("d.csv", ["a,b,c,d,top,bottom", "1,2,4,3,1,0"])
    result = cli("eval", "grid.onnx", "d.csv", "--label", "top,bottom", "--axis", -1, "--json").json
    assert_figures(result, [[[1, 2], [4, 3]]], [[1, 0]])


def test_a_folder_of_parquet_shards(cli):
    table = pa.table({**dict(zip(FEATURES, X.T, strict=True)), "label": [SPECIES[each] for each in Y]})
    Path("set/data").mkdir(parents=True)
    Path("set/README.md").write_text("Flowers")
    for shard in range(3):
        pq.write_table(table.slice(30 * shard, 30), f"set/data/test-0000{shard}-of-00003.parquet")
    assert_figures(cli("eval", "m.onnx", "set", "--json").json, LOGITS, Y)
    pq.write_table(table, "set/data/train-00000-of-00001.parquet")
    assert cli("eval", "m.onnx", "set").refused("train and test")
    Path("empty").mkdir()
    assert cli("eval", "m.onnx", "empty").refused("empty", "Parquet shards")


def test_a_column_of_an_extension_type_that_only_its_library_can_convert(cli):
    class Grid(pa.ExtensionType):
        def __init__(self):
            super().__init__(pa.list_(pa.list_(pa.float64())), "tests.grid")

        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, *_):
            return cls()

    grids = pa.ExtensionArray.from_storage(Grid(), pa.array(X.reshape(90, 2, 2).tolist()))
    pq.write_table(pa.table({"x": grids, "label": (X[:, :2] > 0).astype(int).tolist()}), "d.parquet")
    pa.register_extension_type(Grid())
    try:
        result = onnxce.evaluate(identity(["n", 2, 2]), "d.parquet", check=False)
    finally:
        pa.unregister_extension_type("tests.grid")
    assert_figures(result, X.reshape(90, 2, 2), (X[:, :2] > 0).astype(int))


def test_a_lone_array_feeds_a_lone_input(cli):
    np.savez("d.npz", measurements=X, label=Y)
    outcome = cli("eval", "m.onnx", "d.npz", "--json")
    assert_figures(outcome.json, LOGITS, Y)
    assert outcome.err == "note: the input 'X' is 'measurements'\n"


def test_limits(cli, monkeypatch):
    write_lines("wide.csv", [",".join(map(str, range(rows.MAX_COLUMNS + 1)))] * 2)
    assert cli("eval", "m.onnx", "wide.csv").refused("200,001 columns", "limit")
    write_lines("cell.csv", changed(70, 1, "1" * (dialect.MAX_CELL_CHARACTERS + 1)))
    assert cli("eval", "m.onnx", "cell.csv").refused("line 72", "limit of 16,777,216")
    Path("line.csv.gz").write_bytes(gzip.compress(b"1," * 2**20) * 2**12)  # 8 GiB when unpacked.
    assert cli("eval", "m.onnx", "line.csv.gz").refused("line 1", "limit of 67,108,864")


def test_options_that_nothing_uses_are_refused(cli):
    write_lines("d.csv", CLEAN)
    assert cli("eval", "m.onnx", "d.csv", "--tokenizer", "t.json").refused("no text")
    assert cli("eval", "m.onnx", "d.csv", "--preprocessor", "p.json").refused("no images")


def test_diff_reads_a_table_too(cli):
    outcome = cli("diff", "m.onnx", write_lines("d.csv", CLEAN), "--baseline", linear("copy.onnx"), "--json")
    assert (outcome.json["agrees"], outcome.json["batch_size"]) == (True, 90)


@pytest.mark.parametrize(
    "lines",
    [
        [line.replace(".", ",") for line in csv_lines(separator=";")],
        [CLEAN[0], *(f'"{row}",{line}' for row, line in enumerate(CLEAN[1:], 1))],
    ],
    ids=["decimal commas", "R's row names"],
)
def test_other_tools_conventions(cli, lines):
    assert_figures(cli("eval", "m.onnx", write_lines("d.csv", lines), "--json").json, LOGITS, Y)


@pytest.mark.parametrize("first, last", [('"Oh', 'no"'), ('"two\nlines"', '"a\ttab\nand more"')])
def test_quotes_in_a_tsv_file_swallow_no_rows(cli, first, last):
    texts = ["text", first, *["plain"] * 88, last]
    write_lines("d.tsv", (f"{text}\t{line}" for text, line in zip(texts, csv_lines(separator="\t"), strict=True)))
    assert_figures(cli("eval", "m.onnx", "d.tsv", "--column", ",".join(FEATURES), "--json").json, LOGITS, Y)


@pytest.mark.filterwarnings("ignore::onnxce.OnnxceNote")
def test_later_data_feeds_a_matrix_in_the_order_of_the_first(cli):
    columns = dict(zip(FEATURES, X.T, strict=True)) | {"label": Y}
    parts = [columns, dict(reversed(columns.items()))]
    for number, part in enumerate(parts):
        pq.write_table(pa.table(part), f"{number}.parquet")
    twice = np.tile(LOGITS, (2, 1)), np.tile(Y, 2)
    assert_figures(cli("eval", "m.onnx", "0.parquet", "1.parquet", "--json").json, *twice)
    assert_figures(onnxce.evaluate("m.onnx", iter(parts)), *twice)


def test_a_time_or_a_broken_line_is_named(cli):
    columns = dict(zip(FEATURES, X.T.tolist(), strict=True)) | {"label": Y.tolist()}
    pq.write_table(pa.table(columns | {FEATURES[0]: np.arange(90).astype("datetime64[s]")}), "d.parquet")
    assert cli("eval", "m.onnx", "d.parquet").refused("'sepal length'", "a time")
    lines = write_json_lines("d.jsonl", **columns).read_text().splitlines()
    assert cli("eval", "m.onnx", write_lines("d.jsonl", [*lines[:5], "{,", *lines[5:]])).refused("line 6", "not JSON")


def test_categories_keep_the_spaces_that_the_model_knows_them_by(cli):
    nodes = [node("OneHotEncoder", "work", "logits", domain="ai.onnx.ml", cats_strings=[" Private", " State", "None"])]
    model = build(nodes, [tensor("work", "O", ["n"])], [tensor("logits", "f4", ["n", 3])], {})
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    write_lines("d.csv", ["label, work", "0, Private", "1, State", "2, None", "1,State"])
    outcome = cli("eval", save(model, Path("c.onnx")), "d.csv", "--input-kind", "logits", "--json")
    assert_figures(outcome.json, np.eye(3)[[0, 1, 2, 1]], np.array([0, 1, 2, 1]))


def test_a_csv_evaluation_builds_its_table_once(model, monkeypatch):
    built, opened = [], []
    read, pieces_of = readers.READERS[".csv"], delimited.pieces_of
    monkeypatch.setitem(readers.READERS, ".csv", lambda *given: built.append(given) or read(*given))
    monkeypatch.setattr(delimited, "pieces_of", lambda *given: opened.append(given) or pieces_of(*given))
    assert_figures(onnxce.evaluate(model, write_lines("d.csv", CLEAN), batch_size=2), LOGITS, Y)
    assert len(built) == 1
    assert len(opened) == 2  # For its length, and for all six of its shards.


@pytest.mark.parametrize(
    ("rows", "want"),
    [
        (["2,5;1.250", "3;12.000.500"], [[2.5, 1250], [3, 12000500]]),
        (["1;1.250", *["1;7"] * 99, "2,5;1.234,5"], [[1, 1250], [1, 7]]),
        (["1,250;7", "0,5;8"], [[1.25, 7], [0.5, 8]]),
        (["1.250;7", "2.125;8", "1;0.125"], [[1.25, 7], [2.125, 8]]),
        (["2,5;1.250", "3;0.5"], [[2.5, 1.25], [3, 0.5]]),
    ],
)
def test_a_point_marks_thousands_where_a_comma_marks_decimals(rows, want):
    data = write_lines("d.csv", ["a;b", *rows])
    assert fed(linear("two.onnx", WEIGHTS[:2]), data)["X"][:2].tolist() == want


@pytest.mark.parametrize(
    "lines",
    [
        ["a;b;c", "1.250;0,5;0.5"],
        ["a;b;c", "0.5;1;1", "1.250;1;1", "2,5;1;1"],
        ["a,b,c", '1.250,"0,5",1'],
        ["a;b;c", "1,250;1;1"],
        ["a;b;c", "1.250;1;1"],
        ["a\tb\tc\ttags", "1.250\t1\t1\t1,2"],
    ],
)
def test_a_mark_that_may_be_either_is_refused(lines):
    with pytest.raises(onnxce.InputError, match=r"column 'a'.*(thousands|decimal point)"):
        fed(linear("three.onnx", WEIGHTS[:3]), write_lines("d.csv", lines), column="a,b,c")


@pytest.mark.parametrize(
    ("cell", "words"),
    [('"1', ["line 72", "quote"]), ('1"', ["line 72", "'1\"'"]), ("1,2", ["line 72", "6 cells"]), ("inf", ["'inf'"])],
)
def test_the_quick_way_loses_no_row(cli, monkeypatch, cell, words):
    monkeypatch.setattr(rows, "_PIECE_BYTES", 100)
    monkeypatch.setattr(delimited, "_LEAST_CELLS_FOR_ARROW", 0)
    quick, floats = [], delimited.DelimitedFile.floats
    monkeypatch.setattr(delimited.DelimitedFile, "floats", lambda *given: quick.append(floats(*given)) or quick[-1])
    for content in SAVED_AS.values():
        Path("d.csv").write_bytes(content.encode())
        assert_figures(cli("eval", "m.onnx", "d.csv", "--batch-size", 40, "--json").json, LOGITS, Y)
    assert sum(each is not None for each in quick) > len(SAVED_AS)
    assert cli("eval", "m.onnx", write_lines("d.csv", changed(70, 1, cell))).refused(*words)


@pytest.mark.parametrize("name", ["d.csv", "d.csv.gz", "d.jsonl", "classes.txt"])
def test_another_encoding_is_named_with_its_line(cli, name):
    lines = write_json_lines("d.jsonl", X=X, label=Y).read_text().splitlines() if "json" in name else CLEAN
    content = "\r\n".join([*lines[:70], "café"]).encode("cp1252")
    Path(name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    arguments = [write_lines("d.csv", CLEAN), "--classes", name] if name == "classes.txt" else [name]
    assert cli("eval", "m.onnx", *arguments).refused(f"{name}, line 71", "0xe9", "UTF-8")


def test_decimals_and_the_index_of_pandas_in_parquet(cli):
    columns = {name: [Decimal(str(each)) for each in X[:, place]] for place, name in enumerate(FEATURES)}
    table = pa.table({"id": range(90), **columns, "label": list(map(Decimal, Y.tolist()))})
    pq.write_table(table.replace_schema_metadata({"pandas": '{"index_columns": ["id"]}'}), "d.parquet")
    assert_figures(cli("eval", "m.onnx", "d.parquet", "--json").json, LOGITS, Y)


@pytest.mark.parametrize(
    "names",
    [
        ("iris_train", "iris_test"),
        ("val/0", "dev_2/0", "training/0"),
        ("split=a/0", "split=b/0"),
        ("test", "extra"),
        ("set=train/0", "set=dev/0"),
        ("trainset", "testset"),
    ],
)
def test_splits_are_never_pooled(cli, names):
    for file in (Path("set", f"{name}.parquet") for name in names):
        file.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"X": list(X), "label": Y}), file)
    assert cli("eval", "m.onnx", "set").refused("holds the splits")


@pytest.mark.parametrize(
    "names", [("year=1/test-00000-of-00001", "year=2/test-00000-of-00001"), ("by=train/0", "by=bus/0")]
)
def test_other_partitions_are_no_splits(cli, names):
    for file in (Path("set", f"{name}.parquet") for name in names):
        file.parent.mkdir(parents=True)
        pq.write_table(pa.table({"X": list(X), "label": Y}), file)
    assert cli("eval", "m.onnx", "set", "--json").json["count"] == 180


def test_a_comma_in_a_column_that_is_not_read_is_no_decimal_mark():
    data = write_lines("d.csv", ["a,b,tags", '1.250,2.500,"1,2"'])
    assert fed(linear("two.onnx", WEIGHTS[:2]), data, column="a,b")["X"].tolist() == [[1.25, 2.5]]
