"""The one function that applies rules, with a rule that spans two nodes."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxce
from onnxce.graph.builder import is_standard, operand
from onnxce.rewrites import Match, Replacement, rewritten
from tests.support import assert_close


class LogOfExp:
    def match(self, node, model, target):
        if is_standard(node, "Log") and is_standard(earlier := operand(node).producer(), "Exp"):
            return Match([earlier, node])
        return None

    def replace(self, match, model, op):
        return Replacement([operand(match.nodes[0])], {"exact": True})


@pytest.mark.parametrize(("outputs", "left"), [("", ["Identity"]), (", float[2] e", ["Exp", "Identity"])])
def test_a_match_is_replaced_in_a_copy_and_a_node_that_is_still_read_stays(outputs, left):
    text = f"(float[2] x) => (float[2] y{outputs}) {{ e = Exp(x) y = Log(e) }}"
    model = ir.from_proto(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}'))
    before = ir.to_proto(model)
    copy, changes = rewritten(model, [LogOfExp()], onnxce.load_target("cpu"))
    assert ir.to_proto(model) == before
    assert [node.op_type for node in copy.graph] == left
    assert changes == [{"node": "y", "operators": ["Exp", "Log"], "exact": True, "shape": (2,)}]
    assert_close(onnxce.Session(ir.to_proto(copy)).run(x=np.float32([1, 500]))["y"], [1, 500])
