"""What a model's classes are called: by `--classes`, by the model, or by the config.json beside it."""

import ast
import json
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Self

from onnxce.data.model_folder import ModelFolder
from onnxce.data.table import BadCellError, number
from onnxce.errors import InputError, blaming, brief
from onnxce.files import MAX_SETTINGS_BYTES, PathLike, reading
from onnxce.findings import note

ClassesLike = PathLike | Iterable[str | int] | Mapping[Any, Any]

_PLACEHOLDER = re.compile(r"(?i)^(label|class)[ _-]?")
_WHOLE = re.compile(r"[-+]?\d{1,18}")
_METADATA_KEYS = ("names", "id2label", "class_names", "classes", "labels")
_GAP = r"(?P<gap>\s*[,;:|=\t]\s*| +)"
_LINES_WITH_IDS = [re.compile(rf"(?P<id>\d+){_GAP}(?P<name>.+)"), re.compile(rf"(?P<name>.*?\S){_GAP}(?P<id>\d+)")]


@dataclass(frozen=True)
class Classes:
    """With `are_values`, a label that is a number names the class of that value, and not the class in that place."""

    names: tuple[str | int, ...]
    origin: str
    are_values: bool = False

    @classmethod
    def given(cls, classes: ClassesLike) -> Self:
        """A list, a mapping with ids, names parted by commas, or a file of any of these."""
        if isinstance(classes, str | os.PathLike) and ("," not in str(classes) or os.path.exists(classes)):
            kind = "a file with a class in each line, or a list with commas"
            with reading(classes, kind, MAX_SETTINGS_BYTES) as file:
                content = file.read_text(encoding="utf-8-sig")
            with blaming(file):
                classes = _literal(content) or _of_lines(
                    [line.strip() for line in content.splitlines() if line.strip()]
                )
        listed: object = classes.split(",") if isinstance(classes, str) else classes
        listed = _in_order(listed.get("id2label", listed), (0, 1)) if isinstance(listed, Mapping) else listed
        if not isinstance(listed, Iterable):
            raise InputError(f"classes must be names in the model's order, or with ids from 0, not {brief(classes)}")
        names = [str(name).strip() for name in listed]
        if len(names) < 2 or not all(names):
            raise InputError(f"classes needs a name for each of two classes or more, not {brief(names)}")
        return cls.stated(names, "--classes")

    @classmethod
    def stated(cls, names: Iterable[str | int], origin: str) -> Self:
        """Numbers are values even as text, which a converter sorts as 1, 10, 2."""
        names = tuple(names)
        are_numbers = all(map(is_numeral, names))
        names = tuple(map(int, names)) if are_numbers else names
        if are_numbers and (repeated := [name for name, count in Counter(names).items() if count > 1]):
            raise InputError(f"{origin} has the class {repeated[0]} twice")
        return cls(names, origin, are_numbers and names != tuple(range(len(names))))

    @classmethod
    def in_metadata(cls, metadata: Mapping[str, str]) -> Self | None:
        """Of an ONNX file, as Ultralytics and others write it."""
        for key in (key for key in _METADATA_KEYS if key in metadata):
            if names := _in_order(_literal(metadata[key])):
                return cls(names, f"{key} in the model's metadata")
        return None

    @classmethod
    def beside(cls, folder: ModelFolder) -> Self | None:
        try:
            for key in ("id2label", "label_names"):
                if names := _in_order(folder.find(key)):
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
        return dict(places)

    @property
    def are_names(self) -> bool:
        return isinstance(self.names[0], str)

    @cached_property
    def values(self) -> dict[int, int]:
        """The place of each class that is called by a number."""
        return {int(name): place for place, name in enumerate(self.names) if is_numeral(name)}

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


def is_numeral(name: object) -> bool:
    return bool(_WHOLE.fullmatch(str(name).strip()))


def _literal(text: str) -> list[Any] | dict[Any, Any] | None:
    """A list or a mapping, in JSON or as Python prints it."""
    for parse in (json.loads, ast.literal_eval) if text.lstrip().startswith(("[", "{")) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return found if isinstance(found := parse(text.strip()), list | dict) else None
    return None


def _in_order(table: object, firsts: Iterable[int] = (0,)) -> tuple[str, ...] | None:
    """The names of a list, or of a mapping between names and ids that count from one of the `firsts`."""
    if isinstance(table, Mapping):
        are_ids_values = all(isinstance(value, int) for value in table.values())
        names = (
            {str(id_): name for name, id_ in table.items()}
            if are_ids_values
            else {str(id_): name for id_, name in table.items()}
        )
        orders = ([str(id_) for id_ in range(first, first + len(table))] for first in firsts)
        table = next(([names[id_] for id_ in order] for order in orders if names.keys() == set(order)), None)
    if not isinstance(table, list) or not table:
        return None
    return tuple(", ".join(map(str, name)) if isinstance(name, list) else str(name) for name in table)


def _of_lines(lines: list[str]) -> Iterable[str]:
    """In their order, unless each has an id. Then a header may stand above them."""
    for pattern, rows in ((pattern, rows) for rows in (lines, lines[1:]) for pattern in _LINES_WITH_IDS):
        found = [each for row in rows if (each := pattern.fullmatch(row))]
        if len(found) != len(rows) or len(rows) < 2:
            continue
        names = {int(each["id"]): each["name"].strip("\"'") for each in found}
        is_spaced = not all(each["gap"].strip(" ") for each in found)  # As in "1 star" and "class 2".
        if is_spaced and (0 not in names or len(set(names.values())) < len(rows)):
            continue
        ordered = _in_order(names, (0, 1)) if len(names) == len(rows) else None
        if ordered is None or any(is_numeral(name) and int(name) != id_ for id_, name in names.items()):
            wanted = "each class needs a name that is no number, and an id of its own, counted from 0"
            raise InputError(f"{wanted}; or list the classes alone, in the model's order")
        return ordered
    return lines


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
