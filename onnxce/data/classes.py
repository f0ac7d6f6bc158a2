"""What a model's classes are called: by `--classes`, by the model, or by the config.json beside it."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from onnxce.data.model_folder import ModelFolder
from onnxce.data.table import BadCellError, number
from onnxce.errors import InputError, brief
from onnxce.files import MAX_SETTINGS_BYTES, PathLike, reading
from onnxce.findings import note

ClassesLike = PathLike | Iterable[str | int]

_PLACEHOLDER = re.compile(r"(?i)^(label|class)[ _-]?")
_WHOLE = re.compile(r"[-+]?\d{1,18}")


@dataclass(frozen=True)
class Classes:
    """With `are_values`, a label that is a number names the class of that value, and not the class in that place."""

    names: tuple[str | int, ...]
    origin: str
    are_values: bool = False

    @classmethod
    def given(cls, classes: ClassesLike) -> Self:
        """A list, names parted by commas, or a file with one in each line."""
        if isinstance(classes, str | os.PathLike) and ("," not in str(classes) or os.path.exists(classes)):
            kind = "a file with a class in each line, or a list with commas"
            with reading(classes, kind, MAX_SETTINGS_BYTES) as file:
                classes = [line for line in file.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        listed = classes.split(",") if isinstance(classes, str) else classes
        if not isinstance(listed, Iterable) or isinstance(listed, Mapping):
            raise InputError(f"classes must be a list of names in the model's order, not {brief(classes)}")
        names = [str(name).strip() for name in listed]
        if len(names) < 2 or not all(names):
            raise InputError(f"classes needs a name for each of two classes or more, not {brief(names)}")
        return cls.stated(names, "--classes")

    @classmethod
    def stated(cls, names: Iterable[str | int], origin: str) -> Self:
        """Numbers are values even as text, which a converter sorts as 1, 10, 2."""
        names = tuple(names)
        are_numbers = all(_WHOLE.fullmatch(str(name)) for name in names)
        names = tuple(map(int, names)) if are_numbers else names
        if are_numbers and (repeated := [name for name, count in Counter(names).items() if count > 1]):
            raise InputError(f"{origin} has the class {repeated[0]} twice")
        return cls(names, origin, are_numbers and names != tuple(range(len(names))))

    @classmethod
    def beside(cls, folder: ModelFolder) -> Self | None:
        try:
            table = folder.find("id2label")
        except InputError as error:  # Labels that are numbers do not need it.
            note("classes", f"the classes go by number: {error}")
            return None
        if not isinstance(table, Mapping) or not table or set(table) != set(map(str, range(len(table)))):
            return None
        return cls(tuple(str(table[str(place)]) for place in range(len(table))), "id2label in config.json")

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
    def has_numbers_as_names(self) -> bool:
        return any(isinstance(name, str) and name.lstrip("-").isdecimal() for name in self.names)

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


def _key(name: str) -> str:
    with suppress(BadCellError):
        return str(number(name))
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())
