"""A repeated small call of `onnxce.functional.cross_entropy`, against running a session directly."""

import onnxruntime

import onnxce
from benchmarks.loss_alone import LOSS, make_inputs, right_answer
from benchmarks.measure import median_seconds, require_close, show_table
from benchmarks.standard_graphs import standard_graph


def row(shape: tuple[int, int]) -> list[str]:
    inputs = make_inputs(shape, "float32")
    models = (
        standard_graph("sce", ("batch", shape[1]), "float32", ignore_index=-100),
        onnxce.export(LOSS, shape, target="cpu"),
    )
    bare, same = (onnxruntime.InferenceSession(model.SerializeToString()) for model in models)
    contenders = {
        "bare": lambda: bare.run(None, inputs)[0],
        "same": lambda: same.run(None, inputs)[0],
        "ours": lambda: onnxce.functional.cross_entropy(**inputs),
    }
    for name, run in contenders.items():
        require_close(name, float(run()), right_answer(inputs), 1e-5)
    micros = {name: seconds * 1e6 for name, seconds in median_seconds(contenders, runs=1000).items()}
    return [str(shape), *(f"{value:.0f} µs" for value in (*micros.values(), 2 * micros["bare"] + 50))]


def show() -> None:
    headings = [
        "Shape",
        "Bare node's session",
        "Our graph's session",
        "`cross_entropy`",
        "Twice the bare node + 50 µs",
    ]
    show_table("Small calls, float32, on cpu.", headings, map(row, [(8, 10), (32, 100), (32, 1000)]))
