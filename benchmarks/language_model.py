"""Perplexity of distilgpt2, as whole processes: onnxce against the two ways that people write by hand."""

import json
import math
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.measure import require_close, run_process, show_table

FOLDER = Path(__file__).parent.parent / "models" / "generated" / "distilgpt2"
TEXT = Path("/usr/share/common-licenses/GPL-3")
CONTEXT, STRIDE, BATCH = 512, 256, 8


def batches(folder: Path, text: Path, size: int = BATCH):
    """Hugging Face's recipe, written without onnxce: token ids, and each position's next token or -100."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    tokens = np.array(tokenizer.encode(text.read_text(), add_special_tokens=False).ids)
    windows, scored_up_to = [], 1
    for start in range(0, len(tokens), STRIDE):
        ids = tokens[start : start + CONTEXT].astype(np.int64)
        label = np.append(ids[1:], -100)
        label[: max(scored_up_to - start - 1, 0)] = -100
        windows.append((ids, label))
        scored_up_to = start + len(ids)
        if scored_up_to == len(tokens):
            break
    for group in [
        *(windows[:-1][first : first + size] for first in range(0, len(windows) - 1, size)),
        windows[-1:],
    ]:
        ids, label = map(np.array, zip(*group, strict=True))
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids)}, label


def loss_in_numpy() -> float:
    import onnxruntime

    session = onnxruntime.InferenceSession(FOLDER / "model.onnx")
    total = count = 0
    for inputs, label in batches(FOLDER, TEXT):
        logits = session.run(None, inputs)[0][label != -100]
        logits -= logits.max(axis=1, keepdims=True)
        picked = logits[np.arange(len(logits)), label[label != -100]]
        total += (np.log(np.exp(logits).sum(axis=1)) - picked).sum(dtype=np.float64)
        count += len(logits)
    return total / count


def bare_node() -> float:
    import onnx
    import onnxruntime
    from onnx import helper

    model = onnx.load(FOLDER / "model.onnx", load_external_data=False)
    graph = model.graph
    graph.node.append(helper.make_node("Flatten", ["logits"], ["rows"], axis=2))
    graph.node.append(helper.make_node("SoftmaxCrossEntropyLoss", ["rows", "label"], ["loss"], ignore_index=-100))
    graph.input.append(helper.make_tensor_value_info("label", onnx.TensorProto.INT64, ["rows"]))
    graph.output[0].CopyFrom(helper.make_tensor_value_info("loss", onnx.TensorProto.FLOAT, []))
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(FOLDER))
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    total = count = 0
    for inputs, label in batches(FOLDER, TEXT):
        total += float(session.run(None, inputs | {"label": label.ravel()})[0]) * (label != -100).sum()
        count += (label != -100).sum()
    return total / count


def profiled(copies: int) -> dict:
    """Seconds by ONNX Runtime's profiler, summed over the threads. The fused head is the model's own product."""
    import onnxruntime

    import onnxce

    sessions, start = [], onnxruntime.InferenceSession

    def with_profiling(model, options, **keywords):
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        sessions.append(start(model, options, **keywords))
        return sessions[-1]

    onnxruntime.InferenceSession = with_profiling
    with TemporaryDirectory() as folder:
        Path(folder, "text.txt").write_text(TEXT.read_text() * copies)
        result = onnxce.perplexity(FOLDER, Path(folder, "text.txt"), context=CONTEXT, stride=STRIDE, batch_size=BATCH)
        events = [event for session in sessions for event in json.loads(Path(session.end_profiling()).read_text())]
    nodes = [event for event in events if event["name"].endswith("_kernel_time")]
    own = [event for event in nodes if not event["name"].startswith("onnxce/") or "/head/" in event["name"]]
    runs = [event for event in events if event["name"] == "model_run"]
    seconds = {name: sum(event["dur"] for event in each) / 1e6 for name, each in {"own": own, "runs": runs}.items()}
    return seconds | {"threads": len({event["tid"] for event in runs}), "scoring": result.seconds}


def show_shares() -> None:
    rows = []
    for copies in (1, 5):
        run = run_process("-m", __spec__.name, "profiled", copies)
        own, threads = run.result["own"], run.result["threads"]
        wholes = run.result["runs"], threads * run.result["scoring"], threads * run.seconds
        rows.append([copies, f"{run.seconds:.1f} s", *(f"{own / whole:.1%}" for whole in wholes)])
    headings = [
        "Copies of the text",
        "Whole process",
        "Of the time in ONNX Runtime",
        "Of the scoring",
        "Of the process",
    ]
    show_table("The share that the model's own operators take of `onnxce perplexity`.", headings, rows)


def show() -> None:
    ours = ["onnxce", "perplexity", FOLDER / "model.onnx", TEXT, "--context", CONTEXT, "--stride", STRIDE, "--json"]
    ways = {
        "logits from ONNX Runtime, loss in NumPy": [__spec__.name, "loss_in_numpy"],
        "bare loss node attached": [__spec__.name, "bare_node"],
        "`onnxce perplexity --no-fuse`": [*ours, "--batch-size", BATCH, "--no-fuse"],
        "`onnxce perplexity`": [*ours, "--batch-size", BATCH],
    }
    rounds = [{name: run_process("-m", *arguments) for name, arguments in ways.items()} for _ in range(2)]
    runs = {name: min(each[name] for each in rounds) for name in ways}
    first = next(iter(runs.values()))
    rows = []
    for name, run in runs.items():
        require_close(name, run.result["perplexity"], first.result["perplexity"], 1e-4)
        speed, memory = first.seconds / run.seconds, run.peak_mib / first.peak_mib
        figures = f"{run.seconds:.1f} s", f"{speed:.2f}x", f"{run.peak_mib:,.0f} MiB", f"{memory:.2f}x"
        rows.append([name, f"{run.result['perplexity']:.4f}", *figures])
    title = f"distilgpt2 on the GPL-3: batch {BATCH}, context {CONTEXT}, stride {STRIDE}; the quicker of two runs."
    show_table(title, ["Way", "Perplexity", "Time", "Speed", "Peak memory", "Memory"], rows)
    show_shares()


if __name__ == "__main__":
    if sys.argv[1] == "profiled":
        print(json.dumps(profiled(int(sys.argv[2]))))
    else:
        print(
            json.dumps(
                {"perplexity": math.exp({"loss_in_numpy": loss_in_numpy, "bare_node": bare_node}[sys.argv[1]]())}
            )
        )
