"""Finding a tokenizer, and loading it: by transformers, or from a tokenizer.json that nothing beside it amends."""

import json
import re
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from onnxce.data.model_folder import ModelFolder, read_json
from onnxce.data.pretrained import NEEDS_TRANSFORMERS, downloaded, from_pretrained, has_transformers, is_hub_name
from onnxce.errors import InputError, OnnxceError, import_extra
from onnxce.files import PathLike, reading

FILE_NAME, SETTINGS, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
MAX_TOKENIZER_BYTES = 2**28

_VOCABULARIES = ("vocab.txt", "vocab.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model")
_AMENDMENTS = (SETTINGS, "special_tokens_map.json", "added_tokens.json")
ALL_FILES = (FILE_NAME, *_VOCABULARIES, *_AMENDMENTS, "merges.txt", TEMPLATE)
# Settings that cannot change a text's tokens, beyond the special tokens that they name.
_HARMLESS = re.compile(
    r".*_tokens?(_decoder|_map_file)?|.*(_class|_file|_template|max_len|max_length|name_or_path)|backend|errors|extra_ids"
    r"|clean_up_.*|do_basic_tokenize|is_local|local_files_only|model_input_names|truncation_strategy|vocab_size"
)
_IN_FILE = {"do_lower_case": "lowercase", "tokenize_chinese_chars": "handle_chinese_chars"}

Encoded = tuple[list[int], list[int]]  # Ids, and their types.
Offsets = tuple[list[tuple[int, int]], list[int | None]]  # Each token's characters, and which text of a pair has them.


def locate_tokenizer(given: PathLike | None, folder: ModelFolder) -> tuple[Path, str | None]:
    """Its main file, and its name on the hub if it was given by that."""
    name = str(given) if given is not None and is_hub_name(given) else None
    if name is not None:
        given = downloaded("tokenizer", name, FILE_NAME, *_AMENDMENTS)
        given = given if (given / FILE_NAME).exists() else downloaded("tokenizer", name, *_VOCABULARIES)
    if given is not None and not Path(given).is_dir():
        return Path(given), None
    folder = folder if given is None else ModelFolder(Path(given))
    if found := tokenizer_in(folder) or folder.file(SETTINGS):
        return found, name
    if given is None:
        raise InputError(f"there is no {FILE_NAME} beside the model; give one, or a hub name, with --tokenizer")
    return Path(given, FILE_NAME), name


def tokenizer_in(folder: ModelFolder) -> Path | None:
    return folder.file(FILE_NAME) or folder.file(*_VOCABULARIES)


def load_backend(path: Path, hub_name: str | None) -> "Bare | Pretrained":
    amendments = [file for name in _AMENDMENTS if (file := path.with_name(name)).is_file() and path.name == FILE_NAME]
    remedy = NEEDS_TRANSFORMERS
    with reading(path, "a tokenizer", MAX_TOKENIZER_BYTES):
        if path.name in (*_VOCABULARIES, SETTINGS):
            return Pretrained(path.parent, hub_name)
        try:
            if amendments and has_transformers():
                return Pretrained(path.parent, hub_name)
        except InputError as error:  # As for a class that the repository brings itself.
            remedy = f"to use it all the same, give --tokenizer a folder that has it alone. {error}"
        return Bare(path.read_text(encoding="utf-8-sig"), amendments, remedy)


class Pretrained:
    """transformers' own, with all of its settings."""

    def __init__(self, folder: Path, hub_name: str | None) -> None:
        self._tokenizer = tokenizer = from_pretrained("AutoTokenizer", hub_name or folder)
        files = [name for name in tokenizer.vocab_files_names.values() if name != SETTINGS]
        if files and not any((folder / name).exists() for name in (FILE_NAME, *files)):
            # It would have its special tokens alone, and take every word as unknown.
            raise InputError(f"{folder} has none of the tokenizer's files, {', '.join(files)}; see --tokenizer")
        self.padding_side, self.truncation_side = tokenizer.padding_side, tokenizer.truncation_side
        self.max_length: int | None = int(min(tokenizer.model_max_length, sys.maxsize))
        self.get_vocab = tokenizer.get_vocab

    def encode(self, texts: Sequence[str], special: bool, most: int | None = None) -> Encoded:
        cutting = {"truncation": most is not None, "max_length": most, "verbose": False}
        wanted = {"return_token_type_ids": special, "return_attention_mask": False}
        encoded = self._tokenizer(*texts, add_special_tokens=special, **cutting, **wanted)
        return encoded["input_ids"], encoded.get("token_type_ids", [])

    def offsets(self, texts: Sequence[str], special: bool, most: int | None) -> Offsets:
        cutting = {"truncation": most is not None, "max_length": most, "verbose": False}
        encoded = self._tokenizer(*texts, add_special_tokens=special, return_offsets_mapping=True, **cutting)
        return encoded["offset_mapping"], encoded.sequence_ids()

    def target(self, text: str) -> list[int]:
        return list(self._tokenizer(text_target=text, verbose=False)["input_ids"])

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def special(self, key: str, _: ModelFolder) -> object:
        return getattr(self._tokenizer, key)

    def require_whole(self) -> None:
        pass

    @property
    def chat_template(self) -> object:
        return self._tokenizer.chat_template

    def chat(self, messages: Sequence[Any], **options: Any) -> str:
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))

    def added_ids(self) -> set[int]:
        return set(self._tokenizer.added_tokens_decoder)


