"""Running a graph on checked inputs, and so finding which providers really run here."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from onnxce.configuration import Configuration
from onnxce.dtypes import Array, as_array
from onnxce.errors import InputError, InputTypeError, ProviderError
from onnxce.exporters.export import wrong_lowering
from onnxce.exporters.ops import read_back
from onnxce.findings import Finding, report, stop
from onnxce.graph.model_files import ModelLike, read_model, serialize_in_place
from onnxce.graph.own_loss import LoweringRecord
from onnxce.graph.signature import TensorSpec, input_specs
from onnxce.rounding import cancellation, underflow
from onnxce.runtime.devices import one_node_model
from onnxce.runtime.engine import Engine
from onnxce.runtime.providers import KNOWN, Provider, ProviderLike, as_provider, installed_names
from onnxce.targets import built_in_names, load_target
from onnxce.targets.target import HAZARDS
from onnxce.weights import proportional_outputs, refuse_beyond_float16, within_float16


class Session:
    """A model loaded on one provider, which checks its inputs before every run.

    Args:
        model: An `onnx.ModelProto` or a path.
        provider: A provider's short or full name, or a `Provider`.
        provider_options: The provider's own options.
        check: False runs a graph that is known to be wrong on this provider too.

    >>> import onnxce
    >>> session = Session(onnxce.export(onnxce.Loss(), shape=("batch", 4)))
    >>> result = session.run(input=np.zeros((2, 4), np.float32), label=np.array([3, -100]))
    >>> round(float(result["loss"]), 4)
    1.3863
    """

    def __init__(
        self,
        model: ModelLike,
        provider: ProviderLike = "cpu",
        provider_options: Mapping[str, Any] | None = None,
        *,
        check: bool = True,
    ) -> None:
        chosen = as_provider(provider)
        chosen = replace(chosen, options={**chosen.options, **(provider_options or {})})
        opened = read_model(model)
        self.inputs = input_specs(opened.graph)
        self.outputs = [str(value.name) for value in opened.graph.outputs]
        self.configuration, self.attached_to = Configuration.from_metadata(opened.metadata_props)
        serialized, folder = serialize_in_place(opened)
        self._lowered = LoweringRecord.of(opened.metadata_props)
        del opened
        self.profile = chosen.profile(self.configuration.target) if self.configuration else chosen.target
        self._check = check
        if check:
            self._require_fitting_target()
        # Older runtimes merge the Pad of a pooled sum into its AveragePool on the CPU, and then refuse the result.
        config = self.configuration
        may_pool = self._lowered is not None or (config is not None and "float64" not in config.target.types)
        self.engine = Engine(serialized, chosen, folder, without=["Pad_Fusion"] if may_pool else [])

    def _require_fitting_target(self) -> None:
        config, record, device = self.configuration, self._lowered, self.profile
        if config is not None:
            target = config.target
            report(*wrong_lowering(config, device))
        elif record is not None and record.replaced and record.target in built_in_names():
            target = load_target(record.target)
        else:
            return
        # An empty batch is answered here, for any graph.
        lacking = [each for each in HAZARDS if device.has(each) and not target.has(each) and each != "empty_tensors"]
        if lacking:
            found = f"this graph was made for target {target.name!r}, which has no remedy for this provider's"
            stop("other_target", f"{found} {', '.join(lacking)}; make it again with --target {device.name}")

    @property
    def provider(self) -> str:
        """The provider's full name."""
        return self.engine.backend.full_name

    @property
    def device(self) -> str:
        return self.engine.backend.device

    @property
    def placement(self) -> dict[str, int]:
        """How many nodes each provider took."""
        return self.engine.placement

    def run(self, /, **inputs: ArrayLike) -> dict[str, Array]:
        """Run on arrays given by input name, and return the outputs by name."""
        if inputs.keys() != self.inputs.keys():
            raise InputError(f"the graph's inputs are {list(self.inputs)}, but {list(inputs)} were given")
        arrays = {name: as_array(array) for name, array in inputs.items()}
        sizes: dict[str, tuple[int, str]] = {}
        for name, spec in self.inputs.items():
            _check_array(name, spec, arrays[name], sizes)
        if self.configuration is not None:
            self._check_labels(self.configuration, arrays)
        if self._lowered is not None:
            self._lowered.check_labels(arrays)
        return self.run_scaled(arrays)

    def run_scaled(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Run on inputs that are known to fit. What float16 would lose is scaled to fit it, or else refused."""
        config = self.configuration
        if config is not None and self._check and "grad" in config.outputs:
            report(*_faults_of_grad(config, inputs))
        if self.profile.precision != "float16":
            return self.run_unchecked(inputs)
        refuse_beyond_float16(self._lowered.weights if self._lowered else (), inputs)
        refuse_beyond_float16(["pos_weight"] if config else (), inputs)
        if config is not None and config.loss.binary and self.attached_to is None:  # QNN takes -NaN for -inf.
            inputs = {**inputs, "input": np.where(np.isnan(inputs["input"]), np.abs(inputs["input"]), inputs["input"])}
        if config is None or config.loss.weight != "input":
            return self.run_unchecked(inputs)
        weight, unit = within_float16(config.loss, inputs["weight"], inputs["label"])
        outputs = self.run_unchecked({**inputs, "weight": weight})
        with np.errstate(over="ignore"):
            for name in outputs.keys() & proportional_outputs(config.loss) if unit != 1 else ():
                signed = read_back(self.profile, outputs[name])
                outputs[name] = np.asarray(signed * unit, outputs[name].dtype)
        return outputs

    def run_unchecked(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Run without checking the inputs, so that a bad label meets the graph's own guards."""
        config = self.configuration
        if self.profile.has("empty_tensors") and config and self.attached_to is None and inputs["input"].size == 0:
            # There is nothing to compute: every output is zero or empty.
            actual = replace(config, shape=inputs["input"].shape)
            declared = {name: actual.output(name) for name in config.outputs}
            return {name: np.zeros(np.array(shape, int), dtype) for name, (dtype, shape) in declared.items()}
        return self.engine.run(self.outputs, inputs)

    def _check_labels(self, config: Configuration, arrays: dict[str, Array]) -> None:
        if self.attached_to is None:
            config.loss.check_arrays(**arrays)
        elif config.classes is not None or config.loss.binary:
            config.loss.check_label_range(arrays["label"], config.classes or 2)


def _faults_of_grad(config: Configuration, inputs: Mapping[str, Array]) -> Iterator[Finding]:
    """Those that rest on what only a run gives: the size of a symbolic batch, and the weights."""
    loss, shape = config.loss, list(inputs["label"].shape)
    if not (loss.soft_label or loss.binary):
        shape[config.axis : config.axis + loss.keepdims] = [config.classes or 1]
    if not all(isinstance(size, int) for size in config.shape):
        yield from underflow(replace(config, shape=tuple(shape)))
    weights = {name: inputs[name].astype(float) for name in loss.weight_inputs if loss.spreads_label}
    if weights and all(np.isfinite(each).all() for each in weights.values()):
        yield from cancellation(replace(config, shape=tuple(shape), loss=loss.changed(**weights)))


def _check_array(name: str, spec: TensorSpec, array: Array, sizes: dict[str, tuple[int, str]]) -> None:
    """Check one input; `sizes` collects what each symbolic dimension has turned out to be, and where."""
    if array.dtype != spec.dtype:
        raise InputTypeError(f"{name} has type {array.dtype}, but the graph takes {spec.dtype}")
    if not spec.fits(array.shape):
        raise InputError(f"{name} has shape {array.shape}, but the graph takes {spec.shape}")
    for declared, size in zip(spec.shape or (), array.shape, strict=False):
        if isinstance(declared, str):
            first_size, first_name = sizes.setdefault(declared, (size, name))
            if size != first_size:
                found = f"{name} has shape {array.shape}, with {declared} = {size}"
                raise InputError(f"{found}, but in {first_name} {declared} = {first_size}")


class Availability(NamedTuple):
    name: str
    available: bool
    simulated: bool
    target: str
    detail: str


def survey() -> list[Availability]:
    return [availability(name) for name in dict.fromkeys([*KNOWN, *installed_names()])]


def availability(name: str) -> Availability:
    """Try a one-node graph, since a provider can be installed and still not start."""
    target = Provider(name).target.name
    if name not in installed_names():
        return Availability(name, False, False, target, KNOWN[name].install)
    try:
        session = Session(one_node_model(), name)
        session.run(x=np.ones((2, 2), np.float32))
    except ProviderError as error:
        return Availability(name, False, False, target, str(error))
    return Availability(name, True, session.engine.backend.simulated, target, session.provider)
