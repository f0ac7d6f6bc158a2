"""What it costs at the start to have transformers load a tokenizer."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks.measure import command, require_close, show_table
from tests.classifiers import encoder, save_word_tokenizer, write_json_lines

ROUNDS = 5
WAYS = {
    "tokenizer.json alone": ("alone", "0"),
    "transformers, as the commands load it": ("with_settings", "0"),
    "transformers with PyTorch, as in a program": ("with_settings", "1"),
}


def show() -> None:
    runs = {way: [] for way in WAYS}
    with TemporaryDirectory() as scratch:
        data = write_json_lines(Path(scratch, "d.jsonl"), text=["very good film", "dull"], label=[1, 0])
        for name in ("alone", "with_settings"):
            save_word_tokenizer(encoder(Path(scratch, name, "m.onnx")).parent)
        Path(scratch, "with_settings", "tokenizer_config.json").write_text("{}")
        for _ in range(ROUNDS):
            for way, (name, use_torch) in WAYS.items():
                with patch.dict(os.environ, USE_TORCH=use_torch):
                    runs[way].append(command("eval", Path(scratch, name, "m.onnx"), data))
    medians = {way: sorted(each, key=lambda run: run.seconds)[ROUNDS // 2] for way, each in runs.items()}
    alone, rows = medians["tokenizer.json alone"], []
    for way, run in medians.items():
        require_close(f"the loss with {way}", run.result["loss"], alone.result["loss"], 0)
        rows.append([way, f"{run.seconds:.2f} s", f"{run.seconds / alone.seconds:.1f}x", f"{run.peak_mib:,.0f} MiB"])
    show_table("`onnxce eval` on two texts.", ["Tokenizer", "Whole process", "Time", "Peak memory"], rows)
