"""Repair real models for QNN, and check each result with another command on other data."""

import itertools
import os
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime as ort

import onnxce
from benchmarks.language_model import FOLDER, TEXT
from benchmarks.measure import Run, command, describe_machine, require, show_table
from benchmarks.mixed_precision import described, unseen_reviews
from models.reviews import ENDINGS, SUBJECTS, VERDICTS, write_reviews
from onnxce.evaluation.diff import read_batch
from onnxce.graph.model_files import read_model
from onnxce.runtime.native_output import silenced
from onnxce.runtime.providers import find_backend

_PARTS = ("search", "other")


def make_data(folder: Path) -> None:
    """Of each kind, one file for the repair and one for the check."""
    from matplotlib import cbook
    from PIL import Image

    chance, photo = random.Random(0), Image.open(cbook.get_sample_data("grace_hopper.jpg"))
    rows = [
        (f"{subject.capitalize()} {verdict}{chance.choice(ENDINGS)}", label)
        for subject, (label, verdicts) in itertools.product(SUBJECTS, VERDICTS.items())
        for verdict in verdicts[:4]
    ]
    chance.shuffle(rows)
    for place, part in enumerate(_PARTS):
        write_reviews(folder / f"{part}.csv", rows[place::2])
        (folder / f"{part}.txt").write_text(TEXT.read_text()[place * 5000 :][:5000], encoding="utf-8")
        (folder / part / "0").mkdir(parents=True)
        for number in range(4):
            left, top = chance.randrange(200), chance.randrange(300)
            photo.crop((left, top, left + 300, top + 300)).save(folder / part / "0" / f"{number}.png")


def perplexity(model: Path, repaired: Path, data: Path, shape: dict, _: Run) -> str:
    windows = "--context", shape["length"], "--stride", shape["length"]
    want = command("perplexity", model, data, *windows).result["perplexity"]
    got = command("perplexity", repaired, data, "--provider", "qnn", *windows).result["perplexity"]
    require(abs(got / want - 1) < 0.005, f"the perplexity is {got}, and {want} on the CPU")
    return f"perplexity {got:.2f} for {want:.2f}"


def evaluation(model: Path, repaired: Path, data: Path, shape: dict, repair: Run) -> str:
    want = command("eval", model, data, "--length", shape["length"]).result
    got, seconds = (run := command("eval", repaired, data, "--provider", "qnn")).result, run.seconds
    found = f"loss {got['loss']:.4f} for {want['loss']:.4f}, {got['correct']} right for {want['correct']}"
    # `eval` has compared the logits with the CPU's, and this is its limit for the loss.
    require(got["correct"] == want["correct"] and abs(got["loss"] - want["loss"]) < 0.01 + 0.02 * want["loss"], found)
    ratio = f"{repair.seconds / seconds:.1f}x this `eval`'s {seconds:.0f} s"
    return f"{found}; the repair took {ratio}"


def outputs(model: Path, repaired: Path, data: Path, _: dict, repair: Run) -> str:
    """In plain ONNX Runtime, without fallback. The limit is the device check's: 2%, or twice what was rounding."""
    (inputs,), _examples, mask = read_batch([read_model(repaired)], repaired, data, {}, is_static=True)
    backend, options = find_backend(onnxce.Provider("qnn")), ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices([backend.plugin_device], backend.options)
    with silenced():
        got = ort.InferenceSession(repaired, options).run(None, inputs)[0]
    want, kept = ort.InferenceSession(model).run(None, inputs)[0], ... if mask is None else mask
    error = np.linalg.norm(got[kept] - want[kept]) / np.linalg.norm(want[kept])
    rounding = repair.result["error"] if repair.result["error"] > 0.02 else 0
    require(error < max(0.02, 2 * rounding), f"the outputs are off by {error:.1%}")
    return f"error {error:.2%}"


