"""The lowering from elementary operators: every loss, from opset 11."""

from functools import cached_property

import onnx_ir as ir

from onnxce.exporters.distribution import EXP_FLOOR, Distribution
from onnxce.exporters.sums import in_blocks, is_long
from onnxce.graph.builder import shape_of


class Primitive(Distribution):
    """`log p = (x - max x) - log Σ exp(x - max x)`."""

    @cached_property
    def log_prob(self) -> ir.Value:
        if self.config.loss.input_kind != "logits":
            return self.given_log_prob()
        return self.op.Sub(self._shifted, self.log_sum, name="log_prob")

    @cached_property
    def surprise(self) -> ir.Value:
        op, kind, picked = self.op, self.config.loss.input_kind, self.picked
        if kind == "logits":
            return op.Add(op.Sub(self.row_max, picked, name="gap"), self.log_sum, name="surprise")
        return op.Neg(op.Log(picked, name="log_prob") if kind == "probs" else picked, name="surprise")

    @cached_property
    def _shifted(self) -> ir.Value:
        return self.op.Sub(self.scores, self.row_max, name="shifted")

    @cached_property
    def log_sum(self) -> ir.Value:
        """`log Σ exp(x - max x)`, which is `-log p` of the likeliest class."""
        op, target = self.op, self.config.target
        shifted = self.above_exp_floor(self._shifted)
        if target.has("float16_range") and is_long(target, shifted, self.classes.axis):
            # A sum of 65,504 ones overflows, so each block is first reduced to its own log-sum-exp.
            while shape_of(shifted)[-1] != 1:
                shifted = self._block_log_sums(shifted)
            return shifted
        return op.Log(self.classes.sum(self.exp(shifted, "exp")), name="log_sum")

    def _block_log_sums(self, shifted: ir.Value) -> ir.Value:
        op, inner = self.op, self.classes.axis + 1
        blocks = in_blocks(op, self.config.target, shifted, EXP_FLOOR)
        peak = op.ReduceMax(blocks, axes=[inner], name="block_max")
        total = op.ReduceSum(self.exp(op.Sub(blocks, peak), "block_exp"), axes=[inner], name="block_sum")
        total, peak = (op.Squeeze(values, axes=[inner]) for values in (total, peak))  # QNN has no Log of rank 5.
        return op.Add(op.Log(total), peak, name="block_log_sum")
