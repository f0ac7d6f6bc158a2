"""What the scripts that fill models/generated/ share."""

import shutil
import sys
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
    """Each fills the folder of its name: all, or those on the command line. A model that is already there is kept."""
    wanted = set(sys.argv[1:] or makers)
    if unknown := wanted - makers.keys():
        sys.exit(f"no model {', '.join(sorted(unknown))}; choose from {', '.join(makers)}")
    for name, make in makers.items():
        if name in wanted and not (GENERATED / name).exists():
            scratch = GENERATED / f"{name}.partial"
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(parents=True)
            make(scratch)
            scratch.rename(GENERATED / name)
