import base64
import io
import os
import pty
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import onnxce
from tests import classifiers
from tests.support import DIGITS, command
from tests.tiny_models import classifier, identity, language_model, save, save_tokenizer

NAME = "<script>document.title='run'<\\script>[red]\x1b[31m"
TEXT = "</pre><script>document.title='run'</script><img src=x onerror=\"document.title='run'\"> [red] "


@pytest.fixture
def pages(cli, tmp_path):
    """A page of each kind, from files whose names and text try to be markup."""
    random = np.random.default_rng(0)
    np.savez(f"{NAME}.npz", x=random.normal(size=(200, 6)), label=random.integers(0, 5, 200))
    (tmp_path / f"{NAME}.txt").write_text(TEXT * 9)
    (tmp_path / f"{NAME}.toml").write_text("shape = [4, 3]")
    save_tokenizer(tmp_path, TEXT)
    models = {"a": classifier(), "b": classifier(seed=1), "c": language_model(), "d": language_model("int8")}
    models[NAME] = classifier(seed=2)
    for name, model in models.items():
        save(model, tmp_path / f"{name}.onnx")
    for arguments in (
        ["verify", f"{NAME}.toml", "--lowering", "all"],
        ["eval", "a.onnx", f"{NAME}.npz", "--baseline", "b.onnx"],
        ["perplexity", "c.onnx", f"{NAME}.txt", "--baseline", "d.onnx", "--context", 128],
        ["compare", "b.onnx", "a.onnx", f"{NAME}.onnx", "--data", f"{NAME}.npz", "--max-kl", 99],
    ):
        assert cli(*arguments, "--report", f"{arguments[0]}.html").status == 0
    return {name: tmp_path / f"{name}.html" for name in ("verify", "eval", "perplexity", "compare")}


def test_pages_are_self_contained_and_text_stays_text(pages):
    comparison = ["Distribution of KL", "Where the models disagree most"]
    sections = {
        "verify": ["Lowerings", "What ran", "Error against tolerance", "sce", "nll", "primitive"],
        "eval": ["Warnings", "Figures", "What ran", "Reliability", "Classes", "Confusion", "Worst rows", *comparison],
        "perplexity": ["Figures", "What ran", "Loss by position", "Hardest passages", *comparison],
        "compare": ["Warnings", "Candidates", "Quality against size", "What ran", "Where a.onnx disagrees most"],
    }
    for name, page in pages.items():
        html = page.read_text(encoding="utf-8")
        assert re.findall("<h2>(.*)</h2>", html)[: 5 if name == "compare" else None] == sections[name]
        assert "<script" not in html and "&lt;script&gt;" in html
        assert all(source.startswith("data:") for source in re.findall('(?:src|href)="([^"]*)', html))


