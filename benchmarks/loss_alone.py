"""The loss alone, against the bare SoftmaxCrossEntropyLoss node, PyTorch, and one pass over the input."""

import json
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import onnx

import onnxce
from benchmarks.measure import MIB, extra_peak_mib, median_seconds, require_close, run_process, show_table
from benchmarks.standard_graphs import standard_graph
from onnxce.dtypes import TOLERANCES

LOSS = onnxce.Loss(axis=1)
ROUND = [(2048, 50257), (1024, 128256), (16384, 1000), (8, 19, 512, 1024), (1048576, 10)]
AWKWARD = [(2039, 50257), (1021, 128256), (16381, 1000), (7, 19, 509, 1021), (1048573, 10)]  # Primes.
FAR = -100  # As far from zero as the logits of GPT-2.


def make_inputs(shape: tuple[int, ...], dtype: str) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    label = random.integers(0, shape[1], (shape[0], *shape[2:]))
    label[random.random(label.shape) < 0.05] = -100
    return {"input": (3 * random.standard_normal(shape, np.float32)).astype(dtype), "label": label}


def right_answer(inputs: dict[str, np.ndarray]) -> float:
    parts = zip(np.array_split(inputs["input"], 7), np.array_split(inputs["label"], 7), strict=True)
    sums = [onnxce.reference(onnxce.Loss(axis=1, reduction="sum"), *part, outputs=["loss"])["loss"] for part in parts]
    return float(sum(sums) / (inputs["label"] != -100).sum())


def session(kind: str, shape: tuple, dtype: str, provider: str) -> onnxce.Session:
    target = onnxce.Provider(provider).target
    static = kind == "static" or target.static_shapes
    declared = shape if static else ("batch", *shape[1:])
    if kind in ("symbolic", "static"):
        return onnxce.Session(onnxce.export(LOSS, declared, dtype, label_type(provider), target), provider)
    model = standard_graph("sce", declared, dtype, label_type(provider), ignore_index=-100)
    if kind == "floor":
        model.graph.node[0].CopyFrom(onnx.helper.make_node("ReduceMax", ["input"], ["max"], axes=[1]))
        model.graph.node.append(onnx.helper.make_node("ReduceMax", ["max"], ["loss"], keepdims=0))
    # A peer may use the CPU for what the provider lacks, as it would for its users.
    return onnxce.Session(model, onnxce.Provider(provider, allow_fallback=True))


def label_type(provider: str) -> str:
    return "int64" if "int64" in onnxce.Provider(provider).target.types else "int32"


def runner(kind: str, inputs: dict[str, np.ndarray], provider: str) -> Callable[[], float]:
    loaded = session(kind, inputs["input"].shape, inputs["input"].dtype.name, provider)
    feed = inputs | {"label": inputs["label"].astype(label_type(provider))}
    if provider == "cuda":  # Where a model would have left them.
        from onnxruntime import OrtValue

        feed = {name: OrtValue.ortvalue_from_numpy(array, "cuda") for name, array in feed.items()}
    return lambda: float(loaded.run_unchecked(feed)["loss"])


def torch_runners(inputs: dict[str, np.ndarray], provider: str) -> dict[str, Callable[[], float]]:
    import torch

    if provider not in ("cpu", "cuda"):
        return {}
    tensors = [torch.from_numpy(array).to(provider) for array in inputs.values()]
    torch.compiler.reset()
    functions = {
        "eager": torch.nn.functional.cross_entropy,
        "compiled": torch.compile(torch.nn.functional.cross_entropy),
    }
    return {name: partial(lambda function: float(function(*tensors)), function) for name, function in functions.items()}


def speed_rows(shapes: list[tuple[int, ...]], dtype: str, provider: str) -> Iterator[list[str]]:
    columns = ("ours", "far", "eager", "compiled", "floor")
    speeds: dict[str, list[float]] = {name: [] for name in columns}
    for shape in shapes:
        inputs = make_inputs(shape, dtype)
        far = inputs | {"input": inputs["input"] + FAR}
        contenders = {
            "bare": runner("bare", inputs, provider),
            "ours": runner("symbolic", inputs, provider),
            "far": runner("symbolic", far, provider),
            "floor": runner("floor", inputs, provider),
            **torch_runners(inputs, provider),
        }
        want, rtol = right_answer(inputs), TOLERANCES[dtype].rtol
        require_close(f"onnxce on {shape}", contenders["ours"](), want, rtol)
        require_close(f"onnxce on {shape}, far from zero", contenders["far"](), right_answer(far), rtol)
        peers = contenders.keys() & {"bare", "eager", "compiled"}
        marks = {name: "†" for name in peers if not math.isclose(contenders[name](), want, rel_tol=rtol, abs_tol=rtol)}
        seconds = median_seconds(contenders)
        for name in seconds.keys() & columns:
            speeds[name].append(seconds["bare"] / seconds[name])
        ratios = [f"{speeds[name][-1]:.1f}x{marks.get(name, '')}" if name in seconds else "-" for name in columns]
        yield [str(shape), f"{seconds['bare'] * 1000:.3g} ms{marks.get('bare', '')}", *ratios]
    yield [
        "geometric mean",
        "",
        *(f"{statistics.geometric_mean(each):.1f}x" if each else "-" for each in speeds.values()),
    ]


def memory_rows() -> Iterator[list[str]]:
    for shape in (*ROUND, *AWKWARD):
        size = math.prod(shape) * 4 / MIB
        runs = [run_process("-m", __spec__.name, kind, *shape) for kind in ("bare", "symbolic", "static")]
        yield [str(shape), f"{size:,.0f}", *(f"{run.result['extra']:,.0f}" for run in runs)]


def show_speed(provider: str) -> None:
    headings = [
        "Shape",
        "Bare node",
        "onnxce",
        f"onnxce, logits near {FAR}",
        "PyTorch",
        "torch.compile",
        "ReduceMax",
    ]
    for dtype, shapes, words in (
        ("float32", ROUND, "round"),
        ("float32", AWKWARD, "prime"),
        ("float16", ROUND, "round"),
    ):
        title = f"Speed relative to the bare node: {dtype}, {words} row counts, on {provider}. † is out of tolerance."
        show_table(title, headings, speed_rows(shapes, dtype, provider))


def show_memory() -> None:
    headings = ["Shape", "Input", "Bare node", "onnxce, symbolic batch", "onnxce, static"]
    show_table(
        "Extra peak memory in MiB: float32, on cpu, with logits near 0 and far from it.", headings, memory_rows()
    )


def _measure_memory(kind: str, shape: tuple[int, ...]) -> None:
    inputs = make_inputs(shape, "float32")
    run = runner(kind, inputs, "cpu")

    def both_paths() -> None:
        run()
        inputs["input"] += FAR
        run()

    print(json.dumps({"extra": extra_peak_mib(both_paths)}))


if __name__ == "__main__":
    _measure_memory(sys.argv[1], tuple(map(int, sys.argv[2:])))
