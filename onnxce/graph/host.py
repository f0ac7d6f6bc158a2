"""Finding one's way in a user's model, and making room in it."""

import math
from collections.abc import Collection, Iterable, Mapping

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass

from onnxce.errors import InputError, whole_number
from onnxce.graph.builder import Builder, all_values, declare, dtype_of, shape_of

_MOST_LISTED = 12
_MANY_EXAMPLES = 2**20  # So that tensors computed from the weights alone hardly count.
_STATE_NAMES = ("present", "last_hidden_state", "hidden_states", "pooler_output")
_MADE_BY = {"probs": ("Softmax", "QLinearSoftmax"), "log_probs": ("LogSoftmax",)}
# Operators that pass values on much as they are.
_CARRIERS = {
    "Cast",
    "Clip",
    "DequantizeLinear",
    "Flatten",
    "Identity",
    "MaxPool",
    "QuantizeLinear",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
}


def find_logits(model: ir.Model, name: str | None, input_kind: str, flag: str = "--logits") -> ir.Value:
    """The tensor of this name, or else the one output that can hold class scores. `flag` is for messages."""
    graph = model.graph
    candidates = [value for value in graph.outputs if _may_be_scores(value)]
    if name is not None:
        values = (*graph.inputs, *(value for node in graph for value in node.outputs))
        found = [value for value in values if value.name == name]
        problem = f"the model has no tensor named {name!r}"
    else:
        found = [value for value in candidates if _looks_like(model, value, input_kind)] or candidates
        problem = "cannot tell which output holds the logits" if found else "no output looks like floating-point logits"
    if len(found) != 1:
        listed = [f"{value.name} {value.dtype} {value.shape}" for value in candidates or graph.outputs]
        raise InputError(
            f"{problem}; name a tensor with {flag}. "
            f"{'Candidates' if candidates else 'Outputs'}: {'; '.join(listed[:_MOST_LISTED])}"
        )
    logits = found[0]
    if logits.dtype is None or logits.shape is None:
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
    if input_kind != "probs" and (softmax := _origin(model, logits, _MADE_BY["probs"])) is not None:
        # A second softmax gives a plausible loss, and a wrong one.
        before = softmax.inputs[0] if softmax.op_type == "Softmax" and softmax.graph is graph else None
        raise InputError(
            f"{logits.name!r} comes from a {softmax.op_type}, so it holds probabilities, not {input_kind}; use "
            + (f"{flag} {before.name}, or " if before else "")
            + "--input-kind probs with eval and attach"
        )
    return logits


def _may_be_scores(value: ir.Value) -> bool:
    is_float = isinstance(value.type, ir.TensorType) and value.type.dtype.is_floating_point()
    is_state = str(value.name).startswith(_STATE_NAMES)
    return is_float and not is_state and (value.shape is None or len(value.shape) >= 2)


def _looks_like(model: ir.Model, value: ir.Value, input_kind: str) -> bool:
    if input_kind == "logits":
        return str(value.name).lower() == "logits"
    return _origin(model, value, _MADE_BY[input_kind]) is not None


def _origin(model: ir.Model, value: ir.Value | None, operators: Collection[str]) -> ir.Node | None:
    """The node of one of these operators whose values `value` carries, if there is one."""
    while value is not None and (node := value.producer()) is not None:
        if node.op_type in operators:
            return node
        if (function := model.functions.get(node.op_identifier())) is not None:
            value = function.outputs[value.index() or 0]
        else:
            value = node.inputs[0] if node.op_type in _CARRIERS else None
    return None


def shielded(op: Builder, model: ir.Model, logits: ir.Value) -> ir.Value:
    """Quantised logits behind a node that changes nothing, and that ONNX Runtime's QDQ rewrites stop at.

    Reaching into the loss, they abort the process at an `If`, or pick another integer kernel for the model.
    """
    if _origin(model, logits, ["DequantizeLinear"]) is None:
        return logits
    twin = declare(op.Max(logits, -math.inf, name="dequantised"), dtype_of(logits), shape_of(logits))
    if logits.is_graph_output():  # A second use of the DequantizeLinear would change the kernel too.
        model.graph.outputs[model.graph.outputs.index(logits)] = twin
        logits.name, twin.name = twin.name, logits.name
    return twin


def fix_dimensions(model: ir.Model, sizes: Mapping[str, int]) -> None:
    """Give sizes to the symbolic dimensions of the model's inputs, wherever they appear."""
    known = {size for value in model.graph.inputs if value.shape is not None for size in shape_of(value)}
    for name, size in sizes.items():
        whole_number(f"the dimension {name!r}", size, 0)
        if name not in known:
            names = sorted(size for size in known if isinstance(size, str))
            raise InputError(f"the model's inputs have no dimension {name!r}; they have {names}")
    for value in all_values(model.graph) if sizes else ():
        if value.shape is not None:
            value.shape = ir.Shape(
                [sizes.get(size, size) if isinstance(size, str) else size for size in shape_of(value)]
            )


def widest_tensor(model: ir.Model) -> int | None:
    """The most numbers that any tensor holds for one example, if every size can be inferred. It edits the model."""
    drop_unused(model)
    computed = [value for node in model.graph.all_nodes() for value in node.outputs if value.name]
    for value in computed:
        value.shape = None  # A declaration may be stale.
    for value in model.graph.inputs:
        if value.shape and not value.is_initializer():
            value.shape = ir.Shape([_MANY_EXAMPLES, *value.shape[1:]])
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    shapes = [value.shape for value in computed]
    if model.functions or any(shape is None or shape.is_dynamic() for shape in shapes):
        return None
    return max((math.prod(shape.numpy()) for shape in shapes if shape), default=0) // _MANY_EXAMPLES


def free_names(model: ir.Model, names: Iterable[str]) -> None:
    """Rename inner tensors that have one of these names. The model's inputs and outputs keep theirs."""
    values = list(all_values(model.graph))
    taken = {value.name for value in values}
    for name in set(names) & taken:
        renamed = f"model/{name}"
        while renamed in taken:
            renamed += "_"
        for value in values:
            if value.name != name:
                continue
            if value in model.graph.outputs:
                raise InputError(f"the model has an output named {name!r} already; --loss-only drops its outputs")
            if value in model.graph.inputs and not value.is_initializer():
                raise InputError(f"the model has an input named {name!r} already")
            value.name = renamed


def drop_unused(model: ir.Model) -> None:
    RemoveUnusedNodesPass()(model)
