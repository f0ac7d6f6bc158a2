"""The place of one node that is being replaced, and the ways to compute its results there."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.dtypes import working_type
from onnxce.errors import UnsupportedError
from onnxce.exporters.lowering import lower
from onnxce.exporters.ops import Ops, is_finite
from onnxce.exporters.ops.limits import check_configuration
from onnxce.exporters.ports import scores_of
from onnxce.exporters.schedule.layout import Layout
from onnxce.exporters.softmax.primitive import Primitive
from onnxce.exporters.softmax.sigmoid import Sigmoid
from onnxce.graph.activations import Activation, first_axis
from onnxce.graph.builder import declare, dtype_of, fixed, operand, shape_of
from onnxce.loss import Loss, Shape


@dataclass
class Site:
    """`op` adds nodes in front of `node`. `labels` carry hard labels to a loss. `entry` lists the replacement."""

    op: Ops
    model: ir.Model
    node: ir.Node
    labels: Collection[ir.Value]
    entry: dict[str, Any]

    def absorb(self, earlier: Activation) -> ir.Value:
        """The input of an earlier node whose work the replacement takes over."""
        self.entry["operators"].insert(0, earlier.op_type)
        return earlier.logits

    def loss(self, loss: Loss, scores: ir.Value, outputs: Sequence[str], **given: ir.Value) -> list[ir.Value]:
        """`given` has the label and the weights."""
        if len(shape_of(scores)) >= (1 if loss.binary else 2):
            return self._lowered(loss, scores, outputs, given)
        op = self.op  # PyTorch takes one example without a batch axis.
        scores, given["label"] = (op.Unsqueeze(each, axes=[0]) for each in (scores, given["label"]))
        return [
            op.Squeeze(each, axes=[0]) if each.shape else each for each in self._lowered(loss, scores, outputs, given)
        ]

    def distribution(self, output: str, activation: ir.Node) -> ir.Value:
        """`softmax` or `log_prob` over the classes of a Softmax or LogSoftmax node."""
        op, scores = self.op, operand(activation)
        shape = shape_of(scores)
        axis = self.axis(first_axis(activation, op.opset), scores)
        if len(shape) > 1 and (op.opset >= 13 or set(shape[axis + 1 :]) <= {1}):
            return self._lowered(Loss(axis=axis), scores, [output], {})[0]
        (flat,) = self._lowered(Loss(), op.Flatten(scores, axis=axis, name="matrix"), [output], {})
        sizes = [fixed(size) or -1 for size in shape]
        result = op.Reshape(flat, sizes if sizes.count(-1) <= 1 else op.Shape(scores), name="unflattened")
        return declare(result, dtype_of(scores), shape)

    def log_sum_exp(self, values: ir.Value, axis: int) -> ir.Value:
        """In the working type. The axis is kept."""
        op = self.op
        if len(shape_of(values)) == 1:
            return op.Squeeze(self.log_sum_exp(op.Unsqueeze(values, axes=[0]), 1), axes=[0])
        config = self._configuration(Loss(axis=axis, keepdims=True, reduction="none"), values, ["loss"])
        layout = Layout(op, config, values)
        terms = Primitive(op, config, layout.enter(scores_of(op, config, self.model, values, None)), layout.axis, None)
        total = op.Where(is_finite(op, terms.peak), op.Add(terms.peak, terms.log_sum), terms.peak, name="log_sum_exp")
        return declare(layout.leave_positions(total), config.working_dtype, config.output("loss")[1])

    def log_sigmoid(self, scores: ir.Value, yes: bool) -> ir.Value:
        """`log σ(z)`, or `log(1 - σ(z))`."""
        self.entry["shape"] = shape_of(scores)
        wide = self.op.cast(scores, working_type(dtype_of(scores)))
        return self.op.Neg(Sigmoid(self.op, wide).cost(yes), name="log_sigmoid")

    def axis(self, axis: int, values: ir.Value) -> int:
        rank = len(shape_of(values))
        if not -rank <= axis < rank:
            raise UnsupportedError(f"axis {axis} is out of range for an input of shape {shape_of(values)}")
        return axis % rank

    def _lowered(
        self, loss: Loss, scores: ir.Value, outputs: Sequence[str], given: dict[str, ir.Value]
    ) -> list[ir.Value]:
        label = given.get("label")
        config = self._configuration(
            loss, scores, outputs, None if label is None or loss.soft_label else dtype_of(label)
        )
        for name, value in given.items():
            _hold_to_shape(name, value, config.inputs()[name][1], may_broadcast=loss.binary and name != "label")
        arguments: dict[str, Any] = given
        return list(
            lower(self.op, config, scores_of(self.op, config, self.model, scores, None), **arguments).values.values()
        )

    def _configuration(
        self, loss: Loss, scores: ir.Value, outputs: Sequence[str], label_dtype: str | None = None
    ) -> Configuration:
        op = self.op
        self.entry.setdefault("shape", shape_of(scores))
        # Sizes of one name are taken to be equal, in the whole model.
        shape = [op.unique("size") if size is None else size for size in shape_of(scores)]
        config = Configuration.of(loss, shape, dtype_of(scores), label_dtype, op.target, "primitive", op.opset, outputs)
        free = dict.fromkeys(size for each in self.model.graph.inputs if each.shape for size in shape_of(each))
        hint = " ".join(f"--dim {size}=SIZE" for size in free if isinstance(size, str))
        check_configuration(config, hint or "a new export with fixed sizes")
        return config


def _hold_to_shape(name: str, value: ir.Value, needed: Shape, may_broadcast: bool) -> None:
    if value.shape is None and not may_broadcast:
        declare(value, dtype_of(value), needed)
    actual = shape_of(value)
    differs = len(actual) != len(needed) or any(
        fixed(a) and fixed(b) and a != b for a, b in zip(actual, needed, strict=True)
    )
    if differs and not may_broadcast:
        raise UnsupportedError(f"its {name} {value.name!r} has shape {actual}, but the scores need {needed}")
