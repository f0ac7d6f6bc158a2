"""The time and memory of `diff`, against an evaluation of the same model and data, as whole processes."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.language_model import FOLDER, TEXT
from benchmarks.measure import command, run_process, show_table

_IMAGES = 32
# `diff` refuses a model against itself, so here the CPU with a number of threads stands in for a device.
_ON_THE_CPU = """
import json, os, sys, onnxce
print(json.dumps(onnxce.diff(*sys.argv[1:], onnxce.Provider(threads=os.cpu_count()))))
"""


def make_resnet(folder: Path) -> None:
    """microsoft/resnet-50, a copy in 8 bits, and random images."""
    import torch
    from onnxruntime import quantization
    from transformers import AutoModelForImageClassification

    random = np.random.default_rng(0)
    images = random.normal(size=(_IMAGES, 3, 224, 224)).astype(np.float32)
    np.savez(folder / "images.npz", pixel_values=images, label=random.integers(0, 1000, _IMAGES))
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50", return_dict=False).eval()
    example, axes = (torch.from_numpy(images[:2]),), ({0: "batch"},)
    torch.onnx.export(model, example, folder / "float.onnx", dynamic_shapes=axes, verbose=False)

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([{"pixel_values": images[:4]}])

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(folder / "float.onnx", folder / "int8.onnx", Calibration(), per_channel=True)


def show() -> None:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        make_resnet(folder)
        int8_gpt2 = FOLDER.with_name("distilgpt2-int8") / "model.onnx"
        jobs = {
            "ResNet-50": ("eval", folder / "float.onnx", folder / "images.npz"),
            "ResNet-50, int8 against float": (
                "eval",
                folder / "int8.onnx",
                folder / "images.npz",
                "--baseline",
                folder / "float.onnx",
            ),
            "distilgpt2": ("perplexity", FOLDER / "model.onnx", TEXT),
            "distilgpt2, int8 against float": ("perplexity", int8_gpt2, TEXT, "--baseline", FOLDER / "model.onnx"),
        }
        rows = []
        for name, (job, *arguments) in jobs.items():
            evaluation = command(job, *arguments)
            if "--baseline" in arguments:
                diff = command("diff", *arguments)
            else:
                diff = run_process("-c", _ON_THE_CPU, *arguments)
            peaks = f"{evaluation.peak_mib:,.0f} MiB, {diff.peak_mib:,.0f} MiB"
            ratio = f"{diff.peak_mib / evaluation.peak_mib:.2f}x"
            rows.append((name, len(diff.result["tensors"]), f"{diff.seconds:.0f} s", peaks, ratio))
    show_table("diff against an evaluation", ("Model", "Tensors", "Time of diff", "Peak memory", "Memory"), rows)
