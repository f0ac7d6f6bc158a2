"""Fitting a batch's labels to the logits, or refusing them with the row at fault and the flag that would help."""

import numpy as np

from onnxce.data.batch import Batch
from onnxce.divergence import is_distribution
from onnxce.dtypes import Array, first_position
from onnxce.errors import InputError, InputTypeError
from onnxce.loss import Loss

Sizes = tuple[int, ...]

_ASPECT_SLACK = 1.1


def checked_label(loss: Loss, batch: Batch, logits: tuple[int, ...]) -> Array:
    """The labels with just the axes of size 1 that are needed, once they are known to fit logits of this shape."""
    label, axis = batch.labels_or(loss.ignore_index), loss.class_axis(logits)
    if axis == 0 and (loss.weight_lengths or not loss.binary):
        raise InputError(f"axis {loss.axis} of the logits {logits} is the batch, so it cannot be the class axis")
    if batch.mask is not None and label.shape[1:] == batch.mask.shape[1:] != (1,) and _is_one_position(loss, logits):
        raise InputError(
            f"for {label.shape[1]} tokens the logits have shape {logits}, so the model scores a whole text or the last "
            "position alone, as when its head is pruned for generation; every token needs logits of its own"
        )
    if logits[axis] == 1 and not loss.binary:
        binary = "; a single score for yes or no needs --binary"
        hint = _hint(loss, label, logits) if _without_ones(logits[1:]) else binary
        raise InputError(f"the logits {logits} have only one class on axis {loss.axis}{hint}")
    expected = loss.label_shape(logits)
    if _without_ones(label.shape[1:]) != _without_ones(expected[1:]):
        reading = "--binary" if loss.binary else f"class axis {loss.axis}"
        found = f"from row {batch.rows[0]}, the labels have shape {label.shape}, but logits of shape {logits}"
        raise InputError(f"{found} with {reading} need {expected}{_hint(loss, label, logits)}")
    label = _as_label_type(loss, label.reshape(expected), int(batch.rows[0]))
    if loss.soft_label and not loss.binary and (other := _other_axis_of_distributions(label, axis)) is not None:
        found = f"from row {batch.rows[0]}, the soft labels sum to 1 along axis {other}"
        raise InputError(f"{found}, and not along the class axis, {loss.axis}; they fit --axis {other}")
    _require_classes(batch, logits[axis])
    try:
        loss.check_label_range(label, logits[axis], int(batch.rows[0]))
    except InputError as error:
        raise InputError(f"{error}{_offset_hint(loss, label, logits[axis], batch.label_spec.offset)}") from None
    return label


def _require_classes(batch: Batch, count: int) -> None:
    """Refuse data that a model with this many classes cannot have."""
    classes = batch.label_spec.classes
    if classes is not None and batch.label_spec.needs_classes and len(classes.names) != count:
        raise InputError(f"the logits have {count:,} classes, but {classes.origin} has {len(classes.names):,}")
    if batch.first_token is not None and (bad := (batch.tokens < 0) | (batch.tokens >= count)).any():
        example, index = first_position(bad)
        found = f"{batch.describe(example, [index - batch.label_spec.shift])} has the id {batch.tokens[example, index]}"
        raise InputError(f"{found}, outside the model's vocabulary of {count:,}")


def _is_one_position(loss: Loss, logits: tuple[int, ...]) -> bool:
    return not (loss.soft_label or loss.binary) and _without_ones(logits[1:]) == [logits[loss.axis]]


def _offset_hint(loss: Loss, label: Array, classes: int, offset: int) -> str:
    if offset:
        return f", with --label-offset {offset} added"
    counted = label[label != loss.ignore_index]
    if not loss.soft_label and (loss.binary or classes == 2) and (np.abs(counted) == 1).all():
        return "; if the labels are -1 and 1, use --classes -1,1"
    starts_at_one = not loss.soft_label and counted.min() >= 1 and counted.max() == (2 if loss.binary else classes)
    return "; if the labels count from 1, use --label-offset -1" if starts_at_one else ""


