"""Element-wise steps that keep their meaning at zero and infinity."""

import math

import onnx_ir as ir

from onnxce.graph.builder import Builder, dtype_of


def weighted(op: Builder, coefficient: ir.Value, values: ir.Value) -> ir.Value:
    """`coefficient * values`, where zero times infinity is zero."""
    absent = op.Equal(coefficient, 0.0, name="absent")
    return op.Where(absent, 0.0, op.Mul(coefficient, values, name="product"), name="weighted")


def is_finite(op: Builder, values: ir.Value) -> ir.Value:
    """Works too where infinity and NaN are only the largest numbers."""
    return op.Less(op.Abs(values), math.inf, name="finite")


def choice(op: Builder, condition: ir.Value, yes: float, no: float, like: ir.Value, name: str) -> ir.Value:
    """`Where` between two numbers, in the type of `like`."""
    return op.Where(condition, op.constant(yes, dtype_of(like)), no, name=name)


def filled_like(op: Builder, like: ir.Value, number: float) -> ir.Value:
    """A number in the shape of `like`, without the shape arithmetic that accelerators leave to the CPU."""
    return choice(op, op.Less(like, 0.0, name="either_way"), number, number, like, "filled")


def or_one(op: Builder, divisor: ir.Value) -> ir.Value:
    return op.Where(op.Equal(divisor, 0.0, name="is_zero"), 1.0, divisor, name="divisor")
