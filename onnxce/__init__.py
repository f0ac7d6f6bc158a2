"""Cross-entropy for ONNX: the right number on the device, or a clear refusal."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# Before ONNX Runtime loads. Any process that uses onnxce comes by here, a cluster's workers too.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_ERRORS = ("DeviceError", "InputError", "InputTypeError", "OnnxceError", "ProviderError", "UnsupportedError")
# Each name's module, which is loaded on first use, so that `--help` is quick.
_MODULES = {
    **dict.fromkeys((*_ERRORS, "OnnxceNote", "OnnxceWarning"), "errors"),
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
    "repair": "repairing.repair",
    "verify": "verification.verify",
    "write_report": "reports.pages",
}

if TYPE_CHECKING:
    from onnxce import functional as functional
    from onnxce.errors import DeviceError as DeviceError
    from onnxce.errors import InputError as InputError
    from onnxce.errors import InputTypeError as InputTypeError
    from onnxce.errors import OnnxceError as OnnxceError
    from onnxce.errors import OnnxceNote as OnnxceNote
    from onnxce.errors import OnnxceWarning as OnnxceWarning
    from onnxce.errors import ProviderError as ProviderError
    from onnxce.errors import UnsupportedError as UnsupportedError
    from onnxce.evaluation.compare import compare as compare
    from onnxce.evaluation.diff import diff as diff
    from onnxce.evaluation.evaluate import evaluate as evaluate
    from onnxce.evaluation.perplexity import perplexity as perplexity
    from onnxce.exporters.export import export as export
    from onnxce.findings import Finding as Finding
    from onnxce.loss import Loss as Loss
    from onnxce.models.attach import attach as attach
    from onnxce.numpy_reference import reference as reference
    from onnxce.probing.probe import probe as probe
    from onnxce.repairing.repair import repair as repair
    from onnxce.reports.pages import write_report as write_report
    from onnxce.results import Result as Result
    from onnxce.results import StrictError as StrictError
    from onnxce.rewrites.lower import lower as lower
    from onnxce.runtime.providers import Provider as Provider
    from onnxce.runtime.session import Session as Session
    from onnxce.targets import Target as Target
    from onnxce.targets import load_target as load_target
    from onnxce.verification.report import Report as Report
    from onnxce.verification.verify import verify as verify
else:
    __all__ = [*_MODULES, "functional"]


def __getattr__(name: str) -> Any:
    if name in ("functional", "torch", "lm_eval"):  # In `__all__`, the last two would hide their namesakes.
        return import_module(f"onnxce.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'onnxce' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"onnxce.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*_MODULES, "functional"]