def _as_label_type(loss: Loss, label: Array, first_row: int) -> Array:
    if loss.soft_label and label.dtype.kind in "iub":
        return label.astype(np.float32)
    if label.dtype.kind == "b":
        return label.astype(np.int32)
    if not loss.soft_label and label.dtype.kind not in "iu":
        with np.errstate(invalid="ignore"):
            whole = label.astype(np.int64)
        if (whole == label).all():
            return whole
        example, *_ = place = first_position(whole != label)
        meaning = "labels of this shape are class numbers"
        if loss.binary:
            meaning = "without --soft-label, binary labels are 0 or 1"
        raise InputTypeError(f"{meaning}, so they must be integers, not {label[place]} as at row {first_row + example}")
    loss.check_label_type(label)
    return label


def _hint(loss: Loss, label: Array, logits: tuple[int, ...]) -> str:
    """The flag with which these labels would fit."""
    for axis in () if loss.soft_label or loss.binary else range(1, len(logits)):
        positions = Loss(axis=axis).position_shape(logits) if logits[axis] > 1 else None
        if positions is not None and _without_ones(label.shape[1:]) == _without_ones(positions[1:]):
            return f"; they fit --axis {axis}"
    for axis in (1, len(logits) - 1) if len(logits) == 4 and label.shape != logits else ():
        if _keeps_aspect(label.shape, logits, axis):
            named = f"--axis {axis} and " if axis != loss.class_axis(logits) else ""
            return f"; they fit {named}--upsample, which enlarges the logits to the mask"
    if label.shape == logits and not (loss.soft_label or loss.binary):
        return "; they fit --soft-label, or --binary if each is a yes or no of its own"
    return ""


def _other_axis_of_distributions(label: Array, axis: int) -> int | None:
    if is_distribution(label, axis).all():
        return None
    return next((other for other in range(1, label.ndim) if is_distribution(label, other).all()), None)


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def refuse_other_shape(loss: Loss, batch: Batch, expected: tuple[int, ...], actual: tuple[int, ...]) -> None:
    if actual != expected:
        checked_label(loss, batch, actual)
        raise InputError(f"from row {batch.rows[0]}, the logits have shape {actual}, not the expected {expected}")


def upsampled_shape(loss: Loss, label: Sizes, logits: Sizes) -> Sizes:
    """The logits' shape with the labels' height and width."""
    axis = loss.class_axis(logits)
    if len(logits) < 3 or len(label) not in (len(logits) - 1, len(logits)) or not axis:
        wanted = "a map of logits and a mask for each example"
        raise InputError(f"--upsample needs {wanted}, not the shapes {logits} and {label}")
    # Any shape can be stretched to any other, so the default axis must not be taken on trust.
    if loss.axis == -1 and (_keeps_aspect(label, logits, 1) or not _keeps_aspect(label, logits, axis)):
        remedy = f"use --axis 1, or --axis {axis}"
        raise InputError(f"--upsample needs to know the class axis of the logits {logits}: {remedy}")
    sizes = _map_of(label, len(logits), axis)
    return (logits[0], *sizes[: axis - 1], logits[axis], *sizes[axis - 1 :])


def _keeps_aspect(label: Sizes, logits: Sizes, axis: int) -> bool:
    """Whether the labels' map is the logits' at another scale, with the classes on this axis."""
    full, small = (_map_of(shape, len(logits), axis) for shape in (label, logits))
    if len(full) != len(small) or not small or 0 in small:
        return False
    scales = np.divide(full, small)
    return bool(scales.max() < _ASPECT_SLACK * scales.min())


def _map_of(shape: Sizes, rank: int, axis: int) -> Sizes:
    return shape[1:] if len(shape) < rank else (*shape[1:axis], *shape[axis + 1 :])
