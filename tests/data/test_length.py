"""--length gives a model of any length the rows that it is deployed with."""

from pathlib import Path

import numpy as np
import pytest

import onnxce
from tests.classifiers import encoder, fed, save_word_tokenizer, write_lines

TEXTS = ["good", "very good film", "very very dull very dull film"]


@pytest.fixture
def files(cli):
    for folder, length in ("free", "sequence"), ("fixed", 5):
        save_word_tokenizer(encoder(f"{folder}/model.onnx", length=length, max_position_embeddings=12).parent)
    write_lines("texts.csv", ["text,label", *(f"{text},{label}" for label, text in enumerate(TEXTS))])


def test_texts_are_padded_and_cut_as_for_a_model_of_that_length(cli, files):
    got, want = (
        cli("eval", "free/model.onnx", "texts.csv", "--length", 5, "--json"),
        cli("eval", "fixed/model.onnx", "texts.csv", "--json"),
    )
    assert got.json["loss"] == want.json["loss"] != onnxce.evaluate("free/model.onnx", "texts.csv").loss
    assert (got.json["truncated"], got.json["max_tokens"]) == (1, 5)
    compared = cli("compare", "free/model.onnx", "fixed/model.onnx", "--data", "texts.csv", "--length", 5, "--json")
    assert compared.json["baseline"]["loss"] == want.json["loss"]


def test_diff_reads_that_shape(cli, files):
    inputs = fed("free/model.onnx", Path("texts.csv"), length=11)
    assert {array.shape for array in inputs.values()} == {(3, 11)}
    outcome = cli("diff", "free/model.onnx", "texts.csv", "--baseline", "fixed/model.onnx", "--length", 5, "--json")
    assert outcome.json["agrees"]


@pytest.mark.parametrize(
    ("model", "data", "length", "words"),
    [
        ("fixed", "texts.csv", 6, "has shape ('batch', 5)"),
        ("free", "texts.csv", 13, "the model has 12 positions"),
        ("free", "texts.csv", 0, "length must be at least 2"),
        ("free", "ids.npz", 6, "has shape (3, 4), but the model takes ('batch', 6)"),
    ],
)
def test_a_length_that_cannot_be_kept_is_refused(cli, files, model, data, length, words):
    np.savez("ids.npz", input_ids=np.full((3, 4), 5), attention_mask=np.ones((3, 4), int), label=[0, 1, 2])
    assert cli("eval", f"{model}/model.onnx", data, "--length", length).refused(words)


def test_a_checkpoint_knows_its_length(cli, files):
    assert cli("eval", "free/model.onnx", "texts.csv", "--length", 5, "--checkpoint", "run.ck").status == 0
    assert cli("eval", "free/model.onnx", "texts.csv", "--checkpoint", "run.ck").refused("resumes with --length 5")
