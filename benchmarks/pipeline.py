"""SmolLM2 as Olive's pipeline, as whole processes: a window at a time, against a token at a time."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.language_model import FOLDER, TEXT
from benchmarks.measure import command, require_close, run_process, show_table

PIPELINE, ORDINARY = FOLDER.with_name("smollm2-pipeline"), FOLDER.with_name("smollm2")
WINDOWS, CONTEXT = 6, 512


def token_by_token(ids: Path) -> float:
    """Through the stages that generate, with the cache in place, since onnxruntime-genai gives one token's logits."""
    import onnxruntime as ort

    options, losses = ort.SessionOptions(), []
    options.add_session_config_entry("session.force_spinning_stop", "1")
    names = ("embeddings", "iterator_0", "iterator_1", "lm_head")
    stages = [ort.InferenceSession(PIPELINE / f"{name}.onnx", options) for name in names]
    small = {"input_ids": np.zeros((1, 1), np.int64), "past_seq_len": np.zeros((1, 1), np.int32)}
    held = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in small.items()}
    held["total_seq_len"] = ort.OrtValue.ortvalue_from_numpy(np.array(CONTEXT, np.int32))
    bindings = [stage.io_binding() for stage in stages]
    for stage, binding in zip(stages, bindings, strict=True):
        for value in (*stage.get_inputs(), *stage.get_outputs()):
            name = value.name.replace("present", "past_key_values")
            if name not in held:
                shape = (1, 3, CONTEXT, 64) if name.startswith("past") else (1, 1, value.shape[-1])
                held[name] = ort.OrtValue.ortvalue_from_numpy(np.zeros(shape, np.float32))
        for value in stage.get_inputs():
            binding.bind_ortvalue_input(value.name, held[value.name])
        for value in stage.get_outputs():
            binding.bind_ortvalue_output(value.name, held[value.name.replace("present", "past_key_values")])
    for row in np.load(ids):
        for place, label in enumerate(row[1:]):
            small["input_ids"][:], small["past_seq_len"][:] = row[place], place
            for stage, binding in zip(stages, bindings, strict=True):
                stage.run_with_iobinding(binding)
            logits = held["logits"].numpy().ravel()
            losses.append(np.log(np.exp(logits - logits.max()).sum()) + logits.max() - logits[label])
    return float(np.mean(losses, dtype=float))


def show() -> None:
    from onnxce.data.tokenizer import load_tokenizer

    tokens = load_tokenizer(PIPELINE / "tokenizer.json").encode(TEXT.read_text())
    with TemporaryDirectory() as folder:
        np.save(ids := Path(folder, "ids.npy"), np.reshape(tokens[: WINDOWS * CONTEXT], (WINDOWS, CONTEXT)))
        runs = {
            "the pipeline, token by token in ONNX Runtime": run_process("-m", __spec__.name, ids),
            "the pipeline, by `onnxce perplexity`": command("perplexity", PIPELINE, ids),
            "its ordinary export, by `onnxce perplexity`": command("perplexity", ORDINARY, ids),
        }
    first, rows = next(iter(runs.values())), []
    for name, run in runs.items():
        require_close(name, run.result["loss"], first.result["loss"], 2e-5)
        figures = f"{run.seconds:.1f} s", f"{first.seconds / run.seconds:.2f}x", f"{run.peak_mib:,.0f} MiB"
        rows.append([name, f"{run.result['loss']:.6f}", *figures])
    title = f"SmolLM2-135M in float32, on {WINDOWS} rows of {CONTEXT} tokens of the GPL-3."
    show_table(title, ["Way", "Loss", "Time", "Speed", "Peak memory"], rows)


if __name__ == "__main__":
    print(json.dumps({"loss": token_by_token(Path(sys.argv[1]))}))
