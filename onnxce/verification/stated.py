"""Working out which loss a graph claims to be."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from onnxce.configuration import EXPORT_KEYS, LOSS_KEYS, Configuration, read_settings, split_settings
from onnxce.errors import InputError
from onnxce.files import PathLike, known_keys
from onnxce.findings import note
from onnxce.loss import OUTPUTS, Loss
from onnxce.runtime.session import Session

Stated = Loss | PathLike | Mapping[str, Any]
# These choose how a graph is made, and say nothing about the numbers that it should give.
MAKING_KEYS = ("target", "lowering", "opset", "name")


def stated_configuration(session: Session, stated: Stated | None) -> Configuration:
    """The graph's own configuration, or the stated one with the types and shapes that the graph declares."""
    if session.attached_to is not None:
        raise InputError("this is a model with a loss attached; verify takes a loss graph alone, and eval a model")
    if stated is None:
        if session.configuration is None:
            raise InputError("onnxce did not export this graph, so state the loss it should be, with --config FILE")
        return session.configuration

    loss, settings = split_settings(_settings(stated))
    specs = list(session.inputs.values())
    expected = 2 + len(loss.weight_inputs)
    if len(specs) != expected:
        raise InputError(f"this loss takes {expected} inputs, but the graph has {list(session.inputs)}")
    scores, label = (session.inputs[name] for name in input_names(session, loss)[:2])
    named = [name for name in session.outputs if name in OUTPUTS]
    outputs = named if len(named) == len(session.outputs) else settings.get("outputs", ["loss"])
    declared = {"dtype": scores.dtype, "label_dtype": label.dtype, "outputs": outputs}
    if session.configuration is not None and "grad" in outputs:
        settings.setdefault("grad_scale", session.configuration.grad_scale)
    if scores.shape is not None:
        declared["shape"] = scores.shape

    actual = Configuration.from_settings(asdict(loss) | settings | declared)
    claimed = Configuration.from_settings(asdict(loss) | declared | settings)
    sizes = zip(actual.shape, claimed.shape, strict=False)
    differs = {
        "dtype": actual.dtype != claimed.dtype,
        "label_dtype": actual.label_dtype != claimed.label_dtype,
        "outputs": not set(actual.outputs) >= set(claimed.outputs) or len(actual.outputs) > len(session.outputs),
        "shape": len(actual.shape) != len(claimed.shape)
        or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes),
    }
    for key in filter(differs.get, differs):
        has = session.outputs if key == "outputs" else getattr(actual, key)
        raise InputError(f"the configuration says {key} = {getattr(claimed, key)}, but the graph has {has}")
    _note_making(session.configuration, claimed, [key for key in MAKING_KEYS if key in settings])
    # Where only one of them gives a size, that is the size to test.
    shape = [b if isinstance(b, int) else a for a, b in zip(actual.shape, claimed.shape, strict=True)]
    return Configuration.from_settings(asdict(loss) | settings | declared | {"shape": shape})


def _note_making(own: Configuration | None, claimed: Configuration, keys: list[str]) -> None:
    unmet = [key for key in keys if own is None or getattr(claimed, key) not in (getattr(own, key), "auto")]
    if unmet:
        note("made_already", f"the graph is checked as it was made, without the configuration's {', '.join(unmet)}")


def input_names(session: Session, loss: Loss) -> list[str]:
    """The graph's names for `input`, `label` and the weights: those if it uses them, else its own in order."""
    ours = ["input", "label", *loss.weight_inputs]
    return ours if set(ours) == set(session.inputs) else list(session.inputs)


def _settings(stated: Stated) -> dict[str, Any]:
    if isinstance(stated, Loss):
        return asdict(stated)
    if isinstance(stated, str | os.PathLike):
        return read_settings(stated)
    return known_keys("setting", stated, (*LOSS_KEYS, *EXPORT_KEYS))
