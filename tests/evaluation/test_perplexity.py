import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import onnxce
from onnxce.data.tokenizer import load_tokenizer
from tests.support import ROOT, assert_close, log_softmax
from tests.tiny_models import VOCABULARY, classifier, language_model, save, save_tokenizer

TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 101)
TEXT = "The right number on the device,\n\nor a clear refusal: naïve 文字 included.\n\n" * 6 + "The end."


def recipe(model, tokens, context, stride):
    """The log-probabilities and targets of the scored tokens, one window at a time."""
    session, rows, done = onnxce.Session(model), [], 1
    for start in range(0, len(tokens), stride):
        ids = np.array([tokens[start : start + context]])
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(ids.size)[None],
        }
        log_prob = log_softmax(session.run(**inputs)["logits"][0])
        rows += [
            (log_prob[index - start - 1], tokens[index]) for index in range(max(done, start + 1), start + ids.size)
        ]
        done = start + ids.size
        if done == len(tokens):
            return map(np.array, zip(*rows, strict=True))
    raise AssertionError


def assert_follows_recipe(result, model, tokens, context, stride, dtype="float32"):
    log_prob, target = recipe(model, tokens, context, stride)
    assert_close(np.log(result["perplexity"]), -log_prob[np.arange(len(target)), target].mean(), dtype)
    assert (result["count"], result["correct"]) == (len(target), (log_prob.argmax(1) == target).sum())


@pytest.mark.parametrize(
    ("context", "stride"), [(16, 8), (16, 16), (16, 15), (16, 1), (20, 20), (2, 1), (101, 7), (512, 256)]
)
def test_windows(context, stride):
    model = language_model()
    result = onnxce.perplexity(model, TOKENS, context=context, stride=stride, batch_size=3)
    assert_follows_recipe(result, model, TOKENS, context, stride)
    assert result.unscored == 101 - result.count and result.bits_per_byte is None


@pytest.mark.parametrize(
    "head", ["matmul", "bias", "tied", "int8", "tied int8", "float16", "nbits", "dynamic", "capped"]
)
@pytest.mark.parametrize("fuse", [True, False])
def test_heads(head, fuse):
    model = language_model(head)
    result = onnxce.perplexity(model, TOKENS, context=16, batch_size=1, fuse=fuse)
    assert_follows_recipe(result, model, TOKENS, 16, 8, "float16" if head == "float16" else "float32")
    assert result.fused == (fuse and head not in ("dynamic", "capped"))


def test_windows_side_by_side_follow_the_recipe():
    tokens, model = np.random.default_rng(0).integers(0, VOCABULARY, 3000), language_model()
    result = onnxce.perplexity(model, tokens, provider=onnxce.Provider(threads=3), baseline=model)
    assert_follows_recipe(result, model, tokens, 512, 256)
    assert result.kl == 0


@pytest.mark.parametrize(
    ("model", "options", "context"),
    [
        (language_model(batch=4, length=16), {}, 16),
        (language_model(batch=1, length=16), {"context": 10}, 10),
        (language_model(), {"context": 16, "target": "portable", "batch_size": 5}, 16),
    ],
)
def test_fixed_shapes(model, options, context):
    assert_follows_recipe(onnxce.perplexity(model, TOKENS, **options), language_model(), TOKENS, context, context // 2)


def test_an_empty_cache_with_its_head_size_from_genai_config(tmp_path):
    path = save(language_model(cache=True), tmp_path / "model.onnx", external=True)
    with pytest.raises(ValueError, match=r"genai_config\.json.*head size"):
        onnxce.perplexity(path, TOKENS)
    (tmp_path / "genai_config.json").write_text(
        json.dumps({"model": {"context_length": 32, "decoder": {"head_size": 8}}})
    )
    assert_follows_recipe(onnxce.perplexity(path, TOKENS), language_model(), TOKENS, 32, 16)
    with pytest.raises(ValueError, match="32 positions"):
        onnxce.perplexity(path, TOKENS, context=64)


def test_rows_of_token_ids_are_separate_sequences(tmp_path):
    rows, model = TOKENS[:100].reshape(4, 25), language_model()
    np.save(tmp_path / "ids.npy", rows.astype(np.uint16))
    result = onnxce.perplexity(model, tmp_path / "ids.npy", context=16, save_rows=tmp_path / "rows.npy")
    assert_close(result.loss, np.mean([onnxce.perplexity(model, row, context=16).loss for row in rows]))
    assert np.load(tmp_path / "rows.npy").shape == (96,) and result.unscored == 4


def test_a_baseline():
    model, baseline = language_model("int8"), language_model("matmul")
    (ours, target), (theirs, _) = (recipe(each, TOKENS, 16, 8) for each in (model, baseline))
    result = onnxce.perplexity(model, TOKENS, context=16, baseline=baseline)
    assert result.kl == pytest.approx((np.exp(theirs) * (theirs - ours)).sum(1).mean(), rel=1e-3)
    assert result.baseline_perplexity == pytest.approx(np.exp(-theirs[np.arange(100), target].mean()), rel=1e-5)
    assert result.perplexity_change == result.perplexity - result.baseline_perplexity


@pytest.fixture
def model_file(tmp_path):
    save_tokenizer(tmp_path, TEXT)
    return save(language_model(), tmp_path / "model.onnx")


def test_text_in_every_form(cli, tmp_path, model_file):
    rows = TEXT.split("\n\n")
    (tmp_path / "plain.txt").write_bytes(TEXT.encode())
    (tmp_path / "WINDOWS.TXT").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "rows.jsonl").write_bytes(
        "".join(json.dumps({"Text": row}) + "\r\n\r\n" for row in rows).encode("utf-8-sig")
    )
    pq.write_table(pa.table({"text": rows}), "rows.parquet", row_group_size=5)
    tokens = load_tokenizer(tmp_path / "tokenizer.json").encode(TEXT)
    assert len(tokens) > 200
    for name in ("plain.txt", "WINDOWS.TXT", "rows.jsonl", "rows.parquet"):
        result = cli("perplexity", model_file, name, "--context", 32, "--json").json
        assert_follows_recipe(result, model_file, tokens, 32, 16)
        assert_close(result["bits_per_byte"], result["loss"] * len(tokens) / len(TEXT.encode()) / np.log(2))
        assert all("".join(passage["text"]).strip("\ufffd") in TEXT for passage in result["hardest_passages"])


