"""Tiny models that a device refuses or gets wrong, with data; and the check of a repaired one."""

from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

import onnxce
from onnxce.runtime.providers import find_backend
from tests.tiny_models import build, embedded_and_normalised, node, tensor

ROWS, BATCH = 16, 4
MICROSOFT = {"domain": "com.microsoft"}


class Case(NamedTuple):
    model: onnx.ModelProto
    data: dict


def normal(*shape, scale=1.0, dtype="f4"):
    return (np.random.default_rng(sum(shape)).normal(size=shape) * scale).astype(dtype)


def case(nodes, data, weights=None, opset=20):
    """Its output is `y`, in the type of the first float that it is given."""
    weights = weights or {}
    arrays = map(np.asarray, (*data.values(), *weights.values()))
    dtype = next((each.dtype for each in arrays if each.dtype.kind == "f"), "f4")
    inputs = [tensor(name, array.dtype, ["batch", *array.shape[1:]]) for name, array in data.items()]
    model = build(nodes, inputs, [tensor("y", dtype, None)], weights, opset)
    (y,) = on_cpu(model, {name: array[:BATCH] for name, array in data.items()})
    model.graph.output[0].CopyFrom(tensor("y", dtype, ["batch", *y.shape[1:]]))
    return Case(model, data)


def on_cpu(model, inputs):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, providers=["CPUExecutionProvider"]).run(None, inputs)


def on_device(path, provider):
    backend, options = find_backend(onnxce.Provider(provider)), ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices([backend.plugin_device], backend.options)
    return ort.InferenceSession(str(path), options, enable_fallback=False)


def assert_right_on_device(path, provider, original, data, most=0.02):
    """On every batch, by NumPy's own arithmetic."""
    onnx.checker.check_model(path)
    session = on_device(path, provider)
    names = [each.name for each in session.get_inputs()]
    for start in range(0, len(data[names[0]]), BATCH):
        inputs = {name: data[name][start : start + BATCH] for name in names}
        for got, want in zip(session.run(None, inputs), on_cpu(original, inputs), strict=True):
            assert got.shape == want.shape and got.dtype == want.dtype
            assert np.linalg.norm(got.astype(float) - want) <= most * np.linalg.norm(want.astype(float))


X = normal(ROWS, 8, 32)
IDS = np.random.default_rng(0).integers(0, 8, (ROWS, 8))


def one(operator, inputs="x", weights=None, x=X, opset=20, **attributes):
    return case([node(operator, inputs, "y", **attributes)], {"x": x}, weights, opset)


def through_integers(*nodes, **weights):
    """From `ids`, and `flags` that are made of them, to `found`."""
    before = [node("Greater", "ids three", "flags")] if any("flags" in each.input for each in nodes) else []
    return case([*before, *nodes, node("Cast", "found", "y", to=1)], {"ids": IDS}, {"three": np.int64(3), **weights})


def norm(source, name):
    """As T5 and Llama are exported."""
    return [
        node("Pow", f"{source} two", f"{name}_squares"),
        node("ReduceMean", f"{name}_squares last", f"{name}_mean"),
        node("Add", f"{name}_mean epsilon", f"{name}_variance"),
        node("Sqrt", f"{name}_variance", f"{name}_size"),
        node("Div", f"{source} {name}_size", name),
    ]


def of_norm(dtype):
    return {"two": np.array(2, dtype), "last": [-1], "epsilon": np.array(1e-6, dtype)}


def squares(dtype="f4", x=None):
    return case(norm("x", "y"), {"x": normal(ROWS, 8, 32, scale=1000, dtype=dtype) if x is None else x}, of_norm(dtype))


def residual_stream(gains=(1, 300, 3e4, 1e5)):
    nodes, weights, stream = [], of_norm("f4"), "x"
    for layer, gain in enumerate(gains):
        weights |= {f"up{layer}": normal(32, 40 + layer, scale=gain**0.5 / 6)}
        weights |= {f"down{layer}": normal(40 + layer, 32, scale=gain**0.5 / 4)}
        nodes += [
            *norm(stream, f"normal{layer}"),
            node("MatMul", f"normal{layer} up{layer}", f"wide{layer}"),
            node("Relu", f"wide{layer}", f"active{layer}"),
            node("MatMul", f"active{layer} down{layer}", f"branch{layer}"),
            node("Add", f"{stream} branch{layer}", stream := f"stream{layer}"),
        ]
    return case([*nodes, *norm(stream, "y")], {"x": X}, weights)


def product(first=300.0, second=300.0):
    weights = {
        "a": normal(32, 24, scale=first),
        "b": normal(24, 16, scale=second),
        "bias": normal(16, scale=first * second),
    }
    nodes = [node("MatMul", "x a", "hidden"), node("MatMul", "hidden b", "raw"), node("Add", "raw bias", "sum")]
    nodes += [node("Relu", "sum", "active"), node("LayerNormalization", "active gain", "y", epsilon=1e-20)]
    return case(nodes, {"x": X}, weights | {"gain": np.ones(16, "f4")})


