"""Values that all lie below atol are judged a row at a time."""

import numpy as np
import onnx
import pytest

import onnxce
from onnxce import Loss
from tests.tiny_models import node

pytestmark = pytest.mark.filterwarnings("ignore:grad would lose")


def flushing(model, below):
    """The graph, with the small values of its output set to zero."""
    (output,) = model.graph.output
    next(each for each in model.graph.node if output.name in each.output).output[0] = "whole"
    constants = {"below": np.float16(below), "zero": np.float16(0)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    nodes = node("Abs", "whole", "size"), node("Less", "size below", "small")
    model.graph.node.extend([*nodes, node("Where", "small zero whole", output.name)])
    return model


@pytest.mark.parametrize(
    ("loss", "shape", "output"),
    [(Loss(), (4, 8192), "softmax"), (Loss(), (64, 300), "grad"), (Loss(binary=True), (64, 300), "grad")],
)
def test_a_graph_that_flushes_small_values_fails(loss, shape, output):
    model = onnxce.export(loss, shape, "float16", lowering="primitive", outputs=[output])
    assert onnxce.verify(model)
    failures = {check.family: check for check in onnxce.verify(flushing(model, 2**-12)).failures}
    assert "a whole row is off by" in failures["ordinary"].note
    assert failures["flat"].got < failures["flat"].want and failures["flat"].error > 0


@pytest.mark.slow
def test_what_rounding_must_cost_is_excused_and_said(cli):
    flags = ["verify", "--shape", "256,8192", "--dtype", "float16", "--outputs", "grad"]
    plain, scaled = cli(*flags), cli(*flags, "--grad-scale", 2048)
    assert plain.status == scaled.status == 0
    assert "grad: rounding alone costs a row" in plain.out and "grad_scale 2048 would keep them" in plain.out
    assert "grad_scale" not in scaled.out + scaled.err


def test_a_wrong_scale_fails_however_small_the_gradient():
    model = onnxce.export(Loss(), (4096, 4), "float16", outputs=["grad"], grad_scale=1.1)
    assert not onnxce.verify(model, config={"grad_scale": 1})
