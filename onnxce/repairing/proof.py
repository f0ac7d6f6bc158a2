"""Holding a draft to the original model, whole on the device."""

from collections.abc import Iterable
from functools import cached_property

from onnxce.diagnosis.outputs import Departure, DeviceRule
from onnxce.diagnosis.subgraph import FailingSubgraph
from onnxce.repairing.draft import Draft
from onnxce.repairing.examples import Sample
from onnxce.repairing.running import Loaded


def as_share(error: float) -> str:
    return f"{error:.2%}" if error < 10 else "more than 1,000%"


class Proof:
    """A draft, whole on the device. It is compiled once, and no batch is run or searched twice."""

    def __init__(self, draft: Draft) -> None:
        self.draft, self._job = draft, draft.job
        self._departures: dict[Sample, Departure] = {}
        self._found: dict[Sample, FailingSubgraph | None] = {}
        self._rule = DeviceRule()
        self.seconds_to_load = 0.0

    @cached_property
    def loaded(self) -> Loaded:
        self._job.clock.begin("loading the whole model on the device")
        started = self._job.clock.seconds
        loaded = self.draft.loaded(self._job.device)
        self.seconds_to_load = self._job.clock.seconds - started
        return loaded

    @property
    def batches_run(self) -> int:
        return len(self._departures)

    def departure(self, sample: Sample) -> Departure:
        if sample not in self._departures:
            run = self.loaded
            self._job.clock.check()
            self._departures[sample] = self._job.original.departure(sample, run(sample.inputs))
        return self._departures[sample]

    def figures(self) -> tuple[float | None, float]:
        """The mean KL and the worst error of the held-out batches."""
        departures = list(map(self.departure, self._job.examples.held_out))
        kls = [each.kl for each in departures if each.kl is not None]
        return sum(kls) / len(kls) if kls else None, max(each.error for each in departures)

    def search(self, sample: Sample) -> FailingSubgraph | None:
        if sample not in self._found:
            departure = self.departure(sample)
            self._job.clock.begin(f"searching for the cause of an error of {as_share(departure.error)}")
            self._found[sample] = self.draft.search(sample, self._job.device).run(departure.severity)
        return self._found[sample]

    def is_wrong(self, sample: Sample) -> bool:
        return self._rule.is_fault(self.departure(sample), lambda: self.search(sample))

    def is_wrong_as_written(self, samples: Iterable[Sample]) -> bool:
        """A further output may change what a compiler fuses. So if there was one, the model runs without it too."""
        model, original = self.draft.model, self._job.original
        if {value.name for value in model.graph.outputs}.issuperset(original.names):
            return False
        self._job.clock.begin("loading the model with just its own outputs")
        run = Loaded(model.clone(), self._job.device)
        return any(original.departure(each, run(each.inputs)).severity > self._rule.allowance for each in samples)
