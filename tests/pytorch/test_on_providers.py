"""PyTorch's modules on real providers, with fallback forbidden."""

import pytest
import torch

import onnxce
from tests.pytorch.modules import CRITERIA, classifier, gpt2, halved, run
from tests.support import assert_close, require

pytestmark = pytest.mark.providers


@pytest.fixture(params=["qnn", "webgpu", "openvino", "cuda"])
def provider(request):
    require(request.param)
    return request.param


@pytest.mark.parametrize("way", ["export", "lower"])
@pytest.mark.parametrize("name", CRITERIA)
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
    module, inputs = gpt2(tmp_path / "model.onnx")
    model = onnxce.lower(tmp_path / "model.onnx", target=provider)
    dtype = "float16" if provider in ("qnn", "cuda") else "float32"
    assert_close(run(model, inputs, provider)[0], module(*inputs)[0].item(), dtype)
