"""Cross-entropy for ONNX: the right number on the device, or a clear refusal."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxce import functional
    from onnxce.errors import (
        DeviceError,
        InputError,
        InputTypeError,
        OnnxceError,
        OnnxceNote,
        OnnxceWarning,
        ProviderError,
        UnsupportedError,
    )
    from onnxce.evaluation.compare import compare
    from onnxce.evaluation.diff import diff
    from onnxce.evaluation.evaluate import evaluate
    from onnxce.evaluation.perplexity import perplexity
    from onnxce.exporters.export import export
    from onnxce.findings import Finding
    from onnxce.loss import Loss
    from onnxce.models.attach import attach
    from onnxce.numpy_reference import reference
    from onnxce.probing.probe import probe
    from onnxce.reports.pages import write_report
    from onnxce.results import Result, StrictError
    from onnxce.rewrites.lower import lower
    from onnxce.runtime.providers import Provider
    from onnxce.runtime.session import Session
    from onnxce.targets import Target, load_target
    from onnxce.verification.report import Report
    from onnxce.verification.verify import verify

# Before ONNX Runtime loads. Any process that uses onnxce comes by here, a cluster's workers too.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "DeviceError",
    "Finding",
    "InputError",
    "InputTypeError",
    "Loss",
    "OnnxceError",
    "OnnxceNote",
    "OnnxceWarning",
    "Provider",
    "ProviderError",
    "Report",
    "Result",
    "Session",
    "StrictError",
    "Target",
    "UnsupportedError",
    "attach",
    "compare",
    "diff",
    "evaluate",
    "export",
    "functional",
    "load_target",
    "lower",
    "perplexity",
    "probe",
    "reference",
    "verify",
    "write_report",
]

# Loaded on first use, so that `--help` is quick.
_HOMES = {
    "Finding": "findings",
    "Loss": "loss",
    "Provider": "runtime.providers",
    "Report": "verification.report",
    "Result": "results",
    "Session": "runtime.session",
    "StrictError": "results",
    "Target": "targets",
    "attach": "models.attach",
    "compare": "evaluation.compare",
    "diff": "evaluation.diff",
    "evaluate": "evaluation.evaluate",
    "export": "exporters.export",
    "load_target": "targets",
    "lower": "rewrites.lower",
    "perplexity": "evaluation.perplexity",
    "probe": "probing.probe",
    "reference": "numpy_reference",
    "verify": "verification.verify",
    "write_report": "reports.pages",
}


def __getattr__(name: str) -> Any:
    if name in ("functional", "torch", "lm_eval"):  # In `__all__`, the last two would hide their namesakes.
        return import_module(f"onnxce.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'onnxce' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"onnxce.{_HOMES.get(name, 'errors')}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
