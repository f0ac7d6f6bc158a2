"""Asking transformers and the hub about a model's files."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnxce.errors import InputError, OnnxceError, import_extra
from onnxce.files import PathLike

CONFIG = "config.json"
NEEDS_TRANSFORMERS = "this needs transformers, from onnxce's 'transformers' extra"


def has_transformers() -> bool:
    return find_spec("transformers") is not None


def from_pretrained(kind: str, source: PathLike, **options: Any) -> Any:
    """With one of transformers' Auto classes. No code of a repository's own is run."""

    def load() -> Any:
        library = import_extra("transformers", "transformers")
        level = library.logging.get_verbosity()
        library.logging.set_verbosity_error()
        try:
            return getattr(library, kind).from_pretrained(source, trust_remote_code=False, **options)
        finally:
            library.logging.set_verbosity(level)

    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Such as that there is no PyTorch.
    try:
        return _without_torch(load) if os.environ.get("USE_TORCH") == "0" else load()
    except (OnnxceError, MemoryError):
        raise
    except Exception as error:  # It raises many types.
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"transformers cannot load {source} with {kind}: {reason}") from None


def _without_torch(load: Callable[[], Any]) -> Any:
    """transformers looks for PyTorch once, on its import. For a class that needs it, that is done anew."""
    if "torch" in sys.modules or find_spec("torch") is None:
        return load()
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        with suppress(ImportError, ValueError):
            return load()
    finally:
        del sys.modules["torch"]
    for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
        del sys.modules[name]
    return load()


def is_hub_name(given: PathLike) -> bool:
    path = Path(given)
    is_local = path.exists() or path.suffix.lower() == ".json"
    return not is_local and bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(given)))


def downloaded(what: str, name: str, *files: str) -> Path:
    """The folder that has those of these files, and of config.json, that the hub's repository has."""
    hub, folder, reason = import_extra("huggingface_hub", "text"), None, ""
    for file in (*files, CONFIG):
        try:
            folder = Path(hub.hf_hub_download(name, file)).parent
        except Exception as error:  # Network and hub errors share no base class.
            reason = reason or str(error).splitlines()[0]
            if not isinstance(error, hub.utils.EntryNotFoundError):
                folder = None
                break
    if folder is None:
        raise InputError(f"{what} {name!r} is no file, and the hub did not give it: {reason}")
    return folder


def most_positions(config: Path) -> int | None:
    """Under whichever name this type of model has it, or else that type's default."""
    with suppress(InputError):  # It is a type that transformers does not know.
        limit = getattr(from_pretrained("AutoConfig", config).get_text_config(), "max_position_embeddings", None)
        return limit if isinstance(limit, int) and limit > 0 else None
    return None


@cache
def counts_positions_from_pad(model_type: str) -> bool:
    """As RoBERTa does. Only the model's code says so, and that is read since its import would need PyTorch."""
    spec = find_spec("transformers")
    name = f"modeling_{re.sub(r'[^a-z0-9]', '_', model_type)}.py"
    files = Path(spec.origin).with_name("models").glob(f"*/{name}") if spec and spec.origin else ()
    return any(b"def create_position_ids_from_input_ids" in file.read_bytes() for file in files)
