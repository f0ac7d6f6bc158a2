"""The limits that a candidate must keep, and what it means to keep one."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from onnxce.errors import InputError, real_number


class Gate(NamedTuple):
    """`sign` times the result's `figure` is what must not exceed the limit."""

    figure: str
    sign: int = 1
    limit_below: float = math.inf


GATES = {
    "max_kl": Gate("kl"),
    "max_accuracy_drop": Gate("accuracy_change", -1, limit_below=1),
    "max_loss_increase": Gate("loss_change"),
}


def checked_limits(given: Mapping[str, float | None]) -> dict[str, float]:
    """A limit that nothing could exceed is refused."""
    limits = {name: real_number(name, value) for name, value in given.items() if value is not None}
    for name, limit in limits.items():
        if not 0 <= limit < math.inf:
            raise InputError(f"{name} must be a finite number of 0 or more, not {limit:g}")
        if limit >= GATES[name].limit_below:
            raise InputError(f"{name} is a fraction below 1, such as 0.01 for one point, not {limit:g}")
    return limits


def check_gates(result: Mapping[str, Any], limits: Mapping[str, float], is_wrong: bool = False) -> list[dict[str, Any]]:
    """A gate is `within_noise` if the figure's interval lies on both sides of the limit."""
    checked = []
    for name, limit in limits.items():
        figure, sign, _ = GATES[name]
        value = None if result.get(figure) is None else sign * result[figure] + 0.0
        ends = sorted(sign * end for end in result.get(f"{figure}_interval") or ())
        passed = not is_wrong and value is not None and math.isfinite(value) and value <= limit
        within_noise = bool(ends) and ends[0] <= limit < ends[1]
        checked.append({"gate": name, "limit": limit, "value": value, "passed": passed, "within_noise": within_noise})
    return checked
