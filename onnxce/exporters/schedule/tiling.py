"""Running a computation on a tile of positions at a time, so that its large tensors stay small."""

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxce.exporters.ops import Ops
from onnxce.graph.builder import declare, dtype_of, fixed, resized, shape_of

TileFunction = Callable[[Ops, Sequence[ir.Value]], list[ir.Value]]
Branch = Callable[[Ops], list[ir.Value]]

_AROUND_TILES = ("Shape", "Size", "Range", "Compress", "CumSum", "Mod", "Not", "And", "ReduceMin", "ReduceProd")
OPERATORS = ("If", "Loop", "Scan", *_AROUND_TILES)

# Gather copies on every core but pays for each index; Slice copies on one core.
_LEAST_ELEMENTS_FOR_GATHER = 256
_FIRST_SCAN_OF_BFLOAT16 = 16


def branch(op: Ops, condition: ir.Value, name: str, yes: Branch, no: Branch) -> list[ir.Value]:
    """`yes` if the condition holds, else `no`. Only one of them is computed."""
    bodies = {}
    for key, build in (("then_branch", yes), ("else_branch", no)):
        body = op.subgraph(f"{name}_{key}")
        results = _finish(body, build(body))
        bodies[key] = body.graph
    outputs = op.node("If", [condition], [name] * len(results), **bodies)
    return [declare(value, dtype_of(like), shape_of(like)) for value, like in zip(outputs, results, strict=True)]


