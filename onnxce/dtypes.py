"""The element types of inputs and labels, and the tolerance of each."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from onnxce.errors import InputError, InputTypeError, choose

Array = NDArray[Any]

FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
HALF_TYPES = ("float16", "bfloat16")
LABEL_TYPES = ("int32", "int64")

_ALIASES = {
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    "bf16": "bfloat16",
    "i32": "int32",
    "i64": "int64",
}


class Tolerance(NamedTuple):
    """An element holds when `|got - want| <= atol + rtol * |want|`."""

    rtol: float
    atol: float


# Strictest first.
TOLERANCES = {
    "float64": Tolerance(1e-9, 1e-9),
    "float32": Tolerance(1e-5, 1e-5),
    "float16": Tolerance(1e-2, 2e-3),
    "bfloat16": Tolerance(2e-2, 2e-2),
}
# The most that `Σ|got - want|` may be over a row of `grad` or `softmax`, as a part of that row's scale.
ROW_TOLERANCES = {"float64": 1e-8, "float32": 1e-4, "float16": 2e-2, "bfloat16": 4e-2}


def type_name(what: str, value: Any, choices: tuple[str, ...]) -> str:
    """The standard name of a type given by any usual spelling, or as NumPy's, PyTorch's or Paddle's type."""
    if isinstance(value, type | np.dtype):
        value = np.dtype(value).name
    elif str(value).startswith(("torch.", "paddle.")):
        value = str(value).rpartition(".")[2]
    return choose(what, value, choices, _ALIASES)


def as_array(values: Any) -> Array:
    """`np.asarray` that also takes a framework's tensor: on a GPU, in bfloat16, or with a gradient."""
    if not hasattr(values, "detach"):
        return np.asarray(values)
    tensor = values.detach().cpu()
    if str(tensor.dtype).endswith("bfloat16"):
        return np.asarray(tensor.float().numpy()).astype(ml_dtypes.bfloat16)
    return np.asarray(tensor.numpy())


def input_type_name(value: Any) -> str:
    """The standard name of the type of a loss's input."""
    try:
        name = type_name("dtype", value, LABEL_TYPES)
    except InputError:
        return type_name("dtype", value, FLOAT_TYPES)
    raise InputTypeError(f"the input must be floating point, not {name}; choose from {', '.join(FLOAT_TYPES)}")


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == ml_dtypes.bfloat16


def largest(name: str) -> float:
    """The largest finite value of a floating-point type."""
    return float(ml_dtypes.finfo(np.dtype(name)).max)


def smallest(name: str) -> float:
    """The least positive value that a floating-point type holds with all its digits."""
    return float(ml_dtypes.finfo(np.dtype(name)).tiny)


def working_type(name: str) -> str:
    """The type in which the loss of such an input is computed."""
    return "float64" if name == "float64" else "float32"


def can_hold(name: str, number: int) -> bool:
    limits = np.iinfo(name)
    return bool(limits.min <= number <= limits.max)


def first_position(mask: Array) -> tuple[int, ...]:
    """The index of the first true element."""
    return tuple(int(index) for index in np.unravel_index(np.argmax(mask), mask.shape))


def convert(name: str, array: Array, dtype: np.dtype[Any] | str, first_row: int = 0) -> Array:
    """Convert an array if nothing but rounding is lost. Messages count rows from `first_row`."""
    dtype = np.dtype(dtype)
    if array.dtype == dtype:
        return array
    if not (is_float(array.dtype) or array.dtype.kind in "iub"):
        raise InputTypeError(f"{name} has type {array.dtype}, but {dtype} is needed")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    lost = np.isfinite(array) & ~np.isfinite(converted) if is_float(dtype) else converted != array
    if lost.any():
        position = first_position(lost)
        found = f"{name} has the value {array[position]} at row {first_row + position[0]}"
        raise InputError(f"{found}, which {dtype} cannot hold")
    return converted
