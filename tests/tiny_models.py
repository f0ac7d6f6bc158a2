"""Small generated models in the forms that real exporters write."""

import json
from collections import Counter
from itertools import pairwise

import numpy as np
import onnx
from onnx import helper, numpy_helper

VOCABULARY, WIDTH = 300, 32


def tensor(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def node(op_type, inputs, output, **attributes):
    outputs = output.split()
    return helper.make_node(op_type, inputs.split(), outputs, name=f"make_{outputs[0]}", **attributes)


def build(nodes, inputs, outputs, weights, opset=17):
    initializers = [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()]
    domains = [helper.make_opsetid("", opset)] + [helper.make_opsetid("com.microsoft", 1)] * any(
        n.domain for n in nodes
    )
    return helper.make_model(
        helper.make_graph(nodes, "tiny", inputs, outputs, initializers), opset_imports=domains, ir_version=8
    )


def classifier(batch="batch", opset=17, seed=0, inner="hidden", softmax=False):
    """Six features to five classes."""
    random = np.random.default_rng(seed)
    weights = {"w": random.normal(size=(6, 5)).astype("f4"), "b": random.normal(size=5).astype("f4")}
    nodes = [node("Tanh", "x", inner), node("Gemm", f"{inner} w b", "raw" if softmax else "scores")]
    nodes += [node("Softmax", "raw", "scores")] * softmax
    return build(nodes, [tensor("x", "f4", [batch, 6])], [tensor("scores", "f4", [batch, 5])], weights, opset)


def identity(shape, dtype="f4", declared=None):
    """A model whose logits are its input, so that a test can choose them."""
    outputs = [tensor("logits", dtype, shape if declared is None else declared)]
    return build([node("Max", "x x", "logits")], [tensor("x", dtype, shape)], outputs, {})


def statically_quantised(source, path, calibration, activations="QUInt8"):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = iter([calibration])

        def get_next(self):
            return next(self.batches, None)

    # A copy, since the quantiser writes beside its source.
    onnx.save(onnx.load(source), path)
    quantization.quantize_static(path, path, Reader(), activation_type=quantization.QuantType[activations])
    return path


def _head(kind, random):
    """The nodes from `hidden` to `logits`, and their weights."""
    matrix = random.normal(0, 0.4, (WIDTH, VOCABULARY)).astype("f4")
    bias = random.normal(size=VOCABULARY).astype("f4")
    int8 = {"q": np.round(matrix * 50).clip(-127, 127).astype("i1"), "scale": np.float32(0.02)}
    int4 = {
        "packed": random.integers(0, 256, (VOCABULARY, 1, 16), "u1"),
        "scales": np.full(VOCABULARY, 0.1, "f4"),
    }
    heads = {
        "matmul": ([node("MatMul", "hidden w", "logits")], {"w": matrix}),
        "bias": (
            [node("MatMul", "hidden w", "raw"), node("Add", "bias raw", "logits")],
            {"w": matrix, "bias": bias},
        ),
        "tied": (
            [node("Transpose", "embedding", "w", perm=[1, 0]), node("MatMul", "hidden w", "logits")],
            {},
        ),
        "int8": ([node("DequantizeLinear", "q scale", "w"), node("MatMul", "hidden w", "logits")], int8),
        "tied int8": (
            [
                node("Transpose", "tied", "q"),
                node("DequantizeLinear", "q scale", "w"),
                node("MatMul", "hidden w", "logits"),
            ],
            {"tied": int8["q"].T, "scale": int8["scale"]},
        ),
        "shared scale": (
            [
                node("DequantizeLinear", "q scale", "w"),
                node("Mul", "hidden scale", "small"),
                node("MatMul", "small w", "logits"),
            ],
            {"q": int8["q"], "scale": np.float32(0.2)},
        ),
        "float16": (
            [
                node("Cast", "hidden", "half", to=10),
                node("MatMul", "half w", "raw"),
                node("Cast", "raw", "logits", to=1),
            ],
            {"w": matrix.astype("f2")},
        ),
        "nbits": (
            [
                node(
                    "MatMulNBits",
                    "hidden packed scales",
                    "logits",
                    domain="com.microsoft",
                    K=WIDTH,
                    N=VOCABULARY,
                    bits=4,
                    block_size=32,
                )
            ],
            int4,
        ),
        "dynamic": (
            [
                node("DynamicQuantizeLinear", "hidden", "h8 h_scale h_zero"),
                node("MatMulInteger", "h8 q h_zero", "product"),
                node("Cast", "product", "unscaled", to=1),
                node("Mul", "h_scale scale", "both_scales"),
                node("Mul", "unscaled both_scales", "logits"),
            ],
            int8,
        ),
        "capped": ([node("MatMul", "hidden w", "raw"), node("Tanh", "raw", "logits")], {"w": matrix}),
    }
    return heads[kind]


def language_model(head="matmul", batch="batch", length="sequence", cache=False, seed=0):
    """Causal: a position's state is a running sum of the unmasked tokens so far, plus its position."""
    random = np.random.default_rng(seed)
    weights = {
        "embedding": random.normal(0, 0.5, (VOCABULARY, WIDTH)).astype("f4"),
        "one": np.int64(1),
        "last": [2],
    }
    weights["places"] = random.normal(0, 0.5, (512, WIDTH)).astype("f4")
    head_nodes, head_weights = _head(head, random)
    nodes = [
        node("Gather", "embedding input_ids", "embedded"),
        node("Gather", "places position_ids", "placed"),
        node("Cast", "attention_mask", "mask", to=1),
        node("Unsqueeze", "mask last", "column"),
        node("Mul", "embedded column", "masked"),
        node("CumSum", "masked one", "so_far"),
        node("Sum", "so_far placed" + " remembered" * cache, "state"),
        node("Sin", "state", "hidden"),
        *head_nodes,
    ]
    inputs = [tensor(name, "i8", [batch, length]) for name in ("input_ids", "attention_mask", "position_ids")]
    outputs = [tensor("logits", "f4", [batch, length, VOCABULARY])]
    if cache:  # Fails unless the head size is 8, and changes the result unless the cache is empty.
        weights["by_head_size"] = np.ones((1, 1, 1, 8), "f4")
        nodes[:0] = [
            node("Add", "past_key_values.0.key by_head_size", "present.0.key"),
            node("ReduceSum", "present.0.key", "remembered", keepdims=0),
        ]
        inputs.append(tensor("past_key_values.0.key", "f4", [batch, 2, "past", "head_size"]))
        outputs.append(tensor("present.0.key", "f4", [batch, 2, "past", 8]))
    return build(nodes, inputs, outputs, weights | head_weights)


def save_tokenizer(folder, text, kind="byte_level"):
    """Write a small BPE tokenizer.json whose merges are the text's commonest pairs of letters."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [chr(code) for code in printable] + [chr(256 + index) for index in range(256 - len(printable))]
    space = "Ġ" if kind == "byte_level" else "▁"
    pairs = Counter(pairwise(text.replace(" ", space)))
    merges = [
        pair
        for pair, _ in pairs.most_common()
        if pair[1].isascii() and pair[1].isalpha() and pair[0] in (space, *"aeiost")
    ][:40]
    vocabulary = {token: index for index, token in enumerate([*alphabet, "▁", "<s>", *map("".join, merges)])}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    splitter = byte_level if kind == "byte_level" else metaspace
    definition = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 16, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [],
        "pre_tokenizer": splitter,
        "decoder": splitter,
        "model": {
            "type": "BPE",
            "unk_token": "?",
            "vocab": vocabulary,
            "merges": [list(pair) for pair in merges],
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder / "tokenizer.json"


def save(model, path, external=False):
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="weights.bin", size_threshold=100)
    return path


def convolutional(gain=1.0, seed=0):
    """Three convolutions on (3, 12, 12) images. The second's output is `gain` times too large until the third."""
    random = np.random.default_rng(seed)
    shapes = {"w1": (8, 3, 3, 3), "w2": (8, 8, 3, 3), "w3": (8, 8, 3, 3), "w4": (288, 10)}
    gains = {"w1": gain**0.5, "w2": gain**0.5, "w3": gain**-0.5, "w4": 0.3 * gain**-0.5}
    weights = {name: random.normal(0, 0.2 * gains[name], shape).astype("f4") for name, shape in shapes.items()}
    nodes = []
    for layer, source in enumerate(["x", "relu1", "relu2"], 1):
        nodes += [node("Conv", f"{source} w{layer}", f"conv{layer}"), node("Relu", f"conv{layer}", f"relu{layer}")]
    nodes += [node("Flatten", "relu3", "flat"), node("MatMul", "flat w4", "logits")]
    return build(nodes, [tensor("x", "f4", ["n", 3, 12, 12])], [tensor("logits", "f4", ["n", 10])], weights)


def images(count=4):
    random = np.random.default_rng(1)
    return {"x": random.normal(size=(count, 3, 12, 12)).astype("f4"), "label": random.integers(0, 10, count)}


def embedded_and_normalised():
    """A transformer's first layer, which QNN gets wrong for all but the first of 4 examples; and data for it."""
    random = np.random.default_rng(0)
    weights = {"place": (1, 16, 32), "w": (32, 6)}
    weights = {name: random.normal(size=shape).astype("f4") for name, shape in weights.items()}
    weights |= {"gain": np.ones(32, "f4"), "bias": np.zeros(32, "f4")}
    nodes = [
        node("Tanh", "x", "word"),
        node("Add", "word place", "sum"),
        node("LayerNormalization", "sum gain bias", "normal"),
        node("MatMul", "normal w", "logits"),
    ]
    model = build(nodes, [tensor("x", "f4", ["n", 16, 32])], [tensor("logits", "f4", ["n", 16, 6])], weights)
    return model, {"x": random.normal(size=(4, 16, 32)).astype("f4"), "label": random.integers(0, 6, (4, 16))}
