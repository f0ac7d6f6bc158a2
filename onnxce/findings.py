"""What onnxce has to say of a job beside its figures, and the exit status that follows."""

import inspect
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, NoReturn

from onnxce.errors import DeviceError, InputError, OnnxceError, OnnxceNote, OnnxceWarning

Severity = Literal["note", "warning", "unverified", "wrong"]

FAILED, BAD_INPUT = 1, 2
# The code of a device's fault, which is not the input's; and of the record that the user turned the checks off.
DEVICE, WAIVED = "device", "waived"


class Finding(NamedTuple):
    """`code` names its kind. `model` is the number of the model that it is about, from 0, with the baseline first."""

    code: str
    severity: Severity
    message: str
    model: int | None = None

    @property
    def is_warning(self) -> bool:
        return self.severity != "note" and self.code != WAIVED


class Findings(list[Finding]):
    """Those of some data, on their way to be reported. Every row may repeat one, so the first of a kind is kept."""

    def add(self, code: str, severity: Severity, message: str) -> None:
        self.merge([Finding(code, severity, message)])

    def merge(self, later: Iterable[Finding]) -> None:
        for new in later:
            if not any((each.code, each.severity, each.model) == (new.code, new.severity, new.model) for each in self):
                self.append(new)

    def has(self, code: str) -> bool:
        return any(each.code == code for each in self)


_collectors: ContextVar[tuple[list[Finding], ...]] = ContextVar("findings", default=())


@contextmanager
def collecting(so_far: list[Finding] | None = None) -> Iterator[list[Finding]]:
    """Gather all that is reported meanwhile, whatever Python's filters do with the warnings."""
    findings = [] if so_far is None else so_far
    token = _collectors.set((*_collectors.get(), findings))
    try:
        yield findings
    finally:
        _collectors.reset(token)


def collected() -> list[Finding]:
    """The findings of the innermost `collecting` so far."""
    return list(_collectors.get()[-1])


def report(*findings: Finding) -> None:
    """Record each, and show it as a Python warning. One that is wrong stops the job."""
    for finding in findings:
        if finding.severity == "wrong":
            raise error_for(finding)
        is_new = record(finding)
        if is_new and finding.code != WAIVED:
            shown = (OnnxceWarning if finding.is_warning else OnnxceNote)(finding.message)
            shown.severity = finding.severity
            warnings.warn(shown, stacklevel=_callers_level())


def record(finding: Finding) -> bool:
    """Add it to what is being collected, and say whether it is new to the job in hand."""
    is_new = True
    for findings in _collectors.get():
        if is_new := finding not in findings:
            findings.append(finding)
    return is_new


def note(code: str, message: str, model: int | None = None) -> None:
    report(Finding(code, "note", message, model))


def warn(code: str, message: str, model: int | None = None) -> None:
    report(Finding(code, "warning", message, model))


def stop(code: str, message: str, model: int | None = None) -> NoReturn:
    raise error_for(Finding(code, "wrong", message, model))


def error_for(wrong: Finding) -> OnnxceError:
    error = (DeviceError if wrong.code == DEVICE else InputError)(wrong.message)
    error.findings = (wrong,)
    return error


def as_keys(findings: Collection[Finding]) -> dict[str, Any]:
    """As a result has them."""
    messages = dict.fromkeys(each.message for each in findings if each.is_warning)
    return {"warnings": list(messages), "findings": [each._asdict() for each in findings]}


def exit_status(findings: Collection[Finding], strict: bool = False, passed: bool = True) -> int:
    """Of any command. `passed` is the verdict of one that gives a verdict."""
    wrong = {each.code for each in findings if each.severity == "wrong"}
    if wrong - {DEVICE}:
        return BAD_INPUT
    if wrong or not passed or (strict and any(each.is_warning for each in findings)):
        return FAILED
    return 0


def _callers_level() -> int:
    """The `stacklevel` of the first frame outside onnxce."""
    frame, level = inspect.currentframe(), 0
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ("onnxce", "contextlib"):
        frame, level = frame.f_back, level + 1
    return level
