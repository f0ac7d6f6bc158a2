import json
import math
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxce
from onnxce.evaluation.compare import GATES, check_gates
from onnxce.runtime.engine import Engine
from tests import classifiers
from tests.support import DIGITS
from tests.test_docs import save_photos
from tests.tiny_models import build, classifier, identity, language_model, node, save, save_tokenizer, tensor

pytestmark = pytest.mark.filterwarnings("ignore::onnxce.OnnxceWarning")

FLOAT, INT8, INT4, DATA = (DIGITS / name for name in ("model.onnx", "int8.onnx", "int4.onnx", "test.npz"))
COMPARE = ["compare", FLOAT, INT8, INT4, "--data", DATA]
OF_THE_RUN = ("seconds", "rows_per_second", "placement", "passed", "gates", "warnings")


def assert_same_figures(among_others, alone):
    for key in alone.keys() - OF_THE_RUN - {"findings"}:  # They name and number the models otherwise.
        assert among_others[key] == (
            pytest.approx(alone[key], rel=1e-5) if isinstance(alone[key], float) else alone[key]
        ), key


def test_each_result_is_that_of_its_own_evaluation():
    result = onnxce.compare(FLOAT, [INT8, INT4], data=DATA, batch_size=100)
    assert result and result.passed and result.warnings == []
    assert_same_figures(result.baseline, onnxce.evaluate(FLOAT, DATA, batch_size=100))
    for candidate, path in zip(result.candidates, (INT8, INT4), strict=True):
        assert_same_figures(candidate, onnxce.evaluate(path, DATA, baseline=FLOAT, batch_size=100))
        assert (candidate.model, candidate.model_bytes) == (str(path), path.stat().st_size)
        assert candidate.accuracy_change == pytest.approx(candidate.accuracy - result.baseline.accuracy)
        assert candidate.rows_per_second == pytest.approx(360 / candidate.seconds)


@pytest.mark.parametrize("heads", [("int8", "nbits"), ("int8", "dynamic", "capped")])
@pytest.mark.parametrize("options", [{}, {"baseline_provider": onnxce.Provider(threads=1)}], ids=["tiles", "whole"])
def test_language_models_and_the_baseline_runs_once(heads, options, monkeypatch):
    ids, models = np.random.default_rng(0).integers(0, 300, 200), list(map(language_model, heads))
    options, calls, run = options | {"context": 32, "batch_size": 4, "check": False}, [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda *given: calls.append("input_ids" in given[2]) or run(*given))
    result = onnxce.compare(language_model(), *models, text=ids, **options)
    together = sum(calls)
    for number, (candidate, model) in enumerate(zip(result.candidates, models, strict=True), 1):
        calls.clear()
        alone = onnxce.perplexity(model, ids, baseline=language_model(), **options)
        assert_same_figures(candidate, alone | {"model": f"candidate {number}"})
    assert together == sum(calls) // 2 * (1 + len(heads))
    assert result.baseline.perplexity == pytest.approx(alone.baseline_perplexity)


@pytest.mark.parametrize(
    ("flag", "tight", "loose", "passes"),
    [
        ("--max-kl", 0.001, 0.01, [True, False]),
        ("--max-accuracy-drop", "0.2%", "0.3 %", [False, True]),
        ("--max-accuracy-drop", 0, 1 / 360, [False, True]),
        ("--max-loss-increase", 1e-5, 1e-4, [False, True]),
    ],
)
def test_each_gate_fails_and_passes(cli, flag, tight, loose, passes):
    failed = cli(*COMPARE, flag, tight, "--json")
    assert failed.status == 1 and failed.json["passed"] is False
    assert [each["passed"] for each in failed.json["candidates"]] == passes
    shown = cli(*COMPARE, flag, tight)
    assert shown.status == 1 and f"FAIL {[INT8, INT4][passes.index(False)]}: " in shown.out and "above" in shown.out
    assert ("interval crosses that limit" in shown.out) == (flag != "--max-kl")
    assert cli(*COMPARE, flag, loose).status == 0


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("figure", [None, math.nan, math.inf, -math.inf])
def test_no_gate_passes_on_a_figure_that_is_missing_or_not_finite(gate, figure):
    for result in ({}, {GATES[gate].figure: figure}):
        assert not check_gates(result, {gate: 0.5})[0]["passed"]


