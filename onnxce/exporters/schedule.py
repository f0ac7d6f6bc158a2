"""Deciding how a per-row computation is run: whole, in tiles, or in tiles together with the model's head."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from onnxce.configuration import Configuration
from onnxce.exporters import tiling
from onnxce.exporters.distribution import Distribution
from onnxce.exporters.lowerings import DISTRIBUTIONS
from onnxce.exporters.unshifted import exponentials, surprise_unless_extreme
from onnxce.graph.builder import Builder, declare, dtype_of, fixed, shape_of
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


def tile_elements(config: Configuration) -> int | None:
    """The size of a tile, if this loss is to be computed in tiles."""
    target, loss = config.target, config.loss
    reads_all_classes = loss.input_kind == "logits" or loss.spreads_target
    if target.tile_bytes is None or not has_control_flow(config) or not reads_all_classes:
        return None
    if config.lowering != "primitive" or config.has_class_outputs or config.classes is None:
        return None
    elements = max(target.tile_bytes // (8 if config.working_dtype == "float64" else 4), 1)
    sizes = [size for size in config.shape if isinstance(size, int)]
    is_small = len(sizes) == len(config.shape) and math.prod(sizes) <= elements * _TILES_WORTH_CUTTING
    return None if is_small or 0 in sizes else elements


def choose_head(config: Configuration, logits: ir.Value, fuse: bool) -> tuple[Head | None, str]:
    """The head to fuse with the loss, if any, and words that say which path is taken and why."""
    obstacles = {
        "fusing is turned off": not fuse,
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
    """`tensors` are the scores, the labels and any others; `measure` gives per-row figures for a piece of them."""

    config: Configuration
    axis: int
    tensors: Sequence[ir.Value]
    measure: Measure
    only_loss: bool

    def with_head(self, op: Builder, head: Head, dropped: ir.Value | None) -> list[ir.Value]:
        """The first tensor holds hidden rows, which become logits a tile at a time."""
        classes = self.config.classes
        assert classes is not None

        def from_hidden(op: Builder, tiles: Sequence[ir.Value]) -> list[ir.Value]:
            return self._apply(self.measure, op, [head.apply(op.section("head"), tiles[0], classes), *tiles[1:]])

        rows = max(_HEAD_TILE_ELEMENTS // classes, _LEAST_HEAD_ROWS)
        return tiling.over_kept_rows(op, self.tensors, from_hidden, dropped, rows)

    def in_tiles(self, op: Builder) -> list[ir.Value]:
        """A symbolic shape leaves it to each run whether the input is large enough to cut."""
        source, elements = self.tensors[0], tile_elements(self.config)
        assert elements is not None
        if all(map(fixed, shape_of(source))):
            return self._large(op, elements)
        op = op.section("tiles")
        is_large = op.Greater(tiling.size_of(op, source), elements * _TILES_WORTH_CUTTING, name="large")
        large = partial(self._large, elements=elements)
        return tiling.branch(op, is_large, "by_size", large, partial(self._apply, self.measure, tensors=self.tensors))

    def _large(self, op: Builder, elements: int) -> list[ir.Value]:
        config, source = self.config, self.tensors[0]
        class_last = self.axis == len(shape_of(source)) - 1
        sideways = class_last and self.only_loss and (config.classes or 0) <= _FEW_CLASSES

        def tiled(measure: Measure) -> tiling.Branch:
            function = partial(self._apply_sideways if sideways else self._apply, measure)
            # With classes on an inner axis, a cut along the next one keeps each tile's runs long.
            return lambda op: tiling.over_tiles(
                op, self.tensors, function, 0 if class_last else self.axis + 1, elements
            )

        stable = tiled(self.measure)
        if not self.only_loss or config.loss.spreads_target or config.target.hazards or config.dtype == "float64":
            return stable(op)
        quick = tiled(lambda distribution, _: exponentials(distribution))
        return surprise_unless_extreme(op, source, self.axis, quick, stable)

    def _apply(self, measure: Measure, op: Builder, tensors: Sequence[ir.Value]) -> list[ir.Value]:
        scores, label, *others = tensors
        return measure(DISTRIBUTIONS[self.config.lowering](op, self.config, scores, self.axis, label), others)

    def _apply_sideways(self, measure: Measure, op: Builder, tiles: Sequence[ir.Value]) -> list[ir.Value]:
        def turned(tile: ir.Value) -> ir.Value:
            width = shape_of(tile)[1]
            # The Reshape also keeps ONNX Runtime from undoing the Transpose.
            result = op.Reshape(tile if width == 1 else op.Transpose(tile), [width, -1], name="sideways")
            return declare(result, dtype_of(tile), (width, None))

        scores, label = map(turned, tiles)
        results = measure(DISTRIBUTIONS[self.config.lowering](op, self.config, scores, 0, label), ())
        return [op.Reshape(result, [-1, 1], name="upright") for result in results]
