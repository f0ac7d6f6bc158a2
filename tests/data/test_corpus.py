"""What `perplexity` scores: documents, prompts, BOS tokens and padding."""

import csv
import json
import re
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import onnxce
from onnxce.data.tokenizer import load_tokenizer
from tests.decoders import BOS, body, decoder, log_probs, losses, saved
from tests.support import assert_close, codes
from tests.tiny_models import VOCABULARY, node, tensor

DOCUMENTS = [
    " The right number, on the device;",
    'or "a clear" refusal.\nNever | a wrong one ',
    "文字",
    "a",
    "It ends\there.",
]
RANDOM = np.random.default_rng(0)
ROWS = [RANDOM.integers(3, VOCABULARY, length) for length in (9, 2, 20, 5, 13)]
OF_ROWS = np.concatenate([losses(row) for row in ROWS])


@pytest.fixture
def model(tmp_path):
    return saved(tmp_path)


@pytest.fixture
def encode(model):
    return load_tokenizer(model.with_name("tokenizer.json")).encode


def write(name, **columns):
    path, rows = Path(name), list(zip(*columns.values(), strict=True))
    if path.suffix == ".parquet":
        pq.write_table(pa.table(columns), path, row_group_size=2)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows))
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows([list(columns), *rows])
    return path


def assert_scores(result, want):
    assert result["count"] == len(want)
    assert_close(result["loss"], np.mean(want))


def in_windows(ids, context, stride, bos=None):
    """With `bos`, it takes the first place of every window."""
    found = {}
    for start in range(0, len(ids), stride):
        window = list(ids[start : start + context])
        found = dict(enumerate(losses(window if bos is None else [bos, *window[1:]]), start + 1)) | found
        if start + context >= len(ids):
            return [found[place] for place in sorted(found)]
    return []


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv", "a.tsv"])
@pytest.mark.parametrize("others", [{}, {"": range(5)}, {"id": range(5), "Source": "vwxyz"}], ids=len)
def test_rows_alone_or_joined(cli, model, encode, name, others):
    write(name, **{key: list(values) for key, values in others.items()}, Text=DOCUMENTS)
    alone = cli("perplexity", model, name, "--documents", "--context", 16, "--json").json
    assert_scores(alone, [loss for each in DOCUMENTS for loss in in_windows(encode(each), 16, 8)])
    assert (alone["documents"], alone["joined_rows"], alone["warnings"]) == (5, None, [])
    joined = cli("perplexity", model, name, "--json")
    assert_scores(joined.json, losses(encode("\n\n".join(DOCUMENTS))))
    assert ("are part of the text" in joined.err) == name.endswith("sv")
    assert joined.json["joined_rows"] == 5 and "--documents" in joined.err and "word_perplexity" not in joined.json


@pytest.mark.parametrize(
    "content",
    [
        'Reviews\r\n\r\nid;TEXT\r\n1;"one, two\r\nthree"\r\n;\r\n2;four\r\n',
        'id , text \n1 , "one, two\nthree" \n2 , four \n',
        '\ufefftext\n"one, two\nthree"\n\nfour',
    ],
)
def test_tables_as_people_save_them(cli, model, encode, content):
    Path("a.csv").write_bytes(content.encode())
    result = cli("perplexity", model, "a.csv", "--documents", "--json").json
    assert_scores(result, [*losses(encode("one, two\nthree")), *losses(encode("four"))])


def test_words_and_a_result_for_each_document(cli, model, encode):
    documents = [*DOCUMENTS[:2], "", *DOCUMENTS[2:]]
    write("a.jsonl", text=documents)
    Path("b.txt").write_text(documents[0])
    flags = "--documents", "--bos", "--save-predictions", "out.parquet", "--batch-size", 2
    result = cli("perplexity", model, "a.jsonl", "b.txt", *flags, "--json").json
    documents.append(documents[0])
    totals = [losses([BOS, *encode(each)]).sum() for each in documents]
    words = sum(len(re.split(r"\s+", each)) for each in documents if each)
    assert_close(np.log(result["word_perplexity"]), sum(totals) / words)
    assert_close(result["bits_per_byte"], sum(totals) / len("".join(documents).encode()) / np.log(2))
    table = pq.read_table("out.parquet").to_pydict()
    assert table["row"] == [*range(6), 0] and table["file"] == ["a.jsonl"] * 6 + ["b.txt"]
    assert table["count"] == [len(encode(each)) for each in documents] and table["loss"][2] is None
    assert_close([-(each or 0) for each in table["log_likelihood"]], totals)


