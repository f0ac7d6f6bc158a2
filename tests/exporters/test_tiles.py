"""The cpu target's tiles, made small so that small inputs take every path."""

import numpy as np
import onnx
import pytest

import onnxce
from onnxce import Loss
from tests.support import assert_close, assert_matches_reference, assert_verifies, random_inputs

SMALL_TILES = onnxce.load_target("cpu").model_copy(update={"name": "small tiles", "tile_bytes": 8192})
ROW_OUTPUTS = ["loss", "total_weight"]
LOSSES = [
    Loss(reduction="none"),
    Loss(weight="input", label_smoothing=0.1, convention="torch"),
    Loss(soft_label=True, keepdims=True, reduction="none"),
    Loss(axis=1, ignore_index=0, reduction="none"),
    Loss("probs", axis=0, soft_label=True, reduction="sum"),
]


@pytest.mark.parametrize("shape", [(2048, 5), (2053, 5), (64, 300), (67, 301), (3, 7, 31, 300), (5, 4, 997)])
@pytest.mark.parametrize("loss", LOSSES)
def test_round_and_prime_row_counts(loss, shape):
    symbolic = [size if axis == loss.class_axis(shape) else f"d{axis}" for axis, size in enumerate(shape)]
    inputs = random_inputs(loss, shape)
    for declared, opset in ((shape, 11), (symbolic, 18)):
        model = assert_matches_reference(loss, inputs, ROW_OUTPUTS, declared, target=SMALL_TILES, opset=opset)
        onnx.checker.check_model(model, full_check=True)
        assert {"If", "Loop", "Scan"} & {node.op_type for node in model.graph.node}


@pytest.mark.parametrize(
    ("dtype", "reduction"),
    [("float16", "sum"), ("bfloat16", "none"), ("float32", "none"), ("float32", "mean"), ("float64", "none")],
)
@pytest.mark.parametrize(("axis", "shape"), [(-1, (2048, 5)), (-1, (67, 301)), (1, (2, 7, 31, 30))])
def test_hard_inputs(axis, shape, dtype, reduction):
    assert_verifies(Loss(axis=axis, reduction=reduction), shape, dtype=dtype, target=SMALL_TILES)


def with_its_verdict(loss, shape, **options):
    """The graph, with one more output that says whether it trusted the quick way."""
    model = onnxce.export(loss, shape, target=SMALL_TILES, **options)
    model.graph.output.append(onnx.helper.make_tensor_value_info("quick/sound", onnx.TensorProto.BOOL, []))
    return onnxce.Session(model)


@pytest.mark.parametrize(
    "shape", [(2048, 5), (2053, 5), (37, 1536), (16, 3466), (7, 2053), (5, 7, 31, 30), (3, 200, 31)], ids=str
)
@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"weight": "input", "ignore_index": 2}], ids=str)
def test_the_quick_way_is_taken_at_any_offset_and_with_masked_classes(shape, options):
    loss = Loss(axis=1, **options)
    for declared in (shape, ("batch", shape[1], *[f"d{axis}" for axis in range(2, len(shape))])):
        session, inputs = with_its_verdict(loss, declared), random_inputs(loss, shape)
        inputs["label"][inputs["label"] == 0] = 1
        offsets = np.random.default_rng(0).uniform(-250, -30, (shape[0], 1, *shape[2:])).astype("f4")
        masked = np.where(np.arange(shape[1]) == 0, -np.inf, 0).reshape(-1, *[1] * (len(shape) - 2)).astype("f4")
        masked[1] = 0
        for change in (0, offsets, masked) if loss.ignore_index < 0 else (0, offsets):
            changed = inputs | {"input": inputs["input"] + change}
            got = session.run(**changed)
            assert_close(got["loss"], onnxce.reference(loss, **changed)["loss"])
            assert got["quick/sound"] or (change is masked and (inputs["label"] < 0).any())


@pytest.mark.parametrize("classes", [5, 301, 2053])
def test_one_extreme_row_among_ordinary_ones(classes):
    """The quick way must notice for itself that it cannot be trusted."""
    loss = Loss(reduction="none")
    session = onnxce.Session(onnxce.export(loss, ("batch", classes), target=SMALL_TILES))
    for offset in [*range(-120, 121, 10), 39.5, -39.5, 87.5, 88.5, -1e4]:
        for place, spoil in [
            (1, None),
            (1, np.nan),
            (1, -np.inf),
            (1, 95.0),
            (0, -np.inf),
            (0, offset - 70),
            (0, np.nan),
        ]:
            inputs = random_inputs(loss, (12000 // classes + 1, classes))
            inputs["input"][-2] += offset
            inputs["label"][-2] = 2
            if spoil is not None:
                inputs["input"][-2, place] = spoil
            assert_close(session.run(**inputs)["loss"], onnxce.reference(loss, **inputs, outputs=["loss"])["loss"])


def test_bfloat16_before_scan_took_it():
    assert_verifies(Loss(), (2048, 5), dtype="bfloat16", opset=13, target=SMALL_TILES)


def test_more_labels_than_rows_give_no_number():
    session = onnxce.Session(onnxce.export(Loss(), ("batch", 5), target=SMALL_TILES))
    with pytest.raises(onnxce.ProviderError):
        session.run_unchecked({"input": np.zeros((2053, 5), "f4"), "label": np.zeros(2054, int)})


def test_one_graph_takes_empty_small_and_large_batches():
    session = onnxce.Session(onnxce.export(Loss(), ("batch", "time", 50), target=SMALL_TILES))
    for shape in [(0, 3, 50), (1, 1, 50), (16, 32, 50), (1, 1009, 50), (2, 0, 50)]:
        inputs = random_inputs(Loss(), shape)
        assert_close(session.run(**inputs)["loss"], onnxce.reference(Loss(), **inputs)["loss"])


@pytest.mark.parametrize("classes", [50257, 50261, 2039 * 29])
def test_peaked_vocabularies_with_the_real_tile_size(classes):
    logits = np.zeros((64, classes), np.float32)
    logits[:, 0] = np.linspace(12, 24, 64)
    inputs = {"input": logits, "label": np.zeros(64, int)}
    assert_matches_reference(Loss(reduction="none"), inputs, ["loss"], ("batch", classes), target="cpu")
