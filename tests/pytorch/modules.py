"""Modules whose `forward` returns a loss, with example inputs."""

from copy import deepcopy

import numpy as np
import torch
import transformers
from torch import nn
from torch.nn import functional

import onnxce

CLASSES, EXAMPLES = 40, 16
WEIGHT = torch.linspace(0.25, 2, CLASSES)
CRITERIA = {
    "cross_entropy": nn.CrossEntropyLoss(WEIGHT, ignore_index=3),
    "nll": lambda logits, label: functional.nll_loss(functional.log_softmax(logits, 1), label, ignore_index=3),
    "smoothing": nn.CrossEntropyLoss(label_smoothing=0.2),
    "soft": nn.CrossEntropyLoss(),
    "binary": nn.BCEWithLogitsLoss(pos_weight=WEIGHT),
}


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Classifier(nn.Module):
    """Its logits have a standard deviation near 100, at which a device's own LogSoftmax is wrong."""

    def __init__(self, criterion):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, CLASSES))
        self.layers[2].weight.data *= 400
        self.criterion = criterion

    def forward(self, x, label):
        return self.criterion(self.layers(x), label)


def classifier(name):
    torch.manual_seed(0)
    module, label = Classifier(deepcopy(CRITERIA[name])).eval(), torch.randint(CLASSES, (EXAMPLES,))
    label[1] = 3
    if name in ("soft", "binary"):
        label = torch.randn(EXAMPLES, CLASSES).softmax(1) if name == "soft" else torch.rand(EXAMPLES, CLASSES).round()
    return module, (torch.randn(EXAMPLES, 8), label)


class GPT2(nn.Module):
    def __init__(self, **options):
        super().__init__()
        sizes = {"vocab_size": 300, "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(**sizes, **options, initializer_range=0.5, bos_token_id=0, eos_token_id=0)
        self.model = transformers.GPT2LMHeadModel(config)

    def forward(self, input_ids, labels):
        result = self.model(input_ids=input_ids, labels=labels, use_cache=False)
        return result.loss, result.logits


def gpt2(path, dynamic=False, id_type=torch.int64, **options):
    """Exported by PyTorch alone. Returns the module and its inputs."""
    torch.manual_seed(0)
    module, ids = GPT2(**options).eval(), torch.randint(300, (2, 10))
    inputs = ids.to(id_type), ids.where(torch.arange(10) != 4, -100)
    shapes = [{0: "batch", 1: "length"}] * 2 if dynamic else None
    torch.onnx.export(module, inputs, path, output_names=["loss", "logits"], dynamic_shapes=shapes, verbose=False)
    return module, inputs


def halved(module, inputs):
    """The module and its inputs in float16, and what PyTorch makes of those very numbers in float64."""
    module, inputs = module.half(), [each.half() if each.is_floating_point() else each for each in inputs]
    want = module.double()(*(each.double() if each.is_floating_point() else each for each in inputs))
    return module.half(), tuple(inputs), want.detach().numpy()


def run(model, inputs, provider="cpu"):
    session = onnxce.Session(model, provider)
    named = zip(session.inputs.items(), inputs, strict=True)
    results = session.run(**{name: np.asarray(each).astype(spec.dtype) for (name, spec), each in named})
    assert list(session.placement) == [session.provider]
    return list(results.values())
