"""Every lowering against the reference: the table of configurations, the edges, and seeded random ones."""

from dataclasses import replace
from itertools import product

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxce
from onnxce import Loss
from onnxce.loss import OUTPUTS, REDUCTIONS
from tests.support import (
    assert_close,
    assert_matches_reference,
    assert_verifies,
    lowerings_for,
    random_inputs,
)

NEWEST_OPSET = min(onnxce.load_target("cpu").opsets[1], onnx.defs.onnx_opset_version())

LOWERINGS = ["sce", "nll", "primitive"]


def check_everywhere(loss, shape, dtype="float32", label_dtype="int64", change=None, **options):
    inputs = random_inputs(loss, shape, dtype, label_dtype)
    if change:
        change(inputs)
    for lowering in lowerings_for(loss, onnxce.load_target(options.get("target", "onnx")).opset):
        assert_matches_reference(loss, inputs, lowering=lowering, **options)


def with_weights(loss, shape):
    built_in = np.linspace(0.5, 2, shape[loss.axis])
    return [replace(loss, weight=weight) for weight in (None, built_in, "input")]


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    ("options", "shape"),
    [
        *product([{"ignore_index": -100}, {"ignore_index": 0}], [(2, 4), (100, 200), (2, 2, 2, 3)]),
        *product([{"soft_label": True}], [(4, 3), (3, 2, 2, 5)]),
        *product([{"input_kind": "log_probs", "axis": 1}], [(10, 10), (2, 3, 5, 5), (5, 3, 5, 5), (5, 3, 5, 5, 5)]),
    ],
)
def test_cross_entropy_and_nll_loss(options, shape, reduction):
    for loss in with_weights(Loss(reduction=reduction, **options), shape):
        check_everywhere(loss, shape)


@pytest.mark.parametrize("dtype", ["float64", "float16"])
@pytest.mark.parametrize("kind", ["logits", "probs"])
@pytest.mark.parametrize("shape", [(41, 37), (13, 8), (3, 5, 7, 11), (3, 5, 7, 1)])
def test_softmax_with_cross_entropy(shape, kind, dtype):
    for axis in range(len(shape)):
        loss = Loss(kind, axis, keepdims=True, reduction="none")
        check_everywhere(replace(loss, soft_label=True), shape, dtype)
        # Between them, the axes meet every ignore_index from -1 to 5.
        for ignore_index in range(axis - 1, 6, len(shape)):
            check_everywhere(replace(loss, ignore_index=ignore_index), shape, dtype)


@pytest.mark.parametrize("dtype", ["float64", "float16"])
@pytest.mark.parametrize("axis", range(4))
def test_logits_at_the_boundaries(axis, dtype):
    def one_slice_low(inputs):
        inputs["input"].fill(1000)
        inputs["input"][:, :, 0, :] = -1000

    for change in (lambda inputs: inputs["input"].fill(-500), one_slice_low):
        check_everywhere(Loss(axis=axis, keepdims=True, reduction="none"), (3, 5, 7, 11), dtype, change=change)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("shape", [(30, 10), (5, 37), (10, 2, 4, 10), (4, 3, 37), (4, 3, 2, 17)])
def test_probabilities(shape, dtype):
    def one_hot(inputs):
        inputs["label"] = (inputs["label"] == inputs["label"].max(-1, keepdims=True)).astype(dtype)

    for keepdims in (False, True):
        check_everywhere(Loss("probs", keepdims=keepdims, ignore_index=3, reduction="none"), shape, dtype)
    for change in (None, one_hot):
        check_everywhere(Loss("probs", soft_label=True, reduction="none"), shape, dtype, change=change)


@pytest.mark.parametrize("shape", [(3, 7), (30, 70), (3, 5, 7), (3, 5, 6, 7)])
@pytest.mark.parametrize(("dtype", "label_dtype"), [("float32", "int64"), ("float32", "int32"), ("float16", "int32")])
def test_the_ipu_cases(shape, dtype, label_dtype):
    hard, soft = Loss("probs", ignore_index=1, reduction="none"), Loss("probs", soft_label=True, reduction="none")
    for target in ["onnx", "ipu"] if label_dtype == "int32" else ["onnx"]:
        for each in (hard, soft):
            check_everywhere(each, shape, dtype, label_dtype, target=target)


