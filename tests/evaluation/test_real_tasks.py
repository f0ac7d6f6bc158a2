"""Real models of each task, as Olive and Optimum export them, against transformers in PyTorch."""

import json
from functools import cache

import numpy as np
import pytest

import onnxce
from benchmarks.language_model import FOLDER, TEXT
from models.making import download

pytestmark = [pytest.mark.models, pytest.mark.extended]

GENERATED = FOLDER.parent
BATCH_SIZES = pytest.mark.parametrize("batch_size", [1, 4])
SENTENCES = [
    "The ferry to the island leaves at seven.",
    "Rain.",
    "Nobody had told the baker that the bridge would be closed for the whole of the week.",
    "Is this seat taken?",
    "She mended the unbelievably old harpsichord herself.",
]


@cache
def original(kind, repository, *files):
    import transformers

    folder = download(repository, "tokenizer_config.json", *(files or ["tokenizer.json"]))
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder, dtype="float32").eval()
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


def lines(folder, rows):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "rows.jsonl"


def mean_loss(model, examples):
    """Each example runs alone, and each of its labels counts once."""
    import torch

    counts = [np.count_nonzero(np.array(each["labels"]) != -100) for each in examples]
    losses = [model(**{key: torch.tensor(np.array([row])) for key, row in each.items()}).loss for each in examples]
    return np.average(losses, weights=counts), sum(counts)


def assert_gives(result, loss, count):
    assert (result.loss, result.count, result.warnings) == (pytest.approx(loss, rel=1e-4), count, [])


def test_an_olive_pipeline_gives_the_loss_of_its_ordinary_export(tmp_path):
    (tmp_path / "opening.txt").write_text(TEXT.read_text()[:6000])
    ordinary, pipeline = (
        onnxce.perplexity(GENERATED / name, tmp_path / "opening.txt") for name in ("smollm2", "smollm2-pipeline")
    )
    assert pipeline.loss == pytest.approx(ordinary.loss, abs=1e-4) and pipeline.fused and pipeline.warnings == []
    assert (pipeline.count, pipeline.correct) == (ordinary.count, ordinary.correct)


@pytest.mark.parametrize(("folder", "batch_size"), [("smollm2", 1), ("smollm2", 4), ("smollm2-pipeline", 1)])
def test_chats(tmp_path, folder, batch_size):
    model, tokenizer = original("CausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct")
    roles = ["user", "assistant"] * 3
    chats = [
        [{"role": role, "content": text} for role, text in zip(roles, SENTENCES[first:], strict=False)]
        for first in range(4)
    ]
    chats.append([{"role": "system", "content": "Answer briefly."}, *chats[1]])
    examples = []
    for chat in chats:
        ids = tokenizer.apply_chat_template(chat, return_dict=False)
        labels = [-100] * len(ids)
        for turn in (turn for turn, message in enumerate(chat) if message["role"] == "assistant"):
            start = len(tokenizer.apply_chat_template(chat[:turn], add_generation_prompt=True, return_dict=False))
            stop = ids.index(tokenizer.convert_tokens_to_ids("<|im_end|>"), start) + 1
            labels[start:stop] = ids[start:stop]
        examples.append({"input_ids": ids, "labels": labels})
    data = lines(tmp_path, ({"messages": chat} for chat in chats))
    assert_gives(onnxce.perplexity(GENERATED / folder, data, batch_size=batch_size), *mean_loss(model, examples))


@BATCH_SIZES
@pytest.mark.parametrize("decoder", ["", "decoder_model.onnx"])
def test_t5(tmp_path, decoder, batch_size):
    model, tokenizer = original("Seq2SeqLM", "google-t5/t5-small")
    targets = ["Die Fähre zur Insel fährt um sieben.", "Regen.", "Niemand sagte es dem Bäcker.", "Ist hier frei?", ""]
    pairs = [(f"translate English to German: {each}", target) for each, target in zip(SENTENCES, targets, strict=True)]
    data = lines(tmp_path, ({"source": source, "target": target} for source, target in pairs))
    result = onnxce.perplexity(
        GENERATED / "t5" / decoder, data, prompt="source", column="target", batch_size=batch_size
    )
    assert_gives(result, *mean_loss(model, [tokenizer(source, text_target=target) for source, target in pairs]))


