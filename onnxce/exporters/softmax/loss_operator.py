"""What the two lowerings on ONNX's loss operators share."""

from functools import cached_property
from typing import ClassVar

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters.softmax.distribution import Distribution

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
        config = self.config
        return config.loss.input_kind == "logits" and self.op.log_softmax_may_drift(config.dtype, config.classes)

    def log_total(self, log_prob: ir.Value) -> ir.Value:
        """`log Σ p`, summed with care: the error of a LogSoftmax, since it should be 0."""
        return self.op.Log(self.classes.sum(self.op.Exp(log_prob, name="prob")), name="correction")
