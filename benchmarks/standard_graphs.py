"""The bare graphs that other exporters write, and the inputs on which accelerators get them wrong."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper


def standard_graph(
    operator: str, shape: tuple, dtype: str, label_dtype: str = "int64", **attributes
) -> onnx.ModelProto:
    """SoftmaxCrossEntropyLoss (`"sce"`), or LogSoftmax and NegativeLogLikelihoodLoss (`"nll"`), on axis 1."""
    if operator == "sce":
        nodes = [helper.make_node("SoftmaxCrossEntropyLoss", ["input", "label"], ["loss"], **attributes)]
    else:
        nodes = [
            helper.make_node("LogSoftmax", ["input"], ["log_prob"], axis=1),
            helper.make_node("NegativeLogLikelihoodLoss", ["log_prob", "label"], ["loss"], **attributes),
        ]

    def tensor(name: str, element: str, sizes: tuple) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(element)), sizes)

    inputs = [tensor("input", dtype, shape), tensor("label", label_dtype, (shape[0], *shape[2:]))]
    graph = helper.make_graph(nodes, "standard", inputs, [tensor("loss", dtype, ())])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def _masked(logits: np.ndarray, label: np.ndarray) -> None:
    label %= logits.shape[1] // 2
    logits[:, logits.shape[1] // 2 :] = -np.inf


def _peak(height: float) -> Callable[[np.ndarray, np.ndarray], None]:
    def shape(logits: np.ndarray, label: np.ndarray) -> None:
        logits[np.arange(len(label)), label] = height

    return shape


def _largest_16(logits: np.ndarray, label: np.ndarray) -> None:
    logits[:, 0] = 16


def _far_labels(logits: np.ndarray, label: np.ndarray) -> None:
    label[:] = logits.shape[1] - 1 - np.arange(len(label))
    logits[np.arange(len(label)), label] = 8


# Name: the shape, the logits' standard deviation, and what else is done to them.
HARD_INPUTS = {
    "ordinary logits": ((64, 40), 1, None),
    "standard deviation 100": ((64, 40), 100, None),
    "half of the classes -inf": ((64, 40), 1, _masked),
    "many logits 88 below the largest": ((64, 1000), 60, None),
    "largest logit 16": ((64, 1000), 1, _largest_16),
    "128,256 classes, peaked": ((4, 128256), 1, _peak(14)),
    "128,256 classes, flat": ((4, 128256), 0, None),
    "labels above 65,536": ((4, 70000), 1, _far_labels),
    "mean over 100,000 rows": ((100000, 10), 2, None),
}


def hard_input(name: str) -> dict[str, np.ndarray]:
    shape, deviation, change = HARD_INPUTS[name]
    random = np.random.default_rng(0)
    logits, label = random.standard_normal(shape) * deviation, random.integers(0, shape[1], shape[0])
    if change:
        change(logits, label)
    return {"input": logits.astype(np.float16), "label": label.astype(np.int32)}
