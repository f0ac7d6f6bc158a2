"""Make the further models that `make bench-repair` uses, in models/generated/.

Needs torch, transformers and onnxscript, and downloads three models from huggingface.co.
"""

import shutil
from functools import partial
from pathlib import Path

from making import download, make_missing


def export(name: str, kind: str, side_files: list[str], folder: Path) -> None:
    import torch
    import transformers

    source = download(name, *side_files)
    # PyTorch's exporter fails on T5's fused attention.
    model = getattr(transformers, kind).from_pretrained(source, attn_implementation="eager", dtype=torch.float32).eval()
    model.config.use_cache = False
    if model.main_input_name == "pixel_values":
        example, axes = {"pixel_values": torch.zeros(2, 3, 224, 224)}, {0: "batch"}
    else:
        example = {key: torch.ones(2, 16, dtype=torch.int64) for key in ("input_ids", "attention_mask")}
        axes = {0: "batch", 1: "sequence"}
    shapes = dict.fromkeys(example, axes)
    names = ["logits" if kind.endswith("LM") else "last_hidden_state"]
    torch.onnx.export(
        model, (), folder / "model.onnx", kwargs=example, output_names=names, dynamic_shapes=shapes, verbose=False
    )
    for file in ("config.json", *side_files):
        shutil.copy(source / file, folder)


if __name__ == "__main__":
    tokenizer = ["tokenizer.json", "tokenizer_config.json"]
    make_missing(
        {
            "flan-t5-encoder": partial(export, "google/flan-t5-small", "T5EncoderModel", tokenizer),
            "smollm2": partial(export, "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", tokenizer),
            "dinov2": partial(export, "facebook/dinov2-small", "AutoModel", ["preprocessor_config.json"]),
        }
    )
