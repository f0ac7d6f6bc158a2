"""Language models that read in steps, on devices."""

import numpy as np
import onnxruntime as ort
import pytest

import onnxce
from onnxce.runtime.providers import Provider, find_backend
from tests import stepped
from tests.models.test_steps import IDS, ROWS
from tests.stepped import losses, plain_pipeline

pytestmark = [pytest.mark.providers, pytest.mark.filterwarnings("ignore::onnxce.errors.OnnxceNote")]

WANT = np.concatenate([losses(row) for row in ROWS]).mean()
QNN, CPU = "QNNExecutionProvider", "CPUExecutionProvider"


@pytest.mark.parametrize("has_places", [False, True])
@pytest.mark.in_ci("qnn-False", "webgpu-True")
def test_a_pipeline_runs_where_its_settings_put_it(provider, tmp_path, has_places):
    folder = plain_pipeline(tmp_path, device=provider if has_places else None)
    result = onnxce.perplexity(folder, ROWS, provider=provider)
    assert result.loss == pytest.approx(WANT, rel=2e-3) and result.warnings == [] and result.device_kl < 1e-4
    assert result.provider in result.placement and (CPU in result.placement) == has_places


@pytest.mark.extended
def test_diff_of_a_pipeline(provider, tmp_path):
    result = onnxce.diff(plain_pipeline(tmp_path, device=provider), {"input_ids": IDS}, provider)
    assert result and "values" in [each["tensor"] for each in result.tensors]


@pytest.mark.extended
def test_olives_layout_with_its_attention_left_to_the_cpu_by_qnn(qnn, tmp_path):
    result = onnxce.perplexity(stepped.olive(tmp_path), ROWS, provider=Provider("qnn", allow_fallback=True))
    want = np.concatenate([losses(row, has_places=False) for row in ROWS]).mean()
    assert result.loss == pytest.approx(want, rel=2e-3) and result.placement.keys() == {QNN, CPU}


def test_a_precompiled_stage_on_qnn(qnn, cli, tmp_path):
    original, folder = plain_pipeline(tmp_path / "original"), plain_pipeline(tmp_path / "shipped")
    backend, options = find_backend(Provider("qnn")), ort.SessionOptions()
    options.add_provider_for_devices([backend.plugin_device], backend.options)
    (folder / "layer.onnx").unlink()
    for key, value in {"enable": 1, "file_path": folder / "layer.onnx", "embed_mode": 0}.items():
        options.add_session_config_entry(f"ep.context_{key}", str(value))
    ort.InferenceSession(original / "layer.onnx", options)
    np.save("ids.npy", IDS)
    assert cli("perplexity", folder, "ids.npy").refused("precompiled", "--provider")

    def run(*flags):
        result = cli("perplexity", folder, "ids.npy", "--provider", "qnn", "--json", *flags).json
        assert result["loss"] == pytest.approx(onnxce.perplexity(original, IDS).loss, rel=2e-3)
        assert result["placement"][QNN] == 1
        return [each["severity"] for each in result["findings"] if each["severity"] != "note"]

    assert run() == ["unverified"]
    assert run("--baseline", original) == run("--baseline", original, "--baseline-provider", "cpu") == []
    assert cli("diff", folder, "ids.npy", "--provider", "qnn", "--baseline", original).status == 0


def test_diff_with_an_empty_cache_on_qnn(qnn, tmp_path):
    """Its compiler crashes on an empty input."""
    model = stepped.single(4, gives="all", slots=0)
    assert onnxce.diff(stepped.saved(tmp_path, model), {"input_ids": IDS}, "qnn")
