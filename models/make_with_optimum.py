"""Make the models of other tasks as Optimum exports them, in models/generated/.

Needs an environment of its own, which `make .venv-optimum/ready` sets up.
"""

from functools import partial
from pathlib import Path

from making import download, make_missing

TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
MODELS = {
    "t5": ("google-t5/t5-small", "text2text-generation-with-past", "generation_config.json"),
    "whisper": (
        "openai/whisper-tiny",
        "automatic-speech-recognition-with-past",
        *("generation_config.json", "preprocessor_config.json"),
    ),
    "distilbert": ("distilbert/distilbert-base-uncased", "fill-mask"),
    "squad": ("distilbert/distilbert-base-cased-distilled-squad", "question-answering"),
}


def export(name: str, folder: Path) -> None:
    from optimum.exporters.onnx import main_export

    repository, task, *files = MODELS[name]
    main_export(str(download(repository, *TOKENIZER, *files)), folder, task, do_validation=False)


if __name__ == "__main__":
    make_missing({name: partial(export, name) for name in MODELS})
