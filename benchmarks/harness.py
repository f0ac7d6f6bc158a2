"""Multiple choice through lm-evaluation-harness: `onnxce.lm_eval.Model` against its own `onnxruntime` back end."""

import io
import json
import sys
import time
from contextlib import redirect_stderr
from types import SimpleNamespace

from benchmarks.language_model import FOLDER, TEXT
from benchmarks.measure import require_close, run_process, show_table

QUESTIONS, CONTEXT, CHOICES, CHOICE = 40, 200, 4, 8
MODELS = {
    "SmolLM2-135M, int4": "smollm2-int4",
    "distilgpt2": "distilgpt2-cache",
    "distilgpt2, without a cache": "distilgpt2",
}


def requests(folder) -> list[SimpleNamespace]:
    from onnxce.data.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(folder / "tokenizer.json")
    ids = tokenizer.encode(" ".join(TEXT.read_text().split()))

    def text(start: int, length: int) -> str:
        return "".join(tokenizer.pieces(ids[start : start + length]))

    return [
        SimpleNamespace(args=(text(start, CONTEXT), " " + text(start + CONTEXT + 50 * choice, CHOICE).strip()))
        for start in range(0, 150 * QUESTIONS, 150)
        for choice in range(CHOICES)
    ]


def ours(folder):
    import onnxce

    return onnxce.lm_eval.Model(folder / "model.onnx")


def theirs(folder):
    from lm_eval.api.registry import get_model
    from transformers import PreTrainedTokenizerFast

    class Told(get_model("onnxruntime")):
        """It is told the head size, which it takes for 1 where it is symbolic, and where the tokenizer is."""

        def _resolve_dim(self, size, length):
            return 64 if size == "kv_cache_dim" else super()._resolve_dim(size, length)

        def _load_tokenizer(self):
            self.tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))

        def _resolve_eot_token_id(self, _):
            return 0

    return Told(str(folder / "model.onnx"))


def measure(way: str, name: str) -> dict:
    import lm_eval.api.model  # noqa: F401  The harness's import is neither's time.
    from transformers import PreTrainedTokenizerFast  # noqa: F401

    folder = FOLDER.with_name(name)
    asked, started = requests(folder), time.perf_counter()
    model = {"ours": ours, "theirs": theirs}[way](folder)
    loaded = time.perf_counter()
    with redirect_stderr(io.StringIO()):  # The harness's progress bars.
        values = [value for value, _ in model.loglikelihood(asked)]
    return {"loading": loaded - started, "scoring": time.perf_counter() - loaded, "values": values}


def show() -> None:
    rows = []
    for title, name in MODELS.items():
        peer, own = (run_process("-m", __spec__.name, way, name).result for way in ("theirs", "ours"))
        for got, want in zip(own["values"], peer["values"], strict=True):
            require_close(title, got, want, 1e-4)
        times = (f"{peer[key]:.1f} s, {own[key]:.1f} s" for key in ("loading", "scoring"))
        whole = (peer["loading"] + peer["scoring"]) / (own["loading"] + own["scoring"])
        rows.append([title, *times, f"{peer['scoring'] / own['scoring']:.2f}x", f"{whole:.2f}x"])
    title = f"{QUESTIONS} contexts of {CONTEXT} tokens, with {CHOICES} choices of {CHOICE}. Pairs: the harness, onnxce."
    show_table(title, ["Model", "Loading", "Scoring", "Speed", "Speed with loading"], rows)


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
