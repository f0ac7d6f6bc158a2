"""Masked models, encoder-decoder models, taggers and question answering."""

import json

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import onnxce
from onnxce.data.tokenizer import load_tokenizer
from onnxce.errors import InputError
from tests import decoders, tasks
from tests.support import log_softmax
from tests.tasks import HEAD, TAGS, TOKENS, decoded, encoder, hidden, ids_of, lines, log_probs, saved, saved_pair
from tests.tiny_models import identity, node, tensor

pytestmark = pytest.mark.filterwarnings("ignore::onnxce.errors.OnnxceWarning")

PIECES = {
    "the cats sat on the mat.": "the cat ##s sat on the mat .",
    "anna ran": "ann ##a ran",
    "zebra": "[UNK]",
    "who ran to paris?": "who ran to paris ?",
    "the dogs ran to the cat": "the dog ##s ran to the cat",
}
TEXTS = list(PIECES)
# A static target pads every batch to one shape.
SETTINGS = pytest.mark.parametrize("options", [{"batch_size": 1}, {"batch_size": 4}, {"target": "qnn"}], ids=str)


def framed(*texts):
    return ids_of(f"[CLS] {' [SEP] '.join(PIECES.get(text, text) for text in texts)} [SEP]")


def hidden_in_turn(ids, places=None):
    places = range(1, len(ids) - 1) if places is None else places
    return [-log_probs(np.where(np.arange(len(ids)) == at, 4, ids))[at, ids[at]] for at in places]


def assert_rows(path, want):
    np.testing.assert_allclose(np.load(path), want, rtol=1e-4, atol=1e-5)


@SETTINGS
def test_each_token_is_masked_in_turn(tmp_path, options):
    model, rows = saved(tmp_path, encoder(len(TOKENS))), tmp_path / "rows.npy"
    result = onnxce.perplexity(model, {"text": TEXTS}, masked=True, documents=True, save_rows=rows, **options)
    assert_rows(rows, [loss for text in TEXTS for loss in hidden_in_turn(framed(text))])
    assert result.masked and result.bits_per_byte is None and result.units == 5 and result.warnings == []
    assert result.fused == ("target" not in options)


def test_saved_special_tokens_are_neither_doubled_nor_scored(tmp_path):
    rows = [np.pad(ids, (0, 14 - len(ids))) for ids in (framed(TEXTS[0]), framed(*TEXTS[1:3]))]
    result = onnxce.perplexity(saved(tmp_path, encoder(len(TOKENS))), rows, masked=True)
    want = hidden_in_turn(framed(TEXTS[0])) + hidden_in_turn(framed(*TEXTS[1:3]), [1, 2, 3, 5])
    assert (result.count, result.loss) == (12, pytest.approx(np.mean(want), rel=1e-5))


def test_a_masked_token_of_a_long_text_lies_near_the_middle_of_its_window(tmp_path):
    ids, model = np.arange(5, 18), saved(tmp_path, encoder(len(TOKENS)))
    result = onnxce.perplexity(model, ids, masked=True, context=8, stride=4, save_rows=tmp_path / "rows.npy")
    windows = {0: range(5), 4: range(5, 9), 7: range(9, 13)}
    want = [hidden_in_turn(np.r_[2, ids[start:][:6], 3], np.array(own) - start + 1) for start, own in windows.items()]
    assert_rows(tmp_path / "rows.npy", np.concatenate(want))
    assert result.units == 3 and result.worst_rows[0]["position"] == [np.concatenate(want).argmax()]


def test_what_is_no_masked_model_is_refused(tmp_path):
    def refused(model, words, **options):
        with pytest.raises(InputError, match=words):
            onnxce.perplexity(model, {"text": TEXTS}, **{"masked": True} | options)

    model = saved(tmp_path, encoder(len(TOKENS)))
    refused(model, "perplexity --masked", masked=False)
    refused(model, "--bos was set", bos=True)
    refused(model, "no room", context=2)
    refused(decoders.saved(tmp_path / "gpt"), "no mask token")
    refused(saved(tmp_path / "causal", decoders.decoder()), "leave out --masked")
    refused(saved(tmp_path / "fixed", encoder(len(TOKENS), 32, has_mask=False)), "padding changes", documents=True)


