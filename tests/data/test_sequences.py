"""Text and rows of tokens: each example's figures are those that it gets alone and unpadded."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import onnxce
from tests.classifiers import (
    EMBEDDING,
    WORDS,
    assert_figures,
    encoded,
    encoder,
    id2label,
    losses,
    save_word_tokenizer,
    write_json_lines,
    write_lines,
)
from tests.support import assert_close, require
from tests.tiny_models import build, node, save, tensor

RANDOM = np.random.default_rng(1)
ROWS = [RANDOM.integers(4, len(WORDS), length) for length in RANDOM.integers(1, 8, 40)]
TEXTS = [" ".join(WORDS[token] for token in row) for row in ROWS]
LOGITS = np.array([encoded([2, *row, 3]) for row in ROWS])
LABEL = np.where(np.arange(40) % 5, LOGITS.argmax(1), 1)
BY_TOKEN = [encoded(row, pooled=False) for row in ROWS]
TAGS = [np.where(np.arange(len(each)) % 3, each.argmax(1), 2) for each in BY_TOKEN]


@pytest.fixture
def reviews(cli):
    save_word_tokenizer(".")
    rows = (f"{number},{text},{label}" for number, (text, label) in enumerate(zip(TEXTS, LABEL, strict=True)))
    return write_lines("d.csv", ["idx,sentence,label", *rows])


@pytest.mark.parametrize("length", ["sequence", 12])
def test_text_is_tokenised_by_the_tokenizer_one_folder_up(cli, reviews, length):
    outcome = cli("eval", encoder("onnx/m.onnx", length=length), reviews, "--column", "sentence", "--json")
    assert_figures(outcome.json, LOGITS, LABEL)
    assert outcome.err == "" and all(each["text"] == TEXTS[each["row"]] for each in outcome.json["worst_rows"])
    assert outcome.json["worst_rows"][0]["text"] in cli("eval", "onnx/m.onnx", reviews, "--column", "sentence").out
    assert cli("eval", "onnx/m.onnx", reviews).refused("'idx', 'sentence'", "--column")
    assert cli("eval", encoder("other/m.onnx"), reviews, "--column", "sentence").refused("--tokenizer")


def test_a_static_target_pads_every_batch_alike(cli, reviews):
    require("qnn")
    arguments = ["--column", "sentence", "--provider", "qnn", "--allow-fallback", "--json"]
    result = cli("eval", encoder("m.onnx"), reviews, *arguments).json
    assert result["warnings"] == [] and result["loss"] == pytest.approx(losses(LOGITS, LABEL).mean(), rel=1e-2)


def test_the_text_column_is_found_where_it_is_certain(cli, reviews):
    write_json_lines("named.jsonl", id=range(40), Text=TEXTS, label=LABEL)
    pq.write_table(pa.table({"review": TEXTS, "label": LABEL}), "lone.parquet")
    write_lines("quotes.tsv", ["review\tlabel", '"good" "film\t0', "bad\t1"])
    for name in ("named.jsonl", "lone.parquet"):
        assert_figures(cli("eval", encoder("m.onnx"), name, "--json").json, LOGITS, LABEL)
    want = [encoded([2, 1, 4, 1, 1, 6, 3]), encoded([2, 5, 3])]
    assert_figures(cli("eval", "m.onnx", "quotes.tsv", "--json").json, want, [0, 1])
    write_json_lines("gap.jsonl", text=["good", None], label=[0, 1])
    assert cli("eval", "m.onnx", "gap.jsonl").refused("'text'", "None", "row 1", "not text")


def test_pairs_and_cut_texts(cli, reviews):
    encoder("m.onnx", max_position_embeddings=6)
    outcome = cli("eval", "m.onnx", reviews, "--column", "sentence", "--json", "--no-check")
    assert_figures(outcome.json, [encoded([2, *row[:4], 3]) for row in ROWS], LABEL)
    cut = sum(len(row) > 4 for row in ROWS)
    assert outcome.json["truncated"] == cut and f"{cut} of the texts were cut to the model's 6 tokens" in outcome.err
    write_json_lines("pairs.jsonl", a=["good", "not very good film"], b=["bad", "dull"], label=[0, 1])
    result = cli("eval", "m.onnx", "pairs.jsonl", "--column", "a,b", "--json").json
    want = [encoded([2, 4, 3, 5, 3], [0, 0, 0, 1, 1]), encoded([2, 8, 7, 3, 9, 3], [0, 0, 0, 0, 1, 1])]
    assert_figures(result, want, [0, 1])
    assert result["truncated"] == 1
    write_json_lines("named.jsonl", text_pair=["bad", "dull"], text=["good", "not very good film"], label=[0, 1])
    assert_figures(cli("eval", "m.onnx", "named.jsonl", "--json").json, want, [0, 1])


def test_a_model_that_counts_positions_from_its_pad_token(cli, reviews):
    pytest.importorskip("transformers")  # test_tokenizers.py has what happens without it.
    encoder("m.onnx", model_type="roberta", pad_token_id=1, max_position_embeddings=12)
    result = cli("eval", "m.onnx", reviews, "--column", "sentence", "--json").json
    assert_figures(result, [encoded([2, *row, 3], first_position=2) for row in ROWS], LABEL)
    assert result["max_tokens"] == 10


@pytest.mark.parametrize("length", ["sequence", 9])
@pytest.mark.parametrize("size", [1, 3, 64])
def test_unpadded_rows_with_a_label_for_each_token(cli, length, size):
    model = encoder("m.onnx", pooled=False, length=length, id2label=id2label(["O", "B-PER", "I-PER"]))
    pq.write_table(pa.table({"input_ids": ROWS, "labels": TAGS, "words": TEXTS}), "d.parquet", row_group_size=7)
    names = [np.array(["o", "B-PER", "I-PER"])[tags] for tags in TAGS]
    write_json_lines("d.jsonl", input_ids=ROWS, attention_mask=[[1] * len(row) for row in ROWS], labels=names)
    logits, label = np.concatenate(BY_TOKEN), np.concatenate(TAGS)
    for data in ("d.parquet", "d.jsonl", {"input_ids": ROWS, "labels": [each.tolist() for each in TAGS]}):
        result = onnxce.evaluate(model, data, batch_size=size, save_rows="rows.npy")
        assert_figures(result, logits, label)
        assert_close(np.load("rows.npy"), losses(logits, label))
        assert result.warnings == []


def test_padding_never_hides_rows_that_do_not_match(cli):
    encoder("m.onnx", pooled=False, length=5)
    for columns, words in (
        ({"labels": [[0, 1, 2], [0]]}, ["'labels' has 1 values at row 1", "input has 2"]),
        ({"attention_mask": [[1, 1, 1], [1]]}, ["'attention_mask' has 1 values at row 1"]),
        ({"input_ids": [[4] * 3, [4] * 6]}, ["6 values at row 1", "takes 5"]),
        ({"input_ids": [[4] * 3, []]}, ["empty list", "row 1"]),
    ):
        pq.write_table(pa.table({"input_ids": [[4] * 3, [4] * 2], "labels": [[0] * 3, [0] * 2]} | columns), "d.parquet")
        assert cli("eval", "m.onnx", "d.parquet").refused(*words)


def test_rows_that_came_padded(cli):
    ids, tags = (np.array([np.pad(row, (0, 10 - len(row))) for row in rows]) for rows in (ROWS, TAGS))
    np.savez("bare.npz", input_ids=ids, labels=tags)
    np.savez("masked.npz", input_ids=ids, attention_mask=ids > 0, labels=tags)
    assert cli("eval", encoder("m.onnx", pooled=False), "bare.npz").refused("pad_token_id", "--pad-id 0")
    for name in ("masked.npz", "bare.npz"):
        outcome = cli("eval", encoder("m.onnx", pooled=False, pad_token_id=0), name, "--json")
        assert_figures(outcome.json, np.concatenate(BY_TOKEN), np.concatenate(TAGS))
        assert (
            outcome.err.endswith("note: labels do not count where attention_mask is 0\n")
            and outcome.json["warnings"] == []
        )
    shifted = cli("eval", "m.onnx", "masked.npz", "--shift", "--json").json
    assert_figures(shifted, np.concatenate([each[:-1] for each in BY_TOKEN]), np.concatenate([t[1:] for t in TAGS]))


def test_a_model_that_padding_changes(cli, reviews):
    arguments = ["eval", encoder("m.onnx", masked=False), reviews, "--column", "sentence", "--json"]
    for flags in ([], ["--batch-size", 1], ["--no-check"], ["--save-rows", "rows.npy"]):
        result = cli(*arguments, *flags).json
        assert_figures(result, LOGITS, LABEL)
        assert result["warnings"] == []
    assert_close(np.load("rows.npy"), losses(LOGITS, LABEL))
    assert cli(*arguments, "--target", "portable").refused("padding changes the model's answers", "--pad-id")
    encoder("m.onnx", masked=False, length=12)
    as_trained = LOGITS + [(10 - len(row)) * encoded([0], first_position=len(row) + 1) for row in ROWS]
    assert_figures(cli(*arguments).json, as_trained, LABEL)


def test_a_checkpoint_knows_how_the_text_was_cut(cli, reviews):
    arguments = ["eval", encoder("m.onnx"), reviews, "--column", "sentence", "--checkpoint", "state", "--json"]
    first = cli(*arguments, "--workers", 2, "--batch-size", 2).json
    assert_figures(first, LOGITS, LABEL)
    assert cli(*arguments).json["resumed_rows"] == 40
    Path("config.json").write_text('{"max_position_embeddings": 6}')
    assert cli(*arguments).refused("another tokens")


def reading_the_last_position(length="s"):
    """It takes a mask, and still reads the last place of the row."""
    nodes = [node("Gather", "embedding input_ids", "word"), node("Cast", "attention_mask", "mask", to=1)]
    nodes += [node("Unsqueeze", "mask last", "column"), node("Mul", "word column", "kept")]
    nodes += [node("Add", "word kept", "both"), node("Gather", "both end", "logits", axis=1)]
    inputs = [tensor(name, "i8", ["n", length]) for name in ("input_ids", "attention_mask")]
    return build(nodes, inputs, [tensor("logits", "f4", ["n", 3])], {"embedding": EMBEDDING, "last": [2], "end": -1})


@pytest.mark.parametrize(
    "options", [{}, {"batch_size": 7}, pytest.param({"workers": 2}, marks=pytest.mark.slow)], ids=str
)
def test_a_head_that_reads_the_last_position(cli, options):
    logits = 2 * EMBEDDING[[row[-1] for row in ROWS]]
    data, model = (
        write_json_lines("d.jsonl", input_ids=ROWS, label=LABEL),
        save(reading_the_last_position(), Path("m.onnx")),
    )
    assert_figures(onnxce.evaluate(model, data, **options), logits, LABEL)
    result = onnxce.compare(encoder("e.onnx"), model, data=data, **options)
    assert_figures(result.candidates[0], logits, LABEL)
    assert_close(result.candidates[0].loss_change, result.candidates[0].loss - result.baseline.loss)
    with pytest.raises(onnxce.InputError, match="padding changes the model's answers"):
        onnxce.evaluate(reading_the_last_position(8), data)


@pytest.mark.parametrize(("length", "target"), [("s", None), (10, None), ("s", "portable")])
def test_tags_of_rows_that_are_padded_on_the_left(length, target):
    ids, tags = (np.array([np.pad(row, (10 - len(row), 0)) for row in rows]) for rows in (ROWS, TAGS))
    data = {"input_ids": ids, "attention_mask": ids > 0, "labels": tags}
    model = build(
        [node("Gather", "embedding input_ids", "word"), node("CumSum", "word one", "logits")],
        [tensor("input_ids", "i8", ["n", length])],
        [tensor("logits", "f4", ["n", length, 3])],
        {"embedding": EMBEDDING, "one": 1},
    )
    logits = np.concatenate([EMBEDDING[row].cumsum(0) for row in ROWS])
    assert_figures(onnxce.evaluate(model, data, target=target), logits, np.concatenate(TAGS))


def without_a_mask(*pooling, inputs=(), **weights):
    ports = [tensor("input_ids", "i8", ["n", "s"]), *inputs], [tensor("logits", "f4", ["n", 3])]
    return build([node("Gather", "embedding input_ids", "word"), *pooling], *ports, {"embedding": EMBEDDING, **weights})


def test_a_maximum_that_feels_the_padding_of_only_some_rows(cli):
    beyond_padding = next(word for word in range(1, len(WORDS)) if (EMBEDDING[word] > EMBEDDING[0]).any())
    embedding = EMBEDDING.copy()
    embedding[beyond_padding] = EMBEDDING[0] + 1
    rows, label = (
        [np.array([beyond_padding]), *(row for row in ROWS if len(row) > 1)],
        LABEL[: sum(len(row) > 1 for row in ROWS) + 1],
    )
    model = without_a_mask(node("ReduceMax", "word", "logits", axes=[1], keepdims=0), embedding=embedding)
    result = onnxce.evaluate(model, write_json_lines("d.jsonl", input_ids=rows, label=label))
    assert_figures(result, np.array([embedding[row].max(0) for row in rows]), label)


def test_rows_run_without_padding_beside_an_input_of_fixed_width(cli):
    nodes = node("ReduceMean", "word", "mean", axes=[1], keepdims=0), node("Add", "mean extra", "logits")
    extra, model = RANDOM.normal(size=(40, 3)), without_a_mask(*nodes, inputs=[tensor("extra", "f4", ["n", 3])])
    result = onnxce.evaluate(model, write_json_lines("d.jsonl", input_ids=ROWS, extra=extra, label=LABEL))
    assert_figures(result, np.array([EMBEDDING[row].mean(0) for row in ROWS]) + extra, LABEL)


def test_the_datas_own_padding_that_a_classifier_without_a_mask_may_have_been_trained_on():
    model = without_a_mask(node("ReduceMean", "word", "logits", axes=[1], keepdims=0))
    left, right = (np.array([np.pad(row, (10 - len(row), 0)[::side]) for row in ROWS]) for side in (1, -1))
    with pytest.raises(onnxce.InputError, match=r"padding on the left changes.*leave out the data's mask"):
        onnxce.evaluate(model, {"input_ids": left, "attention_mask": left > 0, "label": LABEL})
    assert_figures(onnxce.evaluate(model, {"input_ids": left, "label": LABEL}), EMBEDDING[left].mean(1), LABEL)
    with pytest.warns(onnxce.OnnxceWarning, match="the data's own padding changes"):
        result = onnxce.evaluate(model, {"input_ids": right, "attention_mask": right > 0, "label": LABEL})
    assert_figures(result, EMBEDDING[right].mean(1), LABEL)
