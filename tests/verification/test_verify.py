import json

import numpy as np
import onnx
import pytest

import onnxce
from benchmarks.standard_graphs import standard_graph
from onnxce import Loss
from onnxce.verification.comparison import Comparator
from tests.support import DIGITS, assert_close
from tests.tiny_models import build, node, tensor


def failing(report):
    return {check.family for check in report.failures}


def test_a_graph_that_drops_smoothing_fails():
    graph = standard_graph("sce", (16, 10), "float32", ignore_index=-100)
    assert "ordinary" not in failing(onnxce.verify(graph, config=Loss()))
    report = onnxce.verify(graph, config=Loss(label_smoothing=0.1))
    assert not report and "ordinary" in failing(report) and report.worst.ratio > 1


def test_a_graph_that_counts_ignored_rows_fails():
    nodes = [
        node("SoftmaxCrossEntropyLoss", "scores target", "rows", reduction="none", ignore_index=-100),
        node("ReduceMean", "rows", "mean", keepdims=0),
    ]
    graph = build(
        nodes,
        [tensor("scores", "f4", [16, 10]), tensor("target", "i8", [16])],
        [tensor("mean", "f4", [])],
        {},
    )
    failures = failing(onnxce.verify(graph, config=Loss()))
    assert "some rows ignored" in failures and "ordinary" not in failures


def test_a_float16_sum_that_overflows_fails_on_the_large_batch():
    graph = standard_graph("sce", ("batch", 10), "float16", reduction="sum", ignore_index=-100)
    assert "large flat batch" in failing(onnxce.verify(graph, config=Loss(reduction="sum")))


def test_a_right_graph_from_elsewhere_passes():
    graph = standard_graph("sce", (16, 10), "float32", reduction="sum", ignore_index=-100)
    assert onnxce.verify(graph, config={"reduction": "sum", "shape": ["batch", 10]})


def test_a_graph_that_scores_an_invalid_label_fails():
    model = onnxce.export(Loss(), (4, 3), lowering="primitive")
    (guard,) = (tensor for tensor in model.graph.initializer if "nan" in tensor.name)
    guard.raw_data = np.float32(1).tobytes()
    assert failing(onnxce.verify(model)) == {"negative label", "label too large"}


def test_the_seed_chooses_the_inputs():
    model = onnxce.export(Loss(), (4, 3))
    first, again, other = (onnxce.verify(model, seed=seed).checks[0].want for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (None, "--config"),
        ({"dtype": "float16"}, "dtype"),
        ({"shape": [16, 11]}, "shape"),
        (Loss(weight="input"), "3 inputs"),
    ],
)
def test_a_configuration_that_does_not_describe_the_graph(config, words):
    with pytest.raises(ValueError, match=words):
        onnxce.verify(standard_graph("sce", (16, 10), "float32"), config=config)


@pytest.mark.parametrize(
    ("target", "got", "want", "passes"),
    [
        ("cpu", 1 + 1.9e-5, 1, True),
        ("cpu", 1 + 2.1e-5, 1, False),
        ("cpu", np.nan, 1, False),
        ("cpu", np.nan, np.inf, False),
        ("cpu", -np.inf, np.inf, False),
        ("cpu", 65504, np.inf, False),
        ("cpu", 3, np.nan, False),
        ("qnn", 65504, np.inf, True),
        ("qnn", 9000, np.inf, False),
        ("qnn", 65536, 300000, False),
    ],
)
def test_the_comparison(target, got, want, passes):
    check = Comparator("float32", onnxce.load_target(target)).compare("", "", np.float32([got]), np.float64([want]))
    assert check.passed == passes
    assert ("cannot hold" in check.note) == (want == 300000)


def test_the_digits_demo(cli):
    result = cli("verify", DIGITS / "loss.toml", "--data", DIGITS / "logits.npz", "--json").json
    families = {check["family"]: check for check in result["checks"]}
    assert result["passed"] and {"small batch", "large batch", "empty batch"} <= families.keys()
    assert families["your data"]["got"] == pytest.approx(0.1009, abs=1e-3)
    assert sum(file.stat().st_size for file in DIGITS.iterdir() if file.is_file()) < 200_000


def test_data_is_cut_to_a_fixed_batch_and_checked():
    model, data = onnxce.export(Loss(), (32, 10), "float16"), dict(np.load(DIGITS / "logits.npz"))
    assert onnxce.verify(model, data={"Input": data["input"].astype(float), "labels": data["label"].astype(int)})
    data["label"][359] = 10
    with pytest.raises(ValueError, match="label 10 at row 359"):
        onnxce.verify(model, data=data)