def test_an_infinite_loss_of_either_model_fails(cli):
    nodes = [node("Add", "x mask", "logits")]
    ports = [tensor("x", "f4", ["n", 3])], [tensor("logits", "f4", ["n", 3])]
    save(build(nodes, *ports, {"mask": np.array([0, 0, -np.inf], "f4")}), Path("masked.onnx"))
    save(identity(["n", 3]), Path("plain.onnx"))
    np.savez("data.npz", x=np.eye(3, dtype="f4") * 3, label=np.arange(3))
    for models in (["plain.onnx", "masked.onnx"], ["masked.onnx", "plain.onnx"]):
        outcome = cli("compare", *models, "--data", "data.npz", "--max-loss-increase", 1e9, "--report", "page.html")
        assert outcome.status == 1 and "loss increase is not finite" in outcome.out
        assert Path("page.html").read_text(encoding="utf-8").count("its label has probability 0") == 1


def test_the_table(cli):
    lines = [line.split() for line in cli(*COMPARE).out.splitlines()]
    assert lines[0] == ["baseline", "1:", "int8", "2:", "int4"] and ["baseline", str(FLOAT)] in lines
    assert ["accuracy", "97.22%", "96.94%", "97.22%"] in lines and ["turned", "wrong", "1", "2"] in lines
    assert "within noise" in " ".join(lines[-1])


def test_a_warning_or_an_error_names_its_candidate(cli):
    classifiers.linear("float.onnx"), classifiers.linear("same.onnx")
    classifiers.linear("wrong.onnx", -classifiers.WEIGHTS), classifiers.linear("nan.onnx", classifiers.WEIGHTS * np.nan)
    classifiers.write_lines("data.csv", classifiers.csv_lines(classifiers.Y))
    outcome = cli("compare", "float.onnx", "same.onnx", "wrong.onnx", "--data", "data.csv", "--json", "--strict")
    result = outcome.json
    assert outcome.status == 1 and result["passed"] and result["warnings"][0].startswith("wrong.onnx: accuracy is")
    assert [each["warnings"] for each in (result["baseline"], *result["candidates"])] == [[], [], result["warnings"]]
    assert result["candidates"][0]["loss_change_interval"] == [0, 0]
    assert cli("compare", "float.onnx", "same.onnx", "nan.onnx", "--data", "data.csv").refused(
        "nan.onnx: the loss is NaN"
    )
    with pytest.raises(onnxce.StrictError) as raised:
        onnxce.compare("float.onnx", "wrong.onnx", data="data.csv", strict=True, max_kl=0)
    assert not raised.value.result


def test_side_files_come_from_any_model_and_size_counts_external_weights(cli):
    for name in ("float", "copy"):
        save(language_model(), Path(name, "model.onnx"), external=name == "copy")
    size = sum(file.stat().st_size for file in Path("copy").iterdir())
    Path("text.txt").write_text("a text of some length " * 9)
    for name in ("float", "copy"):
        tokenizer = save_tokenizer(Path(name), "a text")
        result = cli("compare", "float/model.onnx", "copy/model.onnx", "--text", "text.txt", "--json").json
        assert result["candidates"][0]["model_bytes"] == size and result["candidates"][0]["kl"] == 0
        tokenizer.unlink()


def test_a_candidate_that_wants_other_data_is_refused(cli):
    Path("text.txt").write_text("a text of some length " * 9)
    for name, text in {"a": "a text", "same": "a text", "other": "some length"}.items():
        tokenizer = save_tokenizer(save(language_model(), Path(name, "model.onnx")).parent, text * 9)
        tokenizer.write_text(json.dumps(json.loads(tokenizer.read_text()), indent=len(name)))
    arguments = ["compare", "a/model.onnx", "same/model.onnx", "other/model.onnx", "--text", "text.txt"]
    assert cli(*arguments).refused("other/model.onnx has another tokenizer", "--tokenizer")
    assert cli(*arguments, "--tokenizer", "a").status == 0
    np.save("ids.npy", np.arange(40))
    for data in ("text.txt", "ids.npy"):
        assert cli("perplexity", "a/model.onnx", data, "--baseline", "other/model.onnx").refused("another tokenizer")

    for name, order in {"a": classifiers.SPECIES, "other": classifiers.SPECIES[::-1]}.items():
        classifiers.linear(f"{name}/model.onnx", id2label=classifiers.id2label(order))
    classifiers.write_lines("data.csv", classifiers.csv_lines())
    for flags in ([], ["--classes", ",".join(classifiers.SPECIES)]):
        outcome = cli("compare", "a/model.onnx", "other/model.onnx", "--data", "data.csv", *flags)
        assert outcome.refused("other/model.onnx has its classes in another order than the baseline")


