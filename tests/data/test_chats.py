"""Chats: which of their tokens count, whatever the template."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import onnxce
from onnxce.errors import InputError
from tests import decoders
from tests.tasks import lines

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::onnxce.errors.OnnxceWarning")

TURNS = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<e>\n{% endfor %}"
CHATML = TURNS + "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
CHAT = [
    {"role": role, "content": content}
    for role, content in [("user", "Is it right?"), ("assistant", "It is."), ("user", "It is."), ("assistant", "Yes")]
]
# Each template, and what it makes of the chat, with a bar on each side of what counts.
TEMPLATES = {
    "chatml": (
        CHATML,
        "<s>user\nIs it right?<e>\n<s>assistant\n|It is.<e>|\n<s>user\nIt is.<e>\n<s>assistant\n|Yes<e>|\n",
    ),
    "with spaces, and no header": (
        "{% for m in messages %}{% if m.role == 'user' %}[{{ m.content }}]"
        "{% else %} {{ m.content }} <e>{% endif %}{% endfor %}",
        "[Is it right?] |It is. <e>|[It is.] |Yes <e>|",
    ),
    "with a note in the last turn alone": (
        "{% for m in messages %}{{ m.role[0] }}:{% if loop.last %}(thought){% endif %}"
        "{{ m.content }}<e>{% endfor %}<e>",
        "u:Is it right?<e>a:|It is.<e>|u:It is.<e>a:(thought)|Yes<e>|<e>",
    ),
    "with no token to end a turn": (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}",
        "u:Is it right?;a:|It is.|;u:It is.;a:|Yes|;",
    ),
}


def chat_model(folder, template=CHATML, **options):
    path = decoders.saved(folder, **options)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "<e>"})
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return path, tokenizer


def scored(tokenizer, marked):
    parts = [tokenizer.encode(part, add_special_tokens=False) for part in marked.split("|")]
    counts = np.concatenate([[number % 2 == 1] * len(part) for number, part in enumerate(parts)]).astype(bool)
    return decoders.losses(np.concatenate(parts).astype(int))[counts[1:]]


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_assistants_turns_count_through_their_last_token(tmp_path, name, adds_bos):
    """The template alone says whether a chat begins with BOS."""
    template, marked = TEMPLATES[name]
    model, tokenizer = chat_model(tmp_path, template, adds_bos=adds_bos)
    result = onnxce.perplexity(model, {"messages": [CHAT, CHAT[:1], CHAT]}, save_rows=tmp_path / "rows.npy")
    np.testing.assert_allclose(np.load(tmp_path / "rows.npy"), np.tile(scored(tokenizer, marked), 2), rtol=1e-4)
    assert (result.documents, result.unscored, result.bytes, result.warnings) == (3, 0, 18, [])
    assert ("end_of_turn" in [each["code"] for each in result.findings]) == ("<e>" not in template)


def test_every_kind_of_table_gives_one_loss(tmp_path):
    model, tokenizer = chat_model(tmp_path)
    untidy = [each | {"role": f"{each['role'].title()} "} for each in CHAT]
    pq.write_table(pa.table({"talk": [CHAT, [CHAT[0] | {"name": "Ann"}, *CHAT[1:]]]}), tmp_path / "chats.parquet")
    with open(tmp_path / "chats.csv", "w", newline="") as file:
        csv.writer(file).writerows([["id", "Talk"], [1, json.dumps(CHAT)]])
    results = [
        onnxce.perplexity(model, lines(tmp_path, [{"id": 1, "messages": untidy}])),
        onnxce.perplexity(model, tmp_path / "chats.parquet", column="talk"),
        onnxce.perplexity(model, tmp_path / "chats.csv", column="talk"),
    ]
    assert [each.loss for each in results] == pytest.approx([scored(tokenizer, TEMPLATES["chatml"][1]).mean()] * 3)


def test_prose_is_text_whatever_its_column_is_called(tmp_path):
    model, _ = chat_model(tmp_path)
    want = onnxce.perplexity(model, {"text": ["It is."], "messages": [CHAT]})
    assert "--column messages" in want.findings[0]["message"]
    assert onnxce.perplexity(model, {"messages": ["It is."]}, column="messages").loss == want.loss


def test_turns_that_a_template_rewrites(tmp_path):
    model, tokenizer = chat_model(tmp_path, TURNS.replace("m.content", "m.content | upper"))
    want = scored(
        tokenizer,
        TEMPLATES["chatml"][1].replace("Is it right", "IS IT RIGHT").replace("It is", "IT IS").replace("Yes", "YES"),
    )
    assert onnxce.perplexity(model, {"messages": [CHAT]}, stride=500).loss == pytest.approx(want.mean())


@pytest.mark.parametrize(
    "start",
    [
        "",
        "{% if messages[-1].tool_calls %}(thought){% endif %}",
        "{% if messages[2] and not messages[1].tool_calls %}{{ raise_exception('No call') }}{% endif %}",
    ],
    ids=["plain", "with a last turn of its own", "that needs a call before its response"],
)
def test_tools_and_their_calls(tmp_path, start):
    calls = "{% for call in m.tool_calls or [] %}{{ call.function.name }}(){% endfor %}"
    template = "{{ tools[0].name }}{% for m in messages %}<s>{{ m.content }}" + calls + "<e>{% endfor %}"
    model, tokenizer = chat_model(tmp_path, start + template + "{% if add_generation_prompt %}<s>{% endif %}")
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add"}}]}
    row = {"messages": [CHAT[0], call, {"role": "tool", "content": "4"}, CHAT[3]], "tools": [{"name": "add"}]}
    want = scored(tokenizer, "add<s>Is it right?<e><s>|add()<e>|<s>4<e><s>|Yes<e>|")
    assert onnxce.perplexity(model, lines(tmp_path, [row])).loss == pytest.approx(want.mean())


def test_a_chat_is_read_whole_or_with_a_warning(tmp_path, monkeypatch):
    model, tokenizer = chat_model(tmp_path)
    monkeypatch.setattr(onnxce.data.infer.text.infer_windows, "__defaults__", (8,))
    want, data = scored(tokenizer, TEMPLATES["chatml"][1]), {"messages": [CHAT]}
    assert onnxce.perplexity(model, data).loss == pytest.approx(want.mean())
    short = onnxce.perplexity(model, data, context=16)
    assert short.count == len(want) and "longer than --context 16" in short.warnings[0]


def test_bad_chats(tmp_path):
    def refused(model, chat, words, **options):
        with pytest.raises(InputError, match=words):
            onnxce.perplexity(model, lines(tmp_path, [{"messages": chat, "q": "a"}]), **options)

    model, _ = chat_model(tmp_path)
    refused(model, [{"from": "gpt", "value": "Yes"}], "row 0 .*message 0 needs a content, and a role among")
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "add"}}]}
    refused(model, [CHAT[0], call], "does not write the tool_calls of message 1")
    refused(model, CHAT[:1], "no chat has a turn of the assistant")
    refused(model, CHAT, "no --prompt", prompt="q")
    refused(chat_model(tmp_path / "strict", "{{ raise_exception('Too rude') }}")[0], CHAT, "row 0 .*Too rude")
    refused(chat_model(tmp_path / "deaf", "{{ messages[0].content }}")[0], CHAT, "content of message 1")
    refused(chat_model(tmp_path / "base", None)[0], CHAT, "no chat template")
    refused(decoders.saved(tmp_path / "bare"), CHAT, "no chat template")


def test_the_harness_gets_the_template(tmp_path):
    pytest.importorskip("lm_eval")
    model = onnxce.lm_eval.Model(chat_model(tmp_path)[0])
    assert model.chat_template(True) == CHATML and model.chat_template(False) is None
    assert model.apply_chat_template(CHAT[:1]) == "<s>user\nIs it right?<e>\n<s>assistant\n"
    assert model.apply_chat_template(CHAT[:2], add_generation_prompt=False).endswith("<s>assistant\nIt is.")
    assert model.tokenizer_name != onnxce.lm_eval.Model(chat_model(tmp_path / "other", TURNS)[0]).tokenizer_name
