"""How a CSV or TSV file is written: its separator, quoting and header. And its rows, none of which may be lost."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np

from onnxce.data.readers.rows import Runs, pieces_of
from onnxce.dtypes import Array
from onnxce.errors import InputError, brief

MAX_CELL_CHARACTERS = 2**24

_SEPARATORS = "\t;|,"  # Of those that fit alike, the first is least likely to be part of a value.
_NO_SEPARATOR = "\x1f"
_SAMPLE_ROWS, _SAMPLE_BYTES, _LEAST_SAMPLE_PIECES = 64, 2**22, 4


def dialects_of(path: Path) -> list["Dialect"]:
    """One for each separator."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    head: list[bytes] = []
    with closing(pieces_of(path, "CSV")) as pieces:
        for piece in pieces:
            head.append(piece)
            if sum(map(len, head)) > _SAMPLE_BYTES and len(head) > _LEAST_SAMPLE_PIECES:
                break
    return [Dialect(path, separator, head) for separator in _SEPARATORS]


@dataclass(frozen=True)
class Lines:
    """Rows that stay text, since making their cells takes most of the time. They begin at all `bounds` but the last."""

    text: bytes
    bounds: Array

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, rows: slice) -> "Lines":
        start, stop, _ = rows.indices(len(self))
        return Lines(self.text, self.bounds[start : stop + 1])

    @property
    def content(self) -> memoryview:
        return memoryview(self.text)[self.bounds[0] : self.bounds[-1]]

    def cells(self, separator: str) -> list[list[str]]:
        return [line.split(separator) for line in str(self.content, "utf-8").split("\n")[:-1]]