@st.composite
def configurations(draw):
    shape = draw(st.lists(st.integers(1, 4), min_size=2, max_size=5))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    shape[axis] = draw(st.sampled_from([1, 2, 7, 130, 1031]))
    soft_label = draw(st.sampled_from([False, False, True]))
    loss = Loss(
        input_kind=draw(st.sampled_from(["logits", "logits", "probs", "log_probs"])),
        axis=axis,
        soft_label=soft_label,
        keepdims=draw(st.booleans()),
        weight=draw(st.sampled_from([None, "input", tuple(np.arange(shape[axis]) % 3 * 0.75)])),
        ignore_index=-100 if soft_label else draw(st.sampled_from([-100, -1, 0, 255])),
        label_smoothing=draw(st.sampled_from([0, 0, 0.1, 1])),
        reduction=draw(st.sampled_from(REDUCTIONS)),
        convention=draw(st.sampled_from(["paddle", "torch"])),
    )
    symbolic = [f"d{index}" if draw(st.booleans()) else size for index, size in enumerate(shape)]
    outputs = draw(st.lists(st.sampled_from(OUTPUTS), min_size=1, unique=True))
    return loss, tuple(shape), tuple(symbolic), outputs


def assert_well_formed(model):
    onnx.checker.check_model(model, full_check=True)
    needed = {name for node in model.graph.node for name in node.input} | {value.name for value in model.graph.output}
    if not any(attribute.HasField("g") for node in model.graph.node for attribute in node.attribute):
        assert all(needed & set(node.output) for node in model.graph.node)
        assert all(constant.name in needed for constant in model.graph.initializer)
    assert all(value.type.tensor_type.HasField("shape") for value in (*model.graph.input, *model.graph.output))


@settings(max_examples=150)
@given(
    configurations(),
    st.sampled_from(["float16", "bfloat16", "float32", "float64"]),
    st.sampled_from(["int32", "int64"]),
    st.sampled_from([11, 12, 13, 17, 18, 21, 24, NEWEST_OPSET]),
)
def test_random_configurations(configuration, dtype, label_dtype, opset):
    loss, shape, symbolic, outputs = configuration
    opset = max(opset, 13) if dtype == "bfloat16" else opset
    inputs = random_inputs(loss, shape, dtype, label_dtype)
    for lowering in lowerings_for(loss, opset):
        assert_well_formed(assert_matches_reference(loss, inputs, outputs, symbolic, lowering=lowering, opset=opset))


@settings(max_examples=100)
@given(configurations(), st.sampled_from(["qnn", "webgpu", "openvino", "ipu", "cuda", "tensorrt", "portable"]))
def test_random_configurations_for_accelerators_on_the_cpu(configuration, target):
    loss, shape, symbolic, outputs = configuration
    declared = list(shape if onnxce.load_target(target).static_shapes else symbolic)
    declared[loss.axis] = shape[loss.axis]
    inputs = random_inputs(loss, shape, label_dtype="int32")
    if onnxce.load_target(target).has("unused_inputs"):  # The loss is what uses every input.
        outputs = list(dict.fromkeys([*outputs, "loss"]))
    assert_well_formed(assert_matches_reference(loss, inputs, outputs, declared, target=target))


@pytest.mark.parametrize("opset", range(11, NEWEST_OPSET + 1))
def test_every_opset(opset):
    check = Loss(axis=1, weight="input", label_smoothing=0.1)
    for lowering in lowerings_for(check, opset):
        model = assert_matches_reference(check, random_inputs(check, (2, 3, 4)), lowering=lowering, opset=opset)
        assert model.opset_import[0].version == opset


