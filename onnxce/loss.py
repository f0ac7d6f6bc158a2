"""What is computed, and which arrays fit it. Knows nothing of ONNX."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TypeVar

import numpy as np

from onnxce.dtypes import Array, first_position, is_float
from onnxce.errors import InputError, InputTypeError, OnnxceWarning, brief, choose, whole_number

INPUT_KINDS = ("logits", "probs", "log_probs")
REDUCTIONS = ("mean", "sum", "none")
CONVENTIONS = ("paddle", "torch")
OUTPUTS = ("loss", "total_weight", "softmax", "log_prob", "grad")

Dimension = int | str | None
Shape = tuple[Dimension, ...]
_D = TypeVar("_D", bound=Dimension)


@dataclass(frozen=True)
class Loss:
    """A cross-entropy loss: `-Σ q'·log p` along `axis`, with `q' = (1 - ε)·q + ε/C`.

    Args:
        input_kind: `"logits"`, `"probs"` or `"log_probs"`.
        axis: The class axis of the input.
        soft_label: Labels are distributions with the input's shape, not class numbers.
        keepdims: Hard labels and the unreduced loss keep the class axis, with size 1.
        weight: One number for each class, or `"input"` to pass them at run time.
        ignore_index: Positions with this hard label count for nothing.
        label_smoothing: `ε`, from 0 to 1.
        reduction: `"mean"`, `"sum"` or `"none"`.
        convention: Whose rule applies class weights to soft or smoothed labels: `"paddle"` or `"torch"`.

    >>> Loss(reduction="Sum", weight=[1, 2]).weight
    (1.0, 2.0)
    """

    input_kind: str = "logits"
    axis: int = -1
    soft_label: bool = False
    keepdims: bool = False
    weight: Sequence[float] | str | None = None
    ignore_index: int = -100
    label_smoothing: float = 0.0
    reduction: str = "mean"
    convention: str = "paddle"

    def __post_init__(self) -> None:
        checked = {
            "input_kind": choose("input_kind", self.input_kind, INPUT_KINDS),
            "axis": whole_number("axis", self.axis),
            "soft_label": flag("soft_label", self.soft_label),
            "keepdims": flag("keepdims", self.keepdims),
            "weight": _weight(self.weight),
            "ignore_index": whole_number("ignore_index", self.ignore_index),
            "label_smoothing": _smoothing(self.label_smoothing),
            "reduction": choose("reduction", self.reduction, REDUCTIONS),
            "convention": choose("convention", self.convention, CONVENTIONS),
        }
        for field, value in checked.items():
            object.__setattr__(self, field, value)
        if self.soft_label and self.ignore_index != Loss.ignore_index:
            warnings.warn(
                f"ignore_index {self.ignore_index} has no effect: soft labels have no ignored positions",
                OnnxceWarning,
                stacklevel=3,
            )

    @property
    def spreads_label(self) -> bool:
        """Whether a position's loss depends on more than one class's probability."""
        return self.soft_label or self.label_smoothing > 0

    def class_axis(self, shape: Sequence[Dimension]) -> int:
        """The class axis counted from the front, once the shape is known to fit this loss."""
        rank = len(shape)
        if rank < 2:
            raise InputError(f"the input needs rank 2 or more, but has shape {tuple(shape)}")
        if not -rank <= self.axis < rank:
            raise InputError(f"axis {self.axis} is out of range for an input of shape {tuple(shape)}")
        classes = shape[self.axis]
        if classes == 0:
            raise InputError(f"the input of shape {tuple(shape)} has no classes on axis {self.axis}")
        if isinstance(self.weight, tuple) and isinstance(classes, int) and len(self.weight) != classes:
            raise InputError(f"weight has {len(self.weight)} values, but there are {classes} classes")
        return self.axis % rank

    def position_shape(self, shape: Sequence[_D]) -> tuple[_D | int, ...]:
        """The shape of a hard label and of the unreduced loss."""
        axis = self.class_axis(shape)
        return (*shape[:axis], *[1] * self.keepdims, *shape[axis + 1 :])

    def label_shape(self, shape: Sequence[_D]) -> tuple[_D | int, ...]:
        positions = self.position_shape(shape)
        return tuple(shape) if self.soft_label else positions

    spreads_target, row_shape = spreads_label, position_shape  # Released names.

    def check_arrays(self, input: Array, label: Array, weight: Array | None = None) -> None:
        """Refuse arrays whose types, shapes or labels do not fit this loss."""
        if not is_float(input.dtype):
            raise InputTypeError(f"the input must be floating point, not {input.dtype}")
        self.check_label_type(label)
        expected = self.label_shape(input.shape)
        if label.shape != expected:
            raise InputError(
                f"label has shape {label.shape}, but an input of shape {input.shape} "
                f"with class axis {self.axis} needs {expected}"
            )
        classes = input.shape[self.axis]
        if self.weight == "input" and weight is None:
            raise InputError('this loss has weight="input", but no weight array was given')
        if weight is not None:
            if self.weight != "input":
                raise InputError('a weight array was given, but this loss does not have weight="input"')
            if weight.shape != (classes,):
                raise InputError(f"weight has shape {weight.shape}, but there are {classes} classes")
        self.check_label_range(label, classes)

    def check_label_type(self, label: Array) -> None:
        if self.soft_label and not is_float(label.dtype):
            raise InputTypeError(f"soft labels must be floating point, not {label.dtype}")
        if not self.soft_label and label.dtype.kind not in "iu":
            raise InputTypeError(f"hard labels must be integers, not {label.dtype}; or set soft_label")

    def check_label_range(self, label: Array, classes: int, first_row: int = 0) -> None:
        """Refuse a hard label that is neither a class nor `ignore_index`; rows count from `first_row`."""
        if self.soft_label:
            return
        bad = ((label < 0) | (label >= classes)) & (label != self.ignore_index)
        if bad.any():
            row, *within = position = first_position(bad)
            where = f"row {first_row + row}" + (f", position {(first_row + row, *within)}" if within else "")
            raise InputError(
                f"label {label[position]} at {where} is outside [0, {classes}) "
                f"and is not ignore_index ({self.ignore_index})"
            )


def require_loss(value: object) -> None:
    if not isinstance(value, Loss):
        raise InputError(f"expected an onnxce.Loss, not {brief(value)}")


def flag(what: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputTypeError(f"{what} must be true or false, not {brief(value)}")
    return bool(value)


def _smoothing(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputTypeError(f"label_smoothing must be a number, not {brief(value)}")
    if not 0 <= float(value) <= 1:
        raise InputError(f"label_smoothing must be in [0, 1], not {value}")
    return float(value)


def _weight(value: object) -> tuple[float, ...] | str | None:
    if value is None:
        return None
    if isinstance(value, str) and value.strip().lower() == "input":
        return "input"
    complaint = InputError(f'weight must be "input" or one finite number for each class, not {brief(value)}')
    try:
        numbers = np.asarray(value)
    except ValueError:
        raise complaint from None
    if numbers.ndim != 1 or numbers.size == 0 or not (is_float(numbers.dtype) or numbers.dtype.kind in "iu"):
        raise complaint
    if not np.isfinite(numbers).all():
        raise complaint
    return tuple(numbers.astype(np.float64).tolist())