@dataclass(frozen=True)
class Dialect:
    """The header is the first row that has the cell `named`, if one is. If it `trims`, spaces are no part of a cell."""

    path: Path
    separator: str
    head: list[bytes] = field(compare=False)  # The file's first pieces.
    has_quoting: bool = True
    rows_may_span_lines: bool = True
    named: str | None = None
    trims: bool = True
    has_one_column: bool = False

    def runs(
        self, pieces: Iterable[bytes], is_plain: Callable[[int, bytes], bool] | None = None, strict: bool = True
    ) -> Runs:
        """The rows that are not blank, each by itself as a list of cells.

        A piece that `is_plain`, by the number of its first line and its text, comes as `Lines` instead.
        """
        pieces, pending, line = iter(pieces), deque[str](), 1
        read: list[str] = []  # The lines of one row.

        def lines() -> Iterator[str]:
            while True:
                pending.extend(() if pending else io.StringIO(next(pieces, b"").decode(), newline=""))
                if not pending:
                    return
                read.append(pending.popleft())
                yield self._tidied(read[-1]) if strict else read[-1]

        reader = csv.reader(
            lines(),
            delimiter=_NO_SEPARATOR if self.has_one_column else self.separator,
            quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
            skipinitialspace=self.trims,
            strict=strict,
        )
        try:
            for piece in pieces:
                if is_plain is not None and is_plain(line, piece):
                    yield line, (plain := self._lines(piece))
                    line += len(plain)
                    continue
                pending.extend(io.StringIO(piece.decode(), newline=""))
                while pending:
                    cells = next(reader)
                    if len(read) > 1 and not self.rows_may_span_lines:
                        raise InputError(f"{self.path}, line {line}: a quote runs on into the next line")
                    is_empty_text = self.named is not None and '"' in read[0]
                    if is_empty_text or any(map(str.strip, cells)):
                        yield line, [cells]
                    line += len(read)
                    read.clear()
        except csv.Error as error:
            too_long = f"a cell is above the limit of {MAX_CELL_CHARACTERS:,} characters, or "
            why = too_long if "limit" in str(error) else ""
            raise InputError(f"{self.path}, line {line}: {why}a quote is not closed rightly ({error})") from None

    def is_plain(self, piece: bytes, width: int) -> bool:
        """Whether each line is a row of `width` cells, none of which needs its quotes."""
        ends = re.escape(self.separator).encode() + rb"\r\n"
        if width < 2 or len(piece) > MAX_CELL_CHARACTERS:
            return False
        needless_quotes = rb'(?:[^"]*+(?<![^%b])"[^"%b]*+"(?![^%b]))*[^"]*+' % (ends, ends, ends)
        if self.has_quoting and b'"' in piece and not re.fullmatch(needless_quotes, piece):
            return False
        lines = self._lines(piece)
        text, starts = np.frombuffer(lines.text, np.uint8), lines.bounds[:-1]
        is_separator = text == ord(self.separator)
        # A count that wraps round in so narrow a type shows in the total.
        counts = np.add.reduceat(is_separator.view(np.uint8), starts, dtype=np.min_scalar_type(width))
        if (counts != width - 1).any() or np.count_nonzero(is_separator) != len(lines) * (width - 1):
            return False
        blank = re.compile(rb"[%b \t]*\n" % re.escape(self.separator).encode())
        may_be_blank = starts[is_separator[starts] | (text[starts] <= ord(" "))]
        return not any(blank.match(lines.text, start) for start in may_be_blank.tolist())

    def _lines(self, piece: bytes) -> Lines:
        if b"\r" in piece:
            piece = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if not piece.endswith(b"\n"):
            piece += b"\n"
        if self.has_quoting and b'"' in piece:
            piece = piece.translate(None, b'"')
        return Lines(piece, np.append(0, np.flatnonzero(np.frombuffer(piece, np.uint8) == ord("\n")) + 1))

    def _tidied(self, line: str) -> str:
        """Strict reading finds a stray quote, which would swallow rows, but it also refuses spaces after a good one."""
        if not (self.trims and self.has_quoting and '" ' in line):
            return line
        return re.sub(rf'(?<!")((?:"")*") +(?={re.escape(self.separator)}|\r|$)', r"\1", line)

    def sample(self) -> list[tuple[int, list[str]]]:
        return [(line, cells) for line, (cells,) in islice(self.runs(self.head, strict=False), _SAMPLE_ROWS)]

    def is_spaced(self) -> bool:
        """Whether spaces are a part of its layout: they stand around the header's cells, or before quotes."""
        kept, dropped = (replace(self, trims=trims).sample() for trims in (False, True))
        header = dict(kept).get(self.header()[0], ())
        bare = [[[cell.strip() for cell in cells] for _, cells in sample] for sample in (kept, dropped)]
        return any(cell != cell.strip() for cell in header) or bare[0] != bare[1]

    def regularity(self) -> float:
        """The share of the first rows that have the commonest width, if that is more than one cell."""
        try:
            widths = [len(cells) for _, cells in self.sample()]
        except InputError:  # If every separator fails, reading says why.
            return -1
        counts = Counter(width for width in widths if width > 1)
        return max(counts.values(), default=0) / max(len(widths), 1)

    def named_header(self) -> tuple[int, list[str]] | None:
        """Only a title may stand above it, and that is narrower."""
        widest = 0
        for line, cells in self.sample():
            if any(map(self.is_named, cells)):
                return (line, cells) if widest < max(len(cells), 2) else None
            widest = max(widest, len(trimmed(cells)))
        return None

    def is_named(self, cell: str) -> bool:
        return cell.strip(' \t"').casefold() == self.named

    def opening(self) -> str:
        return brief([self.separator.join(cells) for _, cells in self.sample()[:2]])

    def header(self) -> tuple[int, list[str]]:
        """Unless it is named, the first row that is as wide as most, which a title above it is not."""
        if found := self.named and self.named_header():
            return found[0], trimmed(found[1])
        sample = [(line, trimmed(cells)) for line, cells in self.sample()]
        widths = Counter(len(cells) for _, cells in sample if len(cells) > 1)
        for place, (line, cells) in enumerate(sample if widths else ()):
            if len(cells) >= widths.most_common(1)[0][0] and sum(map(bool, cells)) > 1:
                above_line, above = sample[max(place - 1, 0)]
                # R numbers the rows in a first column that its header lacks.
                is_row_one = len(above) == len(cells) - 1 and cells[0].isdecimal() and cells[:2] != ["0", "1"]
                return (above_line, ["", *above]) if is_row_one else (line, cells)
        raise InputError(f"{self.path}: no header names two columns or more, parted by commas, semicolons, tabs or |")


def trimmed(cells: Sequence[str]) -> list[str]:
    """Without spaces, and without empty cells at the end."""
    bare = [cell.strip() for cell in cells]
    while bare and not bare[-1]:
        bare.pop()
    return bare
