"""The result of a verification."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

from onnxce.dtypes import TOLERANCES
from onnxce.loss import Shape
from onnxce.verification.comparison import Check


def worst_of(checks: Iterable[Check]) -> list[Check]:
    """The worst for each family and output."""
    worst: dict[tuple[str, str], Check] = {}
    for check in checks:
        key = (check.family, check.output)
        if key not in worst or check.ratio > worst[key].ratio:
            worst[key] = check
    return list(worst.values())


@dataclass(frozen=True)
class Report:
    """True when every check holds.

    Attributes:
        checks: The worst error for each family of inputs and each output.
        placement: How many nodes each provider took.
        precision: The type whose tolerance was applied.
        lowering: None for another exporter's graph, as is `target`.
        data: The user's file that was checked beside the hard inputs.
    """

    kind: ClassVar[str] = "verification"

    checks: tuple[Check, ...]
    provider: str
    simulated: bool
    placement: dict[str, int]
    dtype: str
    precision: str
    target: str | None
    lowering: str | None
    device: str | None = None
    shape: Shape | None = None
    loss_options: str | None = None
    data: str | None = None

    def __bool__(self) -> bool:
        return not self.failures

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]

    @property
    def worst(self) -> Check:
        return max(self.checks, key=lambda check: check.ratio)

    @property
    def tolerance_note(self) -> str:
        rtol, atol = TOLERANCES[self.precision]
        note = f"{self.precision} tolerance (rtol {rtol:g}, atol {atol:g})"
        if self.precision != self.dtype:
            note += f", since this device is taken to compute {self.dtype} graphs in {self.precision}"
        return note

    @property
    def verdict(self) -> str:
        if self:
            return f"PASS: all {len(self.checks)} checks hold"
        return f"FAIL: {len(self.failures)} of {len(self.checks)} checks do not hold"

    @property
    def advice(self) -> str | None:
        """Why a gradient loses its small values, and the remedy. It may apply although every check holds."""
        advised = [check for check in self.checks if "grad_scale" in check.note]
        return f"grad: {max(advised, key=lambda check: check.ratio).note}" if advised else None

    def __str__(self) -> str:
        lines = [f"{self.verdict} on {self.provider}, at the {self.tolerance_note}"]
        for check in self.failures:
            lines.append(f"  {check.family}, {check.output}: got {check.got}, want {check.want} {check.note}")
        return "\n".join([*lines, self.advice] if self and self.advice else lines)

    def to_dict(self) -> dict[str, Any]:
        checks = [asdict(check) | {"error": check.error, "passed": check.passed} for check in self.checks]
        tolerance = TOLERANCES[self.precision]._asdict() | {"note": self.tolerance_note}
        return {"passed": bool(self), **asdict(self), "tolerance": tolerance, "checks": checks}


class Attempt(NamedTuple):
    """One lowering's report, or the reason why it did not load."""

    lowering: str
    report: Report | None
    reason: str = ""

    def to_dict(self) -> dict[str, Any]:
        if self.report is None:
            return {"lowering": self.lowering, "loads": False, "passed": None, "reason": self.reason}
        return {"loads": True, **self.report.to_dict()}


@dataclass(frozen=True)
class Lowerings:
    """True when some lowering loads, and every one that loads is right."""

    kind: ClassVar[str] = "lowerings"

    attempts: list[Attempt]

    @property
    def reports(self) -> dict[str, Report]:
        return {each.lowering: each.report for each in self.attempts if each.report is not None}

    def __bool__(self) -> bool:
        return bool(self.reports) and all(self.reports.values())

    def to_dict(self) -> dict[str, Any]:
        return {"passed": bool(self), "lowerings": [each.to_dict() for each in self.attempts]}