def test_a_candidate_with_another_preprocessor_is_refused(cli, tmp_path):
    pytest.importorskip("transformers")
    save_photos(tmp_path)
    shutil.copytree("resnet", "copy")
    arguments = ["compare", "resnet/model.onnx", "copy/model.onnx", "--data", "photos"]
    settings = {"image_processor_type": "ViTImageProcessor", "do_resize": True}
    Path("copy/preprocessor_config.json").write_text(json.dumps(settings))
    assert cli(*arguments).status == 0
    Path("copy/preprocessor_config.json").write_text(json.dumps(settings | {"image_mean": [0, 0.5, 1]}))
    assert cli(*arguments).refused("copy/model.onnx has another preprocessor")
    assert cli(*arguments, "--preprocessor", "copy").status == 0


def test_a_checkpoint_knows_its_candidates_but_not_its_gates(cli):
    arguments = [*COMPARE, "--checkpoint", "state.json", "--json"]
    first, again = cli(*arguments).json, cli(*arguments, "--max-kl", 0.001)
    assert again.status == 1 and again.json["baseline"] == first["baseline"] | {"resumed_rows": 360}
    assert cli("compare", FLOAT, INT4, INT8, *arguments[4:]).refused("another candidates")
    assert cli("eval", FLOAT, DATA, "--baseline", FLOAT, "--checkpoint", "state.json").refused("another candidates")
    assert json.loads(Path("state.json").read_text())["format_version"] == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (COMPARE[:4], "either --data"),
        ([*COMPARE, "--text", DATA], "either --data"),
        ([*COMPARE, "--context", 8], "--context goes with --text"),
        ([*COMPARE[:4], "--text", DATA, "--label-smoothing", 0.1], "--label-smoothing goes with --data"),
        ([*COMPARE, INT8], "given twice"),
        ([*COMPARE, DATA], "repeat --data"),
        ([*COMPARE, "missing.onnx"], "missing.onnx"),
        ([*COMPARE, "--max-kl", "nan"], "finite"),
        ([*COMPARE, "--max-loss-increase", "inf"], "finite"),
        ([*COMPARE, "--max-accuracy-drop", -0.01], "0 or more"),
        ([*COMPARE, "--max-accuracy-drop", 1], "0.01 for one point"),
        ([*COMPARE, "--max-accuracy-drop", "one"], "0.01 or 1%"),
        ([*COMPARE, "--report", "page.txt"], ".html"),
    ],
)
def test_refusals(cli, arguments, words):
    assert cli(*arguments).refused(words)


def test_refusals_from_python():
    for options, words in [({"stride": 2}, "goes with text"), ({"save_rows": "a.npy"}, "one model"), ({"x": 1}, "'x'")]:
        with pytest.raises(onnxce.OnnxceError, match=words):
            onnxce.compare(FLOAT, INT8, data=DATA, **options)
    with pytest.raises(onnxce.InputError, match="from 1 to 64"):
        onnxce.compare(FLOAT, [], data=DATA)
    other = build(
        [node("Concat", "x x", "logits", axis=1)],
        [tensor("x", "f4", ["n", 6])],
        [tensor("logits", "f4", ["n", 12])],
        {},
    )
    with pytest.raises(onnxce.InputError, match="candidate 2: the baseline has 5 classes"):
        onnxce.compare(classifier(), classifier(seed=1), other, data={"x": np.ones((4, 6)), "label": np.arange(4)})


def test_candidates_on_qnn_against_the_cpu(qnn):
    result = onnxce.compare(
        FLOAT, FLOAT, onnx.load(FLOAT), data=DATA, provider="qnn", baseline_provider="cpu", max_kl=1e-4
    )
    assert result and result.baseline.device_kl is None and result.baseline.provider == "CPUExecutionProvider"
    assert all(0 < each.device_kl < 1e-4 and each.simulated for each in result.candidates)
    assert "onnxruntime-qnn" in result.baseline.versions


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["oak", "ash", "elm"], "other classes"),
        (["virginica", "versicolor", "iris setosa"], "another order"),
        (["LABEL_0", "LABEL_1", "LABEL_2"], None),
        (["SETOSA", "Versicolor, blue flag", "virginica"], None),
    ],
)
def test_candidates_must_name_their_classes_alike(cli, names, words):
    for folder, each in {"a": classifiers.SPECIES, "b": names}.items():
        classifiers.linear(f"{folder}/model.onnx", id2label=classifiers.id2label(each))
    np.savez("data.npz", X=classifiers.X, label=classifiers.Y)
    job = "compare", "a/model.onnx", "b/model.onnx", "--data", "data.npz", "--strict"
    assert cli(*job).refused(words) if words else cli(*job).status == 0
    assert cli(*job, "--classes", "a,b,c").status == (2 if words == "another order" else 0)