# Each has its model, the suffix of its data, its shape, and its check.
JOBS = {
    "distilgpt2": ("distilgpt2", ".txt", {"batch-size": 2, "length": 64}, perplexity),
    "sst2-16": ("sst2/onnx", ".csv", {"batch-size": 4, "length": 16}, evaluation),
    "sst2-64": ("sst2/onnx", ".csv", {"batch-size": 4, "length": 64}, evaluation),
    "resnet-50": ("resnet/onnx", "", {"batch-size": 1}, outputs),
    "flan-t5-encoder": ("flan-t5-encoder", ".csv", {"batch-size": 2, "length": 32}, outputs),
    "smollm2": ("smollm2", ".txt", {"batch-size": 2, "length": 32}, perplexity),
    "dinov2": ("dinov2", "", {"batch-size": 2}, outputs),
}


def quantised(folder: Path) -> Iterator[tuple[object, ...]]:
    """The sentiment model with 16-bit activations, held to its float original on the device."""
    model, baseline = FOLDER.parent / "sst2-a16w8/model.onnx", FOLDER.parent / "sst2/onnx/model.onnx"
    sentences, repaired = unseen_reviews(128 + 64), folder / "a16w8/model.onnx"
    data, other = (
        write_reviews(folder / "a16w8.csv", sentences[:128]),
        write_reviews(folder / "more.csv", sentences[128:]),
    )
    repaired.parent.mkdir()
    flags = "--provider", "qnn", "--batch-size", 4, "--length", 16, "--max-kl", 0.05
    run = command("repair", model, data, "--baseline", baseline, *flags, "-o", repaired)
    require((result := run.result)["passed"], f"it is not repaired: {result['remaining']}")
    check = command("compare", baseline, repaired, "--data", other, "--baseline-provider", "cpu", *flags)
    (checked,) = check.result["candidates"]
    require(checked["passed"], f"on other data the KL is {checked['kl']}: {checked['findings']}")
    changes = ", ".join(f"`{each['rule']}`" for each in result["changes"])
    yield changes, f"{result['kl_before']:.3g}", described(result), f"{checked['kl']:.2g}", f"{run.seconds:.0f} s"


def rows(names: list[str], folder: Path) -> Iterator[tuple[object, ...]]:
    for name in names:
        place, suffix, shape, check = JOBS[name]
        model, repaired = FOLDER.parent / place / "model.onnx", folder / name / "model.onnx"
        repaired.parent.mkdir()
        flags = [each for key, size in shape.items() for each in (f"--{key}", size)]
        run = command("repair", model, folder / f"search{suffix}", "--provider", "qnn", *flags, "-o", repaired)
        result = run.result
        require(result["passed"], f"{name} is not repaired: {result['remaining']}")
        require(name != "resnet-50" or not result["changes"], f"{name} is sound, but got {result['changes']}")
        changes = ", ".join(f"`{each['rule']}` ({len(each['nodes'])})" for each in result["changes"]) or "none"
        errors = f"{result['error_before']:.2%}, {result['error']:.2%}"
        checked = check(model, repaired, folder / f"other{suffix}", shape, run)
        yield name, " x ".join(map(str, shape.values())), changes, errors, f"{run.seconds:.0f} s", checked


if __name__ == "__main__":
    known = [*JOBS, "sst2-a16w8"]
    require(set(names := sys.argv[1:] or known) <= set(known), f"choose from {', '.join(known)}")
    print(describe_machine())
    with TemporaryDirectory() as scratch:
        make_data(Path(scratch))
        headings = ("Model", "Shape", "Changes (nodes)", "Error before, after", "Time", "On other data")
        show_table("Repairs for QNN", headings, rows([each for each in names if each in JOBS], Path(scratch)))
        if "sst2-a16w8" in names:
            headings = ("Changes", "KL before", "Confirmed (95% interval)", "On other data", "Time")
            show_table("A quantised model on QNN", headings, quantised(Path(scratch)))
