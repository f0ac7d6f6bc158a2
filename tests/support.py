import os
import platform
import resource
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import onnxce
from onnxce.dtypes import TOLERANCES
from onnxce.loss import OUTPUTS

ROOT = Path(__file__).parent.parent
DIGITS = ROOT / "models" / "digits"
LINUX_X86 = sys.platform == "linux" and platform.machine() == "x86_64"


@cache
def availability(provider):
    from onnxce.runtime import session  # Not at the top: `tools/replay.py` imports this file beside older commits.

    return session.availability(provider)


def require(provider):
    """Skip without the provider, unless this run promised it: then its absence is a failure."""
    promised = os.environ.get("ONNXCE_TEST_PROVIDERS", "").split(",")
    if provider == "qnn" and os.environ.get("CI") and LINUX_X86:
        promised.append("qnn")
    found = availability(provider)
    if not found.available:
        (pytest.fail if provider in promised else pytest.skip)(f"{provider}: {found.detail}")


def assert_close(got, want, dtype="float32"):
    assert np.shape(got) == np.shape(want)
    rtol, atol = TOLERANCES[dtype]
    np.testing.assert_allclose(np.asarray(got).astype(np.float64), want, rtol=rtol, atol=atol)


def assert_verifies(loss, shape, provider="cpu", data=None, **options):
    report = onnxce.verify(onnxce.export(loss, shape, **options), provider, data=data)
    assert report, str(report)
    return report


def lowerings_for(loss, opset=17):
    if loss.soft_label or opset < 12:
        return ["primitive"]
    return ["sce", "nll", "primitive"] if loss.input_kind == "logits" else ["nll", "primitive"]


def random_inputs(loss, shape, dtype="float32", label_dtype="int64", seed=0):
    random = np.random.default_rng(seed)
    classes = shape[loss.axis]
    values = random.uniform(0.05, 1, shape) if loss.input_kind == "probs" else random.normal(0, 2, shape)
    inputs = {"input": values.astype(dtype)}
    if loss.soft_label:
        soft = random.random(shape)
        inputs["label"] = (soft / soft.sum(loss.axis, keepdims=True)).astype(dtype)
    else:
        label = random.integers(0, classes, loss.position_shape(shape))
        label.flat[1::4] = loss.ignore_index
        inputs["label"] = label.astype(label_dtype)
    if loss.weight == "input":
        inputs["weight"] = random.uniform(0.2, 2, classes).astype(dtype)
    return inputs


def assert_matches_reference(loss, inputs, outputs=OUTPUTS, shape=None, **options):
    dtype = inputs["input"].dtype.name
    label_dtype = None if loss.soft_label else inputs["label"].dtype
    model = onnxce.export(loss, shape or inputs["input"].shape, dtype, label_dtype, outputs=outputs, **options)
    got, want = onnxce.Session(model).run(**inputs), onnxce.reference(loss, **inputs)
    assert list(got) == list(outputs)
    for name in outputs:
        assert_close(got[name], want[name], dtype)
    return model


def command(*arguments):
    return [sys.executable, "-m", "onnxce", *map(str, arguments)]


def run_command(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


def start_command(*arguments, **options):
    return subprocess.Popen(
        command(*arguments),
        stderr=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        # Tests run as a shell's background job ignore SIGINT, and the command would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )


def limited(limit, value):
    def apply():
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # Python would keep a .pyc file that the limit cut short.
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(limit, (value, value))

    return apply


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def codes(result, *severities):
    """Of a result's findings, or of those of these severities."""
    return [each["code"] for each in result["findings"] if each["severity"] in severities or not severities]