PAIRS = [{"source": source, "target": target} for source, target in zip(TEXTS, TEXTS[::-1], strict=True)]
OF_PAIRS = {"prompt": "source", "column": "target"}


@SETTINGS
@pytest.mark.parametrize("is_merged", [False, True])
def test_an_encoder_decoder(tmp_path, is_merged, options):
    folder, rows = saved_pair(tmp_path, is_merged), tmp_path / "rows.npy"
    result = onnxce.perplexity(folder, lines(tmp_path, PAIRS), save_rows=rows, **OF_PAIRS, **options)
    want = [decoded(hidden(framed(pair["source"])), framed(pair["target"])) for pair in PAIRS]
    assert_rows(rows, np.concatenate(want))
    assert (result.documents, result.unscored, result.bytes) == (5, 0, len("".join(TEXTS))) and result.warnings == []


def test_an_encoder_without_a_mask_gets_no_padding(tmp_path):
    result = onnxce.perplexity(saved_pair(tmp_path, has_mask=False), lines(tmp_path, PAIRS), **OF_PAIRS)
    want = [decoded(hidden(framed(pair["source"])), framed(pair["target"])) for pair in PAIRS]
    assert result.loss == pytest.approx(np.concatenate(want).mean(), rel=1e-5)


@pytest.mark.parametrize("form", ["text", "written out", "labels"])
def test_features_with_targets_that_begin_as_the_decoder_does(tmp_path, form):
    """As Whisper's do."""
    features = [np.random.default_rng(n).normal(size=(3 + n // 3, tasks.FEATURES)).round(2) for n in range(5)]
    targets = {
        "text": TEXTS,
        "written out": [f"[CLS] {text} [SEP]" for text in TEXTS],
        "labels": [[*framed(text).tolist(), *[-100, 0][n % 2 :][:1] * 3] for n, text in enumerate(TEXTS)],
    }
    name = "labels" if form == "labels" else "text"
    rows = [{"input_features": each.tolist(), name: own} for each, own in zip(features, targets[form], strict=True)]
    result = onnxce.perplexity(saved_pair(tmp_path, takes_features=True, start=2), lines(tmp_path, rows))
    want = [decoded(each @ tasks.MIXING, framed(text)[1:], 2) for each, text in zip(features, TEXTS, strict=True)]
    assert result.loss == pytest.approx(np.concatenate(want).mean(), rel=1e-5)
    assert onnxce.diff(tmp_path, tmp_path / "rows.jsonl", baseline=tmp_path / "decoder_model.onnx")


def test_a_decoders_file_chooses_among_a_folders_pairs(cli, tmp_path):
    saved_pair(saved_pair(tmp_path), is_merged=True, suffix="_quantized")
    other = onnx.load("encoder_model_quantized.onnx")
    other.graph.node[-1].op_type = "Cos"
    onnx.save(other, "encoder_model_quantized.onnx")
    (tmp_path / "pairs.csv").write_text("source,target\n" + "".join(f"{a},{b}\n" for a, b in map(dict.values, PAIRS)))
    flags = ["--prompt", "source", "--column", "target", "--json"]
    models = ".", "decoder_model.onnx", "decoder_model_merged_quantized.onnx"
    same, changed = cli("compare", *models, "--text", "pairs.csv", *flags).json["candidates"]
    assert same["kl"] == 0 and changed["kl"] > 0.1
    assert cli("diff", models[2], "pairs.csv", "--baseline", ".", *flags).json["first"]["op_type"] == "Cos"


def test_bad_pairs(cli, tmp_path):
    def run(*flags):
        return cli("perplexity", saved_pair(tmp_path), lines(tmp_path, PAIRS), "--column", "target", *flags)

    assert run().refused("--prompt")
    assert run("--prompt", "source", "--stride", 3).refused("--stride", "each target whole")
    assert run("--prompt", "source", "--masked").refused("--masked")
    assert run("--prompt", "source", "--context", 9).refused("the target of row 4 has 10 tokens")
    long = lines(tmp_path, [{"source": "cat " * 70, "text": "cat"}])
    assert onnxce.perplexity(".", long, prompt="source").warnings == ["1 of the prompts are cut to 64 tokens"]
    holed = lines(tmp_path, [{"source": "cat", "labels": [-100, 6, 3]}], "holed.jsonl")
    assert cli("perplexity", ".", holed, "--prompt", "source").refused("-100 may stand only at the end")
    (tmp_path / "config.json").write_text("{}")
    assert cli("perplexity", ".", long, "--prompt", "source").refused("decoder_start_token_id")
    (tmp_path / "encoder_model.onnx").unlink()
    assert cli("perplexity", ".", long, "--prompt", "source").refused("its encoder is not beside it")


# Each row's words, their tags, and their first tokens.
TAGGED = [
    (["anna", "ran", "to", "paris."], [1, 0, 0, 2], "ann ##a ran to paris .", [1, 3, 4, 5]),
    (["cats"], [0], "cat ##s", [1]),
    (["the", "", "dog sat", "zebra"], [0, 2, -100, 1], "the dog sat [UNK]", [1, None, None, 4]),
    (["who", "?"], [1, 0], "who ?", [1, 2]),
]
OF_WORDS = {"column": "tokens", "label": "ner_tags"}
WORD_LOSSES = [
    -log_probs(framed(pieces), 3)[place, tag]
    for _, tags, pieces, places in TAGGED
    for tag, place in zip(tags, places, strict=True)
    if place
]


@pytest.fixture
def tagger(tmp_path):
    return saved(tmp_path, encoder(3), id2label=dict(enumerate(TAGS)))


@SETTINGS
@pytest.mark.parametrize("as_names", [False, True])
def test_each_words_first_token_is_scored(tmp_path, tagger, as_names, options):
    names = dict(enumerate(TAGS)) if as_names else {}
    rows = [{"id": 0, "tokens": words, "ner_tags": [names.get(tag, tag) for tag in tags]} for words, tags, *_ in TAGGED]
    files = {"save_rows": tmp_path / "rows.npy", "save_predictions": tmp_path / "words.parquet"}
    result = onnxce.evaluate(tagger, lines(tmp_path, rows), **OF_WORDS, **files, **options)
    assert_rows(files["save_rows"], WORD_LOSSES)
    assert pq.read_table(files["save_predictions"])["position"].to_pylist() == [0, 1, 2, 3, 0, 0, 3, 0, 1]
    assert "tokenless" in [each["code"] for each in result.findings] and result.classes == TAGS


def test_tags_go_by_the_names_that_a_data_set_has_for_them(tmp_path, tagger):
    tags = [[tag if tag < 0 else 2 - tag for tag in row[1]] for row in TAGGED]
    features = {"ner_tags": {"feature": {"names": TAGS[::-1], "_type": "ClassLabel"}, "_type": "List"}}
    table = pa.table({"tokens": [row[0] for row in TAGGED], "ner_tags": tags})
    noted = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(noted, tmp_path / "words.parquet")
    assert onnxce.evaluate(tagger, tmp_path / "words.parquet", **OF_WORDS).loss == pytest.approx(np.mean(WORD_LOSSES))
    assert onnxce.diff(tagger, tmp_path / "words.parquet", baseline=onnx.load(tagger), column="tokens")


def test_tags_that_are_numbered_in_another_order_are_noticed(tmp_path):
    """The commonest class has its own number, so accuracy stays well above chance."""
    logits = 9 * np.eye(5, dtype="f4")[np.minimum(np.arange(400) % 20, 4)[::-1]]
    data = {"x": logits, "label": np.array([2, 3, 0, 1, 4])[logits.argmax(1)]}
    (warning,) = onnxce.evaluate(identity(["n", 5]), data).warnings
    assert "another order" in warning and "--classes" in warning
    assert onnxce.evaluate(identity(["n", 5]), data, classes="2,3,0,1,4").accuracy == 1


@pytest.mark.parametrize("side", ["Right", "Left"])
def test_words_that_are_cut_off_are_not_scored(tmp_path, tagger, side):
    cutting = {"direction": side, "max_length": 64, "strategy": "LongestFirst", "stride": 0}
    file = tmp_path / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"truncation": cutting}))
    result = onnxce.evaluate(
        tagger, {"tokens": [["anna", "ran", "cats"]], "ner_tags": [[1, 0, 2]]}, **OF_WORDS, length=6
    )
    pieces, places, tags = ("ann ##a ran cat", [1, 3, 4], [1, 0, 2])
    if side == "Left":
        pieces, places, tags = ("##a ran cat ##s", [2, 3], [0, 2])
    assert result.loss == pytest.approx(-log_probs(framed(pieces), 3)[places, tags].mean(), rel=1e-5)


