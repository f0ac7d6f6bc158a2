"""The steps that formulas are written in, each with the remedies that the target's hazards call for."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import numpy as np
import onnx_ir as ir

from onnxce.dtypes import Array, can_hold, largest, working_type
from onnxce.errors import UnsupportedError
from onnxce.exporters.ops.elementwise import choice, is_finite, or_one
from onnxce.exporters.ops.sums import MOST_ON_INNER_AXIS, Reductions, divisor_of
from onnxce.graph.builder import declare, dtype_of, fixed, resized, shape_of
from onnxce.targets import Target
from onnxce.weights import heaviest

# Called only where a remedy needs it, so other targets get none of its nodes.
Condition = Callable[[], ir.Value]

# Some devices return nonsense for Exp below -88. At -40 a term is already too small to change a sum.
_EXP_FLOOR = -40.0
# Float16 has no reciprocal for its smallest probabilities, so both sides of `q / p` are lifted by this.
_LIFT = 512.0
_LARGE = 256.0
# QNN's stand-ins for infinity and NaN reach 131,008, which a float32 -inf becomes. A quarter of each is a number.
_MASKED, _SHRINK = -128_000.0, 0.25
# In float16, a gradient takes at most this much of its scale before the mean has made it smaller.
_EARLY_SCALE = 1024.0


class Ops(Reductions):
    """A builder for one target: `op.Exp` is ONNX's operator, and `op.exp` is right on the device."""

    def exp(self, values: ir.Value, name: str) -> ir.Value:
        return self._exp(self._floored(values), name)

    def exp_down_to_zero(self, values: ir.Value, name: str) -> ir.Value:
        """`exp` for a factor of something that may be infinite, where a tiny number cannot stand in for 0."""
        result = self.exp(values, name)
        if not self.target.has("exp_underflow"):
            return result
        return self.Where(self.Greater(values, _EXP_FLOOR, name="above_floor"), result, 0.0, name=name)

    def probability(self, log_prob: ir.Value, is_sound: Condition | None) -> ir.Value:
        """`exp(log p)`, and NaN where `log p` is broken. By default that is judged from `log p` itself."""
        floored = self._floored(log_prob)
        prob = self._exp(floored, "softmax")
        return self.restore(prob, math.nan, unless=is_sound or (lambda: is_finite(self, floored)))

    def log_sum_exp(self, shifted: ir.Value, axis: int) -> ir.Value:
        """Of values whose maximum along `axis` is 0."""
        shifted = self._floored(shifted)
        if not (self.target.has("float16_range") and self._is_long(shifted, axis)):
            return self.Log(self.sum(self._exp(shifted, "exp"), axis), name="log_sum")
        # A sum of 65,504 ones overflows, so each block is first reduced to its own log-sum-exp.
        while shape_of(shifted)[-1] != 1:
            blocks, inner = self._in_blocks(shifted, _EXP_FLOOR), [axis + 1]
            peak = self.ReduceMax(blocks, axes=inner, name="block_max")
            total = self.ReduceSum(self._exp(self.Sub(blocks, peak), "block_exp"), axes=inner, name="block_sum")
            total, peak = (self.Squeeze(values, axes=inner) for values in (total, peak))  # QNN has no Log of rank 5.
            shifted = self.Add(self.Log(total), peak, name="block_log_sum")
        return shifted

    def fit_for(self, dtype: str, values: ir.Value, source: ir.Value | None = None) -> ir.Value:
        """What QNN holds in place of a number beyond float16 would be read as NaN. A NaN in `source` stays one."""
        if dtype != "float16" or not self.target.has("no_infinity"):
            return values
        shrunk, limit = self.comparable(values), 2.0**16 * _SHRINK
        signed = choice(self, self.Less(shrunk, 0.0), -math.inf, math.inf, values, "signed_infinity")
        signed = signed if source is None else self.with_nan_of(source, signed)
        return self.Where(self.Greater(self.Abs(shrunk), limit), signed, values, name="overflowed")

    def log_near_one(self, values: ir.Value) -> ir.Value:
        """A device's `Log` of a number near 1 is no finer than that number, although the result is tiny."""
        return self.log1p(self.Sub(values, 1.0), values)

    def log1p(self, values: ir.Value, plus_one: ir.Value | None = None) -> ir.Value:
        """`log(1 + x)`. Near 0 that sum loses `x`, so there it is `2·atanh(x / (2 + x))`, by its series."""
        ratio = self.Div(values, self.Add(values, 2.0), name="ratio")
        square = self.Mul(ratio, ratio, name="square")
        series = self.Mul(ratio, self.Add(self.Mul(square, self.Add(self.Mul(square, 2 / 5), 2 / 3)), 2.0))
        is_near = self.Less(self.Abs(values), 0.01 if dtype_of(values) == "float64" else 0.2, name="near_zero")
        return self.Where(is_near, series, self.Log(plus_one or self.Add(values, 1.0)), name="log1p")

    def in_two_parts(self, scale: float) -> tuple[float, float]:
        """A scale's part that values of up to about 1 take at once, so that they do not underflow, and the rest."""
        early = min(max(scale, 1.0), _EARLY_SCALE) if self.target.has("float16_range") else scale
        return early, scale / early

    def with_nan_of(self, source: ir.Value, result: ir.Value) -> ir.Value:
        """NaN where `source` is, on a device that takes NaN for a number a little beyond its infinity."""

        def is_nan() -> ir.Value:
            shrunk = self.comparable(source)  # A real infinity stays infinite.
            beyond = self.Where(is_finite(self, source), 0.0, self.Where(is_finite(self, shrunk), shrunk, 0.0))
            beyond = self.Where(self.Less(beyond, _MASKED * _SHRINK, name="masked"), 0.0, self.Abs(beyond))
            return self.Greater(beyond, 2.0**16 * _SHRINK, name="is_nan")

        return self.restore(result, math.nan, where=is_nan)

    def comparable(self, values: ir.Value) -> ir.Value:
        """With the same signs. QNN's stand-in for a float32 infinity is neither above nor below 0."""
        return self.times(values, _SHRINK if self.target.has("no_infinity") else 1.0, "shrunk")

    def _exp(self, values: ir.Value, name: str) -> ir.Value:
        return self._nan_kept(values, self.Exp(values, name=name))

    def _floored(self, values: ir.Value) -> ir.Value:
        if not self.target.has("exp_underflow"):
            return values
        return self._nan_kept(values, self.Max(values, _EXP_FLOOR, name="floored"))

    def _nan_kept(self, source: ir.Value, result: ir.Value) -> ir.Value:
        if not self.target.has("drops_nan"):
            return result
        # Times zero, because a device without NaN finds -inf unequal to itself too, and must keep `result`.
        spoilt = self.Add(self.Mul(source, 0.0, name="nan_or_zero"), result, name="spoilt")
        return self.Where(self.Equal(source, source, name="is_number"), result, spoilt, name="nan_kept")

    def restore(
        self, values: ir.Value, special: float, *, where: Condition | None = None, unless: Condition | None = None
    ) -> ir.Value:
        """Say where `values` are an infinity or NaN, which a device without them leaves as a plausible number."""
        if not self.target.has("no_infinity"):
            return values
        if where is not None:
            return self.Where(where(), special, values, name="restored")
        assert unless is not None
        return self.Where(unless(), values, special, name="restored")

    def look_up(self, vector: ir.Value, index: ir.Value, name: str) -> ir.Value:
        """`vector[index]`, in the shape of `index`."""
        if not self.target.has("gather_order"):
            return self.Gather(vector, index, name=name)
        found = self.Gather(vector, self.Reshape(index, [-1], name="indices"))
        return self.Reshape(found, list(shape_of(index)), name=name)

    def pick(self, values: ir.Value, index: ir.Value, axis: int, is_index: Condition) -> ir.Value:
        """The value at `index` along `axis`. `is_index` marks the same places, for a target that cannot gather."""
        if self.target.supports("GatherElements", dtype_of(values)):
            return self.GatherElements(values, index, axis=axis, name="at_label")
        values = self.cast(values, working_type(dtype_of(values)))
        *outer, length = (fixed(size) or 0 for size in shape_of(values))
        size = math.prod(outer) * length
        if axis == len(outer) and length > self.target.sum_block and 0 < size < 2**31:
            starts = self.constant(np.arange(0, size, length).reshape(*outer, 1), dtype_of(index), "starts")
            offset = self.Add(index, starts, name="offset")
            return self.look_up(self.Reshape(values, [-1], name="line"), offset, "at_label")
        # One term is not zero, so this sum is exact.
        return self.sum(self.Where(is_index(), values, 0.0, name="label_only"), axis)

    def slices_as_float(self, labels: ir.Value) -> bool:
        return dtype_of(labels) in self.target.refused_types.get("Slice", ()) and self.target.precision == "float32"

    def slice_labels(self, labels: ir.Value, *bounds: object, name: str = "sliced") -> ir.Value:
        """Float32 holds every class number, for a target that cannot slice integers."""
        held = self.cast(labels, "float32") if self.slices_as_float(labels) else labels
        return self.cast(self.Slice(held, *bounds, name=name), dtype_of(labels))

    def is_ignored(self, label: ir.Value, ignore_index: int) -> ir.Value:
        if self.target.has("narrow_int64") and not can_hold("int32", ignore_index):
            found = f"target {self.target.name!r} cuts labels to 32 bits"
            raise UnsupportedError(f"{found}, so ignore_index cannot be {ignore_index}")
        return self.Equal(label, ignore_index, name="ignored")

    @property
    def lift(self) -> float:
        """A factor for both sides of a division by a probability."""
        return _LIFT if self.target.has("float16_range") else 1.0

    def lifted_divisors(self, prob: ir.Value) -> tuple[ir.Value | None, ir.Value]:
        """Two factors of `lift·p`. After a division by the first, no value is larger than the quotient will be."""
        if self.lift == 1:
            return None, prob
        lifted = self.Mul(prob, self.lift, name="lifted")
        is_large = self.Greater(self.Where(is_finite(self, lifted), lifted, 0.0), 1.0, name="large")
        early_divisor = self.Where(is_large, lifted, 1.0, name="early_divisor")
        return early_divisor, self.Where(is_large, 1.0, lifted, name="divisor")

    def still_overflowed(self, before: ir.Value, after: ir.Value) -> ir.Value:
        """A stand-in for infinity that is made smaller would pass for a number."""
        return self.Where(is_finite(self, before), after, before) if self.target.has("no_infinity") else after

    def unit_of(self, factors: Sequence[float]) -> float:
        """What to divide known factors by. In float16 a large one overflows its product, and a small one vanishes."""
        return (heaviest(factors) or 1.0) if self.target.has("float16_range") else 1.0

    def heaviest(self, factors: ir.Value, axis: int = 0) -> ir.Value:
        return self.ReduceMax(self.Abs(factors), axes=[axis], name="heaviest")

    def in_own_unit(self, factors: ir.Value) -> tuple[ir.Value, ir.Value | None]:
        """`unit_of` at run time: a vector of factors over their unit, and that unit unless it is 1."""
        if not self.target.has("float16_range"):
            return factors, None
        unit = or_one(self, self.heaviest(factors))
        # The reciprocal of a large number is flushed to zero, so both sides shrink first.
        step = choice(self, self.Greater(unit, _LARGE), 1 / _LARGE, 1.0, unit, "step")
        return self.Div(self.Mul(factors, step), self.Mul(unit, step), name="in_own_unit"), unit

    def excess_of(self, factors: ir.Value, limit: float) -> ir.Value | None:
        """What brings run-time factors down to `limit`, where float16 could not hold their products."""
        if not self.target.has("float16_range"):
            return None
        most = self.heaviest(self.Reshape(factors, [-1], name="line"))
        return self.Max(self.Mul(most, 1 / limit), 1.0, name="excess")

    def log_softmax_may_drift(self, dtype: str, classes: int | None) -> bool:
        """Whether ONNX Runtime's LogSoftmax can leave the tolerance.

        In float32 its running sum drops small terms (1.5e-4 off at 50,257 peaked classes).
        In float64 it gives finite numbers for a position with a NaN.
        """
        if self.target.has("float16_range"):
            return False
        return dtype == "float64" or (dtype == "float32" and (classes is None or classes > 1024))

    @property
    def rounds_coarsely(self) -> bool:
        """Whether the difference of two terms near 1 can miss the tolerance."""
        return self.target.has("float16_range")

    @property
    def is_faultless(self) -> bool:
        """Whether a formula may rely on overflow, underflow and NaN being as IEEE 754 has them."""
        return not self.target.hazards