@pytest.mark.system
def test_pages_in_chromium(pages, tmp_path):
    from PIL import Image

    browser = [
        shutil.which("chromium") or shutil.which("chromium-browser") or pytest.fail("needs Chromium on the PATH")
    ]
    browser += ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    browser += [
        "--disable-background-networking",
        "--disable-component-update",
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    browser += ["--no-sandbox"] * (os.geteuid() == 0)
    for name, page in pages.items():
        shot = tmp_path / f"{name}.png"
        flags = ["--dump-dom", f"--screenshot={shot}", "--window-size=1000,1400", page.as_uri()]
        dom = subprocess.run([*browser, *flags], capture_output=True, text=True, check=True, timeout=120).stdout
        assert "<h1>" in dom and "<script" not in dom and "<title>run" not in dom
        pixels = np.asarray(Image.open(shot).convert("RGB")).astype(int)
        assert (pixels[..., 1:].max(-1) - pixels[..., 0] > 80).sum() > 100, "no blue or green of a chart was drawn"


def test_a_page_leads_with_the_verdict_and_names_what_ran(cli):
    models, data = [DIGITS / f"{name}.onnx" for name in ("model", "int8", "int4")], DIGITS / "test.npz"
    classes = ["--classes", "zero,one,two,three,four,five,six,seven,eight,nine", "--batch-size", 77]
    for arguments, verdict in (
        (["compare", *models, "--data", data, "--max-kl", 0.001, *classes], f"FAIL {models[2]}: KL"),
        (["eval", models[2], data, "--baseline", models[0], *classes], "loss and accuracy are within noise"),
        (["diff", models[2], data, "--baseline", models[0], *classes[2:]], "PASS: agrees"),
    ):
        cli(*arguments, "--report", "page.html")
        html = Path("page.html").read_text(encoding="utf-8")
        assert html.index(verdict) < html.index("<h2>")
        facts = [models[0], models[2], data, "CPUExecutionProvider", f"onnxruntime {onnxruntime.__version__}", ">77"]
        assert all(str(fact) in html for fact in facts), arguments
        if arguments[0] != "diff":
            assert '<table class="matrix' in html and "<th>seven</th>" in html and html.count("data:image/png") >= 10


def test_the_worst_examples_themselves(cli):
    from PIL import Image

    classifiers.linear("table.onnx")
    header, *rows = classifiers.csv_lines(classifiers.Y)
    classifiers.write_lines("data.csv", [header, *rows])
    worst = cli("eval", "table.onnx", "data.csv", "--report", "page.html", "--json").json["worst_rows"][0]["row"]
    assert f"{header.split(',')[0]} {rows[worst].split(',')[0]}" in Path("page.html").read_text(encoding="utf-8")

    np.savez("wide.npz", x=np.random.default_rng(0).normal(size=(9, 64)), label=np.arange(9))
    onnxce.write_report(onnxce.evaluate(identity(["n", 64]), "wide.npz"), "page.html")
    assert "x 0.1257 -0.1321" in (html := Path("page.html").read_text(encoding="utf-8")) and "image/png" not in html

    Path("photos/red").mkdir(parents=True)
    Image.new("RGB", (900, 600), "red").save("photos/red/a.png")
    result = onnxce.evaluate("table.onnx", "data.csv")
    shown = [{"file": "photos", "row": row, "image": f"red/{name}.png"} for row, name in enumerate("ab")]
    result.update(worst_rows=[result.worst_rows[0] | each for each in shown], columns=["image"])
    onnxce.write_report(result, "page.html")
    html = Path("page.html").read_text(encoding="utf-8")
    (encoded,) = re.findall('data:image/jpeg;base64,([^"]*)', html)
    thumbnail = Image.open(io.BytesIO(base64.b64decode(encoded)))
    assert thumbnail.size == (96, 64) and thumbnail.getpixel((9, 9))[0] > 250 and "red/b.png" in html


def test_a_page_stays_small(tmp_path):
    random = np.random.default_rng(0)
    data = {"x": random.normal(size=(20000, 1000)).astype("f2"), "label": random.integers(0, 1000, 20000)}
    onnxce.write_report(onnxce.evaluate(identity(["n", 1000]), data), tmp_path / "page.html")
    assert (tmp_path / "page.html").stat().st_size < 100_000


def test_names_stay_text_in_the_terminal(cli):
    outcome = cli("eval", DIGITS / "model.onnx", f"{NAME}.npz")
    assert outcome.refused("<script>", "[red]\\x1b[31m") and "\x1b" not in outcome.err


def test_a_progress_bar_only_on_a_terminal(cli):
    arguments = ["eval", DIGITS / "model.onnx", DIGITS / "test.npz"]
    assert cli(*arguments).err == ""
    reader, terminal = pty.openpty()
    subprocess.run(
        command(*arguments),
        stderr=terminal,
        stdout=subprocess.DEVNULL,
        env=os.environ | {"TERM": "xterm"},
        check=True,
    )
    assert b"360/360" in os.read(reader, 2**16)


def test_a_report_needs_the_result_and_not_its_json(tmp_path):
    result = onnxce.evaluate(classifiers.linear(), (classifiers.X, classifiers.Y))
    with pytest.raises(onnxce.InputTypeError, match="as onnxce returned it, not a dict"):
        onnxce.write_report(result.to_dict(), tmp_path / "page.html")
    assert not (tmp_path / "page.html").exists()