def test_a_byte_level_tokenizer_gets_a_space_before_the_first_word_too(tmp_path):
    tokenizer = load_tokenizer(decoders.saved(tmp_path).with_name("tokenizer.json"))
    words = ["right", " the", "number"]
    assert tokenizer.spaced(words) == " right the number"
    starts = [0, len(tokenizer.encode(" right")), len(tokenizer.encode(" right the"))]
    assert tokenizer.first_tokens(words, None).tolist() == starts


def test_a_tag_for_each_word_is_needed(tmp_path, tagger):
    rows = [{"tokens": ["cat"], "ner_tags": [0]}, {"tokens": ["the", "cats"], "ner_tags": [0, 0, 0]}]
    with pytest.raises(InputError, match=r"3 values at row 1 .* one for each word"):
        onnxce.evaluate(tagger, lines(tmp_path, rows), **OF_WORDS)


# A question, its context, the answer, and that answer's first token and last.
ASKED = [
    ("who ?", "anna ran", "anna", 4, 5),
    ("where ?", "the cats sat on the mat.", "on the mat", 8, 10),
    ("who sat ?", "zebra", "", 0, 0),
    ("who ran ?", "the dogs ran to the cat", " dogs ", 6, 7),
    ("?", "who ran to paris?", "paris", 6, 6),
]
SPAN_LOG_PROBS = [log_softmax((hidden(framed(*row[:2])) @ HEAD[:, :2]).T) for row in ASKED]
SPAN_LOSSES = [-each[[0, 1], row[3:]].mean() for each, row in zip(SPAN_LOG_PROBS, ASKED, strict=True)]


