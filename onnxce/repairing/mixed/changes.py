"""What a mix raises and why, as a result records it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from onnxce.repairing.mixed.search import Search, grouped
from onnxce.repairing.mixed.tensors import Mix, Tensor, Tensors

_WITH_NEIGHBOUR = "a raised tensor beside it needs that"
_ONLY_TOGETHER = "the cheaper form is harmless alone, but puts the whole mix over the limit"
_REFUSED = "the device refuses the cheaper form, or gets it wrong"


def changes_of(chosen: Mix, mix: Mix, refused: Sequence[Tensor], search: Search) -> list[dict[str, Any]]:
    """One for each kind of tensor, with the worst first. The search has `chosen` less than the `mix` may have."""
    cheaper = {
        tensor: group for group in search.groups for tensor in group.tensors if group.level == chosen[tensor] - 1
    }

    def why(tensor: Tensor) -> str:
        if mix[tensor] > chosen[tensor]:
            return _REFUSED if tensor in refused else _WITH_NEIGHBOUR
        return _ONLY_TOGETHER if (tensor, mix[tensor] - 1) in search.only_together else ""

    def kind(tensor: Tensor) -> str:
        alike = [tensor] if why(tensor) else cheaper[tensor].tensors
        return tensor.kinds[0] if len({each.kinds[0] for each in alike}) == 1 else tensor.role

    changes: list[dict[str, Any]] = []
    raised = (tensor for tensor in mix if mix[tensor])
    for tensors in grouped(raised, lambda each: (kind(each), each.levels[mix[each]].rule, why(each))):
        first = tensors[0]
        made, lower, level = (first.levels[each] for each in (0, mix[first] - 1, mix[first]))
        kl = None if why(first) else sum({id(cheaper[each]): cheaper[each].kl for each in tensors}.values())
        changes.append(
            {
                "rule": level.rule,
                "tensors": [name for tensor in tensors for name in tensor.names],
                "nodes": list(dict.fromkeys(node for tensor in tensors for node in tensor.nodes)),
                "exact": False,
                "does": f"{kind(first)}: {made.form} to {level.form}",
                "cause": why(first) or f"in {lower.form}, these alone add a KL of {kl:.2g}",
                "kl": kl,
            }
        )
    return sorted(changes, key=lambda change: -(change["kl"] or 0))


def precisions_of(tensors: Tensors, mix: Mix) -> dict[str, dict[str, int]]:
    """How many activations and large weights there are of each precision."""
    activations = {name: f"{bits} bits" for name, bits in tensors.activations.items()}
    for tensor in (tensor for tensor in mix if mix[tensor]):
        precision = tensor.levels[mix[tensor]].precision if tensor.role == "activations" else "float"
        activations |= dict.fromkeys(activations.keys() & tensor.quantisers, precision)
    weights = (tensor.levels[mix.get(tensor, 0)].precision for tensor in tensors.large)
    return {"activations": dict(Counter(activations.values())), "weights": dict(Counter(weights))}
