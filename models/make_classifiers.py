"""Make the classifiers that `make test-models` and the benchmarks use, in models/generated/.

Needs torch, transformers and onnxscript, and downloads five models from huggingface.co.
"""

import shutil
from functools import partial
from pathlib import Path

from making import download, make_missing

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NER = "dslim/bert-base-NER"
RESNET = "microsoft/resnet-50"
VIT = "google/vit-base-patch16-224"
TIMM = "timm/resnet18.a1_in1k"


def export(name: str, kind: str, folder: Path) -> None:
    """In the hub's layout: the model in onnx/, and the publisher's side files one folder up."""
    import torch
    import transformers

    source = download(
        name, *(["preprocessor_config.json"] if kind == "Image" else ["tokenizer_config.json", "vocab.txt"])
    )
    model = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(source).eval()
    if kind == "Image":
        example, axes = {"pixel_values": torch.zeros(2, 3, 224, 224)}, {0: "batch"}
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        example = dict(tokenizer(["One.", "And another one."], padding=True, return_tensors="pt"))
        example = {key: example[key] for key in example if key != "token_type_ids" or kind == "Token"}
        axes = {0: "batch", 1: "sequence"}
    (folder / "onnx").mkdir()
    torch.onnx.export(
        model,
        (),
        folder / "onnx" / "model.onnx",
        kwargs=example,
        output_names=["logits"],
        dynamic_shapes=dict.fromkeys(example, axes),
        verbose=False,
    )
    for file in (*source.glob("*.json"), *source.glob("*.txt")):
        shutil.copy(file, folder)


def export_timm(folder: Path) -> None:
    import torch
    from real_timm import timm

    model, source = timm.create_model(TIMM.removeprefix("timm/"), pretrained=True).eval(), download(TIMM)
    axes = [{0: "batch"}]
    torch.onnx.export(model, (torch.zeros(2, 3, 224, 224),), folder / "model.onnx", dynamic_shapes=axes, verbose=False)
    shutil.copy(source / "config.json", folder)


if __name__ == "__main__":
    make_missing(
        {
            "sst2": partial(export, SST2, "Sequence"),
            "ner": partial(export, NER, "Token"),
            "resnet": partial(export, RESNET, "Image"),
            "vit": partial(export, VIT, "Image"),
            "timm": export_timm,
        }
    )
