"""What is computed, and which arrays fit it. Knows nothing of ONNX."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import wraps
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from onnxce.criteria import loss_arguments
from onnxce.dtypes import Array, as_array, first_position, is_float
from onnxce.errors import (
    InputError,
    InputTypeError,
    brief,
    choose,
    from_keywords,
    positive_number,
    real_number,
    whole_number,
)

INPUT_KINDS = ("logits", "probs", "log_probs")
REDUCTIONS = ("mean", "sum", "none")
CONVENTIONS = ("paddle", "torch")
OUTPUTS = ("loss", "total_weight", "softmax", "log_prob", "grad")
BINARY_OUTPUTS = ("loss", "total_weight", "grad")
WEIGHTS = ("weight", "pos_weight")
NO_LABEL = 2**63  # No label's type holds it, so as `ignore_index` it ignores nothing.
# Stored only where they are set, so that a record of any other loss stays as the first release wrote it.
_ADDED_OPTIONS = ("binary", "pos_weight", "temperature")

Dimension = int | str | None
Shape = tuple[Dimension, ...]
_D = TypeVar("_D", bound=Dimension)
_Class = TypeVar("_Class")


def _remembering_arguments(cls: type[_Class]) -> type[_Class]:
    """Keep the names of the arguments as `stated`, since a default that was typed is a choice too."""
    plain = cls.__init__
    names = list(inspect.signature(cls).parameters)

    @wraps(plain)
    def remember(self: _Class, *values: Any, **keywords: Any) -> None:
        plain(self, *values, **keywords)
        object.__setattr__(self, "stated", frozenset([*names[: len(values)], *keywords]))

    cls.__init__ = remember  # type: ignore[method-assign, assignment]
    return cls


@_remembering_arguments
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
        binary: Every element is a two-class problem of its own, with a label of 0 or 1, or a soft one between them.
        pos_weight: For a binary loss, what multiplies the term of label 1. Given like `weight`.
        temperature: What the logits are divided by first.

    In `evaluate` and `attach`, the model settles the options that are left out.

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
    binary: bool = False
    pos_weight: Sequence[float] | str | None = None
    temperature: float = 1.0
    stated: ClassVar[frozenset[str]]

    def __post_init__(self) -> None:
        checked = {
            "input_kind": choose("input_kind", self.input_kind, INPUT_KINDS),
            "axis": whole_number("axis", self.axis),
            "soft_label": flag("soft_label", self.soft_label),
            "keepdims": flag("keepdims", self.keepdims),
            "weight": _weight("weight", self.weight),
            "ignore_index": whole_number("ignore_index", self.ignore_index),
            "label_smoothing": _smoothing(self.label_smoothing),
            "reduction": choose("reduction", self.reduction, REDUCTIONS),
            "convention": choose("convention", self.convention, CONVENTIONS),
            "binary": flag("binary", self.binary),
            "pos_weight": _weight("pos_weight", self.pos_weight),
            "temperature": positive_number("temperature", self.temperature),
        }
        for field, value in checked.items():
            object.__setattr__(self, field, value)
        self._refuse_idle_options()

    def _refuse_idle_options(self) -> None:
        if self.soft_label and self.ignore_index != Loss.ignore_index:
            found = f"ignore_index {self.ignore_index} would have no effect"
            raise InputError(f"{found}, since soft labels have no ignored positions; leave out --ignore-index")
        if self.temperature != 1 and self.input_kind != "logits":
            raise InputError(f"temperature {self.temperature} divides logits, but input_kind is {self.input_kind!r}")
        if self.pos_weight is not None and not self.binary:
            raise InputError("pos_weight is for a binary loss; set binary, or use weight for classes")
        idle = {"keepdims": self.keepdims, "convention": self.convention != Loss.convention}
        idle["input_kind"] = self.input_kind == "log_probs"
        for option in filter(idle.get, idle if self.binary else ()):
            raise InputError(f"{option}={getattr(self, option)!r} means nothing for a binary loss; leave it out")

    @classmethod
    def from_module(cls, criterion: object, **changes: Any) -> Self:
        """The loss of a criterion from PyTorch, Paddle or `onnxce.functional`, with its axis and convention.

        `changes` add what the object does not hold, such as `soft_label=True` for PyTorch's `CrossEntropyLoss`.
        """
        return from_keywords(cls, loss_arguments(criterion) | changes)

    def with_defaults(self, **options: Any) -> Self:
        """With these in the place of the options that were left out."""
        return type(self)(**options | {name: getattr(self, name) for name in self.stated})

    def changed(self, **options: Any) -> Self:
        """With these options. Unlike after `dataclasses.replace`, those that were left out still are."""
        return type(self)(**{name: getattr(self, name) for name in self.stated} | options)

    def record(self) -> dict[str, Any]:
        """The options as files store them."""
        options = {field.name: getattr(self, field.name) for field in fields(self)}
        return {key: each for key, each in options.items() if key not in _ADDED_OPTIONS or each != getattr(Loss, key)}

    @property
    def outputs(self) -> tuple[str, ...]:
        """The outputs that this loss has."""
        return BINARY_OUTPUTS if self.binary else OUTPUTS

    @property
    def weight_inputs(self) -> list[str]:
        """The weights that are passed at run time."""
        return [name for name in WEIGHTS if getattr(self, name) == "input"]

    @property
    def weight_lists(self) -> dict[str, tuple[float, ...]]:
        """The weights that are built in."""
        return {name: values for name in WEIGHTS if isinstance(values := getattr(self, name), tuple)}

    @property
    def weight_lengths(self) -> dict[str, int]:
        """Of those that settle the size of the axis. A binary loss applies a single weight to all of it."""
        return {name: len(each) for name, each in self.weight_lists.items() if len(each) > 1 or not self.binary}

    @property
    def ignores_weight_scale(self) -> bool:
        """Whether `total_weight` is made of the weights, so that a factor on them all cancels in the mean."""
        return self.reduction == "mean" and not (self.binary or (self.soft_label and self.convention == "torch"))

    @property
    def spreads_label(self) -> bool:
        """Whether a position's loss depends on more than one class's probability."""
        return self.soft_label or self.label_smoothing > 0

    def class_axis(self, shape: Sequence[Dimension]) -> int:
        """The class axis counted from the front, once the shape is known to fit this loss."""
        rank, least = len(shape), 1 if self.binary else 2
        if rank < least:
            raise InputError(f"the input needs rank {least} or more, but has shape {tuple(shape)}")
        if not -rank <= self.axis < rank:
            raise InputError(f"axis {self.axis} is out of range for an input of shape {tuple(shape)}")
        classes = shape[self.axis]
        if classes == 0 and not self.binary:
            raise InputError(f"the input of shape {tuple(shape)} has no classes on axis {self.axis}")
        for name, length in self.weight_lengths.items():
            if isinstance(classes, int) and length != classes:
                raise InputError(f"{name} has {length} values, but there are {classes} classes")
        return self.axis % rank

    def position_shape(self, shape: Sequence[_D]) -> tuple[_D | int, ...]:
        """The shape of a hard label and of the unreduced loss."""
        axis = self.class_axis(shape)
        return tuple(shape) if self.binary else (*shape[:axis], *[1] * self.keepdims, *shape[axis + 1 :])

    def label_shape(self, shape: Sequence[_D]) -> tuple[_D | int, ...]:
        positions = self.position_shape(shape)
        return tuple(shape) if self.soft_label else positions

    def check_arrays(
        self, input: Array, label: Array, weight: Array | None = None, pos_weight: Array | None = None
    ) -> None:
        """Refuse arrays whose types, shapes or labels do not fit this loss."""
        if not is_float(input.dtype):
            raise InputTypeError(f"the input must be floating point, not {input.dtype}")
        self.check_label_type(label)
        expected = self.label_shape(input.shape)
        if label.shape != expected:
            needs = f"an input of shape {input.shape} with class axis {self.axis} needs {expected}"
            raise InputError(f"label has shape {label.shape}, but {needs}")
        classes = input.shape[self.axis]
        for name, given in zip(WEIGHTS, (weight, pos_weight), strict=True):
            if given is None and name in self.weight_inputs:
                raise InputError(f'this loss has {name}="input", but no {name} array was given')
            if given is not None and name not in self.weight_inputs:
                raise InputError(f'a {name} array was given, but this loss does not have {name}="input"')
            if given is not None and given.shape != (classes,):
                raise InputError(f"{name} has shape {given.shape}, but there are {classes} classes")
        self.check_label_range(label, classes)

    def check_label_type(self, label: Array) -> None:
        if self.soft_label and not is_float(label.dtype):
            raise InputTypeError(f"soft labels must be floating point, not {label.dtype}")
        if not self.soft_label and label.dtype.kind not in "iu":
            raise InputTypeError(f"hard labels must be integers, not {label.dtype}; or set soft_label")

    def check_label_range(self, label: Array, classes: int, first_row: int = 0) -> None:
        """Refuse a hard label that is neither a class nor `ignore_index`, and a soft binary one beyond 0 and 1.

        Rows count from `first_row`.
        """
        if self.soft_label and not self.binary:
            return
        if self.soft_label:
            bad, allowed = (label < 0) | (label > 1), "[0, 1]"
        else:
            classes = 2 if self.binary else classes
            bad = ((label < 0) | (label >= classes)) & (label != self.ignore_index)
            allowed = f"[0, {classes})"
            allowed += f" and is not ignore_index ({self.ignore_index})" if self.ignore_index != NO_LABEL else ""
        if bad.any():
            row, *within = position = first_position(bad)
            where = f"row {first_row + row}" + (f", position {(first_row + row, *within)}" if within else "")
            raise InputError(f"label {label[position]} at {where} is outside {allowed}")


def describe_options(loss: Loss | Mapping[str, Any]) -> str:
    """Those that are not the defaults, for a reader."""
    options = loss.record() if isinstance(loss, Loss) else loss
    changed = {key: value for key, value in options.items() if value != getattr(Loss, key)}
    return ", ".join(f"{key} {brief(value)}" for key, value in changed.items())


def require_loss(value: object) -> None:
    if not isinstance(value, Loss):
        raise InputError(f"expected an onnxce.Loss, not {brief(value)}")


def flag(what: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputTypeError(f"{what} must be true or false, not {brief(value)}")
    return bool(value)


def _smoothing(value: object) -> float:
    if not 0 <= (smoothing := real_number("label_smoothing", value)) <= 1:
        raise InputError(f"label_smoothing must be in [0, 1], not {value}")
    return smoothing


def _weight(what: str, value: object) -> tuple[float, ...] | str | None:
    if value is None:
        return None
    if isinstance(value, str) and value.strip().lower() == "input":
        return "input"
    with suppress(ValueError):
        numbers = np.atleast_1d(as_array(value)) if what == "pos_weight" else as_array(value)
        is_list = numbers.ndim == 1 and numbers.size > 0 and (is_float(numbers.dtype) or numbers.dtype.kind in "iu")
        if is_list and np.isfinite(numbers).all():
            return tuple(numbers.astype(np.float64).tolist())
    raise InputError(f'{what} must be "input" or one finite number for each class, not {brief(value)}')