PROMPTS, ANSWERS = (
    ["The right number", "on the device, ", "", "or a cl"],
    [" is on", "or a refusal", "The end", "ear one"],
)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("context", [512, 12])
def test_a_text_given_its_prompt(cli, model, encode, name, context):
    write(name, question=PROMPTS, answer=ANSWERS)
    want = []
    for prompt, answer in zip(PROMPTS, ANSWERS, strict=True):
        given = encode(prompt.rstrip())
        scored = encode(prompt + answer)[len(given) :]
        want += losses([*(given or [BOS]), *scored][-context - 1 :])[-len(scored) :].tolist()
    outcome = cli(
        "perplexity", model, name, "--prompt", "question", "--column", "answer", "--context", context, "--json"
    )
    assert_scores(outcome.json, want)
    assert outcome.json["unscored"] == 0 and ("lose their start" in outcome.err) == (context == 12)
    assert "row 3 reads 'or a clear one'" in outcome.err


def test_a_text_longer_than_the_context_after_its_prompt(model, encode):
    prompt, text = DOCUMENTS[:2]
    ids, given = encode(prompt + text), len(encode(prompt))
    result = onnxce.perplexity(model, {"p": [prompt], "text": [text]}, prompt="p", context=8, stride=4)
    assert_scores(result, in_windows(ids[given - 5 :], 9, 4)[4:])


@pytest.mark.parametrize(
    ("data", "flags", "words"),
    [
        ("a.jsonl", ["--prompt", "q"], ["'q'", "--prompt", "question"]),
        ("a.jsonl", ["--prompt", "text"], ["both"]),
        ("a.jsonl", ["--prompt", "question"], ["line 1", "no token is left"]),
        ("a.jsonl", ["--pad-id", 3], ["pad_id 3", "text"]),
        ("a.jsonl", ["--column", "ids", "--prompt", "question"], ["numbers or lists"]),
        ("a.jsonl", ["--column", "ids"], ["integers", "line 1"]),
        ("a.txt", ["--prompt", "question"], ["a.txt", "not a table"]),
        ("a.tsv", [], ["a.tsv", "'text'", "--column", "Some prose"]),
        ("a.csv", [], ["a.csv", "'text'", "type,ids"]),
        ("a.csv", ["--column", "ids"], ["a.csv", "lists of numbers"]),
    ],
)
def test_bad_requests(cli, model, data, flags, words):
    write("a.jsonl", question=["o"], text=["n"], ids=[[1, 2.5]])
    write("a.csv", type=["text", "image"], ids=[[1, 2], [3, 4]])
    for name in ("a.txt", "a.tsv"):
        Path(name).write_text("Some prose,\nin two lines.")
    assert cli("perplexity", model, data, *flags).refused(*words)


@pytest.mark.parametrize("stride", [8, 15, 16])
def test_bos_in_each_window(model, stride):
    ids = np.concatenate(ROWS)
    want = in_windows([1, *ids], 16, stride, bos=1)
    result = onnxce.perplexity(model, ids, context=16, stride=stride, bos=1, bos_each_window=True)
    assert_scores(result, want)
    assert result.warnings == []
    again = onnxce.perplexity(model, [1, *ids], context=16, stride=stride, bos=1, bos_each_window=True)
    assert again.loss == result.loss and "has_bos" in codes(again) and again.warnings == []


