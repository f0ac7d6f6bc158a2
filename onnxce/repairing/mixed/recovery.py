"""The course of `repair --baseline`: search on the CPU, mend the mix for the device, and confirm it there."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxce.errors import ProviderError, RefusedError, blaming
from onnxce.evaluation.feeding import Feeding
from onnxce.findings import note, warn
from onnxce.graph.head import PER_BATCH_QUANTISERS
from onnxce.loss import Loss
from onnxce.repairing.draft import origin
from onnxce.repairing.examples import Examples, Sample, note_batch_size
from onnxce.repairing.mixed.changes import changes_of, precisions_of
from onnxce.repairing.mixed.editing import Edited, WeightStore
from onnxce.repairing.mixed.masks import mend_masks
from onnxce.repairing.mixed.measuring import Estimate, Reference, Run, Scoring, estimate
from onnxce.repairing.mixed.patterns import is_any
from onnxce.repairing.mixed.search import Search
from onnxce.repairing.mixed.splits import read_splits
from onnxce.repairing.mixed.tensors import Mix, Tensor, Tensors, weight_bytes
from onnxce.repairing.rounds import Rounds
from onnxce.repairing.running import CPU, Clock, UnrepairedError
from onnxce.repairing.shapes import deploy
from onnxce.runtime.providers import Provider

# So that a repair takes at most 60 evaluations of the search data, with two failed confirmations.
_FOR_GROUPS, _FOR_FIRST_MIX, _FOR_LATER_MIX = 45, 7, 4
_MARGIN = 0.6
_ROUGH_ERROR, _NEGLIGIBLE = 0.15, 0.002  # Of a group's KL, and of the limit.


@dataclass(frozen=True)
class Goal:
    max_kl: float
    device: Provider
    model_bytes: int
    clock: Clock


class Recovery:
    """`model` is set once it is confirmed, and `rounds` have mended it for a device."""

    def __init__(self, model: ir.Model, baseline: ir.Model, goal: Goal, scratch: Path) -> None:
        self._given, self._baseline, self._goal, self._scratch = model, baseline, goal, scratch
        self._store = WeightStore(scratch)
        self._limit, self._clock, self._is_for_device = goal.max_kl, goal.clock, not goal.device.is_cpu
        # A device does not saturate 8-bit sums, so the CPU that stands in for it must not.
        self._cpu = CPU if self._is_for_device else goal.device
        self._mended = model.clone()
        self._mask_changes = mend_masks(self._mended)
        self._tensors = Tensors(self._mended, baseline)
        self._search = Search(self._tensors.raisable, self._alone, self._spare)
        self._mixes: list[dict[str, Any]] = []
        self._facts: dict[str, Any] = {"mixes": self._mixes, "size_before": goal.model_bytes, "max_kl": self._limit}
        self._changes: list[dict[str, Any]] = []
        self.model: ir.Model | None = None
        self.rounds: Rounds | None = None

    def read(self, source: Feeding, logits: str | None, loss: Loss) -> None:
        """The source feeds the baseline and the model."""
        if any(is_any(node, *PER_BATCH_QUANTISERS) for node in self._given.graph) and not source.required:
            note(
                "per_batch", "the model is quantised anew for each batch, so each example runs alone; see --batch-size"
            )
            source.required = 1
        self._splits = splits = read_splits(source, self._is_for_device, self._clock.check)
        self._facts["unit"] = splits.unit
        if self._is_for_device and not source.required:
            note_batch_size(splits.search[0].size)
        self._clock.begin("running the baseline")
        with blaming("the baseline"):
            scoring = Scoring(logits, loss, source.feeders[0].signature.logits_batch_axis)
            scoring = scoring.settled(self._baseline, splits.batches[splits.search[0]][0])
            self._reference = Reference(scoring, self._scratch / "baseline.bin", self._clock)
            self._reference.run_baseline(self._baseline, splits.batches)

    def conclude(self, result: dict[str, Any]) -> None:
        """If no model is confirmed, `kl` is the best that was reached: on unseen data, if a mix got so far."""
        result["changes"][:0] = self._changes
        result.update(self._facts, evaluations=sum(each["kind"] != "unconfirmed" for each in self._mixes))
        reached = [each for each in self._mixes if each["kind"] != "group"]
        if self.model is None and reached:
            best = min(reached, key=lambda each: (each["kind"] != "unconfirmed", each["kl"]))
            result.update(kl=best["kl"], size=best["size"], held_out=0)

    def run(self) -> None:
        splits, reference = self._splits, self._reference
        self._clock.begin("measuring the model as it is")
        self._as_given = dict(zip(splits.batches, reference.runs(self._given, self._cpu, splits.batches), strict=True))
        whole = estimate(self._as_given.values())
        self._record(self._given, whole, "given")
        self._facts.update(kl_before=whole.kl, speed_before=whole.speed, before_is_on_cpu=True)
        mix: Mix = dict.fromkeys(self._tensors.raisable, 0)
        if whole.kl <= self._limit and not self._is_for_device:  # Nothing was chosen, so all the data is unseen.
            if whole.interval[1] > self._limit:
                warn(
                    "within_noise",
                    f"the KL is within {self._limit:g}, but its interval is not; more data would settle it",
                )
            self._deliver(self._given, whole, whole, mix)
            return
        target, tries = self._limit, _FOR_FIRST_MIX
        while splits.folds:
            chosen, bound = self._proposal(target, tries, whole if tries == _FOR_FIRST_MIX else None)
            fold = splits.folds.pop(0)
            model, mix = self._for_device(chosen)
            if self.rounds is not None and self.rounds.unmended:
                return
            self._clock.begin(f"confirming on {splits.count(fold):,} {splits.unit} that the search never saw")
            found = estimate(reference.runs(model, self._goal.device, fold))
            if found.interval[1] <= self._limit:
                self._deliver(model, self._before(fold), found, mix)
                return
            self._record(model, found, "unconfirmed")
            splits.search += fold
            target, tries = _MARGIN * min(target, bound), _FOR_LATER_MIX
        raise UnrepairedError("unconfirmed", self._why_unconfirmed(found))

    def _proposal(self, target: float, tries: int, as_given: Estimate | None) -> tuple[Mix, float]:
        """With the KL that it is expected to be confirmed at."""
        mix: Mix = dict.fromkeys(self._tensors.raisable, 0)
        self._estimates: dict[tuple[int, ...], Estimate] = {}
        if as_given is not None and as_given.kl <= target:
            return mix, as_given.kl
        if as_given is None or not self._mask_changes or self._bound(mix, target) > target:
            if self._tensors.raisable:
                if not self._search.groups:
                    self._search.survey(self._limit)
                mix = self._search.fit(target, lambda each: self._bound(each, target), tries)
        bound, best = self._bound(mix, target), self._estimates[tuple(mix.values())]
        if best.kl > self._limit:
            found = f"no mix short of the float model is within a KL of {self._limit:g}"
            raise UnrepairedError("limit", found)
        return mix, bound

    def _bound(self, mix: Mix, target: float) -> float:
        """The upper end of the interval that the next fold may give, with room for this figure's own error."""
        if (key := tuple(mix.values())) not in self._estimates:
            model = self._edited(self._tensors.with_neighbours(mix)).model
            self._estimates[key] = self._measured(model, "mix", lambda so_far: so_far.interval[0] > 2 * target)
        found = self._estimates[key]
        return found.kl + found.reach * (0.5 + math.sqrt(found.examples / self._splits.count(self._splits.folds[0])))

    def _alone(self, mix: Mix) -> float:
        def is_clear(so_far: Estimate) -> bool:
            """A few examples make most of a KL, so it takes more of them to show that it is small."""
            is_close = so_far.error < max(_ROUGH_ERROR * so_far.kl, _NEGLIGIBLE * self._limit)
            has_half = 2 * so_far.examples >= self._splits.count(self._splits.search)
            return so_far.interval[0] > self._limit or (is_close and has_half)

        # That rewrite quantises float weights that lie between quantisers.
        return self._measured(self._edited(mix).model, "group", is_clear, ["WeightBiasQuantization"]).kl

    def _spare(self) -> int:
        """Half of a time limit is left for whole mixes."""
        return 0 if self._clock.share_spent > 0.5 else _FOR_GROUPS - len(self._mixes)

    def _measured(self, model: ir.Model, kind: str, is_clear: Callable[[Estimate], bool], without: Iterable[str] = ()) -> Estimate:
        self._clock.begin(
            f"evaluation {len(self._mixes) + 1}: {'one group of tensors' if kind == 'group' else 'a whole mix'}"
        )
        runs: list[Run] = []
        least = max(self._splits.count(self._splits.search) // 4, self._splits.least // 2, 2)
        for run in self._reference.runs(model, self._cpu, self._splits.search, without):
            runs.append(run)
            found = estimate(runs)
            if math.isinf(found.kl) or (found.examples >= least and is_clear(found)):
                break
        self._record(model, found, kind)
        return found

    def _record(self, model: ir.Model, found: Estimate, kind: str) -> None:
        size = self._goal.model_bytes + weight_bytes(model) - weight_bytes(self._given)
        self._mixes.append({"kind": kind, "size": size, "kl": found.kl, "examples": found.examples})

    def _edited(self, mix: Mix) -> Edited:
        return Edited(self._mended, mix, self._baseline, self._store, self._is_for_device)

    def _for_device(self, chosen: Mix) -> tuple[ir.Model, Mix]:
        """A raised tensor that the device refuses is raised further. The rules then mend what else is wrong."""
        mix, refused = self._tensors.with_neighbours(chosen), list[Tensor]()
        edited, search = self._edited(mix), self._splits.search
        while self._is_for_device:
            held_out = max(min(len(search) // 4, 2), 1)
            examples = Examples(search[held_out:] or list(search), search[:held_out])
            self.rounds = Rounds.of(edited.model, self._goal.device, examples, self._clock)
            try:
                self.rounds.proof.departure(examples.search[0])
            except ProviderError as error:
                names = (origin(name, edited.made) for name in (error.nodes if isinstance(error, RefusedError) else ()))
                if further := {
                    each: mix[each] + 1 for name in names if name and mix[each := edited.made[name]] < each.top
                }:
                    mix, refused = self._tensors.with_neighbours(mix | further), [*refused, *further]
                    edited = self._edited(mix)
                    continue
            self.rounds.run()
            break
        self._changes = [*self._mask_changes, *changes_of(chosen, mix, refused, self._search.groups)]
        return edited.model if self.rounds is None else self.rounds.draft.model, mix

    def _before(self, fold: list[Sample]) -> Estimate:
        """Of the given model, on the same examples. It is the CPU's if the device does not run that model."""
        with suppress(ProviderError, UnrepairedError):
            if self._is_for_device:
                self._clock.begin("measuring the given model on the device")
                deploy(copy := self._given.clone(), fold[0].inputs)
                found = estimate(self._reference.runs(copy, self._goal.device, fold))
                self._facts["before_is_on_cpu"] = False
                return found
        return estimate(self._as_given[sample] for sample in fold)

    def _deliver(self, model: ir.Model, before: Estimate, after: Estimate, mix: Mix) -> None:
        self.model = model
        self._facts.update(kl_before=before.kl, kl=after.kl, kl_interval=after.interval, held_out=after.examples)
        self._facts.update(speed_before=before.speed, speed=after.speed, precisions=precisions_of(self._tensors, mix))

    def _why_unconfirmed(self, found: Estimate) -> str:
        unit, (low, high) = self._splits.unit, found.interval
        cause = f"on {found.examples:,} unseen {unit} the last mix has a KL of {found.kl:.3g} ({low:.3g} to {high:.3g})"
        total = self._splits.count(list(self._splits.batches))
        needed = (
            2 * total if found.kl >= self._limit else math.ceil(total * (found.reach / (self._limit - found.kl)) ** 2)
        )
        remedy = (
            f"give about {min(needed, self._splits.most):,} {unit}" if total < self._splits.most else "raise --max-kl"
        )
        return f"{cause}, and none are left to confirm another with; {remedy}"
