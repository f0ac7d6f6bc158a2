"""The rules of `lower`, for `repair` to try."""

import onnx_ir as ir

from onnxce.exporters.ops import Ops
from onnxce.rewrites import Match, Replacement, Rewrite
from onnxce.rewrites.lower import RULES
from onnxce.rewrites.remedy import Remedy
from onnxce.targets import Target


class Lowering(Remedy):
    name, does = "lower", "a loss, a Softmax or a logarithm gets the form that `onnxce lower` gives it"

    def match(self, node: ir.Node, model: ir.Model, target: Target) -> Match | None:
        matches = ((rule, rule.match(node, model, target)) for rule in RULES)
        return next((Match(match.nodes, (rule, match)) for rule, match in matches if match is not None), None)

    def replace(self, match: Match, model: ir.Model, op: Ops) -> Replacement:
        rule: Rewrite = match.found[0]
        return rule.replace(match.found[1], model, op)
