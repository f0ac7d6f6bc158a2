"""Recognising the linear layer that a model ends in, so that it can be run on a few rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxce.graph.builder import Builder, declare, dtype_of, is_standard, shape_of
from onnxce.graph.stages import stage_of

PER_BATCH_QUANTISERS = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
# Operators through which a constant stays a constant of the same rank.
_ON_WEIGHTS = {"Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Transpose"}


class NoHeadError(Exception):
    """Says why a model's last layer cannot be fused."""


@dataclass(frozen=True)
class Head:
    """`nodes` lead from `hidden` to `logits`, and treat each row on its own."""

    hidden: ir.Value
    nodes: tuple[ir.Node, ...]
    logits: ir.Value

    @property
    def dequantises(self) -> bool:
        """If so, ONNX Runtime's choice of kernel depends on which graph its nodes are in."""
        makers = (operand.producer() for node in self.nodes for operand in node.inputs[1:] if operand is not None)
        return any(is_standard(maker, "DequantizeLinear") for maker in makers)

    def apply(self, op: Builder, rows: ir.Value, classes: int) -> ir.Value:
        """The logits of a matrix of hidden rows."""
        original = self.hidden
        for node in self.nodes:
            operands = [rows if operand is original else operand for operand in node.inputs]
            if node.op_type == "MatMul" and (embedding := _before_transpose(operands[1])) is not None:
                rows = op.Gemm(rows, embedding, transB=1, name="product")  # Saves a transposed copy of it.
            else:
                rows = op.replay(node, [_dequantised_here(op, operand) for operand in operands])
            original = node.outputs[0]
        return op.with_size(declare(rows, dtype_of(self.logits), (None, None)), 1, classes)


def find_head(logits: ir.Value) -> Head:
    nodes: list[ir.Node] = []
    value: ir.Value | None = logits
    while value is not None and (node := value.producer()) is not None:
        nodes.insert(0, node)
        if weight := _weight_of_product(node):
            hidden = node.inputs[0]
            assert hidden is not None
            if stage_of(node) != stage_of(nodes[-1]):
                raise NoHeadError("its linear layer is in an earlier stage than its logits")
            if not hidden.is_graph_input() or hidden.shape is None:  # The model's inputs stay as they are declared.
                width = None if hidden.shape is None else shape_of(hidden)[-1]
                declare(hidden, _float_type(weight), (*shape_of(logits)[:-1], width))
            return Head(hidden, tuple(nodes), logits)
        value = _passes_through(node)
    if any(node.op_type in PER_BATCH_QUANTISERS for node in _ancestors(logits, depth=6)):
        raise NoHeadError("its activations are quantised per batch, so fusing would change the result")
    raise NoHeadError("the model does not end in a linear layer that onnxce knows")


def _dequantised_here(op: Builder, value: ir.Value | None) -> ir.Value | None:
    """ONNX Runtime merges a DequantizeLinear with its product into an integer kernel, which rounds in its own way.

    It does so where the two are in one graph, and no other node shares their constants. In just that
    case they move into the tile together, so that fusing changes nothing.
    """
    node = None if value is None else value.producer()
    if node is None or node.op_type != "DequantizeLinear":
        return value
    shared = any(len(operand.consumers()) > 1 for operand in (*node.inputs, value) if operand is not None)
    return value if shared else _copied(op, value)


def _copied(op: Builder, constant: ir.Value | None) -> ir.Value | None:
    if constant is None:
        return None
    if (node := constant.producer()) is None:
        return op.own_copy(constant)
    return op.replay(node, [_copied(op, operand) for operand in node.inputs])


def _before_transpose(weight: ir.Value | None) -> ir.Value | None:
    node = None if weight is None else weight.producer()
    if node is None or node.op_type != "Transpose" or list(node.attributes.get_ints("perm", (1, 0))) != [1, 0]:
        return None
    matrix = node.inputs[0]
    return matrix if matrix is not None and matrix.is_initializer() else None


def _weight_of_product(node: ir.Node) -> ir.Value | None:
    """If the node multiplies rows by constant weights, the operand that has the rows' type."""
    others = [operand for operand in node.inputs[1:] if operand is not None]
    if node.op_type == "MatMulNBits" and node.domain == "com.microsoft":
        return others[1] if all(_constant_rank(operand) is not None for operand in others) else None
    if not is_standard(node, "MatMul", "Gemm") or node.attributes.get_int("transA"):
        return None
    return others[0] if _constant_rank(others[0]) == 2 and all(map(_is_bias, others[1:])) else None


def _passes_through(node: ir.Node) -> ir.Value | None:
    """The operand that carries the rows through a bias or a cast."""
    if not is_standard(node):
        return None
    if node.op_type in ("Cast", "Identity"):
        return node.inputs[0]
    if node.op_type == "Add":
        return next((rows for rows, bias in (node.inputs, node.inputs[::-1]) if _is_bias(bias)), None)
    return None


def _is_bias(value: ir.Value | None) -> bool:
    rank = _constant_rank(value)
    if value is not None and rank == 2:
        return value.shape is not None and value.shape[0] == 1
    return rank in (0, 1)


def _constant_rank(value: ir.Value | None) -> int | None:
    """The rank of a value that does not depend on the model's inputs; None for any other."""
    if value is None:
        return None
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return len(tensor.shape)
    node = value.producer()
    if node is None or node.op_type not in _ON_WEIGHTS:
        return None
    ranks = [_constant_rank(operand) for operand in node.inputs if operand is not None]
    return None if None in ranks else ranks[0]


def _float_type(weight: ir.Value) -> str:
    """A weight's type, also in a model that declares none for its inner values."""
    if (tensor := ir.convenience.get_const_tensor(weight)) is not None:
        return tensor.dtype.numpy().name
    node = weight.producer()
    if weight.dtype is not None or node is None:
        return dtype_of(weight)
    if stated := node.attributes.get_int("to") or node.attributes.get_int("output_dtype"):
        return ir.DataType(stated).numpy().name
    source = node.inputs[1 if node.op_type == "DequantizeLinear" else 0]
    assert source is not None
    return _float_type(source)


def _ancestors(value: ir.Value | None, depth: int) -> Iterator[ir.Node]:
    if depth and value is not None and (node := value.producer()) is not None:
        yield node
        for operand in node.inputs:
            yield from _ancestors(operand, depth - 1)
