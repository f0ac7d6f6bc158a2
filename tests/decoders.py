"""A tiny causal language model in the forms that exporters write, and the same in NumPy."""

import json

import numpy as np
from onnx import helper

from tests.support import log_softmax
from tests.tiny_models import VOCABULARY, build, node, save, save_tokenizer, tensor

WIDTH = 8
EMBEDDING, PLACES, HEAD = (
    np.random.default_rng(seed).normal(0, 0.5, shape).astype("f4")
    for seed, shape in enumerate([(VOCABULARY, WIDTH), (512, WIDTH), (WIDTH, VOCABULARY)])
)
WEIGHTS = {"embedding": EMBEDDING, "places": PLACES, "head": HEAD, "one": np.int64(1), "first": [1], "second": [2]}
PAST, PRESENT = "past_key_values.0.key", "present.0.key"
TEXT = "The right number on the device, or a clear refusal: naïve 文字 included."
BOS = 257  # Of `save_tokenizer`.


def log_probs(ids):
    return log_softmax(np.sin(np.cumsum(EMBEDDING[ids].astype("f8"), 0) + PLACES[: len(ids)]) @ HEAD)


def losses(ids):
    """Of every token but the first."""
    ids = np.asarray(ids)
    return -log_probs(ids[:-1])[np.arange(len(ids) - 1), ids[1:]] if len(ids) > 1 else np.zeros(0)


def body(sees_past=False, prefix=""):
    """The nodes up to `hidden`. The cache holds the embeddings so far."""
    nodes = [
        node("Gather", "embedding input_ids", "~embedded"),
        node("Gather", "places position_ids", "~placed"),
        node("CumSum", "~embedded one", "~so_far"),
        node("Unsqueeze", "~embedded first", "~keys"),
        node("Concat", f"{PAST} ~keys" if sees_past else "~keys", f"~{PRESENT}", axis=2),
        *[node("ReduceSum", f"{PAST} second", "~earlier", keepdims=0)] * sees_past,
        node("Sum", "~so_far ~placed" + " ~earlier" * sees_past, "~state"),
        node("Sin", "~state", "~hidden"),
        node("MatMul", "~hidden head", "~logits"),
    ]
    for each in nodes:
        each.input[:], each.output[:] = (
            [name.replace("~", prefix) for name in end] for end in (each.input, each.output)
        )
    return nodes


def decoder(cache=True, nodes=None, inputs=(), logits=("b", "s", VOCABULARY), past=("b", 1, "past", WIDTH), **weights):
    """It takes no mask."""
    inputs = [*(tensor(name, "i8", ["b", "s"]) for name in ("input_ids", "position_ids")), *inputs]
    outputs = [tensor("logits", "f4", logits), *[tensor(PRESENT, "f4", ["b", 1, "all", WIDTH])] * cache]
    return build(nodes or body(cache), inputs + [tensor(PAST, "f4", past)] * cache, outputs, WEIGHTS | weights)


def merged_decoder():
    """As Optimum writes it: one `If` over a decoder without a cache and one with."""

    def branch(prefix, sees_past):
        outputs = [tensor(prefix + name, "f4", None) for name in ("logits", PRESENT)]
        return helper.make_graph(body(sees_past, prefix), prefix, [], outputs)

    both = node(
        "If", "use_cache_branch", f"logits {PRESENT}", then_branch=branch("a/", True), else_branch=branch("b/", False)
    )
    return decoder(nodes=[both], inputs=[tensor("use_cache_branch", "?", [1])])


def saved(folder, model=None, adds_bos=False, **config):
    """With a tokenizer, and a config.json if there are settings."""
    path = save(model or decoder(), folder / "model.onnx")
    file = save_tokenizer(folder, TEXT)
    if adds_bos:
        definition = json.loads(file.read_text())
        single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        definition["post_processor"] = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        }
        file.write_text(json.dumps(definition))
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return path
