"""Time and peak memory of whole `eval` and `perplexity` processes, when the data grows tenfold."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from pyarrow.csv import write_csv
from safetensors.numpy import save_file

from benchmarks.language_model import TEXT
from benchmarks.measure import command, require_close, show_table
from tests.tiny_models import language_model, node, save_tokenizer, tensor

DIGITS = Path(__file__).parent.parent / "models" / "digits"
COPIES_OF_DIGITS, COPIES_OF_PHOTOS, COPIES_OF_TEXT = 1000, 10, 40


def write_digits(folder: Path, kind: str, copies: int) -> Path:
    arrays = {name: np.concatenate([array] * copies) for name, array in np.load(DIGITS / "test.npz").items()}
    path = folder / f"data.{kind}"
    if kind == "npz":
        np.savez(path, **arrays)
    elif kind == "safetensors":
        save_file(arrays, path)
    elif kind == "csv":
        columns = {f"pixel {place}": column for place, column in enumerate(arrays["pixels"].T)}
        write_csv(pa.table(columns | {"label": arrays["label"]}), path)
    elif kind == "parquet":
        pixels = pa.FixedSizeListArray.from_arrays(arrays["pixels"].ravel(), 64)
        pq.write_table(pa.table({"pixels": pixels, "label": arrays["label"]}), path)
    else:
        path.mkdir()
        for name, array in arrays.items():
            np.save(path / f"{name}.npy", array)
    return path


def write_photos(folder: Path, copies: int) -> Path:
    """The digits as small JPEG files, with the settings that bring them back to the classifier's input."""
    data, model = np.load(DIGITS / "test.npz"), onnx.load(DIGITS / "model.onnx")
    brightest = float(data["pixels"].max())
    for number, (pixels, label) in enumerate(zip(data["pixels"], data["label"], strict=True)):
        image = Image.fromarray((pixels.reshape(8, 8) * 255 / brightest).astype("u1")).resize((64, 64), 0)
        (folder / "photos" / str(label)).mkdir(parents=True, exist_ok=True)
        for copy in range(copies):
            image.save(folder / "photos" / str(label) / f"{number}-{copy}.jpg")
    settings = {"size": {"height": 8, "width": 8}, "rescale_factor": brightest / 255, "do_normalize": False}
    (folder / "preprocessor_config.json").write_text(
        json.dumps(settings | {"image_processor_type": "ViTImageProcessor"})
    )
    model.graph.node.insert(0, node("Flatten", "image", "pixels"))
    model.graph.input[0].CopyFrom(tensor("image", "f4", ["batch", 1, 8, 8]))
    onnx.save(model, folder / "model.onnx")
    return folder / "photos"


def run(kind: str, scale: int):
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if kind == "images":
            photos = write_photos(folder, COPIES_OF_PHOTOS * scale)
            return command("eval", folder / "model.onnx", photos)
        if kind != "text":
            data = write_digits(folder, kind, COPIES_OF_DIGITS * scale)
            return command("eval", DIGITS / "model.onnx", data)
        save_tokenizer(folder, TEXT.read_text())
        (folder / "model.onnx").write_bytes(language_model().SerializeToString())
        (folder / "text.txt").write_text(TEXT.read_text() * COPIES_OF_TEXT * scale)
        return command("perplexity", folder / "model.onnx", folder / "text.txt")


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
    kinds = ["npz", "npy", "safetensors", "parquet", "csv", "images", "text"]
    show_table("The usual size, and ten times that.", headings, map(row, kinds))
