"""Real language models, made by models/make_language_models.py, on the GPL-3 as Debian ships it."""

import hashlib
import subprocess
import sys

import numpy as np
import pytest

import onnxce
from benchmarks.language_model import FOLDER, TEXT, batches
from tests.support import log_softmax

pytestmark = pytest.mark.models

DISTILGPT2, INT8, SMOLLM2 = (
    FOLDER.with_name(name) / "model.onnx" for name in ("distilgpt2", "distilgpt2-int8", "smollm2-int4")
)


@pytest.mark.parametrize(
    ("model", "stride", "perplexity", "tolerance", "count", "correct", "slack"),
    [
        (DISTILGPT2, 256, 23.6011, 1e-4, 8074, 3059, 0),
        (DISTILGPT2, 512, 28.5301, 1e-4, 8059, 2909, 0),
        (SMOLLM2, 256, 18.610, 2e-3, 7657, 3181, 15),
    ],
)
@pytest.mark.in_ci("model1-512-*")  # CI makes only distilgpt2 and its int8 copy.
def test_known_perplexities(model, stride, perplexity, tolerance, count, correct, slack):
    digest = hashlib.sha256(TEXT.read_bytes()).hexdigest()
    assert digest.startswith("3972dc97") and digest.endswith("6986")
    result = onnxce.perplexity(model, TEXT, context=512, stride=stride)
    assert result.perplexity == pytest.approx(perplexity, rel=tolerance)
    assert result.count == count and abs(result.correct - correct) <= slack and result.fused
    assert result.warnings == []


@pytest.fixture
def opening(tmp_path):
    (tmp_path / "opening.txt").write_text(TEXT.read_text()[:6000])
    return tmp_path / "opening.txt"


def test_the_kl_of_an_int8_copy_agrees_with_numpy(opening):
    sessions, kl, agreed = [onnxce.Session(model) for model in (DISTILGPT2, INT8)], [], []
    for inputs, label in batches(FOLDER, opening, size=1):
        original, copy = (log_softmax(session.run(**inputs)["logits"][label != -100]) for session in sessions)
        kl += (np.exp(original) * (original - copy)).sum(1).tolist()
        agreed += (original.argmax(1) == copy.argmax(1)).tolist()
    result = onnxce.perplexity(INT8, opening, baseline=DISTILGPT2, batch_size=1)
    assert result.count == len(kl) and result.kl == pytest.approx(np.mean(kl), rel=1e-4)
    assert result.kl_percentiles["99"] == pytest.approx(np.percentile(kl, 99), rel=3e-3)
    assert result.top1_agreement == np.mean(agreed)


@pytest.mark.extended
def test_float_int8_and_int4_in_one_comparison(opening):
    int4 = FOLDER.with_name("distilgpt2-int4") / "model.onnx"
    result = onnxce.compare(DISTILGPT2, INT8, int4, text=opening, context=256, stride=256, max_kl=0.5)
    assert [each.passed for each in result.candidates] == [True, False] and result.warnings == []
    assert result.baseline.loss == pytest.approx(onnxce.perplexity(DISTILGPT2, opening, context=256, stride=256).loss)
    for each in result.candidates:
        assert (
            each.model_bytes < result.baseline.model_bytes / 3 and 0 < each.loss_change_interval[0] < each.loss_change
        )


@pytest.mark.extended
def test_diff_finds_that_the_int8_copy_loses_most_in_a_matrix_product(opening):
    result = onnxce.diff(INT8, opening, baseline=DISTILGPT2, context=64)
    assert not result and "MatMulInteger" in [each["op_type"] for each in result.first["nodes"]]
    assert len(result.tensors) > 200 and result.tensors[-1]["tensor"] == "logits"


def test_fusing_does_not_change_the_int8_copy(opening):
    fused, plain = (onnxce.perplexity(INT8, opening, fuse=fuse) for fuse in (True, False))
    assert fused.fused and fused.perplexity == pytest.approx(plain.perplexity, rel=1e-5)


def test_a_model_against_itself_with_its_tokenizer_from_the_hub(opening):
    result = onnxce.perplexity(DISTILGPT2, opening, baseline=DISTILGPT2, tokenizer="distilbert/distilgpt2", bos=True)
    assert (result.kl, result.top1_agreement, result.perplexity_change) == (0, 1, 0)
    assert (result.bos, result.unscored) == (50256, 0)


@pytest.mark.parametrize("model", [DISTILGPT2, INT8, SMOLLM2], ids=lambda path: path.parent.name)
@pytest.mark.in_ci("distilgpt2*")
def test_the_token_ids_of_a_real_text_raise_no_alarm(model):
    """It opens with a long run of spaces."""
    from onnxce.data.tokenizer import load_tokenizer

    ids = np.array(load_tokenizer(model.with_name("tokenizer.json")).encode(TEXT.read_text())[:256])
    for data in (ids, ids.reshape(4, -1)):
        assert onnxce.perplexity(model, data, context=128).warnings == []
    rows = ids.reshape(4, -1)
    assert onnxce.evaluate(model, {"input_ids": rows, "labels": rows}, shift=True).warnings == []


@pytest.mark.extended
def test_a_long_text_gives_the_tokens_of_one_call():
    from onnxce.data.tokenizer import load_tokenizer

    text = TEXT.read_text() * 12
    for model in (DISTILGPT2, SMOLLM2):
        tokenizer = load_tokenizer(model.with_name("tokenizer.json"))
        parts = list(tokenizer.stream(text[start : start + 9999] for start in range(0, len(text), 9999)))
        assert len(parts) > 2 and [token for part in parts for token in part] == tokenizer.encode(text)


@pytest.mark.extended
def test_gemma_as_onnxruntime_genai_builds_it(tmp_path):
    """Its sliding windows have a cache of fixed length."""
    import torch
    from transformers import AutoTokenizer, Gemma2Config, Gemma2ForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16, "vocab_size": 512}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "query_pre_attn_scalar": 16}
    config = Gemma2Config(**sizes, **heads, sliding_window=16, initializer_range=0.2, attn_implementation="eager")
    original = Gemma2ForCausalLM(config).eval()
    original.save_pretrained(tmp_path / "original")
    AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(tmp_path / "original")
    builder = [
        sys.executable,
        "-m",
        "onnxruntime_genai.models.builder",
        "-p",
        "fp32",
        "-e",
        "cpu",
        "-c",
        tmp_path / "cache",
    ]
    subprocess.run(
        [*builder, "-i", tmp_path / "original", "-o", tmp_path, "--extra_options", "hf_token=false"], check=True
    )
    assert b"sliding_window_cache" in (tmp_path / "model.onnx").read_bytes()
    ids = np.random.default_rng(0).integers(3, 512, (1, 60))
    want = original(torch.tensor(ids), labels=torch.tensor(ids)).loss.item()
    assert onnxce.perplexity(tmp_path / "model.onnx", ids).loss == pytest.approx(want, rel=1e-4)
