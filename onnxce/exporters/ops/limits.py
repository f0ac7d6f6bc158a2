"""Checking a configuration, and then the nodes built for it, against the target's profile."""

from collections.abc import Iterable
from itertools import pairwise

import onnx
import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.errors import UnsupportedError
from onnxce.graph.builder import dtype_of, fed_inputs, fixed
from onnxce.targets import Target

_FIRST_BFLOAT16_OPSET = 13
_STATIC_HAZARDS = ("float16_range", "gather_order")  # Their remedies need every size.


def needs_static_shapes(target: Target) -> bool:
    return target.static_shapes or any(map(target.has, _STATIC_HAZARDS))


def has_static_classes_only(target: Target) -> bool:
    return not (target.supports("Shape") and "float64" in target.types)


def check_configuration(config: Configuration, sizes_hint: str | None = None) -> None:
    target = config.target
    first, last = target.opsets[0], min(target.opsets[1], onnx.defs.onnx_opset_version())
    if not first <= config.opset <= last:
        raise _refusal(target, f"takes opsets {first} to {last}, not {config.opset}")
    if unknown := [name for name in target.refused_types if not onnx.defs.has(name)]:
        raise _refusal(target, f"has refused_types for {unknown[0]!r}, which is not an ONNX operator")
    if config.working_dtype not in target.types and config.working_dtype != config.dtype:
        raise _refusal(target, f"has no float32 tensors, in which the loss of {config.dtype} inputs is computed")
    if 0 in config.shape and target.static_shapes:
        raise _refusal(target, f"cannot take the empty shape {config.shape}")
    for dtype in (config.dtype, config.label_dtype):
        if dtype not in target.types:
            raise _refusal(target, f"has no {dtype} tensors; its types are {', '.join(target.types)}")
    if config.dtype == "bfloat16" and config.opset < _FIRST_BFLOAT16_OPSET:
        raise UnsupportedError(f"bfloat16 needs opset {_FIRST_BFLOAT16_OPSET} or later, not {config.opset}")
    if needs_static_shapes(target) and not all(map(fixed, config.shape)):
        hint = sizes_hint or "--shape 32,1000"
        raise _refusal(target, f"needs static shapes, not {config.shape}; give each dimension a size, as in {hint}")
    if config.classes is None and not config.loss.binary and has_static_classes_only(target):
        hint = f"; give each dimension a size, as in {sizes_hint}" if sizes_hint else ""
        raise _refusal(target, f"needs a static number of classes, not {config.shape[config.axis]!r}{hint}")


def check_nodes(target: Target, nodes: Iterable[ir.Node]) -> None:
    for node in nodes:
        if not target.supports(node.op_type):
            raise _refusal(target, f"has no operator {node.op_type}, which this graph needs for {node.name}")
        for value in (*node.inputs, *node.outputs):
            # Constant shapes and axes are int64 on every target, but they do not exist at run time.
            if value is None or value.const_value is not None:
                continue
            maker = value.producer()
            is_index = maker is not None and maker.op_type == "ArgMax"  # Its type is int64 by definition.
            if not is_index and not target.supports(node.op_type, dtype_of(value)):
                raise _refusal(target, f"has no {dtype_of(value)} {node.op_type}, needed for {node.name}")
            if target.max_rank is not None and value.shape is not None and len(value.shape) > target.max_rank:
                raise _refusal(target, f"takes rank {target.max_rank} at most, not the shape {value.shape}")


def check_inputs(target: Target, graph: ir.Graph) -> None:
    for earlier, later in pairwise(fed_inputs(graph) if target.has("unused_inputs") else ()):
        if later.uses() and not earlier.uses():
            raise _refusal(target, f"mixes up the inputs of a graph whose outputs do not depend on {earlier.name!r}")


def _refusal(target: Target, reason: str) -> UnsupportedError:
    return UnsupportedError(f"target {target.name!r} {reason}")
