"""The search for the cheapest mix within a limit of KL.

Faults hide one another, so each group of tensors is measured with all others in float. Taken as a sum, those figures
rank the groups by KL for the cost that they save. Whole mixes are then measured, to find how far down that order to go.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from onnxce.repairing.mixed.tensors import Mix, Tensor, cost_of, is_short_of_float

_AIM = 0.6  # Of the limit. The rest is the margin for unseen data.
_NEAR_ENOUGH = 0.85
_LEAST_GAIN = 0.01  # Of the mix's cost.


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

    def parts(self, most: int) -> list[list[Tensor]]:
        """By their kinds, or else the earlier and the later layers."""
        for depth in range(2):
            if 1 < len(parts := grouped(self.tensors, lambda each: each.kinds[depth])) <= most:  # noqa: B023
                return parts
        half = len(self.tensors) // 2
        return [list(self.tensors[:half]), list(self.tensors[half:])] if half and most > 1 else []


def grouped(tensors: Iterable[Tensor], key: Callable[[Tensor], Hashable]) -> list[list[Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[key(tensor)].append(tensor)
    return list(groups.values())


class Search:
    """`alone` measures a group's mix. `spare` says how many more groups may be measured."""

    def __init__(self, tensors: Sequence[Tensor], alone: Callable[[Mix], float], spare: Callable[[], int]) -> None:
        self.groups: list[Group] = []
        self._tensors, self._alone, self._spare = tensors, alone, spare
        self._in_float = {tensor: tensor.top for tensor in tensors}

    def survey(self, limit: float) -> None:
        """Split the groups wherever that may save most."""
        for alike in grouped(self._tensors, lambda each: (each.role, *(level.precision for level in each.levels))):
            self.groups += [self._measured(alike, level) for level in range(alike[0].top)]
        while (group := self._worth_splitting(_AIM * limit)) is not None:
            parts = group.parts(self._spare())
            self.groups.remove(group)
            self.groups += [self._measured(part, group.level) for part in parts]

    def _measured(self, tensors: Sequence[Tensor], level: int) -> Group:
        return Group(tensors, level, self._alone(self._in_float | dict.fromkeys(tensors, level)))

    def _worth_splitting(self, budget: float) -> Group | None:
        mix, _, left = self._mix(budget)
        price = left[0].price if left else max(group.price for group in self.groups)

        def gain(group: Group) -> float:
            """For each evaluation. Layers differ less than kinds do, so they only pay near the price at the margin."""
            if not (parts := group.parts(self._spare())) or not group.kl:
                return 0
            ratio = group.price / price if math.isfinite(group.price) and price else 1
            are_layers = len({each.kinds for each in group.tensors}) == 1
            return (
                group.saving
                * min(ratio, 1)
                * (min(ratio, 1 / ratio) ** 0.5 if are_layers and ratio else 1)
                / len(parts)
            )

        best = max(self.groups, key=gain)
        return best if gain(best) > _LEAST_GAIN * cost_of(mix) / 2 else None

    def _mix(self, budget: float) -> tuple[Mix, float, list[Group]]:
        """With the KL that its groups sum to, and the groups that did not fit. It is never the float model."""
        mix, spent, left = dict(self._in_float), 0.0, []
        for group in sorted(self.groups, key=lambda each: each.price):
            if spent + group.kl <= budget or not is_short_of_float(mix):
                mix |= {tensor: min(mix[tensor], group.level) for tensor in group.tensors}
                spent += group.kl
            else:
                left.append(group)
        return mix, spent, left

    def fit(self, limit: float, bound: Callable[[Mix], float], tries: int) -> Mix:
        """The cheapest mix whose `bound` is within the limit, or else that of the lowest bound."""
        bounds: dict[tuple[int, ...], float] = {}
        low, high, budget = 0.0, math.inf, _AIM * limit
        for _ in range(4 * tries):
            has_none = min(bounds.values(), default=math.inf) > limit
            mix, spent, _ = self._mix(0 if has_none and len(bounds) == tries - 1 else budget)
            if (key := tuple(mix.values())) not in bounds:
                bounds[key] = bound(mix)
            if _NEAR_ENOUGH * limit < bounds[key] <= limit or len(bounds) == tries:
                break
            low, high = (budget, high) if bounds[key] <= limit else (low, min(budget, spent))
            guess = spent * (1 + _NEAR_ENOUGH) / 2 * limit / bounds[key] if bounds[key] else math.inf
            budget = guess if low < guess < high else 1.5 * low if math.isinf(high) else (low + high) / 2
        mixes = {key: dict(zip(self._tensors, key, strict=True)) for key in bounds}
        return mixes[min(bounds, key=lambda key: (max(bounds[key], limit), cost_of(mixes[key])))]