@pytest.mark.parametrize(
    ("ids", "options", "first", "later"),
    [
        (ROWS[2], {}, [BOS], BOS),
        (ROWS[2], {"bos": True}, [BOS], BOS),
        ([BOS, *ROWS[2]], {}, [BOS], BOS),
        (ROWS[2], {"bos": False}, [], None),
        (ROWS[2], {"bos_each_window": False}, [BOS], None),
    ],
)
def test_every_window_has_the_bos_that_the_tokenizer_adds(tmp_path, ids, options, first, later):
    result = onnxce.perplexity(saved(tmp_path, adds_bos=True), ids, context=8, **options)
    assert_scores(result, in_windows([*first, *ROWS[2]], 8, 4, bos=later))
    assert result.warnings == []


def test_no_bos_on_the_command_line(cli, tmp_path):
    np.save("ids.npy", ROWS[2])
    job = "perplexity", saved(tmp_path, adds_bos=True), "ids.npy", "--json"
    assert_scores(cli(*job).json, losses([BOS, *ROWS[2]]))
    assert_scores(cli(*job, "--no-bos").json, losses(ROWS[2]))
    assert cli(*job, "--no-bos", "--bos-each-window").refused("contradict")
    assert cli(*job, "--no-bos", "--bos-id", 3).refused("contradict")


def padded(side, filler=0):
    return np.array([np.pad(row, (0, 26 - len(row))[::side], constant_values=filler) for row in ROWS])


@pytest.mark.parametrize("side", [1, -1], ids=["right", "left"])
@pytest.mark.parametrize("told_by", ["mask", "config", "flag", "eos"])
def test_padding_never_counts(cli, tmp_path, side, told_by):
    config = {"config": {"pad_token_id": 0}, "eos": {"pad_token_id": 0, "eos_token_id": [5, 0]}}.get(told_by, {})
    model, ids, flags = saved(tmp_path, **config), padded(side), ["--pad-id", 0] * (told_by == "flag")
    np.savez("a.npz", input_ids=ids, labels=ids, **{"attention_mask": ids != 0} if told_by == "mask" else {})
    result = cli("perplexity", model, "a.npz", *flags, "--save-predictions", "out.parquet", "--json").json
    assert_scores(result, OF_ROWS)
    assert result["tokens"] == 49 and result["warnings"] == []
    table = pq.read_table("out.parquet").to_pydict()
    assert ids[table["row"], table["position"]].tolist() == table["label"]
    evaluated = cli("eval", model, "a.npz", "--shift", *flags, "--json")
    assert_scores(evaluated.json, OF_ROWS)
    assert ("unpadded" in codes(evaluated.json)) == (side < 0)


def test_ids_in_rows_of_any_length(cli, model):
    rows = [row.tolist() for row in (*ROWS[:2], ROWS[0][:0], *ROWS[2:])]
    for name in ("a.jsonl", "a.parquet"):
        write(name, input_ids=rows, attention_mask=[[1] * len(row) for row in rows])
        assert_scores(cli("perplexity", model, name, "--json").json, OF_ROWS)
    assert_scores(cli("perplexity", model, write("flat.parquet", input_ids=rows[0]), "--json").json, losses(rows[0]))
    assert_scores(onnxce.perplexity(model, rows, target="portable", context=20), OF_ROWS)
    assert_scores(onnxce.perplexity(model, np.r_[0, ROWS[2], 0, 0], pad_id=0), losses(ROWS[2]))


def test_a_mask_vouches_for_an_end_of_text_that_is_the_pad_token_too(tmp_path):
    model, ids = saved(tmp_path, pad_token_id=2, eos_token_id=2), [[7, 8, 2, 2]]
    assert_scores(onnxce.perplexity(model, {"input_ids": ids, "attention_mask": [[1, 1, 1, 0]]}), losses([7, 8, 2]))


def test_an_end_of_text_counts_where_the_rows_or_the_labels_show_it_to_be_one(tmp_path):
    model, rows = saved(tmp_path, pad_token_id=2, eos_token_id=2), [np.append(row, 2) for row in ROWS]
    want, ids = np.concatenate([losses(row) for row in rows]), padded(1, 2)
    assert_scores(onnxce.perplexity(model, rows), want)
    marked = np.where(np.arange(26) <= np.array([len(row) for row in ROWS])[:, None], ids, -100)
    for data in ({"input_ids": rows, "labels": rows}, {"input_ids": ids, "labels": marked}):
        assert_scores(onnxce.evaluate(model, data, shift=True), want)
    assert_scores(onnxce.evaluate(model, {"input_ids": ids[:, :-1], "labels": marked[:, 1:]}), want)


