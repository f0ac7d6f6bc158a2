"""Sets of nodes that belong together: those around values that lack room, and the twins of a set in other layers."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator

import onnx_ir as ir

from onnxce.graph.cutting import operands
from onnxce.repairing.draft import Draft
from onnxce.rewrites.ranges import lacks_room

_FOLLOWERS, _HEAVY = 3, ("Conv", "Gemm", "MatMul")


def joined(draft: Draft, nodes: Iterable[ir.Node], by: Callable[[ir.Value], bool]) -> list[ir.Node]:
    """These, and all that they reach through the tensors for which `by` holds."""
    found = list(dict.fromkeys(nodes))
    seen = set(found)
    for node in found:
        for value in filter(by, (*operands(node), *(each for each in node.outputs if each.name))):
            maker = None if draft.is_constant(value) else value.producer()
            further = [each for each in (maker, *draft.users[value]) if each is not None and each not in seen]
            found += further
            seen.update(further)
    return found


def region(draft: Draft, nodes: Iterable[ir.Node]) -> list[ir.Node]:
    """With the nodes up to where values fit float16 again."""
    return joined(draft, nodes, lambda value: lacks_room(draft, value) or draft.has_mask(value))


def with_followers(draft: Draft, nodes: Iterable[ir.Node]) -> list[ir.Node]:
    """With the next few, which a compiler may fuse with them. A norm that it fuses does not overflow."""
    found = dict.fromkeys(nodes)
    for _ in range(_FOLLOWERS):
        users = [user for node in found for value in node.outputs for user in draft.users.get(value, ())]
        found |= dict.fromkeys(user for user in users if user.op_type not in _HEAVY)
    return list(found)


def points_after(draft: Draft, nodes: Iterable[ir.Node]) -> set[ir.Value]:
    """The first tensors at which the graph can be cut after these nodes."""
    values = [value for node in nodes for value in node.outputs if value.name]
    seen = set(values)
    for value in (value for value in values if value not in draft.points):
        further = {each for user in draft.users[value] for each in user.outputs if each.name} - seen
        values += further
        seen |= further
    return draft.points & seen


def kind(node: ir.Node) -> Hashable:
    """All that a compiler sees of a node, but for names and the values of its weights."""
    tensors = ((str(each.type), str(each.shape)) if each else None for each in (*node.inputs, *node.outputs))
    attributes = sorted((name, str(each.value)) for name, each in node.attributes.items())
    return node.op_identifier(), tuple(attributes), tuple(tensors)


def twins(draft: Draft, nodes: Collection[ir.Node]) -> Iterator[list[ir.Node]]:
    """Each set of nodes of the same kinds, connected in the same way. These themselves are among them."""
    nodes = {node for node in nodes if not draft.is_constant(node.outputs[0])} or set(nodes)
    kinds = {node: kind(node) for node in draft.model.graph}
    last = next(node for node in reversed(draft.model.graph) if node in nodes)
    for start in (node for node, its in kinds.items() if its == kinds[last]):
        pairs, twin_of = [(last, start)], {last: start}
        for ours, theirs in pairs:
            for neighbour, others in _neighbours(draft, ours, theirs):
                if neighbour in nodes and neighbour not in twin_of:
                    alike = (each for each in others if kinds.get(each) == kinds[neighbour])
                    if (twin := next((each for each in alike if each not in twin_of.values()), None)) is not None:
                        twin_of[neighbour] = twin
                        pairs.append((neighbour, twin))
        if len(twin_of) == len(nodes):
            yield list(twin_of.values())


def _neighbours(draft: Draft, ours: ir.Node, theirs: ir.Node) -> Iterator[tuple[ir.Node, list[ir.Node]]]:
    """Each neighbour of one node, with those of another that are in its place."""
    for value, other in zip(ours.inputs, theirs.inputs, strict=True):
        if value and other and (maker := value.producer()) and (twin := other.producer()):
            yield maker, [twin]
    for value, other in zip(ours.outputs, theirs.outputs, strict=True):
        yield from ((user, draft.users.get(other, [])) for user in draft.users.get(value, ()))
