"""A Hugging Face tokenizer, applied to text of any length in bounded memory."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from onnxce.data.model_folder import ModelFolder
from onnxce.dtypes import Array
from onnxce.errors import InputError, brief, import_extra
from onnxce.files import PathLike, Snapshot, reading

FILE_NAME = "tokenizer.json"
MAX_TOKENIZER_BYTES = 2**28
MAX_UNCUT_CHARACTERS = 2**24

# What older repositories have in its place. Only transformers knows how to read them.
_VOCABULARIES = ("vocab.txt", "vocab.json")
_PIECE_CHARACTERS = 2**17
_MARGIN = 256
_SAMPLE = "The Right number,  1234.5:\n\tnaïve 文字 isn't <b>wrong</b>! "
_CUTS_TRIED = 32
# Where a word ends, tokens nearly always do. Scripts without spaces end words with punctuation.
_CUT_PATTERNS = (re.compile(r"(?<=\S)\s"), re.compile(r"(?<=\w)\W"), re.compile(r"(?s)."))


def import_transformers() -> ModuleType:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Such as that there is no PyTorch.
    return import_extra("transformers", "transformers")


def locate_tokenizer(given: PathLike | None, folder: ModelFolder) -> Path:
    """A tokenizer.json: as given, in a given folder, beside the model, or downloaded by its hub name."""
    if given is None:
        if found := folder.file(FILE_NAME) or folder.file(*_VOCABULARIES):
            return found
        raise InputError(f"there is no {FILE_NAME} beside the model; give one, or a hub name, with --tokenizer")
    path = Path(given)
    if path.is_dir():
        return ModelFolder(path).file(FILE_NAME, *_VOCABULARIES) or path / FILE_NAME
    if path.exists() or path.suffix.lower() == ".json" or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(given)):
        return path
    hub = import_extra("huggingface_hub", "text")
    try:
        return Path(hub.hf_hub_download(str(given), FILE_NAME))
    except Exception as error:  # Network and hub errors share no base class.
        reason = str(error).splitlines()[0]
        raise InputError(f"tokenizer {str(given)!r} is no file, and the hub did not give it: {reason}") from None


def load_tokenizer(path: Path) -> "Tokenizer":
    snapshot = Snapshot([path])
    if path.name in _VOCABULARIES:
        with reading(path, "a tokenizer's vocabulary", MAX_TOKENIZER_BYTES):
            loaded = import_transformers().AutoTokenizer.from_pretrained(path.parent, trust_remote_code=False)
            return Tokenizer(loaded.backend_tokenizer.to_str(), snapshot)
    with reading(path, "a tokenizer.json", MAX_TOKENIZER_BYTES):
        return Tokenizer(path.read_text(encoding="utf-8-sig"), snapshot)


class Example(NamedTuple):
    ids: Array
    types: Array
    is_cut: bool


class Tokenizer:
    def __init__(self, definition: str, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._cutting_at = cache(partial(_loaded, definition))
        self._tokenizer = self._cutting_at(None)  # A stored truncation would silently drop most of a text.

    def encode(self, text: str, special: bool = False) -> list[int]:
        return list(_encoded(self._tokenizer, [text], special).ids)

    def is_like(self, other: "Tokenizer") -> bool:
        """Two tools may write the same tokenizer in other words."""
        ours, theirs = ((each._tokenizer.get_vocab(), each.encode(_SAMPLE, special=True)) for each in (self, other))
        return ours == theirs

    def example(self, texts: Sequence[str], most: int | None) -> Example:
        """A text or a pair with its special tokens, cut as transformers cuts it."""
        encoded = _encoded(self._tokenizer, texts, True)
        if is_cut := most is not None and len(encoded) > most:
            encoded = _encoded(self._cutting_at(most), texts, True)
        if not len(encoded):
            raise InputError("it has no tokens")
        return Example(np.array(encoded.ids, np.int64), np.array(encoded.type_ids, np.int64), is_cut)

    def stream(self, pieces: Iterable[str]) -> Iterator[list[int]]:
        """The tokens of the joined pieces, as one call of `encode` would give them.

        The text is cut only where what follows does not change the tokens before, and each part is
        encoded after the end of the last, so that it does not look like the start of a text.
        """
        before, waiting, size, next_try = "", [], 0, _PIECE_CHARACTERS
        for piece in pieces:
            waiting.append(piece)
            size += len(piece)
            if size < next_try:
                continue
            text = "".join(waiting)
            cut = self._safe_cut(text)
            if cut is None and size > MAX_UNCUT_CHARACTERS:
                found = f"no token seems to end within {MAX_UNCUT_CHARACTERS:,} characters"
                raise InputError(f"{found}, which is the limit")
            if cut is not None:
                yield self._after(before, text[:cut])
                before, text = text[cut - _MARGIN : cut], text[cut:]
            waiting, size, next_try = [text], len(text), max(2 * len(text), _PIECE_CHARACTERS)
        yield self._after(before, "".join(waiting))

    def _after(self, before: str, text: str) -> list[int]:
        return self.encode(before + text)[len(self.encode(before)) :]

    def _safe_cut(self, text: str) -> int | None:
        first, last = max(len(text) - 16 * _MARGIN, _MARGIN), len(text) - _MARGIN
        for pattern in _CUT_PATTERNS:
            for match in list(pattern.finditer(text, first, last))[-_CUTS_TRIED:]:
                start, cut = match.start() - _MARGIN, match.start()
                alone = self.encode(text[start:cut])
                if alone and self.encode(text[start : cut + _MARGIN])[: len(alone)] == alone:
                    return cut
        return None

    def split(self, prompt: str, text: str, opening: int | None) -> tuple[list[int], list[int]]:
        """The tokens of a prompt and of the text after it, as lm-evaluation-harness parts them.

        The text has the prompt's last spaces, and those tokens of the two together that the prompt alone lacks.
        An empty prompt is the token `opening`, if there is one.
        """
        given = self.encode(prompt.rstrip())
        scored = self.encode(prompt + text)[len(given) :]
        if not given and opening is not None:
            given, scored = [opening], scored[scored[:1] == [opening] :]
        if not scored:
            found = f"no token is left to score after the prompt {brief(prompt[-40:])}"
            raise InputError(f"{found}; a space may be missing")
        return given, scored

    @cached_property
    def added_bos(self) -> int | None:
        """The token that it puts before every text, when it is asked for special tokens."""
        plain, special = self.encode("a"), self.encode("a", special=True)
        return special[0] if special[: len(plain)] != plain else None

    def special_id(self, folder: ModelFolder, key: str, usual: Sequence[str]) -> int | None:
        named = folder.find(key)
        names = [named.get("content") if isinstance(named, dict) else named, *usual]
        ids = (self._tokenizer.token_to_id(name) for name in names if isinstance(name, str))
        return next((int(token) for token in ids if token is not None), None)

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Each token's text. A character that is spread over several tokens goes to the last of them."""
        pieces, done = [], ""
        for count in range(1, len(tokens) + 1):
            text = self._tokenizer.decode(tokens[:count], skip_special_tokens=False).rstrip("\ufffd")
            pieces.append(text[len(done) :])
            done = max(done, text, key=len)
        return pieces


def _loaded(definition: str, most: int | None) -> Any:
    library = import_extra("tokenizers", "text")
    loaded = library.Tokenizer.from_str(definition)
    if hasattr(loaded, "compile"):  # From version 1.0.
        loaded.truncation, loaded.padding = most and library.Truncation(most), None
        return loaded.compile()
    loaded.no_padding()
    loaded.no_truncation()
    if most is not None:
        loaded.enable_truncation(most)
    return loaded


def _encoded(tokenizer: Any, texts: Sequence[str], special: bool) -> Any:
    is_pair_in_one = len(texts) == 2 and not hasattr(tokenizer, "enable_truncation")  # From version 1.0.
    try:
        return tokenizer.encode(*([tuple(texts)] if is_pair_in_one else texts), add_special_tokens=special)
    except Exception as error:  # It raises plain Exception.
        raise InputError(f"the tokenizer cannot encode this text: {error}") from None
