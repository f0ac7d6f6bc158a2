"""The lowering to LogSoftmax (or Log, or nothing) and NegativeLogLikelihoodLoss."""

from functools import cached_property

import onnx_ir as ir

from onnxce.exporters.softmax.loss_operator import LossOperator


class NegativeLogLikelihood(LossOperator):
    operator = "NegativeLogLikelihoodLoss"

    @cached_property
    def log_prob(self) -> ir.Value:
        if self.config.loss.input_kind != "logits":
            return self.given_log_prob()
        log_prob = self.widened(self.op.LogSoftmax(self.logits, axis=1, name="log_softmax"))
        if self.needs_correction:
            return self.op.Sub(log_prob, self.log_total(log_prob), name="log_prob")
        return log_prob

    @cached_property
    def nll(self) -> ir.Value:
        losses = self.op.NegativeLogLikelihoodLoss(self.log_prob, self.flat_label, reduction="none", name="losses")
        return self.op.Unsqueeze(losses, axes=[1], name="nll")
