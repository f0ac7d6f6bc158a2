"""What the two lowerings on ONNX's loss operators share."""

from functools import cached_property
from typing import ClassVar

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters.distribution import Distribution

_FIRST_OPSET = 12


class StandardLoss(Distribution):
    """The operator sees rows and safe labels alone, and never reduces: it sums in the input's type."""

    operator: ClassVar[str]

    @classmethod
    def refusal(cls, config: Configuration) -> str | None:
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
        return self.scores if self.config.target.supports("LogSoftmax", self.config.working_dtype) else self.source

    def widened(self, values: ir.Value) -> ir.Value:
        return self.op.cast(values, self.config.working_dtype)

    @property
    def needs_correction(self) -> bool:
        """Whether ONNX Runtime's LogSoftmax can leave the tolerance.

        In float32 its running sum drops small terms (1.5e-4 off at 50,257 peaked classes).
        In float64 it gives finite numbers for a row with a NaN.
        """
        config = self.config
        if config.loss.input_kind != "logits" or config.target.has("float16_range"):
            return False
        many_classes = config.classes is None or config.classes > 1024
        return config.dtype == "float64" or (config.dtype == "float32" and many_classes)

    def log_total(self, log_prob: ir.Value) -> ir.Value:
        """`log Σ p`, summed with care: the error of a LogSoftmax, since it should be 0."""
        return self.op.Log(self.classes.sum(self.op.Exp(log_prob, name="prob")), name="correction")
