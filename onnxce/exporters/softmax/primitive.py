"""The lowering from elementary operators: every loss, from opset 11."""

from functools import cached_property

import onnx_ir as ir

from onnxce.exporters.softmax.distribution import Distribution


class Primitive(Distribution):
    """`log p = (x - max x) - log Σ exp(x - max x)`."""

    @cached_property
    def log_prob(self) -> ir.Value:
        if self.config.loss.input_kind != "logits":
            return self.given_log_prob()
        return self.op.Sub(self.shifted, self.log_sum, name="log_prob")

    @cached_property
    def nll(self) -> ir.Value:
        op, kind, picked = self.op, self.config.loss.input_kind, self.picked
        if kind == "logits":
            return op.Add(self.tempered(op.Sub(self.peak, picked, name="gap")), self.log_sum, name="nll")
        return op.Neg(op.Log(picked, name="log_prob") if kind == "probs" else picked, name="nll")

    @cached_property
    def log_sum(self) -> ir.Value:
        """`log Σ exp(x - max x)`, which is `-log p` of the likeliest class."""
        return self.op.log_sum_exp(self.shifted, self.classes.axis)
