"""Running a graph on hard inputs, and comparing every output with the reference."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from onnxce.configuration import EXPORT_KEYS, LOSS_KEYS, Configuration, read_settings, split_settings
from onnxce.errors import InputError, ProviderError, UnsupportedError, brief, whole_number
from onnxce.exporters.export import export_configuration
from onnxce.exporters.ops.limits import check_configuration
from onnxce.files import PathLike, known_keys
from onnxce.findings import note
from onnxce.graph.model_files import ModelLike
from onnxce.loss import OUTPUTS, Loss, describe_options
from onnxce.numpy_reference import reference
from onnxce.runtime.providers import Provider, ProviderLike
from onnxce.runtime.session import Session
from onnxce.targets import LOWERINGS
from onnxce.verification.board import verify_results
from onnxce.verification.cases import Case, hard_cases
from onnxce.verification.comparison import Check, Comparator, compare_output
from onnxce.verification.own_data import Data, own_cases
from onnxce.verification.report import Attempt, Lowerings, Report, worst_of

Stated = Loss | PathLike | Mapping[str, Any]
# These choose how a graph is made, and say nothing about the numbers that it should give.
MAKING_KEYS = ("target", "lowering", "opset", "name")


def verify(
    model: ModelLike,
    provider: ProviderLike = "cpu",
    *,
    config: Stated | None = None,
    data: Data | None = None,
    seed: int = 0,
    results: PathLike | None = None,
) -> Report:
    """Check a loss graph on a provider against the float64 reference.

    Args:
        model: An `onnx.ModelProto` or a path.
        provider: A provider's name, or a `Provider`.
        config: The loss that the graph should be: a `Loss`, or a configuration file's path.
            A graph from onnxce carries its own.
        data: More to check on: an .npz file or a mapping, with `input` and `label`.
        seed: Chooses the hard inputs.
        results: A folder of outputs from a board or another runtime. `model` is then the folder that
            `export --test-data` wrote, and nothing is run.

    >>> import onnxce
    >>> bool(verify(onnxce.export(onnxce.Loss(), shape=(8, 10), dtype="float16")))
    True
    """
    whole_number("seed", seed, 0)
    is_folder = isinstance(model, str | os.PathLike) and Path(model).is_dir()
    if is_folder and results is None:
        raise InputError(f"{model} is a folder; if export --test-data wrote it, give a board's outputs with --results")
    if results is not None and not is_folder:
        raise InputError(f"results need the folder that export --test-data wrote, not {brief(model)}")
    if results is not None and isinstance(model, str | os.PathLike):
        if provider != "cpu" or config is not None or data is not None or seed:
            raise InputError("results are judged as they are, so provider, config, data and seed mean nothing here")
        return verify_results(Path(model), Path(results))
    session = Session(model, provider, check=False)
    stated = stated_configuration(session, config)
    ours, comparator = session.configuration, Comparator(stated.dtype, session.profile)
    own = [] if data is None else own_cases(stated, comparator.precision, data)
    cases = chain(hard_cases(stated, comparator.precision, seed, guards=ours is not None), own)
    return Report(
        checks=tuple(run_cases(session, stated, comparator, cases)),
        provider=session.provider,
        simulated=session.engine.backend.simulated,
        placement=session.placement,
        dtype=stated.dtype,
        precision=comparator.precision,
        target=ours.target.name if ours else None,
        lowering=ours.lowering if ours else None,
        device=session.device,
        shape=stated.shape,
        loss_options=describe_options(stated.loss),
        data=str(data) if isinstance(data, str | os.PathLike) else None,
    )


def verify_lowerings(config: Configuration, provider: Provider, data: Data | None, seed: int) -> Lowerings:
    """Every lowering of one configuration."""
    check_configuration(config)
    attempts = []
    for lowering in LOWERINGS:
        try:
            model = export_configuration(replace(config, lowering=lowering))
            attempts.append(Attempt(lowering, verify(model, provider, data=data, seed=seed)))
        except (UnsupportedError, ProviderError) as error:
            attempts.append(Attempt(lowering, None, str(error)))
    return Lowerings(attempts)


def run_cases(session: Session, config: Configuration, comparator: Comparator, cases: Iterable[Case]) -> list[Check]:
    return worst_of(check for case in cases for check in _run(session, config, comparator, case))


def _run(session: Session, config: Configuration, comparator: Comparator, case: Case) -> Iterator[Check]:
    by_name = set(config.outputs) <= set(session.outputs)
    graph_outputs = dict(zip(config.outputs, config.outputs if by_name else session.outputs, strict=False))
    outputs = [name for name in config.outputs if name == "loss" or not case.loss_only]
    inputs = dict(zip(input_names(session, config.loss), case.inputs.values(), strict=True))
    try:
        got = session.run_unchecked(inputs)
    except ProviderError as error:
        ratio = 0.0 if case.must_refuse else math.inf
        yield from (Check(case.family, name, ratio, note=str(error)) for name in outputs)
        return
    if case.must_refuse:
        loss = got[graph_outputs["loss"]].astype(np.float64).ravel()[-1:]
        yield comparator.compare(case.family, "loss", loss, np.array([math.nan]))
        return
    want = reference(config.loss, **case.inputs, outputs=outputs, grad_scale=config.grad_scale)
    for name in outputs:
        check = compare_output(config, comparator, case.family, name, case.inputs, got[graph_outputs[name]], want[name])
        if case.inputs["input"].size == 0 and comparator.device.has("empty_tensors"):
            check = replace(check, note="answered by Session; the graph alone fails on this provider")
        yield check


def stated_configuration(session: Session, stated: Stated | None) -> Configuration:
    """The graph's own configuration, or the stated one with the types and shapes that the graph declares."""
    if session.attached_to is not None:
        raise InputError("this is a model with a loss attached; verify takes a loss graph alone, and eval a model")
    if stated is None:
        if session.configuration is None:
            raise InputError("onnxce did not export this graph, so state the loss it should be, with --config FILE")
        return session.configuration

    loss, settings = split_settings(_settings(stated))
    specs = list(session.inputs.values())
    expected = 2 + len(loss.weight_inputs)
    if len(specs) != expected:
        raise InputError(f"this loss takes {expected} inputs, but the graph has {list(session.inputs)}")
    scores, label = (session.inputs[name] for name in input_names(session, loss)[:2])
    named = [name for name in session.outputs if name in OUTPUTS]
    outputs = named if len(named) == len(session.outputs) else settings.get("outputs", ["loss"])
    declared = {"dtype": scores.dtype, "label_dtype": label.dtype, "outputs": outputs}
    if session.configuration is not None and "grad" in outputs:
        settings.setdefault("grad_scale", session.configuration.grad_scale)
    if scores.shape is not None:
        declared["shape"] = scores.shape

    actual = Configuration.from_settings(asdict(loss) | settings | declared)
    claimed = Configuration.from_settings(asdict(loss) | declared | settings)
    sizes = list(zip(actual.shape, claimed.shape, strict=False))
    has_other_size = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
    differs = {
        "dtype": actual.dtype != claimed.dtype,
        "label_dtype": actual.label_dtype != claimed.label_dtype,
        "outputs": not set(actual.outputs) >= set(claimed.outputs) or len(actual.outputs) > len(session.outputs),
        "shape": len(actual.shape) != len(claimed.shape) or has_other_size,
    }
    for key in filter(differs.get, differs):
        has = session.outputs if key == "outputs" else getattr(actual, key)
        raise InputError(f"the configuration says {key} = {getattr(claimed, key)}, but the graph has {has}")
    _note_making(session.configuration, claimed, [key for key in MAKING_KEYS if key in settings])
    # Where only one of them gives a size, that is the size to test.
    shape = [b if isinstance(b, int) else a for a, b in sizes]
    return Configuration.from_settings(asdict(loss) | settings | declared | {"shape": shape})


def _note_making(own: Configuration | None, claimed: Configuration, keys: list[str]) -> None:
    unmet = [key for key in keys if own is None or getattr(claimed, key) not in (getattr(own, key), "auto")]
    if unmet:
        note("made_already", f"the graph is checked as it was made, without the configuration's {', '.join(unmet)}")


def input_names(session: Session, loss: Loss) -> list[str]:
    """The graph's names for `input`, `label` and the weights: those if it uses them, else its own in order."""
    ours = ["input", "label", *loss.weight_inputs]
    return ours if set(ours) == set(session.inputs) else list(session.inputs)


def _settings(stated: Stated) -> dict[str, Any]:
    if isinstance(stated, Loss):
        return asdict(stated)
    if isinstance(stated, str | os.PathLike):
        return read_settings(stated)
    return known_keys("setting", stated, (*LOSS_KEYS, *EXPORT_KEYS))
