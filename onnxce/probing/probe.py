"""From trials to a profile, and its verification."""

from collections.abc import Callable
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
from onnxce.probing.bench import Bench, LossTrial
from onnxce.probing.child import Child
from onnxce.probing.operators import OPERATORS, choose_opset, has_static_shapes, operators_and_types
from onnxce.probing.profile_text import profile_text
from onnxce.runtime.engine import runtime_version
from onnxce.runtime.providers import ProviderLike, as_provider, short_name
from onnxce.targets import Target
from onnxce.targets.target import FIRST_OPSET, HAZARDS

_MANY_CLASSES = LossTrial(Loss(), (2, 128256), "float16", ("flat", "peaked", "first and last class"))
_PLAIN = LossTrial(Loss(), (64, 40), "float16")
_STATIC = (
    _PLAIN._replace(outputs=OUTPUTS),
    LossTrial(Loss(weight="input", label_smoothing=0.1, reduction="none"), (4, 33, 300)),
    LossTrial(Loss("probs", soft_label=True, axis=1), (3, 7, 5)),
    LossTrial(Loss(binary=True), (8, 10)),
    _MANY_CLASSES,
    LossTrial(Loss(), (100000, 10), "float16", ["some rows ignored"]),
)
_SYMBOLIC = LossTrial(Loss(), ("batch", 40))
_AT_EACH_OPSET = LossTrial(Loss(weight="input", label_smoothing=0.1), (9, 300), families=["ordinary"], outputs=OUTPUTS)
_RANK_5 = LossTrial(Loss(axis=2, keepdims=True, reduction="none"), (2, 3, 7, 2, 3), "float32", ["ordinary"], OUTPUTS)
_STANDARD_LOSSES = {"nll": "NegativeLogLikelihoodLoss", "sce": "SoftmaxCrossEntropyLoss"}
_ROW_STACKS = 8


