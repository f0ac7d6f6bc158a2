"""Making the model that a mix stands for."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxce.diagnosis.tensors import CutPoint
from onnxce.dtypes import Array
from onnxce.files import writing_temporary
from onnxce.graph.builder import Builder, is_any, is_standard, operand, opset_of, optional
from onnxce.graph.host import drop_unused, is_used
from onnxce.graph.model_files import weight_bytes
from onnxce.repairing.mixed.masks import mend_masks
from onnxce.repairing.mixed.originals import FloatWeight
from onnxce.repairing.mixed.patterns import (
    DQ,
    PER_AXIS_OPSET,
    WITH_BIAS,
    Grid,
    IntegerProduct,
    Q,
    constant,
    paths_from,
    users_of,
)
from onnxce.repairing.mixed.tensors import TO_FLOAT, WIDEN, Mix, Tensor, Tensors
from onnxce.runtime.quantisers import in_blocks, per_channel

_MICROSOFT = "com.microsoft"
_16_BIT_OPSET = 21
_KEPT_IN_MEMORY = 2**16


class Editor:
    """`size` is that of the `given` model's files. Raised weights are made once, and stay in the `scratch` folder."""

    def __init__(self, given: ir.Model, baseline: ir.Model, size: int, scratch: Path, is_for_device: bool) -> None:
        self.given, self.baseline, self.scratch, self.is_for_device = given, baseline, scratch, is_for_device
        self._mended, self._other_bytes = given.clone(), size - weight_bytes(given)
        self.mask_changes = mend_masks(self._mended)
        self.tensors = Tensors(self._mended, baseline)
        self._made: dict[Hashable, list[ir.TensorProtocol]] = {}

    def edited(self, mix: Mix) -> "Edited":
        return Edited(self._mended.clone(), mix, self)

    def size_of(self, model: ir.Model) -> int:
        """As if it had as many nodes as the given one."""
        return self._other_bytes + weight_bytes(model)

    def stored(self, key: Hashable, make: Callable[[], Sequence[Array]]) -> list[ir.TensorProtocol]:
        if key not in self._made:
            self._made[key] = [self._on_disk(each, f"{len(self._made)}-{at}.bin") for at, each in enumerate(make())]
        return self._made[key]

    def _on_disk(self, array: Array, name: str) -> ir.TensorProtocol:
        tensor = ir.Tensor(np.array(array, order="C"))
        if array.nbytes <= _KEPT_IN_MEMORY:
            return tensor
        with writing_temporary("a weight"):
            (self.scratch / name).write_bytes(tensor.tobytes())
        return ir.ExternalTensor(
            name, 0, array.nbytes, tensor.dtype, shape=tensor.shape, name=name, base_dir=self.scratch
        )


