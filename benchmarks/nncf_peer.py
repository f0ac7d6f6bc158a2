"""NNCF's accuracy-aware quantisation, with KL as its metric: BASELINE DATA MAX_KL OUTPUT.

It calibrates on the stock sentiment model's sentences, and validates on as many as a repair searches with.
"""

import csv
import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from onnxce.divergence import kl_divergence

ROOT = Path(__file__).parent.parent


def quantised(baseline: str, data: Path, max_kl: float) -> onnx.ModelProto:
    sys.path[:0] = [str(ROOT / ".venv-nncf"), str(ROOT / "models")]
    os.environ["NNCF_CI"] = "1"  # No telemetry.
    import nncf
    from make_quantised import sentences
    from reviews import reviews

    with open(data, newline="", encoding="utf-8") as file:
        calibration, batches = sentences(reviews(64, seed=1)), sentences(list(csv.reader(file))[1:257])
    original = ort.InferenceSession(baseline)
    items = [(inputs, original.run(None, inputs)[0]) for inputs in batches]
    del original

    def less_kl(model: onnx.ModelProto, some: list) -> tuple[float, list[float]]:
        """From 1, since NNCF divides by the original's metric."""
        session = ort.InferenceSession(model.SerializeToString())
        values = [1 - float(kl_divergence(want, session.run(None, inputs)[0], True).mean()) for inputs, want in some]
        return float(np.mean(values)), values

    datasets = nncf.Dataset(calibration), nncf.Dataset(items, lambda item: item[0])
    return nncf.quantize_with_accuracy_control(
        onnx.load(baseline), *datasets, less_kl, max_drop=max_kl, model_type=nncf.ModelType.TRANSFORMER
    )


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        onnx.save(quantised(sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])), sys.argv[4])
    print(json.dumps({}))
