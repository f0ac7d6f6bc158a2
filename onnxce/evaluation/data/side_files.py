"""The tokenizer, the image preprocessor and the settings that turn data into a model's inputs."""

import filecmp
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from onnxce.errors import InputError, OnnxceError, whole_number
from onnxce.evaluation.data.images import PREPROCESSOR, Preprocessor
from onnxce.evaluation.data.tokenizer import FILE_NAME, Tokenizer, load_tokenizer, locate_tokenizer
from onnxce.evaluation.model.notes import ModelNotes
from onnxce.files import PathLike, Snapshot

MAX_TOKEN_ID = 2**31 - 1

_USUAL_BOS = ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<|endoftext|>")
_NO_LIMIT = 10**6  # transformers writes 1e30 for none.
# These count positions from the pad token's id on.
_AFTER_PAD = ("camembert", "data2vec-text", "longformer", "mpnet", "roberta", "xlm-roberta")


class SideFiles:
    """Each is read when it is first needed, and in a worker again. `used` has the files of those that were."""

    def __init__(
        self,
        notes: ModelNotes,
        tokenizer: PathLike | None = None,
        preprocessor: PathLike | None = None,
        pad_id: int | None = None,
    ):
        self._notes, self._given_tokenizer, self._given_preprocessor = notes, tokenizer, preprocessor
        self._tokenizer_file, self._is_preprocessor_named = tokenizer, preprocessor is not None
        self.used, self.pad_id_is_given = Snapshot(), pad_id is not None
        if pad_id is not None:
            self.pad_id = whole_number("pad_id", pad_id, 0, MAX_TOKEN_ID)

    def __getstate__(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in vars(self).items()
            if key not in ("_found", "tokenizer", "tokenizer_if_any", "preprocessor")
        }

    @cached_property
    def _found(self) -> Tokenizer:
        path = self._tokenizer_file = locate_tokenizer(self._tokenizer_file, self._notes).absolute()
        self._notes = self._notes.also_in(path.parent)
        return load_tokenizer(path)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        self.used.add(self._found.snapshot.files)
        return self._found

    @cached_property
    def tokenizer_if_any(self) -> Tokenizer | None:
        """Token ids need none, so one that was not asked for may be missing or broken, and is not among the `used`."""
        if self._given_tokenizer is not None:
            return self.tokenizer
        with suppress(OnnxceError):
            return self._found
        return None

    @cached_property
    def preprocessor(self) -> Preprocessor:
        given = self._given_preprocessor
        path = self._notes.file(PREPROCESSOR) if given is None else Path(given).absolute()
        if path is None:
            raise InputError(f"there is no {PREPROCESSOR} beside the model; give one with --preprocessor")
        self._given_preprocessor = path = path / PREPROCESSOR if path.is_dir() else path
        self.used.add([path])
        return Preprocessor(path)

    def refuse_unused(self) -> None:
        options = {
            "tokenizer": (self._given_tokenizer, "there is no text to tokenise; --column names it"),
            "preprocessor": (self._given_preprocessor, "the data is not a folder of images"),
        }
        for name, (given, why) in options.items():
            if given is not None and name not in vars(self):
                raise InputError(f"{name} {str(given)!r} was given, but {why}")

    def others_beside(self, notes: ModelNotes) -> Iterator[tuple[str, Path, Path]]:
        """Each kind of file that is used without being named, of which these notes have one that does otherwise."""
        theirs = notes.file(FILE_NAME)
        if theirs and "_found" in vars(self) and self._given_tokenizer is None:  # Token ids came from one too.
            ours = Path(self._found.snapshot.files[0])
            if not filecmp.cmp(theirs, ours) and not load_tokenizer(theirs).is_like(self._found):
                yield "tokenizer", theirs, ours
        theirs = notes.file(PREPROCESSOR)
        if theirs and "preprocessor" in vars(self) and not self._is_preprocessor_named:
            ours = self.preprocessor.path
            if not filecmp.cmp(theirs, ours) and not Preprocessor(theirs).is_like(self.preprocessor):
                yield "preprocessor", theirs, ours

    def _stated_id(self, token: str) -> int | None:
        return next(iter(self._notes.ids(f"{token}_token_id")), None)

    def _named_id(self, token: str, usual: Sequence[str] = ()) -> int | None:
        tokenizer = self.tokenizer_if_any
        return tokenizer.special_id(self._notes, f"{token}_token", usual) if tokenizer else None

    @cached_property
    def pad_id(self) -> int | None:
        stated = self._stated_id("pad")
        return self._named_id("pad", ("[PAD]", "<pad>")) if stated is None else stated

    @cached_property
    def pad_is_a_token_too(self) -> bool:
        """Unless the user says that it is padding."""
        stated = (*self._notes.ids("bos_token_id"), *self._notes.ids("eos_token_id"))
        named = (self._named_id(token) for token in ("bos", "eos") if self._notes.find(f"{token}_token"))
        return not self.pad_id_is_given and self.pad_id is not None and self.pad_id in chain(stated, named)

    @property
    def added_bos(self) -> int | None:
        """The token that the tokenizer puts before every text, if there is a tokenizer."""
        with suppress(InputError):  # Token ids need none that works.
            return self.tokenizer_if_any.added_bos if self.tokenizer_if_any else None
        return None

    @property
    def bos_id(self) -> int | None:
        """The token that the tokenizer puts first, the one that the model's files name, or a usual one."""
        return _first(self.added_bos, self._stated_id("bos"), self._named_id("bos", _USUAL_BOS))

    @property
    def opening_id(self) -> int | None:
        """What lm-evaluation-harness puts before a text that has no context: the tokenizer's BOS, or else its EOS."""
        own = self._named_id("bos"), self.tokenizer.added_bos, self._named_id("eos")
        return _first(*own, self.bos_id, self._stated_id("eos"))

    @property
    def most_positions(self) -> int | None:
        _ = self.tokenizer_if_any  # The files beside it may state the limit.
        return self._notes.size("context_length", "max_position_embeddings", "n_positions")

    @property
    def first_position(self) -> int:
        return (self.pad_id or 0) + 1 if self._notes.find("model_type") in _AFTER_PAD else 0

    @property
    def most_tokens(self) -> int | None:
        positions = self._notes.size("max_position_embeddings", "n_positions")
        limits = (self._notes.size("model_max_length"), positions and positions - self.first_position)
        return min((limit for limit in limits if limit and limit < _NO_LIMIT), default=None)


def _first(*ids: int | None) -> int | None:
    return next((each for each in ids if each is not None), None)
