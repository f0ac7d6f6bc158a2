"""Peak memory of `perplexity --baseline`, against that of the model alone."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.language_model import FOLDER, TEXT
from benchmarks.measure import command, require_close, show_table

CLASSES, WIDTH, CONTEXT = 50_000, 32, 4096


def save_wide_model(path: Path, seed: int) -> Path:
    """Little but a head, so that its logits outweigh all else."""
    random = np.random.default_rng(seed)
    weights = {"embedding": (CLASSES, WIDTH), "head": (WIDTH, CLASSES)}
    graph = helper.make_graph(
        [
            helper.make_node("Gather", ["embedding", "input_ids"], ["hidden"]),
            helper.make_node("MatMul", ["hidden", "head"], ["logits"]),
        ],
        "wide",
        [helper.make_tensor_value_info("input_ids", onnx.TensorProto.INT64, ["batch", "sequence"])],
        [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", "sequence", CLASSES])],
        [numpy_helper.from_array(random.normal(0, 0.5, shape).astype("f4"), name) for name, shape in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def show() -> None:
    rows = []
    with TemporaryDirectory() as folder:
        np.save(ids := Path(folder, "ids.npy"), np.random.default_rng(0).integers(0, CLASSES, 2 * CONTEXT))
        wide = [save_wide_model(Path(folder, f"{seed}.onnx"), seed) for seed in (0, 1)]
        real = [each / "model.onnx" for each in (FOLDER.with_name("distilgpt2-int8"), FOLDER)]
        jobs = {
            f"{CLASSES:,} classes, context {CONTEXT:,}": (*wide, ids, CONTEXT),
            "distilgpt2, int8 against float, context 1,024": (*real, TEXT, 1024),
        }
        for title, (model, baseline, data, context) in jobs.items():
            alone, other, both = (
                command("perplexity", *models, data, "--context", context)
                for models in ([model], [baseline], [model, "--baseline", baseline])
            )
            require_close(title, both.result["loss"], alone.result["loss"], 1e-5)
            require_close(title, both.result["baseline_loss"], other.result["loss"], 1e-5)
            peaks = (f"{run.peak_mib:,.0f} MiB" for run in (alone, other, both))
            rows.append(
                [title, *peaks, f"{both.peak_mib / alone.peak_mib:.2f}x", f"{2 * alone.peak_mib + 200:,.0f} MiB"]
            )
    headings = ["Job", "Model alone", "Baseline alone", "Both", "Memory", "Twice the model's + 200 MiB"]
    show_table("Peak memory of whole `perplexity` processes.", headings, rows)
