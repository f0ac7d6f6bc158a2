"""Intel's plugin package, which `make test-openvino` installs. It needs Intel's CPU, or QEMU's emulation of one."""

import pytest

import onnxce
from onnxce.runtime.plugins import built_in
from onnxce.runtime.providers import find_backend
from tests.classifiers import WEIGHTS, X, Y, assert_figures, linear
from tests.support import require

pytestmark = pytest.mark.providers


@pytest.fixture(autouse=True)
def plugin():
    require("openvino")
    return pytest.importorskip("onnxruntime_ep_openvino")


@pytest.mark.parametrize("options", [{}, {"device_type": "cpu"}])
def test_the_package_is_found_and_runs(options):
    provider = onnxce.Provider("openvino", options)
    result = onnxce.evaluate(linear(), (X, Y), provider=provider, batch_size=90)
    assert find_backend(provider).plugin_device is not None and "onnxruntime-ep-openvino" in result.versions
    if result.device == "CPU":
        assert_figures(result, X @ WEIGHTS, Y)
    assert result.device == "CPU" or (not options and result.checked_batches == 1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device_type": "NPU.7"}, "device_type is NPU.7, but .* has only .*CPU"),
        ({"device_type": "HETERO:GPU,CPU"}, "device_type is HETERO"),
        ({"precision": "FP16"}, "ignores the option precision"),
    ],
)
def test_what_it_would_ignore_is_refused(plugin, options, words):
    unnamed = [] if "openvino" in built_in() else [None]  # Else the older build would take the job.
    for library in *unnamed, plugin.get_library_path():
        with pytest.raises(onnxce.ProviderError, match=words):
            onnxce.evaluate(linear(), (X, Y), provider=onnxce.Provider("openvino", options, library))


@pytest.mark.parametrize("options", [{"device_type": "HETERO:CPU,CPU"}, {"device_type": "CPU", "precision": "FP32"}])
def test_the_older_build_takes_what_it_would_ignore(options):
    if "openvino" not in built_in():
        pytest.skip("the older build is not installed beside it")
    provider = onnxce.Provider("openvino", options)
    result = onnxce.evaluate(linear(), (X, Y), provider=provider, batch_size=90)
    assert find_backend(provider).plugin_device is None and result.device == options["device_type"]
    assert_figures(result, X @ WEIGHTS, Y)
