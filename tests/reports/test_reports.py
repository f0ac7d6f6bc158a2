import os
import pty
import re
import shutil
import subprocess

import numpy as np
import pytest

import onnxce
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
    for name, model in models.items():
        save(model, tmp_path / f"{name}.onnx")
    for arguments in (
        ["verify", f"{NAME}.toml", "--lowering", "all"],
        ["eval", "a.onnx", f"{NAME}.npz", "--baseline", "b.onnx"],
        ["perplexity", "c.onnx", f"{NAME}.txt", "--baseline", "d.onnx", "--context", 128],
    ):
        assert cli(*arguments, "--report", f"{arguments[0]}.html").status == 0
    return {name: tmp_path / f"{name}.html" for name in ("verify", "eval", "perplexity")}


def test_pages_are_self_contained_and_text_stays_text(pages):
    comparison = ["Distribution of KL", "Where the models disagree most"]
    sections = {
        "verify": ["Lowerings", "Error against tolerance", "sce", "nll", "primitive"],
        "eval": ["Warnings", "Figures", "Reliability", "Classes", "Confusion", "Worst rows", *comparison],
        "perplexity": ["Figures", "Loss by position", "Hardest passages", *comparison],
    }
    for name, page in pages.items():
        html = page.read_text(encoding="utf-8")
        assert re.findall("<h2>(.*)</h2>", html) == sections[name]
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
