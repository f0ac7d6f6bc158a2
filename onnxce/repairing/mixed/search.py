"""The search for the cheapest mix within a limit of KL.

Faults hide one another, so each group of tensors is measured with all others in float. Taken as a sum, those figures
rank the groups by KL for the cost that they save. Whole mixes are then measured, to find how far down that order to go.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

from onnxce.repairing.mixed.tensors import Mix, Tensor, cost_of, is_short_of_float

_AIM = 0.6  # Of the limit. The rest is the margin for unseen data.
_NEAR_ENOUGH = 0.85
_HARMLESS = 0.1
_WORTH_SPLITTING, _WORTH_TRYING = 0.005, 0.05  # Of the mix's cost.


class Group(NamedTuple):
    """The `kl` of a model that has these tensors at this level, and all others in float."""

    tensors: Sequence[Tensor]
    level: int
    kl: float

    @property
    def saving(self) -> float:
        return sum(each.levels[self.level + 1].cost - each.levels[self.level].cost for each in self.tensors)

    @property
    def price(self) -> float:
        return self.kl / self.saving

    def lowered_in(self, mix: Mix) -> Mix:
        return {**mix, **{tensor: min(mix[tensor], self.level) for tensor in self.tensors}}

    def parts(self, most: int) -> list["Group"]:
        """By their kinds, or else the earlier and the later layers."""
        half = len(self.tensors) // 2
        by_kind = (grouped(self.tensors, lambda each: each.kinds[0]), grouped(self.tensors, lambda each: each.kinds))
        splits = [*by_kind, [self.tensors[:half], self.tensors[half:]]] if half else []
        parts = next((each for each in splits if 1 < len(each) <= most), [])
        return [self._replace(tensors=part) for part in parts]

    def gain(self, price: float, most: int) -> float:
        """What splitting it may save, for each evaluation. `price` is that of the first group that does not fit."""
        if not (parts := self.parts(most)) or not self.kl:
            return 0
        ratio = self.price / price if math.isfinite(self.price) and 0 < price < math.inf else 1
        gain = self.saving * min(ratio, 1) / len(parts)
        # Layers differ less than kinds do, so they only pay near that price.
        are_layers = len({each.kinds for each in self.tensors}) == 1
        return gain * math.sqrt(min(ratio, 1 / ratio)) if are_layers else gain


def grouped(tensors: Iterable[Tensor], key: Callable[[Tensor], Hashable]) -> list[Sequence[Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[key(tensor)].append(tensor)
    return list(groups.values())


class Search:
    """`alone` measures a group's mix. A `spare` says how many more evaluations a step may take.

    `only_together` has the tensors and levels that are harmless alone, but put a whole mix over the limit.
    """

    def __init__(self, tensors: Sequence[Tensor], alone: Callable[[Mix], float]) -> None:
        self.groups: list[Group] = []
        self.only_together: set[tuple[Tensor, int]] = set()
        self._tensors, self._alone = tensors, alone
        self._in_float: Mix = {tensor: tensor.top for tensor in tensors}

    def survey(self, limit: float, spare: Callable[[], int]) -> None:
        """Split the groups wherever that may save most."""
        for alike in grouped(self._tensors, lambda each: (each.role, *(level.form for level in each.levels))):
            self.groups += [self._measured(Group(alike, level, 0)) for level in range(alike[0].top)]
        while True:
            mix, _, left = self._mix(_AIM * limit)
            price, most = left[0].price if left else max(group.price for group in self.groups), spare()
            gain, group = max(((each.gain(price, most), each) for each in self.groups), key=itemgetter(0))
            if gain <= _WORTH_SPLITTING * cost_of(mix):
                return
            self.groups.remove(group)
            self.groups += map(self._measured, group.parts(most))

    def _measured(self, group: Group) -> Group:
        return group._replace(kl=self._alone(group.lowered_in(self._in_float)))

    def _mix(self, budget: float) -> tuple[Mix, float, list[Group]]:
        """With the KL that its groups sum to, and the groups that did not fit. It is never the float model."""
        mix, spent, left = self._in_float, 0.0, []
        for group in sorted(self.groups, key=lambda each: each.price):
            if spent + group.kl <= budget or not is_short_of_float(mix):
                mix, spent = group.lowered_in(mix), spent + group.kl
            else:
                left.append(group)
        return mix, spent, left

    def fit(self, limit: float, bound: Callable[[Mix], float], tries: int) -> Mix:
        """The cheapest mix whose `bound` is within the limit, or else that of the lowest bound.

        It seeks the budget for the groups' sum by proportion, between one that has passed and one that has failed.
        """
        tried: list[tuple[Mix, float]] = []
        passed, failed, budget = 0.0, math.inf, _AIM * limit
        for _ in range(4 * tries):  # Several budgets may give the same mix.
            is_last_chance = len(tried) == tries - 1 and not passed
            mix, spent, _ = self._mix(0 if is_last_chance else budget)
            if (mix, found := bound(mix)) not in tried:
                tried.append((mix, found))
            if _NEAR_ENOUGH * limit < found <= limit or len(tried) == tries:
                break
            passed, failed = (budget, failed) if found <= limit else (passed, min(budget, spent))
            budget = spent * (1 + _NEAR_ENOUGH) / 2 * limit / found if found else math.inf
            if not passed < budget < failed:
                budget = 1.5 * passed if math.isinf(failed) else (passed + failed) / 2
        return min(tried, key=lambda pair: (max(pair[1], limit), cost_of(pair[0])))[0]

    def descend(self, mix: Mix, limit: float, bound: Callable[[Mix], float], spare: Callable[[], int]) -> Mix:
        """Tries the harmless groups that are left within the whole mix, and the parts of any that fails.

        A fused kernel may be coarser than its nodes, and then stops `fit` early at a group that was harmless alone.
        """
        best = mix if bound(mix) <= limit else self._in_float
        waiting = [group for group in self.groups if group.kl < _HARMLESS * limit]
        while waiting and spare() > 0:
            waiting.remove(group := min(waiting, key=lambda each: cost_of(each.lowered_in(best))))
            if cost_of(lowered := group.lowered_in(best)) >= (1 - _WORTH_TRYING) * cost_of(best):
                break
            if not is_short_of_float(lowered) or bound(lowered) <= limit:
                best = lowered
            else:
                self.only_together |= {(tensor, group.level) for tensor in group.tensors}
                waiting += group.parts(spare())
        return best if is_short_of_float(best) else mix