@pytest.mark.parametrize("has_mask", [True, False])
def test_labels_that_are_shifted_already(has_mask):
    ids = padded(1)[:, :21]
    data = {"input_ids": ids[:, :-1], "labels": ids[:, 1:]} | ({"attention_mask": ids[:, :-1] != 0} if has_mask else {})
    assert_scores(onnxce.evaluate(decoder(), data, pad_id=0), OF_ROWS)
    inside = np.array([[7, 8, 0, 9, 5, 6]])
    assert_scores(
        onnxce.evaluate(decoder(), {"input_ids": inside[:, :-1], "labels": inside[:, 1:]}, pad_id=0), losses(inside[0])
    )


def test_masks_of_every_kind():
    ids = np.r_[padded(1), np.zeros((1, 26), int)]
    for mask in ((ids != 0).astype("f4"), np.where(ids == 0, -1e4, 0)):
        data = {"input_ids": ids, "attention_mask": mask, "labels": ids}
        assert_scores(onnxce.perplexity(decoder(), data), OF_ROWS)
        assert_scores(onnxce.evaluate(decoder(), data, shift=True), OF_ROWS)


@pytest.mark.parametrize("dtype", ["i8", "f4"])
def test_an_additive_mask_whose_first_rows_have_no_padding(dtype):
    ids = np.r_[np.tile(np.resize(ROWS[0], 26), (100, 1)), padded(1)]
    data = {"input_ids": ids, "attention_mask": np.where(ids == 0, -10000, 0).astype(dtype), "labels": ids}
    want = np.concatenate([np.tile(losses(ids[0]), 100), OF_ROWS])
    assert_scores(onnxce.perplexity(decoder(), data), want)
    assert_scores(onnxce.evaluate(decoder(), data, shift=True), want)
    padded_first = [{name: array[rows] for name, array in data.items()} for rows in (slice(100, None), slice(100))]
    assert_scores(onnxce.evaluate(decoder(), padded_first, shift=True), want)


def test_a_mask_of_integers_that_is_all_zero_is_refused():
    data = {"input_ids": padded(1), "attention_mask": 0 * padded(1), "labels": padded(1)}
    for run in (onnxce.perplexity, partial(onnxce.evaluate, shift=True)):
        with pytest.raises(onnxce.InputError, match="the mask is 0 everywhere"):
            run(decoder(), data)


def test_left_padding_in_a_later_batch():
    ids = padded(-1)[[2, 0], 6:]
    result = onnxce.evaluate(decoder(), {"input_ids": ids, "labels": ids}, shift=True, pad_id=0, batch_size=1)
    assert_scores(result, np.concatenate([losses(ROWS[2]), losses(ROWS[0])]))


def test_a_checkpoint_that_counted_padding_is_refused(cli, tmp_path):
    np.savez("a.npz", input_ids=padded(1), labels=padded(1), position_ids=np.tile(np.arange(26), (5, 1)))
    job = "eval", saved(tmp_path), "a.npz", "--shift", "--no-check", "--checkpoint", "state", "--json"
    assert cli(*job).json["count"] == cli(*job).json["resumed_rows"] == 125
    saved(tmp_path, pad_token_id=0)
    assert cli(*job).refused("another pad token")


def test_padding_that_nothing_names_is_refused_where_it_would_count():
    model, ids = decoder(), padded(1, 2)
    for side in (1, -1):
        with pytest.raises(onnxce.InputError, match="--pad-id 2"):
            onnxce.perplexity(model, padded(side, 2))
    with pytest.raises(onnxce.InputError, match="--pad-id 2"):
        onnxce.evaluate(model, {"input_ids": ids, "labels": ids}, shift=True)
    marked = {"input_ids": ids, "labels": np.where(ids == 2, -100, ids)}
    assert_scores(onnxce.evaluate(model, marked, shift=True), OF_ROWS)
    assert onnxce.perplexity(model, {"input_ids": ids, "attention_mask": np.ones_like(ids)}).count == 125


