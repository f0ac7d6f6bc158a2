"""Make statically quantised copies of the sentiment model and distilgpt2, with ONNX Runtime's stock settings."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from making import GENERATED, make_missing
from onnxruntime import quantization
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config
from reviews import reviews
from tokenizers import Tokenizer

TEXT = Path("/usr/share/common-licenses/Apache-2.0")


class Reader(quantization.CalibrationDataReader):
    def __init__(self, batches: list[dict[str, np.ndarray]]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._batches, None)


def sentences(rows: list) -> list[dict[str, np.ndarray]]:
    from transformers import AutoTokenizer

    tokenizer, texts = AutoTokenizer.from_pretrained(GENERATED / "sst2"), [text for text, _ in rows]
    batches = (tokenizer(texts[at : at + 8], padding=True, return_tensors="np") for at in range(0, len(texts), 8))
    return [{name: each[name] for name in ("input_ids", "attention_mask")} for each in batches]


def windows() -> list[dict[str, np.ndarray]]:
    tokenizer = Tokenizer.from_file(str(GENERATED / "distilgpt2/tokenizer.json"))
    ids = np.array(tokenizer.encode(TEXT.read_text(encoding="utf-8")).ids[:2048])
    return [{"input_ids": row, "attention_mask": np.ones_like(row)} for row in ids.reshape(-1, 1, 256)]


def quantise(original: str, batches, is_for_qnn: bool, folder: Path) -> None:
    model = onnx.load(GENERATED / original)
    del model.graph.value_info[:]  # The quantiser trips over the exporter's.
    if is_for_qnn:
        config = get_qnn_qdq_config(model, Reader(batches()), activation_type=quantization.QuantType.QUInt16)
        quantization.quantize(model, folder / "model.onnx", config)
    else:
        quantization.quantize_static(model, folder / "model.onnx", Reader(batches()), per_channel=True)
    source = GENERATED / Path(original).parts[0]
    for file in (*source.glob("*.json"), *source.glob("*.txt")):
        shutil.copy(file, folder)


if __name__ == "__main__":
    calibration = partial(sentences, reviews(64, seed=1))
    make_missing(
        {
            "sst2-qdq": partial(quantise, "sst2/onnx/model.onnx", calibration, False),
            "sst2-a16w8": partial(quantise, "sst2/onnx/model.onnx", calibration, True),
            "distilgpt2-qdq": partial(quantise, "distilgpt2/model.onnx", windows, False),
        }
    )