def attention():
    """Its scores overflow until they are divided."""
    nodes = [
        node("Mul", "x gain", "queries"),
        node("Transpose", "queries", "keys", perm=[0, 2, 1]),
        node("MatMul", "queries keys", "raw"),
        node("Div", "raw root", "scores"),
        node("Softmax", "scores", "shares"),
        node("MatMul", "shares x", "y"),
    ]
    return case(nodes, {"x": X}, {"gain": np.float32(500), "root": np.float32(2e6)})


def two_masks(dtype):
    mask = np.ones((ROWS, 8, 32), dtype)
    mask[..., 20:] = 0
    nodes = [
        node("Sub", "one mask", "hidden"),
        node("Mul", "hidden lowest", "bias"),
        node("Add", "x bias", "once"),
        node("Add", "once bias", "twice"),
        node("Sigmoid", "twice", "y") if dtype == "f4" else node("Mul", "twice mask", "y"),
    ]
    weights = {"one": np.array(1, dtype), "lowest": np.finfo(dtype).min}
    return case(nodes, {"x": X.astype(dtype), "mask": mask}, weights)


def embedding():
    return Case(embedded_and_normalised()[0], {"x": normal(ROWS, 16, 32)})


def windows(order):
    nodes = [node("Reshape", "x cut", "split"), node("Transpose", "split", "moved", perm=order)]
    return case([*nodes, node("Reshape", "moved flat", "y")], {"x": X}, {"cut": [-1, 2, 4, 2, 4, 4], "flat": [-1, 256]})


def rotary(x, **attributes):
    tables = {"cos": np.cos(normal(8, 4)), "sin": np.sin(normal(8, 4))}
    nodes = [node("RotaryEmbedding", "x ids cos sin", "y", **MICROSOFT, **attributes)]
    return case(nodes, {"x": x, "ids": IDS}, tables)


def skip_norm(operator, inputs):
    first = helper.make_node(operator, inputs.split(), ["normal", "", "", "sum"], name="skip", **MICROSOFT)
    weights = {"gain": normal(32), "shift": normal(32)[::-1], "bias": normal(32) ** 2}
    return case([node("Tanh", "x", "other"), first, node("Mul", "normal sum", "y")], {"x": X}, weights)


def blocked_weights():
    weights = {"q": np.resize(np.arange(-9, 8, dtype="i1"), (32, 8)), "scale": abs(normal(2, 8))}
    nodes = [node("DequantizeLinear", "q scale", "w", axis=0, block_size=16), node("MatMul", "x w", "y")]
    return case(nodes, {"x": X}, weights, 21)


def chain(*steps, x=X, opset=20, **weights):
    """Each step is an operator and its further inputs, and takes the one before."""
    names = ["x", *(f"step{place}" for place in range(1, len(steps))), "y"]
    parts = [step.partition(" ") for step in steps]
    nodes = [
        node(op, f"{source} {rest}", name) for (op, _, rest), source, name in zip(parts, names, names[1:], strict=False)
    ]
    return case(
        nodes,
        {"x": x},
        {name: np.float32(each) if np.isscalar(each) else each for name, each in weights.items()},
        opset,
    )


def softmax_by_hand():
    nodes = [node("Exp", "x", "raised"), node("ReduceSum", "raised last", "sum"), node("Div", "raised sum", "y")]
    return case(nodes, {"x": X * 8}, {"last": [-1]})


def one_faint_batch(scale=1.0):
    """Among many, and not held out."""
    x = normal(64, 8, 32, scale=scale)
    x[20:24] = X[:4] * (1e-4 if scale == 1 else 1e-3)
    return case(norm("x", "y"), {"x": x}, of_norm("f4") | {"epsilon": np.float32(1e-12)})


def one_batch_of_negative_indices():
    ids = np.random.default_rng(0).integers(0, 4, (64, 8, 1))
    ids[20:24] -= 4
    return case([node("GatherElements", "x ids", "y", axis=2)], {"x": normal(64, 8, 32), "ids": ids})


def split_product():
    nodes = [node("MatMul", "x w", "both"), node("Split", "both", "left right", axis=2, num_outputs=2)]
    weights = of_norm("f4") | {"w": normal(32, 64, scale=300)}
    return case([*nodes, node("Add", "left right", "sum"), *norm("sum", "y")], {"x": X * 100}, weights)


def masked_attention():
    """The mask meets the scores before they are divided."""
    model, data = attention()
    model.graph.node[3].input[0] = "masked"
    for step in node("Add", "raw bias", "masked"), node("Mul", "hidden lowest", "bias"):
        model.graph.node.insert(3, step)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.finfo("f4").min, "lowest"))
    model.graph.input.append(tensor("hidden", "f4", ["batch", 1, 8]))
    return Case(model, data | {"hidden": np.tile(np.arange(8) > 4, (ROWS, 1, 1)).astype("f4")})
