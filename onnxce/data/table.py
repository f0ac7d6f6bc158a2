"""A file or a mapping of arrays, opened as named columns."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from onnxce.data.columns import Column
from onnxce.data.readers import Reader, is_table, read_arrays
from onnxce.npy_files import open_mapping, with_axis_first

Given = Path | Mapping[str, Any]

_MAX_OPEN = 16


def name_of(source: object) -> str:
    return str(source) if isinstance(source, Path) else "the data"


class Table:
    """Opens each column when it is first asked for. One that `has_rows` has an example in each, whatever the model."""

    def __init__(self, source: Given, read: Reader = read_arrays) -> None:
        self._is_file = isinstance(source, Path)
        self.has_rows = isinstance(source, Path) and is_table(source)
        with ExitStack() as resources:
            self._openers = read(source, resources) if isinstance(source, Path) else open_mapping(source)
            self._resources = resources.pop_all()
        self.names = list(self._openers)
        self._columns: dict[tuple[str, int], Column] = {}

    def column(self, name: str, axis: int = 0) -> Column:
        """With this axis first."""
        if (name, axis) not in self._columns:
            if axis:
                stored = with_axis_first(self.column(name).stored, axis, self._resources if self._is_file else None)
            else:
                stored = self._openers[name]()
            self._columns[name, axis] = Column(name, stored)
        return self._columns[name, axis]

    def close(self) -> None:
        self._resources.close()


class OpenTables:
    """The files that one process has open, so that a table is built once, and a shard goes on in its stream."""

    def __init__(self) -> None:
        self._tables: dict[str, Table] = {}

    def open(self, source: Path | Table) -> Table:
        if isinstance(source, Table):
            return source
        key = os.path.abspath(source)
        if key not in self._tables:
            if len(self._tables) == _MAX_OPEN:  # Files are read in turn, so the last is needed latest.
                self._tables.popitem()[1].close()
            self._tables[key] = Table(source)
        return self._tables[key]

    def close(self) -> None:
        while self._tables:
            self._tables.popitem()[1].close()
