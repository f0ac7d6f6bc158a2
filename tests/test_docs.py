"""The docs' Python blocks, TOML blocks and `onnxce` command lines run."""

import inspect
import json
import re
import shlex
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import onnxce
from onnxce.evaluation.options import Options
from tests import classifiers, stepped, tasks
from tests.support import DIGITS, ROOT, availability, require
from tests.tiny_models import build, embedded_and_normalised, language_model, node, save, save_tokenizer, tensor

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(python|toml|sh)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.fixture
def example_files(cli, tmp_path):
    """Tiny stand-ins for the files that the docs ask readers to bring."""
    (tmp_path / "models").symlink_to(DIGITS.parent)
    text = (DIGITS / "train.py").read_text()
    (tmp_path / "book.txt").write_text(text)
    rows = [{"question": "The digits are", "answer": " small", "text": part} for part in text.split("\n\n")]
    for name in ("articles.jsonl", "questions.jsonl"):
        classifiers.write_lines(name, map(json.dumps, rows))
    for name, head in (("lm", "matmul"), ("lm-int8", "int8"), ("lm-int4", "nbits")):
        save_tokenizer(save(language_model(head), tmp_path / name / "model.onnx").parent, text)
    model, data = embedded_and_normalised()
    save(model, tmp_path / "bert.onnx")
    np.savez("bert.npz", **data)
    np.save("tokens.npy", np.arange(99))

    save(classifiers.classical(classifiers.SPECIES), tmp_path / "iris.onnx")
    header, *rows = classifiers.csv_lines()
    classifiers.write_lines("iris.csv", [header.replace("label", "species"), *rows])
    classifiers.save_word_tokenizer(classifiers.encoder("sst2/model.onnx").parent)
    classifiers.write_lines(
        "reviews.csv",
        ["sentence,label", *(f"{'very ' * n}{end}" for n in range(6) for end in ("good film,1", "dull,0"))],
    )
    save_other_tasks(tmp_path)
    if find_spec("transformers"):
        save_photos(tmp_path)


def save_other_tasks(folder):
    stepped.plain_pipeline(folder / "pipeline")
    (folder / "page.txt").write_text("The simulator is slow, so this is short.")

    save_tokenizer(save(language_model(), folder / "chat/model.onnx").parent, "chat")
    (folder / "chat/tokenizer_config.json").write_text(
        '{"chat_template": "{{ messages | map(attribute=\'content\') | join }}"}'
    )
    tasks.lines(
        folder, [{"messages": [{"role": role, "content": role} for role in ("user", "assistant")]}], "chats.jsonl"
    )
    tasks.saved_pair(folder / "t5")
    classifiers.write_lines("pairs.csv", ["source,target", "the cat,the dog"])
    for name, head in {"bert": len(tasks.TOKENS), "ner": 3, "squad": "spans"}.items():
        tasks.saved(folder / name, tasks.encoder(head))
    tasks.lines(folder, [{"text": "the cat sat"}], "sentences.jsonl")
    tasks.lines(folder, [{"tokens": ["anna", "ran"], "ner_tags": [1, 0]}], "words.jsonl")
    answer = {"text": ["anna"], "answer_start": [0]}
    tasks.lines(folder, [{"question": "who ?", "context": "anna ran", "answers": answer}], "answers.jsonl")


def save_photos(folder):
    from PIL import Image

    nodes = [node("ReduceMean", "pixels", "logits", axes=[2, 3], keepdims=0)]
    model = build(nodes, [tensor("pixels", "f4", ["n", 3, 224, 224])], [tensor("logits", "f4", ["n", 3])], {})
    save(model, folder / "resnet" / "model.onnx")
    colours = ["red", "green", "blue"]
    (folder / "resnet" / "config.json").write_text(json.dumps({"id2label": classifiers.id2label(colours)}))
    (folder / "resnet" / "preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor"}')
    for colour in colours:
        (folder / "photos" / colour).mkdir(parents=True)
        Image.new("RGB", (8, 8), colour).save(folder / "photos" / colour / "plain.png")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_examples(page, cli, example_files, tmp_path):
    names, ran, needs_qnn, needs_extra = {}, 0, False, False
    for language, code in blocks(page):
        if re.search(r"import torch|torch_model", code) and not find_spec("torch"):
            needs_extra = True
            continue
        if 'provider="qnn"' in code and not availability("qnn").available:
            needs_qnn = True
        elif language == "python":
            exec(code, names)
            ran += 1
        elif language == "toml":  # Its first line is a comment with its name, which a later command uses.
            (tmp_path / code.split()[1]).write_text(code, encoding="utf-8")
        for line in re.findall(r"^onnxce .*", code, re.M) if language == "sh" else ():
            arguments = shlex.split(line, comments=True)[1:]
            if "--provider qnn" in line and not availability("qnn").available:
                needs_qnn = True
                continue
            if re.search("photos/|chats.jsonl", line) and not find_spec("transformers"):
                needs_extra = True
                continue
            outcome = cli(*arguments)
            assert outcome.status == (1 if "exits with 1" in line else 0), (line, outcome)
            ran += 1
    if needs_qnn:  # Only now, so that all else on the page has run.
        require("qnn")
    if needs_extra:
        pytest.skip("some of these examples need PyTorch or transformers")
    assert ran


def test_the_architecture_pages_examples_work_where_it_puts_them(cli, monkeypatch):
    names = {}
    for _, code in blocks(ROOT / "docs" / "architecture.md"):
        exec(code, names)
    evaluation, lowering = (import_module(f"onnxce.{name}") for name in ("evaluation.evaluate", "rewrites.lower"))
    monkeypatch.setattr(evaluation, "_metrics", lambda *_: [names["ReciprocalRank"]()])
    monkeypatch.setattr(evaluation, "_checks", lambda *_: [names["REPEATABLE"]])
    monkeypatch.setattr(lowering, "RULES", [names["LogOfExp"]()])
    nodes = [node("Exp", "x", "raised"), node("Log", "raised", "scores")]
    model = save(build(nodes, [tensor("x", "f4", ["n", 3])], [tensor("scores", "f4", ["n", 3])], {}), Path("m.onnx"))
    data = {"x": np.tile([1.0, 0, -2], (3, 1)), "label": np.array([-100, 0, 1])}
    assert onnxce.evaluate(model, data).reciprocal_rank == 0.75
    assert "Exp + Log" in cli("lower", model, "-o", "lowered.onnx").out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall("^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (file, anchor)


def test_every_option_is_in_the_reference_and_in_a_section_of_the_help(cli):
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    words = set(re.findall(r"[\w-]+", " ".join(re.findall("`([^`]*)`", reference))))
    for command in re.findall(r"^  (\w+)  ", cli("--help").out.split("Commands:")[1], re.M):
        shown = cli(command, "--help").out
        flags = set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", shown, re.M)) - {"--help"}
        assert flags and flags <= words and command in words, command
        assert all(len(re.findall("^  -", section, re.M)) <= 12 for section in shown.split("\n\n")), command
    functions = [
        getattr(onnxce, name)
        for name in ("evaluate", "perplexity", "compare", "diff", "repair", "attach", "verify", "probe")
    ]
    keywords = {name for each in (*functions, Options, onnxce.Provider) for name in inspect.signature(each).parameters}
    assert {name for name in keywords if words.isdisjoint([name, f"--{name.replace('_', '-')}"])} == set()
