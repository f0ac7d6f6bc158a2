import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import gc
import json
from fnmatch import fnmatchcase
from typing import NamedTuple

import onnxruntime
import pytest
from hypothesis import HealthCheck, settings

from onnxce.cli import main
from tests.support import require

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def _options_without_spinning(plain=onnxruntime.SessionOptions):
    options = plain()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


if {"PYTEST_XDIST_WORKER", "CI"} & os.environ.keys():  # An idle thread that spins takes its core from another test.
    onnxruntime.SessionOptions = _options_without_spinning


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Marks as `extended` the cases of a test that its `in_ci` does not name."""
    cases = yield
    if isinstance(cases, list) and cases and (marker := cases[0].get_closest_marker("in_ci")):
        kept = set()
        for pattern in marker.args:
            named = {case for case in cases if fnmatchcase(case.callspec.id, pattern)}
            kept |= named or pytest.fail(f"{cases[0].originalname} has no case {pattern!r}", pytrace=False)
        for case in set(cases) - kept:
            case.add_marker("extended")
    return cases


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks all that PyTorch and transformers imported.


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))

    def refused(self, *words):
        """One message that has these words, exit status 2 and no result."""
        assert self.status == 2, self
        assert self.out == ""
        assert self.err.count("error:") == 1 and "Traceback" not in self.err
        for word in words:
            assert word in self.err
        return True


@pytest.fixture(params=["qnn", "webgpu", "openvino", "cuda", "tensorrt"])
def provider(request):
    require(request.param)
    return request.param


@pytest.fixture
def qnn():
    require("qnn")


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Runs the command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capfd.readouterr())

    return run
