"""From probes to a profile, its verification, and its TOML file."""

import json
import textwrap
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import onnx

from onnxce.errors import InputError, UnsupportedError
from onnxce.exporters.export import export_configuration
from onnxce.files import PathLike, check_output, write_atomically
from onnxce.loss import OUTPUTS, Loss
from onnxce.probing import faults
from onnxce.probing.device import Child, LossProbe, ProbedDevice
from onnxce.probing.operators import OPERATORS, choose_opset, has_static_shapes, operators_and_types
from onnxce.runtime.engine import runtime_version
from onnxce.runtime.plugins import short_name
from onnxce.runtime.providers import ProviderLike, as_provider
from onnxce.targets import Target
from onnxce.targets.target import FIRST_OPSET, HAZARDS

_MANY_CLASSES = LossProbe(Loss(), (2, 128256), "float16", ("flat", "peaked", "first and last class"))
_PLAIN = LossProbe(Loss(), (64, 40), "float16")
_STATIC = (
    _PLAIN._replace(outputs=OUTPUTS),
    LossProbe(Loss(weight="input", label_smoothing=0.1, reduction="none"), (4, 33, 300)),
    LossProbe(Loss("probs", soft_label=True, axis=1), (3, 7, 5)),
    LossProbe(Loss(binary=True), (8, 10)),
    _MANY_CLASSES,
    LossProbe(Loss(), (100000, 10), "float16", ["some rows ignored"]),
)
_SYMBOLIC = LossProbe(Loss(), ("batch", 40))
_AT_EACH_OPSET = LossProbe(Loss(weight="input", label_smoothing=0.1), (9, 300), families=["ordinary"], outputs=OUTPUTS)
_RANK_5 = LossProbe(Loss(axis=2, keepdims=True, reduction="none"), (2, 3, 7, 2, 3), "float32", ["ordinary"], OUTPUTS)
_STANDARD_LOSSES = {"nll": "NegativeLogLikelihoodLoss", "sce": "SoftmaxCrossEntropyLoss"}
_ROW_STACKS = 8
_WIDTH = 120


@dataclass(frozen=True)
class Probed:
    """True when the profile passed verification.

    Attributes:
        findings: What a probe saw, for each hazard, limit and operator that it found wanting.
        missing: The operators that a lowering needs and the device lacks.
        failures: What went wrong in the verification.
    """

    target: Target
    findings: dict[str, str]
    missing: list[str]
    failures: list[str]

    def __bool__(self) -> bool:
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        return {"passed": bool(self), **vars(self), "target": self.target.model_dump()}


def probe(
    provider: ProviderLike, output: PathLike | None = None, *, progress: Callable[[str], None] | None = None
) -> Probed:
    """Find a device's profile by probes, and verify loss graphs with it.

    Args:
        provider: A provider's name, or a `Provider`.
        output: A .toml file for the profile. One that failed is written too, and says so.
        progress: Called with the name of each stage.
    """
    chosen = as_provider(provider)
    if chosen.allow_fallback:
        raise InputError("with fallback the CPU would pass every test for the device, so a probe cannot allow it")
    if output is not None and check_output(output, [chosen.library]).suffix.lower() != ".toml":
        raise InputError(f"a profile is a TOML file, so its name must end in .toml, not {output}")
    with closing(Child()) as child:
        probed = Prober(ProbedDevice(chosen, child), progress or (lambda stage: None)).run()
    if output is not None:
        notes = {"FAILED": "; ".join(probed.failures)} if probed.failures else {}
        write_atomically(Path(output), profile_text(probed.target, notes | probed.findings).encode())
    return probed


