import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnxce
from onnxce import Loss
from onnxce.configuration import Configuration, read_settings, split_settings
from onnxce.graph.builder import Builder
from onnxce.loss import OUTPUTS
from tests.support import ROOT, assert_verifies, command


def operators(model):
    return {node.op_type for node in model.graph.node}


def test_auto_takes_the_first_lowering_that_fits():
    assert "SoftmaxCrossEntropyLoss" in operators(onnxce.export(Loss(label_smoothing=0.1)))
    assert "NegativeLogLikelihoodLoss" in operators(onnxce.export(Loss("probs")))
    for model in (onnxce.export(Loss(soft_label=True)), onnxce.export(Loss(), opset=11)):
        assert not any(name.endswith("Loss") for name in operators(model))


@pytest.mark.parametrize(
    ("loss", "options", "words"),
    [
        (Loss("probs"), {"lowering": "sce"}, "takes logits.*'nll' can"),
        (Loss(soft_label=True), {"lowering": "nll"}, "hard labels.*'primitive' can"),
        (Loss(), {"lowering": "sce", "opset": 11}, "opset 12.*'primitive' can"),
        (Loss(), {"opset": 10}, "at least 11"),
        (Loss(), {"opset": 99}, "not 99"),
        (Loss(), {"dtype": "bfloat16", "opset": 12}, "opset 13"),
        (Loss(), {"outputs": ["loss", "loss"]}, "each once"),
        (Loss(), {"outputs": ["gradient"]}, "grad"),
        (Loss(), {"shape": (-1, 10)}, "symbolic"),
        (Loss(), {"shape": (10**9, 10**9)}, "limit"),
        (Loss(soft_label=True), {"label_dtype": "int32"}, "soft labels"),
        (Loss(weight=[1e300, 1]), {"shape": (2, 2)}, "too large"),
    ],
)
def test_refusals(loss, options, words):
    with pytest.raises(ValueError, match=words):
        onnxce.export(loss, **options)


def test_an_integer_input_is_a_type_error():
    with pytest.raises(TypeError, match="int32"):
        onnxce.export(Loss(), dtype=np.int32)


def test_the_signature():
    model = onnxce.export(
        Loss(axis=1, weight="input", reduction="none"), ("n", 3, 4), np.float16, outputs=OUTPUTS[::-1]
    )
    text = [onnx.helper.printable_value_info(value) for value in (*model.graph.input, *model.graph.output)]
    assert text[:3] == ["%input[FLOAT16, nx3x4]", "%label[INT32, nx4]", "%weight[FLOAT16, 3]"]
    assert text[-3:] == ["%softmax[FLOAT16, nx3x4]", "%total_weight[FLOAT, scalar]", "%loss[FLOAT16, nx4]"]


def test_name_prefixes_nodes_and_inner_values():
    graph = onnxce.export(Loss("log_probs"), name="mine", outputs=OUTPUTS).graph
    inner = {name for node in graph.node for name in (node.name, *node.output, *node.input)}
    assert all(name.startswith("mine/") for name in inner - {"input", "label", *OUTPUTS})


def test_nothing_is_carried_that_is_not_needed():
    assert not operators(onnxce.export(Loss("log_probs", reduction="none"), (4, 3))) & {
        "Exp",
        "Log",
        "ReduceSum",
        "Mul",
    }
    assert not operators(onnxce.export(Loss(), (4, 3), lowering="primitive", outputs=["softmax"])) & {
        "Where",
        "Clip",
    }


def test_the_same_bytes_in_every_process(tmp_path):
    for seed in "12":
        arguments = command("export", ROOT / "models/language_model.toml", "--target", "cpu", "-o", tmp_path / seed)
        subprocess.run(arguments, env=os.environ | {"PYTHONHASHSEED": seed}, check=True)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


@pytest.mark.parametrize("path", sorted((ROOT / "models").glob("*.toml")), ids=lambda path: path.stem)
def test_example_configurations(path):
    loss, settings = split_settings(read_settings(path))
    settings["shape"] = [2 if isinstance(size, str) else size for size in settings["shape"]]
    assert_verifies(loss, **settings)


def test_metadata_of_format_version_1_opens():
    stored = {
        "attached_to": None,
        "dtype": "float16",
        "format_version": 1,
        "label_dtype": "int32",
        "loss": {
            "axis": 1,
            "convention": "torch",
            "ignore_index": 255,
            "input_kind": "logits",
            "keepdims": False,
        }
        | {"label_smoothing": 0.1, "reduction": "sum", "soft_label": False, "weight": [1.0, 2.0]},
        "lowering": "nll",
        "name": None,
        "opset": 17,
        "outputs": ["loss"],
        "shape": ["batch", 2],
        "target": "onnx",
    }
    loss = Loss(axis=1, weight=[1, 2], ignore_index=255, label_smoothing=0.1, reduction="sum", convention="torch")
    want = Configuration.of(loss, ("batch", 2), "float16", lowering="nll")
    assert Configuration.from_metadata({"onnxce": json.dumps(stored)}) == (want, None)
    with pytest.raises(ValueError, match="format version 2"):
        Configuration.from_metadata({"onnxce": json.dumps(stored | {"format_version": 2})})


def test_the_builder_checks_each_node():
    import onnx_ir as ir

    op = Builder(ir.Graph([], [], nodes=[]), 17)
    x, y = op.input("x", "float32", (2, 3)), op.input("y", "int32", (2, 3))
    for bad in (
        lambda: op.Subb(x, x),
        lambda: op.Sub(x, y),
        lambda: op.ReduceMax(x, axis=1),
        lambda: op.Exp(y),
    ):
        with pytest.raises(onnxce.UnsupportedError):
            bad()


def test_the_public_names():
    assert set(onnxce.__all__) == {
        *("Loss", "Provider", "Report", "Result", "Session", "Target", "functional", "lower", "diff", "probe"),
        *("attach", "evaluate", "export", "load_target", "perplexity", "reference", "repair", "verify", "write_report"),
        *("compare", "DeviceError", "Finding"),
        *(
            "InputError",
            "InputTypeError",
            "OnnxceError",
            "OnnxceNote",
            "OnnxceWarning",
            "ProviderError",
            "StrictError",
            "UnsupportedError",
        ),
    }
    assert all(getattr(onnxce, name) for name in onnxce.__all__)


def test_help_imports_no_onnx_and_turns_telemetry_off():
    script = (
        "import os, sys; from onnxce.cli import main\n"
        "try: main(['verify', '--help'])\n"
        "finally: print(sorted({'onnx', 'onnxruntime', 'numpy'} & set(sys.modules)),"
        " os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    unset = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    for environment, want in ((unset, "[] 1"), (unset | {"ORT_DISABLE_TELEMETRY": "0"}, "[] 0")):
        output = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True).stdout
        assert "--label-smoothing" in output and output.splitlines()[-1] == want
