import os
import time
from contextlib import closing

import pytest

import onnxce
from benchmarks.standard_graphs import HARD_INPUTS, hard_input
from onnxce import Loss
from onnxce.loss import OUTPUTS
from onnxce.probing import device, faults
from onnxce.probing.device import Child
from onnxce.probing.probe import Prober
from onnxce.targets.target import HAZARDS
from onnxce.verification.comparison import Comparator
from onnxce.verification.own_data import own_cases
from onnxce.verification.verify import run_cases
from tests.runtime.test_providers import LOSSES
from tests.support import assert_verifies


def test_a_child_that_crashes_or_hangs_is_replaced():
    with closing(Child(seconds=3)) as child:
        first = child.call(os.getpid)
        assert child.call(os.write, 1, b"a driver prints") and child.call(os.getpid) == first != os.getpid()
        with pytest.raises(onnxce.ProviderError, match="crashed"):
            child.call(os.abort)
        with pytest.raises(onnxce.ProviderError, match="over 3 s"):
            child.call(time.sleep, 600)
        assert child.call(os.getpid) != first


def test_every_hazard_has_a_probe():
    assert set(HAZARDS) <= faults.PROBES.keys()


@pytest.mark.slow
def test_the_cpu_has_no_hazard(cli):
    outcome, found = cli("probe", "--provider", "cpu", "-o", "found.toml"), onnxce.load_target("found.toml")
    assert outcome.status == 0 and "PASS" in outcome.out
    assert (found.hazards, found.precision, found.static_shapes, found.opsets[0]) == ((), "float64", False, 11)
    assert cli("verify", "--shape", "batch,10", "--dtype", "float64", "--target", "found.toml").status == 0


class Limited:
    """The CPU, in this process, without some operators. It tests the probe's conclusions, and no provider."""

    def __init__(self, *lacking):
        self._lacking = lacking

    def call(self, function, *arguments):
        if function is device.run_graph and any(
            f'"{chr(len(name))}{name}'.encode() in arguments[1] for name in self._lacking
        ):
            raise onnxce.ProviderError("no such kernel")
        return function(*arguments)

    def close(self):
        pass


def test_a_device_that_no_lowering_fits_is_told_what_it_lacks():
    probed = Prober(device.ProbedDevice(onnxce.Provider(), Limited("Abs", "Log", "Pad")), lambda stage: None).run()
    assert not probed and probed.missing == ["Abs", "Log"] and "lacks Abs, Log" in probed.failures[0]
    assert "FAILED" in probed.target.evidence.source


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-o", "new.toml"], ["--provider"]),
        (["--provider", "cpu", "-o", "new.onnx"], [".toml"]),
        (["--provider", "cpu", "-o", "no/such.toml"], ["no folder"]),
        (["--provider", "cpu", "--allow-fallback", "-o", "new.toml"], ["fallback"]),
        (["--provider", "nonsense", "-o", "new.toml"], ["not available"]),
    ],
)
def test_bad_input(cli, tmp_path, flags, words):
    assert cli("probe", *flags).refused(*words) and not list(tmp_path.iterdir())


@pytest.mark.providers
@pytest.mark.in_ci("openvino")  # The quickest device that has hazards to find.
def test_a_probed_profile_finds_the_known_faults_and_is_right(cli, provider):
    outcome = cli("probe", "--provider", provider, "-o", "found.toml", "--json")
    found, known = onnxce.load_target("found.toml"), onnxce.load_target(provider)
    assert outcome.status == 0 and found == onnxce.Target.from_table(outcome.json["target"])
    assert set(found.hazards) - {"narrow_int64"} == set(known.hazards) - {"narrow_int64"}
    for key in ("provider", "precision", "static_shapes", "max_long_reductions"):
        assert getattr(found, key) == getattr(known, key), key
    assert (
        found.supports("Pad") == known.supports("Pad") and found.wrong_lowerings.keys() >= known.wrong_lowerings.keys()
    )
    assert_verifies(*LOSSES["rank-5"], provider, target=found, outputs=OUTPUTS)
    for name in HARD_INPUTS:
        data = hard_input(name)
        session = onnxce.Session(onnxce.export(Loss(), data["input"].shape, "float16", target=found), provider)
        config = session.configuration
        checks = run_cases(session, config, Comparator("float16", found), own_cases(config, "float16", data))
        assert checks and all(check.passed for check in checks), name