def read_back(target: Target, values: Array) -> Array:
    """A device's output as float64, with infinity in place of the number that stands for it there."""
    values = values.astype(np.float64)
    return np.where(values >= largest("float16"), np.inf, values) if target.has("no_infinity") else values


class MeasuringOps(Ops):
    _outer: "MeasuringOps | None" = None

    @staticmethod
    def suits(target: Target) -> bool:
        return target.tile_bytes is not None and target.operators is None and not target.hazards

    def subgraph(self, name: str) -> Self:
        body = super().subgraph(name)
        body._outer = self
        return body

    def constant(self, numbers: Any, dtype: str, name: str | None = None) -> ir.Value:
        """In the main graph. ONNX Runtime 1.24 fails on a long one in a branch that a fixed batch size decides."""
        make = super().constant if self._outer is None else self._outer.constant
        return make(numbers, dtype, name)

    def sum(self, values: ir.Value, axis: int, scale: float = 1.0) -> ir.Value:
        """On an inner axis, ReduceSum takes four times as long as a product with ones."""
        shape, dtype = shape_of(values), dtype_of(values)
        length = fixed(shape[axis])
        if axis == len(shape) - 1 or length is None or length > MOST_ON_INNER_AXIS or scale != 1:
            return super().sum(values, axis, scale)
        ones = self.constant(np.ones((1, length)), dtype, "ones")
        total = self.MatMul(ones, self.Reshape(values, [*[0] * (axis + 1), -1], name="planes"), name="sum")
        sizes = self.Where(self.constant(np.arange(len(shape)) == axis, "bool"), 1, self.Shape(values), name="sizes")
        return declare(self.Reshape(total, sizes, name="sum"), dtype, resized(shape, axis, 1))

    def max(self, values: ir.Value, axis: int) -> ir.Value:
        """The prediction needs the same ArgMax, so this saves a pass."""
        return self.GatherElements(values, self.arg_max(values, axis), axis=axis, name="max")

    def arg_max(self, values: ir.Value, axis: int) -> ir.Value:
        def first_of_highest() -> ir.Value:
            some, places = self.with_highest(values, axis, 1)
            found = self.ArgMax(some, axis=axis, name="prediction")
            return found if places is None else self.cast(self.GatherElements(places, found, axis=axis), "int64")

        return self._once(values, f"arg_max along {axis}", first_of_highest)

    def with_highest(self, values: ir.Value, axis: int, count: int) -> tuple[ir.Value, ir.Value | None]:
        """A long row is cut into runs, and those with the highest maxima are kept. One ReduceMax is the only pass."""
        *outer, length = shape_of(values)
        is_long = axis == len(outer) == 1 and self.opset >= 12 and self._is_long(values, axis)
        if not (is_long and isinstance(length, int) and (parts := divisor_of(length, MOST_ON_INNER_AXIS, 2 * count))):
            return values, None
        runs = self.Reshape(values, [0, parts, length // parts], name="runs")
        maxima = self._once(values, "maxima of runs", lambda: self.ReduceMax(runs, axes=[2], keepdims=0, name="maxima"))
        _, best = self.node("TopK", [maxima, [count]], ["highest", "best_runs"])
        numbers = self.constant(np.arange(length).reshape(parts, -1), "int32", "numbers_in_runs")
        kept = self.GatherND(runs, self.Unsqueeze(best, axes=[2]), batch_dims=1), self.Gather(numbers, best)
        some, places = (self.Reshape(each, [0, count * length // parts], name="kept_runs") for each in kept)
        return some, places

    def _once(self, values: ir.Value, what: str, make: Callable[[], ir.Value]) -> ir.Value:
        """The runtime merges no twin nodes within a loop's body."""
        if what not in values.meta or not self.made(values.meta[what]):
            values.meta[what] = make()
        return cast(ir.Value, values.meta[what])
