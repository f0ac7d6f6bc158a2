"""Verifying every lowering of one configuration on one provider."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxce.configuration import Configuration
from onnxce.errors import ProviderError, UnsupportedError
from onnxce.exporters.export import export_configuration
from onnxce.exporters.ops.limits import check_configuration
from onnxce.runtime.providers import Provider, find_backend
from onnxce.targets import LOWERINGS
from onnxce.verification.own_data import Data
from onnxce.verification.report import Report
from onnxce.verification.verify import verify


@dataclass(frozen=True)
class Trial:
    """One lowering's report, or the reason why it did not load."""

    lowering: str
    report: Report | None
    reason: str = ""

    @classmethod
    def of(cls, report: Report) -> "Trial":
        return cls(report.lowering or "graph", report)

    def to_dict(self) -> dict[str, Any]:
        if self.report is None:
            return {"lowering": self.lowering, "loads": False, "passed": None, "reason": self.reason}
        return {"loads": True, **self.report.to_dict()}


def try_lowerings(config: Configuration, provider: Provider, data: Data | None, seed: int) -> list[Trial]:
    find_backend(provider)
    check_configuration(config)
    trials = []
    for lowering in LOWERINGS:
        try:
            model = export_configuration(replace(config, lowering=lowering))
            trials.append(Trial(lowering, verify(model, provider, data=data, seed=seed)))
        except (UnsupportedError, ProviderError) as error:
            trials.append(Trial(lowering, None, str(error)))
    return trials


def reports_of(trials: Sequence[Trial]) -> dict[str, Report]:
    """The report of each lowering that loaded."""
    return {trial.lowering: trial.report for trial in trials if trial.report is not None}


def all_right(trials: Sequence[Trial]) -> bool:
    """Whether some lowering loads, and every one that loads is right."""
    reports = reports_of(trials).values()
    return bool(reports) and all(reports)
