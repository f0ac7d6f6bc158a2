"""Print, for each provider named, the standard float16 graph's loss beside onnxce's and the right one.

python -m benchmarks.accuracy qnn webgpu
"""

import sys

import numpy as np

import onnxce
from benchmarks.measure import show_table
from benchmarks.standard_graphs import HARD_INPUTS, hard_input, standard_graph
from onnxce.dtypes import TOLERANCES


def cell(model, provider: str, data: dict[str, np.ndarray], right: float) -> str:
    try:
        got = float(onnxce.Session(model, provider).run(**data)["loss"])
    except onnxce.ProviderError:
        return "–"
    rtol, atol = TOLERANCES["float16"]
    return f"{got:.4g}" if abs(got - right) <= atol + rtol * abs(right) else f"**{got:.4g}**"


def row(name: str, providers: list[str]) -> list[str]:
    data = hard_input(name)
    shape, right = data["input"].shape, float(onnxce.reference(onnxce.Loss(), **data, outputs=["loss"])["loss"])
    cells = [name, f"{right:.4g}"]
    for provider in providers:
        ours = onnxce.export(onnxce.Loss(), shape, "float16", target=onnxce.Provider(provider).target)
        models = *(standard_graph(operator, shape, "float16", "int32") for operator in ("nll", "sce")), ours
        nll, sce, got = (cell(model, provider, data, right) for model in models)
        cells.append(f"{nll}, {got}" + f" (SCE {sce})" * (sce not in (nll, "–")))
    return cells


def main(providers: list[str]) -> None:
    title = "The standard graph, and then onnxce. Bold is wrong, and a dash does not load."
    show_table(
        title, ["Input", "Right", *(f"`{each}`" for each in providers)], (row(name, providers) for name in HARD_INPUTS)
    )


if __name__ == "__main__":
    main(sys.argv[1:] or ["cpu"])
