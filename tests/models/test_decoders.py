"""Language models as they are exported."""

import json

import numpy as np
import pytest

import onnxce
from onnxce.models.sessions import Sessions
from tests.decoders import PAST, PRESENT, WIDTH, body, decoder, log_probs, losses, merged_decoder
from tests.support import assert_close, log_softmax
from tests.tiny_models import VOCABULARY, build, language_model, node, save, tensor

IDS = np.random.default_rng(0).integers(0, VOCABULARY, (3, 12))
LOSS = np.mean([losses(row) for row in IDS])


def both_ways(model, **options):
    yield lambda: onnxce.perplexity(model, IDS, **options)
    yield lambda: onnxce.evaluate(model, {"input_ids": IDS, "labels": IDS}, shift=True, **options)


def assert_right(model, loss=LOSS):
    for score in both_ways(model):
        result = score()
        assert_close(result.loss, loss)
        assert result.fused


def assert_refused(model, words, **options):
    for score in both_ways(model, **options):
        with pytest.raises(onnxce.InputError, match=words):
            score()


def with_hidden(*nodes, **options):
    """The nodes make `seen` of `hidden`."""
    return decoder(False, [*body()[:-1], *nodes, node("MatMul", "seen head", "logits")], **options)


@pytest.mark.parametrize(
    ("name", "shape"), [("num_logits_to_keep", []), ("logits_to_keep", [1]), ("logits_to_keep", ["k"])]
)
def test_every_position_is_kept(name, shape):
    last = [
        node("Neg", name, "back"),
        node("Reshape", "back first", "from"),
        node("Slice", "hidden from end first", "seen"),
    ]
    nodes = [node("Gather", f"hidden {name}", "seen", axis=1)] if shape == ["k"] else last
    assert_right(with_hidden(*nodes, inputs=[tensor(name, "i8", shape)], logits=["b", "k", VOCABULARY], end=[2**31]))


@pytest.mark.parametrize("name", ["past_conv.0", "past.3.conv", "past_key_values.0.recurrent_state"])
def test_states_start_as_zeros(tmp_path, name):
    nodes = [
        node("Mul", f"{name} three", "checked"),
        node("ReduceSum", "checked", "sum"),
        node("Add", "hidden sum", "seen"),
    ]
    model = with_hidden(*nodes, inputs=[tensor(name, "f4", ["b", WIDTH, "conv_L_cache"])], three=np.ones(3, "f4"))
    path = save(model, tmp_path / "int4" / "model.onnx")
    assert_refused(path, "conv_L_cache")
    (tmp_path / "config.json").write_text(json.dumps({"conv_L_cache": 3}))
    assert_right(path)


def test_a_column_that_is_only_named_like_a_state_is_data():
    model = build(
        [node("Max", "past_conversions_30", "logits")],
        [tensor("past_conversions_30", "f4", ["n", 2])],
        [tensor("logits", "f4", ["n", 2])],
        {},
    )
    assert onnxce.evaluate(model, {"past_conversions_30": [[0.0, 9.0]], "label": [1]}).correct == 1


def test_attention_of_opset_23_with_a_cache():
    past, present = (
        [name, name.replace("key", "value").replace("value_values", "key_values")] for name in (PAST, PRESENT)
    )
    attention = node("Attention", "e e e", " ".join(["hidden", *present]), is_causal=1, q_num_heads=1, kv_num_heads=1)
    attention.input.extend(["", *past])
    weights = {"embedding": np.random.default_rng(0).normal(size=(VOCABULARY, WIDTH)).astype("f4")}
    model = build(
        [node("Gather", "embedding input_ids", "e"), attention, node("MatMul", "hidden head", "logits")],
        [tensor("input_ids", "i8", ["b", "s"]), *(tensor(name, "f4", ["b", 1, "p", WIDTH]) for name in past)],
        [
            tensor("logits", "f4", ["b", "s", VOCABULARY]),
            *(tensor(name, "f4", ["b", 1, "q", WIDTH]) for name in present),
        ],
        weights | {"head": weights["embedding"].T},
        opset=23,
    )
    rows = weights["embedding"][IDS].astype("f8")
    attended = np.exp(log_softmax(np.where(np.tri(12), rows @ rows.swapaxes(1, 2) / WIDTH**0.5, -np.inf))) @ rows
    assert_right(
        model, -np.take_along_axis(log_softmax(attended @ weights["embedding"].T)[:, :-1], IDS[:, 1:, None], 2).mean()
    )


