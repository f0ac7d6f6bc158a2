"""What a model's last nodes show of its scores, without running it."""

from typing import NamedTuple

import onnx_ir as ir

from onnxce.graph.host import origin

_MATRIX_PRODUCTS = ("FusedMatMul", "Gemm", "MatMul", "MatMulInteger", "MatMulNBits", "QGemm", "QLinearMatMul")
_LINEAR = (*_MATRIX_PRODUCTS, "Conv", "ConvInteger", "ConvTranspose", "QLinearConv")
_SQUASHING = ("Clip", "Exp", "HardSigmoid", "LpNormalization", "Normalizer", "QLinearSoftmax", "Sigmoid", "Softmax")
_OF_SIZES = ("DynamicQuantizeLinear", "Shape", "Size")  # They give a scale or a shape, not the scores.


class Tail(NamedTuple):
    """The nodes after the model's last linear layers.

    It `is_linear` if the scores come from such layers alone, and so are no probabilities. It `squashes` if it has a
    node that could make probabilities. `classes_are_last` says that a matrix product has put them on the last axis.
    """

    is_linear: bool
    squashes: bool
    classes_are_last: bool


def tail_of(model: ir.Model, scores: ir.Value) -> Tail:
    operators, has_input, seen, waiting = set[str](), False, set[ir.Value](), [scores]
    while waiting:
        if (value := waiting.pop()) in seen:
            continue
        seen.add(value)
        if (node := value.producer()) is None:
            has_input |= not value.is_initializer()
            continue
        divides = node.op_type == "Div" and node.inputs[1] and ir.convenience.get_const_tensor(node.inputs[1]) is None
        operators.add("Normalizer" if divides else node.op_type)
        # A product of probabilities may only merge classes.
        is_layer = node.op_type in _LINEAR and origin(model, node.inputs[0], ["Softmax"]) is None
        if not (is_layer or node.op_type in _OF_SIZES):
            waiting += filter(None, node.inputs)
    squashes = not operators.isdisjoint(_SQUASHING)
    are_last = not operators.isdisjoint(_MATRIX_PRODUCTS) and "Transpose" not in operators
    return Tail(not (squashes or has_input), squashes, are_last)
