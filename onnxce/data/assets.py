"""The tokenizer, the image preprocessor and the settings that turn data into a model's inputs."""

import filecmp
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from onnxce.data.model_folder import ModelFolder
from onnxce.data.readers.images import upright
from onnxce.data.tokenizer import FILE_NAME, Tokenizer, import_transformers, load_tokenizer, locate_tokenizer
from onnxce.dtypes import Array
from onnxce.errors import InputError, OnnxceError, import_extra, whole_number
from onnxce.files import MAX_SETTINGS_BYTES, PathLike, Snapshot, reading
from onnxce.graph.signature import TensorSpec

PREPROCESSOR = "preprocessor_config.json"
MAX_TOKEN_ID = 2**31 - 1

_USUAL_BOS = ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<|endoftext|>")
_NO_LIMIT = 10**6  # transformers writes 1e30 for none.
# These count positions from the pad token's id on.
_AFTER_PAD = ("camembert", "data2vec-text", "longformer", "mpnet", "roberta", "xlm-roberta")


class Preprocessor:
    """Prepares images with transformers, as a model's publisher says."""

    def __init__(self, path: Path) -> None:
        with reading(path, "an image preprocessor's settings", MAX_SETTINGS_BYTES):
            load = import_transformers().AutoImageProcessor.from_pretrained
            self.path, self._processor = path, load(path, backend="pil", trust_remote_code=False)

    def is_like(self, other: "Preprocessor") -> bool:
        noise = np.random.default_rng(0).integers(0, 256, (45, 70, 3), np.uint8)
        image = import_extra("PIL.Image", "transformers").fromarray(noise)
        return np.array_equal(*(each._processor(image, return_tensors="np")["pixel_values"] for each in (self, other)))

    def pixels(self, files: Sequence[Path], spec: TensorSpec) -> Array:
        """With the channels where the model has them."""
        shape = spec.shape or ()
        is_channels_last = len(shape) == 4 and shape[3] in (1, 3) and shape[1] not in (1, 3)
        is_grey = len(shape) == 4 and shape[3 if is_channels_last else 1] == 1
        prepared = [self._prepared(file, is_grey) for file in files]
        for file, pixels in zip(files, prepared, strict=True):
            if pixels.shape != prepared[0].shape:
                shapes = f"{file} the shape {pixels.shape}, and {files[0]} the shape {prepared[0].shape}"
                raise InputError(f"{self.path} gives {shapes}; use --batch-size 1, or settings that crop")
        return np.moveaxis(np.stack(prepared), 1, 3 if is_channels_last else 1)

    def _prepared(self, file: Path, is_grey: bool) -> Array:
        image, options = upright(file, "L" if is_grey else "RGB"), {"do_convert_rgb": False} if is_grey else {}
        try:
            return np.asarray(self._processor(image, return_tensors="np", **options)["pixel_values"][0])
        except Exception as error:  # It raises many types.
            raise InputError(f"{self.path} cannot prepare {file}: {error}") from None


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
        self._tokenizer_file, self._is_preprocessor_named = tokenizer, preprocessor is not None
        self.used, self.pad_id_is_given = Snapshot(), pad_id is not None
        if pad_id is not None:
            self.pad_id = whole_number("pad_id", pad_id, 0, MAX_TOKEN_ID)

    def __getstate__(self) -> dict[str, Any]:
        loaded = ("_found", "tokenizer", "tokenizer_if_any", "preprocessor")
        return {key: value for key, value in vars(self).items() if key not in loaded}

    @cached_property
    def _found(self) -> Tokenizer:
        path = self._tokenizer_file = locate_tokenizer(self._tokenizer_file, self._folder).absolute()
        self._folder = self._folder.also_in(path.parent)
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
        path = self._folder.file(PREPROCESSOR) if given is None else Path(given).absolute()
        if path is None:
            raise InputError(f"there is no {PREPROCESSOR} beside the model; give one with --preprocessor")
        self._given_preprocessor = path = path / PREPROCESSOR if path.is_dir() else path
        self.used.add([path])
        return Preprocessor(path)

    def text_of(self, tokens: Sequence[int]) -> list[str]:
        """Each token's text if the job used a tokenizer, and else its number."""
        return self.tokenizer.pieces(tokens) if "tokenizer" in vars(self) else [f" {token}" for token in tokens]

    def refuse_unused(self) -> None:
        options = {
            "tokenizer": (self._given_tokenizer, "there is no text to tokenise; --column names it"),
            "preprocessor": (self._given_preprocessor, "the data is not a folder of images"),
        }
        for name, (given, why) in options.items():
            if given is not None and name not in vars(self):
                raise InputError(f"{name} {str(given)!r} was given, but {why}")

    def others_beside(self, folder: ModelFolder) -> Iterator[tuple[str, Path, Path]]:
        """Each kind of file that is used without being named, of which this folder has one that does otherwise."""
        theirs = folder.file(FILE_NAME)
        if theirs and "_found" in vars(self) and self._given_tokenizer is None:  # Token ids came from one too.
            ours = Path(self._found.snapshot.files[0])
            if not filecmp.cmp(theirs, ours) and not load_tokenizer(theirs).is_like(self._found):
                yield "tokenizer", theirs, ours
        theirs = folder.file(PREPROCESSOR)
        if theirs and "preprocessor" in vars(self) and not self._is_preprocessor_named:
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
        named = (self._named_id(token) for token in ("bos", "eos") if self._folder.find(f"{token}_token"))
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
        return self._folder.size("context_length", "max_position_embeddings", "n_positions")

    @property
    def first_position(self) -> int:
        return (self.pad_id or 0) + 1 if self._folder.find("model_type") in _AFTER_PAD else 0

    def max_tokens_of_text(self, fixed_length: int | None) -> int | None:
        _ = self.tokenizer  # The files beside it may state the limit.
        return fixed_length or self.most_tokens

    @property
    def most_tokens(self) -> int | None:
        positions = self._folder.size("max_position_embeddings", "n_positions")
        limits = (self._folder.size("model_max_length"), positions and positions - self.first_position)
        return min((limit for limit in limits if limit and limit < _NO_LIMIT), default=None)


def _first(*ids: int | None) -> int | None:
    return next((each for each in ids if each is not None), None)
