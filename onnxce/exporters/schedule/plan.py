"""Deciding how the positions are computed: whole, in tiles, or in tiles together with the model's head."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters.ops import Ops
from onnxce.exporters.ops.sums import MOST_ON_INNER_AXIS
from onnxce.exporters.schedule import tiling
from onnxce.exporters.softmax import distribution_of
from onnxce.exporters.softmax.distribution import Distribution
from onnxce.graph.builder import declare, dtype_of, fixed, shape_of
from onnxce.graph.head import Head, NoHeadError, find_head

FUSED = "fused"

# An input of up to this many tiles is quicker in one piece.
_TILES_WORTH_CUTTING = 4
# A matrix product needs about this many rows to outweigh reading its weights, and gains little beyond.
_LEAST_HEAD_ROWS, _HEAD_TILE_ELEMENTS = 128, 2**23
# Up to this many classes, a row is too short for vector instructions, so tiles are turned on their side.
_FEW_CLASSES = 32

Measure = Callable[[Distribution, Sequence[ir.Value]], list[ir.Value]]


def has_control_flow(config: Configuration) -> bool:
    return "int64" in config.target.types and all(map(config.target.supports, tiling.OPERATORS))


def tile_elements(config: Configuration, has_extras: bool) -> int | None:
    """The size of a tile, if this loss is to be computed in tiles."""
    target, loss = config.target, config.loss
    reads_all_classes = has_extras or loss.input_kind == "logits" or loss.spreads_label
    if target.tile_bytes is None or not has_control_flow(config) or not reads_all_classes:
        return None
    if config.lowering != "primitive" or config.has_class_outputs or config.classes is None:
        return None
    elements = max(target.tile_bytes // (8 if config.working_dtype == "float64" else 4), 1)
    sizes = [size for size in config.shape if isinstance(size, int)]
    is_small = len(sizes) == len(config.shape) and math.prod(sizes) <= elements * _TILES_WORTH_CUTTING
    return None if is_small or 0 in sizes else elements


def if_large(op: Ops, source: ir.Value, elements: int, large: tiling.Branch, small: tiling.Branch) -> list[ir.Value]:
    """A symbolic shape leaves it to each run whether the input is large enough to cut."""
    if all(map(fixed, shape_of(source))):
        return large(op)
    is_large = op.Greater(tiling.size_of(op, source), elements * _TILES_WORTH_CUTTING, name="large")
    return tiling.branch(op, is_large, "by_size", large, small)


def is_matrix(config: Configuration, has_extras: bool) -> bool:
    """Whether the scores must be arranged as (positions, classes).

    Extras take that one form on every device, but for tiles of an inner class axis, which are quicker as they lie.
    """
    tiled = tile_elements(config, has_extras) is not None
    if config.axis == len(config.shape) - 1:
        return tiled or has_extras
    stays = tiled and (config.classes or 0) <= MOST_ON_INNER_AXIS and not all(map(fixed, config.shape))
    return has_extras and not stays


def head_rows(classes: int) -> int:
    """How many positions go through a head at once."""
    return max(_HEAD_TILE_ELEMENTS // classes, _LEAST_HEAD_ROWS)


def choose_head(config: Configuration, logits: ir.Value, fuse: bool) -> tuple[Head | None, str]:
    """The head to fuse with the loss, if any, and words that say which path is taken and why."""
    obstacles = {
        "fusing is turned off": not fuse,
        "the loss is binary": config.loss.binary,
        f"target {config.target.name!r} has no control flow": not has_control_flow(config),
        "the class axis is not the last": config.axis != len(config.shape) - 1,
        "the number of classes is symbolic": config.classes is None,
        "an output has a value for every class": config.has_class_outputs,
    }
    if reason := next(filter(obstacles.get, obstacles), None):
        return None, f"plain: {reason}"
    try:
        return find_head(logits), FUSED
    except NoHeadError as error:
        return None, f"plain: {error}"


@dataclass(frozen=True)
class Schedule:
    """`tensors` are the scores, the labels and any others; `measure` gives the figures of a piece of them."""

    config: Configuration
    axis: int
    tensors: Sequence[ir.Value]
    measure: Measure
    has_extras: bool

    def with_head(self, op: Ops, head: Head, dropped: ir.Value | None) -> list[ir.Value]:
        """The first tensor holds hidden states, which become logits a tile at a time."""
        classes = self.config.classes
        assert classes is not None

        def from_hidden(op: Ops, tiles: Sequence[ir.Value]) -> list[ir.Value]:
            return self._apply(self._all_sideways, op, [head.apply(op.section("head"), tiles[0], classes), *tiles[1:]])

        if self._all_sideways:  # With so few classes, picking out the kept positions costs more than it saves.
            dropped = None
        return tiling.over_kept_positions(op, self.tensors, from_hidden, dropped, head_rows(classes))

    def in_tiles(self, op: Ops) -> list[ir.Value]:
        elements = tile_elements(self.config, self.has_extras)
        assert elements is not None
        function = partial(self._apply, self._has_short_rows)
        # With classes on an inner axis, a cut along the next one keeps each tile's runs long.
        axis = 0 if self._class_last else self.axis + 1
        large = partial(tiling.over_tiles, tensors=self.tensors, function=function, axis=axis, elements=elements)
        small = partial(self._apply, self._all_sideways, tensors=self.tensors)
        return if_large(op.section("tiles"), self.tensors[0], elements, large, small)

    @property
    def _class_last(self) -> bool:
        return self.axis == len(shape_of(self.tensors[0])) - 1

    @property
    def _has_short_rows(self) -> bool:
        return self._class_last and (self.config.classes or 0) <= _FEW_CLASSES

    @property
    def _all_sideways(self) -> bool:
        """Extras make so many passes that turning repays even on a small input."""
        return self.has_extras and self._has_short_rows

    def _apply(self, sideways: bool, op: Ops, tensors: Sequence[ir.Value]) -> list[ir.Value]:
        scores, label, *others = [_turned(op, tensor) for tensor in tensors] if sideways else tensors
        results = self.measure(distribution_of(op, self.config, scores, 0 if sideways else self.axis, label), others)
        return [_upright(op, result) for result in results] if sideways else results


def _turned(op: Ops, matrix: ir.Value) -> ir.Value:
    width = shape_of(matrix)[1]
    # The Reshape also keeps ONNX Runtime from undoing the Transpose.
    result = op.Reshape(matrix if width == 1 else op.Transpose(matrix), [width, -1], name="sideways")
    return declare(result, dtype_of(matrix), (width, None))


def _upright(op: Ops, matrix: ir.Value) -> ir.Value:
    width = fixed(shape_of(matrix)[0]) or 1
    return op.Reshape(matrix if width == 1 else op.Transpose(matrix), [-1, width], name="upright")
