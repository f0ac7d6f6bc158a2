"""`repair --baseline` on real models, beside NNCF's accuracy-aware quantisation. `compare` checks each."""

import itertools
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxruntime.quantization import QuantType

import onnxce
from benchmarks.language_model import FOLDER, TEXT
from benchmarks.measure import command, require, run_process, show_table
from models.reviews import reviews, write_reviews
from tests.repairing import quantised as tiny

MODELS = FOLDER.parent
OTHER_TEXT = TEXT.with_name("GFDL-1.3")

# Each model with its baseline, and its limit. None stands for half of its KL.
JOBS = [
    ("sst2-qdq", "sst2/onnx", 0.05),
    ("sst2-qdq", "sst2/onnx", 0.004),
    ("distilgpt2-qdq", "distilgpt2", 0.05),
    ("distilgpt2-int8", "distilgpt2", None),
    ("distilgpt2-int4", "distilgpt2", None),
]


def unseen_reviews(count: int) -> list[tuple[str, int]]:
    """None of them was calibrated on."""
    calibration = set(reviews(64, seed=1))
    return [each for each in reviews(count + 64, seed=2) if each not in calibration][:count]


def described(result: dict) -> str:
    return "{:.2g} ({:.2g} to {:.2g})".format(result["kl"], *result["kl_interval"])


def checked(baseline: Path, model: Path, data: Path) -> dict:
    reading = ("--data", data) if data.suffix == ".csv" else ("--text", data, "--stride", 512)
    # Padding changes the scores of a model whose mask is spoilt, which a check would stop at.
    return command("compare", baseline, model, *reading, "--no-check").result["candidates"][0]


def listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} in {precision}" for precision, count in Counter(counts).most_common()) or "-"


def rows(folder: Path, beside: list[tuple[object, ...]]) -> Iterator[tuple[object, ...]]:
    sentences = unseen_reviews(640 + 1000)
    tables = write_reviews(folder / "search.csv", sentences[:640]), write_reviews(folder / "other.csv", sentences[640:])
    for name, original, limit in JOBS:
        model, baseline = (MODELS / each / "model.onnx" for each in (name, original))
        data, other = tables if name.startswith("sst2") else (TEXT, OTHER_TEXT)
        (mixed := folder / name / "model.onnx").parent.mkdir()
        max_kl = limit or checked(baseline, model, data)["kl"] / 2
        run = command("repair", model, data, "--baseline", baseline, "--max-kl", max_kl, "-o", mixed)
        require((result := run.result)["passed"], f"{name} is not repaired: {result['remaining']}")
        kl, size = checked(baseline, mixed, other)["kl"], result["size"]
        figures = f"{result['kl_before']:.3g}", f"{max_kl:.3g}", described(result), f"{kl:.2g}"
        sizes, speed = (
            f"{size / 1e6:.1f} MB ({size / result['size_before']:.2f}x)",
            result["speed"] / result["speed_before"],
        )
        kept = map(listed, result["precisions"].values())
        yield name, *figures, sizes, f"{speed:.2f}x", *kept, result["evaluations"], f"{run.seconds:.0f} s"
        if name == "sst2-qdq":  # NNCF 3.4 stops with an error at the tied head of distilgpt2.
            theirs = run_process("-m", "benchmarks.nncf_peer", baseline, data, max_kl, peer := folder / "nncf.onnx")
            kls = f"{kl:.2g}, {checked(baseline, peer, other)['kl']:.2g}"
            ratios = peer.stat().st_size / size, theirs.seconds / run.seconds, theirs.peak_mib / run.peak_mib
            beside.append((max_kl, kls, *(f"{each:.2f}x" for each in ratios)))
        shutil.rmtree(mixed.parent)


def coverage(folder: Path) -> Iterator[tuple[object, ...]]:
    """Of a tiny model whose calibration clips a few inputs in a hundred. Its true KL is that of 40,000 examples."""
    baseline, plenty, mixed = tiny.layers(head_scale=1.5), tiny.features(40_000, seed=999), folder / "tiny.onnx"
    unsigned = dict.fromkeys(("activation_type", "weight_type"), QuantType.QUInt8)
    model = tiny.static(baseline, tiny.features(64), folder / "int8.onnx", **unsigned)
    limits = [share * tiny.kl_between(baseline, model, plenty) for share in (0.4, 0.8)]
    for count in 64, 200, 400:
        found = []
        for limit, seed in itertools.product(limits, range(1, 31)):
            mixed.unlink(missing_ok=True)
            if result := onnxce.repair(model, tiny.features(count, seed), mixed, baseline=baseline, max_kl=limit):
                kl = tiny.kl_between(baseline, mixed, plenty)
                found.append((kl > limit, kl > result.kl_interval[1]))
        yield count, f"{len(found)} of 60", *map(sum, zip(*found, strict=True))


def show() -> None:
    beside: list[tuple[object, ...]] = []
    with TemporaryDirectory() as scratch:
        headings = (
            "Model, KL before, Limit, Confirmed (95% interval), On other data, Size, Speed, Activations, Large weights"
        )
        show_table("Mixed precision", [*headings.split(", "), "Evaluations", "Time"], rows(Path(scratch), beside))
        headings = "Examples", "Confirmed", "Truly over the limit", "Truly above the interval"
        show_table("Confirmations on a hard case", headings, coverage(Path(scratch)))
    headings = "Limit", "KL on other data: onnxce, NNCF", "NNCF's size", "NNCF's time", "NNCF's peak memory"
    show_table("The sentiment model, with NNCF as a ratio to onnxce", headings, beside)
