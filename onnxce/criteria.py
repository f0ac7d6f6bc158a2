"""Reading a framework's criterion object into the arguments of `Loss`. No framework is imported."""

from typing import Any

import numpy as np

from onnxce.dtypes import Array, as_array
from onnxce.errors import InputError, UnsupportedError, brief

_FRAMEWORKS = ("torch", "paddle", "onnxce")
# What each class means, beyond the options that an instance holds.
_MEANINGS: dict[str, dict[str, Any]] = {
    "CrossEntropyLoss": {"axis": 1},
    "NLLLoss": {"axis": 1, "input_kind": "log_probs"},
    "BCELoss": {"binary": True, "soft_label": True, "input_kind": "probs"},
    "BCEWithLogitsLoss": {"binary": True, "soft_label": True},
}
_OPTIONS = ("axis", "convention", "ignore_index", "label_smoothing", "pos_weight", "reduction", "soft_label", "weight")


def loss_arguments(criterion: object) -> dict[str, Any]:
    framework, name = _kind_of(criterion)
    arguments = dict(_MEANINGS[name])
    for option in _OPTIONS:
        value = getattr(criterion, option, getattr(criterion, f"_{option}", None))  # Paddle's NLLLoss has `_weight`.
        if value is not None:
            arguments[option] = value
    if not getattr(criterion, "use_softmax", True):
        arguments["input_kind"] = "probs"
    if arguments.get("binary"):
        return arguments | _along_one_axis({key: as_array(arguments[key]) for key in arguments if "weight" in key})
    return arguments | ({"convention": "torch"} if framework == "torch" else {})


def _kind_of(criterion: object) -> tuple[str, str]:
    for ancestor in type(criterion).__mro__:
        framework = ancestor.__module__.partition(".")[0]
        if framework in _FRAMEWORKS and ancestor.__name__ in _MEANINGS:
            for method in ("forward", "__call__"):
                if getattr(type(criterion), method, None) is not getattr(ancestor, method, None):
                    found = f"{type(criterion).__name__} has a {method} of its own, so it may be another loss"
                    raise UnsupportedError(
                        f"{found} than {ancestor.__name__}; onnxce.torch.export follows any PyTorch module"
                    )
            return framework, ancestor.__name__
    known = ", ".join(_MEANINGS)
    raise InputError(f"expected an instance of PyTorch's, Paddle's or onnxce's {known}, not {brief(criterion)}")


def _along_one_axis(weights: dict[str, Array]) -> dict[str, Any]:
    """The frameworks broadcast a binary loss's weights from the right, so their shape tells the axis."""
    axes = {axis - each.ndim for each in weights.values() for axis in np.flatnonzero(np.array(each.shape) > 1)}
    if len(axes) > 1:
        shapes = ", ".join(f"{name} has shape {each.shape}" for name, each in weights.items())
        raise UnsupportedError(f"a Loss has weights along one axis, but {shapes}; onnxce.torch.export takes any shape")
    return {"axis": next(iter(axes), -1)} | {name: each.ravel() for name, each in weights.items()}
