import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxce
from onnxce.verification.data_sets import read_inputs

EXPORT = ["export", "--shape", "16,300", "--target", "portable", "--outputs", "loss,grad", "--grad-scale", 64]
WRITERS = {
    "pb": lambda folder, number, name, array: onnx.save_tensor(
        onnx.numpy_helper.from_array(array), folder / f"output_{number}.pb"
    ),
    "npy by name": lambda folder, number, name, array: np.save(folder / f"{name.upper()}.npy", array[None]),
    "raw": lambda folder, number, name, array: array.tofile(folder / f"output_{number}.raw"),
    "widened raw": lambda folder, number, name, array: array.astype("f4").tofile(folder / f"{name}.bin"),
}


def run_board(run, write=WRITERS["pb"]):
    for given in Path("board").glob("test_data_set_*"):
        (folder := Path("out", given.name)).mkdir(parents=True)
        for number, (name, array) in enumerate(run(read_inputs(given, ["input", "label"])).items()):
            write(folder, number, name, array)


@pytest.fixture
def run(cli):
    assert cli(*EXPORT, "--dtype", "float16", "-o", "loss.onnx", "--test-data", "board").status == 0
    return onnxce.Session("board/model.onnx").run_unchecked


@pytest.mark.parametrize("form", WRITERS)
def test_right_results_pass_in_any_form(cli, run, form):
    run_board(run, WRITERS[form])
    outcome = cli("verify", "board", "--results", "out", "--json", "--report", "page.html")
    assert outcome.status == 0 and len(outcome.json["checks"]) == 2 * len(list(Path("out").iterdir())) > 20
    assert onnxce.verify("board", results="out")


def test_wrong_and_missing_results_fail(cli, run):
    run_board(run)
    WRITERS["pb"](Path("out/test_data_set_0"), 1, "grad", np.zeros((16, 300), "f2"))
    WRITERS["pb"](Path("out/test_data_set_1"), 0, "loss", np.zeros(16, "f4"))
    shutil.rmtree("out/test_data_set_2")
    failures = {(check.family, check.output): check.note for check in onnxce.verify("board", results="out").failures}
    assert list(failures) == [
        ("ordinary", "grad"),
        ("deviation 30", "loss"),
        *(("deviation 100", o) for o in ("loss", "grad")),
    ]
    assert "shape (16,)" in failures["deviation 30", "loss"] and "no result" in failures["deviation 100", "loss"]
    assert cli("verify", "board", "--results", "out").status == 1


def test_bad_input(cli, run):
    Path("empty").mkdir()
    run_board(run)
    assert cli("verify", "board").refused("--results")
    assert cli("verify", "loss.onnx", "--results", "out").refused("--test-data")
    assert cli("verify", "out", "--results", "out").refused("cases.json")
    assert cli("verify", "board", "--results", "board").refused("expected ones")
    assert cli("verify", "board", "--results", "empty").refused("no results", "output_0")
    assert cli("verify", "board", "--results", "out", "--provider", "cpu").refused("--provider")
    assert cli("verify", "board", "--results", "out", "--axis", 0).refused("--axis")
    Path("out/test_data_set_3/loss.raw").write_bytes(b"123")
    assert cli("verify", "board", "--results", "out").refused("could each be")
    Path("out/test_data_set_3/output_0.pb").unlink()
    assert cli("verify", "board", "--results", "out").refused("loss.raw", "3 bytes")


@pytest.mark.system
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_tract_passes(cli, dtype):
    import tract

    assert cli(*EXPORT, "--dtype", dtype, "-o", "loss.onnx", "--test-data", "board").status == 0
    model = tract.onnx().load("board/model.onnx").into_model().into_runnable()

    def run(inputs):
        return dict(zip(["loss", "grad"], (each.to_numpy() for each in model.run(list(inputs.values()))), strict=True))

    run_board(run)
    outcome = cli("verify", "board", "--results", "out")
    assert outcome.status == 0 and "PASS" in outcome.out
