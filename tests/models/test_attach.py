import numpy as np
import onnx
import pytest
from onnx.external_data_helper import set_external_data

import onnxce
from benchmarks.measure import run_process
from onnxce import Loss
from tests.support import DIGITS, assert_close, lowerings_for
from tests.tiny_models import VOCABULARY, build, classifier, identity, language_model, node, save, tensor

X = np.random.default_rng(1).normal(size=(4, 6)).astype("f4")
LABEL = np.array([0, 4, -100, 2])


def head_of(model):
    return {entry.key: entry.value for entry in model.metadata_props}["onnxce.head"]


def token_inputs(batch=3, length=100):
    ids = np.random.default_rng(2).integers(0, VOCABULARY, (batch, length))
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.tile(np.arange(length), (batch, 1)),
    }


@pytest.mark.parametrize("opset", [11, 12, 13, 18, 21])
def test_the_model_keeps_its_opset_signature_and_metadata(opset):
    model, loss = classifier(opset=opset), Loss(weight="input", label_smoothing=0.1)
    onnx.helper.set_model_props(model, {"author": "me"})
    before = model.SerializeToString()
    for lowering in lowerings_for(loss, opset):
        attached = onnxce.attach(model, loss, lowering=lowering, outputs=["loss", "grad"])
        onnx.checker.check_model(attached, full_check=True)
        assert attached.opset_import == model.opset_import and model.metadata_props[0] in attached.metadata_props
        weight = np.arange(1, 6, dtype="f4")
        got = onnxce.Session(attached).run(x=X, label=LABEL, weight=weight)
        assert list(got) == ["scores", "loss", "grad"]
        want = onnxce.reference(loss, got["scores"], LABEL, weight)
        assert_close(got["loss"], want["loss"])
        assert_close(got["grad"], want["grad"])
    assert model.SerializeToString() == before


@pytest.mark.parametrize("inner", ["loss", "label", "loss/labels/safe"])
def test_inner_names_do_not_get_in_the_way(inner):
    got = onnxce.Session(onnxce.attach(classifier(inner=inner))).run(x=X, label=LABEL)
    assert_close(got["loss"], onnxce.reference(Loss(), got["scores"], LABEL)["loss"])


def test_the_logits_are_found_or_listed():
    model = classifier()
    model.graph.output.append(tensor("hidden", "f4", ["batch", 6]))
    with pytest.raises(ValueError, match=r"--logits.*scores.*hidden"):
        onnxce.attach(model)
    with pytest.raises(ValueError, match="label 5"):
        onnxce.Session(onnxce.attach(model, logits="scores")).run(x=X, label=LABEL * 0 + 5)


@pytest.mark.parametrize("options", [{}, {"loss": Loss("probs")}, {"logits": "raw"}, {"loss_only": True}])
def test_there_is_no_second_softmax(options):
    either = onnxce.attach(classifier(softmax=True), **options), onnxce.attach(classifier())
    assert_close(*(onnxce.Session(each).run(x=X, label=LABEL)["loss"] for each in either))


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (classifier(opset=10), {}, "opset 10"),
        (classifier(), {"target": "qnn"}, "--dim batch="),
        (classifier(), {"dims": {"n": 3}}, "no dimension 'n'"),
        (classifier(), {"shift": True}, "position"),
        (onnxce.export(Loss()), {}, "already"),
    ],
)
def test_refusals(model, options, words):
    with pytest.raises(ValueError, match=words):
        onnxce.attach(model, **options)


@pytest.mark.parametrize("target", ["qnn", "ipu", "portable", "webgpu", "cpu"])
def test_any_target(target):
    data = np.load(DIGITS / "test.npz")
    attached = onnxce.attach(DIGITS / "model.onnx", target=target, dims={"batch": 360}, label_dtype="int32")
    got = onnxce.Session(attached).run(**data)
    assert_close(got["loss"], onnxce.reference(Loss(), got["logits"], data["label"])["loss"])


def test_a_symbolic_class_count():
    attached = onnxce.attach(identity(["n", "classes"]), Loss(weight=[1, 2, 3, 4, 5, 6]))
    assert_close(
        onnxce.Session(attached).run(x=X, label=LABEL)["loss"],
        onnxce.reference(Loss(weight=range(1, 7)), X, LABEL)["loss"],
    )


@pytest.mark.parametrize(
    ("head", "path"),
    [
        *(
            (head, "fused")
            for head in ("matmul", "bias", "tied", "int8", "tied int8", "shared scale", "float16", "nbits")
        ),
        ("dynamic", "quantised per batch"),
        ("capped", "does not end in a linear layer"),
    ],
)
@pytest.mark.parametrize(
    "loss", [Loss(reduction="none"), Loss(label_smoothing=0.1, weight=np.linspace(1, 2, VOCABULARY))]
)
def test_a_shifted_loss_fused_or_not(head, path, loss, monkeypatch):
    monkeypatch.setattr("onnxce.exporters.schedule.plan._HEAD_TILE_ELEMENTS", 0)  # Tiles of 128 rows.
    model, inputs = language_model(head), token_inputs()
    label = np.where(np.arange(100) % 7 == 0, -100, inputs["input_ids"])
    want = onnxce.reference(loss, onnxce.Session(model).run(**inputs)["logits"][:, :-1], label[:, 1:])["loss"]
    for fuse in (True, False):
        attached = onnxce.attach(model, loss, shift=True, loss_only=True, fuse=fuse)
        onnx.checker.check_model(attached, full_check=True)
        fused = fuse and path == "fused"
        assert (path if fuse else "turned off") in head_of(attached)
        assert ("logits" in {name for each in attached.graph.node for name in each.output}) != fused
        got = onnxce.Session(attached).run(**inputs, label=label)
        assert list(got) == ["loss"]
        assert_close(got["loss"], want, "float16" if head == "float16" else "float32")


