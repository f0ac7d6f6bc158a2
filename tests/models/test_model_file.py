"""Each file is read once, and the model's size and shapes choose the batch."""

import json
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import onnxce
from tests.support import DIGITS, assert_close
from tests.tiny_models import build, classifier, language_model, node, save, save_tokenizer, tensor

COUNTING_OPENS = """
import sys
from onnxce.cli import main
sys.addaudithook(lambda event, details: event == "open" and print("opened", details[0], file=sys.stderr))
main()
"""


def test_a_model_its_notes_its_tokenizer_and_the_text_are_read_once(tmp_path):
    text = (DIGITS / "train.py").read_text()
    (tmp_path / "text.txt").write_text(text)
    (tmp_path / "config.json").write_text(json.dumps({"n_positions": 64, "head_dim": 8, "bos_token_id": 1}))
    save_tokenizer(tmp_path, text)
    model = language_model(cache=True)
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_param = "unknown"  # So that a dry run is needed.
    save(model, tmp_path / "model.onnx")
    arguments = ["perplexity", "model.onnx", "text.txt", "--bos", "--report", "report.html"]
    done = subprocess.run(
        [sys.executable, "-c", COUNTING_OPENS, *arguments], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    opened = Counter(line.removeprefix("opened ").removeprefix(f"{tmp_path}/") for line in done.stderr.splitlines())
    names = ["model.onnx", "config.json", "tokenizer.json", "text.txt"]
    assert {name: opened[name] for name in names} == dict.fromkeys(names, 1)


def linear(features, classes, batch="batch"):
    weights = {"w": np.random.default_rng(0).normal(size=(features, classes)).astype("f4")}
    inputs, outputs = [tensor("x", "f4", [batch, features])], [tensor("logits", "f4", [batch, classes])]
    return build([node("MatMul", "x w", "logits")], inputs, outputs, weights)


def wide_inside(width, first="Relu"):
    """Few weights and few logits, with much between them, as in a convolutional network."""
    weights = {"in": np.ones((6, width), "f4"), "out": np.ones((width, 5), "f4") / width}
    nodes = [node("MatMul", "x in", "wide"), node("MatMul", "active out", "logits")]
    nodes.insert(1, node(first, "wide", "active", domain=None if first == "Relu" else "com.microsoft"))
    model = build(nodes, [tensor("x", "f4", ["batch", 6])], [tensor("logits", "f4", ["batch", 5])], weights)
    model.graph.value_info.append(tensor("active", "f4", ["batch", width]))
    return model


@pytest.mark.parametrize(
    ("model", "options", "size"),
    [
        (classifier(), {}, 16384),
        (classifier(), {"batch_size": 100}, 100),
        (classifier(), {"target": "portable"}, 256),
        (linear(6, 5, batch=32), {}, 32),
        (linear(6, 1016), {}, 2048),
        (wide_inside(1016), {}, 2048),
        (wide_inside(9000), {}, 256),
        (wide_inside(8, "Gelu"), {}, 256),
        (classifier(), {"baseline": linear(6, 5, batch=64)}, 64),
    ],
)
def test_the_batch_size_suits_the_model_and_is_stated(model, options, size):
    data = {"x": np.random.default_rng(0).normal(size=(17000, 6)).astype("f4"), "label": np.arange(17000) % 5}
    assert onnxce.evaluate(model, data, **options).batch_size == size


def test_a_large_model_keeps_a_small_batch():
    data = {"x": np.random.default_rng(0).normal(0, 0.05, (600, 1500)).astype("f4"), "label": np.arange(600)}
    model = linear(1500, 1500)
    result, logits = onnxce.evaluate(model, data), onnxce.Session(model).run(x=data["x"])["logits"]
    assert result.batch_size == 256
    assert_close(result.loss, onnxce.reference(onnxce.Loss(), logits, data["label"])["loss"])


def test_the_table_states_the_batch_size(cli):
    lines = cli("eval", DIGITS / "model.onnx", DIGITS / "test.npz", "--batch-size", 90).out.splitlines()
    assert ["batch", "size", "90"] in [line.split() for line in lines]
