"""Printing. Whatever came from a user's file or file name stays plain text."""

import json
import math
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TextIO

from onnxce.findings import as_keys, collected

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def plain(text: object) -> str:
    """Spell out control characters, which a terminal would act on, and line breaks, which could forge a verdict."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(*lines: object) -> None:
    _print("\n".join(map(plain, lines)), sys.stdout)


def complain(text: object) -> None:
    with suppress(OSError):  # There is nowhere left to say so, and the status still tells.
        _print(plain(text), sys.stderr)


def _print(text: str, stream: TextIO) -> None:
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        # What could not be written would otherwise be tried again, and reported again, at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise OSError(error.errno, f"cannot write to standard output: {error.strerror}") from None


def show_table(headings: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=headings is not None, pad_edge=False)
    for heading in headings or ():
        table.add_column(Text(plain(heading)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 400, color_system=None)
    with console.capture() as captured:
        console.print(table)
    say(*(line.rstrip() for line in captured.get().splitlines()))


def show_json(result: Mapping[str, Any]) -> None:
    """With the command's findings, unless the result holds its own."""
    whole = result if "warnings" in result else {**result, **as_keys(collected())}
    say(*json.dumps(_finite(whole), indent=2, allow_nan=False).splitlines())


def _finite(value: Any) -> Any:
    """JSON has no infinity or NaN, so they become the strings that `float` and `Number` parse."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value
