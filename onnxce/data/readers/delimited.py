"""CSV and TSV, as spreadsheets and scripts write them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from onnxce.data.readers.rows import RowFile, Rows, check_width, lines_of, suffix_of
from onnxce.errors import InputError, brief
from onnxce.findings import note
from onnxce.npy_files import Openers

DELIMITED_SUFFIXES = (".csv", ".tsv")
MAX_CELL_CHARACTERS = 2**24

_SEPARATORS = "\t;|,"  # Of those that fit alike, the first is least likely to be part of a value.
_LIST_OF_IDS = re.compile(r"\s*\[\s*\d+[,\s][\d,\s]*\]\s*")
_LINE_END = re.compile(r"\r\n?")
_NO_SEPARATOR = "\x1f"
_SAMPLE_ROWS, _SAMPLE_CHARACTERS, _LEAST_SAMPLE_LINES = 64, 2**22, 8


def read_delimited(path: Path, resources: ExitStack) -> Openers:
    return _read(max(_dialects(path), key=_Dialect.regularity), resources)


def read_prose(path: Path, resources: ExitStack, column: str) -> Openers:
    """A table of text, which may have just this `column`. Cells keep their spaces, unless the header has some too."""
    dialects = [replace(each, named=column.strip().casefold(), trims=False) for each in _dialects(path)]
    headers = {dialect: found[1] for dialect in dialects if (found := dialect.named_header())}
    if not headers:
        lacks = f"no header has the column {column!r} (see --column)"
        raise InputError(f"{path}: {lacks}; it begins {dialects[0].opening()}")
    dialect = max(headers, key=lambda each: (len(headers[each]) > 1, each.regularity()))
    cells = headers[dialect]
    dialect = replace(dialect, trims=any(cell != cell.strip() for cell in cells), has_one_column=len(cells) == 1)
    place = list(map(dialect.is_named, cells)).index(True)
    texts = [cell for _, row in replace(dialect, trims=False).sample() for cell in row[place : place + 1]]
    if 2 * sum(bool(_LIST_OF_IDS.fullmatch(cell)) for cell in texts) >= len(texts):
        raise InputError(f"{path}: {column!r} holds lists of numbers; save token ids as JSON Lines, Parquet or .npy")
    if any(cell.strip() and cell != cell.strip(" ") for cell in texts):
        fate = "dropped, since the header has some too" if dialect.trims else "part of the text"
        note("spaces", f"{path}: the spaces around the cells of {column!r} are {fate}")
    return _read(dialect, resources)


def _dialects(path: Path) -> list["_Dialect"]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    head, size = [], 0
    with closing(lines_of(path, "CSV")) as lines:
        for line in lines:
            head.append(line)
            size += len(line)
            if size > _SAMPLE_CHARACTERS and len(head) > _LEAST_SAMPLE_LINES:
                break
    return [_Dialect(path, separator, head) for separator in _SEPARATORS]


def _read(dialect: "_Dialect", resources: ExitStack) -> Openers:
    # Many TSV files have no quoting. Quotes in their text would be an error, or join the rows between two of them.
    tried, unquoted = [dialect], replace(dialect, has_quoting=False)
    if dialect.has_one_column:  # No row's width could show that quoting is needed, so it comes first.
        tried += [unquoted] if suffix_of(dialect.path) == ".tsv" else []
    elif dialect.separator == "\t":
        tried[:0] = replace(dialect, rows_may_span_lines=False), unquoted
    for each in tried[:-1]:
        with suppress(InputError):
            return _columns(each, resources)
    return _columns(tried[-1], resources)


@dataclass(frozen=True)
class _Dialect:
    """The header is the first row that has the cell `named`, if one is."""

    path: Path
    separator: str
    head: list[str] = field(compare=False)  # The file's first lines.
    has_quoting: bool = True
    rows_may_span_lines: bool = True
    named: str | None = None
    trims: bool = True
    has_one_column: bool = False

    def rows(self, lines: Iterable[str], strict: bool = True) -> Rows:
        """Those that are not blank."""
        reader = csv.reader(
            self._tidied(lines),
            delimiter=_NO_SEPARATOR if self.has_one_column else self.separator,
            quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
            skipinitialspace=self.trims,
            strict=strict,
        )
        line = 1
        try:
            for cells in reader:
                if reader.line_num > line and not self.rows_may_span_lines:
                    raise InputError(f"{self.path}, line {line}: a quote runs on into the next line")
                if any(map(str.strip, cells)):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            too_long = f"a cell is above the limit of {MAX_CELL_CHARACTERS:,} characters, or "
            why = too_long if "limit" in str(error) else ""
            raise InputError(f"{self.path}, line {line}: {why}a quote is not closed rightly ({error})") from None

    def _tidied(self, lines: Iterable[str]) -> Iterator[str]:
        """Strict reading finds a stray quote, which would swallow rows, but it also refuses spaces after a good one."""
        after_quote = re.compile(rf'(?<!")((?:"")*") +(?={re.escape(self.separator)}|\r|$)')
        return (after_quote.sub(r"\1", line) if self.has_quoting and '" ' in line else line for line in lines)

    def sample(self) -> list[tuple[int, list[str]]]:
        return list(islice(self.rows(self.head, strict=False), _SAMPLE_ROWS))

    def regularity(self) -> float:
        """The share of the first rows that have the commonest width, if that is more than one cell."""
        try:
            widths = [len(cells) for _, cells in self.sample()]
        except InputError:  # If every separator fails, reading says why.
            return -1
        counts = Counter(width for width in widths if width > 1)
        return max(counts.values(), default=0) / max(len(widths), 1)

    def named_header(self) -> tuple[int, list[str]] | None:
        """With its cells as they are written. Only a title may stand above it, and that is narrower."""
        widest = 0
        for line, cells in self.sample():
            if any(map(self.is_named, cells)):
                return (line, cells) if widest < max(len(cells), 2) else None
            widest = max(widest, len(_trimmed(cells)))
        return None

    def is_named(self, cell: str) -> bool:
        return cell.strip(' \t"').casefold() == self.named

    def opening(self) -> str:
        return brief([self.separator.join(cells) for _, cells in self.sample()[:2]])

    def header(self) -> tuple[int, list[str]]:
        """Unless it is named, the first row that is as wide as most, which a title above it is not."""
        if found := self.named and self.named_header():
            return found[0], _trimmed(found[1])
        sample = [(line, _trimmed(cells)) for line, cells in self.sample()]
        widths = Counter(len(cells) for _, cells in sample if len(cells) > 1)
        for place, (line, cells) in enumerate(sample if widths else ()):
            if len(cells) >= widths.most_common(1)[0][0] and sum(map(bool, cells)) > 1:
                above_line, above = sample[max(place - 1, 0)]
                # R numbers the rows in a first column that its header lacks.
                is_row_one = len(above) == len(cells) - 1 and cells[0].isdecimal() and cells[:2] != ["0", "1"]
                return (above_line, ["", *above]) if is_row_one else (line, cells)
        raise InputError(f"{self.path}: no header names two columns or more, parted by commas, semicolons, tabs or |")


def _trimmed(cells: Sequence[str]) -> list[str]:
    trimmed = [cell.strip() for cell in cells]
    while not trimmed[-1]:
        trimmed.pop()
    return trimmed


def _columns(dialect: _Dialect, resources: ExitStack) -> Openers:
    path, (header_line, names) = dialect.path, dialect.header()
    dialect = replace(dialect, head=[])  # An open table would keep those lines in memory.
    check_width(path, len(names))
    if repeated := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise InputError(f"{path}, line {header_line}: the header has the column {brief(repeated[0])} twice")

    def rows() -> Rows:
        with closing(lines_of(path, "CSV")) as lines:
            for line, cells in dialect.rows(lines):
                if line <= header_line:
                    continue
                if len(cells) != len(names) and (len(cells) < len(names) or len(_trimmed(cells)) > len(names)):
                    found = f"it has {len(cells)} cells, and the header on line {header_line} has {len(names)}"
                    raise InputError(f"{path}, line {line}: {found}: {brief(cells)}")
                yield line, cells

    def pick(_: int, cells: list[str], places: Sequence[Any]) -> list[str]:
        picked = map(cells.__getitem__, places)
        picked = map(str.strip, picked) if dialect.trims else picked
        return list(picked) if dialect.named is None else [_LINE_END.sub("\n", cell) for cell in picked]

    file = RowFile(rows, pick, resources)
    return {name: partial(file.column, place) for place, name in enumerate(names) if name}
