"""The errors and warnings that onnxce raises, and helpers that word them alike."""

import importlib
import inspect
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from types import ModuleType
from typing import Any, TypeVar

_Dataclass = TypeVar("_Dataclass")


class OnnxceError(Exception):
    """Base of every error that onnxce raises on purpose.

    `findings` has the `Finding` that stopped the job, if one did. `result` has the figures of a job that finished.
    """

    findings: tuple[Any, ...] = ()
    result: Any = None


class InputError(OnnxceError, ValueError):
    """A value, shape or file cannot be used."""


class InputTypeError(OnnxceError, TypeError):
    """An argument or array has the wrong type."""


class UnsupportedError(InputError):
    """The request is valid, but this lowering or target cannot meet it."""


class ProviderError(OnnxceError, RuntimeError):
    """An execution provider could not load or run a graph."""


class RefusedError(ProviderError):
    """The provider does not take every node. `nodes` has the names of those that it is known to leave."""

    nodes: Sequence[str] = ()


class DeviceError(ProviderError):
    """The device runs the model, but does not give what the CPU gives."""


class MissingProviderError(ProviderError, InputError):
    """The execution provider is not available on this machine."""


class OnnxceWarning(UserWarning):
    """The work goes ahead, but its result may not be what was meant."""

    severity = "warning"


class OnnxceNote(OnnxceWarning):
    """Says what was taken, where the model settled a question. The command line calls it a note."""


def brief(value: object) -> str:
    """`repr`, cut short so that a huge value cannot flood a message."""
    text = repr(value)
    return text if len(text) <= 120 else f"{text[:117]}..."


def repeated_in(values: Iterable[Any]) -> list[Any]:
    return [value for value, count in Counter(values).items() if count > 1]


def flag_of(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"


def choose(what: str, value: object, choices: Iterable[str], aliases: Mapping[str, str] | None = None) -> str:
    """Match `value` to one of `choices`, whatever its letter case and surrounding spaces.

    >>> choose("reduction", " Mean", ["mean", "sum"])
    'mean'
    """
    choices = list(choices)
    if isinstance(value, str):
        spelling = value.strip().lower().replace("-", "_")
        spelling = (aliases or {}).get(spelling, spelling)
        if spelling in choices:
            return spelling
    raise InputError(f"unknown {what} {brief(value)}; choose from {', '.join(choices)}")


def match_name(available: Iterable[str], wanted: Sequence[str], purpose: str) -> str:
    """The one available name that is wanted: as it is written, or else but for case and surrounding spaces."""
    names = list(available)
    loosely = {name.strip().casefold() for name in wanted}
    exact = [name for name in names if name in wanted]
    found = exact or [name for name in names if str(name).strip().casefold() in loosely]
    if len(found) != 1:
        problem = f"{found} could each be" if found else "there is nothing for"
        raise InputError(f"{problem} {purpose}; it has {names[:20]}")
    return found[0]


def whole_number(what: str, value: object, least: int | None = None, most: int | None = None) -> int:
    """Return `value` as an `int`, refusing other types and values outside the bounds."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputTypeError(f"{what} must be an integer, not {brief(value)}")
    number = int(value)
    if least is not None and number < least:
        raise InputError(f"{what} must be at least {least:,}, not {number}")
    if most is not None and number > most:
        raise InputError(f"{what} must be at most {most:,}, not {number}")
    return number


def real_number(what: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputTypeError(f"{what} must be a number, not {brief(value)}")
    return float(value)


def positive_number(what: str, value: object) -> float:
    if not 0 < (number := real_number(what, value)) < math.inf:
        raise InputError(f"{what} must be positive and finite, not {value}")
    return number


def from_keywords(options: type[_Dataclass], keywords: Mapping[str, Any]) -> _Dataclass:
    """Build a dataclass of options, naming the choices for an unknown one."""
    known = list(inspect.signature(options).parameters)
    if unknown := [name for name in keywords if name not in known]:
        raise InputTypeError(f"unknown option {unknown[0]!r}; choose from {', '.join(known)}")
    return options(**keywords)


@contextmanager
def blaming(source: object) -> Iterator[None]:
    """Put `source`, such as a file's name, before the message of any onnxce error."""
    try:
        yield
    except OnnxceError as error:
        if not str(error).startswith(str(source)):
            error.args = (f"{source}: {error}",)
        raise


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise OnnxceError(f"this needs {module}, from onnxce's '{extra}' extra ({error})") from None
