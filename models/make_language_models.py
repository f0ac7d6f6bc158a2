"""Make the language models that `make test-models` and the benchmarks use, in models/generated/.

Needs torch, transformers, onnxscript and onnxruntime-genai, and downloads two models from huggingface.co.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from making import GENERATED, make_missing

DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def export_distilgpt2(folder: Path) -> None:
    import torch
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForCausalLM

    class LogitsOnly(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(DISTILGPT2)

        def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
            return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits

    example = torch.ones(2, 16, dtype=torch.int64)
    axes = {0: "batch", 1: "sequence"}
    torch.onnx.export(
        LogitsOnly().eval(),
        (example, torch.ones_like(example)),
        folder / "model.onnx",
        input_names=["input_ids", "attention_mask"],
        output_names=["logits"],
        dynamic_shapes=(axes, axes),
    )
    for name in ("tokenizer.json", "config.json"):
        shutil.copy(hf_hub_download(DISTILGPT2, name), folder)


def quantise_distilgpt2(folder: Path) -> None:
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    original = GENERATED / "distilgpt2"
    model = onnx.load(original / "model.onnx")
    del model.graph.value_info[:]  # The quantiser transposes weights and then trips over their old shapes.
    quantize_dynamic(model, folder / "model.onnx", weight_type=QuantType.QInt8)
    shutil.copy(original / "tokenizer.json", folder)


def build_smollm2(folder: Path) -> None:
    from huggingface_hub import snapshot_download

    weights = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    options = ["-p", "int4", "-e", "cpu", "-c", folder / "cache", "--extra_options", "hf_token=false"]
    subprocess.run([*builder, "-i", weights, "-o", folder, *options], check=True)


if __name__ == "__main__":
    makers = {
        "distilgpt2": export_distilgpt2,
        "distilgpt2-int8": quantise_distilgpt2,
        "smollm2-int4": build_smollm2,
    }
    make_missing(makers)
