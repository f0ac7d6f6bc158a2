"""Print, for each provider named, the standard float16 graph's loss beside onnxce's and the right one.

python -m benchmarks.accuracy qnn webgpu
"""

import sys

import numpy as np

import onnxce
from benchmarks.standard_graphs import HARD_INPUTS, hard_input, standard_graph
from onnxce.dtypes import TOLERANCES


def cell(model, provider: str, data: dict[str, np.ndarray], right: float) -> str:
    try:
        got = float(onnxce.Session(model, provider).run(**data)["loss"])
    except onnxce.ProviderError:
        return "does not load"
    rtol, atol = TOLERANCES["float16"]
    return f"{got:.4g}" if abs(got - right) <= atol + rtol * abs(right) else f"**{got:.4g}** (wrong)"


def main(providers: list[str]) -> None:
    for provider in providers:
        print(f"\n| `{provider}` | Right | `LogSoftmax` + NLL | SCE | onnxce |\n|---|---|---|---|---|")
        for name in HARD_INPUTS:
            data = hard_input(name)
            shape = data["input"].shape
            right = float(onnxce.reference(onnxce.Loss(), **data, outputs=["loss"])["loss"])
            models = [standard_graph(operator, shape, "float16", "int32") for operator in ("nll", "sce")]
            models.append(onnxce.export(onnxce.Loss(), shape, "float16", target=onnxce.Provider(provider).target))
            cells = " | ".join(cell(model, provider, data, right) for model in models)
            print(f"| {name} | {right:.4g} | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or ["cpu"])
