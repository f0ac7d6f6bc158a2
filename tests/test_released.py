"""Files that a released onnxce wrote still open whole. They are never made again."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxce
from tests.support import ROOT, assert_close, log_softmax, require

EVAL = ["eval", "model.onnx", "data.npz", "--baseline", "baseline.onnx", "--save-rows", "rows.npy"]
EVAL += ["--checkpoint", "eval.checkpoint"]
ROWS = Path("eval.checkpoint.onnxce-rows")


@pytest.fixture(autouse=True)
def version_1(cli, tmp_path):
    shutil.copytree(ROOT / "tests" / "released" / "version_1", tmp_path, dirs_exist_ok=True)


def edit_checkpoint(change):
    stored = json.loads(Path("eval.checkpoint").read_text())
    change(stored)
    stored["sha256"] = hashlib.sha256(json.dumps(stored["state"], sort_keys=True).encode()).hexdigest()
    Path("eval.checkpoint").write_text(json.dumps(stored))


def assert_as_released(result, name, left_out=()):
    for key, want in json.loads(Path(name).read_text()).items():
        if key in left_out:
            assert key not in result
        elif isinstance(want, float | dict):
            assert result[key] == pytest.approx(want, rel=1e-5), key
        else:
            assert result[key] == want, key


def test_a_checkpoint_resumes_with_its_own_batch_size(cli):
    outcome, data = cli(*EVAL, "--json"), np.load("data.npz")
    result, fresh = outcome.json, cli(*EVAL[:5], "--json").json
    assert_as_released(result, "eval.json")
    assert (result["resumed_rows"], result["batch_size"], outcome.err.count("\n")) == (2048, 256, 1)
    assert result["warnings"] == fresh["warnings"]  # The labels are random.
    assert fresh["batch_size"] != 256 and fresh.keys() == result.keys()
    assert [each["count"] for each in result["per_class"]] == np.bincount(data["label"]).tolist()
    log_prob = log_softmax(onnxce.Session("model.onnx").run(x=data["x"].astype("f4"))["scores"])
    assert_close(np.load("rows.npy"), -log_prob[np.arange(5000), data["label"]])
    assert json.loads(Path("eval.checkpoint").read_text())["format_version"] == 2
    again = cli(*EVAL, "--json").json
    assert again["resumed_rows"] == 5000
    assert {key for key in result if again[key] != result[key]} == {"seconds", "rows_per_second", "resumed_rows"}
    assert cli(*EVAL, "--batch-size", 8).refused("another batch_size")


def test_a_checkpoint_of_perplexity(cli):
    result = cli("perplexity", "lm.onnx", "tokens.npy", "--checkpoint", "perplexity.checkpoint", "--json").json
    assert result.pop("loss_standard_error") is None  # It was by token, and so too small.
    assert_as_released(result, "perplexity.json", left_out=["loss_standard_error"])
    assert result["resumed_rows"] == 2303


def test_a_checkpoint_outlives_a_change_to_a_built_in_profile(cli):
    assert cli(*EVAL, "--target", "onnx").refused("another target")
    edit_checkpoint(lambda stored: stored["fingerprint"]["target"].update(tile_bytes=1024, opsets=[11, 20]))
    assert_as_released(cli(*EVAL, "--json").json, "eval.json")


def test_a_figure_that_a_checkpoint_lacks_is_left_out(cli):
    def forget(stored):
        for name in ("in_top_k", "calibration", "per_class"):
            del stored["state"]["totals"]["sums"][name]

    edit_checkpoint(forget)
    outcome = cli(*EVAL, "--json")
    assert_as_released(outcome.json, "eval.json", left_out=["top_k", "top_k_accuracy", "calibration_error"])
    assert "left out" in outcome.err and "top_k_accuracy, calibration_error, per_class" in outcome.err
    again = cli(*EVAL, "--report", "report.html")
    assert again.status == 0 and "accuracy" in again.out and "top-5" not in again.out and "left out" in again.err
    edit_checkpoint(lambda stored: stored["state"]["models"][1]["sums"].pop("weight"))
    assert cli(*EVAL).refused("damaged")


def test_rows_without_a_checksum_must_add_up(cli):
    ROWS.write_bytes(bytes(8) + ROWS.read_bytes()[8:])
    assert cli(*EVAL).refused(ROWS.name, "damaged")


def test_totals_that_qnn_took_with_unscaled_weights_are_refused(cli):
    require("qnn")
    job = ["eval", "model.onnx", "first_rows.npz", "--provider", "qnn", "--json", "--checkpoint"]
    assert cli(*job, "qnn-plain-weights.checkpoint", "--weight", "1,2,3,4,5").json["resumed_rows"] == 32
    assert cli(*job, "qnn-tiny-weights.checkpoint", "--weight", "1e-7,1e-7,1e-7,1e-7,1e-8").refused("class weights")


def test_graph_metadata(cli):
    assert cli("verify", "loss.onnx").status == 0
    session = onnxce.Session("attached.onnx")
    assert session.configuration.loss == onnxce.Loss(ignore_index=2) and session.attached_to == "scores"


def test_a_configuration_and_a_profile(cli):
    assert cli("export", "loss.toml", "-o", "new.onnx").status == 0
    assert onnxce.Session("new.onnx").configuration == onnxce.Session("loss.onnx").configuration
    assert len(onnx.load("new.onnx").graph.output) == 2 and onnxce.load_target("profile.toml").row_stacks == 8


def test_a_lowered_model_keeps_its_record():
    data = np.load("data.npz")
    inputs = {"x": data["x"][:4].astype(np.float32), "label": np.array([0, 1, -100, 4], np.int32)}
    own = onnxce.Session("lowered.onnx").run(**inputs)["loss"]
    assert_close(own, onnxce.evaluate("model.onnx", inputs).loss)
    assert_close(own, onnxce.evaluate("lowered.onnx", inputs).loss)
    assert onnxce.lower("lowered.onnx", target="portable", dims={"batch": 4}) == onnx.load("lowered.onnx")


def test_intervals_are_null_after_a_checkpoint_that_lacks_them(cli):
    outcome = cli(*EVAL, "--json", "--report", "page.html")
    keys = ("loss_change_interval", "accuracy_change", "accuracy_change_interval")
    assert [outcome.json[key] for key in keys] == [None] * 3 and "interval" not in cli(*EVAL).out


SECOND = ROOT / "tests" / "released" / "369aad8"
JOBS = json.loads((SECOND / "jobs.json").read_text())


@pytest.fixture
def resume(cli, tmp_path, monkeypatch):
    """Runs a job of the second release from its checkpoint, such as `eval-half`."""
    monkeypatch.chdir(shutil.copytree(SECOND, tmp_path / "second"))
    return lambda name, *flags: cli(
        *JOBS[name.partition("-")[0]]["command"].split(), "--checkpoint", f"{name}.checkpoint", "--json", *flags
    )


def assert_figures_as_released(result, name):
    result = result["candidates"][0] if "candidates" in result else result
    for key, want in JOBS[name.partition("-")[0]]["figures"].items():
        assert result[key] == (pytest.approx(want, rel=1e-5, abs=1e-7) if isinstance(want, float) else want), key
    assert result["resumed_rows"] > 0 and (result["resumed_rows"] == result["count"]) == name.endswith("finished")


@pytest.mark.parametrize(
    "name",
    [
        *(f"{job}-{kind}" for job in ("eval", "perplexity", "compare") for kind in ("half", "finished")),
        "padded-half",
        "logistic-half",
    ],
)
def test_a_sound_checkpoint_of_the_second_release_resumes(resume, name):
    outcome = resume(name, "--strict")
    assert outcome.status == 0
    assert_figures_as_released(outcome.json, name)
    assert resume(name, "--strict").json["warnings"] == []


def test_a_checkpoint_of_the_second_release_with_a_vocabulary_resumes(resume):
    pytest.importorskip("transformers")
    for _ in range(2):  # As it was stored, and then as it was converted.
        assert_figures_as_released(resume("vocabulary-finished").json, "vocabulary-finished")


@pytest.mark.parametrize("job", ["eval", "perplexity", "compare"])
@pytest.mark.parametrize("kind", ["format_1_with_checks", "format_2"])
def test_later_checkpoints_of_the_same_jobs_resume(resume, job, kind):
    shutil.copytree(SECOND.with_name("later_checkpoints"), ".", dirs_exist_ok=True)
    outcome = resume(f"{job}-{kind}", "--strict")
    assert outcome.status == 0
    assert_figures_as_released(outcome.json, f"{job}-{kind}")


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("bos-half", "--no-bos"),
        ("per_batch-finished", "--batch-size 90"),
        ("own_loss-half", "--weight none --ignore-index -100"),
    ],
)
def test_a_checkpoint_of_other_defaults_names_the_flags_with_which_it_resumes(resume, name, flags):
    assert resume(name).refused(f"it resumes with {flags},")
    assert Path(f"{name}.checkpoint").read_bytes() == (SECOND / f"{name}.checkpoint").read_bytes()
    assert_figures_as_released(resume(name, *flags.split()).json, name)


@pytest.mark.parametrize(
    ("name", "status", "why"),
    [
        ("leak-half", 2, "padding changes"),
        ("ensemble-half", 2, "probs as logits"),
        ("spaces-finished", 2, "dropped the spaces"),
        ("svc-half", 2, "raw scores as logits"),
        ("device-finished", 1, "onnxce diff"),
    ],
)
def test_a_checkpoint_whose_figures_were_wrong_says_so_and_is_left_whole(resume, name, status, why):
    if name.startswith("device"):
        require("qnn")
    outcome = resume(name)
    assert (outcome.status, outcome.out) == (status, "") and "were wrong" in outcome.err and why in outcome.err
    assert Path(f"{name}.checkpoint").read_bytes() == (SECOND / f"{name}.checkpoint").read_bytes()


def test_a_checkpoint_of_the_second_release_that_counted_padding_is_refused(cli, resume):
    Path("lm/config.json").write_text('{"pad_token_id": 0}')
    outcome = cli(
        "eval", "lm/model.onnx", "padded_ids.npz", "--shift", "--checkpoint", "miscounted-finished.checkpoint"
    )
    assert outcome.refused("were wrong", "44 labels where there are 24")


def test_checks_that_the_second_release_skipped_are_made(cli, resume):
    job = [word for word in JOBS["unchecked"]["command"].split() if word != "--no-check"]
    assert cli(*job, "--checkpoint", "unchecked-half.checkpoint").refused("were wrong", "training mode")
    assert_figures_as_released(resume("unchecked-half").json, "unchecked-half")


def test_a_graph_that_has_an_ignore_index_beside_soft_labels_opens():
    model = onnxce.export(onnxce.Loss(soft_label=True), (2, 3))
    model.metadata_props[0].value = model.metadata_props[0].value.replace("-100", "7")
    assert onnxce.verify(model)