@BATCH_SIZES
@pytest.mark.parametrize("decoder", ["", "decoder_model.onnx"])
def test_whisper(tmp_path, decoder, batch_size):
    """The sounds are tones, which show as well as speech whether the features reach the decoder."""
    import transformers

    model, tokenizer = original("SpeechSeq2Seq", "openai/whisper-tiny")
    sounds = [np.sin(np.arange(16000 * seconds) * seconds / 20) for seconds in range(1, 6)]
    features = transformers.WhisperFeatureExtractor()(sounds, sampling_rate=16000).input_features
    np.savez(tmp_path / "speech.npz", input_features=features, text=SENTENCES)
    # The model puts the first token before the labels itself.
    examples = [
        {"input_features": own, "labels": tokenizer(text).input_ids[1:]}
        for own, text in zip(features, SENTENCES, strict=True)
    ]
    result = onnxce.perplexity(GENERATED / "whisper" / decoder, tmp_path / "speech.npz", batch_size=batch_size)
    assert_gives(result, *mean_loss(model, examples))


@BATCH_SIZES
def test_distilbert_masked(tmp_path, batch_size):
    model, tokenizer = original("MaskedLM", "distilbert/distilbert-base-uncased")
    examples = []
    for ids in map(np.array, tokenizer(SENTENCES).input_ids):
        for is_hidden in np.eye(len(ids), dtype=bool)[1:-1]:
            hidden = np.where(is_hidden, tokenizer.mask_token_id, ids)
            examples.append({"input_ids": hidden, "labels": np.where(is_hidden, ids, -100)})
    data = lines(tmp_path, ({"text": each} for each in SENTENCES))
    result = onnxce.perplexity(GENERATED / "distilbert", data, masked=True, documents=True, batch_size=batch_size)
    assert_gives(result, *mean_loss(model, examples))
    assert result.fused


@BATCH_SIZES
@pytest.mark.parametrize("as_names", [False, True])
def test_bert_ner(tmp_path, as_names, batch_size):
    model, tokenizer = original("TokenClassification", "dslim/bert-base-NER", "vocab.txt")
    tagged = [
        "Ingeborg/B-PER Vasconcelos/I-PER flew to Ouagadougou/B-LOC .",
        "Hello",
        "The Portuguese/B-MISC team met Siemens/B-ORG in Rio/B-LOC de/I-LOC Janeiro/I-LOC , didn't it ?",
        "Lars/B-PER sings",
        "Nothing happened at the U.N./B-ORG today",
    ]
    rows, examples = [], []
    for sentence in tagged:
        words, tags = zip(*((*each.split("/"), "O")[:2] for each in sentence.split()), strict=True)
        numbers, encoded = [model.config.label2id[tag] for tag in tags], tokenizer(words, is_split_into_words=True)
        owners = encoded.word_ids()
        labels = [-100 if word in (None, before) else numbers[word] for before, word in zip([None, *owners], owners)]  # noqa: B905
        rows.append({"id": "a", "tokens": words, "ner_tags": tags if as_names else numbers})
        examples.append({**encoded, "labels": labels})
    path, data = GENERATED / "ner/onnx/model.onnx", lines(tmp_path, rows)
    result = onnxce.evaluate(path, data, column="tokens", label="ner_tags", batch_size=batch_size)
    assert_gives(result, *mean_loss(model, examples))


@BATCH_SIZES
@pytest.mark.parametrize("form", ["ids", "text", "answers"])
def test_distilbert_squad(tmp_path, form, batch_size):
    import torch

    model, tokenizer = original("QuestionAnswering", "distilbert/distilbert-base-cased-distilled-squad")
    asked = [
        ("When does it leave?", 0, "at seven"),
        ("What fell?", 1, "Rain"),
        ("Who was not told?", 2, "the baker"),
        ("What was closed, and for how long was it closed?", 2, "the bridge"),
        ("What did she mend?", 4, "harpsichord"),
    ]
    rows, losses, right = [], [], 0
    for question, number, answer in asked:
        texts, at = {"question": question, "context": SENTENCES[number]}, SENTENCES[number].index(answer)
        encoded = tokenizer(*texts.values(), return_token_type_ids=False)
        span = {
            "start_positions": encoded.char_to_token(at, sequence_index=1),
            "end_positions": encoded.char_to_token(at + len(answer) - 1, sequence_index=1),
        }
        forms = {"ids": {**encoded, **span}, "text": texts | span}
        rows.append(forms.get(form, texts | {"id": "a", "answers": {"text": [answer], "answer_start": [at]}}))
        output = model(**{key: torch.tensor([value]) for key, value in forms["ids"].items()})
        losses.append(output.loss)
        right += [output.start_logits.argmax(), output.end_logits.argmax()] == list(span.values())
    result = onnxce.evaluate(GENERATED / "squad", lines(tmp_path, rows), batch_size=batch_size)
    assert_gives(result, np.mean(losses), len(rows))
    assert 0 < result.correct == right < len(rows)
