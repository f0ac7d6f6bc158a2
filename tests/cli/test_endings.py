"""However a command ends, it has the right status and no traceback."""

import os
import subprocess
import sys

import pytest

from tests.support import DIGITS, command, run_command

EVAL = ["eval", DIGITS / "model.onnx", DIGITS / "test.npz"]


# A timer stands in for the key, so that it comes at the worst moment: in a library's native start-up code.
INTERRUPTING = """
import signal, sys
from onnxce.cli import main

def watch(frame, event, function):
    if event == "c_call" and function.__name__ == "exec_dynamic" and sys.argv[1] in frame.f_locals["args"][0].__name__:
        sys.setprofile(None)
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGINT))
        signal.setitimer(signal.ITIMER_REAL, 0.001)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.setprofile(watch)
main(sys.argv[2:])
"""


@pytest.mark.parametrize("library", ["onnxruntime_pybind11_state", "onnx_cpp2py_export", "_multiarray_umath"])
def test_ctrl_c_while_a_library_is_imported(library):
    done = subprocess.run([sys.executable, "-c", INTERRUPTING, library, *EVAL], capture_output=True, text=True)
    assert (done.returncode, done.stderr.strip()) == (130, "")


@pytest.mark.parametrize("flags", [["--threads", 2**31], ["--threads", 10**6], ["--provider", f"cuda:{2**31}"]])
def test_numbers_beyond_the_runtime(cli, flags):
    assert cli(*EVAL, *flags).refused("must be at most")


@pytest.mark.parametrize(
    "arguments", [["verify", "--shape", "4,5"], [*EVAL, "--json", "--report", "report.html"], ["targets"], ["--help"]]
)
def test_a_closed_pipe(arguments, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(command(*arguments), stdout=writer, stderr=subprocess.PIPE, cwd=tmp_path)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
    assert (tmp_path / "report.html").exists() == ("--report" in arguments)


def test_an_error_with_nowhere_to_go():
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run(command("verify", "missing.onnx"), stderr=writer).returncode == 2
    os.close(writer)


@pytest.mark.parametrize(("closed", "status", "words"), [(1, 2, "standard output is closed"), (2, 0, "97.22%")])
def test_a_stream_that_is_closed_from_the_start(closed, status, words):
    done = run_command(*EVAL, preexec_fn=lambda: os.close(closed))
    assert done.returncode == status and words in done.stdout + done.stderr


def test_a_program_without_standard_streams_can_silence_a_provider():
    program = "from onnxce.runtime.native_output import silenced\nwith silenced(): pass"
    subprocess.run([sys.executable, "-c", program], check=True, preexec_fn=lambda: os.closerange(1, 3))


def test_a_name_that_the_terminal_cannot_encode(tmp_path):
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = run_command("export", "--shape", "4,5", "-o", "損失.onnx", cwd=tmp_path, env=environment)
    assert (done.returncode, done.stderr) == (0, "") and "\\u640d\\u5931.onnx" in done.stdout
    assert (tmp_path / "損失.onnx").exists()
