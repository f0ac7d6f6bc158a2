"""What the scripts that fill models/generated/ share."""

import shutil
from collections.abc import Callable
from pathlib import Path

GENERATED = Path(__file__).parent / "generated"


def download(repository: str, *names: str) -> Path:
    """The folder that has these files, with the model's configuration and weights. A mirror may not list files."""
    from huggingface_hub import hf_hub_download

    (folder,) = {
        Path(hf_hub_download(repository, name)).parent for name in ("config.json", "model.safetensors", *names)
    }
    return folder


def make_missing(makers: dict[str, Callable[[Path], None]]) -> None:
    """Each fills the folder of its name. A model that is already there is kept."""
    for name, make in makers.items():
        if not (GENERATED / name).exists():
            scratch = GENERATED / f"{name}.partial"
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(parents=True)
            make(scratch)
            scratch.rename(GENERATED / name)
