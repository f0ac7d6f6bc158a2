import subprocess
import sys
import tomllib
import venv

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
ALL = [
    Requirement(line)
    for lines in (PROJECT["dependencies"], *map(EXTRAS.get, Requirement(*EXTRAS["all"]).extras))
    for line in lines
]
ARM = {
    "windows": ({"sys_platform": "win32", "platform_machine": "ARM64"}, ["win_arm64"]),
    "linux": (
        {"sys_platform": "linux", "platform_machine": "aarch64"},
        [f"manylinux_2_{glibc}_aarch64" for glibc in range(17, 35)] + ["manylinux2014_aarch64"],
    ),
}


def test_every_dependency_has_a_lowest_version_for_ci_to_try():
    assert [str(each) for each in ALL if not any(bound.operator == ">=" for bound in each.specifier)] == []


@pytest.mark.system
@pytest.mark.parametrize("system", ARM)
@pytest.mark.extended
def test_all_resolves_to_wheels_on_arm(tmp_path, system):
    """`--platform` chooses wheels, but pip reads markers for the machine that it runs on. So they are read here."""
    machine, platforms = ARM[system]
    wanted = [f"{each.name}{each.specifier}" for each in ALL if not each.marker or each.marker.evaluate(machine)]
    flags = ["--only-binary=:all:", "--python-version=3.12", *(f"--platform={name}" for name in platforms)]
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", "-d", tmp_path, *flags, *wanted], check=True)
    wheels = {path.name.partition("-")[0] for path in tmp_path.glob("*.whl")}
    assert {"onnxruntime", "onnxruntime_qnn", "tokenizers"} <= wheels and ("pyarrow" in wheels) == (system == "linux")


@pytest.mark.system
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.in_ci("wheel")
def test_installed_outside_the_checkout(tmp_path, source):
    def run(*arguments):
        return subprocess.run(arguments, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", ROOT)
    run(programs / "pip", "install", "-q", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"))
    run(programs / "onnxce", "export", "--shape", "batch,1000", "--dtype", "float16", "-o", "loss.onnx")
    assert "PASS" in run(programs / "onnxce", "verify", "loss.onnx")
    assert {"py.typed", "page.html", "qnn.toml"} <= {file.name for file in tmp_path.glob("env/lib/*/*/onnxce/**/*")}
    without_extra = subprocess.run(
        [programs / "onnxce", "verify", "loss.onnx", "--report", "r.html"], cwd=tmp_path, capture_output=True
    )
    assert without_extra.returncode == 2 and b"'report' extra" in without_extra.stderr
