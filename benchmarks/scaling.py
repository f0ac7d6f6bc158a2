"""Time and peak memory of whole `eval` and `perplexity` processes, when the data grows tenfold."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import save_file

from benchmarks.language_model import TEXT
from benchmarks.measure import require_close, run_process, show_table
from tests.tiny_models import language_model, save_tokenizer

DIGITS = Path(__file__).parent.parent / "models" / "digits"
COPIES_OF_DIGITS, COPIES_OF_TEXT = 1000, 40


def write_digits(folder: Path, kind: str, copies: int) -> Path:
    arrays = {name: np.concatenate([array] * copies) for name, array in np.load(DIGITS / "test.npz").items()}
    path = folder / f"data.{kind}"
    if kind == "npz":
        np.savez(path, **arrays)
    elif kind == "safetensors":
        save_file(arrays, path)
    elif kind == "parquet":
        pixels = pa.FixedSizeListArray.from_arrays(arrays["pixels"].ravel(), 64)
        pq.write_table(pa.table({"pixels": pixels, "label": arrays["label"]}), path)
    else:
        path.mkdir()
        for name, array in arrays.items():
            np.save(path / f"{name}.npy", array)
    return path


def run(kind: str, scale: int):
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if kind != "text":
            data = write_digits(folder, kind, COPIES_OF_DIGITS * scale)
            return run_process("-m", "onnxce", "eval", DIGITS / "model.onnx", data, "--json")
        save_tokenizer(folder, TEXT.read_text())
        (folder / "model.onnx").write_bytes(language_model().SerializeToString())
        (folder / "text.txt").write_text(TEXT.read_text() * COPIES_OF_TEXT * scale)
        return run_process("-m", "onnxce", "perplexity", folder / "model.onnx", folder / "text.txt", "--json")


def row(kind: str) -> list[str]:
    usual, tenfold = run(kind, 1), run(kind, 10)
    require_close(f"ten times the {kind}", tenfold.result["loss"], usual.result["loss"], 1e-3)
    scoring = [each.result["seconds"] for each in (usual, tenfold)]
    return [
        f"`perplexity`, {kind}" if kind == "text" else f"`eval`, {kind}",
        f"{usual.result['count']:,}",
        f"{usual.seconds:.1f} s, {tenfold.seconds:.1f} s",
        f"{scoring[1] / scoring[0]:.1f}x",
        f"{usual.peak_mib:,.0f} MiB, {tenfold.peak_mib:,.0f} MiB",
        f"{tenfold.peak_mib / usual.peak_mib:.2f}x",
    ]


def show() -> None:
    headings = ["Job", "Rows", "Whole process", "Scoring time", "Peak memory", "Memory"]
    kinds = ["npz", "npy", "safetensors", "parquet", "text"]
    show_table("The usual size, and ten times that.", headings, map(row, kinds))
