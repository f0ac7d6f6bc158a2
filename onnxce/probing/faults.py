"""A probe for each hazard and limit of a profile. The remedies are in `exporters/ops/`.

A probe gives what it saw go wrong, or None. It is given the profile so far, which has every remedy not yet tried.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from onnxce.dtypes import TOLERANCES, Array, largest
from onnxce.errors import ProviderError
from onnxce.exporters.ops.limits import needs_static_shapes
from onnxce.graph.builder import Builder
from onnxce.loss import Loss
from onnxce.probing.device import LossProbe, Nodes, ProbedDevice
from onnxce.probing.operators import OPERATORS
from onnxce.targets import Target

Probe = Callable[[ProbedDevice, Target], str | None]

MOST_LONG_REDUCTIONS = 65535  # The most workgroups along one axis, in the APIs of GPUs.
_ORDINARY = ("ordinary", "first and last class")


def _row(*values: float, dtype: str = "float32") -> Array:
    return np.array([values], dtype)


def _differs(
    device: ProbedDevice, what: str, nodes: Nodes, want: Array, *, keep_unused: bool = False, **inputs: Array
) -> str | None:
    try:
        got = device.run(nodes, inputs, keep_unused=keep_unused).astype(np.float64).ravel()
    except ProviderError as error:
        return f"{what}: {error}"
    is_right = got.size == want.size and np.isclose(got, want.ravel(), *TOLERANCES["bfloat16"], equal_nan=True)
    if np.all(is_right):
        return None
    first = int(np.argmin(is_right))
    return f"{what} gives {got[first]:.6g}, not {want.flat[first]:.6g}"


def _twice_scaled(op: Builder, x: ir.Value, by: ir.Value) -> ir.Value:
    return op.Mul(op.Mul(x, by), by)


def _long_reductions(device: ProbedDevice, _: Target) -> str | None:
    """Counts just above a square leave the most spare workgroups, which may reach out of bounds."""
    for rows in (256**2 + 1, 362**2 + 1):
        x = np.resize(np.arange(61, dtype=np.float32), (rows, 64)) + np.arange(rows, dtype=np.float32)[:, None] % 100
        what = f"ReduceMax to {rows:,} results"
        fault = _differs(device, what, lambda op, x: op.ReduceMax(x, axes=[1]), x.max(1), x=x)
        device.start_afresh()
        if fault:
            return fault
    return None


def _float16_range(device: ProbedDevice, _: Target) -> str | None:
    what, by = "a million over 10,000", _row(0.01, 0.01)
    return _differs(device, what, _twice_scaled, _row(100, -100), x=_row(1e6, -1e6), by=by)


def _no_infinity(device: ProbedDevice, _: Target) -> str | None:
    x = _row(math.inf, -math.inf)
    fault = _differs(device, "a part of infinity", _twice_scaled, x, x=x, by=_row(0.01, 0.01))
    return fault or _differs(device, "Log(0)", lambda op, x: op.Log(x), _row(-math.inf, 0), x=_row(0, 1))


def _exp_underflow(device: ProbedDevice, _: Target) -> str | None:
    x = _row(-20, -50, -90, -100, -200, -1000, -30000, -math.inf)
    return _differs(device, "Exp far below 0", lambda op, x: op.Exp(x), np.zeros_like(x), x=x)


def _drops_nan(device: ProbedDevice, target: Target) -> str | None:
    for what, nodes in ("Exp(NaN)", lambda op, x: op.Exp(x)), ("Max(NaN, -40)", lambda op, x: op.Max(x, -40.0)):
        try:
            got = float(device.run(nodes, {"x": _row(math.nan, 0)}).flat[0])
        except ProviderError as error:
            return f"{what}: {error}"
        if not (math.isnan(got) or (target.has("no_infinity") and abs(got) >= largest("float16"))):
            return f"{what} gives {got:.6g}"
    return None


def _narrow_int64(device: ProbedDevice, target: Target) -> str | None:
    if "int64" not in target.types:
        return None
    x, y = _row(2**32 + 1, 1, dtype="int64"), _row(1, 1, dtype="int64")
    return _differs(device, "Equal(2³² + 1, 1)", lambda op, x, y: op.Equal(x, y), _row(0, 1), x=x, y=y)


def _unused_inputs(device: ProbedDevice, _: Target) -> str | None:
    inputs = {"unused": _row(1, 2), "x": _row(10, 20), "y": _row(3, 4)}
    what = "10 - 3, after an unused input,"
    return _differs(device, what, lambda op, _, x, y: op.Sub(x, y), _row(7, 16), keep_unused=True, **inputs)


def _in_a_loss(*probes: LossProbe) -> Probe:
    """For a fault that needs the nodes around it."""
    return lambda device, target: device.fault_in(target, *probes)


def takes_a_symbolic_batch(target: Target) -> bool:
    """Its mean is summed in float64, or by pooling."""
    can_sum = "float64" in target.types or (target.supports("Pad") and target.supports("AveragePool"))
    return can_sum and not needs_static_shapes(target)


def _empty_tensors(device: ProbedDevice, target: Target) -> str | None:
    empty = LossProbe(Loss(), ("batch", 4), families=["empty batch"], outputs=Loss().outputs)
    return device.fault_in(target, empty) if takes_a_symbolic_batch(target) else None


# In this order, since the later ones run loss graphs, which need what the earlier ones settle.
# The operators are those that a lowering can do without, and that may be right on small inputs alone.
PROBES: dict[str, Probe] = {
    "max_long_reductions": _long_reductions,
    "float16_range": _float16_range,
    "no_infinity": _no_infinity,
    "exp_underflow": _exp_underflow,
    "drops_nan": _drops_nan,
    "narrow_int64": _narrow_int64,
    "unused_inputs": _unused_inputs,
    "gather_order": _in_a_loss(LossProbe(Loss(weight="input", reduction="none"), (4, 33, 300), families=_ORDINARY)),
    "GatherElements": _in_a_loss(LossProbe(Loss(reduction="none"), (2, 70000), families=["first and last class"])),
    "Pad": _in_a_loss(
        LossProbe(Loss(soft_label=True, reduction="none"), (4, 1009), families=_ORDINARY),
        LossProbe(Loss(), (251, 3), families=_ORDINARY),
    ),
    "empty_tensors": _empty_tensors,
}
OPTIONAL_OPERATORS = [name for name in PROBES if name in OPERATORS]


def precision(device: ProbedDevice, types: list[str]) -> str:
    """By which small steps survive being added to 1. A Transpose keeps a compiler from joining the two nodes."""

    def round_trip(op: Builder, step: ir.Value, one: ir.Value) -> ir.Value:
        return op.Sub(op.Transpose(op.Add(step, one)), op.Transpose(one))

    for name, step in ("float64", 2.0**-40), ("float32", 2.0**-20), ("float16", 2.0**-9):
        dtype = "float64" if name == "float64" else "float32"
        with suppress(ProviderError):
            inputs = {"step": np.full((2, 3), step, dtype), "one": np.ones((2, 3), dtype)}
            if dtype in types and np.allclose(device.run(round_trip, inputs) / step, 1, 0.1):
                return name
    return "bfloat16" if "float32" in types else "float16"


def max_rank(device: ProbedDevice) -> int | None:
    def nodes(op: Builder, x: ir.Value) -> ir.Value:
        return op.ReduceSum(op.Sub(op.Mul(x, x), op.ReduceMax(x, axes=[-1])), axes=[-1])

    for rank in range(4, 9):
        x = np.arange(2**rank, dtype=np.float32).reshape([2] * rank) % 5
        if _differs(device, f"rank {rank}", nodes, (x * x - x.max(-1, keepdims=True)).sum(-1), x=x):
            return rank - 1
    return None


def longest_softmax(device: ProbedDevice) -> tuple[int, str] | None:
    """The longest axis on which float16 rows sum to 1, and what happens at the next."""
    for length in (2**power for power in range(10, 18)):
        x = np.random.default_rng(0).normal(0, [[0], [2]], (2, length)).astype(np.float16)
        try:
            sums = device.run(lambda op, x: op.Softmax(x), {"x": x}).sum(1, np.float64)
        except ProviderError as error:
            return length // 2, f"Softmax of {length:,} values: {error}"
        if not (np.abs(sums - 1) < TOLERANCES["float16"].rtol / 2).all():
            return length // 2, f"Softmax of {length:,} values sums to {max(sums, key=lambda s: abs(s - 1)):.4g}"
    return None