def test_runs_of_spaces_or_dots_are_text():
    space, words = 2, np.concatenate(ROWS)
    indented = np.concatenate([[space] * 20, words, [space] * 3, words[:9], [space] * 8])
    for ids in (indented, indented[:88].reshape(4, -1)):
        assert onnxce.perplexity(decoder(), ids).warnings == []
    assert_scores(onnxce.perplexity(decoder(), [*words, *[space] * 9]), losses([*words, *[space] * 9]))


def test_a_pad_token_that_may_also_open_a_text_is_refused(tmp_path):
    ids = np.array([[0, *ROWS[0]], [0] * 5 + ROWS[3].tolist()])
    with pytest.raises(onnxce.InputError, match="--pad-id 0 if every one is padding"):
        onnxce.perplexity(saved(tmp_path, pad_token_id=0, bos_token_id=0), ids)


@pytest.mark.parametrize("name", ["input_ids", "tokens"])
def test_a_shift_too_few_or_too_many(name):
    model, ids = decoder(cache=False), ROWS[2][None]
    model.graph.input[0].name = model.graph.node[0].input[1] = name
    ahead = np.c_[ids[:, 1:], -100]
    for labels, shift, words in ((ids, None, "use --shift"), (ahead, True, "leave out --shift")):
        with pytest.raises(onnxce.InputError, match=words):
            onnxce.evaluate(model, {name: ids, "labels": labels}, shift=shift)
        right = onnxce.evaluate(model, {name: ids, "labels": labels}, shift=None if shift else True)
        assert right.correct == (log_probs(ids[0])[:-1].argmax(1) == ids[0, 1:]).sum()
        assert_scores(right, losses(ids[0]))


def test_documents_through_workers_and_a_checkpoint(cli, model):
    write("a.jsonl", text=DOCUMENTS * 4)
    job = "perplexity", model, "a.jsonl", "--batch-size", 2, "--json"
    alone = cli(*job, "--documents", "--save-predictions", "alone.parquet").json
    for flags in (["--workers", 2], []):
        shared = cli(*job, "--documents", "--checkpoint", "state", "--save-predictions", "b.parquet", *flags).json
        assert shared["word_perplexity"] == alone["word_perplexity"]
        assert pq.read_table("b.parquet") == pq.read_table("alone.parquet")
    assert cli(*job, "--checkpoint", "state", "--save-predictions", "b.parquet").refused("documents")


def test_prose_in_a_csv_file_keeps_its_empty_rows_and_its_spaces(cli, model, encode):
    rows = ["a title\n", "", " \na page", "", " , and so on", '" , she said']
    assert_scores(cli("perplexity", model, write("d.csv", text=rows), "--json").json, losses(encode("\n\n".join(rows))))


@pytest.mark.parametrize("shape", [[3, "batch", "s"], [3, None, None]])
def test_three_rows_of_positions(cli, tmp_path, shape):
    nodes = [node("ReduceMax", "position_ids", "last", axes=[0], keepdims=0), *body()]
    nodes[2].input[1] = "last"
    three_rows = decoder(cache=False, nodes=nodes)
    three_rows.graph.input[1].CopyFrom(tensor("position_ids", "i8", shape))
    model = saved(tmp_path, three_rows)
    assert_scores(onnxce.perplexity(model, ROWS), OF_ROWS)
    assert_scores(onnxce.evaluate(model, {"input_ids": ROWS, "labels": ROWS}, shift=True), OF_ROWS)
    assert onnxce.diff(model, {"input_ids": ROWS[0]}, baseline=three_rows).agrees


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a full device")
def test_a_full_temporary_folder_is_named(cli, model, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", partial(open, "/dev/full", "r+b"))
    outcome = cli("perplexity", model, write("d.jsonl", text=DOCUMENTS), "--documents")
    assert outcome.refused(f"temporary folder {tempfile.gettempdir()}", "No space left")
