"""A Hugging Face tokenizer, applied to text of any length in bounded memory."""

import hashlib
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxce.data.model_folder import ModelFolder
from onnxce.data.tokenizer_files import FILE_NAME, SETTINGS, TEMPLATE, Bare, Encoded, Pretrained, load_backend
from onnxce.dtypes import Array
from onnxce.errors import InputError, brief
from onnxce.files import Snapshot

MAX_UNCUT_CHARACTERS = 2**24

_PIECE_CHARACTERS = 2**17
_MARGIN = 256
_SAMPLE = "The Right number,  1234.5:\n\tnaïve 文字 isn't <b>wrong</b>! "
_CUTS_TRIED = 32
_REMEMBERED_WORDS = 2**16
# Where a word ends, tokens nearly always do. Scripts without spaces end words with punctuation.
_CUT_PATTERNS = (re.compile(r"(?<=\S)\s"), re.compile(r"(?<=\w)\W"), re.compile(r"(?s)."))


def load_tokenizer(path: Path, hub_name: str | None = None) -> "Tokenizer":
    snapshot = Snapshot([path])
    return Tokenizer(load_backend(path, hub_name), snapshot)


class Example(NamedTuple):
    ids: Array
    types: Array
    is_cut: bool


class Tokenizer:
    def __init__(self, backend: Bare | Pretrained, snapshot: Snapshot) -> None:
        self.backend, self.snapshot = backend, snapshot
        self._lock = threading.Lock()  # transformers changes its truncation for each call.
        self._tokens_of = lru_cache(_REMEMBERED_WORDS)(self._count)

    @contextmanager
    def _asking(self, what: str = "the tokenizer cannot encode this text") -> Iterator[None]:
        try:
            with self._lock:
                yield
        except Exception as error:  # It raises plain Exception.
            raise InputError(f"{what}: {error}") from None

    def _encoded(self, texts: Sequence[str], special: bool, most: int | None = None) -> Encoded:
        with self._asking():
            return self.backend.encode(texts, special, most)

    def offsets(self, texts: Sequence[str], special: bool = True, most: int | None = None) -> Array:
        """For each token, where it starts and ends in the last of the texts. Any other token has -1 for both."""
        with self._asking("the tokenizer cannot say where its tokens lie in this text"):
            offsets, owners = self.backend.offsets(texts, special, most)
        is_own = np.array([owner == len(texts) - 1 for owner in owners], bool)
        return np.where(is_own[:, None], np.array(offsets, np.int64).reshape(-1, 2), -1)

    def spaced(self, words: Iterable[str]) -> str:
        """As one text. A tagger is trained with a space before its first word too, where that makes another token."""
        return self._before_words + " ".join(filter(None, map(str.strip, words)))

    @cached_property
    def _before_words(self) -> str:
        return "" if self.encode("a") == self._after("a", " a") else " "

    def first_tokens(self, words: Sequence[str], most: int | None) -> Array:
        """Where each word begins in the `example` of the words `spaced`, or -1 if it has no token there."""
        counts = np.array([self._tokens_of(word.strip()) for word in words])
        if counts.sum() != len(self.encode(self.spaced(words))):
            raise InputError("the tokenizer makes tokens across these words, so they have none of their own")
        (before, after), starts = self.frame, np.cumsum(counts) - counts
        kept = min(counts.sum(), most - len(before) - len(after)) if most else counts.sum()
        starts -= counts.sum() - kept if self.backend.truncation_side == "left" else 0
        return np.where((counts > 0) & (starts >= 0) & (starts < kept), starts + len(before), -1)

    def _count(self, word: str) -> int:
        """By counting, since tokenizers 1.0 says nothing of a token's place in its text."""
        return len(self._after("a", f" {word}")) if word else 0

    def target(self, text: str) -> list[int]:
        """As the labels of an encoder-decoder model, with their special tokens."""
        with self._asking():
            return self.backend.target(text)

    @cached_property
    def with_template(self) -> Pretrained:
        folder = Path(self.snapshot.files[0]).parent
        backend = self.backend if isinstance(self.backend, Pretrained) else None
        if backend is None and any(map(Path.is_file, (folder / SETTINGS, folder / TEMPLATE))):
            backend = Pretrained(folder, None)
        if backend is None or not backend.chat_template:
            raise InputError(f"the tokenizer in {folder} has no chat template; give one that has, with --tokenizer")
        return backend

    def chat(self, messages: Sequence[Any], **options: Any) -> str:
        """`options` are those of transformers' `apply_chat_template`."""
        backend = self.with_template
        with self._asking("the chat template cannot write it"):
            return backend.chat(messages, **options)

    @cached_property
    def added_ids(self) -> set[int]:
        return self.with_template.added_ids()

    def encode(self, text: str, special: bool = False) -> list[int]:
        return self._encoded([text], special)[0]

    @cached_property
    def _vocabulary(self) -> dict[str, int]:
        return dict(self.backend.get_vocab())

    @cached_property
    def behaviour(self) -> str:
        """A digest, since two tools may write the same tokenizer in other words."""
        seen = sorted(self._vocabulary.items()), self.encode(_SAMPLE, special=True), self.backend.truncation_side
        return hashlib.sha256(ascii(seen).encode()).hexdigest()

    @property
    def amendment(self) -> str | None:
        """Its `behaviour`, unless a tokenizer.json that is cut on the right says all of that."""
        path, is_plain = Path(self.snapshot.files[0]), self.backend.truncation_side == "right"
        if is_plain and isinstance(self.backend, Pretrained):
            alone = Bare(path.read_text(encoding="utf-8-sig")) if path.name == FILE_NAME else None
            is_plain = alone is not None and Tokenizer(alone, self.snapshot).behaviour == self.behaviour
        return None if is_plain else self.behaviour

    def example(self, texts: Sequence[str], most: int | None) -> Example:
        """A text or a pair with its special tokens."""
        ids, types = self._encoded(texts, True)
        if is_cut := most is not None and len(ids) > most:
            ids, types = self._encoded(texts, True, most)
        if not ids:
            raise InputError("it has no tokens")
        return Example(np.array(ids, np.int64), np.array(types, np.int64), is_cut)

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
        return next(iter(self.frame[0]), None)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that it puts before a text, and those after it."""
        plain, special = self.encode("a"), self.encode("a", special=True)
        start = next(place for place in range(len(special) + 1) if special[place:][: len(plain)] in (plain, []))
        return special[:start], special[start + len(plain) :]

    def special_id(self, folder: ModelFolder, key: str, usual: Sequence[str]) -> int | None:
        names = (name for name in (self.backend.special(key, folder), *usual) if isinstance(name, str))
        return next((self._vocabulary[name] for name in names if name in self._vocabulary), None)

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Each token's text. A character that is spread over several tokens goes to the last of them."""
        pieces, done = [], ""
        for count in range(1, len(tokens) + 1):
            text = self.backend.decode(tokens[:count]).rstrip("\ufffd")
            pieces.append(text[len(done) :])
            done = max(done, text, key=len)
        return pieces
