"""Findings, the exit status that follows from them, and what must not leak."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxce
from onnxce import Finding
from onnxce.findings import exit_status
from onnxce.reports.figures import headline
from tests.classifiers import X, Y, linear
from tests.support import codes
from tests.tiny_models import classifier


@pytest.mark.parametrize(
    ("code", "severity", "status", "when_strict"),
    [
        ("any", "note", 0, 0),
        ("any", "warning", 0, 1),
        ("any", "unverified", 0, 1),
        ("waived", "unverified", 0, 0),
        ("any", "wrong", 2, 2),
        ("device", "wrong", 1, 1),
    ],
)
def test_the_exit_status(code, severity, status, when_strict):
    findings = [Finding("other", "note", ""), Finding(code, severity, "")]
    assert (exit_status(findings), exit_status(findings, strict=True)) == (status, when_strict)
    assert exit_status(findings, passed=False) == max(status, 1)


@pytest.fixture
def files(cli):
    np.savez("data.npz", X=X, label=Y)
    np.savez("random.npz", X=X, label=np.roll(Y, 1))
    return linear("a.onnx"), linear("b.onnx")


@pytest.mark.parametrize(
    "command",
    [
        "export --shape 2,3 -o out.onnx",
        "verify --shape 2,3",
        "attach a.onnx -o out.onnx",
        "lower a.onnx --target qnn -o out.onnx",
        "eval a.onnx random.npz",
        "compare a.onnx b.onnx --data random.npz",
        "diff a.onnx data.npz --baseline b.onnx",
    ],
)
def test_the_json_has_every_finding_that_is_shown(cli, files, command):
    outcome = cli(*command.split(), "--json")
    findings = outcome.json["findings"]
    assert outcome.status == 0 and all(list(each) == ["code", "severity", "message", "model"] for each in findings)
    assert outcome.err.splitlines() == [f"{each['severity']}: {each['message']}" for each in findings]
    assert outcome.json["warnings"] == [each["message"] for each in findings if each["severity"] != "note"]


def test_a_finding_has_the_number_of_its_model():
    weights = -onnx.numpy_helper.to_array(linear().graph.initializer[0])
    result = onnxce.compare(linear(), linear(), linear(weights=weights), data=(X, Y))
    assert [(each["code"], each["model"]) for each in result.findings] == [("chance", 2)]
    assert [codes(each) for each in (result.baseline, *result.candidates)] == [[], [], ["chance"]]


def test_a_python_warning_points_at_its_caller():
    with pytest.warns(onnxce.OnnxceWarning) as shown:
        onnxce.evaluate(linear(), (X, np.roll(Y, 1)))
    assert [each.filename for each in shown] == [__file__]


def test_a_waiver_is_stored_until_a_run_makes_the_checks(cli, files):
    def stored():
        return [each["code"] for each in json.loads(Path("state").read_text())["state"]["findings"]]

    job = "eval", "a.onnx", "random.npz", "--checkpoint", "state", "--strict", "--json"
    waived = cli(*job, "--no-check")
    assert (waived.status, codes(waived.json), stored()) == (0, ["waived"], ["waived"])
    checked = cli(*job)
    assert (checked.status, checked.json["resumed_rows"], codes(checked.json), stored()) == (1, 90, ["chance"], [])


def test_a_verdict_says_that_it_is_unverified(cli, files):
    job = "compare", "a.onnx", "b.onnx", "--data", "data.npz", "--max-kl", 1
    assert "unverified" not in cli(*job).out and "; unverified: --no-check" in cli(*job, "--no-check").out
    assert [
        cli(*job, *flags).json["candidates"][0]["verified"] for flags in (["--json"], ["--json", "--no-check"])
    ] == [True, False]


@pytest.mark.parametrize("line_break", ["\n", "\r", "\u2028"])
def test_a_files_name_cannot_forge_a_verdict(cli, files, line_break):
    name = f"x{line_break}PASS forged.onnx"
    linear(name, -onnx.numpy_helper.to_array(linear().graph.initializer[0]))
    outcome = cli("compare", "a.onnx", name, "--data", "data.npz", "--max-kl", 0.01)
    assert outcome.status == 1 and "PASS forged" in outcome.out
    assert not any(line.strip().startswith("PASS") for line in (outcome.out + outcome.err).splitlines())


def test_a_slow_run_shows_its_speed():
    result = {"tokens": 9, "count": 8, "resumed_rows": 0, "seconds": 200.0, "rows_per_second": 0.04}
    assert headline(result, ["rows_per_second"]) == [("throughput", "0.04 tokens/s over 200.0 s")]
    finished = result | {"resumed_rows": 8, "rows_per_second": 0.0}
    assert headline(finished, ["rows_per_second"]) == [("throughput", "all 8 from the checkpoint")]


@pytest.mark.parametrize(("given", "seen"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_before_onnx_runtime_loads_unless_the_user_chose(given, seen):
    """Any module of onnxce will do, as in a cluster's worker."""
    program = "import os, onnxce.errors, sys; assert 'onnxruntime' not in sys.modules; "
    program += "print(os.environ['ORT_DISABLE_TELEMETRY'])"
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    environment |= {"ORT_DISABLE_TELEMETRY": given} if given else {}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).strip() == seen


@pytest.mark.parametrize("command", [onnxce.attach, onnxce.lower])
def test_stack_traces_do_not_reach_a_model_that_is_written(command):
    model = classifier()
    model.graph.node[0].doc_string, model.graph.node[1].doc_string = "/home/ada/net.py(3): forward", "The head."
    model.graph.node[1].metadata_props.add(key="pkg.torch.onnx.stack_trace", value='File "/home/ada/net.py"')
    written = command(model).SerializeToString()
    assert b"/home/ada" not in written and b"The head." in written
