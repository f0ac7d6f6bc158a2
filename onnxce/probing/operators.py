"""Which of the operators and types that a lowering may use run on the device, and give the CPU's result."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxce.dtypes import FLOAT_TYPES, LABEL_TYPES, TOLERANCES, Array
from onnxce.errors import ProviderError, UnsupportedError
from onnxce.graph.builder import Builder, dtype_of
from onnxce.probing.device import Nodes, ProbedDevice, run_graph, small_graph
from onnxce.runtime.providers import Provider

_OPSETS = (17, 13, 11, 21)
# Small whole numbers, which every type holds. `x` is positive, and has no ties in a row.
_X, _Y = np.arange(24).reshape(4, 6) * 5 % 6 + np.arange(1, 5)[:, None], np.arange(24).reshape(4, 6) % 7 - 2
_INDEX = np.array([[5], [0], [3], [1]], np.int32)


def _unary(name: str) -> Nodes:
    return lambda op, x, y, index: getattr(op, name)(x if name == "Log" else y)


def _binary(name: str) -> Nodes:
    return lambda op, x, y, index: getattr(op, name)(y, x)


def _loss(name: str) -> Nodes:
    return lambda op, x, y, index: getattr(op, name)(y, op.Squeeze(index, axes=[1]), reduction="none")


# Each takes the builder, `x`, `y` and `index`. These are for labels too.
_OF_ANY_TYPE: dict[str, Nodes] = {
    **{name: _binary(name) for name in ("Add", "Equal", "Greater", "Less")},
    **{name: _unary(name) for name in ("Flatten", "Identity", "Transpose")},
    "Cast": lambda op, x, y, index: op.cast(y, "float16" if dtype_of(y) == "float32" else "float32"),
    "Concat": lambda op, x, y, index: op.Concat(x, y, axis=1),
    "Reshape": lambda op, x, y, index: op.Reshape(y, [0, 2, 3]),
    "Slice": lambda op, x, y, index: op.Slice(y, [1], [4], [1]),
    "Squeeze": lambda op, x, y, index: op.Squeeze(op.Reshape(y, [4, 6, 1]), axes=[2]),
    "Unsqueeze": lambda op, x, y, index: op.Unsqueeze(y, axes=[1]),
    "Where": lambda op, x, y, index: op.Where(op.Less(x, y), x, y),
}
_OF_FLOATS: dict[str, Nodes] = {
    **{name: _binary(name) for name in ("Div", "Max", "Mul", "Sub")},
    **{name: _unary(name) for name in ("Abs", "Exp", "Log", "LogSoftmax", "Neg", "Softmax")},
    **{name: _loss(name) for name in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")},
    "ArgMax": lambda op, x, y, index: op.ArgMax(x, axis=1),
    "AveragePool": lambda op, x, y, index: op.AveragePool(
        op.Reshape(y, [1, 1, 1, -1]), kernel_shape=[1, 4], strides=[1, 4]
    ),
    "Gather": lambda op, x, y, index: op.Gather(op.Reshape(y, [-1]), index),
    "GatherElements": lambda op, x, y, index: op.GatherElements(y, index, axis=1),
    "Pad": lambda op, x, y, index: op.Pad(y, [0, 0, 0, 2], 1.0),
    "ReduceMax": lambda op, x, y, index: op.ReduceMax(y, axes=[1]),
    "ReduceSum": lambda op, x, y, index: op.ReduceSum(y, axes=[1]),
}
OPERATORS = _OF_ANY_TYPE | _OF_FLOATS
# A lowering has no way round an operator that lacks one of these types, but it can do without the type.
_NARROWER = {"float64": "float32", "int64": "int32"}


def choose_opset(device: ProbedDevice) -> None:
    """One at which the device runs anything at all."""
    for device.opset in _OPSETS:
        if any(_runs(device, OPERATORS[name], dtype) for name in ("Add", "Exp") for dtype in ("float32", "float16")):
            return
    device.opset = _OPSETS[0]
    device.run(OPERATORS["Add"], _inputs("float32"))  # Its own error says most.
    raise ProviderError(f"{device.full_name} gets the sum of two small matrices wrong")


def operators_and_types(device: ProbedDevice) -> dict[str, Any]:
    """The profile's `operators`, `types` and `refused_types`."""

    def widened(op: Builder, x: ir.Value, y: ir.Value, index: ir.Value) -> ir.Value:
        return op.Add(op.cast(x, "float32"), op.cast(y, "float32"))

    wanted = (*FLOAT_TYPES, *LABEL_TYPES)
    types = [each for each in wanted if _gives(device, widened, each) or _gives(device, OPERATORS["Add"], each)]
    runs = {
        name: {dtype: _runs(device, nodes, dtype) for dtype in types if name in _OF_ANY_TYPE or dtype in FLOAT_TYPES}
        for name, nodes in OPERATORS.items()
    }
    for wide, narrow in _NARROWER.items():
        needed = ("Cast", "ReduceSum") if wide == "float64" else _OF_ANY_TYPE
        if wide in types and any(runs[name].get(narrow) and not runs[name][wide] for name in needed):
            types.remove(wide)
    operators = sorted(name for name in runs if any(runs[name].get(dtype) for dtype in types))
    refused = {name: [dtype for dtype in types if not runs[name].get(dtype, True)] for name in operators}
    return {
        "operators": operators,
        "types": [*types, "bool"] if "Where" in operators else types,
        "refused_types": {name: lacking for name, lacking in refused.items() if lacking},
    }


def has_static_shapes(device: ProbedDevice) -> bool:
    return not _gives(device, lambda op, x, y, index: op.ReduceSum(op.Add(x, y), axes=[1]), "float32", symbolic=True)


def _inputs(dtype: str) -> dict[str, Array]:
    return {"x": _X.astype(dtype), "y": _Y.astype(dtype), "index": _INDEX}


def _runs(device: ProbedDevice, nodes: Nodes, dtype: str) -> bool:
    """Some providers decline a graph that does too little, so the operator is also tried between others."""
    alone = _gives(device, nodes, dtype)
    return bool(_gives(device, partial(_between_others, nodes), dtype) if alone is None else alone)


def _between_others(nodes: Callable[..., ir.Value], op: Builder, x: ir.Value, y: ir.Value, index: ir.Value) -> ir.Value:
    result = op.cast(nodes(op, x, op.Sub(op.Add(y, x), x), index), "float32")
    return op.Mul(result, op.Add(result, 1.0))


def _gives(device: ProbedDevice, nodes: Nodes, dtype: str, **form: bool) -> bool | None:
    """Whether the device gives what the CPU gives in float32, which has a kernel for everything. None if it refuses."""
    with suppress(ProviderError, UnsupportedError):
        got = device.run(nodes, _inputs(dtype), **form).astype(np.float64)
        want = run_graph(Provider(), *small_graph(nodes, _inputs("float32"), device.opset)).astype(np.float64)
        return got.shape == want.shape and np.allclose(got, want, *TOLERANCES["bfloat16"])
    return None
