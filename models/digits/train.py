"""Train the small digit classifier, and write model.onnx, test.npz and logits.npz beside this script.

The data is the UCI "Optical Recognition of Handwritten Digits" set by E. Alpaydin and C. Kaynak
(CC BY 4.0), in the copy that scikit-learn ships. Needs scikit-learn.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier


def as_onnx(classifier: MLPClassifier) -> onnx.ModelProto:
    arrays = {}
    for layer, weight, bias in zip(("hidden", "head"), classifier.coefs_, classifier.intercepts_, strict=True):
        arrays |= {f"{layer}.weight": weight, f"{layer}.bias": bias}
    graph = helper.make_graph(
        [
            helper.make_node("Gemm", ["pixels", "hidden.weight", "hidden.bias"], ["hidden"], "hidden"),
            helper.make_node("Relu", ["hidden"], ["features"], "relu"),
            helper.make_node("Gemm", ["features", "head.weight", "head.bias"], ["logits"], "head"),
        ],
        "digits",
        [helper.make_tensor_value_info("pixels", onnx.TensorProto.FLOAT, ["batch", 64])],
        [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", 10])],
        [numpy_helper.from_array(array.astype(np.float32), name) for name, array in arrays.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=6)


def main(folder: Path) -> None:
    images, digits = load_digits(return_X_y=True)
    pixels = (images / 16).astype(np.float32)
    train_x, test_x, train_y, test_y = train_test_split(pixels, digits, test_size=0.2, stratify=digits, random_state=0)
    classifier = MLPClassifier((32,), alpha=0.01, max_iter=1000, random_state=0).fit(train_x, train_y)
    hidden = np.maximum(test_x @ classifier.coefs_[0] + classifier.intercepts_[0], 0)
    logits = (hidden @ classifier.coefs_[1] + classifier.intercepts_[1]).astype(np.float32)

    onnx.save(as_onnx(classifier), folder / "model.onnx")
    np.savez_compressed(folder / "test.npz", pixels=test_x, label=test_y.astype(np.int32))
    np.savez_compressed(folder / "logits.npz", input=logits.astype(np.float16), label=test_y.astype(np.int32))
    print(f"held-out accuracy {classifier.score(test_x, test_y):.4f} on {len(test_y)} digits")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
