"""A model's quantised tensors, the precisions to which each can be raised, and what that costs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from onnxce.diagnosis.tensors import CutPoint
from onnxce.errors import InputError, brief
from onnxce.findings import note
from onnxce.graph.builder import is_any, is_standard, operand, opset_of
from onnxce.graph.model_files import weight_bytes
from onnxce.repairing.mixed.originals import FloatWeight, Originals
from onnxce.repairing.mixed.patterns import (
    DQ,
    DYNAMIC,
    IN_BLOCKS,
    PER_AXIS_OPSET,
    WITH_BIAS,
    Grid,
    IntegerProduct,
    Q,
    bits_of,
    constant,
    paths_from,
    scales_of,
    users_of,
)

WIDEN, PER_CHANNEL, TO_8_BITS, TO_FLOAT = "widen_activation", "per_channel", "raise_weight", "to_float"
_SIZE_FIRST = 100  # A hundredth of the weights' bytes costs as much as doing all the work in 16 bits.
_SHORT_OF_FLOAT = 0.9  # Of the float model's cost.
_GRID_BITS = 40  # Of a scale and its zero point.


class Level(NamedTuple):
    """`rule` leads to it, at a `cost` from the tensor as it was made."""

    rule: str
    precision: str
    cost: float = 0.0
    scales: str = ""

    @property
    def form(self) -> str:
        return f"{self.precision} {self.scales}".strip()


@dataclass(eq=False)
class Tensor:
    """With those that only rearrange it on the same scale. `names` has them all, and `quantisers` their nodes.

    `kinds` say where it stands in the graph, coarsely and then finely. A weight has `integers`, their
    `dequantisers`, and an `original`.
    """

    role: str
    kinds: tuple[str, str]
    levels: list[Level]
    names: list[str] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)
    quantisers: list[str] = field(default_factory=list)
    dequantisers: list[str] = field(default_factory=list)
    integers: str = ""
    original: FloatWeight | None = None

    @property
    def top(self) -> int:
        return len(self.levels) - 1


Mix = Mapping[Tensor, int]  # Each tensor's level.


def cost_of(mix: Mix) -> float:
    return sum(tensor.levels[level].cost for tensor, level in mix.items())


def is_short_of_float(mix: Mix) -> bool:
    return cost_of(mix) <= _SHORT_OF_FLOAT * cost_of({tensor: tensor.top for tensor in mix})


class Tensors:
    """`activations` has the bits of each quantiser, by its name."""

    def __init__(self, model: ir.Model, baseline: ir.Model) -> None:
        self._model, self._owners, self._bytes = model, dict[ir.Value, Tensor](), weight_bytes(model)
        originals = Originals(baseline, model)
        for value in dict.fromkeys(value for node in model.graph for value in node.inputs if value):
            if readers := _weight_readers(value):
                owned = value, *(node.outputs[0] for node in readers)
                self._owners |= dict.fromkeys(owned, self._weight(value, readers, originals))
        self.large = [tensor for tensor in dict.fromkeys(self._owners.values()) if tensor.role == "weights"]
        self._require_originals()
        self.activations: dict[str, int] = {}
        for node in filter(_can_be_bypassed, model.graph):
            self._add_quantiser(node)
        if stay := [node.name for node in model.graph if is_any(node, Q) and node.outputs[0] not in self._owners]:
            note(
                "stays_quantised",
                f"a quantiser whose integers are an output or an operand stays: {brief(stay)}",
            )
        self.raisable = [tensor for tensor in dict.fromkeys(self._owners.values()) if tensor.top]
        if not self._owners:
            found = "the model has no QDQ pairs, dynamic quantisation or MatMulNBits in its main graph"
            remedy = (
                "give the quantiser's own output, not optimised or in QOperator form, and its original as --baseline"
            )
            raise InputError(f"{found}, so there is nothing to raise; {remedy}")
        self._add_work()

    def _weight(self, value: ir.Value, readers: Sequence[ir.Node], originals: Originals) -> Tensor:
        reader = max(readers, key=lambda node: node.op_type == "MatMulNBits")
        stored, original = ir.convenience.get_const_tensor(value), originals.of(value, reader)
        assert stored is not None
        bits = reader.attributes.get_int("bits", 4) if reader.op_type in IN_BLOCKS else stored.dtype.bitwidth
        shape, users = original.shape if original else stored.shape.numpy(), list(users_of(value))
        is_matrix = sum(size > 1 for size in shape) > 1
        role = "weights" if is_matrix else "small weights" if bits < 32 else "biases"
        has_one_scale = is_matrix and (scales := scales_of(reader)) is not None and scales.size == 1
        levels = [Level("", f"{bits} bits", scales="with one scale" if has_one_scale else "")]
        if original is not None:
            per_bit = _SIZE_FIRST * original.tensor.size / 8 / self._bytes
            has_channels = opset_of(self._model) >= PER_AXIS_OPSET and reader.op_type != "ConvInteger"
            if is_matrix and bits < 8 and (has_channels or all(each.op_type == "MatMulNBits" for each in readers)):
                levels.append(Level(TO_8_BITS, "8 bits", (8 - bits) * per_bit))
            elif bits == 8 and has_one_scale and has_channels:
                levels.append(Level(PER_CHANNEL, "8 bits", _GRID_BITS * per_bit / max(*shape, 8), "per channel"))
            levels.append(Level(TO_FLOAT, "float", max(8 * original.dtype.itemsize - bits, 0) * per_bit))
        kind, name = f"{role} of {_operators(users)}", (original and original.tensor.name) or value.name
        tensor = Tensor(role, (kind, f"{kind} {shape}"), levels, [str(name)], [str(node.name) for node in users])
        tensor.dequantisers = [str(node.name) for node in readers if not IntegerProduct.of(node)]
        tensor.integers, tensor.original = str(value.name), original
        return tensor

    def _require_originals(self) -> None:
        if lost := [tensor.names[0] for tensor in self.large if tensor.original is None]:
            found = f"{len(lost)} of {len(self.large)} large weights are not in the baseline, such as {lost[0]!r}"
            remedy = "give the very model that was quantised, after any preprocessing"
            if len(lost) == len(self.large):
                raise InputError(f"{found}; {remedy}")
            note("not_in_baseline", f"{found}, so they stay as they are; {remedy}")

    def _add_quantiser(self, node: ir.Node) -> None:
        """Where a node's result has the very grid of an operand, raising only one of them would gain nothing."""
        value, grid = operand(node), Grid.of(node)
        maker, bits, is_weight = value.producer(), bits_of(node), constant(value) is not None
        same = (each for each in (maker.inputs if maker else ()) if each and grid and Grid.of(each.producer()) == grid)
        if (tensor := next(filter(None, map(self._owners.get, same)), None)) is None:
            users = list(users_of(value))
            role, wider = "activations", [Level(WIDEN, "16 bits")] if grid and bits < 16 else []
            kind = f"outputs of {_making(maker)}" if maker and node.op_type == Q else f"inputs of {_operators(users)}"
            if is_weight:
                role, wider, kind = "weights stored in float", [], f"weights of {_operators(users)}"
            shapes = sorted({each.kinds[1] for each in self._weights_of([maker, *users] if maker else users)})
            levels = [Level("", f"{bits} bits"), *wider, Level(TO_FLOAT, "float")]
            tensor = Tensor(role, (kind, f"{kind} into {_operators(users)} {shapes}"), levels)
        self.activations |= {} if is_weight else {str(node.name): bits}
        tensor.quantisers.append(str(node.name))
        # At an input or an output of the graph, one side of the pair has a suffix.
        tensor.names.append(min(CutPoint(node.outputs[0]).names[:2], key=len) if grid else str(value.name))
        tensor.nodes += [str(maker.name)] if maker else []
        owned = node.outputs[0], *(each.outputs[0] for each in node.outputs[0].consumers() if is_any(each, DQ))
        self._owners |= dict.fromkeys(owned, tensor)

    def _weights_of(self, nodes: Iterable[ir.Node]) -> set[Tensor]:
        owners = (self._owners.get(value) for node in nodes for value in node.inputs if value)
        return {tensor for tensor in owners if tensor is not None and tensor.role == "weights"}

    def _add_work(self) -> None:
        """Half of the work goes by the number of activations, and half by the weights that they are multiplied by."""
        sizes = {tensor: tensor.original.tensor.size if tensor.original else 0 for tensor in self.large}
        count, elements = len(self.activations) or len(self.raisable), sum(sizes.values()) or 1
        work = {tensor: max(len(tensor.quantisers), 0.1) / count for tensor in self.raisable}
        for value, tensor in self._owners.items():
            if tensor.role == "activations":
                work[tensor] += sum(sizes[each] for each in self._weights_of(value.consumers())) / elements
        for tensor, share in work.items():
            tensor.levels = [each._replace(cost=each.cost + at * share / 2) for at, each in enumerate(tensor.levels)]

    def with_neighbours(self, mix: Mix) -> dict[Tensor, int]:
        """ONNX Runtime would quantise a float weight again between quantisers, and a bias has its operands' scales."""
        raised = dict(mix)

        def owners(values: Iterable[ir.Value | None]) -> list[Tensor]:
            return [tensor for value in values if value and (tensor := self._owners.get(value)) and tensor in mix]

        for node in (node for node in self._model.graph if is_standard(node, *WITH_BIAS)):
            if any(raised[weight] == weight.top for weight in owners(node.inputs[1:2])):
                results = owners(each.outputs[0] for each in node.outputs[0].consumers() if is_any(each, Q))
                raised |= {tensor: tensor.top for tensor in results}
            if any(raised[each] for each in owners(node.inputs[:2])):
                raised |= {bias: bias.top for bias in owners(node.inputs[2:])}
        return raised


