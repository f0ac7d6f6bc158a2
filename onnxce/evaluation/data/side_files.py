"""The tokenizer, the image preprocessor and the settings that turn data into a model's inputs."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from onnxce.errors import InputError
from onnxce.evaluation.data.images import PREPROCESSOR, Preprocessor
from onnxce.evaluation.data.tokenizer import Tokenizer, load_tokenizer, locate_tokenizer
from onnxce.evaluation.model.notes import ModelNotes
from onnxce.files import PathLike, Snapshot

_NO_LIMIT = 10**6  # transformers writes 1e30 for none.
# These count positions from the pad token's id on.
_AFTER_PAD = ("camembert", "data2vec-text", "longformer", "mpnet", "roberta", "xlm-roberta")


class SideFiles:
    """Each is read when it is first needed, and in a worker again. `used` has the files of those that were."""

    def __init__(self, notes: ModelNotes, tokenizer: PathLike | None = None, preprocessor: PathLike | None = None):
        self._notes, self._given_tokenizer, self._given_preprocessor = notes, tokenizer, preprocessor
        self.used = Snapshot()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("tokenizer", "preprocessor")}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        self._given_tokenizer = path = locate_tokenizer(self._given_tokenizer, self._notes).absolute()
        self._notes = self._notes.also_in(path.parent)
        self.used.add([path])
        return load_tokenizer(path)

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

    @cached_property
    def pad_id(self) -> int | None:
        if isinstance(stated := self._notes.find("pad_token_id"), int) and stated >= 0:
            return stated
        with suppress(InputError):  # Token ids need no tokenizer.
            return self.tokenizer.special_id(self._notes, "pad_token", ("[PAD]", "<pad>"))
        return None

    @property
    def pad_is_a_token_too(self) -> bool:
        return self.pad_id in (self._notes.find("bos_token_id"), self._notes.find("eos_token_id"))

    @property
    def first_position(self) -> int:
        return (self.pad_id or 0) + 1 if self._notes.find("model_type") in _AFTER_PAD else 0

    @property
    def most_tokens(self) -> int | None:
        positions = self._notes.size("max_position_embeddings", "n_positions")
        limits = (self._notes.size("model_max_length"), positions and positions - self.first_position)
        return min((limit for limit in limits if limit and limit < _NO_LIMIT), default=None)
