"""PyTorch's modules on real providers, with fallback forbidden."""

import pytest
import torch
import transformers
from torch.nn import functional

import onnxce
from tests.pytorch.modules import CRITERIA, Calling, classifier, gpt2, halved, run
from tests.repairing.faulty import on_device
from tests.support import assert_close, require

pytestmark = pytest.mark.providers


@pytest.fixture(params=["qnn", "webgpu", "openvino", "cuda"])
def provider(request):
    require(request.param)
    return request.param


@pytest.mark.parametrize("way", ["export", "lower"])
@pytest.mark.parametrize("name", CRITERIA)
@pytest.mark.in_ci("*-cross_entropy-export", "qnn-*-lower")
def test_a_classifier_matches_in_float16_with_int32_labels(provider, name, way, tmp_path):
    module, inputs, want = halved(*classifier(name))
    label_dtype = None if inputs[1].is_floating_point() else "int32"
    if way == "export":
        model = onnxce.torch.export(module, inputs, target=provider, label_dtype=label_dtype)
    else:
        torch.onnx.export(module, inputs, tmp_path / "model.onnx", verbose=False)
        model = onnxce.lower(tmp_path / "model.onnx", target=provider, label_dtype=label_dtype)
    assert_close(run(model, inputs, provider)[0], want, "float16")


def test_gpt2_called_with_labels_matches(provider, tmp_path):
    # Of the model's own nodes, WebGPU cannot reshape int64 ids, and it and OpenVINO lack the IsNaN of fused attention.
    module, inputs = gpt2(tmp_path / "model.onnx", id_type=torch.int32, attn_implementation="eager")
    model = onnxce.lower(tmp_path / "model.onnx", target=provider)
    dtype = "float16" if provider in ("qnn", "cuda") else "float32"
    assert_close(run(model, inputs, provider)[0], module(*inputs)[0].item(), dtype)


def test_diff_on_a_tiny_bert(provider, tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64, "max_position_embeddings": 16}
    config = transformers.BertConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=2, num_labels=5, initializer_range=0.3, return_dict=False
    )
    config._attn_implementation = "eager"
    ids = torch.randint(100, (4, 16), dtype=torch.int32)
    bert = transformers.BertForSequenceClassification(config).eval()
    torch.onnx.export(bert, (ids,), tmp_path / "bert.onnx", verbose=False)
    result = onnxce.diff(tmp_path / "bert.onnx", {"input_ids": ids}, provider)
    if provider != "qnn":
        assert result and {each["status"] for each in result.tensors} == {"rounding"}
        return
    assert [each["op_type"] for each in result.first["nodes"]] == ["Add", "LayerNormalization"]
    assert result.first["examples"] == [1, 2, 3]
    assert [each["op_type"] for each in result.tensors if each["status"] == "departs"] == ["LayerNormalization"]


@pytest.mark.parametrize("way", ["export", "lower"])
def test_a_squeezed_sigmoid_and_a_heavy_pos_weight(provider, way, tmp_path):
    def losses(x, label):
        heavy = functional.binary_cross_entropy_with_logits(4 * x[:, 0], label, pos_weight=torch.tensor(3000.0))
        return functional.binary_cross_entropy(x.sigmoid().squeeze(1), label), heavy

    module, inputs = Calling(losses).eval(), (torch.tensor([[9.0], [-12], [1], [2]]), torch.tensor([0.0, 1, 1, 0]))
    want = [each.item() for each in losses(*(each.double() for each in inputs))]
    if way == "export":
        assert_close(run(onnxce.torch.export(module, inputs, target=provider), inputs, provider), want, "float16")
    else:
        torch.onnx.export(
            Calling(lambda *both: losses(*both)[0]).eval(), inputs, tmp_path / "model.onnx", verbose=False
        )
        assert_close(
            run(onnxce.lower(tmp_path / "model.onnx", target=provider), inputs, provider)[0], want[0], "float16"
        )


def _tiny(family):
    """With weights large enough for a fault to show."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
    text = sizes | {"vocab_size": 100, "intermediate_size": 64, "max_position_embeddings": 16, "use_cache": False}
    if family == "swin":
        config = transformers.SwinConfig(
            image_size=16, patch_size=2, embed_dim=8, depths=[2], num_heads=[2], window_size=4
        )
        config._attn_implementation = "eager"
        return transformers.SwinForImageClassification(config), {"pixel_values": torch.randn(16, 3, 16, 16)}
    if family == "t5":
        config = transformers.T5Config(vocab_size=100, d_model=32, d_kv=16, d_ff=64, num_layers=2, num_heads=2)
        config._attn_implementation = "eager"
        model = transformers.T5EncoderModel(config)
        for block in model.encoder.block:
            block.layer[1].DenseReluDense.wo.weight.data *= 5e4
    else:
        kind = (
            transformers.AutoModelForSequenceClassification if family == "bert" else transformers.AutoModelForCausalLM
        )
        model = kind.from_config(transformers.AutoConfig.for_model(family, **text, num_labels=5))
    mask = torch.arange(16) < torch.randint(4, 17, (16, 1))
    return model, {"input_ids": torch.randint(100, (16, 16)), "attention_mask": mask.long()}


class _FirstOutput(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
@pytest.mark.parametrize("family", ["bert", "gpt2", "t5", "llama", "swin"])
@pytest.mark.in_ci("bert-dynamo", "t5-torchscript")
def test_transformers_are_repaired_for_qnn(qnn, family, exporter, tmp_path):
    torch.manual_seed(0)
    model, inputs = _tiny(family)
    module, example = _FirstOutput(model, list(inputs)).eval(), tuple(each[:4] for each in inputs.values())
    free = (
        {"dynamic_axes": {name: {0: "batch"} for name in inputs}, "dynamo": False} if exporter == "torchscript" else {}
    )
    torch.onnx.export(module, example, tmp_path / "model.onnx", input_names=list(inputs), verbose=False, **free)
    result = onnxce.repair(tmp_path / "model.onnx", inputs, tmp_path / "out.onnx", "qnn", batch_size=4)
    assert result, result.remaining
    assert {"bert": "expand_operand", "t5": "rescale"}.get(family) in (None, *(each["rule"] for each in result.changes))
    (got,) = on_device(tmp_path / "out.onnx", "qnn").run(
        None, dict(zip(inputs, map(torch.Tensor.numpy, example), strict=True))
    )
    want = module(*example).detach()
    kept = example[-1].bool() if want.ndim == 3 else ...
    assert torch.dist(torch.tensor(got)[kept], want[kept]) < 0.02 * want[kept].norm()
