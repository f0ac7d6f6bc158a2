"""The course of `repair --baseline`: search on the CPU, mend the mix for the device, and confirm it there."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import onnx_ir as ir

from onnxce.errors import ProviderError, RefusedError
from onnxce.evaluation.feeding import Feeding
from onnxce.repairing.draft import origin
from onnxce.repairing.examples import Examples, Sample
from onnxce.repairing.mending import Mending
from onnxce.repairing.mixed.changes import changes_of, precisions_of
from onnxce.repairing.mixed.editing import Edited, Editor
from onnxce.repairing.mixed.estimates import Estimate, Run
from onnxce.repairing.mixed.measuring import Reference, Scoring
from onnxce.repairing.mixed.search import Search
from onnxce.repairing.mixed.splits import read_splits
from onnxce.repairing.mixed.tensors import Mix, Tensor, is_short_of_float
from onnxce.repairing.mixed.trials import Trials
from onnxce.repairing.rounds import Rounds
from onnxce.repairing.running import CPU, Clock, UnrepairedError
from onnxce.repairing.shapes import deploy
from onnxce.results import Result
from onnxce.runtime.providers import Provider

# So that a repair takes at most 60 evaluations of the search data, even if two mixes fail on unseen data.
_UNTIL_SURVEYED, _UNTIL_FIRST_MIX, _FOR_FIRST_FIT, _FOR_LATER_FIT = 40, 52, 6, 4
_MARGIN = 0.6  # Of what the search expected of a mix that failed.


class Recovery:
    """`model` is the one that is confirmed, if one is. For a device, `rounds` have mended it."""

    def __init__(
        self, editor: Editor, source: Feeding, scoring: Scoring, limit: float, device: Provider, clock: Clock
    ) -> None:
        """The source feeds the baseline and the model."""
        self._editor, self._limit, self._device, self._clock = editor, limit, device, clock
        self._splits = read_splits(source, not device.is_cpu, clock.check)
        clock.begin("running the baseline")
        scoring = replace(scoring, batch_axis=source.feeders[0].signature.logits_batch_axis)
        self._reference = Reference(editor.baseline, scoring, self._splits.batches, editor.scratch, clock)
        # A device does not saturate 8-bit sums, so the CPU that stands in for it must not.
        self._cpu = device if device.is_cpu else CPU
        self._trials = Trials(editor, self._splits, self._reference, self._cpu, clock)
        self._as_made: Mix = dict.fromkeys(editor.tensors.raisable, 0)
        self._search = Search(editor.tensors.raisable, partial(self._trials.of_group, limit=limit))
        self._given_runs: dict[Sample, Run] = {}
        self._failed: list[Mix] = []
        self._facts: dict[str, Any] = {"unit": self._splits.unit, "mixes": self._trials.records, "changes": []}
        self.model = editor.given
        self.rounds: Rounds | None = None

    @property
    def unmended(self) -> list[Mending]:
        return self.rounds.unmended if self.rounds else []

    def run(self) -> None:
        splits, given = self._splits, self._editor.given
        self._clock.begin("evaluation 1: the model as it is")
        self._given_runs = dict(
            zip(splits.batches, self._reference.runs(given, self._cpu, splits.batches), strict=True)
        )
        self._trials.record("given", given, before := Estimate.of(self._given_runs.values()))
        self._facts.update(kl_before=before.kl, speed_before=before.speed, before_is_on_cpu=True)
        if before.high <= self._limit and self._device.is_cpu:  # Nothing was chosen, so all the data is unseen.
            self._deliver(given, self._as_made, before, before)
        elif before.high <= self._limit or (self._editor.mask_changes and self._bound(self._as_made) <= self._limit):
            self._confirm(self._as_made)
        else:
            self._failed += [] if self._editor.mask_changes else [self._as_made]
            self._confirm(self._searched(self._limit, _FOR_FIRST_FIT))

    def _searched(self, target: float, tries: int) -> Mix:
        """Even if none is expected to pass, the best gets its chance, unless its own KL is too high."""
        mix = self._as_made
        if mix:
            if not self._search.groups:
                self._search.survey(self._limit, partial(self._spare, _UNTIL_SURVEYED, 0.5))
            mix = self._search.fit(target, self._bound, tries)
            mix = self._search.descend(mix, target, self._bound, partial(self._spare, _UNTIL_FIRST_MIX, 0.7))
        if math.isinf(self._bound(mix)) or self._trials.of_mix(mix, self._limit).kl > self._limit:
            raise UnrepairedError("limit", f"no mix short of the float model is found within a KL of {self._limit:g}")
        return mix

    def _spare(self, evaluations: int, share_of_time: float) -> int:
        return 0 if self._clock.share_spent > share_of_time else evaluations - self._trials.count

    def _bound(self, mix: Mix) -> float:
        """The upper end of the interval that the next fold may give."""
        if mix in self._failed or not is_short_of_float(self._editor.tensors.with_neighbours(mix)):
            return math.inf
        return self._trials.of_mix(mix, self._limit).expected_on(self._splits.count(self._splits.folds[0])).high

    def _confirm(self, chosen: Mix) -> None:
        """A fold is used once. If the mix fails there, the fold joins the search, and the next mix gets a margin."""
        splits, target = self._splits, _MARGIN * min(self._limit, self._bound(chosen))
        seen = self._trials.of_mix(chosen, self._limit)
        model, mix = self._for_device(chosen)
        if self.unmended:
            return
        fold = splits.folds.pop(0)
        self._clock.begin(f"confirming on {splits.count(fold):,} {splits.unit} that the search never saw")
        found = Estimate.of(self._reference.runs(model, self._device, fold))
        found = found._replace(excess=max(found.excess, seen.excess))
        if found.high <= self._limit:
            self._deliver(model, mix, self._before(fold), found)
            return
        self._trials.record("unconfirmed", model, found)
        if not splits.folds:
            raise UnrepairedError("unconfirmed", self._why_unconfirmed(found))
        splits.search += fold
        self._failed.append(chosen)
        self._confirm(self._searched(target, _FOR_LATER_FIT))

    def _for_device(self, chosen: Mix) -> tuple[ir.Model, Mix]:
        """A tensor that the device cannot take as it is gets raised further, one level at a time."""
        with_neighbours, refused = self._editor.tensors.with_neighbours, list[Tensor]()
        edited = self._editor.edited(mix := with_neighbours(chosen))
        while not self._device.is_cpu and (further := self._not_taken(edited, mix)):
            mix = with_neighbours(mix | {each: mix[each] + 1 for each in further})
            edited, refused = self._editor.edited(mix), refused + further
            if not is_short_of_float(mix):
                self.rounds, found = None, f"the device takes {further[0].names[0]!r} and others only in float"
                raise UnrepairedError("limit", f"{found}, which leaves no mix short of the float model")
        self._facts["changes"] = [*self._editor.mask_changes, *changes_of(chosen, mix, refused, self._search)]
        return (self.rounds or edited).model, mix

    def _not_taken(self, edited: Edited, mix: Mix) -> list[Tensor]:
        """The moves and weights that the device refuses, or else the activations in a fault that no rule mends."""
        search = self._splits.search  # The rounds see no others.
        kept = 1 + (len(search) > 4)
        examples = Examples(search[kept:] or list(search), search[:kept])
        self.rounds = rounds = Rounds(edited.model, self._device, examples, self._clock)

        def owners(names: Iterable[str | None], by_node: Mapping[str, Tensor]) -> list[Tensor]:
            found = filter(None, (origin(str(name), by_node) for name in names))
            return [tensor for name in found if mix[tensor := by_node[name]] < tensor.top]

        at_once = {name: tensor for tensor in mix for name in tensor.dequantisers} | edited.made
        try:
            rounds.proof.departure(examples.search[0])
        except ProviderError as error:
            if isinstance(error, RefusedError) and (refused := owners(error.nodes, at_once)):
                return refused
        rounds.run()
        as_made = {name: tensor for tensor in mix for name in tensor.quantisers}
        return owners((node.name for each in rounds.unmended for node in each.fault.nodes), as_made | at_once)

    def _before(self, fold: list[Sample]) -> Estimate:
        """Of the given model, on the same examples. It is the CPU's if the device does not run that model."""
        if not self._device.is_cpu:
            with suppress(ProviderError, UnrepairedError):
                self._clock.begin("measuring the given model on the device")
                deploy(copy := self._editor.given.clone(), fold[0].inputs)
                found = Estimate.of(self._reference.runs(copy, self._device, fold))
                self._facts["before_is_on_cpu"] = False
                return found
        return Estimate.of(self._given_runs[sample] for sample in fold)

    def _deliver(self, model: ir.Model, mix: Mix, before: Estimate, after: Estimate) -> None:
        self.model = model
        self._facts.update(
            kl_before=before.kl, kl=after.kl, kl_interval=[after.low, after.high], held_out=after.examples
        )
        self._facts.update(speed_before=before.speed, speed=after.speed)
        self._facts["precisions"] = precisions_of(self._editor.tensors, mix)

    def _why_unconfirmed(self, found: Estimate) -> str:
        splits, low, high = self._splits, found.low, found.high
        total = splits.count(list(splits.batches))
        factor = max(((high - found.kl) / (self._limit - found.kl)) ** 2 if found.kl < self._limit else 0, 2)
        more = f"give about {min(factor * total, splits.most):,.0f} {splits.unit}"
        last = f"the last mix has a KL of {found.kl:.3g} ({low:.3g} to {high:.3g}) on {found.examples:,} {splits.unit}"
        remedy = more if total < 0.9 * splits.most else "a repair takes no more, so raise --max-kl"
        return f"{last}, and no unseen ones are left for another; {remedy}"

    def conclude(self, result: Result) -> None:
        """If no model is confirmed, `kl` is the best that was reached: on unseen data, if a mix got so far."""
        if self.rounds is not None:
            self.rounds.conclude(result)
        changes = [*self._facts["changes"], *result["changes"]]
        result.update(self._facts, changes=changes, evaluations=self._trials.count)
        reached = [each for each in self._trials.records if each["kind"] != "group"]
        if "kl" not in self._facts and reached:
            best = min(reached, key=lambda each: (each["kind"] != "unconfirmed", each["kl"]))
            result.update(kl=best["kl"], size=best["size"], held_out=0)
