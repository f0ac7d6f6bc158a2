"""A model's quantised tensors, the precisions to which each can be raised, and what that costs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from onnxce.diagnosis.tensors import CutPoint
from onnxce.errors import InputError
from onnxce.findings import note
from onnxce.graph.builder import is_standard, operand
from onnxce.graph.model_files import weights_of
from onnxce.repairing.mixed.originals import FloatWeight, Originals
from onnxce.repairing.mixed.patterns import (
    DQ,
    DYNAMIC,
    IN_BLOCKS,
    WITH_BIAS,
    Grid,
    IntegerProduct,
    Q,
    constant,
    is_any,
    optional,
    paths_from,
    users_of,
)

WIDEN, PER_CHANNEL, TO_8_BITS, TO_FLOAT = "widen_activation", "per_channel", "raise_weight", "to_float"
_SIZE_FIRST = 100  # A hundredth of the file costs as much as doing all the work in 16 bits.


class Level(NamedTuple):
    """`rule` leads to it, at a `cost` from the tensor as it was made."""

    rule: str
    precision: str
    cost: float = 0.0


@dataclass(eq=False)
class Tensor:
    """With those that only rearrange it on the same scale. `names` has them all, and `quantisers` their nodes.

    `kinds` say where it stands in the graph, coarsely and then finely. A weight has `integers` and an `original`.
    """

    role: str
    kinds: tuple[str, str]
    names: list[str]
    nodes: list[str]
    levels: list[Level] = field(default_factory=list)
    quantisers: list[str] = field(default_factory=list)
    integers: str = ""
    original: FloatWeight | None = None

    @property
    def top(self) -> int:
        return len(self.levels) - 1


Mix = Mapping[Tensor, int]  # Each tensor's level.


def cost_of(mix: Mix) -> float:
    return sum(tensor.levels[level].cost for tensor, level in mix.items())


class Tensors:
    """`raisable` are in the graph's order. `activations` has the bits of each quantiser, by its name."""

    def __init__(self, model: ir.Model, baseline: ir.Model) -> None:
        self._graph, self._owners = model.graph, dict[ir.Value, Tensor]()
        self._weights = {value: paths for value in _constants(model.graph) if (paths := _weight_paths(value))}
        quantisers = list(filter(_can_be_bypassed, model.graph))
        self.activations = {str(node.name): _bits(node) for node in quantisers}
        if not self._weights and not quantisers:
            found = "the model has no QDQ pairs, dynamic quantisation or MatMulNBits in its main graph"
            raise InputError(
                f"{found}, so there is nothing to raise; give the quantised model, and the float one as --baseline"
            )
        self._bytes = weight_bytes(model)
        self._elements = sum(map(_size, self._weights)) or 1
        self._count = len(quantisers) or len(self._weights)
        originals = Originals(baseline, model)
        for value, paths in self._weights.items():
            self._owners |= dict.fromkeys(
                (value, *(path[-1].outputs[0] for path in paths)), self._weight(value, originals)
            )
        self._require_originals()
        for node in quantisers:
            self._add_quantiser(node)
        self.all = list(dict.fromkeys(self._owners.values()))
        for tensor in self.all:
            self._add_work(tensor)
        self.raisable = [tensor for tensor in self.all if tensor.top]

    def _weight(self, value: ir.Value, originals: Originals) -> Tensor:
        readers = [path[-1] for path in self._weights[value]]
        first = max(readers, key=lambda node: node.op_type == "MatMulNBits")
        stored, original = ir.convenience.get_const_tensor(value), originals.of(value, first)
        assert stored is not None
        bits = first.attributes.get_int("bits", 4) if first.op_type in IN_BLOCKS else stored.dtype.bitwidth
        product = IntegerProduct.of(first)
        has_one_scale = first.op_type not in IN_BLOCKS and _size(operand(product.scales if product else first, 1)) == 1
        shape = original.shape if original else stored.shape.numpy()
        is_matrix = sum(size > 1 for size in shape) > 1
        users = list(users_of(value))
        role = "weights" if is_matrix else "small weights" if bits < 32 else "biases"
        kind = f"{role} of {_operators(users)}"
        kinds = kind, f"{kind}, {' x '.join(map(str, shape)) or 'scalars'}"
        name = str(original.tensor.name if original and original.tensor.name else value.name)
        tensor = Tensor(role, kinds, [name], [str(each.name) for each in users])
        tensor.integers, tensor.original = str(value.name), original
        tensor.levels = [Level("", f"{bits} bits" + " with one scale" * (is_matrix and has_one_scale))]
        if original is not None:
            per_bit = _SIZE_FIRST * original.tensor.size / 8 / self._bytes
            if is_matrix and bits < 8:
                tensor.levels.append(Level(TO_8_BITS, "8 bits", (8 - bits) * per_bit))
            elif is_matrix and bits == 8 and has_one_scale and first.op_type != "ConvInteger":
                tensor.levels.append(Level(PER_CHANNEL, "8 bits per channel", 40 * per_bit / min(shape)))
            tensor.levels.append(Level(TO_FLOAT, "float", max(8 * original.dtype.itemsize - bits, 0) * per_bit))
        return tensor

    def _require_originals(self) -> None:
        large = [tensor for value in self._weights if (tensor := self._owners[value]).role == "weights"]
        lost = [tensor.names[0] for tensor in large if tensor.original is None]
        found = f"{len(lost)} of the model's {len(large)} large weights are not in the baseline, such as {lost[:1]}"
        remedy = "give the very model that was quantised, after any preprocessing"
        if lost and len(lost) == len(large):
            raise InputError(f"{found}; {remedy}")
        if lost:
            note("not_in_baseline", f"{found}, so they stay as they are; {remedy}")

    def _add_quantiser(self, node: ir.Node) -> None:
        """Where a node's result has the very grid of an operand, raising only one of them would gain nothing."""
        value, grid = operand(node), Grid.of(node)
        maker = value.producer()
        same = (each for each in (maker.inputs if maker else ()) if each and grid and Grid.of(each.producer()) == grid)
        tensor = next(filter(None, map(self._owners.get, same)), None)
        if tensor is None:
            users = _operators(users_of(value))
            kind = f"inputs of {users}" if node.op_type == DYNAMIC or maker is None else f"outputs of {_making(maker)}"
            shapes = [each.kinds[1].rpartition(", ")[2] for each in self._weights_of([maker, *users_of(value)])]
            finely = f"{kind}{f' into {users}' * kind.startswith('out')}{f' ({shapes[0]})' if shapes else ''}"
            tensor = Tensor("activations", (kind, finely), [], [], [Level("", f"{_bits(node)} bits")])
            tensor.levels += [Level(WIDEN, "16 bits")] * (grid is not None and _bits(node) == 8) + [
                Level(TO_FLOAT, "float")
            ]
        tensor.quantisers.append(str(node.name))
        tensor.names.append(min(CutPoint(node.outputs[0]).names[:2], key=len) if grid else str(value.name))
        tensor.nodes += [str(maker.name)] if maker else []
        self._owners |= dict.fromkeys(
            (node.outputs[0], *(each.outputs[0] for each in node.outputs[0].consumers())), tensor
        )

    def _weights_of(self, nodes: Iterable[ir.Node | None]) -> list[Tensor]:
        owners = (self._owners.get(value) for node in nodes if node for value in node.inputs if value)
        return [tensor for tensor in owners if tensor is not None and tensor.role == "weights"]

    def _add_work(self, tensor: Tensor) -> None:
        """Its share of the activations, and of the weights that it is multiplied by. Float counts twice."""
        work = max(len(tensor.quantisers), 0.1) / self._count
        if tensor.role == "activations":
            users = [user for value, owner in self._owners.items() if owner is tensor for user in value.consumers()]
            weights = dict.fromkeys(each.original for each in self._weights_of(users) if each.original)
            work += sum(each.tensor.size for each in weights) / self._elements
        tensor.levels = [
            level._replace(cost=level.cost + place * work / 2) for place, level in enumerate(tensor.levels)
        ]

    def with_neighbours(self, mix: Mix) -> dict[Tensor, int]:
        """ONNX Runtime would quantise a float weight again between quantisers, and a bias has its operands' scales."""
        raised = defaultdict(int, mix)
        for node in self._graph:
            source, weight, bias = (self._owners.get(each) if (each := optional(node, at)) else None for at in range(3))
            result = next(
                (self._owners.get(each.outputs[0]) for each in node.outputs[0].consumers() if is_any(each, Q)), None
            )
            if is_standard(node, *WITH_BIAS) and weight in mix and result in mix and raised[weight] == weight.top:
                raised[result] = result.top
            if is_standard(node, *WITH_BIAS) and bias in mix and any(raised[each] for each in (source, weight) if each):
                raised[bias] = bias.top
        return {tensor: raised[tensor] for tensor in mix}