def test_the_head_of_a_merged_decoder_is_fused():
    assert_right(merged_decoder())


@pytest.mark.parametrize("declared", [["b", 1, VOCABULARY], ["b", "s", VOCABULARY]], ids=["true", "stale"])
def test_a_pruned_head_is_refused(declared):
    assert_refused(
        with_hidden(node("Gather", "hidden last", "seen", axis=1), last=[-1], logits=declared), "last position"
    )


def test_a_cache_of_fixed_length_without_a_mask_is_refused():
    assert_refused(decoder(past=["b", 1, 128, WIDTH]), "empty slots of its cache")
    with pytest.raises(onnxce.InputError, match="one token at a time"):
        onnxce.perplexity(language_model(length=1), IDS)


def peeking(*more):
    return with_hidden(
        node("CumSum", "embedded one", "later", reverse=1),
        node("Add", "hidden later", "both"),
        *more or [node("Sin", "both", "seen")],
    )


def quantised(name):
    return node("DynamicQuantizeLinear", name, "q scale zero"), node("DequantizeLinear", "q scale zero", "seen")


@pytest.mark.parametrize("options", [{}, {"batch_size": 1}, {"target": "portable"}], ids=str)
def test_a_model_that_sees_later_tokens_is_refused(options):
    assert_refused(peeking(), "the model is not causal", **options)
    assert_refused(decoder(), "the baseline is not causal", baseline=peeking(), **options)
    assert onnxce.perplexity(peeking(), IDS, check=False, **options).count == 33


def test_quantising_for_each_batch_is_told_from_seeing_ahead():
    assert_refused(peeking(*quantised("both")), "not causal", batch_size=1)
    swelling = with_hidden(node("Pow", "so_far power", "wide"), *quantised("wide"), power=np.float32(3))
    assert onnxce.perplexity(swelling, IDS, batch_size=1).warnings == []


def test_a_random_model_is_not_called_masked():
    noise = node("RandomNormalLike", "hidden", "noise"), node("Add", "hidden noise", "seen")
    assert_refused(with_hidden(*noise), "inference mode")


@pytest.mark.parametrize(
    "head", ["matmul", "tied", "tied int8", "shared scale", "float16", "nbits", "dynamic", "capped"]
)
@pytest.mark.parametrize("fuse", [True, False])
def test_kl_in_tiles_is_that_of_whole_logits(monkeypatch, head, fuse):
    model, baseline = language_model(head), merged_decoder()
    baseline.graph.output[0].type.tensor_type.shape.dim[2].dim_param = "vocabulary"
    inputs = {"input_ids": IDS, "attention_mask": np.ones_like(IDS), "position_ids": np.tile(np.arange(12), (3, 1))}
    log_p, log_q = np.array([log_probs(row) for row in IDS]), log_softmax(onnxce.Session(model).run(**inputs)["logits"])
    alone = onnxce.perplexity(model, IDS, fuse=fuse, batch_size=3)
    monkeypatch.setattr("onnxce.models.runner.head_rows", lambda classes: 7)
    monkeypatch.delattr(Sessions, "run")  # Which would take whole log-probabilities.
    result = onnxce.perplexity(model, IDS, baseline=baseline, fuse=fuse, batch_size=3)
    assert_close(
        result.kl,
        (np.exp(log_p) * (log_p - log_q)).sum(2)[:, :-1].mean(),
        "float16" if head == "float16" else "float32",
    )
    assert_close([result.loss, result.baseline_loss], [alone.loss, LOSS])
    assert (result.correct, result.head) == (alone.correct, alone.head)


def test_faults_in_tiles_are_named():
    broken = with_hidden(node("Log", "hidden", "seen"))
    assert_refused(decoder(), "the baseline: the loss is NaN", baseline=broken)
    narrow = decoder(logits=["b", "s", VOCABULARY + 1], head=np.ones((WIDTH, VOCABULARY + 1), "f4"))
    assert_refused(decoder(), "the baseline has 301 classes", baseline=narrow)
