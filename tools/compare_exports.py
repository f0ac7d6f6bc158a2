"""Compare the graphs that two commits export, so that a change to the exporters can be proved harmless.

Each tree exports the same seeded configurations through the public interface, in a process of its own.
Graphs count as equal when their bytes are, but for the names of nodes and inner values.
"""

import hashlib
import json
import random
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

sys.path.append(str(Path(__file__).resolve().parent.parent))  # Last, so that `--tree` supplies onnxce.

from tests.tiny_models import classifier, language_model
from tools.commits import parser_for_commits, results_at

TARGETS = ("onnx", "cpu", "cuda", "tensorrt", "openvino", "webgpu", "qnn", "ipu", "portable")
OUTPUTS = ("loss", "total_weight", "softmax", "log_prob", "grad")
HEADS = ("matmul", "bias", "tied", "int8", "tied int8", "float16", "nbits")
# With the class axis. Their sizes reach blocks, padding, stacks, tiles and symbolic dimensions.
SHAPES = [
    ((8, 5), -1),
    (("batch", 10), -1),
    (("batch", "classes"), -1),
    ((3, 50257), -1),
    ((2, 70000), -1),
    ((4096, 10), -1),
    ((2048, 4000), -1),
    ((2039, 4000), -1),
    ((2**20, 10), -1),
    ((2, 7, 300), -1),
    (("batch", "length", 1000), -1),
    ((2, 300, 4), 1),
    ((8, 19, 256, 256), 1),
    (("batch", 21, "height", "width"), 1),
    ((2, 3, 2, 3, 2), 2),
]

Case = dict[str, Any]


def cases(count: int) -> Iterator[Case]:
    draw = random.Random(0)
    for number in range(count):
        shape, axis = draw.choice(SHAPES)
        case: Case = {
            "target": draw.choice(TARGETS),
            "lowering": draw.choice(["auto", "auto", "primitive", "sce", "nll"]),
            "outputs": draw.choice([["loss"], ["loss"], list(OUTPUTS), draw.sample(OUTPUTS, 2)]),
        }
        if number % 5:
            dtype = draw.choice(["float32", "float32", "float16", "float16", "bfloat16", "float64"])
            case |= {"shape": shape, "dtype": dtype, "opset": draw.choice([None, None, None, 11, 13, 18])}
        else:
            model = draw.choice(["classifier", *HEADS])
            shape, axis = ((5,) if model == "classifier" else (300,)), -1
            dims = {"batch": 4} | ({} if model == "classifier" else {"sequence": 16})
            case |= {"model": model, "dims": draw.choice([{}, dims, dims]), "loss_only": draw.random() < 0.6}
            case |= {"shift": model != "classifier" and draw.random() < 0.5}
        yield case | {"loss": _loss(draw, axis, shape[axis])}


def _loss(draw: random.Random, axis: int, classes: int | str) -> Case:
    listed = [1 + index % 7 / 4 for index in range(classes)] if isinstance(classes, int) else None
    loss = {
        "input_kind": draw.choice(["logits", "logits", "logits", "probs", "log_probs"]),
        "axis": axis,
        "soft_label": draw.random() < 0.2,
        "keepdims": draw.random() < 0.2,
        "weight": draw.choice([None, None, "input", listed]),
        "ignore_index": draw.choice([-100, 0, 255]),
        "label_smoothing": draw.choice([0, 0, 0, 0.1, 1]),
        "reduction": draw.choice(["mean", "mean", "sum", "none"]),
        "convention": draw.choice(["paddle", "torch"]),
    }
    return {name: value for name, value in loss.items() if name != "ignore_index" or not loss["soft_label"]}


def digest(case: Case) -> str:
    import onnxce

    options = dict(case)
    loss, name = onnxce.Loss(**options.pop("loss")), options.pop("model", None)
    try:
        if name is None:
            model = onnxce.export(loss, **options)
        else:
            model = onnxce.attach(classifier() if name == "classifier" else language_model(name), loss, **options)
    except onnxce.OnnxceError:
        return "refused"
    number_names(model.graph, {value.name: value.name for value in (*model.graph.input, *model.graph.output)})
    return hashlib.sha256(model.SerializeToString(deterministic=True)).hexdigest()


def number_names(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    """Name each value that is not in `names` by its first appearance."""

    def renamed(name: str) -> str:
        return name and names.setdefault(name, f"#{len(names)}")

    for node in graph.node:
        node.name = ""
        node.input[:], node.output[:] = list(map(renamed, node.input)), list(map(renamed, node.output))
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            body.name = ""
            number_names(body, names)
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = renamed(value.name)


def main() -> None:
    parser = parser_for_commits(__doc__)
    parser.add_argument("--count", type=int, default=1500, help="how many configurations to draw")
    arguments = parser.parse_args()
    drawn = list(cases(arguments.count))
    if arguments.tree:
        sys.path.insert(0, arguments.tree)
        with warnings.catch_warnings(action="ignore"):
            print(json.dumps(list(map(digest, drawn))))
        return
    before, after = results_at((arguments.before, arguments.after), __file__, "--count", str(arguments.count))
    changed = [(case, old, new) for case, old, new in zip(drawn, before, after, strict=True) if old != new]
    for case, old, new in changed[:20]:
        print(f"{old[:8]} -> {new[:8]}: {str(case)[:400]}")
    refused = before.count("refused")
    print(f"{len(changed)} of {len(drawn)} configurations changed ({len(drawn) - refused} graphs, {refused} refusals)")
    sys.exit(bool(changed))


if __name__ == "__main__":
    main()
