"""Tables in memory, for every command's function."""

from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import onnxce
from tests.classifiers import FEATURES, SPECIES, WEIGHTS, X, Y, assert_figures, id2label, linear, write_json_lines
from tests.tiny_models import build, language_model, node, save, save_tokenizer, tensor

pd, pl, datasets, torch = map(pytest.importorskip, ["pandas", "polars", "datasets", "torch"])
pytestmark = pytest.mark.filterwarnings("ignore::onnxce.OnnxceNote")

LOGITS = X @ WEIGHTS
COLUMNS = dict(zip(FEATURES, X.T.tolist(), strict=True)) | {"label": [SPECIES[each] for each in Y]}
KINDS = {
    "pandas": pd.DataFrame,
    "pandas with Arrow's types": lambda columns: pd.DataFrame(columns).convert_dtypes(dtype_backend="pyarrow"),
    "pandas with an index": lambda columns: pd.DataFrame(columns).rename_axis("id").rename(index=lambda row: -row),
    "polars": pl.DataFrame,
    "lazy polars": pl.LazyFrame,
    "arrow": pa.table,
    "arrow in chunks": lambda columns: pa.Table.from_batches(pa.table(columns).to_batches(7)),
    "arrow's stream": lambda columns: pa.table(columns).to_reader(7),
    "datasets": datasets.Dataset.from_dict,
}


@pytest.fixture
def model(cli):
    return linear("m.onnx", id2label=id2label(SPECIES))


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_every_function_takes_a_table(model, make):
    assert_figures(onnxce.evaluate(model, make(COLUMNS), batch_size=16), LOGITS, Y)
    assert_figures(onnxce.evaluate(model, make({"X": X.tolist(), "label": Y.tolist()})), LOGITS, Y)
    assert_figures(onnxce.compare(model, linear(), data=make(COLUMNS)).candidates[0], LOGITS, Y)
    assert onnxce.diff(model, make(COLUMNS), baseline=linear(), row=80).batch_size == 10

    texts = {"text": ["some words", "", " and more of them"]}
    save_tokenizer(save(language_model(), Path("lm/model.onnx")).parent, "some words")
    want = onnxce.perplexity("lm/model.onnx", write_json_lines("d.jsonl", **texts)).loss
    assert onnxce.perplexity("lm/model.onnx", make(texts)).loss == want
    assert onnxce.diff("lm/model.onnx", make(texts), baseline=language_model()).agrees


def test_categories_decimals_and_columns_without_names(model):
    frame = pd.DataFrame(X).map(lambda value: Decimal(str(value)))
    frame["label"] = pd.Categorical(COLUMNS["label"], SPECIES[::-1])
    for data in (
        frame,
        frame.set_index("label"),
        pl.from_pandas(frame.rename(columns=str)),
        np.array_split(range(90), 4),
    ):
        chunks = (frame.iloc[rows] for rows in data) if isinstance(data, list) else data
        assert_figures(onnxce.evaluate(model, chunks), LOGITS, Y)


def test_a_dataset_is_read_through_its_format_and_transform(model):
    dataset = datasets.Dataset.from_dict(COLUMNS | {"id": range(90)})
    assert_figures(onnxce.evaluate(model, dataset.with_format("numpy", list(COLUMNS))), LOGITS, Y)
    doubled = dataset.with_transform(lambda rows: {"X": 2 * X[rows["id"]], "label": rows["label"]})
    assert_figures(onnxce.evaluate(model, doubled, batch_size=16), 2 * LOGITS, Y)


def test_what_is_no_one_table_is_refused(model):
    splits = datasets.Dataset.from_dict(COLUMNS).train_test_split(seed=0)
    for data, words in (splits, "train and test"), (pd.DataFrame(X, columns=list("abca")), "'a' twice"), (7, "not 7"):
        with pytest.raises(onnxce.InputError, match=words):
            onnxce.evaluate(model, data)
    for data in pd.DataFrame({"X": [None, *X[1:]], "label": Y}), pl.LazyFrame(COLUMNS).select("absent"):
        with pytest.raises(onnxce.InputError, match=r"'X'|absent"):
            onnxce.evaluate(model, data)
    with pytest.raises(onnxce.InputError, match="'label' has None at row 3: a label cannot be missing"):
        onnxce.evaluate(model, pd.DataFrame(COLUMNS).assign(label=pd.array([0, 1, 2, None, *Y[4:]], "Int64")))


@pytest.mark.parametrize("arrays", [(X, Y), (X,)])
def test_diff_takes_a_data_loader(model, arrays):
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*map(torch.tensor, arrays)), 32)
    other = linear(weights=WEIGHTS * 1.5)
    for row, size in (0, 32), (70, 20):
        got, want = (onnxce.diff(model, data, baseline=other, row=row) for data in (loader, {"X": X[: row + size]}))
        assert (got.batch_size, got.kl) == (size, want.kl)
    with pytest.raises(onnxce.InputError, match="none is number 90"):
        onnxce.diff(model, loader, baseline=other, row=90)


def test_a_transform_keeps_the_names_of_labels_that_it_only_moves(model):
    dataset = datasets.Dataset.from_dict({"X": X, "label": 2 - Y}).cast_column(
        "label", datasets.ClassLabel(names=SPECIES[::-1])
    )
    renamed = dataset.with_transform(lambda rows: {"X": rows["X"], "labels": torch.tensor(rows["label"])})
    renumbered = dataset.with_transform(lambda rows: rows | {"label": [2 - each for each in rows["label"]]})
    for data in renamed, renumbered, dataset.to_iterable_dataset().with_format("pandas"):
        assert_figures(onnxce.evaluate(model, data), LOGITS, Y)


def test_the_batch_that_settles_a_model_is_scored_too():
    """Only a run shows that this model gives probabilities, and the first item has no rows to run."""
    nodes = [
        node("MatMul", "X w", "z"),
        node("Exp", "z", "e"),
        node("ReduceSum", "e axes", "s"),
        node("Div", "e s", "y"),
    ]
    model = build(
        nodes, [tensor("X", "f4", [None, 4])], [tensor("y", "f4", [None, 3])], {"w": WEIGHTS, "axes": np.array([1])}
    )
    result = onnxce.evaluate(model, iter([(X[:0], Y[:0]), (X[:40], Y[:40]), (X[40:], Y[40:])]))
    assert result.count == len(Y)
    assert_figures(result, LOGITS, Y)
