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


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize(("axis", "shape"), [(-1, (2048, 5)), (-1, (67, 301)), (1, (2, 7, 31, 30))])
def test_hard_inputs(axis, shape, dtype):
    assert_verifies(Loss(axis=axis, reduction="none"), shape, dtype=dtype, target=SMALL_TILES)


@pytest.mark.parametrize("classes", [5, 301])
def test_one_extreme_row_among_ordinary_ones(classes):
    """The first row promises the unshifted path, which must then notice for itself that it cannot be trusted."""
    loss = Loss(reduction="none")
    session = onnxce.Session(onnxce.export(loss, ("batch", classes), target=SMALL_TILES))
    for offset in [*range(-120, 121, 5), 87.5, 88.5, -1e4]:
        for spoil in (None, np.nan, -np.inf, 95.0):
            inputs = random_inputs(loss, (12000 // classes + 1, classes))
            inputs["input"][-2] += offset
            inputs["label"][-2] = 0
            if spoil is not None:
                inputs["input"][-2, 1] = spoil
            assert_close(session.run(**inputs)["loss"], onnxce.reference(loss, **inputs, outputs=["loss"])["loss"])


def test_one_graph_takes_empty_small_and_large_batches():
    session = onnxce.Session(onnxce.export(Loss(), ("batch", "time", 50), target=SMALL_TILES))
    for shape in [(0, 3, 50), (1, 1, 50), (16, 32, 50), (1, 1009, 50), (2, 0, 50)]:
        inputs = random_inputs(Loss(), shape)
        assert_close(session.run(**inputs)["loss"], onnxce.reference(Loss(), **inputs)["loss"])


@pytest.mark.parametrize("classes", [50257, 50261])
def test_peaked_vocabularies_with_the_real_tile_size(classes):
    logits = np.zeros((64, classes), np.float32)
    logits[:, 0] = np.linspace(12, 24, 64)
    inputs = {"input": logits, "label": np.zeros(64, int)}
    assert_matches_reference(Loss(reduction="none"), inputs, ["loss"], ("batch", classes), target="cpu")
