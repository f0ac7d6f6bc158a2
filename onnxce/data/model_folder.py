"""What the JSON files beside a model say about it."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from onnxce.files import MAX_SETTINGS_BYTES, reading

GENAI = "genai_config.json"
CONFIGS = (GENAI, "config.json")
_FILES = (*CONFIGS, "tokenizer_config.json")


def read_json(path: Path) -> Any:
    with reading(path, "a JSON file in UTF-8", MAX_SETTINGS_BYTES):
        return json.loads(path.read_text(encoding="utf-8-sig"))


class ModelFolder:
    """Reads each file once, and only when asked, so that a stray one cannot spoil a job that does not need it."""

    def __init__(self, *folders: Path) -> None:
        self._folders = folders
        self._read: dict[Path, object] = {}

    @classmethod
    def beside(cls, model: Path | None) -> Self:
        """A hub repository has its model in onnx/, and the other files one folder up. A model may be a folder."""
        if model is None:
            return cls()
        folder = Path(os.path.abspath(model if model.is_dir() else model.parent))
        return cls(folder, folder.parent) if folder.name.lower().startswith("onnx") else cls(folder)

    def file(self, *names: str) -> Path | None:
        """The nearest file that has one of these names."""
        return next((folder / name for folder in self._folders for name in names if (folder / name).is_file()), None)

    def joined(self, others: "Iterable[ModelFolder]") -> Self:
        return self.also_in(*(folder for other in others for folder in other._folders))

    def also_in(self, *folders: Path) -> Self:
        wider = type(self)(*self._folders, *folders)
        wider._read = self._read
        return wider

    def and_above(self) -> Self:
        """With the folder above, whatever the model's own is called, for sizes that a run would show wrong."""
        return self.also_in(self._folders[0].parent) if self._folders else self

    def find(self, *keys: str) -> Any:
        """The first of these keys that a file has a value for, at any depth."""
        for path in (folder.absolute() / name for folder in self._folders for name in _FILES):
            tables = [self._content(path)]
            for table in tables:
                if isinstance(table, Mapping):
                    if found := [table[key] for key in keys if table.get(key) is not None]:
                        return found[0]
                    tables += [table.get(part) for part in ("model", "decoder", "text_config")]
        return None

    def _content(self, path: Path) -> object:
        if path not in self._read and path.is_file():
            self._read[path] = content = read_json(path)
            model = content.get("model") if path.name == GENAI and isinstance(content, dict) else None
            if isinstance(model, dict) and model.get("bos_token_id") == 1:  # Also written for a model without one.
                del model["bos_token_id"]
        return self._read.get(path)

    def size(self, *keys: str) -> int | None:
        value = self.find(*keys)
        return value if isinstance(value, int) and value > 0 else None

    def ids(self, key: str) -> list[int]:
        """Of a special token, which may have several."""
        value = self.find(key)
        return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, int) and each >= 0]

    def heads(self) -> int | None:
        return self.size("num_key_value_heads", "num_attention_heads", "n_head")

    def head_size(self) -> int | None:
        if stated := self.size("head_size", "head_dim"):
            return stated
        hidden, heads = self.size("hidden_size", "n_embd"), self.size("num_attention_heads", "n_head")
        return hidden // heads if hidden and heads else None
