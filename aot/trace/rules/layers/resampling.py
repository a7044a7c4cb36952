"""`F.interpolate`, one dimension after another. Coordinates are rounded as eager rounds them.

A factor such as 1.1 may leave a size as it is. Some of eager's kernels then ignore the factor, and
a gradient's kernel may differ in that from its op's.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from aot.ir.dtypes import DType
from aot.ir.expr import (
    FALSE,
    TRUE,
    Expr,
    all_of,
    apply,
    at_least,
    cast,
    const,
    fma,
    index_value,
    same_index,
    select,
)
from aot.ir.index import Index, IndexLike, Indirect, as_index, ceil_divide, total
from aot.ir.ops import Op
from aot.trace.dtypes import Scalar, convert
from aot.trace.refusal import refuse
from aot.trace.rules.build import fold_with, reduce_dims, require_filled
from aot.trace.rules.pointwise.arithmetic import clamp, larger, multiply_add
from aot.trace.rules.table import Step, rule
from aot.trace.sizes.conditions import negated
from aot.trace.sizes.ratios import scaled_down
from aot.trace.tensors.maps import Position, spliced
from aot.trace.tensors.view import View, generate

# The most that the sides of a small image add up to.
_SMALL_IMAGE = 128


@dataclass(frozen=True)
class _Axis:
    dim: int
    old: Index
    new: Index
    factor: Scalar | None
    aligns_corners: bool
    # Whether each output pixel is taken from its own place, whatever the factor.
    is_copied: Expr = FALSE

    def ratio(self, dtype: DType) -> Expr:
        """Input pixels for each output pixel."""
        if self.aligns_corners:
            spans = index_value(self.old - 1, dtype) / index_value(self.new - 1, dtype)
            return select(at_least(self.new, 2), spans, 0)
        if self.factor is not None:
            return select(self.is_copied, 1, cast(1 / convert(self.factor, DType.float64), dtype))
        return index_value(self.old, dtype) / index_value(self.new, dtype)

    def centre(self, at: Index, dtype: DType) -> Expr:
        if self.aligns_corners:
            return self.ratio(dtype) * index_value(at, dtype)
        ratio, middle = self.ratio(dtype), index_value(at, dtype) + 0.5
        if isinstance(self.factor, int | float) and math.frexp(self.factor)[0] == 0.5:
            return ratio * middle - 0.5  # the product is exact
        return multiply_add(ratio, middle, -0.5)

    def read(self, x: View, index: Position, place: Expr) -> Expr:
        """At a whole-numbered place, or the nearest edge."""
        return x.load(spliced(index, self.dim, Indirect(self.nearest(place), self.old)))

    def nearest(self, place: Expr) -> Expr:
        return clamp(cast(place, DType.int64), 0, index_value(self.old - 1))


def _axes(
    step: Step,
    x: View,
    sizes: Sequence[IndexLike] | None,
    factors: Sequence[Scalar | None] | None,
    aligns_corners: bool,
) -> list[_Axis]:
    require_filled(step, x)
    axes = []
    for at, old in enumerate(x.shape[2:]):
        factor = factors[at] if factors else None
        if isinstance(factor, int | float) and factor <= 0:  # eager's way of giving none
            factor = None
        new = as_index(sizes[at]) if sizes else _scaled(step, old, _known(factor))
        step.path.require(at_least(new, 1))
        axes.append(_Axis(2 + at, old, new, factor, aligns_corners))
    return axes


def _scaled(step: Step, extent: Index, factor: float) -> Index:
    return scaled_down(extent, factor) or as_index(math.floor(step.path.pin(extent) * factor))


def _known(factor: Scalar | None) -> float:
    if not isinstance(factor, int | float):
        raise refuse(
            "a scale factor must be known at build time", "Give `size`, or use `constants`."
        )
    return factor


def _is_gradient(step: Step) -> bool:
    return step.name.endswith("_backward")


def _runs_by_pixels(step: Step, x: View, axes: Sequence[_Axis]) -> Expr:
    """Whether eager takes its kernel for channels-last images, whose places are all float32."""
    if _is_gradient(step):
        return TRUE
    is_small = at_least(_SMALL_IMAGE, total(axis.new for axis in axes)) if len(axes) == 2 else FALSE
    layout = {2: torch.channels_last, 3: torch.channels_last_3d}.get(len(axes))
    example = step.examples[0]
    if layout and example.is_contiguous(memory_format=layout) and not example.is_contiguous():
        return is_small | at_least(x.shape[1], 4)
    return is_small


def _nearest(
    step: Step, x: View, sizes: Sequence[IndexLike] | None, *factors: Scalar | None
) -> View:
    axes = _axes(step, x, sizes, _listed(factors), False)
    is_exact, by_pixels = "exact" in step.name, _runs_by_pixels(step, x, axes)
    dtype = step.working if step.dtype.is_float else DType.float32

    def source(axis: _Axis, at: Index) -> Expr:
        place = index_value(at, DType.float32) + 0.5 if is_exact else index_value(at, DType.float32)
        place *= axis.ratio(DType.float32)
        for times in (1, 2) if axis.factor and not is_exact else ():
            is_plain = by_pixels & same_index(axis.new, axis.old * times)
            place = select(is_plain, index_value(at // times, place.dtype), place)
        if not is_exact and dtype is DType.float32:
            return place
        if is_exact:
            general = larger(axis.centre(at, dtype), 0) + 0.5
        else:
            general = index_value(at, dtype) * axis.ratio(dtype)
        return select(by_pixels, place, cast(general, DType.float32))

    def resampled(x: View, axis: _Axis) -> View:
        times = (axis.new // axis.old).constant
        is_whole = times in (1, 2, 4, 8) and axis.old * times is axis.new

        def at(index: Position) -> Expr:
            if times and is_whole and axis.factor in (None, times):
                return x.load(spliced(index, axis.dim, index[axis.dim] // times))
            return axis.read(x, index, source(axis, index[axis.dim]))

        return generate(spliced(x.shape, axis.dim, axis.new), at).typed(x.dtype)

    return functools.reduce(resampled, axes, x)


def _listed(factors: Sequence[object]) -> Sequence[Scalar | None] | None:
    """Factors come as one list, or one by one."""
    return factors[0] if len(factors) == 1 and isinstance(factors[0], list | None) else factors  # type: ignore[return-value]


def _triangle(distance: Expr) -> Expr:
    return larger(1 - abs(distance), 0)


def _cubic_near(a: float, x: Expr) -> Expr:
    return ((a + 2) * x - (a + 3)) * x * x + 1


def _cubic_far(a: float, x: Expr) -> Expr:
    return ((a * x - 5 * a) * x + 8 * a) * x - 4 * a


def _cubic(distance: Expr) -> Expr:
    x = abs(distance)
    return select(x < 1, _cubic_near(-0.5, x), select(x < 2, _cubic_far(-0.5, x), 0))


def tap_weights(past: Expr, is_cubic: bool) -> dict[int, Expr]:
    """For a place that lies so far past tap 0."""
    if not is_cubic:
        return {0: 1 - past, 1: past}
    before, after = _cubic_far(-0.75, past + 1), _cubic_far(-0.75, 2 - past)
    return {-1: before, 0: _cubic_near(-0.75, past), 1: _cubic_near(-0.75, 1 - past), 2: after}


def weighted_sum(terms: Iterable[tuple[Expr, Expr]]) -> Expr:
    (weight, value), *rest = terms
    summed = weight * value
    for weight, value in rest:
        summed = fma(weight, value, summed)
    return summed


def _interpolated(step: Step, x: View, axis: _Axis) -> View:
    """Eager multiplies by weights of 0 too, so it matters which pixels those taps read."""
    dtype, is_cubic = step.working, "cubic" in step.name

    def at(index: Position) -> Expr:
        centre = axis.centre(index[axis.dim], dtype)
        centre = centre if is_cubic else larger(centre, 0)
        whole = cast(apply(Op.FLOOR, cast(centre, DType.float32)), dtype)
        below = clamp(whole, None, index_value(axis.old - 1, dtype))

        def pixel(tap: int) -> Expr:
            if tap and not is_cubic:
                return axis.read(x, index, select(axis.is_copied, below, below + tap))
            return axis.read(x, index, below + tap if tap else below)

        weights = tap_weights(clamp(centre - below, 0, 1), is_cubic)
        mixed = weighted_sum((weight, pixel(tap)) for tap, weight in weights.items())
        return select(axis.is_copied, pixel(0), mixed) if is_cubic else mixed

    return generate(spliced(x.shape, axis.dim, axis.new), at)


def _antialiased(step: Step, x: View, axis: _Axis) -> View:
    """The filter widens with the ratio, and its weights are scaled to sum to 1."""
    dtype = step.working if x.dtype.is_float else DType.float64
    kernel, radius = (_cubic, 2) if "cubic" in step.name else (_triangle, 1)
    ratio = axis.ratio(dtype)
    width = larger(ratio, 1)
    taps = 2 * radius * _ratio_bound(axis) + 1

    def tapped(at: Index, tap: Index) -> tuple[Expr, Expr, Expr]:
        """The tap's place, its distance from the centre, and whether eager reads it."""
        middle = index_value(at, dtype) + 0.5
        first, end = (apply(Op.TRUNC, ratio * middle + width * n + 0.5) for n in (-radius, radius))
        place = larger(first, 0) + index_value(tap, dtype)
        inside = place < clamp(end, None, index_value(axis.old, dtype))
        is_read = select(axis.is_copied, place.eq(index_value(at, dtype)), inside)
        return place, (place - ratio * middle + 0.5) * (1 / width), is_read

    def unscaled(at: Index, tap: Index) -> Expr:
        _, distance, is_read = tapped(at, tap)
        return select(is_read, kernel(distance), 0)

    totals = fold_with(Op.ADD, dtype, [axis.new], [taps], lambda i, r: unscaled(*i, *r))
    weights = generate([axis.new, taps], lambda i: unscaled(*i) / totals.load(i[:1]))
    bits = None if x.dtype.is_float else _fraction_bits(weights)
    factors = weights if bits is None else _in_fixed_point(weights, bits)

    # Whole rows share these. Along a row, back ends tabulate them in the layout that suits them.
    places = generate([axis.new, taps], lambda i: axis.nearest(tapped(*i)[0]))
    are_read = generate([axis.new, taps], lambda i: tapped(*i)[2])

    def term(index: Position, inner: Position) -> Expr:
        at = index[axis.dim], *inner
        place, _, is_read = tapped(*at)
        pixel = axis.read(x, index, place)
        if axis.dim < x.rank - 1:
            is_read = are_read.load(at)
            pixel = x.load(spliced(index, axis.dim, Indirect(places.load(at), axis.old)))
        product = factors.load(at) * cast(pixel, factors.dtype)
        return product if bits else select(is_read, product, 0)

    shape = spliced(x.shape, axis.dim, axis.new)
    sums = fold_with(Op.ADD, factors.dtype, shape, [taps], term)
    if bits is None:
        return sums
    half = (const(1, bits.dtype) << bits) >> 1
    return generate(shape, lambda i: cast(clamp((sums.load(i) + half) >> bits, 0, 255), x.dtype))