@dataclass(frozen=True)
class Probed:
    """True when the profile passed verification.

    Attributes:
        findings: What a trial saw, for each hazard, limit and operator that it found wanting.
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
    """Find a device's profile by trials, and verify loss graphs with it.

    Args:
        provider: A provider's name, or a `Provider`.
        output: A .toml file for the profile. One that failed is written too, and says so.
        progress: Called with the name of each stage.
    """
    chosen = as_provider(provider)
    if chosen.allow_fallback:
        raise InputError("with fallback the CPU would pass every trial for the device, so a probe cannot allow it")
    if output is not None and check_output(output, [chosen.library]).suffix.lower() != ".toml":
        raise InputError(f"a profile is a TOML file, so its name must end in .toml, not {output}")
    with closing(Child()) as child:
        probed = Prober(Bench(chosen, child), progress or (lambda stage: None)).run()
    if output is not None:
        notes = {"FAILED": "; ".join(probed.failures)} if probed.failures else {}
        write_atomically(Path(output), profile_text(probed.target, notes | probed.findings).encode())
    return probed


class Prober:
    def __init__(self, bench: Bench, progress: Callable[[str], None]) -> None:
        self._bench, self._progress = bench, progress
        self._findings: dict[str, str] = {}
        self._optional: list[str] = []

    def run(self) -> Probed:
        careful = self._careful_profile()
        missing, refusals = _lacking(careful)
        target, failures = careful, refusals
        if not refusals:
            target = self._with_sound_labels(self._without_needless_remedies(careful))
            target = self._with_standard_losses(self._with_opsets(target))
            failures = self._verify(target)
        if failures and not refusals:
            careful = _changed(careful, opsets=target.opsets, wrong_lowerings=target.wrong_lowerings)
            if not self._verify(careful):
                self._findings["hazards"] = f"all are listed, since with fewer remedies {failures[0]}"
                target, failures = careful, []
        source = f"{target.evidence.source}; {'FAILED' if failures else 'passed'} verification"
        return Probed(
            _changed(target, evidence=dict(target.evidence) | {"source": source}), self._findings, missing, failures
        )

    def _careful_profile(self) -> Target:
        """The device's operators and limits, with every remedy."""
        bench = self._bench
        self._progress("operators and types")
        choose_opset(bench)
        found = operators_and_types(bench)
        self._optional = [name for name in faults.OPTIONAL_OPERATORS if name in found["operators"]]
        found["operators"] = [name for name in found["operators"] if name not in self._optional]
        self._progress("precision and limits")
        found |= {"precision": faults.precision(bench, found["types"]), "max_rank": faults.max_rank(bench)}
        if found["precision"] != "float64" and "float64" in found["types"]:
            found["types"].remove("float64")
        if has_static_shapes(bench):  # Stacks change only the speed, on the kind of device that compiles for shapes.
            found |= {"static_shapes": True, "row_stacks": _ROW_STACKS}
        if "Softmax" in found["operators"] and "float16" in found["types"] and (limit := faults.longest_softmax(bench)):
            found["longest_softmax"], self._findings["longest_softmax"] = limit
        source = f"onnxce probe on {bench.device}, with ONNX Runtime {runtime_version()}"
        return Target.from_table(
            found
            | {
                "name": f"{short_name(bench.full_name)}-probed",
                "provider": bench.full_name,
                "opsets": (bench.opset, bench.opset),
                "default_opset": bench.opset,
                "hazards": HAZARDS,
                "max_long_reductions": faults.MOST_LONG_REDUCTIONS,
                "evidence": {"kind": "simulator" if bench.simulated else "hardware", "source": source},
            }
        )

    def _without_needless_remedies(self, target: Target) -> Target:
        def keep_unless_faulty(name: str, bolder: Target, fault: str | None) -> Target:
            self._findings |= {name: fault} if fault else {}
            return target if fault else bolder

        self._progress("hazards")
        bolder = _changed(target, max_long_reductions=None)
        target = keep_unless_faulty("max_long_reductions", bolder, faults.long_reductions(self._bench))
        for name, trial in faults.TRIALS.items():
            if name in HAZARDS:
                bolder = _changed(target, hazards=[other for other in target.hazards if other != name])
            elif name in self._optional:
                bolder = _changed(target, operators=sorted([*(target.operators or ()), name]))
            else:
                continue
            target = keep_unless_faulty(name, bolder, trial(self._bench, bolder))
        return target

    def _with_sound_labels(self, target: Target) -> Target:
        """int64 is the default for float32 graphs, so it stays only if it works wherever int32 does."""
        narrow = _changed(target, types=[name for name in target.types if name != "int64"])
        fault = self._bench.fault_in(_RANK_5.on(target), _RANK_5.families)
        if not fault or self._bench.fault_in(_RANK_5.on(narrow), _RANK_5.families):
            return target
        self._findings["int64"] = fault
        return narrow

    def _with_opsets(self, target: Target) -> Target:
        self._progress("opsets")

        def is_right(opset: int) -> bool:
            return not self._bench.fault_in(_AT_EACH_OPSET.on(target.at_any_opset(), opset), _AT_EACH_OPSET.families)

        below = takewhile(is_right, range(target.opset - 1, FIRST_OPSET - 1, -1))
        above = takewhile(is_right, range(target.opset + 1, onnx.defs.onnx_opset_version() + 1))
        return _changed(target, opsets=(min(below, default=target.opset), max(above, default=target.opset)))

    def _with_standard_losses(self, target: Target) -> Target:
        wrong = {}
        for lowering in (name for name, operator in _STANDARD_LOSSES.items() if target.supports(operator)):
            trials = (each._replace(lowering=lowering) for each in (_PLAIN, _MANY_CLASSES))
            if fault := next(filter(None, (self._bench.fault_in(t.on(target), t.families) for t in trials)), None):
                wrong[lowering] = fault
        return _changed(target, wrong_lowerings=wrong)

    def _verify(self, target: Target) -> list[str]:
        self._progress("verification")
        trials = [*_STATIC, *[_SYMBOLIC] * faults.takes_a_symbolic_batch(target)]
        return list(filter(None, (self._bench.fault_in(each.on(target), each.families) for each in trials)))


def _changed(target: Target, **fields: Any) -> Target:
    return Target.from_table(dict(target) | fields)


def _lacking(target: Target) -> tuple[list[str], list[str]]:
    """The operators that the lowering needs and the device lacks, and the refusals that follow."""
    optional = set(faults.OPTIONAL_OPERATORS)
    complete = _changed(
        target, operators=sorted(OPERATORS.keys() - optional), refused_types={}, types=[*target.types, "bool"]
    )
    needed: set[str] = set()
    refusals = []
    for trial in _STATIC:
        try:
            needed |= {node.op_type for node in export_configuration(trial.on(complete)).graph.node}
            export_configuration(trial.on(target))
        except UnsupportedError as error:
            refusals.append(f"no lowering fits: {error}")
    missing = sorted(name for name in needed if not target.supports(name))
    if missing:
        return missing, [f"no lowering fits, since the device lacks {', '.join(missing)}"]
    return missing, list(dict.fromkeys(refusals))