def over_tiles(
    op: Ops, tensors: Sequence[ir.Value], function: TileFunction, axis: int, elements: int, summed: bool = False
) -> list[ir.Value]:
    """Apply `function` to tiles of about `elements` elements, cut along `axis`, and join the results.

    Results that are to be `summed` have shape (1, 1), and their sums are scalars.
    """
    op = op.section("tiles")
    shape = shape_of(tensors[0])
    width = math.prod(fixed(size) or 0 for size in shape[1:]) if axis == 0 else 0
    if not width:
        length = _length(op, tensors[0], axis)
        tile = op.Add(op.Div(op.Mul(length, elements), size_of(op, tensors[0])), 1, name="tile")
        return _loop(op, tensors, function, axis, tile, summed)

    # Scan hands out tiles without copying them, but needs a size that divides the rows.
    best = max(elements // width, 1)
    steps = max(1 << best.bit_length() >> 8, 1), 1000  # Round row counts, in binary and in decimal.
    candidates = {size for step in steps for size in range(step, 4 * best + 1, step) if 4 * size >= best}
    sizes = sorted(candidates, key=lambda size: (max(size / best, best / size), size))

    def copied(op: Ops) -> list[ir.Value]:
        return _loop(op, tensors, function, 0, op.constant([best], "int64"), summed)

    if dtype_of(tensors[0]) == "bfloat16" and op.opset < _FIRST_SCAN_OF_BFLOAT16:
        return copied(op)
    if rows := fixed(shape[0]):
        size = next((size for size in sizes if rows % size == 0), None)
        return copied(op) if size is None else _scan(op, tensors, function, op.constant([size], "int64"), summed)
    offered = op.constant(sizes, "int64", "tile_sizes")
    divides = op.Equal(op.Mod(_length(op, tensors[0], 0), offered), 0, name="divides")
    divisors = op.Compress(offered, divides, name="divisors")

    def viewed(op: Ops) -> list[ir.Value]:
        # Where it can infer the rows, ONNX Runtime 1.24 folds this branch's constants even if it is not taken.
        never_empty = op.Concat(divisors, [1], axis=0, name="divisors_or_one")
        return _scan(op, tensors, function, op.Gather(never_empty, [0], name="tile"), summed)

    return branch(op, op.Greater(op.Size(divisors), 0, name="has_divisor"), "scan_or_loop", viewed, copied)


def over_kept_positions(
    op: Ops, tensors: Sequence[ir.Value], function: TileFunction, dropped: ir.Value | None, tile: int
) -> list[ir.Value]:
    """Apply `function` to the rows of matrices, skipping those marked in `dropped`, whose results are arbitrary."""
    op = op.section("tiles")
    size = op.constant([tile], "int64")
    if dropped is None:
        return _loop(op, tensors, function, 0, size)
    length = _length(op, tensors[0], 0)
    kept = op.Reshape(op.Not(dropped), length, name="kept")  # Fails if the labels have another length.
    chosen = op.Compress(op.Range(0, op.Squeeze(length, axes=[0]), 1), kept, name="kept_positions")

    def on_chosen(body: Ops, tiles: Sequence[ir.Value]) -> list[ir.Value]:
        return function(body, [body.Gather(tensor, tiles[0], name="tile") for tensor in tensors])

    place = op.CumSum(op.cast(kept, "int64"), 0, name="place")
    return [
        _declare_length(op.Gather(op.Pad(result, [1, 0, 0, 0]), place, name="all_positions"), result, tensors[0], 0)
        for result in _loop(op, [chosen], on_chosen, 0, size)
    ]


def _scan(op: Ops, tensors: Sequence[ir.Value], function: TileFunction, tile: ir.Value, summed: bool) -> list[ir.Value]:
    body = op.subgraph("tile")
    stacks, tiles = [], []
    for tensor in tensors:
        inner = shape_of(tensor)[1:]
        stacks.append(op.Reshape(tensor, op.Concat([-1], tile, list(inner), axis=0, name="stack_shape"), name="stack"))
        tiles.append(body.input(body.unique("tile"), dtype_of(tensor), (None, *inner)))
    results = _finish(body, function(body, tiles))
    stacked = op.node("Scan", stacks, ["scan"] * len(results), body=body.graph, num_scan_inputs=len(stacks))
    if summed:
        return _sums(op, stacked)
    pairs = zip(stacked, results, strict=True)
    return [_declare_length(_merge(op, stack, result), result, tensors[0], 0) for stack, result in pairs]


def _loop(
    op: Ops, tensors: Sequence[ir.Value], function: TileFunction, axis: int, most: ir.Value, summed: bool = False
) -> list[ir.Value]:
    """Tiles of one size, which Loop needs to stack their results, so unless `summed` the last overlaps another."""
    length = _length(op, tensors[0], axis)
    count = _divide_up(op, length, most, "tile_count")
    tile = _divide_up(op, length, op.Where(op.Equal(count, 0), 1, count), "tile_size")
    last_start = op.Sub(length, tile, name="last_start")

    body = op.subgraph("tile")
    regular = body.Mul(body.input(body.unique("index"), "int64", ()), tile, name="regular_start")
    go_on = body.input(body.unique("go_on"), "bool", ())
    start = body.Where(body.Less(regular, last_start), regular, last_start, name="start")
    start, size = (regular, body.Sub(body.Add(start, tile), regular, name="size")) if summed else (start, tile)
    results = function(body, [_cut(body, tensor, axis, start, size) for tensor in tensors])
    order = [axis, *(other for other in range(len(shape_of(results[0]))) if other != axis)]
    leading = [body.Transpose(result, perm=order) for result in results] if axis and not summed else results
    _finish(body, [go_on, *leading])

    trips = op.Squeeze(count, axes=[0], name="trips")
    stacked = op.node("Loop", [trips, op.constant(True, "bool")], ["loop"] * len(results), body=body.graph)
    if summed:
        return _sums(op, stacked)
    before_last = op.Mul(op.Sub(count, 1), tile, name="before_last")
    after_overlap = op.Add(before_last, op.Sub(before_last, last_start), name="after_overlap")
    joined = []
    for stack, like, result in zip(stacked, leading, results, strict=True):
        merged = _merge(op, stack, like)
        tail = op.Slice(merged, after_overlap, op.Mul(count, tile), [0])
        whole = op.Concat(op.Slice(merged, [0], before_last, [0]), tail, axis=0, name="joined")
        if axis:
            whole = op.Transpose(whole, perm=[order.index(other) for other in range(len(order))])
        joined.append(_declare_length(whole, result, tensors[0], axis))
    return joined


def _sums(op: Ops, stacks: Sequence[ir.Value]) -> list[ir.Value]:
    lines = (op.Reshape(declare(stack, "float32", (None, 1, 1)), [-1], name="line") for stack in stacks)
    return [op.Squeeze(op.sum(line, 0), axes=[0], name="total") for line in lines]


def _cut(op: Ops, tensor: ir.Value, axis: int, start: ir.Value, size: ir.Value) -> ir.Value:
    shape = shape_of(tensor)
    if any((fixed(inner) or 0) >= _LEAST_ELEMENTS_FOR_GATHER for inner in shape[axis + 1 :]):
        # Counted from 0 and then moved, or ONNX Runtime would turn this Gather into a Slice.
        rows = op.Add(op.Range(0, op.Squeeze(size, axes=[0]), 1), start, name="tile_rows")
        tile = op.Gather(tensor, rows, axis=axis, name="tile")
    else:
        tile = op.Slice(tensor, start, op.Add(start, size, name="stop"), [axis], name="tile")
    return declare(tile, dtype_of(tensor), resized(shape, axis, None))


def _merge(op: Ops, stack: ir.Value, tile: ir.Value) -> ir.Value:
    """Join the first two axes of a stack of tiles."""
    inner = shape_of(tile)[1:]
    declare(stack, dtype_of(tile), (None, None, *inner))
    sizes = [fixed(size) for size in inner]
    if all(sizes):
        merged = op.Reshape(stack, [-1, *sizes], name="merged")
    else:
        rest = op.Slice(op.Shape(stack), [2], [len(inner) + 2])
        merged = op.Reshape(stack, op.Concat([-1], rest, axis=0), name="merged")
    return declare(merged, dtype_of(tile), (None, *inner))


def _finish(body: Ops, results: list[ir.Value]) -> list[ir.Value]:
    outputs = [body.output(value, body.unique("result")) for value in results]
    body.drop_unused()
    return outputs


def size_of(op: Ops, tensor: ir.Value) -> ir.Value:
    return op.ReduceProd(op.Shape(tensor), keepdims=0, name="size")  # ONNX Runtime has no Size for bfloat16.


def _length(op: Ops, tensor: ir.Value, axis: int) -> ir.Value:
    return op.Gather(op.Shape(tensor), [axis], name="length")


def _divide_up(op: Ops, amount: ir.Value, by: ir.Value, name: str) -> ir.Value:
    return op.Div(op.Add(amount, op.Sub(by, 1)), by, name=name)


def _declare_length(whole: ir.Value, tile: ir.Value, source: ir.Value, axis: int) -> ir.Value:
    return declare(whole, dtype_of(tile), resized(shape_of(tile), axis, shape_of(source)[axis]))