def questions(form):
    rows = []
    for question, context, answer, start, end in ASKED:
        texts, span = {"question": question, "context": context}, {"start_positions": start, "end_positions": end}
        ids, found = framed(question, context).tolist(), [answer] * bool(answer)
        padded = {"input_ids": ids + [0] * (16 - len(ids)), "attention_mask": [1] * len(ids) + [0] * (16 - len(ids))}
        answers = {"answers": {"text": found, "answer_start": [context.index(each) for each in found]}}
        forms = {"ids": {"input_ids": ids}, "padded": padded, "text": texts}
        rows.append(forms[form] | span if form in forms else {"id": "a"} | texts | answers)
    return rows


@SETTINGS
@pytest.mark.parametrize("form", ["ids", "padded", "text", "answers"])
def test_a_span_has_the_mean_of_its_two_losses(tmp_path, form, options):
    model, rows = saved(tmp_path, encoder("spans")), tmp_path / "rows.npy"
    result = onnxce.evaluate(model, lines(tmp_path, questions(form)), save_rows=rows, **options)
    assert_rows(rows, SPAN_LOSSES)
    worst = int(np.argmax(SPAN_LOSSES))
    assert result.worst_rows[0]["label"] == list(ASKED[worst][3:]) and result.count == 5 and result.warnings == []
    assert result.worst_rows[0]["prediction"] == SPAN_LOG_PROBS[worst].argmax(1).tolist()