def _fraction_bits(weights: View) -> Expr:
    """Eager scales the weights of bytes by the most, up to 22 bits, that keeps them in an int16."""
    largest = reduce_dims(Op.MAX, weights, [0, 1]).load([0, 0])

    def fits(_: Position, inner: Position) -> Expr:
        scale = cast(const(2, DType.int32) << index_value(inner[0], DType.int32), weights.dtype)
        return cast(largest * scale + 0.5 < 1 << 15, DType.int32)

    return fold_with(Op.ADD, DType.int32, [], [22], fits).load([])


def _in_fixed_point(weights: View, bits: Expr) -> View:
    def at(index: Position) -> Expr:
        scaled = weights.load(index) * cast(const(1, bits.dtype) << bits, weights.dtype)
        return cast(select(scaled < 0, scaled - 0.5, scaled + 0.5), DType.int32)

    return generate(weights.shape, at)


def _ratio_bound(axis: _Axis) -> IndexLike:
    if axis.aligns_corners:
        return 2 * ceil_divide(axis.old, axis.new)
    if axis.factor is None:
        return ceil_divide(axis.old, axis.new)
    return math.ceil(1 / _known(axis.factor))


def _smooth(
    step: Step,
    x: View,
    sizes: Sequence[IndexLike] | None,
    aligns_corners: bool,
    *factors: Scalar | None,
) -> View:
    if not x.dtype.is_float and "_aa" not in step.name:
        raise refuse(
            f"eager interpolates {x.dtype} in a fixed point of its own",
            "Pass antialias=True, or cast to float, interpolate, then round and cast back.",
        )
    resample = _antialiased if "_aa" in step.name else _interpolated
    axes = _axes(step, x, sizes, _listed(factors), aligns_corners)
    copies = [same_index(axis.new, axis.old) for axis in axes]
    copies = [FALSE if step.path.knows(negated(copy)) else copy for copy in copies]
    if resample is _interpolated and "cubic" in step.name:
        copies = [all_of(*copies) if _is_gradient(step) else FALSE] * len(axes)
    elif resample is _antialiased and _is_gradient(step):
        copies = [FALSE] * len(axes)
    axes = [replace(axis, is_copied=copy) for axis, copy in zip(axes, copies, strict=True)]
    return functools.reduce(functools.partial(resample, step), reversed(axes), x)


for _rank in (1, 2, 3):
    rule(f"upsample_nearest{_rank}d", f"_upsample_nearest_exact{_rank}d")(_nearest)
rule("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d")(
    _smooth
)
rule("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa")(_smooth)