def test_the_command_fails_with_status_1(cli, tmp_path):
    onnx.save(standard_graph("sce", (16, 10), "float32", ignore_index=-100), "theirs.onnx")
    (tmp_path / "loss.toml").write_text("[loss]\nlabel_smoothing = 0.1")
    outcome = cli("verify", "theirs.onnx", "--config", "loss.toml")
    assert outcome.status == 1 and "FAIL" in outcome.out


def test_all_lowerings_in_one_table(cli):
    outcome = cli("verify", "--shape", "4,3", "--input-kind", "probs", "--lowering", "ALL")
    assert outcome.status == 0
    assert [line.split()[:3] for line in outcome.out.splitlines()[1:4]] == [
        ["sce", "no", "-"],
        ["nll", "yes", "yes"],
        ["primitive", "yes", "yes"],
    ]


def test_test_data_for_a_board(cli, tmp_path):
    flags = [
        "--shape",
        "4,5",
        "--target",
        "qnn",
        "--dtype",
        "fp16",
        "--outputs",
        "loss,grad",
        "--test-data",
        "board",
    ]
    for _ in range(2):
        assert cli("export", *flags, "-o", "board/loss.onnx").status == 0
    session, sets = onnxce.Session("board/model.onnx"), sorted((tmp_path / "board").glob("test_data_set_*"))
    assert len(sets) == len(json.loads((tmp_path / "board/cases.json").read_text())["families"]) > 10
    for folder in sets:
        arrays = {file.stem: onnx.numpy_helper.to_array(onnx.load_tensor(file)) for file in folder.iterdir()}
        got = session.run(input=arrays["input_0"], label=arrays["input_1"])
        assert_close(got["loss"], arrays["output_0"], "float16")
        assert_close(got["grad"], arrays["output_1"], "float16")
    (tmp_path / "board/cases.json").unlink()
    assert cli("export", *flags, "-o", "loss.onnx").refused("not written by onnxce")


def test_a_graph_that_normalises_what_it_should_not_fails():
    assert failing(onnxce.verify(onnxce.export(Loss(), (16, 10)), config=Loss("log_probs"))) >= {"not normalised"}


def test_a_graph_that_drops_one_weight_among_many_fails():
    stated = Loss(weight=[1] * 500 + [50] + [1] * 499)
    assert "heaviest and lightest class" in failing(onnxce.verify(onnxce.export(Loss(), (8, 1000)), config=stated))


def test_a_gradient_of_zeros_fails_even_in_a_long_float16_mean():
    model = onnxce.export(Loss(soft_label=True), (1024, 10), "float16", outputs=["grad"])
    model.graph.node[-1].CopyFrom(node("Sub", "label label", "grad"))
    assert not onnxce.verify(model)


def test_data_without_a_loss_is_refused():
    with pytest.raises(ValueError, match=r"NaN at .* not probs"):
        onnxce.verify(onnxce.export(Loss("probs"), (2, 2)), data={"input": -np.ones((2, 2)), "label": [0, 1]})


def test_settings_that_have_no_effect_are_named_once(cli, tmp_path):
    (tmp_path / "loss.toml").write_text('shape = [4, 3]\ntarget = "cpu"\nopset = 13\nlowering = "auto"')
    assert cli("export", "loss.toml", "-o", "same.onnx").status == 0
    assert cli("export", "loss.toml", "--opset", 17, "-o", "other.onnx").status == 0
    assert cli("verify", "same.onnx", "--config", "loss.toml").err == ""
    assert cli("verify", "other.onnx", "--config", "loss.toml").err.endswith("the configuration's opset\n")
    soft = cli("verify", "loss.toml", "--soft-label", "--ignore-index", 2)
    assert soft.refused("ignore_index 2 would have no effect")
    np.savez("own.npz", input=np.zeros((4, 3)), label=np.zeros(4, int), weight=np.ones(3))
    assert cli("verify", "loss.toml", "--data", "own.npz").refused("'weight'", "--weight input")


@pytest.mark.parametrize("output", ["board", "board/cases.json", "board/test_data_set_0/loss.onnx"])
def test_the_output_cannot_be_a_part_of_the_test_data(cli, tmp_path, output):
    flags = ["export", "--shape", "4,3", "--test-data", "board", "-o"]
    assert cli(*flags, "board/loss.onnx").status == 0
    assert cli(*flags, output).refused(output)
    assert json.loads((tmp_path / "board/cases.json").read_text())["families"]
