"""Make the language models that `make test-models` and the benchmarks use, in models/generated/.

Needs torch, transformers, onnxscript and onnxruntime-genai, and downloads two models from huggingface.co.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from making import GENERATED, download, make_missing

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


def export_distilgpt2_with_cache(folder: Path) -> None:
    """With the inputs and outputs that Optimum gives a decoder."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    class WithCache(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(DISTILGPT2)

        def forward(self, input_ids, attention_mask, position_ids, past):
            cache = DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            outputs = self.model(input_ids, cache, attention_mask=attention_mask, position_ids=position_ids)
            return outputs.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    names = [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]
    ids, mask = torch.ones(2, 16, dtype=torch.int64), torch.ones(2, 21, dtype=torch.int64)
    axes = {0: "batch", 1: "sequence"}
    torch.onnx.export(
        WithCache().eval(),
        (ids, mask, ids.cumsum(1) + 4, [torch.zeros(2, 12, 5, 64) for _ in names]),
        folder / "model.onnx",
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=(axes, {0: "batch", 1: "total"}, axes, [{0: "batch", 2: "past"}] * len(names)),
    )
    for name in ("tokenizer.json", "config.json"):
        shutil.copy(GENERATED / "distilgpt2" / name, folder)


def quantise_distilgpt2(folder: Path) -> None:
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    original = GENERATED / "distilgpt2"
    model = onnx.load(original / "model.onnx")
    del model.graph.value_info[:]  # The quantiser transposes weights and then trips over their old shapes.
    quantize_dynamic(model, folder / "model.onnx", weight_type=QuantType.QInt8)
    shutil.copy(original / "tokenizer.json", folder)


def quantise_distilgpt2_to_int4(folder: Path) -> None:
    """The weights of its matrix products and embeddings, in blocks of 32."""
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.quantization.onnx_model import ONNXModel

    original = GENERATED / "distilgpt2"
    model = ONNXModel(onnx.load(original / "model.onnx"))
    del model.model.graph.value_info[:]
    model.replace_gemm_with_matmul()
    tied = model.nodes()[-2]  # The head transposes the embedding, and the quantiser takes only constants.
    embedding = onnx.numpy_helper.to_array(model.get_initializer(tied.input[0]))
    model.add_initializer(onnx.numpy_helper.from_array(embedding.T, tied.output[0]))
    model.remove_node(tied)
    quantiser = MatMulNBitsQuantizer(
        model.model, block_size=32, accuracy_level=4, op_types_to_quantize=("MatMul", "Gather")
    )
    quantiser.process()
    onnx.save(quantiser.model.model, folder / "model.onnx")
    shutil.copy(original / "tokenizer.json", folder)


def build_smollm2(folder: Path) -> None:
    weights = download(SMOLLM2, "generation_config.json", "tokenizer.json", "tokenizer_config.json")
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    options = ["-p", "int4", "-e", "cpu", "-c", folder / "cache", "--extra_options", "hf_token=false"]
    subprocess.run([*builder, "-i", weights, "-o", folder, *options], check=True)


if __name__ == "__main__":
    makers = {
        "distilgpt2": export_distilgpt2,
        "distilgpt2-cache": export_distilgpt2_with_cache,
        "distilgpt2-int8": quantise_distilgpt2,
        "distilgpt2-int4": quantise_distilgpt2_to_int4,
        "smollm2-int4": build_smollm2,
    }
    make_missing(makers)