def test_a_fused_loss_keeps_the_edge_cases():
    session = onnxce.Session(onnxce.attach(classifier(opset=11), loss_only=True))
    assert session.run(x=X, label=LABEL * 0 - 100)["loss"] == 0
    assert session.run(x=X[:0], label=LABEL[:0])["loss"] == 0
    assert np.isfinite(session.run(x=np.where(LABEL[:, None] < 0, np.nan, X), label=LABEL)["loss"])
    assert np.isnan(session.run_unchecked({"x": X, "label": LABEL - 1})["loss"])
    with pytest.raises(onnxce.ProviderError):
        session.run_unchecked({"x": X, "label": LABEL[:2]})


def test_a_target_without_control_flow_says_so(cli):
    outcome = cli("attach", DIGITS / "model.onnx", "-o", "out.onnx", "--loss-only", "--provider", "webgpu")
    assert "plain: target 'webgpu' has no control flow" in outcome.out


def test_external_weights_follow_the_model_to_another_folder(cli, tmp_path):
    want = onnxce.Session(onnxce.attach(classifier())).run(x=X, label=LABEL)["loss"]
    source = save(classifier(), tmp_path / "source" / "model.onnx", external=True)
    before = {file: file.read_bytes() for file in source.parent.iterdir()}
    assert onnxce.Session(onnxce.attach(source)).run(x=X, label=LABEL)["loss"] == want
    assert cli("attach", source, "-o", "out.onnx").status == 0
    assert cli("attach", source, "-o", source.with_name("weights.bin")).refused("same file")
    assert before == {file: file.read_bytes() for file in source.parent.iterdir()}
    source.parent.rename(tmp_path / "gone")
    assert onnxce.Session("out.onnx").run(x=X, label=LABEL)["loss"] == want


def test_a_model_in_a_download_cache(tmp_path):
    blobs = save(classifier(), tmp_path / "blobs" / "model.onnx", external=True).parent
    (tmp_path / "snapshot").mkdir()
    for number, file in enumerate(list(blobs.iterdir())):
        (tmp_path / "snapshot" / file.name).symlink_to(file.rename(blobs / str(number)))
    assert onnxce.evaluate(tmp_path / "snapshot" / "model.onnx", {"x": X, "label": LABEL}).count == 3


@pytest.mark.system
def test_a_model_over_two_gigabytes_is_never_loaded(tmp_path):
    rows = 2**23 + 2**20
    model = build(
        [node("Gather", "table ids", "logits")],
        [tensor("ids", "i8", ["n"])],
        [tensor("logits", "f4", ["n", 64])],
        {},
    )
    table = onnx.TensorProto(name="table", data_type=onnx.TensorProto.FLOAT, dims=[rows, 64], raw_data=b"")
    set_external_data(table, "table.bin", 0, rows * 256)
    table.ClearField("raw_data")
    model.graph.initializer.append(table)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "table.bin").open("wb") as file:
        file.seek((rows - 1) * 256)
        file.write(np.arange(64, dtype="f4").tobytes())
    output = tmp_path / "other" / "out.onnx"
    output.parent.mkdir()
    assert run_process("-m", "onnxce", "attach", tmp_path / "model.onnx", "-o", output, "--json").peak_mib < 500
    got = onnxce.Session(output).run(ids=np.array([rows - 1]), label=np.array([63]))
    output.with_name("out.onnx.data").unlink()
    assert_close(got["loss"], -np.log(1 - np.exp(-1)))


@pytest.mark.parametrize("batch", [-1, "?", "2*(height//2)"])
def test_dimensions_as_exporters_write_them(batch):
    got = onnxce.Session(onnxce.attach(classifier(batch))).run(x=X, label=LABEL)
    assert_close(onnxce.evaluate(classifier(batch), {"x": X, "label": LABEL}).loss, got["loss"])


@pytest.mark.parametrize(("given", "declared"), [("batch", 1), (4, "batch"), ("batch", "rows"), (None, 1)])
def test_fusing_a_lone_product_leaves_the_input_as_declared(given, declared):
    weights = {"w": np.random.default_rng(0).normal(size=(6, 5)).astype("f4")}
    inputs, outputs = [tensor("x", "f4", [given, 6])], [tensor("logits", "f4", [declared, 5])]
    attached = onnxce.attach(build([node("MatMul", "x w", "logits")], inputs, outputs, weights), loss_only=True)
    assert head_of(attached) == "fused" and attached.graph.input[0] == inputs[0]
    want = onnxce.reference(Loss(), X @ weights["w"], LABEL)["loss"]
    assert_close(onnxce.Session(attached).run(x=X, label=LABEL)["loss"], want)
