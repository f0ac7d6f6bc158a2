"""Arithmetic that is safe on a target. Only this folder asks which faults a device has.

The probe that finds each fault is in `probing/faults.py`, under the same name.
"""

from onnxce.exporters.ops.class_axis import ClassAxis
from onnxce.exporters.ops.elementwise import choice, filled_like, is_finite, or_one, weighted
from onnxce.exporters.ops.safe import Ops, read_back

__all__ = ["ClassAxis", "Ops", "choice", "filled_like", "is_finite", "or_one", "read_back", "weighted"]
