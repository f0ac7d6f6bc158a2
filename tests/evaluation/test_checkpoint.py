"""A run's files: its checkpoint, its inputs, and the outputs that it cannot write."""

import json
import resource
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxce
from tests import classifiers
from tests.support import DIGITS, assert_close, limited, run_command
from tests.tiny_models import classifier, save

X, LABEL = np.random.default_rng(0).normal(size=(400, 6)).astype("f4"), np.arange(400) % 5
FLAGS = ["m.onnx", "data", "--batch-size", 4, "--checkpoint", "state.json", "--save-rows", "rows.npy"]
ROWS = Path("state.json.onnxce-rows")


@pytest.fixture(autouse=True)
def files(cli, tmp_path):
    save(classifier(), tmp_path / "m.onnx")
    Path("data").mkdir()
    np.save("data/x.npy", X)
    np.save("data/label.npy", LABEL)


def evaluate(midway=None):
    """`midway` is called once, after the first shard."""
    calls = [midway] if midway else []

    def progress(done, total):
        if done and calls:
            calls.pop()()

    options = {"checkpoint": "state.json", "save_rows": "rows.npy", "progress": progress}
    return onnxce.evaluate("m.onnx", "data", batch_size=4, **options)


def assert_right(result):
    want = onnxce.reference(onnxce.Loss(reduction="none"), onnxce.Session(classifier()).run(x=X)["scores"], LABEL)
    assert_close(np.load("rows.npy"), want["loss"])
    assert_close(result.loss, want["loss"].mean())


def interrupt():
    raise KeyboardInterrupt


def test_a_second_run_on_one_checkpoint_is_refused():
    def others():
        done = run_command("eval", *FLAGS)
        assert done.returncode == 2 and "state.json is in use by another run" in done.stderr
        with pytest.raises(onnxce.InputError, match="in use"):
            evaluate()

    assert_right(evaluate(others))
    assert evaluate().resumed_rows == 400 and not list(Path().glob("*lock"))


@pytest.mark.parametrize("name", ["data/x.npy", "data/label.npy", "m.onnx"])
def test_an_input_that_is_rewritten_stops_the_run_and_spoils_nothing(name):
    original = Path(name).read_bytes()

    def rewrite():
        if name == "m.onnx":
            onnx.save(classifier(seed=1), name)
        else:
            np.save(name, np.load(name)[::-1])

    with pytest.raises(onnxce.InputError, match=f"{name} changed during the run"):
        evaluate(rewrite)
    Path(name).write_bytes(original)
    result = evaluate()
    assert_right(result)
    assert result.resumed_rows == 32


def test_an_input_that_is_cut_short():
    with pytest.raises(onnxce.InputError, match=r"x\.npy.*cut short"):
        evaluate(lambda: np.save("data/x.npy", X[:10]))


@pytest.mark.parametrize(
    "damage", [lambda rows: bytes(len(rows)), lambda rows: rows[8:16] + rows[:8] + rows[16:]], ids=["zeros", "swapped"]
)
def test_a_damaged_rows_file_of_the_right_length(cli, damage):
    with pytest.raises(KeyboardInterrupt):
        evaluate(interrupt)
    sound = ROWS.read_bytes()
    ROWS.write_bytes(damage(sound))
    assert cli("eval", *FLAGS).refused(ROWS.name, "damaged")
    ROWS.write_bytes(sound + b"half a shard more")
    assert_right(evaluate())


@pytest.mark.parametrize(
    "flags",
    [
        ["--report", "out.html"],
        ["--save-rows", "out.npy"],
        ["--checkpoint", "out.json"],
        ["--checkpoint", "state.json", "--save-rows", "out.npy", "--batch-size", 32],
    ],
)
def test_the_figures_survive_a_full_disk(flags):
    arguments = ["eval", DIGITS / "model.onnx", DIGITS / "test.npz", "--json", *flags]
    done = run_command(*arguments, preexec_fn=limited(resource.RLIMIT_FSIZE, 1000))
    assert done.returncode == 2 and done.stderr.splitlines()[-1].startswith("error: cannot write out.")
    assert json.loads(done.stdout)["correct"] == 350 and not list(Path().glob("out.*"))


def test_the_error_carries_the_result():
    with pytest.raises(onnxce.InputError, match=r"cannot write rows\.npy") as caught:
        evaluate(Path("rows.npy").mkdir)
    Path("rows.npy").rmdir()
    assert caught.value.result.loss == evaluate().loss
    assert_right(caught.value.result)


def test_the_rows_survive_a_checkpoint_that_cannot_be_written(monkeypatch):
    def block():
        Path("state.json").unlink()
        Path("state.json").mkdir()

    monkeypatch.setattr("onnxce.evaluation.checkpoint.Checkpoint.is_due", True)
    with (
        pytest.warns(onnxce.OnnxceWarning, match="goes on without"),
        pytest.raises(onnxce.InputError, match=r"cannot write state\.json") as caught,
    ):
        evaluate(block)
    assert_right(caught.value.result)


def test_a_profile_of_ones_own_is_not_the_built_in_one_of_its_name():
    own = onnxce.load_target("portable").model_copy(update={"hazards": ()})
    for resumed in (0, 400):
        assert onnxce.evaluate("m.onnx", "data", checkpoint="state.json", target=own).resumed_rows == resumed
    with pytest.raises(onnxce.InputError, match="another target"):
        onnxce.evaluate("m.onnx", "data", checkpoint="state.json", target="portable")


def test_totals_of_probabilities_that_were_taken_as_logits_are_not_resumed(cli):
    save(classifiers.classical([0, 1, 2]), Path("c.onnx"))
    np.savez("d.npz", X=classifiers.X, label=classifiers.Y)
    arguments, state = ["eval", "c.onnx", "d.npz", "--checkpoint", "state.json", "--json"], Path("state.json")
    assert cli(*arguments).status == 0 and cli(*arguments).json["resumed_rows"] == 90
    state.write_text(state.read_text().replace('"probs"', '"logits"'))
    assert cli(*arguments).refused("way of scoring")
