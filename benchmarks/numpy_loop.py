"""The evaluation that a user would write: `python benchmarks/numpy_loop.py MODEL DATA BATCH_SIZE`."""

import json
import sys
import time

import numpy as np
import onnxruntime

started = time.perf_counter()
session = onnxruntime.InferenceSession(sys.argv[1])
batch_size = int(sys.argv[3])
if sys.argv[2].endswith(".csv"):
    import pandas as pd

    frame = pd.read_csv(sys.argv[2])
    labels, pixels = frame.pop("label").to_numpy(), frame.to_numpy(np.float32)
else:
    data = np.load(sys.argv[2])
    pixels, labels = data["pixels"], data["label"]
loss = correct = in_top_5 = 0.0
for start in range(0, len(labels), batch_size):
    (logits,) = session.run(None, {"pixels": pixels[start : start + batch_size]})
    label = labels[start : start + batch_size, None]
    shifted = logits - logits.max(1, keepdims=True)
    at_label = np.take_along_axis(shifted, label, 1)
    loss += (np.log(np.exp(shifted).sum(1, keepdims=True)) - at_label).sum(dtype=float)
    correct += (logits.argmax(1, keepdims=True) == label).sum()
    in_top_5 += ((shifted > at_label).sum(1) < 5).sum()
figures = {"loss": loss, "accuracy": correct, "top_k_accuracy": in_top_5}
print(
    json.dumps(
        {name: total / labels.size for name, total in figures.items()} | {"seconds": time.perf_counter() - started}
    )
)
