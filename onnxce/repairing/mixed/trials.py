"""Evaluating mixes on the search data, one at a time, and only for as long as the answer is open."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from onnxce.repairing.mixed.editing import Editor
from onnxce.repairing.mixed.estimates import Estimate, Run
from onnxce.repairing.mixed.measuring import Reference
from onnxce.repairing.mixed.splits import Splits
from onnxce.repairing.mixed.tensors import Mix
from onnxce.repairing.running import Clock
from onnxce.runtime.providers import Provider

_ROUGH_ERROR, _NEGLIGIBLE = 0.15, 0.002  # Of a group's KL, and of the limit.


class Trials:
    """`records` has each model that was measured."""

    def __init__(self, editor: Editor, splits: Splits, reference: Reference, cpu: Provider, clock: Clock) -> None:
        self._editor, self._splits, self._reference, self._cpu, self._clock = editor, splits, reference, cpu, clock
        self.records: list[dict[str, Any]] = []
        self._estimates: dict[tuple[int, ...], Estimate] = {}

    @property
    def count(self) -> int:
        return sum(each["kind"] != "unconfirmed" for each in self.records)

    def record(self, kind: str, model: ir.Model, found: Estimate) -> None:
        size = self._editor.size_of(model)
        self.records.append({"kind": kind, "size": size, "kl": found.kl, "examples": found.examples})

    def of_group(self, mix: Mix, limit: float) -> float:
        """A rough KL will do. But a few examples make most of it, so it takes more of them to show that it is small."""

        def is_clear(so_far: Estimate) -> bool:
            is_close = so_far.error < max(_ROUGH_ERROR * so_far.kl, _NEGLIGIBLE * limit)
            has_half = 2 * so_far.examples >= self._splits.count(self._splits.search)
            return so_far.low > limit or (is_close and has_half)

        # That rewrite would quantise the float weights between the group's quantisers.
        return self._measured("group", mix, is_clear, without=["WeightBiasQuantization"]).kl

    def of_mix(self, mix: Mix, limit: float) -> Estimate:
        """As it would be delivered."""
        if (key := (len(self._splits.search), *mix.values())) not in self._estimates:
            whole = self._editor.tensors.with_neighbours(mix)
            self._estimates[key] = self._measured("mix", whole, lambda so_far: so_far.low > 2 * limit)
        return self._estimates[key]

    def _measured(
        self, kind: str, mix: Mix, is_clear: Callable[[Estimate], bool], without: Sequence[str] = ()
    ) -> Estimate:
        self._clock.begin(f"evaluation {self.count + 1}: {'a group of tensors' if kind == 'group' else 'a whole mix'}")
        model, search, runs = self._editor.edited(mix).model, self._splits.search, list[Run]()
        least = max(self._splits.count(search) // 4, self._splits.least // 2)
        for run in self._reference.runs(model, self._cpu, search, without):
            runs.append(run)
            found = Estimate.of(runs)
            if math.isinf(found.kl) or (found.examples >= least and is_clear(found)):
                break
        self.record(kind, model, found)
        return found