def test_bos(tmp_path, model_file):
    (tmp_path / "plain.txt").write_bytes(TEXT.encode())
    result = onnxce.perplexity(model_file, tmp_path / "plain.txt", context=32, bos=True)
    assert (result.bos, result.unscored) == (257, 0)
    assert_follows_recipe(result, model_file, [257, *load_tokenizer(tmp_path / "tokenizer.json").encode(TEXT)], 32, 16)


@pytest.mark.parametrize("kind", ["byte_level", "metaspace"])
@pytest.mark.parametrize("spaces", [True, False])
def test_long_text_is_tokenised_in_pieces_as_if_whole(tmp_path, kind, spaces, monkeypatch):
    monkeypatch.setattr("onnxce.data.tokenizer._PIECE_CHARACTERS", 2000)
    text = (ROOT / "onnxce" / "loss.py").read_text(encoding="utf-8") * 4
    text = text if spaces else "".join(filter(str.isalpha, text))
    tokenizer = load_tokenizer(save_tokenizer(tmp_path, text, kind))
    parts = list(tokenizer.stream(text[start : start + 777] for start in range(0, len(text), 777)))
    assert len(parts) > 4 and [token for part in parts for token in part] == tokenizer.encode(text)


@pytest.mark.parametrize(
    ("name", "content", "flags", "words"),
    [
        ("a.txt", b"", [], ["a.txt", "empty"]),
        ("a.txt", b"a", [], ["nothing was scored"]),
        ("a.txt", "text".encode("utf-16"), [], ["a.txt", "UTF-8"]),
        ("a.txt", b"text", ["--stride", 600], ["stride", "600"]),
        ("a.txt", b"text", ["--context", 10**9], ["context"]),
        ("a.txt", b"text", ["--column", "body"], ["'body'"]),
        ("a.txt", b"text", ["--tokenizer", "missing.json"], ["missing.json"]),
        ("a.txt", b"text", ["--tokenizer", "a.txt"], ["a.txt", "tokenizer"]),
        ("a.txt", b"text", ["--bos-id", 300], ["a.txt", "id 300"]),
        ("a.jsonl", b'{"text": "a"}\n{"text": 3}', [], ["a.jsonl", "line 2"]),
        ("a.jsonl", b'{"text": "a"}\n{"text', [], ["a.jsonl", "line 2"]),
        ("a.jsonl", b'{"body": "a"}', [], ["--column", "'body'"]),
    ],
)
def test_bad_input(cli, tmp_path, model_file, name, content, flags, words):
    (tmp_path / name).write_bytes(content)
    assert cli("perplexity", model_file, name, *flags).refused(*words)


def test_bad_tokens_and_models():
    with pytest.raises(ValueError, match="token 50 has the id -100"):
        onnxce.perplexity(language_model(), np.where(np.arange(101) == 50, -100, TOKENS), context=16)
    with pytest.raises(ValueError, match="causal language model"):
        onnxce.perplexity(classifier(), TOKENS)
