"""Making the model that a mix stands for."""

from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxce.diagnosis.tensors import CutPoint
from onnxce.dtypes import Array
from onnxce.files import writing_temporary
from onnxce.graph.builder import Builder, is_standard, operand, opset_of
from onnxce.graph.host import drop_unused
from onnxce.repairing.mixed.originals import FloatWeight
from onnxce.repairing.mixed.patterns import (
    DQ,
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
from onnxce.repairing.mixed.tensors import TO_FLOAT, WIDEN, Mix, Tensor
from onnxce.runtime.quantisers import in_blocks, per_channel

_MICROSOFT = "com.microsoft"
_PER_AXIS_OPSET, _16_BIT_OPSET = 13, 21
_KEPT_IN_MEMORY = 2**16


class WeightStore:
    """Raised weights are made once, and stay on disk."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._made = folder, dict[Hashable, list[ir.TensorProtocol]]()

    def get(self, key: Hashable, make: Callable[[], Sequence[Array]]) -> list[ir.TensorProtocol]:
        if key not in self._made:
            self._made[key] = [self._stored(each, f"{len(self._made)}-{at}.bin") for at, each in enumerate(make())]
        return self._made[key]

    def _stored(self, array: Array, name: str) -> ir.TensorProtocol:
        tensor = ir.Tensor(np.array(array, order="C"))
        if array.nbytes <= _KEPT_IN_MEMORY:
            return tensor
        with writing_temporary("a weight"):
            (self._folder / name).write_bytes(tensor.tobytes())
        return ir.ExternalTensor(
            name, 0, array.nbytes, tensor.dtype, shape=tensor.shape, name=name, base_dir=self._folder
        )


class Edited:
    """A copy of the model, with the tensors of a mix raised. `made` says for which tensor each new node is."""

    def __init__(self, model: ir.Model, mix: Mix, baseline: ir.Model, store: WeightStore, is_for_device: bool) -> None:
        self.model = model = model.clone()
        self.made: dict[str | None, Tensor] = {}
        self._store, self._is_for_device, self._op = store, is_for_device, Builder(model.graph, opset_of(model))
        self._in_baseline = {value.name: node for node in baseline.graph for value in node.outputs}
        nodes = {node.name: node for node in model.graph}
        values = {value.name: value for node in model.graph for value in node.inputs if value}
        for self._tensor, level in ((tensor, level) for tensor, level in mix.items() if level):
            rule = self._tensor.levels[level].rule
            if self._tensor.original is not None:
                self._raise_weight(values[self._tensor.integers], self._tensor.original, rule == TO_FLOAT)
            for name in self._tensor.quantisers:
                (self._widen if rule == WIDEN else self._bypass)(nodes[name])
        drop_unused(model)
        for node in list(model.graph):
            if is_standard(node, "Gather"):
                self._gather_first(node)
            elif is_for_device and is_standard(node, "MatMul", *WITH_BIAS):
                self._one_width(node)
        model.graph.sort()
        drop_unused(model)

    def _widen(self, quantiser: ir.Node) -> None:
        grid = Grid.of(quantiser)
        assert grid is not None
        quantiser.outputs[0].type = None
        numbers = [self._op.constant(each, each.dtype.name, f"{quantiser.name}/wide") for each in grid.widened().arrays]
        for node in quantiser, *quantiser.outputs[0].consumers():
            node.domain, self.made[node.name] = self._domain(_16_BIT_OPSET), self._tensor
            node.attributes.clear()
            for place, value in enumerate(numbers, 1):
                node.replace_input_with(place, value)

    def _bypass(self, quantiser: ir.Node) -> None:
        real = self._clipped(quantiser) if quantiser.name == self._tensor.quantisers[0] else operand(quantiser)
        for node in quantiser.outputs[0].consumers():
            self._spell_out(node)
        for node in quantiser.outputs[0].consumers():
            if is_any(node, DQ):
                self._replace(node.outputs[0], real)

    def _clipped(self, quantiser: ir.Node) -> ir.Value:
        """Its input, after any Relu or Clip that was dropped because the quantiser clips too."""
        value, grid = operand(quantiser), Grid.of(quantiser)
        if grid is None or is_standard(value.producer(), "Relu", "Clip") or value.producer() is None:
            return value
        original = next(filter(None, map(self._in_baseline.get, CutPoint(quantiser.outputs[0]).names)), None)
        if is_standard(original, "Clip") and all(constant(each) is not None for each in original.inputs[1:] if each):
            ends = [each and self._op.constant(constant(each), grid.real.name) for each in original.inputs[1:]]
            return self._add("Clip", [value, *ends], **original.attributes)
        is_relu = grid.ends[0] == 0 if original is None else is_standard(original, "Relu")
        return self._add("Relu", [value]) if is_relu else value

    def _spell_out(self, node: ir.Node) -> None:
        """A product of integers becomes one of their real values, whose DequantizeLinears can then be replaced."""
        if (product := IntegerProduct.of(node)) is not None and (
            product.result.uses() or product.result.is_graph_output()
        ):
            grids = ([node.inputs[at], product.scales.inputs[at], optional(node, at + 2)] for at in range(2))
            operands = [self._add(DQ, each, self._domain(_PER_AXIS_OPSET), axis=-1) for each in grids]
            self._replace(product.result, self._add(node.op_type.removesuffix("Integer"), operands, **node.attributes))

    def _raise_weight(self, integers: ir.Value, original: FloatWeight, is_float: bool) -> None:
        name, real = self._tensor.names[0], None
        for *steps, node in list(paths_from(integers)):
            if is_float or steps:
                self._spell_out(node)
        for *steps, node in list(paths_from(integers)):
            if node.op_type == "MatMulNBits":
                self._raise_blocks(node, original.transposed(), is_float)
            elif (product := IntegerProduct.of(node)) is None:
                if real is None and is_float:
                    real = self._float(original, name)
                elif real is None:
                    axis, inputs = self._per_channel(integers, original)
                    real = self._add(DQ, inputs, self._domain(_PER_AXIS_OPSET), axis=axis)
                value = real
                for step in steps if is_any(node, DQ) else ():
                    value = self._add(step.op_type, [value, *step.inputs[1:]], **step.attributes)
                self._replace(
                    node.outputs[0], value if is_any(node, DQ) else self._add("Gather", [real, node.inputs[1]])
                )
            elif not (is_float or steps):
                weight, scales, zero_points = self._per_channel(integers, original)[1]
                node.resize_inputs(4)
                for reader, place, value in (node, 1, weight), (product.scales, 1, scales), (node, 3, zero_points):
                    reader.replace_input_with(place, value)

    def _per_channel(self, integers: ir.Value, original: FloatWeight) -> tuple[int, list[ir.Value]]:
        """A table gets a range for each column. Integer kernels want a symmetric one for each output."""
        users = list(users_of(integers))
        axis = 0 if any(user.op_type == "Conv" or user.attributes.get_int("transB") for user in users) else -1
        is_table = any(user.op_type.startswith("Gather") for user in users)
        is_signed = self._is_for_device or is_table or integers.dtype != ir.DataType.UINT8
        tensors = self._store.get(
            (self._tensor, 8), lambda: per_channel(original.array(), axis, is_signed, not is_table)
        )
        return axis % len(original.shape), self._constants(tensors, f"{self._tensor.names[0]}_per_channel")

    def _raise_blocks(self, node: ir.Node, original: FloatWeight, is_float: bool) -> None:
        bias, name = optional(node, 5), self._tensor.names[0]
        if is_float:
            product = self._add("MatMul", [node.inputs[0], self._float(original, name)])
            self._replace(node.outputs[0], product if bias is None else self._add("Add", [product, bias]))
            return
        size, is_symmetric = node.attributes["block_size"].as_int(), optional(node, 3) is None
        tensors = self._store.get((self._tensor, size), lambda: in_blocks(original.array(), size, is_symmetric))
        inputs: list[ir.Value | None] = [node.inputs[0], *self._constants(tensors, f"{name}_Q8")]
        inputs += [None] * (5 - len(inputs)) + [bias] if bias else []
        self._replace(node.outputs[0], self._add(node.op_type, inputs, node.domain, **{**node.attributes, "bits": 8}))

    def _float(self, original: FloatWeight, name: str) -> ir.Value:
        tensor = original.tensor
        is_as_stored = (tensor.shape, tensor.dtype.numpy(), False) == (
            original.shape,
            original.dtype,
            original.is_transposed,
        )
        if not (is_as_stored and isinstance(tensor, ir.ExternalTensor)):
            (tensor,) = self._store.get((self._tensor, TO_FLOAT, original.is_transposed), lambda: [original.array()])
        return self._constants([tensor], name)[0]

    def _gather_first(self, node: ir.Node) -> None:
        """So that only the rows in use are dequantised."""
        table = operand(node).producer()
        if is_any(table, DQ) and table.name in self.made and constant(table.inputs[0]) is not None:
            if not node.attributes.get_int("axis", 0) and table.attributes.get_int("axis", 0) == 1:
                self._tensor = self.made[table.name]
                rows = self._add("Gather", [table.inputs[0], node.inputs[1]])
                self._replace(node.outputs[0], self._add(DQ, [rows, *table.inputs[1:]], table.domain, axis=-1))

    def _one_width(self, node: ir.Node) -> None:
        """An NPU has integer kernels only where a node's input and result are equally wide, so the narrower converts."""
        source, (result, *_) = operand(node).producer(), (*node.outputs[0].consumers(), None)
        before, after = Grid.of(source), Grid.of(result)
        if source and result and before and after and {before.integer.itemsize, after.integer.itemsize} == {1, 2}:
            reader, narrow, wide = (node, before, result) if before.integer.itemsize == 1 else (result, after, source)
            if (tensor := self.made.get(wide.name)) is not None:
                self._tensor, domain = tensor, self._domain(_16_BIT_OPSET)
                numbers = [
                    self._op.constant(each, each.dtype.name, f"{node.name}/wide") for each in narrow.widened().arrays
                ]
                integers = self._add(Q, [reader.inputs[0], *numbers], domain)
                reader.replace_input_with(0, self._add(DQ, [integers, *numbers], domain))

    def _domain(self, opset: int) -> str:
        """Microsoft's quantisers do at any opset what the standard ones do from this one on."""
        if self._op.opset >= opset:
            return ""
        self.model.opset_imports.setdefault(_MICROSOFT, 1)
        return _MICROSOFT

    def _add(self, op_type: str, inputs: Sequence[ir.Value | None], domain: str = "", **attributes: Any) -> ir.Value:
        name = self._op.unique(f"{self._tensor.names[0]}/{op_type}")
        self.model.graph.append(node := ir.node(op_type, inputs, attributes, domain=domain, name=name))
        node.outputs[0].name, self.made[name] = name, self._tensor
        return node.outputs[0]

    def _constants(self, tensors: Sequence[ir.TensorProtocol], name: str) -> list[ir.Value]:
        values = [ir.val(self._op.unique(name), each.dtype, each.shape, const_value=each) for each in tensors]
        for value in values:
            self.model.graph.register_initializer(value)
        return values

    def _replace(self, old: ir.Value, new: ir.Value) -> None:
        """A new node's result takes the old one's name, so that `diff` still pairs it with the baseline's."""
        maker = new.producer()
        is_new = maker is not None and maker.name == new.name and maker.name in self.made
        if old.is_graph_output() and (maker is None or new.is_graph_output()):
            new = self._add("Identity", [new])
        if old.is_graph_output() or is_new:
            old.name, new.name, new.type, new.shape = new.name, old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
