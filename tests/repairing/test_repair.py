"""The command as a whole, on QNN's simulator."""

import hashlib
import itertools
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.external_data_helper import set_external_data

import onnxce
from onnxce.repairing import examples, mending, running
from onnxce.rewrites import Match, Replacement
from onnxce.rewrites.remedy import Remedy
from onnxce.runtime.engine import Engine
from tests import classifiers, decoders
from tests.repairing import faulty
from tests.repairing.faulty import BATCH, ROWS, X, normal
from tests.support import codes
from tests.tiny_models import build, convolutional, images, node, save, tensor

pytestmark = [pytest.mark.usefixtures("qnn", "cli"), pytest.mark.filterwarnings("ignore::onnxce.OnnxceNote")]

ON_QNN = ("--provider", "qnn", "--batch-size", BATCH)
TEXTS = [" ".join(words) for size in (1, 2, 3) for words in itertools.permutations(classifiers.WORDS[4:8], size)]


def repaired(model, data, **options):
    return onnxce.repair(model, data, "out.onnx", "qnn", **{"batch_size": BATCH} | options)


def saved(case, folder="."):
    np.savez(Path(folder, "data.npz"), **case.data)
    return save(case.model, Path(folder, "model.onnx"), external=True)


def digests(folder):
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in Path(folder).rglob("*") if file.is_file()}


