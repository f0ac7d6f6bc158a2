"""The tokenizer, the image preprocessor and the settings that turn data into a model's inputs."""

import filecmp
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from onnxce.data import pretrained
from onnxce.data.model_folder import ModelFolder
from onnxce.data.preprocessor import PREPROCESSOR, Preprocessor, locate_preprocessor, reduces_labels
from onnxce.data.tokenizer import Tokenizer, load_tokenizer
from onnxce.data.tokenizer_files import SETTINGS, locate_tokenizer, tokenizer_in
from onnxce.errors import InputError, OnnxceError, brief, whole_number
from onnxce.files import PathLike, Snapshot

MAX_TOKEN_ID = 2**31 - 1

_USUAL_BOS = ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<|endoftext|>")
_NO_LIMIT = 10**6  # transformers writes 1e30 for none.


class Assets:
    """Each is read when it is first needed, and in a worker again. `used` has the files of those that were."""

    def __init__(
        self,
        folder: ModelFolder,
        tokenizer: PathLike | None = None,
        preprocessor: PathLike | None = None,
        pad_id: int | None = None,
    ):
        self._folder, self._given_tokenizer, self._given_preprocessor = folder, tokenizer, preprocessor
        self._tokenizer_place: tuple[Path, str | None] | None = None
        self._is_preprocessor_named = preprocessor is not None
        self.used, self.pad_id_is_given = Snapshot(), pad_id is not None
        if pad_id is not None:
            self.pad_id = whole_number("pad_id", pad_id, 0, MAX_TOKEN_ID)

    def __getstate__(self) -> dict[str, Any]:
        loaded = ("_found", "tokenizer", "tokenizer_if_any", "preprocessor")
        return {key: value for key, value in vars(self).items() if key not in loaded}

    @cached_property
    def _found(self) -> Tokenizer:
        path, hub_name = self._tokenizer_place or locate_tokenizer(self._given_tokenizer, self._folder)
        self._tokenizer_place = path.absolute(), hub_name
        self._folder = self._folder.also_in(path.absolute().parent)
        return load_tokenizer(*self._tokenizer_place)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        self._found.backend.require_whole()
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
        path = locate_preprocessor(self._given_preprocessor, self._folder)
        if path is None:
            raise InputError(f"there is no {PREPROCESSOR} beside the model; give one with --preprocessor")
        self._given_preprocessor = path
        self.used.add([path])
        return Preprocessor(path)

    @property
    def reduces_labels(self) -> Path | None:
        return reduces_labels(self._folder)

    @property
    def tokenizer_amendment(self) -> str | None:
        return self.tokenizer.amendment if "tokenizer" in vars(self) else None

    def text_of(self, tokens: Sequence[int]) -> list[str]:
        """Each token's text if the job used a tokenizer, and else its number."""
        return self.tokenizer.pieces(tokens) if "tokenizer" in vars(self) else [f" {token}" for token in tokens]

    def refuse_unused(self) -> None:
        options = {
            "tokenizer": (self._given_tokenizer, "there is no text to tokenise; --column names it"),
            "preprocessor": (self._given_preprocessor, "the data has no images"),
        }
        for name, (given, why) in options.items():
            if given is not None and name not in vars(self):
                raise InputError(f"{name} {str(given)!r} was given, but {why}")

    def others_beside(self, folder: ModelFolder) -> Iterator[tuple[str, Path, Path]]:
        """Each kind of file that is used without being named, of which this folder has one that does otherwise."""
        theirs = tokenizer_in(folder)
        if theirs and "_found" in vars(self) and self._given_tokenizer is None:  # Token ids came from one too.
            ours = Path(self._found.snapshot.files[0])
            pairs = (theirs, ours), (theirs.with_name(SETTINGS), ours.with_name(SETTINGS))
            is_copy = all(filecmp.cmp(*pair) for pair in pairs if all(map(Path.is_file, pair)))
            if not is_copy and load_tokenizer(theirs).behaviour != self._found.behaviour:
                yield "tokenizer", theirs, ours
        is_ours_found = "preprocessor" in vars(self) and not self._is_preprocessor_named
        if is_ours_found and (theirs := locate_preprocessor(None, folder)):
            ours = self.preprocessor.path
            if not filecmp.cmp(theirs, ours) and not Preprocessor(theirs).is_like(self.preprocessor):
                yield "preprocessor", theirs, ours

    def _stated_id(self, token: str) -> int | None:
        return next(iter(self._folder.ids(f"{token}_token_id")), None)

    def _named_id(self, token: str, usual: Sequence[str] = ()) -> int | None:
        tokenizer = self.tokenizer_if_any
        return tokenizer.special_id(self._folder, f"{token}_token", usual) if tokenizer else None

    @cached_property
    def pad_id(self) -> int | None:
        stated = self._stated_id("pad")
        return self._named_id("pad", ("[PAD]", "<pad>")) if stated is None else stated

    @cached_property
    def pad_is_a_token_too(self) -> bool:
        """Unless the user says that it is padding."""
        stated = (*self._folder.ids("bos_token_id"), *self._folder.ids("eos_token_id"))
        named = (self._named_id(token) for token in ("bos", "eos"))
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
    def mask_id(self) -> int:
        if (found := self._named_id("mask", ("[MASK]", "<mask>"))) is None:
            _ = self.tokenizer  # That there is none is the better message.
            raise InputError("--masked needs a masked language model, but the tokenizer has no mask token")
        return found

    @property
    def decoder_start_id(self) -> int:
        if (found := self._stated_id("decoder_start")) is None:
            raise InputError("no config.json beside the model gives the decoder_start_token_id that its decoder needs")
        return found

    @property
    def most_positions(self) -> int | None:
        _ = self.tokenizer_if_any  # The files beside it may state the limit.
        return self._folder.size("context_length", "max_target_positions") or self._embedded_positions

    @cached_property
    def _embedded_positions(self) -> int | None:
        stated = self._folder.size("max_position_embeddings", "n_positions")
        config = self._folder.file(pretrained.CONFIG)
        is_open = not stated and self._folder.find("model_type") and pretrained.has_transformers()
        return pretrained.most_positions(config) if is_open and config else stated

    @cached_property
    def first_position(self) -> int:
        if not isinstance(model_type := self._folder.find("model_type"), str):
            return 0
        after_pad = (self.pad_id or 0) + 1
        if pretrained.has_transformers():
            return after_pad if pretrained.counts_positions_from_pad(model_type) else 0
        rest = (self._embedded_positions or 0) - after_pad
        if rest == self._folder.size("model_max_length"):
            return after_pad
        if rest > 0 and rest.bit_count() == 1:
            found = f"the model has {self._embedded_positions} positions, so it may count them from its pad token"
            raise OnnxceError(f"{found}; {pretrained.NEEDS_TRANSFORMERS}")
        return 0

    def require_first_position(self) -> None:
        """For an encoder that takes its positions. One that counts from its pad token names that token."""
        model_type, names_pad = self._folder.find("model_type"), self._stated_id("pad") is not None
        if model_type and names_pad and not (pretrained.has_transformers() or self.first_position):
            found = f"a model of type {brief(model_type)} may count its positions from its pad token"
            raise OnnxceError(f"{found}; {pretrained.NEEDS_TRANSFORMERS}, or position_ids in the data")

    def max_tokens_of_text(self, fixed_length: int | None) -> int | None:
        _ = self.tokenizer  # The files beside it may state the limit.
        return fixed_length or self.most_tokens

    @property
    def most_tokens(self) -> int | None:
        own = self.tokenizer_if_any.backend.max_length if self.tokenizer_if_any else None
        limit = min(own or _NO_LIMIT, self._folder.size("model_max_length") or _NO_LIMIT)
        if positions := self._embedded_positions:
            limit = min(limit, positions - self.first_position)
        return limit if limit < _NO_LIMIT else None


def _first(*ids: int | None) -> int | None:
    return next((each for each in ids if each is not None), None)
