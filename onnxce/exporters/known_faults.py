"""What is known to go wrong with a loss graph on a device, before it has run."""

import math
from collections.abc import Iterator

from onnxce.configuration import Configuration
from onnxce.exporters.softmax import lowering_of
from onnxce.findings import Finding, report
from onnxce.rounding import cancellation, underflow
from onnxce.targets import Target


def report_known_faults(config: Configuration, check: bool) -> None:
    """Before a graph is handed to its user. Without `check`, one that is known to be wrong is handed over too."""
    faults = (*wrong_lowering(config, config.target), *underflow(config), *cancellation(config))
    report(*(each if check or each.severity != "wrong" else each._replace(severity="unverified") for each in faults))


def wrong_lowering(config: Configuration, device: Target) -> Iterator[Finding]:
    """The faults lie in the standard operators' softmax, which only logits go through."""
    lowering = lowering_of(config)
    if lowering not in device.wrong_lowerings or config.loss.input_kind != "logits":
        return
    if (config.classes or math.inf) > device.right_up_to_classes:
        beyond = f" above {device.right_up_to_classes:,} classes" if device.right_up_to_classes else ""
        yield Finding(
            "wrong_lowering",
            "wrong",
            f"lowering {lowering!r} is known to be wrong on target {device.name!r}{beyond}: "
            f"{device.wrong_lowerings[lowering]}; use --lowering primitive",
        )