def test_only_an_exact_span_is_right(cli, tmp_path):
    rows, best = questions("ids"), [each.argmax(1).tolist() for each in SPAN_LOG_PROBS]
    for number, (row, (start, end)) in enumerate(zip(rows, best, strict=True)):
        row.update(start_positions=abs(start - (number == 1)), end_positions=abs(end - (number == 2)))
    rows[3]["end_positions"] = -100
    model, data = saved(tmp_path, encoder("spans")), lines(tmp_path, rows)
    flags = ["--baseline", model, "--save-predictions", "spans.parquet", "--report", "spans.html"]
    result = cli("eval", model, data, *flags, "--json").json
    assert (result["count"], result["accuracy"], result["kl"], result["accuracy_change"]) == (4, 0.5, 0, 0)
    assert pq.read_table("spans.parquet")["prediction"].to_pylist() == [*best[:3], best[4]]
    assert "50.00% (2 right)" in (table := cli("eval", model, data).out) and "confusion" not in table


def test_padding_on_the_left_does_not_move_a_span(tmp_path):
    rows = questions("padded")
    for row in rows:
        padding = row["attention_mask"].count(0)
        row.update({key: np.roll(row[key], padding).tolist() for key in ("input_ids", "attention_mask")})
        row.update({key: row[key] + padding for key in ("start_positions", "end_positions")})
    result = onnxce.evaluate(saved(tmp_path, encoder("spans")), lines(tmp_path, rows))
    assert result.loss == pytest.approx(np.mean(SPAN_LOSSES), rel=1e-5)
    worst = np.argmax(SPAN_LOSSES)
    moved = SPAN_LOG_PROBS[worst].argmax(1) + rows[worst]["attention_mask"].count(0)
    assert result.worst_rows[0]["prediction"] == moved.tolist()


@pytest.mark.parametrize("form", ["text", "answers"])
def test_an_answer_that_is_cut_off_is_not_scored(tmp_path, form):
    result = onnxce.evaluate(saved(tmp_path, encoder("spans")), lines(tmp_path, questions(form)), length=11)
    assert (result.count, result.truncated) == (4, 2)


def test_answers_at_the_ignored_position_do_not_count(tmp_path):
    model, loss = saved(tmp_path, encoder("spans")), onnxce.Loss(ignore_index=0)
    assert [onnxce.evaluate(model, lines(tmp_path, questions(form)), loss).count for form in ("ids", "answers")] == [
        4,
        4,
    ]


def test_ids_alone_do_not_say_where_the_context_begins(tmp_path):
    model = encoder("spans")
    model.graph.input.append(tensor("token_type_ids", "i8", ["batch", "sequence"]))
    with pytest.raises(InputError, match="'token_type_ids', which the data lacks"):
        onnxce.evaluate(saved(tmp_path, model), lines(tmp_path, questions("ids")))


def test_spans_of_quantised_outputs(tmp_path):
    model = encoder("spans")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1 / 16), "scale"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.uint8(128), "middle"))
    for squeeze, output in zip(model.graph.node[-2:], model.graph.output, strict=True):
        squeeze.output[0], output.type.tensor_type.elem_type = f"real_{output.name}", onnx.TensorProto.UINT8
        squeeze.name = squeeze.output[0]
        model.graph.node.append(node("QuantizeLinear", f"real_{output.name} scale middle", output.name))
    result = onnxce.evaluate(saved(tmp_path, model), lines(tmp_path, questions("ids")))
    assert result.loss == pytest.approx(np.mean(SPAN_LOSSES), abs=1 / 16)


def test_bad_spans(cli, tmp_path):
    def run(form, *flags, **changes):
        rows = questions(form)
        rows[2] |= changes
        return cli("eval", saved(tmp_path, encoder("spans")), lines(tmp_path, rows), *flags)

    for form in ("ids", "padded", "text"):
        assert run(form, end_positions=7).refused("'end_positions' has 7 at row 2", "row's 7 tokens")
    assert run("ids", start_positions=1.5).refused("1.5 at row 2")
    assert run("answers", answers={"text": ["bra"], "answer_start": [1]}).refused("row 2", "'ebr' at character 1")
    assert run("ids", "--label-smoothing", 0.1).refused("label_smoothing cannot be 0.1")
    assert run("ids", "--label-offset", 1).refused("--label-offset")
    characters = lines(tmp_path, [{"question": "?", "context": "ann", "answer_start": 0, "end": 3}])
    assert cli("eval", ".", characters, "--label", "answer_start,end").refused("counts characters")
    assert run("ids", "--label", "start_positions").refused("the question and the context")
