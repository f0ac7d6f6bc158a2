"""PyTorch's modules on real providers, with fallback forbidden."""

import pytest
import torch
import transformers
from torch.nn import functional

import onnxce
from tests.pytorch.modules import CRITERIA, Calling, classifier, gpt2, halved, run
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