class Edited:
    """It raises the tensors of a mix in the model. `made` says for which tensor each new or changed node is."""

    def __init__(self, model: ir.Model, mix: Mix, editor: Editor) -> None:
        self.model, self._editor, self._op = model, editor, Builder(model.graph, opset_of(model))
        self.made: dict[str, Tensor] = {}
        self._weight_in = {name: tensor for tensor in mix if tensor.original for name in tensor.nodes}
        self._added: dict[int, ir.Value] = {}
        self._in_baseline = {value.name: node for node in editor.baseline.graph for value in node.outputs}
        nodes = {node.name: node for node in model.graph}
        values = {value.name: value for node in model.graph for value in node.inputs if value}
        for tensor in (tensor for tensor in mix if mix[tensor]):
            self._tensor, rule = tensor, tensor.levels[mix[tensor]].rule
            if tensor.original is not None:
                self._raise_weight(values[tensor.integers], tensor.original, rule == TO_FLOAT)
            for name in tensor.quantisers:
                (self._widen if rule == WIDEN else self._bypass)(nodes[name])
        drop_unused(model)
        for node in list(model.graph):
            if is_standard(node, "Gather") and not node.attributes.get_int("axis"):
                self._gather_first(node)
            elif editor.is_for_device and is_standard(node, "MatMul", *WITH_BIAS):
                self._one_width(node)
        model.graph.sort()
        drop_unused(model)

    def _widen(self, quantiser: ir.Node) -> None:
        grid = Grid.of(quantiser)
        assert grid is not None
        if is_standard((clipped := self._clipped(quantiser)).producer(), "Clip"):
            quantiser.replace_input_with(0, clipped)
        quantiser.outputs[0].type, numbers = None, self._widened(grid)
        for node in quantiser, *quantiser.outputs[0].consumers():
            node.domain, self.made[str(node.name)] = self._domain(_16_BIT_OPSET), self._tensor
            node.attributes.clear()
            for place, value in enumerate(numbers, 1):
                node.replace_input_with(place, value)

    def _widened(self, grid: Grid) -> list[ir.Value]:
        name = f"{self._tensor.names[0]}/wide"
        return [self._op.constant(each, each.dtype.name, name) for each in grid.widened().arrays]

    def _bypass(self, quantiser: ir.Node) -> None:
        real = self._clipped(quantiser)
        for node in quantiser.outputs[0].consumers():
            self._spell_out(node)
        for node in quantiser.outputs[0].consumers():
            if is_any(node, DQ):
                self._replace(node.outputs[0], real)

    def _clipped(self, quantiser: ir.Node) -> ir.Value:
        """Its input, after any Relu or Clip that was dropped because the quantiser clips too."""
        value, grid = operand(quantiser), Grid.of(quantiser)
        if grid is None or value.producer() is None or is_standard(value.producer(), "Relu", "Clip"):
            return value
        original = next(filter(None, map(self._in_baseline.get, CutPoint(quantiser.outputs[0]).names)), None)
        if is_standard(original, "Clip") and all(constant(each) is not None for each in original.inputs[1:] if each):
            ends = [each and self._op.constant(constant(each), grid.real.name) for each in original.inputs[1:]]
            return self._add("Clip", [value, *ends], original.attributes)
        is_relu = grid.ends[0] == 0 if original is None else is_standard(original, "Relu")
        return self._add("Relu", [value]) if is_relu else value

    def _spell_out(self, node: ir.Node) -> None:
        """A product of integers becomes one of their real values, whose DequantizeLinears can then be replaced."""
        if (product := IntegerProduct.of(node)) is not None and is_used(product.result):
            grids = ([node.inputs[at], product.scales.inputs[at], optional(node, at + 2)] for at in range(2))
            operands = [self._add(DQ, each, {"axis": -1}, self._domain(PER_AXIS_OPSET)) for each in grids]
            self.made[str(operands[1].name)] = self._weight_in.get(str(node.name), self._tensor)
            self._replace(product.result, self._add(node.op_type.removesuffix("Integer"), operands, node.attributes))

    def _raise_weight(self, integers: ir.Value, original: FloatWeight, is_float: bool) -> None:
        for *steps, node in list(paths_from(integers)):
            if is_float or steps:
                self._spell_out(node)
        real, paths = None, list(paths_from(integers))
        has_blocks = any(path[-1].op_type == "MatMulNBits" for path in paths)  # A tied table then shares them.
        for *steps, node in paths:
            if has_blocks and not is_float:
                self._raise_blocks(node, original.transposed())
            elif node.op_type == "MatMulNBits":
                # A tied table is stored once.
                real = real or self._float(original if len(paths) > 1 else original.transposed())
                value = self._add(
                    "MatMul", [node.inputs[0], self._add("Transpose", [real]) if len(paths) > 1 else real]
                )
                self._replace(
                    node.outputs[0], self._add("Add", [value, bias]) if (bias := optional(node, 5)) else value
                )
            elif (product := IntegerProduct.of(node)) is None:
                value = real = real or self._real(integers, original, is_float)
                if node.op_type == "GatherBlockQuantized":
                    value = self._add("Gather", [real, node.inputs[1]])
                for step in steps if node.op_type == DQ else ():
                    value = self._add(step.op_type, [value, *step.inputs[1:]], step.attributes)
                self._replace(node.outputs[0], value)
            elif is_used(product.result):
                weight, scales, zero_points = self._per_channel(integers, original)[1]
                node.resize_inputs(4)
                for reader, place, value in (node, 1, weight), (product.scales, 1, scales), (node, 3, zero_points):
                    reader.replace_input_with(place, value)

    def _real(self, integers: ir.Value, original: FloatWeight, is_float: bool) -> ir.Value:
        if is_float:
            return self._float(original)
        axis, inputs = self._per_channel(integers, original)
        return self._add(DQ, inputs, {"axis": axis})

    def _float(self, original: FloatWeight) -> ir.Value:
        tensor = original.tensor
        if not (original.is_as_stored and isinstance(tensor, ir.ExternalTensor)):
            (tensor,) = self._editor.stored((self._tensor, original.is_transposed), lambda: [original.array()])
        return self._constants([tensor], "")[0]

    def _per_channel(self, integers: ir.Value, original: FloatWeight) -> tuple[int, list[ir.Value]]:
        """A table gets a range for each column. Integer kernels want a symmetric one for each output."""
        users = list(users_of(integers))
        is_first = any(user.op_type == "Conv" or user.attributes.get_int("transB") for user in users)
        is_table = any(user.op_type.startswith("Gather") for user in users)
        is_signed = self._editor.is_for_device or is_table or integers.dtype != ir.DataType.UINT8
        axis = 0 if is_first and not is_table else len(original.shape) - 1
        tensors = self._editor.stored(
            self._tensor, lambda: per_channel(original.array(), axis, is_signed, not is_table)
        )
        return axis, self._constants(tensors, "_per_channel")

    def _raise_blocks(self, node: ir.Node, original: FloatWeight) -> None:
        size, is_symmetric = node.attributes["block_size"].as_int(), optional(node, 3) is None
        tensors = self._editor.stored((self._tensor, size), lambda: in_blocks(original.array(), size, is_symmetric))
        integers, *grid = self._constants(tensors, "_Q8")
        inputs: list[ir.Value | None] = [node.inputs[0], integers, *grid]
        if node.op_type == "GatherBlockQuantized":
            inputs[:2] = self._add("Reshape", [integers, self._op.constant([0, -1], "int64")]), node.inputs[1]
        elif (bias := optional(node, 5)) is not None:
            inputs += [None] * (5 - len(inputs)) + [bias]
        self._replace(node.outputs[0], self._add(node.op_type, inputs, {**node.attributes, "bits": 8}, node.domain))

    def _gather_first(self, node: ir.Node) -> None:
        """So that only the rows in use are dequantised."""
        table = operand(node).producer()
        if is_any(table, DQ) and table.name in self.made and constant(table.inputs[0]) is not None:
            self._tensor = self.made[table.name]
            rows = self._add("Gather", [table.inputs[0], node.inputs[1]])
            self._replace(node.outputs[0], self._add(DQ, [rows, *table.inputs[1:]], {"axis": -1}))

    def _one_width(self, node: ir.Node) -> None:
        """An NPU's integer kernels want a node's input and result equally wide, so the narrower one is converted."""
        source, result = operand(node).producer(), next(iter(node.outputs[0].consumers()), None)
        before, after = Grid.of(source), Grid.of(result)
        if not (source and result and before and after and {before.bits, after.bits} == {8, 16}):
            return
        reader, narrow, wide = (node, before, result) if before.bits == 8 else (result, after, source)
        if wide.name in self.made:
            self._tensor = self.made[wide.name]
            numbers, domain = self._widened(narrow), self._domain(_16_BIT_OPSET)
            integers = self._add(Q, [reader.inputs[0], *numbers], {}, domain)
            reader.replace_input_with(0, self._add(DQ, [integers, *numbers], {}, domain))

    def _domain(self, opset: int) -> str:
        """Microsoft's quantisers do at any opset what the standard ones do from this one on."""
        if self._op.opset >= opset:
            return ""
        self.model.opset_imports.setdefault(_MICROSOFT, 1)
        return _MICROSOFT

    def _add(
        self, op_type: str, inputs: Sequence[ir.Value | None], attributes: Mapping[str, Any] = {}, domain: str = ""
    ) -> ir.Value:
        name = self._op.unique(f"{self._tensor.names[0]}/{op_type}")
        self.model.graph.append(node := ir.node(op_type, inputs, attributes, domain=domain, name=name))
        node.outputs[0].name, self.made[name] = name, self._tensor
        return node.outputs[0]

    def _constants(self, tensors: Sequence[ir.TensorProtocol], suffix: str) -> list[ir.Value]:
        for tensor in (each for each in tensors if id(each) not in self._added):
            name = self._op.unique(self._tensor.names[0] + suffix)
            self._added[id(tensor)] = value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
            self.model.graph.register_initializer(value)
        return [self._added[id(each)] for each in tensors]

    def _replace(self, old: ir.Value, new: ir.Value) -> None:
        """A new node's result takes the old one's name, so that `diff` still pairs it with the baseline's."""
        if old.is_graph_output() and (new.producer() is None or new.is_graph_output()):
            new = self._add("Identity", [new])
        if old.is_graph_output() or new.name in self.made:
            old.name, new.name, new.type, new.shape = new.name, old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
