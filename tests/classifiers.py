"""Tiny classifiers with data that they get mostly right, and their right figures."""

import json
from pathlib import Path

import numpy as np
from onnx import helper

from tests.support import assert_close, log_softmax
from tests.tiny_models import build, node, save, tensor

SPECIES = ["setosa", "versicolor", "virginica"]
FEATURES = ["sepal length", "sepal width", "petal length", "petal width"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "film", "very", "not", "dull"]

_random = np.random.default_rng(0)
WEIGHTS = _random.normal(0, 2, (4, 3)).astype("f4")
X = _random.normal(size=(90, 4)).round(2)
Y = (X @ WEIGHTS + _random.normal(size=(90, 3))).argmax(1)
EMBEDDING, TYPES, PLACES = (_random.normal(size=(size, 3)).astype("f4") for size in (len(WORDS), 2, 12))


def losses(logits, label):
    return -np.take_along_axis(log_softmax(np.asarray(logits)), np.asarray(label)[..., None], -1)[..., 0]


def assert_figures(result, logits, label):
    assert result["count"] == np.size(label)
    assert_close(result["loss"], losses(logits, label).mean())
    assert result["accuracy"] == (np.argmax(logits, -1) == label).mean()


def linear(path=None, weights=WEIGHTS, **config):
    """With a config.json, if there are settings for one."""
    inputs, outputs = [tensor("X", "f4", [None, len(weights)])], [tensor("logits", "f4", [None, weights.shape[1]])]
    return _saved(build([node("MatMul", "X w", "logits")], inputs, outputs, {"w": weights}), path, config)


def _saved(model, path, config):
    if path is None:
        return model
    save(model, Path(path))
    if config:
        Path(path).with_name("config.json").write_text(json.dumps(config))
    return Path(path)


def id2label(names):
    return {str(place): name for place, name in enumerate(names)}


def classical(classes, post_transform="SOFTMAX"):
    """As skl2onnx writes a logistic regression, with the ai.onnx.ml opset alone."""
    kind, element = ("strings", 8) if isinstance(classes[0], str) else ("ints", 7)
    attributes = {"coefficients": WEIGHTS.T.ravel().tolist(), "intercepts": [0.0] * 3, f"classlabels_{kind}": classes}
    nodes = [
        node("LinearClassifier", "X", "label scores", domain="ai.onnx.ml", post_transform=post_transform, **attributes),
        node(
            "ZipMap", "scores", "maps", domain="ai.onnx.ml", **{f"classlabels_{kind.replace('int', 'int64')}": classes}
        ),
    ]
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(element, helper.make_tensor_type_proto(1, [])))
    outputs = [helper.make_tensor_value_info("label", element, [None]), helper.make_value_info("maps", maps)]
    graph = helper.make_graph(nodes, "classical", [tensor("X", "f4", [None, 4])], outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("ai.onnx.ml", 1)], ir_version=8)


def csv_lines(labels=None, separator=","):
    labels = [SPECIES[each] for each in Y] if labels is None else labels
    rows = [[*FEATURES, "label"], *([*row, label] for row, label in zip(X.tolist(), labels, strict=True))]
    return [separator.join(map(str, row)) for row in rows]


def write_lines(path, lines):
    Path(path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return Path(path)


def write_json_lines(path, **columns):
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return write_lines(path, (json.dumps(row, default=lambda array: array.tolist()) for row in rows))


def encoder(path=None, pooled=True, masked=True, length="sequence", **config):
    """Each token's embedding, type and place, with the sum over its row if `pooled` is False, and else that sum."""
    names = ["input_ids", "token_type_ids", "position_ids", *["attention_mask"] * masked]
    nodes = [
        node("Gather", "embedding input_ids", "word"),
        node("Gather", "types token_type_ids", "type"),
        node("Gather", "places position_ids", "place"),
        node("Sum", "word type place", "token"),
    ]
    if masked:
        nodes += [node("Cast", "attention_mask", "mask", to=1), node("Unsqueeze", "mask last", "column")]
    nodes.append(node("Mul", "token column", "kept") if masked else node("Identity", "token", "kept"))
    nodes.append(node("ReduceSum", "kept one", "logits" if pooled else "sum", keepdims=int(not pooled)))
    nodes += [node("Add", "token sum", "logits")] * (not pooled)
    weights = {"embedding": EMBEDDING, "types": TYPES, "places": PLACES, "one": [1], "last": [2]}
    outputs = [tensor("logits", "f4", ["batch", 3] if pooled else ["batch", length, 3])]
    return _saved(
        build(nodes, [tensor(name, "i8", ["batch", length]) for name in names], outputs, weights), path, config
    )


def encoded(ids, types=0, pooled=True, first_position=0):
    tokens = EMBEDDING[ids] + TYPES[types] + PLACES[first_position:][: len(ids)]
    return tokens.sum(0) if pooled else tokens + tokens.sum(0)


def fed(model, data, row=0, **options):
    """The inputs that the model gets for the data's first batch."""
    # tools/replay.py imports this module at commits that lack these.
    from onnxce.evaluation.diff import read_batch
    from onnxce.graph.model_files import read_model

    return read_batch([read_model(model)], Path(model), data, options, is_static=False, row=row).inputs[0]


def save_word_tokenizer(folder):
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
        "model": {"type": "WordLevel", "unk_token": "[UNK]", "vocab": {word: n for n, word in enumerate(WORDS)}},
    }
    (Path(folder) / "tokenizer.json").write_text(json.dumps(definition))
