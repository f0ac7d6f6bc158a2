"""What a model's classes are called: by `--classes`, by the model, or by the config.json beside it."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Self

from onnxce.data.class_lists import is_numeral, literal, names_in, of_lines, of_mapping
from onnxce.data.model_folder import ModelFolder
from onnxce.data.table import BadCellError, number
from onnxce.errors import InputError, blaming, brief, repeated_in
from onnxce.files import MAX_SETTINGS_BYTES, PathLike, reading
from onnxce.findings import note

ClassesLike = PathLike | Iterable[str | int] | Mapping[Any, Any]

_PLACEHOLDER = re.compile(r"(?i)^(label|class)[ _-]?")
_METADATA_KEYS = ("names", "id2label", "class_names", "classes", "labels")


@dataclass(frozen=True)
class Classes:
    """With `are_values`, a label that is a number names the class of that value, and not the class in that place."""

    names: tuple[str | int, ...]
    origin: str
    are_values: bool = False
    # Of a file that gave them with ids:
    lines: tuple[str, ...] = ()
    count_from_one: bool = False

    @classmethod
    def given(cls, classes: ClassesLike) -> Self:
        """A list, a mapping with ids, names parted by commas, or a file of any of these."""
        lines: tuple[str, ...] = ()
        if isinstance(classes, str | os.PathLike) and ("," not in str(classes) or os.path.exists(classes)):
            kind = "a file with a class in each line, or a list with commas"
            with reading(classes, kind, MAX_SETTINGS_BYTES) as file:
                content = file.read_text(encoding="utf-8-sig")
            with blaming(file):
                if not (classes := literal(content) or ()):
                    classes, lines = of_lines([line.strip() for line in content.splitlines() if line.strip()])
        by_id = of_mapping(classes) if isinstance(classes, Mapping) and classes else None
        listed = by_id.values() if by_id else classes.split(",") if isinstance(classes, str) else classes
        if not isinstance(listed, Iterable):
            raise InputError(f"classes must be a list of names in the model's order, not {brief(classes)}")
        names = [str(name).strip() for name in listed]
        if len(names) < 2 or not all(names):
            raise InputError(f"classes needs a name for each of two classes or more, not {brief(names)}")
        return replace(cls.stated(names, "--classes"), lines=lines, count_from_one=bool(by_id and 0 not in by_id))

    @classmethod
    def stated(cls, names: Iterable[str | int], origin: str) -> Self:
        """Numbers are values even as text, which a converter sorts as 1, 10, 2."""
        names = tuple(names)
        are_numbers = all(map(is_numeral, names))
        names = tuple(map(int, names)) if are_numbers else names
        if are_numbers and (repeated := repeated_in(names)):
            raise InputError(f"{origin} has the class {repeated[0]} twice")
        return cls(names, origin, are_numbers and names != tuple(range(len(names))))

    @classmethod
    def in_metadata(cls, metadata: Mapping[str, str]) -> Self | None:
        """Of an ONNX file, as Ultralytics and others write it."""
        for key in (key for key in _METADATA_KEYS if key in metadata):
            if names := names_in(literal(metadata[key])):
                return cls(names, f"{key} in the model's metadata")
        return None

    @classmethod
    def beside(cls, folder: ModelFolder) -> Self | None:
        try:
            for key in ("id2label", "label_names"):
                if names := names_in(folder.find(key)):
                    return cls(names, f"{key} in config.json")
            names = _of_timm(folder.find("pretrained_cfg"))
        except InputError as error:  # Labels that are numbers do not need it.
            note("classes", f"the classes go by number: {error}")
            return None
        return cls(names, "timm") if names else None

    def place_of(self, name: str) -> int | None:
        """As it is written, or else in any letter case, or else as one of a class's synonyms."""
        for places in (self._places.get((level, key)) for level, key in enumerate([name, _key(name), _key(name)])):
            if places and len(places) > 1:
                raise BadCellError(f"the classes {sorted(places)[:5]} of {self.origin} all go by that name")
            if places:
                return min(places)
        return None

    @cached_property
    def _places(self) -> dict[tuple[int, str], set[int]]:
        places = defaultdict(set)
        for place, name in enumerate(map(str, self.names)):
            for key in ((0, name), (1, _key(name)), *((2, _key(synonym)) for synonym in name.split(","))):
                places[key].add(place)
        for place, line in enumerate(self.lines):
            places[2, _key(line)].add(place)
        return dict(places)

    @property
    def are_names(self) -> bool:
        return isinstance(self.names[0], str)

    @cached_property
    def values(self) -> dict[int, int]:
        """The place of each class that is called by a number."""
        own = {int(name): place for place, name in enumerate(self.names) if is_numeral(name)}
        return own or {place + 1: place for place in range(len(self.names)) if self.count_from_one}

    @property
    def has_numbers_as_names(self) -> bool:
        return self.are_names and bool(self.values)

    @cached_property
    def are_placeholders(self) -> bool:
        """Such as LABEL_0 and LABEL_1, which name nothing."""
        return all(_PLACEHOLDER.sub("", str(name)) == str(place) for place, name in enumerate(self.names))

    def spellings(self, place: int) -> set[str]:
        """The ways to write the class in this place."""
        name = str(self.names[place])
        return set(map(_key, [name, *name.split(",")]))

    def __str__(self) -> str:
        return f"the classes of {self.origin}, {brief(list(self.names[:20]))}"


def _of_timm(settings: object) -> tuple[str, ...]:
    """Its ImageNet models leave their classes to the library, which has each one's words and synset."""
    if isinstance(settings, dict) and find_spec("timm"):
        with suppress(ImportError, RuntimeError):  # As when its torchvision was built for another PyTorch.
            library = import_module("timm.data")
            if subset := library.infer_imagenet_subset(settings):
                info = library.ImageNetInfo(subset)
                return tuple(f"{info.label_name_to_description(each)}, {each}" for each in info.label_names())
    return ()


def _key(name: str) -> str:
    with suppress(BadCellError):
        return str(number(name))
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())
