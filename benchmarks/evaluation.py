"""`eval` with its defaults, against the NumPy loop that a user would write."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

from benchmarks.measure import Run, require_close, run_process, show_table
from tests.tiny_models import build, node, tensor

DIGITS = Path(__file__).parent.parent / "models" / "digits"
LOOP = Path(__file__).with_name("numpy_loop.py")
ROWS, IMAGES, SIDE, CLASSES = 2_000_000, 150, 512, 21
TABLE_ROWS, COLUMNS = 300_000, 40
ROUNDS = 5


def classification(folder: Path) -> tuple[Path, Path]:
    digits, random = np.load(DIGITS / "test.npz"), np.random.default_rng(0)
    chosen = random.integers(0, len(digits["label"]), ROWS)
    pixels = digits["pixels"][chosen] + 0.2 * random.standard_normal((ROWS, 64), np.float32)
    np.savez(folder / "rows.npz", pixels=pixels, label=digits["label"][chosen])
    return DIGITS / "model.onnx", folder / "rows.npz"


def segmentation(folder: Path) -> tuple[Path, Path]:
    """Two convolutions, so that the figures cost more than the model."""
    random = np.random.default_rng(0)
    shapes = {"first": (8, 3, 3, 3), "second": (CLASSES, 8, 1, 1), "bias": (CLASSES,)}
    weights = {name: random.normal(0, 0.3, shape).astype("f4") for name, shape in shapes.items()}
    nodes = [
        node("Conv", "pixels first", "features", pads=[1] * 4),
        node("Relu", "features", "hidden"),
        node("Conv", "hidden second bias", "logits"),
    ]
    inputs, outputs = (
        [tensor(name, "f4", ["batch", width, SIDE, SIDE])] for name, width in (("pixels", 3), ("logits", CLASSES))
    )
    onnx.save(build(nodes, inputs, outputs, weights), folder / "segmenter.onnx")
    pixels = random.standard_normal((IMAGES, 3, SIDE, SIDE), np.float32)
    np.savez(folder / "images.npz", pixels=pixels, label=random.integers(0, CLASSES, (IMAGES, SIDE, SIDE)))
    return folder / "segmenter.onnx", folder / "images.npz"


def table(folder: Path) -> tuple[Path, Path]:
    """A linear model, and its features as pandas writes them."""
    import pandas as pd

    random = np.random.default_rng(0)
    weights, features = (
        random.standard_normal((COLUMNS, 10), np.float32),
        random.standard_normal((TABLE_ROWS, COLUMNS), np.float32),
    )
    label = (features @ weights + random.standard_normal((TABLE_ROWS, 10))).argmax(1)
    pd.DataFrame(features).add_prefix("x").assign(label=label).to_csv(folder / "table.csv", index=False)
    inputs, outputs = [tensor("pixels", "f4", ["batch", COLUMNS])], [tensor("logits", "f4", ["batch", 10])]
    onnx.save(build([node("MatMul", "pixels w", "logits")], inputs, outputs, {"w": weights}), folder / "linear.onnx")
    return folder / "linear.onnx", folder / "table.csv"


def row(job: str, model: Path, data: Path, loop_batch: int) -> list[str]:
    commands = [(LOOP, model, data, loop_batch), ("-m", "onnxce", "eval", model, data, "--axis", 1, "--json")]
    rounds = [[run_process(*command) for command in commands] for _ in range(ROUNDS)]
    loop, ours = (_median(runs) for runs in zip(*rounds, strict=True))
    for figure in ("loss", "accuracy", "top_k_accuracy"):
        require_close(f"the {figure} of {job}", ours.result[figure], loop.result[figure], 1e-6)
    return [
        job,
        f"{loop.seconds:.2f} s, {ours.seconds:.2f} s",
        f"{loop.seconds / ours.seconds:.2f}x",
        f"{loop.result['seconds'] / ours.result['seconds']:.2f}x",
        f"{loop.peak_mib:,.0f} MiB, {ours.peak_mib:,.0f} MiB",
    ]


def _median(runs: tuple[Run, ...]) -> Run:
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]


def show() -> None:
    with TemporaryDirectory() as scratch:
        rows = [
            row(f"{ROWS:,} digits", *classification(Path(scratch)), 4096),
            row(f"{IMAGES} images of {SIDE} x {SIDE}, {CLASSES} classes", *segmentation(Path(scratch)), 1),
            row(f"a CSV file of {TABLE_ROWS:,} x {COLUMNS}, read by pandas", *table(Path(scratch)), 4096),
        ]
    headings = ["Job", "Whole process", "Speed", "Speed without start-up", "Peak memory"]
    show_table("Pairs are the NumPy loop and `onnxce eval`.", headings, rows)
