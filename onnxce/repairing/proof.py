"""Holding a draft to the original model: on the CPU, where it must be the same, and whole on the device."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxce.diagnosis.outputs import NOTICEABLE, Departure, DeviceRule, Expected
from onnxce.diagnosis.search import Search
from onnxce.diagnosis.slicer import GraphSlicer
from onnxce.diagnosis.subgraph import FailingSubgraph
from onnxce.diagnosis.tensors import CutPoint
from onnxce.dtypes import Array
from onnxce.errors import InputError
from onnxce.graph.builder import all_values
from onnxce.graph.host import forget_shapes
from onnxce.repairing.draft import Draft
from onnxce.repairing.examples import Sample
from onnxce.repairing.running import CPU, Loaded
from onnxce.runtime.providers import Provider

# Between two forms of a model on the CPU. In 16 bits or fewer, they round in other places.
_SAME, _SAME_IF_COARSE = 1e-3, NOTICEABLE


def as_share(error: float) -> str:
    return f"{error:.2%}" if error < 10 else "more than 1,000%"


class Figures(NamedTuple):
    """Of some batches: the mean KL, and the worst error."""

    kl: float | None = None
    error: float | None = None

    @classmethod
    def of(cls, departures: Sequence[Departure]) -> "Figures":
        kls = [each.kl for each in departures if each.kl is not None]
        return cls(sum(kls) / len(kls) if kls else None, max(each.error for each in departures))


class Original:
    """The user's model on the CPU. It gives its logits too, where a Softmax or a loss hides them."""

    def __init__(self, model: ir.Model, first: Sample) -> None:
        self._slicer = slicer = GraphSlicer(model.clone(), first.inputs)
        self.names = [str(value.name) for value in slicer.outputs]
        widths = (value.dtype.bitwidth for value in all_values(model.graph) if _is_arithmetic(value) and value.dtype)
        self.tolerance = _SAME_IF_COARSE if min(widths, default=32) < 32 else _SAME
        copy = slicer.model.clone()
        forget_shapes(copy)
        self._run = Loaded(copy)
        self._outputs = lru_cache(maxsize=1)(self._checked_outputs)
        self._outputs(first)  # So that bad data fails here, and not as the device's fault.

    def _checked_outputs(self, sample: Sample) -> dict[str, Array]:
        outputs = self._run(sample.inputs)
        for name, array in outputs.items():
            is_by_token = sample.mask is not None and array.ndim == 3 and array.shape[:2] == sample.mask.shape
            if np.isnan((array[sample.mask] if is_by_token else array).max(initial=0)):
                sample.refuse_missing_value()
                found = f"on the CPU, the model's output {name!r} has NaN in the batch from example {sample.start:,}"
                raise InputError(f"{found}, so there is nothing to repair it to; start from its float32 original")
        return {str(value.name): CutPoint(value).real(outputs[str(value.name)]) for value in self._slicer.outputs}

    def expected(self, sample: Sample, slicer: GraphSlicer | None = None) -> Expected:
        """Of a draft's `slicer`, or else of the original's own."""
        own, want = self._slicer, self._outputs(sample)
        values = {str(value.name): value for value in (slicer or own).outputs if value.name in want}
        scores = next(
            filter(None, (values.get(str(each.name)) for each in (own.inner_logits, own.scores) if each)), None
        )
        arrays = {value: want[name] for name, value in values.items()}
        return Expected(arrays, scores, own.is_classifier, sample.size, sample.mask)

    def departure(self, sample: Sample, got: Mapping[str, Array]) -> Departure:
        arrays = {value: got[str(value.name)] for value in self._slicer.outputs if value.name in got}
        return self.expected(sample).departure(arrays)

    def loaded(self, draft: Draft, provider: Provider) -> Loaded:
        """With the same outputs."""
        draft.job.clock.check()
        model = draft.model.clone()
        inner = (value for node in model.graph for value in node.outputs if not value.is_graph_output())
        model.graph.outputs.extend([value for value in inner if value.name in self.names])
        return Loaded(model, provider)

    def error_on_cpu(self, draft: Draft, samples: Iterable[Sample]) -> float:
        run, error = self.loaded(draft, CPU), 0.0
        for sample in samples:
            draft.job.clock.check()
            departure = self.departure(sample, run(sample.inputs))
            error = max(error, departure.error, departure.flips)
        return error


def _is_arithmetic(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype not in (ir.DataType.BOOL, ir.DataType.STRING)


class Proof:
    """A draft, whole on the device. It is compiled once, and no batch is run or searched twice."""

    def __init__(self, draft: Draft, original: Original) -> None:
        self.draft, self._original, self._job = draft, original, draft.job
        self._departures: dict[Sample, Departure] = {}
        self._found: dict[Sample, FailingSubgraph | None] = {}
        self._rule = DeviceRule()
        self.seconds_to_load = 0.0

    @cached_property
    def loaded(self) -> Loaded:
        self._job.clock.begin("loading the whole model on the device")
        started = self._job.clock.seconds
        loaded = self._original.loaded(self.draft, self._job.device)
        self.seconds_to_load = self._job.clock.seconds - started
        return loaded

    @property
    def batches_run(self) -> int:
        return len(self._departures)

    def departure(self, sample: Sample) -> Departure:
        if sample not in self._departures:
            run = self.loaded
            self._job.clock.check()
            self._departures[sample] = self._original.departure(sample, run(sample.inputs))
        return self._departures[sample]

    def search(self, sample: Sample) -> FailingSubgraph | None:
        if sample not in self._found:
            departure, slicer = self.departure(sample), self.draft.slicer(sample)
            self._job.clock.begin(f"searching for the cause of an error of {as_share(departure.error)}")
            search = Search(slicer, self._original.expected(sample, slicer), self._job.device, CPU)
            self._found[sample] = search.run(departure.severity)
        return self._found[sample]

    def is_wrong(self, sample: Sample) -> bool:
        return self._rule.is_fault(self.departure(sample), lambda: self.search(sample))

    def is_wrong_as_written(self, samples: Iterable[Sample]) -> bool:
        """A further output may change what a compiler fuses. So if there was one, the model runs without it too."""
        model = self.draft.model
        if {value.name for value in model.graph.outputs}.issuperset(self._original.names):
            return False
        self._job.clock.begin("loading the model with just its own outputs")
        run = Loaded(model.clone(), self._job.device)
        return any(self._original.departure(each, run(each.inputs)).severity > self._rule.allowance for each in samples)
