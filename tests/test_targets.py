from pathlib import Path

import onnx
import pytest

import onnxce
from onnxce import Loss
from onnxce.loss import OUTPUTS
from onnxce.targets import built_in_names, profile_text
from tests.support import assert_verifies

PROFILE = """
name = "acme"
opsets = [13, 15]
types = ["float16", "float32", "int32", "bool"]
static_shapes = true
hazards = ["exp_underflow"]

[evidence]
kind = "read"
source = "Acme's manual"
"""


@pytest.fixture
def profile(tmp_path):
    def write(text=PROFILE):
        (tmp_path / "acme.toml").write_text(text, encoding="utf-8")
        return tmp_path / "acme.toml"

    return write


def test_portable_is_within_every_other_target():
    portable = onnxce.load_target("portable")
    for target in map(onnxce.load_target, built_in_names()):
        assert all(map(target.supports, portable.operators)) and set(portable.types) <= set(target.types)
        assert target.opsets[0] <= portable.opset <= target.opsets[1]
        assert set(target.hazards) - {"empty_tensors"} <= set(portable.hazards)  # A static shape is never empty.


@pytest.mark.parametrize(
    "loss", [Loss(weight=[1] * 300), Loss("probs", soft_label=True, weight="input", label_smoothing=0.1)]
)
def test_the_ipu_graph_is_within_poparts_limits(loss):
    model = onnx.shape_inference.infer_shapes(onnxce.export(loss, (4, 300), "float16", target="ipu", outputs=OUTPUTS))
    constants = {tensor.name for tensor in model.graph.initializer}
    values = [*model.graph.input, *model.graph.value_info, *model.graph.output]
    assert model.opset_import[0].version == 11
    assert all(
        value.type.tensor_type.elem_type != onnx.TensorProto.INT64 for value in values if value.name not in constants
    )
    assert not any(node.op_type == "GatherElements" or node.op_type.endswith("Loss") for node in model.graph.node)


@pytest.mark.parametrize("target", built_in_names())
def test_every_target_holds_the_float32_tolerance_on_the_cpu(target):
    assert assert_verifies(Loss(weight="input"), (70, 300), target=target, outputs=OUTPUTS).precision == "float32"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": "qnn"}, "static shapes"),
        ({"target": "webgpu", "shape": (2, "classes")}, "static number of classes"),
        ({"target": "ipu", "shape": (2, 3), "opset": 13}, "opsets 11 to 11"),
        ({"target": "ipu", "shape": (2, 3), "label_dtype": "int64"}, "no int64"),
        ({"target": "qnn", "shape": (2, 3), "dtype": "float64"}, "no float64"),
        ({"target": "qnn", "shape": (2, 3), "lowering": "sce"}, "no SoftmaxCrossEntropyLoss"),
        ({"target": "openvino", "outputs": ["total_weight"]}, "do not depend on 'input'"),
        ({"target": "npu"}, "portable, qnn"),
    ],
)
def test_what_cannot_run_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        onnxce.export(Loss(), **options)


def test_an_ignore_index_that_the_device_would_cut_is_refused():
    assert onnxce.export(Loss(ignore_index=-(2**31)), target="openvino")
    with pytest.raises(onnxce.UnsupportedError, match=f"32 bits, so ignore_index cannot be {2**40}"):
        onnxce.export(Loss(ignore_index=2**40), target="openvino")


def test_a_lowering_is_refused_only_where_it_is_known_to_be_wrong(cli):
    with pytest.raises(onnxce.InputError, match="known to be wrong on target 'qnn'"):
        onnxce.export(Loss(), (2, 3), target="qnn", lowering="nll")
    with pytest.raises(onnxce.InputError, match="above 16,384 classes"):
        onnxce.export(Loss(), (2, 16385), "float16", target="webgpu", lowering="sce")
    onnxce.export(Loss(), (2, 16384), "float16", target="webgpu", lowering="sce")
    onnxce.export(Loss("log_probs"), (2, 3), target="qnn", lowering="nll")
    flags = "--shape", "2,3", "--target", "qnn", "--lowering", "nll"
    assert cli("export", *flags, "-o", "loss.onnx").refused("--lowering primitive") and not Path("loss.onnx").exists()
    (finding,) = cli("export", *flags, "-o", "loss.onnx", "--no-check", "--json").json["findings"]
    assert (finding["code"], finding["severity"]) == ("wrong_lowering", "unverified")
    assert cli("verify", *flags).status == 0  # On the CPU.


def test_a_vendor_is_added_by_a_file_that_the_graph_then_carries(profile):
    path = profile()
    model = onnxce.export(Loss(), (4, 5), target=path)
    path.unlink()
    assert model.opset_import[0].version == 15 and "Max" in {node.op_type for node in model.graph.node}
    report = onnxce.verify(model)
    assert report and report.target == "acme"


def test_float16_precision_alone_is_enough_for_masked_blocks(profile):
    assert_verifies(
        Loss(), (4, 600), target=profile(PROFILE.replace('hazards = ["exp_underflow"]', 'precision = "fp16"'))
    )


def test_the_finished_graph_is_checked_against_the_profile(profile):
    with pytest.raises(ValueError, match="no operator Exp"):
        onnxce.export(Loss(), (4, 5), target=profile(profile_text("ipu").replace('"Exp", ', "")))
    with pytest.raises(ValueError, match="no float32 Log"):
        onnxce.export(Loss(), (4, 5), target=profile(PROFILE + '[refused_types]\nLog = ["fp32"]'))


def test_a_profile_as_people_type_it(profile):
    messy = "\ufeff" + PROFILE.replace("static_shapes", "Static-Shapes").replace('"float16"', '" FP16"').replace(
        "\n", "\r\n"
    )
    assert onnxce.load_target(profile(messy)) == onnxce.load_target(profile())


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("static_shapes", "static", "unknown key 'static'; choose from .*static_shapes"),
        ("exp_underflow", "slow", "unknown hazard 'slow'"),
        ("[13, 15]", "[15, 13]", "opsets"),
        ("[13, 15]", '"new"', "opsets = 'new'"),
        ('name = "acme"', "", "lacks the key 'name'"),
        ('name = "acme"', 'name = "acme"\nformat_version = 2', "format_version"),
    ],
)
def test_a_bad_profile(profile, old, new, words):
    with pytest.raises(ValueError, match=f"acme.toml: .*{words}"):
        onnxce.load_target(profile(PROFILE.replace(old, new)))