class Prober:
    def __init__(self, device: ProbedDevice, progress: Callable[[str], None]) -> None:
        self._device, self._progress = device, progress
        self._findings: dict[str, str] = {}
        self._optional: list[str] = []

    def run(self) -> Probed:
        target = careful = self._careful_profile()
        missing, failures = _lacking(careful)
        if not failures:
            target = self._with_sound_labels(self._without_needless_remedies(careful))
            target = self._with_standard_losses(self._with_opsets(target))
            careful = _changed(careful, opsets=target.opsets, wrong_lowerings=target.wrong_lowerings)
            if (failures := self._verify(target)) and not self._verify(careful):
                self._findings["hazards"] = f"all are listed, since with fewer remedies {failures[0]}"
                target, failures = careful, []
        source = f"{target.evidence.source}; {'FAILED' if failures else 'passed'} verification"
        target = _changed(target, evidence=dict(target.evidence) | {"source": source})
        return Probed(target, self._findings, missing, failures)

    def _careful_profile(self) -> Target:
        """The device's operators and limits, with every remedy."""
        device = self._device
        self._progress("operators and types")
        choose_opset(device)
        found = operators_and_types(device)
        self._optional = [name for name in faults.OPTIONAL_OPERATORS if name in found["operators"]]
        found["operators"] = [name for name in found["operators"] if name not in self._optional]
        self._progress("precision and limits")
        found |= {"precision": faults.precision(device, found["types"]), "max_rank": faults.max_rank(device)}
        if found["precision"] != "float64" and "float64" in found["types"]:
            found["types"].remove("float64")
        if has_static_shapes(device):  # Stacks change only the speed, on the kind of device that compiles for shapes.
            found |= {"static_shapes": True, "row_stacks": _ROW_STACKS}
        has_half_softmax = "Softmax" in found["operators"] and "float16" in found["types"]
        if has_half_softmax and (limit := faults.longest_softmax(device)):
            found["longest_softmax"], self._findings["longest_softmax"] = limit
        source = f"onnxce probe on {device.name}, with ONNX Runtime {runtime_version()}"
        return Target.from_table(
            dict(
                found,
                name=f"{short_name(device.full_name)}-probed",
                provider=device.full_name,
                opsets=(device.opset, device.opset),
                default_opset=device.opset,
                hazards=HAZARDS,
                max_long_reductions=faults.MOST_LONG_REDUCTIONS,
                evidence={"kind": "simulator" if device.simulated else "hardware", "source": source},
            )
        )

    def _without_needless_remedies(self, target: Target) -> Target:
        self._progress("hazards")
        for name, test in faults.PROBES.items():
            if name == "max_long_reductions":
                bolder = _changed(target, max_long_reductions=None)
            elif name in HAZARDS:
                bolder = _changed(target, hazards=[other for other in target.hazards if other != name])
            elif name in self._optional:
                bolder = _changed(target, operators=sorted([*(target.operators or ()), name]))
            else:
                continue
            if fault := test(self._device, bolder):
                self._findings[name] = fault
            else:
                target = bolder
        return target

    def _with_sound_labels(self, target: Target) -> Target:
        """int64 is the default for float32 graphs, so it stays only if it works wherever int32 does."""
        narrow = _changed(target, types=[name for name in target.types if name != "int64"])
        fault = self._device.fault_in(target, _RANK_5)
        if not fault or self._device.fault_in(narrow, _RANK_5):
            return target
        self._findings["int64"] = fault
        return narrow

    def _with_opsets(self, target: Target) -> Target:
        self._progress("opsets")

        def is_right(opset: int) -> bool:
            return not self._device.fault_in(target.at_any_opset(), _AT_EACH_OPSET._replace(opset=opset))

        below = takewhile(is_right, range(target.opset - 1, FIRST_OPSET - 1, -1))
        above = takewhile(is_right, range(target.opset + 1, onnx.defs.onnx_opset_version() + 1))
        return _changed(target, opsets=(min(below, default=target.opset), max(above, default=target.opset)))

    def _with_standard_losses(self, target: Target) -> Target:
        wrong = {}
        for lowering in (name for name, operator in _STANDARD_LOSSES.items() if target.supports(operator)):
            probes = (each._replace(lowering=lowering) for each in (_PLAIN, _MANY_CLASSES))
            if fault := self._device.fault_in(target, *probes):
                wrong[lowering] = fault
        return _changed(target, wrong_lowerings=wrong)

    def _verify(self, target: Target) -> list[str]:
        self._progress("verification")
        probes = (*_STATIC, _SYMBOLIC) if faults.takes_a_symbolic_batch(target) else _STATIC
        return list(filter(None, (self._device.fault_in(target, each) for each in probes)))


def _changed(target: Target, **fields: Any) -> Target:
    return Target.from_table(dict(target) | fields)


def _lacking(target: Target) -> tuple[list[str], list[str]]:
    """The operators that the lowering needs and the device lacks, and the refusals that follow."""
    optional = set(faults.OPTIONAL_OPERATORS)
    operators = sorted(OPERATORS.keys() - optional)
    complete = _changed(target, operators=operators, refused_types={}, types=[*target.types, "bool"])
    needed: set[str] = set()
    refusals = []
    for each in _STATIC:
        try:
            needed |= {node.op_type for node in export_configuration(each.on(complete)).graph.node}
            export_configuration(each.on(target))
        except UnsupportedError as error:
            refusals.append(f"no lowering fits: {error}")
    missing = sorted(name for name in needed if not target.supports(name))
    if missing:
        return missing, [f"no lowering fits, since the device lacks {', '.join(missing)}"]
    return missing, list(dict.fromkeys(refusals))


def profile_text(target: Target, findings: Mapping[str, str]) -> str:
    """What each probe saw goes in a comment at the top."""
    fields = target.model_dump(exclude_defaults=True) | {"precision": target.precision}
    comments = (textwrap.wrap(f"{key}: {text}", _WIDTH - 2, subsequent_indent="  ") for key, text in findings.items())
    lines = [f"# {line}" for comment in comments for line in comment if line.isprintable()]
    lines += [_entry(key, value) for key, value in fields.items() if not isinstance(value, dict)]
    for name, table in fields.items():
        if isinstance(table, dict):
            lines += ["", f"[{name}]", *(_entry(key, value) for key, value in table.items())]
    return "\n".join([*lines, ""])


def _entry(key: str, value: Any) -> str:
    """JSON's strings, numbers and lists are TOML's too."""
    text = json.dumps(value, ensure_ascii=False)
    if isinstance(value, tuple) and len(f"{key} = {text}") > _WIDTH:
        lines = textwrap.wrap(text[1:-1], _WIDTH, initial_indent="    ", subsequent_indent="    ")
        text = "\n".join(["[", *lines, "]"])
    return f"{key} = {text}"
