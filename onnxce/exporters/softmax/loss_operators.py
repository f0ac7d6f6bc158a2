"""The two lowerings on ONNX's loss operators: `nll` after a LogSoftmax, a Log or nothing, and `sce` for logits."""

from abc import abstractmethod
from functools import cached_property
from typing import ClassVar

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters.softmax.distribution import Distribution
from onnxce.graph.builder import fixed, shape_of

_FIRST_OPSET = 12


class LossOperator(Distribution):
    """The operator sees a matrix and safe labels alone, and never reduces: it sums in the input's type."""

    operator: ClassVar[str]

    @classmethod
    def refusal(cls, config: Configuration) -> str | None:
        if config.loss.binary:
            return f"{cls.operator} has no binary form"
        if config.loss.soft_label:
            return f"{cls.operator} takes hard labels only"
        if config.opset < _FIRST_OPSET:
            return f"{cls.operator} needs opset {_FIRST_OPSET} or later, not {config.opset}"
        if not config.target.supports(cls.operator):
            return f"target {config.target.name!r} has no {cls.operator}"
        return None

    @cached_property
    def flat_label(self) -> ir.Value:
        return self.op.Squeeze(self.label, axes=[1], name="label")

    @property
    def logits(self) -> ir.Value:
        """In the working type, unless the target has LogSoftmax only in the input's own."""
        config = self.config
        is_wide = config.target.supports("LogSoftmax", config.working_dtype)
        if config.loss.temperature != 1:
            return self.op.cast(self.shifted, config.working_dtype if is_wide else config.dtype)
        return self.scores if is_wide else self.source

    def widened(self, values: ir.Value) -> ir.Value:
        return self.op.cast(values, self.config.working_dtype)

    @property
    def needs_correction(self) -> bool:
        return self.op.log_softmax_may_drift(self.config.dtype, self.config.classes)

    @property
    @abstractmethod
    def _raw_log_prob(self) -> ir.Value:
        """As the standard operator gives it."""

    @cached_property
    def _correction(self) -> ir.Value:
        """`log Σ p`, summed with care: the error of a LogSoftmax, since it should be 0."""
        return self.op.Log(self.classes.sum(self.op.Exp(self._raw_log_prob, name="prob")), name="correction")

    @property
    def _log_softmax(self) -> ir.Value:
        if self.needs_correction:
            return self.op.Sub(self._raw_log_prob, self._correction, name="log_prob")
        return self._raw_log_prob


class NegativeLogLikelihood(LossOperator):
    operator = "NegativeLogLikelihoodLoss"

    @cached_property
    def _raw_log_prob(self) -> ir.Value:
        return self.widened(self.op.LogSoftmax(self.logits, axis=1, name="log_softmax"))

    @cached_property
    def nll(self) -> ir.Value:
        losses = self.op.NegativeLogLikelihoodLoss(self.log_prob, self.flat_label, reduction="none", name="losses")
        return self.op.Unsqueeze(losses, axes=[1], name="nll")


class SoftmaxCrossEntropy(LossOperator):
    operator = "SoftmaxCrossEntropyLoss"

    @classmethod
    def refusal(cls, config: Configuration) -> str | None:
        if config.loss.input_kind != "logits":
            return f"{cls.operator} takes logits, not {config.loss.input_kind}"
        return super().refusal(config)

    @cached_property
    def nll(self) -> ir.Value:
        losses = self.op.Unsqueeze(self._result(0), axes=[1], name="nll")
        return self.op.Add(losses, self._correction, name="corrected") if self.needs_correction else losses

    @cached_property
    def _raw_log_prob(self) -> ir.Value:
        return self._result(1)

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
