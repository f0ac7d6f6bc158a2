"""Each rule of `repair`, on a device that has the fault."""

import numpy as np
import pytest

import onnxce
from tests.repairing import faulty
from tests.repairing.faulty import BATCH, MICROSOFT, ROWS, X, chain, normal, one, through_integers
from tests.support import require
from tests.tiny_models import node

pytestmark = pytest.mark.providers

EVERY_FLAG = np.stack(np.indices((BATCH, 1, 1, 8))[[0, 3]], -1)
BIAS = {"bias": normal(32)}
LARGE = abs(normal(ROWS, 3, 32, 32, scale=1000, dtype="f2"))
CASES = {
    "qnn-mask as GatherND": (
        "plain_gather",
        lambda: through_integers(node("GatherND", "flags at", "found"), at=EVERY_FLAG),
    ),
    "qnn-GatherND": ("plain_gather", lambda: through_integers(node("GatherND", "flags at", "found"), at=-EVERY_FLAG)),
    "qnn-blocked weights": ("fold_constant", faulty.blocked_weights),
    "qnn-windows": ("fewer_axes", lambda: faulty.windows([0, 1, 3, 2, 4, 5])),
    "qnn-patches": ("fewer_axes", lambda: faulty.windows([0, 5, 3, 1, 4, 2])),
    "qnn-equal flags": (
        "booleans_as_integers",
        lambda: through_integers(node("Equal", "flags even", "found"), even=np.arange(8) % 2 == 0),
    ),
    "qnn-int64 Neg": ("integers_as_floats", lambda: through_integers(node("Neg", "ids", "found"))),
    "qnn-Erf": ("approximate_erf", lambda: one("Erf")),
    "qnn-Softsign": ("write_out", lambda: one("Softsign")),
    "qnn-Celu": ("write_out", lambda: one("Celu", alpha=2.0)),
    "qnn-ReduceL1": ("write_out", lambda: one("ReduceL1", axes=[2], opset=17)),
    "qnn-Trilu": ("write_out", lambda: one("Trilu", "x k", {"k": np.int64(2)}, upper=0)),
    "qnn-Softplus": ("write_out", lambda: one("Softplus", x=X * 30)),
    "qnn-FastGelu": ("write_out", lambda: one("FastGelu", "x bias", BIAS, **MICROSOFT)),
    "qnn-BiasGelu": ("write_out", lambda: one("BiasGelu", "x bias", BIAS, **MICROSOFT)),
    "qnn-SkipLayerNormalization": (
        "write_out",
        lambda: faulty.skip_norm("SkipLayerNormalization", "x other gain shift bias"),
    ),
    "qnn-skip RMS norm": (
        "write_out",
        lambda: faulty.skip_norm("SkipSimplifiedLayerNormalization", "x other gain bias"),
    ),
    "qnn-rotary": ("write_out", lambda: faulty.rotary(X)),
    "qnn-partly rotary": (
        "write_out",
        lambda: faulty.rotary(normal(ROWS, 2, 8, 12), num_heads=2, rotary_embedding_dim=8),
    ),
    "qnn-ReduceL2": ("write_out rescale", lambda: one("ReduceL2", "x last", {"last": [2]}, X * 1000)),
    "qnn-squares": ("rescale", faulty.squares),
    "qnn-tiny squares": ("rescale", lambda: faulty.product(1e-4, 1e-6)),
    "qnn-residual stream": ("rescale", faulty.residual_stream),
    "qnn-product": ("rescale", faulty.product),
    "qnn-attention": ("rescale", faulty.attention),
    "qnn-masks": ("smaller_mask", lambda: faulty.two_masks("f4")),
    "qnn-masked attention": ("smaller_mask rescale", faulty.masked_attention),
    "qnn-split product": ("write_out rescale", faulty.split_product),
    "qnn-odd power": ("rescale", lambda: chain("Abs", "Pow power", "Mul small", x=X * 3000, power=1.5, small=1e-3)),
    "qnn-ReduceLogSum": ("write_out rescale", lambda: chain("Abs", "ReduceLogSum last", x=X * 9000, last=[2])),
    "qnn-a faint batch": ("norm_by_largest", faulty.one_faint_batch),
    "qnn-faint and large batches": ("rescale norm_by_largest", lambda: faulty.one_faint_batch(3000)),
    "qnn-negative indices": ("positive_indices", faulty.one_batch_of_negative_indices),
    "qnn-softmax by hand": ("stable_exp", faulty.softmax_by_hand),
    "qnn-softplus by hand": ("stable_exp", lambda: chain("Exp", "Add one", "Log", x=X * 8, one=1)),
    "qnn-log-sum-exp by hand": ("stable_exp", lambda: chain("Exp", "ReduceSum last", "Log", x=X * 8, last=[2])),
    "qnn-Log of Softmax": ("lower", lambda: chain("Softmax", "Log", x=X * 8)),
    "qnn-maximum of six axes": (
        "fewer_axes",
        lambda: chain(
            "Reshape cut", "Relu", "ReduceMax at", "Reshape flat", cut=[-1, 2, 4, 2, 4, 4], at=[4, 5], flat=[-1, 16]
        ),
    ),
    "qnn-Gemm": (
        "write_out",
        lambda: one("Gemm", "x w bias", BIAS | {"w": normal(32, 32)}, X[:, 0], alpha=2.0, beta=0.5, transB=1),
    ),
    "qnn-Softsign at opset 11": ("write_out", lambda: one("Softsign", opset=11)),
    "qnn-LogSoftmax": ("lower", lambda: one("LogSoftmax", x=X * 100)),
    "qnn-embedding": ("expand_operand", faulty.embedding),
    "webgpu-squares": ("rescale", lambda: faulty.squares("f2")),
    "webgpu-masks": ("smaller_mask", lambda: faulty.two_masks("f2")),
    "webgpu-long mean": (
        "write_out",
        lambda: one("ReduceMean", "x at", {"at": [1]}, 1 + abs(normal(ROWS, 2**17, dtype="f2"))),
    ),
    "webgpu-large mean": ("write_out", lambda: one("GlobalAveragePool", x=LARGE)),
    "webgpu-ReduceLogSumExp": ("lower", lambda: one("ReduceLogSumExp", "x at", {"at": [2]}, X.astype("f2") * 9)),
    "webgpu-Sum": ("write_out", lambda: one("Sum", "x x x")),
    "webgpu-float64": (
        "narrow_type",
        lambda: faulty.case(
            [node("Cast", "x", "wide", to=11), node("Exp", "wide", "raised"), node("Cast", "raised", "y", to=1)],
            {"x": X},
        ),
    ),
    "webgpu-IsNaN": (
        "write_out",
        lambda: faulty.case(
            [node("IsNaN", "x", "lost"), node("Where", "lost zero x", "y")], {"x": X}, {"zero": np.float32(0)}
        ),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_rule_mends_its_fault(name, tmp_path):
    require(provider := name.partition("-")[0])
    rules, make = CASES[name]
    model, data = make()
    result = onnxce.repair(model, data, tmp_path / "out.onnx", provider, batch_size=BATCH)
    assert result, result.remaining
    assert {change["rule"] for change in result.changes} == set(rules.split())
    faulty.assert_right_on_device(tmp_path / "out.onnx", provider, model, data)
