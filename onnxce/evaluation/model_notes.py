"""What the JSON files beside a language model say about it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxce.files import MAX_SETTINGS_BYTES, reading

_FILES = ("genai_config.json", "config.json", "tokenizer_config.json")


def folder_of(file: object) -> Path | None:
    """None for a model that is in memory."""
    return Path(file).parent if isinstance(file, str | os.PathLike) else None


class ModelNotes:
    """Reads the files only when asked, so that a stray one cannot spoil a job that does not need it."""

    def __init__(self, *folders: Path | None) -> None:
        self._paths = [folder / name for folder in folders if folder is not None for name in _FILES]

    def find(self, *keys: str) -> Any:
        """The first of these keys that a file has a value for, at any depth."""
        for path in filter(Path.is_file, self._paths):
            with reading(path, "a JSON file in UTF-8", MAX_SETTINGS_BYTES):
                tables = [json.loads(path.read_text(encoding="utf-8-sig"))]
            for table in tables:
                if isinstance(table, Mapping):
                    if found := [table[key] for key in keys if table.get(key) is not None]:
                        return found[0]
                    tables += [table.get(part) for part in ("model", "decoder", "text_config")]
        return None

    def size(self, *keys: str) -> int | None:
        value = self.find(*keys)
        return value if isinstance(value, int) and value > 0 else None

    def head_size(self) -> int | None:
        if stated := self.size("head_size", "head_dim"):
            return stated
        hidden, heads = self.size("hidden_size", "n_embd"), self.size("num_attention_heads", "n_head")
        return hidden // heads if hidden and heads else None
