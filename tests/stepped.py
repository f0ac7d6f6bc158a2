"""One layer of attention, with its cache laid out in each of the ways that NPUs take, and the same in NumPy."""

import json

import numpy as np

from tests.decoders import TEXT
from tests.support import log_softmax
from tests.tiny_models import VOCABULARY, build, node, save, save_tokenizer, tensor

SIZE, CONTEXT, THETA, STEP = 16, 24, 100, np.float32(1 / 32)
_random = np.random.default_rng(0)
WEIGHTS = {
    "embedding": _random.normal(0, 1, (VOCABULARY, SIZE)).astype("f4"),
    **{name: _random.normal(0, 0.2, (SIZE, SIZE)).astype("f4") for name in ("wq", "wk", "wv")},
    "head": _random.normal(0, 0.7, (SIZE, VOCABULARY)).astype("f4"),
}
_ANGLES = np.outer(np.arange(512), THETA ** (-np.arange(SIZE // 2) / (SIZE // 2)))
PLACES = np.concatenate([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1).astype("f4")
CONSTANTS = WEIGHTS | {"places": PLACES, "first": [1], "both": [1, 2], "one": np.float32(1), "far": np.float32(-50)}
CONSTANTS |= {"quarter": np.float32(0.25), "step": STEP, "zero": np.uint8(128)}
PAST = {part: f"past_key_values.0.{part}" for part in ("key", "value")}
PRESENT = {part: f"present.0.{part}" for part in ("key", "value")}


def log_probs(ids, has_places=True, is_quantised=False):
    x = WEIGHTS["embedding"][ids].astype("f8") + PLACES[: len(ids)] * has_places
    q, k, v = (x @ WEIGHTS[name] for name in ("wq", "wk", "wv"))
    if is_quantised:
        k, v = (np.round(each / STEP).clip(-128, 127) * STEP for each in (k, v))
    attention = np.exp(log_softmax(np.where(np.tri(len(ids), dtype=bool), q @ k.T / 4, -np.inf)))
    return log_softmax(np.tanh(attention @ v * 2 + x / 4) @ WEIGHTS["head"])


def losses(ids, **options):
    return -log_probs(ids[:-1], **options)[np.arange(len(ids) - 1), ids[1:]]


def model_of(nodes, inputs, outputs, opset=17, **constants):
    used = {name for each in nodes for name in each.input}
    return build(nodes, inputs, outputs, {k: v for k, v in (CONSTANTS | constants).items() if k in used}, opset)


EMBED = [node("Gather", "embedding input_ids", "embedded")]
PLACE = [node("Gather", "places position_ids", "placed"), node("Add", "embedded placed", "x")]
PROJECT = [node("MatMul", f"x w{name}", name) for name in "qkv"]
AS_HEADS = [node("Unsqueeze", f"{name} first", f"{name}4") for name in "qkv"]
ATTEND = [  # From `keys`, which have their length last, `values` and the additive `bias`.
    node("MatMul", "q4 keys", "products"),
    node("Mul", "products quarter", "scaled"),
    node("Add", "scaled bias", "biased"),
    node("Softmax", "biased", "attention"),
    node("MatMul", "attention values", "attended4"),
    node("Squeeze", "attended4 first", "attended"),
]
HIDDEN = [
    node("Mul", "x quarter", "residual"),
    node("Add", "attended attended", "doubled"),
    node("Add", "doubled residual", "summed"),
    node("Tanh", "summed", "hidden"),
]
HEAD = [node("MatMul", "hidden head", "logits")]
TURN = node("Transpose", "all_keys", "keys", perm=[0, 1, 3, 2])


def to_bias(mask):
    """From a mask of ones and zeros, and a constant `causal` one."""
    return [
        node("Cast", mask, "kept", to=1),
        node("Unsqueeze", "kept both", "kept4"),
        node("Mul", "kept4 causal", "seen"),
        node("Sub", "one seen", "unseen"),
        node("Mul", "unseen far", "bias"),
    ]


def cache_of(names, batch, length):
    return [tensor(name, "f4", [batch, 1, length, SIZE]) for name in names.values()]


def sliding(width, batch=1, gives="new", slots=CONTEXT, has_mask=True):
    """Its parts, for `model_of`. It `gives` the new entries, or all. Without `slots`, its cache grows."""
    nodes = [*PROJECT, *AS_HEADS, *(to_bias("attention_mask") if has_mask else [])]
    nodes += [node("Concat", f"{PAST['key']} k4", "all_keys", axis=2), TURN]
    nodes += [node("Concat", f"{PAST['value']} v4", "values", axis=2), *ATTEND, *HIDDEN]
    sources = ("k4", "v4") if gives == "new" else ("all_keys", "values")
    nodes += [node("Max", f"{source} {source}", name) for source, name in zip(sources, PRESENT.values(), strict=True)]
    causal = np.tri(width, slots, slots - width, "f4") if slots else np.float32(1)
    inputs = [tensor("attention_mask", "i4", [batch, slots or "total"])] * has_mask
    inputs += cache_of(PAST, batch, slots - width if slots else "past")
    outputs = cache_of(PRESENT, batch, width if gives == "new" else slots or "total")
    return nodes, inputs, outputs, {"causal": causal} | ({} if has_mask else {"bias": (1 - causal) * -50})


def single(width, batch=1, **options):
    nodes, inputs, outputs, constants = sliding(width, batch, **options)
    ids = [tensor(name, "i4", [batch, width]) for name in ("input_ids", "position_ids")]
    logits = tensor("logits", "f4", [batch, width, VOCABULARY])
    return model_of([*EMBED, *PLACE, *nodes, *HEAD], ids + inputs, [logits, *outputs], **constants)


def scattering(width):
    """As transformers' StaticCache, with a mask for each query."""
    nodes = [*EMBED, *PLACE, *PROJECT, *AS_HEADS, node("Unsqueeze", "cache_position first", "column")]
    nodes += [node("Shape", "k4", "shape"), node("Expand", "column shape", "slots")]
    nodes += [node("ScatterElements", f"{PAST[part]} slots {part[0]}4", PRESENT[part], axis=2) for part in PAST]
    nodes += [node("Identity", PRESENT["key"], "all_keys"), node("Identity", PRESENT["value"], "values"), TURN]
    nodes += [node("Identity", "attention_mask", "bias"), *ATTEND, *HIDDEN, *HEAD]
    inputs = [tensor(name, "i8", ["batch", width]) for name in ("input_ids", "position_ids")]
    inputs += [tensor("cache_position", "i8", [width]), tensor("attention_mask", "f4", ["batch", 1, width, CONTEXT])]
    outputs = [tensor("logits", "f4", ["batch", width, VOCABULARY]), *cache_of(PRESENT, "batch", CONTEXT)]
    return model_of(nodes, inputs + cache_of(PAST, "batch", CONTEXT), outputs)


def saved(folder, model, **config):
    path = save(model, folder / "model.onnx")
    save_tokenizer(folder, TEXT)
    (folder / "config.json").write_text(json.dumps(config))
    return path


def saved_pipeline(folder, stages, window, settings=None, **decoder):
    """`settings` has more for some stages."""
    pipeline = {}
    for name, model in stages.items():
        save(model, folder / f"{name}.onnx")
        ends = {"inputs": model.graph.input, "outputs": model.graph.output}
        pipeline[name] = {"filename": f"{name}.onnx", **{key: [each.name for each in ends[key]] for key in ends}}
        pipeline[name] |= (settings or {}).get(name, {})
    decoder = {"sliding_window": {"window_size": window}, "pipeline": [pipeline]} | decoder
    decoder |= {"head_size": SIZE, "num_hidden_layers": 1, "num_key_value_heads": 1, "num_attention_heads": 1}
    model = {"type": "decoder-pipeline", "context_length": CONTEXT, "vocab_size": VOCABULARY, "decoder": decoder}
    (folder / "genai_config.json").write_text(json.dumps({"model": model}))
    save_tokenizer(folder, TEXT)
    return folder


def head_stage(batch="batch", width="sequence"):
    return model_of(
        HEAD, [tensor("hidden", "f4", [batch, width, SIZE])], [tensor("logits", "f4", [batch, width, VOCABULARY])]
    )


def olive(folder, width=8):
    """As Olive's StaticLLM writes it. It has no positions."""

    def layer(width):
        given = f"q k v {PAST['key']} {PAST['value']} past_seq_len total_seq_len"
        heads = {"domain": "com.microsoft", "num_heads": 1, "kv_num_heads": 1}
        attend = node("GroupQueryAttention", given, f"attended {PRESENT['key']} {PRESENT['value']}", **heads)
        inputs = [tensor("x", "f4", [1, width, SIZE]), *cache_of(PAST, 1, "past_sequence_length")]
        inputs += [tensor("past_seq_len", "i4", [1, 1]), tensor("total_seq_len", "i4", [])]
        outputs = [*cache_of(PRESENT, 1, "total_sequence_length"), tensor("hidden", "f4", [1, width, SIZE])]
        return model_of([*PROJECT, attend, *HIDDEN], inputs, outputs)

    ends = [tensor("input_ids", "i8", ["batch", "sequence"])], [tensor("x", "f4", ["batch", "sequence", SIZE])]
    embeddings = model_of([node("Gather", "embedding input_ids", "x")], *ends)
    stages = {"embeddings": embeddings, "context": layer(width), "iterator": layer(1), "lm_head": head_stage()}
    settings = {"context": {"run_on_token_gen": False}, "iterator": {"run_on_prompt": False}}
    names = {"past_sequence_length": "past_seq_len", "total_sequence_length": "total_seq_len"}
    return saved_pipeline(folder, stages, width, settings, inputs=names)


def plain_pipeline(folder, width=8, device=None):
    """Of standard operators, with a forwarded name. With a `device`, the settings put its middle stage there."""
    nodes, inputs, outputs, constants = sliding(width)
    ids = [tensor(name, "i4", ["batch", "sequence"]) for name in ("input_ids", "position_ids")]
    embeddings = model_of([*EMBED, *PLACE], ids, [tensor("x", "f4", ["batch", "sequence", SIZE])])
    nodes[-3] = node("Tanh", "summed", "layer_output")
    inputs, outputs = (
        [tensor("x", "f4", [1, width, SIZE]), *inputs],
        [tensor("layer_output", "f4", [1, width, SIZE]), *outputs],
    )
    stages = {"embeddings": embeddings, "layer": model_of(nodes, inputs, outputs, **constants), "lm_head": head_stage()}
    settings = {"output_names_forwarder": {"layer_output": "hidden"}}
    settings |= {"session_options": {"provider_options": [{device: {}}]}} if device else {}
    return saved_pipeline(folder, stages, width, {"layer": settings})


def _ai_hub_part(width, wide):
    """Its keys have their length last, and its cache is uint8. `wide` is the type of its mask and rotations."""
    nodes, half = [], [1, 1, width, SIZE // 2]
    inputs = [tensor("input_ids", "i4", [1, width]), tensor("attention_mask", wide, [1, 1, width, CONTEXT])]
    inputs += [tensor(f"position_ids_{name}", wide, half) for name in ("cos", "sin")]
    for each, name in zip(inputs[1:], ("bias", "cos", "sin"), strict=True):
        grid = "mask" if name == "bias" else "unit"
        real = node("DequantizeLinear", f"{each.name} {grid}_scale {grid}_zero", name)
        nodes.append(real if wide == "u2" else node("Identity", each.name, name))
    nodes += [
        *EMBED,
        node("Concat", "cos sin", "placed4", axis=3),
        node("Squeeze", "placed4 first", "placed"),
        PLACE[1],
    ]
    nodes += [*PROJECT, *AS_HEADS, node("Transpose", "k4", "key", perm=[0, 1, 3, 2]), node("Identity", "v4", "value")]
    outputs = []
    for part, axis in ("key", 3), ("value", 2):
        nodes += [
            node("QuantizeLinear", f"{part} step zero", f"past_{part}_0_out"),
            node("Concat", f"past_{part}_0_in past_{part}_0_out", f"{part}s8", axis=axis),
            node("DequantizeLinear", f"{part}s8 step zero", f"{part}s"),
        ]
        for ends, end, length in (inputs, "in", CONTEXT - width), (outputs, "out", width):
            ends.append(tensor(f"past_{part}_0_{end}", "u1", [1, 1, *np.roll([length, SIZE], axis - 2).tolist()]))
    nodes += [*ATTEND, *HIDDEN, node("MatMul", "hidden head", "real" if wide == "u2" else "logits")]
    nodes += [node("QuantizeLinear", "real logit_scale unit_zero", "logits")] * (wide == "u2")
    return model_of(nodes, inputs, [tensor("logits", wide, [1, width, VOCABULARY]), *outputs], 21, **_GRIDS)


_GRIDS = {"mask_scale": np.float32(50 / 65535), "mask_zero": np.uint16(65535), "logit_scale": np.float32(2**-11)}
_GRIDS |= {"unit_scale": np.float32(1 / 32767), "unit_zero": np.uint16(32768)}


def ai_hub_model(folder, width=8, **config):
    return saved(folder, _ai_hub_part(width, "f4"), **{"head_dim": SIZE, "rope_theta": THETA} | config)


def ai_hub_bundle(folder, width=8):
    """Its stages have two opsets, and pass on tensors that have the usual names of the whole's inputs and outputs."""
    real = {"bias": [1, 1, width, CONTEXT], "cos": [1, 1, width, SIZE // 2], "sin": [1, 1, width, SIZE // 2]}
    nodes = [*to_bias("attention_mask_before_processor"), node("Unsqueeze", "position_ids first", "positions")]
    nodes += [node("Gather", f"{name}_table positions", name) for name in ("cos", "sin")]
    inputs = [
        tensor("attention_mask_before_processor", "i4", [1, CONTEXT]),
        tensor("position_ids", "i4", [1, "sequence"]),
    ]
    tables = {"cos_table": PLACES[:, : SIZE // 2], "sin_table": PLACES[:, SIZE // 2 :]}
    reals, causal = (
        [tensor(name, "f4", shape) for name, shape in real.items()],
        np.tri(width, CONTEXT, CONTEXT - width, "f4"),
    )
    processor = model_of(nodes, inputs, reals, 13, causal=causal, **tables)
    part = _ai_hub_part(width, "u2")
    steps = zip(real, ("mask", "unit", "unit"), part.graph.input[1:4], strict=True)
    nodes = [node("QuantizeLinear", f"{name} {grid}_scale {grid}_zero", end.name) for name, grid, end in steps]
    quantiser = model_of(nodes, reals, part.graph.input[1:4], 21, **_GRIDS)
    nodes = [node("DequantizeLinear", "logits logit_scale unit_zero", "logits_dequantized")]
    logits = tensor("logits_dequantized", "f4", [1, "sequence", VOCABULARY])
    dequantiser = model_of(nodes, part.graph.output[:1], [logits], 21, **_GRIDS)
    stages = {
        "position-processor": processor,
        "quantizer": quantiser,
        "prompt_1_of_1": part,
        "dequantizer": dequantiser,
    }
    inputs = {
        "input_ids": "input_ids",
        "attention_mask": "attention_mask_before_processor",
        "position_ids": "position_ids",
    }
    inputs |= {f"past_{part}_names": f"past_{part}_%d_in" for part in PAST}
    outputs = {"logits": "logits_dequantized"} | {f"present_{part}_names": f"past_{part}_%d_out" for part in PAST}
    window = {"window_size": width, "pad_value": 128}
    return saved_pipeline(folder, stages, width, inputs=inputs, outputs=outputs, sliding_window=window)


# For each layout: what saves it in a folder, and the options of `losses` that it has.
LAYOUTS = {
    "olive": (olive, {"has_places": False}),
    "ai hub bundle": (ai_hub_bundle, {"is_quantised": True}),
    "ai hub model": (ai_hub_model, {"is_quantised": True}),
    "ai hub part": (
        lambda folder: saved(folder, _ai_hub_part(1, "u2"), head_dim=SIZE, rope_theta=THETA),
        {"is_quantised": True},
    ),
    "plain pipeline": (plain_pipeline, {}),
    "sliding": (lambda folder: saved(folder, single(6, "batch")), {}),
    "sliding, giving all": (lambda folder: saved(folder, single(4, gives="all")), {}),
    "sliding by one": (lambda folder: saved(folder, single(1, 2)), {}),
    "scattering": (lambda folder: saved(folder, scattering(8)), {}),
    "scattering any length": (lambda folder: saved(folder, scattering("sequence")), {}),
    "growing by one": (lambda folder: saved(folder, single(1, "batch", gives="all", slots=0)), {}),
}