@pytest.mark.parametrize("lowering", LOWERINGS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    "loss",
    [
        Loss(),
        Loss(weight=[1, 0, 3, 2], reduction="none"),
        Loss(weight="input", label_smoothing=0.1, convention="torch"),
    ],
)
def test_hard_inputs(loss, dtype, lowering):
    assert_verifies(loss, (7, 4), dtype=dtype, lowering=lowering, outputs=OUTPUTS)


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_peaked_logits_over_a_vocabulary_in_float32(lowering):
    logits = np.zeros((32, 50257), np.float32)
    logits[:, 0] = np.linspace(12, 22, 32)
    assert_matches_reference(Loss(reduction="none"), {"input": logits, "label": np.zeros(32, int)}, lowering=lowering)


@pytest.mark.parametrize("lowering", LOWERINGS)
class TestEdges:
    def run(self, lowering, input, label, loss=None, dtype="float32"):
        model = onnxce.export(loss or Loss(), ("batch", 3), dtype, "int64", lowering=lowering, outputs=OUTPUTS)
        inputs = {"input": np.array(input, dtype).reshape(-1, 3), "label": np.array(label, np.int64)}
        return onnxce.Session(model).run_unchecked(inputs)

    @pytest.mark.parametrize("ignore_index", [-100, -1, 1, 255, 2**40])
    def test_an_ignored_row_counts_for_nothing_even_with_nan(self, lowering, ignore_index):
        got = self.run(lowering, [[0, 0, 0], [np.nan] * 3], [0, ignore_index], Loss(ignore_index=ignore_index))
        assert_close(got["loss"], np.log(3))
        assert got["total_weight"] == 1 and not got["grad"][1].any()

    @pytest.mark.parametrize(("input", "label"), [([[1, 2, 3]], [-100]), ([], [])])
    def test_a_mean_of_nothing_is_zero(self, lowering, input, label):
        got = self.run(lowering, input, label)
        assert got["loss"] == 0 and got["total_weight"] == 0 and not got["grad"].any()

    def test_masked_classes_and_impossible_targets(self, lowering):
        got = self.run(lowering, [[0, -np.inf, 0]] * 2 + [[1000, -1000, 0]], [0, 1, 1], Loss(reduction="none"))
        assert_close(got["loss"], np.array([np.log(2), np.inf, 2000]))

    @pytest.mark.parametrize("label", [-1, 3, 2**32])
    @pytest.mark.parametrize("loss", [Loss(), Loss(weight=[0, 0, 0]), Loss(reduction="sum", label_smoothing=1)])
    def test_an_invalid_label_never_gives_a_number(self, lowering, label, loss):
        assert np.isnan(self.run(lowering, np.zeros((2, 3)), [0, label], loss)["loss"])

    @pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
    def test_reduced_outputs_of_half_inputs_are_float32(self, lowering, dtype):
        types = {name: array.dtype.name for name, array in self.run(lowering, [1, 2, 3], [0], dtype=dtype).items()}
        assert types == dict.fromkeys(OUTPUTS, dtype) | {"loss": "float32", "total_weight": "float32"}


@pytest.mark.parametrize(
    ("lowering", "target", "batch"),
    [
        *((name, "onnx", "batch") for name in LOWERINGS),
        ("auto", "onnx", 20_000_000),
        ("auto", "cpu", "batch"),
    ],
)
def test_a_float32_mean_over_twenty_million_rows(lowering, target, batch):
    rows = 20_000_000
    model = onnxce.export(Loss(), (batch, 2), "float32", "int32", target, lowering, outputs=["loss", "total_weight"])
    got = onnxce.Session(model).run(input=np.zeros((rows, 2), np.float32), label=np.zeros(rows, np.int32))
    assert_close(got["loss"], np.log(2))
    assert_close(got["total_weight"], rows)


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_a_float16_sum_does_not_overflow(lowering):
    session = onnxce.Session(onnxce.export(Loss(reduction="sum"), (8192, 4096), "float16", lowering=lowering))
    got = session.run(input=np.zeros((8192, 4096), np.float16), label=np.zeros(8192, np.int32))
    assert round(float(got["loss"])) == 68139
