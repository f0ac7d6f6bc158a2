"""Preparing images as a model's publisher says."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxce.data.model_folder import ModelFolder, read_json
from onnxce.data.pretrained import CONFIG, downloaded, from_pretrained, is_hub_name
from onnxce.dtypes import Array
from onnxce.errors import InputError, import_extra
from onnxce.files import PathLike, reading

PREPROCESSOR = "preprocessor_config.json"

FILES = (PREPROCESSOR, "processor_config.json")
_TIMM = "pretrained_cfg"


def locate_preprocessor(given: PathLike | None, folder: ModelFolder) -> Path | None:
    """The file that has its settings."""
    if given is not None:
        path = downloaded("preprocessor", str(given), *FILES) if is_hub_name(given) else Path(given).absolute()
        return (locate_preprocessor(None, ModelFolder(path)) or path / PREPROCESSOR) if path.is_dir() else path
    return folder.file(*FILES) or (folder.file(CONFIG) if folder.find(_TIMM) else None)


def reduces_labels(folder: ModelFolder) -> Path | None:
    """The file that says that the data set's masks have 0 for no label, and count the classes from 1."""
    path = folder.file(*FILES)
    settings = read_json(path) if path else None
    settings = settings.get("image_processor", settings) if isinstance(settings, dict) else {}
    return path if settings.get("do_reduce_labels", settings.get("reduce_labels")) else None


class Preprocessor:
    def __init__(self, path: Path) -> None:
        self.path, settings = path, read_json(path)
        self._prepare: Callable[[Any], Array]
        if isinstance(settings, dict) and _TIMM in settings:
            with reading(path, "timm's configuration"):
                self._prepare = _Timm(path, settings[_TIMM])
        else:  # Given the folder, transformers also finds what config.json adds.
            processor = from_pretrained(
                "AutoImageProcessor", path.parent if path.name in FILES else path, backend="pil"
            )
            self._prepare = partial(_by_transformers, processor)

    def is_like(self, other: "Preprocessor") -> bool:
        noise = np.random.default_rng(0).integers(0, 256, (45, 70, 3), np.uint8)
        image = import_extra("PIL.Image", "transformers").fromarray(noise)
        return np.array_equal(self.pixels(image), other.pixels(image))

    def pixels(self, image: Any) -> Array:
        """With the channels first."""
        try:
            return self._prepare(image)
        except Exception as error:  # It raises many types.
            raise InputError(f"{self.path} cannot prepare it: {error}") from None


def _by_transformers(processor: Any, image: Any) -> Array:
    options = {"do_convert_rgb": False} if image.mode == "L" else {}
    return np.asarray(processor(image, return_tensors="np", **options)["pixel_values"][0])


class _Timm:
    """timm's transform for evaluation. transformers would need timm, torchvision and PyTorch for these few steps."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        _, self._height, self._width = settings["input_size"]
        self._crop, self._mode = settings.get("crop_pct") or 0.875, settings.get("crop_mode") or "center"
        self._mean, self._std = (np.array(settings[key], np.float32)[:, None, None] for key in ("mean", "std"))
        self._filter = import_extra("PIL.Image", "transformers").Resampling[
            settings.get("interpolation", "bicubic").upper()
        ]
        if self._mode != "squash" and (self._mode != "center" or self._height != self._width):
            found = f"timm's crop_mode {self._mode!r} at {self._height} × {self._width} is not supported"
            raise InputError(f"{path}: {found}; prepare the pixels with timm, and give them as arrays")

    def __call__(self, image: Any) -> Array:
        width, height = math.floor(self._width / self._crop), math.floor(self._height / self._crop)
        if self._mode == "center":
            width, height = (int(width * side / min(image.size)) for side in image.size)
        left, top = round((width - self._width) / 2), round((height - self._height) / 2)
        cropped = image.resize((width, height), self._filter).crop((left, top, left + self._width, top + self._height))
        channels = np.moveaxis(np.atleast_3d(np.asarray(cropped, np.float32)), -1, 0)
        return np.asarray((channels / 255 - self._mean) / self._std)
