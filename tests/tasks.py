"""A tiny encoder with a head for each task, an encoder-decoder pair, and the same in NumPy."""

import json

import numpy as np
from onnx import helper

from tests.support import log_softmax
from tests.tiny_models import build, node, save, tensor

TOKENS = "[PAD] [UNK] [CLS] [SEP] [MASK] the cat dog sat ran on to mat paris ann ##a ##s ##ing who where ? .".split()  # noqa: SIM905
TAGS = ["O", "PER", "LOC"]
SIZE, FEATURES = 8, 5
_random = np.random.default_rng(0)
EMBEDDING, PLACES, MIXING, HEAD = (
    _random.normal(size=shape).astype("f4")
    for shape in [(len(TOKENS), SIZE), (64, SIZE), (FEATURES, SIZE), (SIZE, len(TOKENS))]
)
WEIGHTS = {"embedding": EMBEDDING, "places": PLACES, "mixing": MIXING, "zero": [0], "first": [1], "last": [2]}


def ids_of(pieces):
    return np.array([TOKENS.index(each) for each in pieces.split()])


def hidden(ids):
    placed = np.sin(EMBEDDING[ids].astype("f8") + PLACES[: len(ids)])
    return np.sin(placed + placed.sum(0))


def log_probs(ids, classes=None):
    return log_softmax(hidden(ids) @ HEAD[:, :classes])


def _placed(ids="input_ids"):
    return [
        node("Gather", f"embedding {ids}", "embedded"),
        node("Shape", ids, "length", start=1),
        node("Slice", "places zero length", "own_places"),
        node("Add", "embedded own_places", "sum"),
        node("Sin", "sum", "placed"),
    ]


def _summed(rows, mask):
    weighted = [node("Cast", mask, "mask", to=1), node("Unsqueeze", "mask last", "column")] if mask else []
    weighted.append(node("Mul", f"{rows} column", "kept") if mask else node("Identity", rows, "kept"))
    return [*weighted, node("ReduceSum", "kept first", "all")]


def _model(nodes, inputs, outputs, **weights):
    used = {name for each in nodes for name in each.input}
    return build(nodes, inputs, outputs, {name: each for name, each in (WEIGHTS | weights).items() if name in used})


def encoder(head, length="sequence", has_mask=True):
    """Every token sees all the others. `head` is a number of classes, or "spans", or None for the hidden states."""
    mask = "attention_mask" if has_mask else None
    nodes = [*_placed(), *_summed("placed", mask), node("Add", "placed all", "mixed")]
    nodes.append(node("Sin", "mixed", "hidden" if head else "last_hidden_state"))
    inputs = [tensor(name, "i8", ["batch", length]) for name in ("input_ids", mask) if name]
    if head is None:
        return _model(nodes, inputs, [tensor("last_hidden_state", "f4", ["batch", length, SIZE])])
    if head != "spans":
        nodes.append(node("MatMul", "hidden head", "logits"))
        return _model(nodes, inputs, [tensor("logits", "f4", ["batch", length, head])], head=HEAD[:, :head])
    nodes += [node("MatMul", "hidden head", "both"), node("Split", "both", "start end", axis=2)]
    nodes += [node("Squeeze", f"{end} last", f"{end}_logits") for end in ("start", "end")]
    outputs = [tensor(f"{end}_logits", "f4", ["batch", length]) for end in ("start", "end")]
    return _model(nodes, inputs, outputs, head=HEAD[:, :2])


def saved(folder, model, name="model.onnx", **config):
    """With a WordPiece tokenizer."""
    path = save(model, folder / name)
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    pieces = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": token, **flags} for number, token in enumerate(TOKENS[:5])],
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
        "model": {"type": "WordPiece", "vocab": {token: number for number, token in enumerate(TOKENS)}, **pieces},
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": 64} | config))
    return path


def decoded(encoded, target, start=4):
    """The loss of each token of the target."""
    ids = np.array([start, *target[:-1]])
    placed = np.sin(EMBEDDING[ids].astype("f8") + PLACES[: len(ids)])
    return -log_softmax(np.sin(placed.cumsum(0) + encoded.sum(0)) @ HEAD)[np.arange(len(ids)), target]


def saved_pair(folder, is_merged=False, takes_features=False, has_mask=True, suffix="", start=4):
    """As Optimum writes them."""
    mask = "encoder_attention_mask" if has_mask and not takes_features else None
    nodes = [*_placed(), *_summed("encoder_hidden_states", mask), node("CumSum", "placed axis", "so_far")]
    nodes += [node("Add", "so_far all", "mixed"), node("Sin", "mixed", "hidden"), node("MatMul", "hidden head", "out")]
    inputs = [
        tensor("input_ids", "i8", ["batch", "target"]),
        *[tensor(str(mask), "i8", ["batch", "source"])] * bool(mask),
    ]
    inputs.append(tensor("encoder_hidden_states", "f4", ["batch", "source", SIZE]))
    logits = tensor("logits", "f4", ["batch", "target", len(TOKENS)])
    decoder = _model([*nodes, node("Identity", "out", "logits")], inputs, [logits], head=HEAD, axis=np.int64(1))
    if is_merged:
        past = "past_key_values.0.decoder.key"
        with_past = helper.make_graph([node("Neg", past, "other")], "past", [], [tensor("other", "f4", None)])
        without = helper.make_graph(nodes, "no_past", [], [tensor("out", "f4", None)])
        del decoder.graph.node[:]
        decoder.graph.node.append(node("If", "use_cache_branch", "logits", then_branch=with_past, else_branch=without))
        decoder.graph.input.extend([tensor(past, "f4", ["batch", "past", 1]), tensor("use_cache_branch", "?", [1])])
    first = encoder(None, "source", has_mask)
    if takes_features:
        ends = tensor("input_features", "f4", ["batch", "source", FEATURES]), first.graph.output[0]
        first = _model([node("MatMul", "input_features mixing", "last_hidden_state")], ends[:1], ends[1:])
    save(first, folder / f"encoder_model{suffix}.onnx")
    saved(folder, decoder, f"decoder_model{'_merged' * is_merged}{suffix}.onnx", decoder_start_token_id=start)
    return folder


def lines(folder, rows, name="rows.jsonl"):
    (folder / name).write_text("\n".join(map(json.dumps, rows)))
    return folder / name