class Bare:
    """A tokenizer.json by itself. If it has `amendments`, transformers could not apply them: see the `remedy`."""

    max_length: int | None = None

    def __init__(self, definition: str, amendments: Sequence[Path] = (), remedy: str = "") -> None:
        self._remedy = remedy
        self._definition, self._amendments, self._library = definition, amendments, import_extra("tokenizers", "text")
        stored = self._library.Tokenizer.from_str(definition)
        self.padding_side, self.truncation_side = _side(stored.padding), _side(stored.truncation)
        self._tokenizer = self._set(stored, None)  # A stored truncation would silently drop most of a text.
        self._cutting_at = cache(lambda most: self._set(self._library.Tokenizer.from_str(definition), most))
        self.get_vocab = self._tokenizer.get_vocab

    def _set(self, loaded: Any, most: int | None) -> Any:
        if hasattr(loaded, "compile"):  # From version 1.0.
            loaded.truncation = most and self._library.Truncation(most, direction=self.truncation_side)
            loaded.padding = None
            return loaded.compile()
        loaded.no_padding()
        loaded.no_truncation()
        if most is not None:
            loaded.enable_truncation(most, direction=self.truncation_side)
        return loaded

    def _encoding(self, texts: Sequence[str], special: bool, most: int | None) -> Any:
        tokenizer = self._tokenizer if most is None else self._cutting_at(most)
        is_pair_in_one = len(texts) == 2 and not hasattr(tokenizer, "enable_truncation")  # From version 1.0.
        return tokenizer.encode(*([tuple(texts)] if is_pair_in_one else texts), add_special_tokens=special)

    def encode(self, texts: Sequence[str], special: bool, most: int | None = None) -> Encoded:
        encoded = self._encoding(texts, special, most)
        return list(encoded.ids), list(encoded.type_ids) if special else []

    def offsets(self, texts: Sequence[str], special: bool, most: int | None) -> Offsets:
        encoded = self._encoding(texts, special, most)
        if not hasattr(encoded, "offsets"):  # From version 1.0.
            raise InputError(NEEDS_TRANSFORMERS)
        return encoded.offsets, encoded.sequence_ids

    def target(self, text: str) -> list[int]:
        return self.encode([text], special=True)[0]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def special(self, key: str, folder: ModelFolder) -> object:
        return _content(folder.find(key))

    def require_whole(self) -> None:
        """Every setting beside it must be harmless, or be what it has itself."""
        if not self._amendments:
            return
        definition, vocabulary = json.loads(self._definition), self.get_vocab()
        added = {token["content"] for token in definition.get("added_tokens") or ()}
        own: dict[str, Any] = {"padding_side": self.padding_side, "truncation_side": self.truncation_side}
        own |= _settings_in([definition.get("normalizer"), definition.get("pre_tokenizer")])
        own.setdefault("add_prefix_space", own.get("prepend_scheme", "never") != "never")
        if own.get("strip_accents") is None:  # It then follows the case.
            own["strip_accents"] = own.get("lowercase", "")

        def agrees(key: str, value: Any) -> bool:
            if key == "split_special_tokens" or not _HARMLESS.fullmatch(key):
                return value is None or (value or None) == (own.get(_IN_FILE.get(key, key)) or None)
            known = vocabulary if key in ("pad_token", "unk_token") else added
            return "_token" not in key or key.endswith("_file") or all(token in known for token in _tokens_in(value))

        for file in self._amendments:
            for key, value in dict(read_json(file)).items():
                if not (vocabulary.get(key) == value if file.name == "added_tokens.json" else agrees(key, value)):
                    raise OnnxceError(f"{file} sets {key}, which {FILE_NAME} alone does not follow; {self._remedy}")


def _side(setting: Any) -> str:
    return str(setting["direction"] if isinstance(setting, dict) else getattr(setting, "direction", "right"))


def _content(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token


def _tokens_in(value: object) -> list[str]:
    if isinstance(token := _content(value), str):
        return [token]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [token for part in parts for token in _tokens_in(part)]


def _settings_in(step: object) -> dict[str, Any]:
    """Of all the steps of a normaliser or a pre-tokenizer."""
    parts = step.values() if isinstance(step, dict) else step if isinstance(step, list) else ()
    inner = {key: value for part in parts for key, value in _settings_in(part).items()}
    return inner | step if isinstance(step, dict) else inner