def _weight_readers(value: ir.Value) -> list[ir.Node]:
    """None, unless it is a constant that each of them takes as a quantised weight."""
    readers = []
    for *steps, node in paths_from(value) if ir.convenience.get_const_tensor(value) is not None else ():
        integers = steps[-1].outputs[0] if steps else value
        if scales_of(node) is None or node.inputs[node.op_type not in (DQ, "GatherBlockQuantized")] is not integers:
            return []
        readers.append(node)
    return readers


def _can_be_bypassed(node: ir.Node) -> bool:
    """An output that is integers stays so."""
    if not is_any(node, Q, DYNAMIC) or node.outputs[0].is_graph_output():
        return False
    return all(is_any(user, DQ) or IntegerProduct.of(user) for user in node.outputs[0].consumers())


def _operators(nodes: Iterable[ir.Node]) -> str:
    names = {node.op_type.removesuffix("Integer").removesuffix("NBits").partition("BlockQ")[0] for node in nodes}
    return " and ".join(sorted(names)) or "the output"


def _making(node: ir.Node) -> str:
    """Adding a bias is another matter than adding to the residual stream."""
    sources = (each.producer() for each in node.inputs if each)
    has_constant = any(is_any(source, DQ) and constant(source.inputs[0]) is not None for source in sources)
    return node.op_type + " with a constant" * (has_constant and node.op_type in ("Add", "Mul", "MatMul"))
