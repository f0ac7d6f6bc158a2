"""Finding a position whose outputs are not numbers, and saying why."""

from collections.abc import Mapping

import numpy as np

from onnxce.dtypes import Array, is_float, largest
from onnxce.models.measurements import mass, peak
from onnxce.targets.target import Target

NAMES_AND_MENDS = "names the node, and `onnxce repair` may mend it"


def broken_positions(outputs: Mapping[str, Array], input_kind: str, device: Target) -> Array:
    """A device without NaN and infinity gives plausible figures there, but its largest score tells."""
    limit = largest("float16") if device.has("no_infinity") else np.inf
    highest = outputs[peak.__name__]
    broken = np.isnan(outputs["loss"]) | ~((np.abs(highest) if input_kind == "logits" else highest) < limit)
    # The loss of probabilities reads the label's class alone, but their sum reads every class.
    if input_kind != "logits" and mass.__name__ in outputs:
        broken |= np.isnan(outputs[mass.__name__])
    return np.asarray(broken)


def cause_in_model(
    model_name: str, scores: Array, inputs: Mapping[str, Array], input_kind: str, has_float16: bool
) -> str:
    """`scores` are one position's on the CPU, and `inputs` its example's."""
    scores = scores.astype(np.float64)
    if np.isfinite(scores).all() and input_kind == "logits":
        if not has_float16:
            return f"{model_name}'s scores there, from {scores.min():.4g} to {scores.max():.4g}, overflow in the loss"
        escape = "only where it computes in float32 without storing that tensor, as it may with --no-fuse"
        return f"an overflow of float16 inside {model_name}, which the CPU escapes {escape}"
    if np.isfinite(scores).all():
        return f"{model_name}'s output there, from {scores.min():.4g} to {scores.max():.4g}, is not {input_kind}"
    kind = "has a NaN" if np.isnan(scores).any() else "has +inf" if np.isposinf(scores).any() else "is all -inf"
    infinite = [name for name, array in inputs.items() if is_float(array.dtype) and np.isinf(array).any()]
    why = ", as after an overflow of float16" if has_float16 else ""
    if infinite:
        why = f", and {infinite[0]} has an infinity"
    return f"{model_name}'s output there {kind}{why}"


def cause_on_device(highest: float, loss: float, device: Target) -> str:
    """Of a position that has this largest score and loss on the CPU."""
    found = f"on the CPU the largest score there is {highest:.4g} and the loss {loss:.4g}"
    if not device.has("float16_range"):
        why = "so the device is at fault, or a float16 tensor of the model overflows there"
    elif max(abs(highest), loss) > largest("float16"):
        why = "an overflow of float16, in which this device computes"
    else:
        why = "so the device is at fault, perhaps by an overflow or underflow of float16"
    return f"{found}, {why}; `onnxce diff` {NAMES_AND_MENDS}"
