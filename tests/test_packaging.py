import subprocess
import sys
import venv

import pytest

from tests.support import ROOT


@pytest.mark.system
@pytest.mark.parametrize("source", ["wheel", "git"])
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