def weight_bytes(model: ir.Model) -> int:
    return sum(each.nbytes for each in weights_of(model))


def _constants(graph: ir.Graph) -> Iterator[ir.Value]:
    """In the order of their first use."""
    values = dict.fromkeys(value for node in graph for value in node.inputs if value)
    return (value for value in values if ir.convenience.get_const_tensor(value) is not None)


def _size(value: ir.Value) -> int:
    return 0 if (tensor := ir.convenience.get_const_tensor(value)) is None else tensor.size


def _bits(quantiser: ir.Node) -> int:
    return 8 * grid.integer.itemsize if (grid := Grid.of(quantiser)) else 8


def _weight_paths(value: ir.Value) -> list[list[ir.Node]]:
    """None, unless every node that reads the constant takes it as a quantised weight."""
    paths = list(paths_from(value))
    for path in paths:
        *steps, node = path
        product, integers = IntegerProduct.of(node), steps[-1].outputs[0] if steps else value
        place = 1 if product or node.op_type == "MatMulNBits" else 0
        scales = optional(product.scales if product else node, 2 if node.op_type in IN_BLOCKS else 1)
        is_reader = product or is_any(node, DQ, *IN_BLOCKS) and not node.attributes.get_int("gather_axis", 0)
        if not is_reader or node.inputs[place] is not integers or constant(scales) is None:
            return []
    return paths


def _can_be_bypassed(node: ir.Node) -> bool:
    """An input or output that is integers stays so."""
    if not (is_any(node, DYNAMIC) or (is_any(node, Q) and Grid.of(node))) or node.outputs[0].is_graph_output():
        return False
    return all(is_any(user, DQ) or IntegerProduct.of(user) for user in node.outputs[0].consumers())


def _operators(nodes: Iterable[ir.Node]) -> str:
    names = (
        node.op_type.removesuffix("Integer").removesuffix("NBits").removesuffix("BlockQuantized") for node in nodes
    )
    return " and ".join(sorted(set(names))) or "the output"


def _making(node: ir.Node) -> str:
    """Adding a bias is another matter than adding to the residual stream."""
    sources = (each.producer() for each in node.inputs if each)
    has_constant = any(is_any(source, DQ) and constant(source.inputs[0]) is not None for source in sources)
    return node.op_type + " with a constant" * (has_constant and node.op_type in ("Add", "Mul", "MatMul"))
