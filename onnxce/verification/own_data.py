"""The user's own arrays as cases."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from onnxce.configuration import Configuration
from onnxce.dtypes import convert, first_position, largest
from onnxce.errors import InputError, blaming, flag_of, match_name
from onnxce.files import PathLike
from onnxce.findings import stop
from onnxce.graph.signature import TensorSpec
from onnxce.loss import WEIGHTS
from onnxce.npy_files import Openers, open_mapping, open_npz
from onnxce.numpy_reference import reference
from onnxce.verification.cases import Case, check_size, rounded

Data = PathLike | Mapping[str, ArrayLike]

FAMILY = "your data"


def own_cases(config: Configuration, precision: str, data: Data) -> list[Case]:
    """The data in the graph's types. For a fixed batch it is cut up, and the last piece wraps round."""
    with ExitStack() as resources, blaming(FAMILY if isinstance(data, Mapping) else data):
        return _cases(config, precision, open_mapping(data) if isinstance(data, Mapping) else open_npz(data, resources))


def _cases(config: Configuration, precision: str, openers: Openers) -> list[Case]:
    needed, arrays = config.inputs(), {}
    for name in needed:
        stored = openers[match_name(openers, [name, f"{name}s"], repr(name))]()
        if not stored.shape:
            raise InputError(f"{name} is a single number, not an array")
        check_size(stored.shape)
        arrays[name] = stored.rows(0, stored.shape[0])
    config.loss.check_arrays(**arrays)
    for name in sorted(openers.keys() & set(WEIGHTS) - needed.keys()):
        remedy = f"give the loss that input, with {flag_of(name)} input"
        stop("no_effect", f"the array {name!r} would have no effect; {remedy}")
    losses = reference(replace(config.loss, reduction="none"), **arrays, outputs=["loss"], grad_scale=1)["loss"]
    if np.isnan(losses).any():
        place = first_position(np.isnan(losses))
        raise InputError(f"the loss is NaN at {place}: the input is NaN or not {config.loss.input_kind}")
    if config.loss.input_kind != "probs":  # A mask such as -1e9 is -inf in float16.
        arrays["input"] = np.where(arrays["input"] < -np.float64(largest(precision)), -np.inf, arrays["input"])
    for name, (dtype, _) in needed.items():
        arrays[name] = convert(name, arrays[name], dtype)
        if dtype == config.dtype:
            arrays[name] = rounded(convert(name, arrays[name], precision), precision, dtype)

    shape, batch = arrays["input"].shape, config.shape[0]
    in_pieces = isinstance(batch, int) and batch > 0 and shape[0] > 0
    is_unweighted = config.loss.binary and not (config.loss.weight_inputs or config.loss.weight_lengths)
    in_pieces = in_pieces and (config.axis != 0 or is_unweighted)
    if not TensorSpec(arrays["input"].dtype, config.shape).fits((int(batch or 0), *shape[1:]) if in_pieces else shape):
        raise InputError(f"input has shape {shape}, but the graph takes {config.shape}")
    if not in_pieces:
        return [Case(FAMILY, {name: arrays[name] for name in needed})]
    assert isinstance(batch, int)
    pieces = (np.arange(start, start + batch) % shape[0] for start in range(0, shape[0], batch))
    return [
        Case(FAMILY, {name: arrays[name] if name in WEIGHTS else arrays[name][rows] for name in needed})
        for rows in pieces
    ]
