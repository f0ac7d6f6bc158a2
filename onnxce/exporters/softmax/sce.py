"""The lowering to SoftmaxCrossEntropyLoss: logits with hard labels."""

from functools import cached_property

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters.softmax.loss_operator import LossOperator
from onnxce.graph.builder import fixed, shape_of


class SoftmaxCrossEntropy(LossOperator):
    operator = "SoftmaxCrossEntropyLoss"

    @classmethod
    def refusal(cls, config: Configuration) -> str | None:
        if config.loss.input_kind != "logits":
            return f"{cls.operator} takes logits, not {config.loss.input_kind}"
        return super().refusal(config)

    @cached_property
    def log_prob(self) -> ir.Value:
        if self.needs_correction:
            return self.op.Sub(self._raw_log_prob, self._correction, name="log_prob")
        return self._raw_log_prob

    @cached_property
    def nll(self) -> ir.Value:
        losses = self.op.Unsqueeze(self._result(0), axes=[1], name="nll")
        return self.op.Add(losses, self._correction, name="corrected") if self.needs_correction else losses

    @cached_property
    def _raw_log_prob(self) -> ir.Value:
        return self._result(1)

    @cached_property
    def _correction(self) -> ir.Value:
        return self.log_total(self._raw_log_prob)

    @property
    def _may_be_empty(self) -> bool:
        return fixed(shape_of(self.source)[0]) is None

    @cached_property
    def _node(self) -> list[ir.Value]:
        op, scores, label = self.op, self.logits, self.flat_label
        if self._may_be_empty:  # ONNX Runtime fails on an empty batch, so it gets one row more.
            scores = op.Pad(scores, [0, 0, 1, 0], name="with_spare_row")
            label = op.Concat(label, [0], axis=0, name="with_spare_label")
        dense = self.needs_correction or self.config.loss.label_smoothing or self.config.has_class_outputs
        names = ["losses", "log_softmax"] if dense else ["losses"]
        return op.node(self.operator, [scores, label], names, reduction="none")

    def _result(self, index: int) -> ir.Value:
        values = self.widened(self._node[index])
        if not self._may_be_empty:
            return values
        return self.op.Slice(values, [0], [-1], [0], name="without_spare_row")
