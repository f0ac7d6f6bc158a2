"""The one lowering takes values and gives values, anywhere in a graph."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxce
from onnxce.configuration import Configuration
from onnxce.exporters.lowering import lower
from onnxce.exporters.ops import Ops
from tests.support import assert_close, log_softmax

X = np.random.default_rng(0).normal(0, 3, (4, 300)).astype("f4")
HOST = """
<ir_version: 8, opset_import: ["": 13]>
host (float[4, 300] x, int32[4] y, bool first) => (float[4, 300] result) {
    result = If(first) <
        then_branch = yes () => (float[4, 300] a) { placeholder = Identity(x)  a = Neg(placeholder) },
        else_branch = no () => (float[4, 300] b) { b = Identity(x) }
    >
}
"""


def lowered_in_a_branch(output, with_label, **options):
    """The branch's placeholder gives way to one of the lowering's outputs."""
    model = ir.from_proto(onnx.parser.parse_model(HOST))
    config = Configuration.of(onnxce.Loss(reduction="sum"), X.shape, "float32", "int32", outputs=[output], **options)
    placeholder = next(node for node in model.graph.all_nodes() if node.outputs[0].name == "placeholder")
    op = Ops(model.graph, 13, config.target, "lowered/").before(placeholder)
    value = lower(op, config, *model.graph.inputs[: 1 + with_label]).values[output]
    placeholder.outputs[0].replace_all_uses_with(value)
    assert len(model.graph) == 1
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    return -onnxce.Session(ir.to_proto(model)).run(x=X, y=np.arange(4, dtype="i4"), first=np.array(True))["result"]


@pytest.mark.parametrize("options", [{"target": "qnn"}, {"target": "cpu"}, {"lowering": "sce"}, {"lowering": "nll"}])
def test_a_distribution_needs_no_label(options):
    assert_close(lowered_in_a_branch("log_prob", False, opset=13, **options), log_softmax(X))
    assert_close(lowered_in_a_branch("softmax", False, opset=13, **options), np.exp(log_softmax(X)))


def test_other_outputs_need_one():
    assert_close(lowered_in_a_branch("grad", True, opset=13), np.exp(log_softmax(X)) - np.eye(4, 300))
    with pytest.raises(onnxce.UnsupportedError, match="'grad' needs a label"):
        lowered_in_a_branch("grad", False, opset=13)
