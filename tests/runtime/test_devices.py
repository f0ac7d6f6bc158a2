"""How a device is asked for. What it then does is tested on the real providers."""

import pytest

import onnxce
from onnxce.runtime.devices import choose_built_in


@pytest.mark.parametrize(
    ("name", "options", "target"),
    [
        ("openvino", {"device_type": "NPU"}, "portable"),
        ("openvino", {"device_type": "NPU", "precision": "ACCURACY"}, "portable"),
        ("openvino", {"device_type": "GPU.1"}, "portable"),
        ("openvino", {"device_type": "AUTO:GPU,CPU"}, "portable"),
        ("openvino", {"device_type": "GPU", "precision": "FP32"}, "openvino"),
        ("openvino", {"device_type": "CPU"}, "openvino"),
        ("tensorrt", {"trt_fp16_enable": True}, "portable"),
        ("tensorrt", {"trt_fp16_enable": False}, "tensorrt"),
    ],
)
def test_the_profile_follows_the_device_and_its_precision(name, options, target):
    assert onnxce.Provider(name, options).target.name == target


@pytest.mark.parametrize(
    ("name", "options", "number", "device", "passed"),
    [
        ("cuda", {}, 1, "GPU 1", {"use_tf32": "0", "device_id": "1"}),
        ("cuda", {"use_tf32": "1"}, None, "GPU 0", {"use_tf32": "1", "device_id": "0"}),
        ("coreml", {}, 0, "coreml's default device", {}),
        ("openvino", {"device_type": "CPU"}, 0, "CPU", {"device_type": "CPU"}),
        ("openvino", {"device_type": "GPU"}, 1, "GPU.1", {"device_type": "GPU.1"}),
    ],
)
def test_the_options_that_choose_a_device(name, options, number, device, passed):
    assert choose_built_in(name, options, number, may_fall_back=False) == (device, passed)


@pytest.mark.parametrize(
    ("name", "options"),
    [("coreml", {}), ("cuda", {"device_id": "0"}), *(("openvino", {"device_type": kind}) for kind in ("CPU", "GPU.0"))],
)
def test_a_number_that_cannot_be_honoured_is_refused(name, options):
    with pytest.raises(onnxce.ProviderError, match="1"):
        choose_built_in(name, options, 1, may_fall_back=False)
