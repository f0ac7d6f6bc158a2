"""What a mix raises and why, as a result records it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from onnxce.repairing.mixed.search import Group, grouped
from onnxce.repairing.mixed.tensors import WIDEN, Mix, Tensor, Tensors

_WITH_NEIGHBOUR = "a raised tensor beside it needs that"
_REFUSED = "the device refuses the cheaper form"


def changes_of(chosen: Mix, mix: Mix, refused: Sequence[Tensor], groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
    """One for each kind of tensor, with the worst first. The search has `chosen` less than the `mix` may have."""
    cheaper = {tensor: group for group in groups for tensor in group.tensors if group.level == chosen[tensor] - 1}

    def why(tensor: Tensor) -> str:
        return _REFUSED if tensor in refused else _WITH_NEIGHBOUR if mix[tensor] > chosen[tensor] else ""

    def kind(tensor: Tensor) -> str:
        alike = [tensor] if why(tensor) else cheaper[tensor].tensors
        return tensor.kinds[0] if len({each.kinds[0] for each in alike}) == 1 else tensor.role

    changes = []
    raised = (tensor for tensor in mix if mix[tensor])
    for tensors in grouped(raised, lambda each: (kind(each), each.levels[mix[each]].rule, why(each))):
        first, names = tensors[0], [name for tensor in tensors for name in tensor.names]
        measured = {id(cheaper[tensor]): cheaper[tensor].kl for tensor in tensors if not why(tensor)}
        lower, level, kl = first.levels[mix[first] - 1], first.levels[mix[first]], sum(measured.values())
        cause = why(first) or f"in {lower.precision}, these alone add a KL of {kl:.2g}"
        change = {"rule": level.rule, "tensors": names, "exact": False, "kl": kl if measured else None, "cause": cause}
        nodes = list(dict.fromkeys(node for tensor in tensors for node in tensor.nodes))
        changes.append(
            change | {"nodes": nodes, "does": f"{kind(first)}: {first.levels[0].precision} to {level.precision}"}
        )
    yield from sorted(changes, key=lambda change: -(change["kl"] or 0))


def precisions_of(tensors: Tensors, mix: Mix) -> dict[str, dict[str, int]]:
    """How many activations and large weights there are of each precision."""
    activations = {name: f"{bits} bits" for name, bits in tensors.activations.items()}
    for tensor in (tensor for tensor in mix if mix[tensor]):
        activations |= dict.fromkeys(
            tensor.quantisers, "16 bits" if tensor.levels[mix[tensor]].rule == WIDEN else "float"
        )
    levels = (tensor.levels[mix.get(tensor, 0)] for tensor in tensors.all if tensor.role == "weights")
    weights = (" ".join(level.precision.split()[:2]) for level in levels)
    return {"activations": dict(Counter(activations.values())), "weights": dict(Counter(weights))}