def every_kind():
    """Two twins that QNN refuses, two that it compiles wrongly, a sound norm, and squares that overflow."""
    nodes, source = [], "x"
    for layer in "ab":
        nodes += [
            node("Softsign", source, f"word_{layer}"),
            node("Add", f"word_{layer} place", f"sum_{layer}"),
            node("LayerNormalization", f"sum_{layer} gain bias", source := f"normal_{layer}"),
        ]
    nodes += [node("Mul", f"{source} {source}", "square"), node("LayerNormalization", "square gain bias", "sound")]
    nodes += [node("Mul", "sound large", "loud"), *faulty.norm("loud", "y")]
    weights = {"place": normal(1, 16, 32), "gain": np.ones(32, "f4"), "bias": np.zeros(32, "f4")}
    return faulty.case(nodes, {"x": normal(ROWS, 16, 32)}, weights | faulty.of_norm("f4") | {"large": np.float32(900)})


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that are loaded on a device."""
    graphs, start = [], Engine._start

    def counted(self, model, options, backend):
        if backend.plugin_device is not None and "dump_qnn_ir_dlc" not in backend.options:
            graphs.append(model)
        return start(self, model, options, backend)

    monkeypatch.setattr(Engine, "_start", counted)
    return graphs


def test_faults_of_every_kind_are_mended_in_one_run(cli):
    Path("from").mkdir()
    model = saved(case := every_kind(), "from")
    before = digests("from")
    outcome = cli("repair", model, "from/data.npz", *ON_QNN, "-o", "out.onnx", "--json", "--report", "page.html")
    result = outcome.json
    assert outcome.status == 0 and result["passed"] and result["remaining"] == [] and result["held_out"] == 8
    changes = {change["rule"]: change["nodes"] for change in result["changes"]}
    assert changes.keys() == {"write_out", "rescale", "expand_operand"}
    assert changes["write_out"] == ["make_word_a", "make_word_b"]
    assert changes["expand_operand"] == ["make_sum_a", "make_sum_b"]
    assert all(name.startswith("make_y") for name in changes["rescale"])
    assert all(change["exact"] for change in result["changes"])
    assert result["error_before"] > 0.2 and result["error"] < 0.02 and result["cpu_error"] < 1e-5
    assert "trying rescale" in outcome.err and "make_sum_b" in Path("page.html").read_text()
    assert digests("from") == before and Path("out.onnx.data").exists()
    Path("from/weights.bin").rename("kept.bin")  # The output has its own.
    faulty.assert_right_on_device("out.onnx", "qnn", every_kind().model, case.data)
    graph = onnx.load("out.onnx").graph
    shapes = {
        each.name: [size.dim_value for size in each.type.tensor_type.shape.dim]
        for each in (*graph.input, *graph.output)
    }
    assert shapes == {"x": [4, 16, 32], "y": [4, 16, 32]}


def test_the_table_names_each_change(cli):
    outcome = cli("repair", saved(faulty.embedding()), "data.npz", *ON_QNN, "-o", "out.onnx")
    assert outcome.status == 0
    for words in ("expand_operand  yes    make_sum", "x 4 x 16 x 32", "before", "after", "PASS: out.onnx"):
        assert words in outcome.out


@pytest.mark.parametrize("name", ["convolutions", "a harmless overflow", "another shape"])
def test_a_sound_model_gets_only_its_shape(name):
    cube = [node("Pow", "x three", "cube"), node("Tanh", "cube", "y")]
    model, data = {
        "convolutions": lambda: (convolutional(), images(16)),
        "a harmless overflow": lambda: faulty.case(cube, {"x": X * 100}, {"three": np.float32(3)}),
        "another shape": faulty.embedding,
    }[name]()
    result = repaired(model, data, batch_size=1 if name == "another shape" else BATCH)
    assert result and result.changes == [] and result.error == result.error_before
    assert list(onnx.load("out.onnx").graph.node) == list(model.graph.node)


@pytest.mark.parametrize("row", [0, 21, 35, 63])
def test_one_row_that_overflows_is_found_wherever_it_is(row):
    x = normal(64, 8, 32)
    x[row] *= 400
    model, data = faulty.squares(x=x)
    result = repaired(model, data)
    assert [change["rule"] for change in result.changes] == ["rescale"]
    faulty.assert_right_on_device("out.onnx", "qnn", model, data)


def test_a_held_out_batch_that_fails_is_no_longer_counted():
    x = normal(ROWS, 8, 32)
    x[5] *= 400
    assert repaired(*faulty.squares(x=x)).held_out == BATCH
    result = repaired(*faulty.squares(x=x[:8]))
    assert not result and result.remaining[0]["kind"] == "unconfirmed"


def test_scaling_leaves_headroom():
    model, data = faulty.squares()
    assert repaired(model, data)
    faulty.assert_right_on_device("out.onnx", "qnn", model, {"x": data["x"] * np.float32(1.9)})


def test_no_graph_is_compiled_twice(compiled):
    assert repaired(*every_kind())
    assert len(compiled) == len(set(compiled)) > 3


@pytest.mark.parametrize("command", ["eval", "diff"])
def test_nor_by_the_other_commands(cli, compiled, command):
    model, data = faulty.embedded_and_normalised()
    model.graph.output[0].type.tensor_type.ClearField("shape")
    np.savez("data.npz", **data)
    outcome = cli(command, save(model, Path("model.onnx")), "data.npz", *ON_QNN)
    assert outcome.status == 1 and "`onnxce repair`" in outcome.out + outcome.err
    assert len(compiled) == len(set(compiled))
    assert command == "diff" or sum(b"LayerNormalization" in graph and b"MatMul" in graph for graph in compiled) == 1


def test_a_refusal_lists_every_node_and_compiles_nothing(cli, compiled):
    nodes = [node("Sinh" if place % 2 else "Cosh", f"x{place or ''}", f"x{place + 1}") for place in range(12)]
    model, data = faulty.case([*nodes, node("MatMul", "x12 w", "y")], {"x": X[:, 0] / 1e3}, {"w": normal(32, 8)})
    model = saved(faulty.Case(model, data | {"label": np.zeros(ROWS, int)}))
    outcome = cli("eval", model, "data.npz", *ON_QNN)
    assert outcome.refused("`onnxce repair`", *(f"'make_x{place + 1}'" for place in range(12)))
    assert not any(b"Sinh" in graph for graph in compiled)


def test_what_cannot_be_mended_is_named_with_a_reproducer(cli):
    nodes = [node("Softsign", "x", "soft"), node("Tanh", "soft", "bent"), node("Hardmax", "bent", "y")]
    outcome = cli("repair", saved(faulty.case(nodes, {"x": X})), "data.npz", *ON_QNN, "-o", "out.onnx", "--json")
    (remaining,) = outcome.json["remaining"]
    assert outcome.status == 1 and not list(Path().glob("out.onnx*")) and outcome.json["output"] is None
    assert remaining["kind"] == "refused" and remaining["nodes"] == [{"node": "make_y", "op_type": "Hardmax"}]
    assert [each.op_type for each in onnx.load("out.reproducer/model.onnx").graph.node] == ["Hardmax"]
    again = cli("diff", "out.reproducer/model.onnx", "out.reproducer/test_data_set_0", "--provider", "qnn")
    assert again.refused("it leaves Hardmax")


def test_an_output_beyond_float16_is_refused(cli):
    model = saved(faulty.case([node("Mul", "x x", "square"), node("Neg", "square", "y")], {"x": X * 1000}))
    Path("out.onnx").write_text("an earlier one")
    outcome = cli("repair", model, "data.npz", *ON_QNN, "-o", "out.onnx", "--reproducer", "fault")
    assert outcome.status == 1 and Path("out.onnx").read_text() == "an earlier one"
    assert "out.onnx is from before this run" in outcome.err
    for words in ("an overflow of float16", "Mul 'make_square'", "rescale on Neg: off by", "FAIL"):
        assert words in outcome.out
    assert cli("diff", "fault/model.onnx", "fault/test_data_set_0", "--provider", "qnn").status == 1


def test_a_rule_that_changes_the_model_is_not_kept(monkeypatch):
    class Drop(Remedy):
        name = does = "drop"

        def match(self, node, model, target):
            return Match([node]) if node.op_type == "Softsign" else None

        def replace(self, match, model, op):
            return Replacement([op.Tanh(match.node.inputs[0])])

    monkeypatch.setattr(mending, "RULES", [Drop])
    result = repaired(*faulty.one("Softsign"))
    assert not result and "on the CPU it changes the outputs" in result.remaining[0]["tried"][-1]


@pytest.mark.parametrize("step", ["reading", "trying write_out", "searching", "confirming"])
def test_the_time_limit_ends_it(monkeypatch, step):
    lines = []
    monkeypatch.setattr(running.Clock, "seconds", property(lambda _: 99.0 * any(step in line for line in lines)))
    result = repaired(*every_kind(), time_limit=60, progress=lines.append)
    assert not result and not Path("out.onnx").exists() and result.kl is None
    assert f"the time limit of 60 s ran out while {step}" in result.remaining[-1]["cause"]
    assert (result.reproducer is not None) == step.startswith("trying")


def test_a_model_that_ends_in_a_softmax_is_judged_by_its_logits():
    model, data = faulty.embedding()
    model.graph.node.extend([node("Mul", "logits steep", "peaked"), node("Softmax", "peaked", "shares")])
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1), "steep"))
    model.graph.output[0].name = "shares"
    assert repaired(model, data).changes
    assert [each.name for each in onnx.load("out.onnx").graph.output] == ["shares"]


def test_a_shape_that_depends_on_values_is_not_folded():
    nodes = [node("Greater", "x zero", "above"), node("NonZero", "above", "places"), node("Size", "places", "count")]
    nodes += [node("Cast", "count", "factor", to=1), node("Mul", "x factor", "y")]
    result = repaired(*faulty.case(nodes, {"x": X}, {"zero": np.float32(0)}))
    assert not result and result.folded == []


def test_a_decoder_keeps_its_cache_as_empty_inputs():
    model = decoders.saved(Path("lm"), decoders.merged_decoder())
    ids = np.random.default_rng(0).integers(0, decoders.VOCABULARY, 200)
    np.save("ids.npy", ids)
    assert onnxce.repair(model, "ids.npy", "lm/out.onnx", "qnn", length=8)
    names = [
        [each.name for each in (*graph.input, *graph.output)]
        for graph in (onnx.load(each).graph for each in (model, "lm/out.onnx"))
    ]
    assert names[0] == names[1]
    want = onnxce.perplexity(model, ids, context=8).loss
    assert onnxce.perplexity("lm/out.onnx", ids, provider="qnn").loss == pytest.approx(want, rel=2e-3)


@pytest.mark.parametrize("header", ["sentence", "Reviews\nsentence", None])
def test_texts_need_no_labels_and_the_output_gets_its_files(cli, header):
    model = classifiers.encoder("hub/model.onnx", id2label=classifiers.id2label(classifiers.SPECIES))
    classifiers.save_word_tokenizer("hub")
    classifiers.write_lines("texts.csv", [header or "text", *(f"{text}, good" if header else text for text in TEXTS)])
    flags = ["--column", "sentence"] if header else []
    result = cli("repair", model, "texts.csv", *flags, *ON_QNN, "--length", 8, "-o", "out.onnx", "--json").json
    assert result["passed"] and result["shapes"]["input_ids"] == [4, 8] and "copied" in codes(result)
    classifiers.write_lines("labelled.csv", ["text,label", *(f"{text},{classifiers.SPECIES[1]}" for text in TEXTS)])
    on_device = cli("eval", "out.onnx", "labelled.csv", "--provider", "qnn", "--json").json
    assert on_device["loss"] == pytest.approx(cli("eval", model, "labelled.csv", "--json").json["loss"], rel=5e-3)


def test_another_models_files_are_neither_replaced_nor_adopted(cli):
    model = classifiers.encoder("hub/model.onnx")
    classifiers.save_word_tokenizer("hub")
    Path("config.json").write_text(theirs := json.dumps({"id2label": classifiers.id2label("xyz")}))
    outcome = cli("repair", model, classifiers.write_lines("texts.csv", ["text", *TEXTS]), *ON_QNN, "-o", "out.onnx")
    assert outcome.refused("config.json is not this model's") and Path("config.json").read_text() == theirs


def test_several_files_and_an_iterable_are_data(monkeypatch):
    model, data = faulty.embedding()
    for part in range(2):
        np.savez(f"part{part}.npz", x=data["x"][part::2])
    assert repaired(model, ["part0.npz", "part1.npz"]).held_out == 8
    assert repaired(model, ({"x": data["x"][start : start + BATCH]} for start in range(0, ROWS, BATCH))).held_out == 8
    monkeypatch.setattr(examples, "MAX_BYTES", data["x"].nbytes // 2)
    result = repaired(model, data)
    assert result.held_out == BATCH and "sampled" in codes(result)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-o", "out.onnx"], "name a device with --provider"),
        ([*ON_QNN, "-o", "model.onnx"], "the same file as the input"),
        ([*ON_QNN, "-o", "weights.bin"], "the same file as the input"),
        ([*ON_QNN, "-o", "data.npz"], "the same file as the input"),
        ([*ON_QNN, "-o", "out.onnx", "--reproducer", "out.onnx"], "both the model and the reproducer"),
        ([*ON_QNN, "-o", "no/out.onnx"], "there is no folder"),
        ([*ON_QNN, "-o", "out.onnx", "--time-limit", "0"], "time_limit must be positive"),
        ([*ON_QNN, "-o", "out.onnx", "--length", "8"], "the model takes no tokens"),
        (["--provider", "qnn", "--batch-size", ROWS, "-o", "out.onnx"], "needs at least 32"),
    ],
)
def test_bad_input(cli, flags, words):
    model = saved(faulty.embedding())
    before = digests(".")
    assert cli("repair", model, "data.npz", *flags).refused(words) and digests(".") == before


def test_copies_of_the_search_data_confirm_nothing():
    model, data = faulty.embedding()
    with pytest.raises(onnxce.InputError, match="the data has 4 different examples"):
        repaired(model, {"x": np.tile(data["x"][:BATCH], (4, 1, 1))})


def test_a_model_that_gives_nan_on_the_cpu_is_refused():
    with pytest.raises(onnxce.InputError, match="has NaN"):
        repaired(*faulty.one("Sqrt"))


def test_a_missing_value_that_gives_nan_is_named():
    model, data = faulty.one("Tanh")
    (values := data["x"].copy())[2].flat[0] = np.nan
    with pytest.raises(onnxce.InputError, match="NaN in x at row 2: a missing value"):
        repaired(model, {"x": values})


@pytest.mark.system
@pytest.mark.extended
def test_a_model_over_two_gigabytes():
    rows, (model, _) = 2**23 + 2**20, faulty.squares()
    model.graph.node.insert(0, node("Gather", "table ids", "x"))
    model.graph.input[0].CopyFrom(tensor("ids", "i8", ["batch", 8]))
    table = onnx.TensorProto(name="table", data_type=onnx.TensorProto.FLOAT, dims=[2 * rows, 32], raw_data=b"")
    set_external_data(table, "table.bin", 0, rows * 256)
    table.ClearField("raw_data")
    model.graph.initializer.append(table)
    Path("model.onnx").write_bytes(model.SerializeToString())
    with open("table.bin", "wb") as file:
        file.seek(rows * 256 - 8 * 128)
        file.write(normal(8, 32, scale=1000).tobytes())
    data = {"ids": 2 * rows - 1 - faulty.IDS}
    result = onnxce.repair("model.onnx", data, "out.onnx", "qnn", batch_size=BATCH)
    assert [change["rule"] for change in result.changes] == ["rescale"] and result, result.remaining
    first = {"ids": data["ids"][:BATCH]}
    np.testing.assert_allclose(faulty.on_cpu("out.onnx", first), faulty.on_cpu("model.onnx", first), rtol=1e-5)
    Path("out.onnx.data").unlink()


def test_integers_that_float16_would_round_are_left_alone():
    nodes = [node("Neg", "ids", "back"), node("Gather", "table back", "y")]
    result = repaired(*faulty.case(nodes, {"ids": faulty.IDS + 3001}, {"table": normal(4000, 4)}))
    assert not result and result.remaining[0]["kind"] == "refused"


def test_a_loss_that_onnx_runtime_expands_is_found_and_still_evaluated():
    nodes = [node("Mul", "x gain", "logits"), node("SoftmaxCrossEntropyLoss", "logits labels", "loss")]
    inputs = [tensor("x", "f4", ["n", 32]), tensor("labels", "i8", ["n"])]
    model = build(nodes, inputs, [tensor("loss", "f4", [])], {"gain": np.float32(100)})
    data = {"x": X[:, 0], "labels": np.arange(ROWS)}
    assert repaired(model, data)
    want = onnxce.evaluate(model, data, check=False).loss
    assert onnxce.evaluate("out.onnx", data, provider="qnn").loss == pytest.approx(want, rel=1e-3)


def test_a_named_tokenizer_goes_with_the_output_and_is_never_replaced(cli):
    model = classifiers.encoder("hub/model.onnx")
    Path("mine").mkdir()
    classifiers.save_word_tokenizer("mine")
    job = "repair", model, classifiers.write_lines("texts.csv", ["text", *TEXTS]), *ON_QNN, "--tokenizer", "mine"
    assert cli(*job, "-o", "mine/tokenizer.json").refused("the same file as the input")
    assert cli(*job, "-o", "hub/config.json").refused("cannot be named config.json")
    assert cli(*job, "-o", "hub/out.onnx").status == 0
    assert Path("hub/tokenizer.json").read_bytes() == Path("mine/tokenizer.json").read_bytes()
    Path("hub/tokenizer.json").write_text("{}")
    assert cli(*job, "-o", "hub/out.onnx").refused("tokenizer.json is not this model's")


def test_a_mask_is_tried_although_the_data_has_no_padding():
    nodes = [node("Gather", "table input_ids", "word"), node("Cast", "attention_mask", "kept", to=1)]
    nodes += [node("Sub", "one kept", "hidden"), node("Mul", "hidden low", "bias"), node("Add", "word bias", "sum")]
    weights = faulty.of_norm("f4") | {"table": normal(8), "one": np.float32(1), "low": np.float32(-3000)}
    data = {"input_ids": faulty.IDS, "attention_mask": np.ones((ROWS, 8), int)}
    model, _ = faulty.case([*nodes, *faulty.norm("sum", "y")], data, weights)
    assert repaired(model, data).changes
    faulty.assert_right_on_device("out.onnx", "qnn", model, data | {"attention_mask": faulty.IDS % 2})
