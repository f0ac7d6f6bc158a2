"""Make SmolLM2 as Olive's StaticLLM pipeline, and the ordinary export that it is cut from, in models/generated/.

Needs an environment of its own, which `make .venv-olive/ready` sets up.
"""

import os
import shutil
from pathlib import Path

os.environ |= {"CI": "1", "OLIVE_DISABLE_TELEMETRY": "1"}  # Without the first, it reports before it reads the second.

from making import download, make_missing

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUILD = {"build": {"type": "ModelBuilder", "precision": "fp32"}}
PIPELINE = {
    "cuts": {"type": "CaptureSplitInfo", "num_splits": 2, "unique_embeds_lm_head_splits": True},
    **BUILD,
    "lengths": {"type": "GraphSurgeries", "surgeries": [{"surgeon": "AttentionMaskToSequenceLengths"}]},
    "split": {"type": "SplitModel"},
    "static": {"type": "StaticLLM", "batch_size": 1, "context_length": 64},
}


def with_olive(passes: dict, folder: Path) -> None:
    import olive.workflows

    weights = download(SMOLLM2, "generation_config.json", "tokenizer.json", "tokenizer_config.json")
    places = {"cache_dir": str(folder / "cache"), "output_dir": str(folder)}
    olive.workflows.run({"input_model": {"type": "HfModel", "model_path": str(weights)}, "passes": passes, **places})
    shutil.rmtree(folder / "cache")


if __name__ == "__main__":
    make_missing(
        {
            "smollm2": lambda folder: with_olive(BUILD, folder),
            "smollm2-pipeline": lambda folder: with_olive(PIPELINE, folder),
        }
    )
