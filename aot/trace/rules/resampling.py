"""`F.interpolate`, one dimension after another. Coordinates are rounded as eager rounds them.

A factor such as 1.1 may leave a size as it is. Some of eager's kernels then ignore the factor, and
a gradient's kernel may differ in that from its op's.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from aot.ir.dtypes import DType
from aot.ir.expr import (
    FALSE,
    TRUE,
    Expr,
    all_of,
    apply,
    at_least,
    cast,
    index_value,
    same_index,
    select,
)
from aot.ir.index import Index, IndexLike, Indirect, as_index, ceil_divide, total
from aot.ir.ops import Op
from aot.trace.dtypes import Scalar, convert
from aot.trace.numbers import scaled_down
from aot.trace.refusal import refuse
from aot.trace.rules.arithmetic import clamp, larger
from aot.trace.rules.build import fold_with
from aot.trace.rules.table import Step, rule
from aot.trace.view import Position, View, generate, spliced

# The most that the sides of a small image add up to.
_SMALL_IMAGE = 128
# As `F.grid_sample` numbers them.
_NEAREST_MODE, _ZERO_PADDING, _REFLECTION_PADDING = 1, 0, 2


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
        return self.ratio(dtype) * (index_value(at, dtype) + 0.5) - 0.5

    def read(self, x: View, index: Position, place: Expr) -> Expr:
        """At a whole-numbered place, or the nearest edge."""
        inside = clamp(cast(place, DType.int64), 0, index_value(self.old - 1))
        return x.load(spliced(index, self.dim, Indirect(inside, self.old)))


def _axes(
    step: Step,
    x: View,
    sizes: Sequence[IndexLike] | None,
    factors: Sequence[Scalar | None] | None,
    aligns_corners: bool,
) -> list[_Axis]:
    axes = []
    for at, old in enumerate(x.shape[2:]):
        factor = factors[at] if factors else None
        new = as_index(sizes[at]) if sizes else _scaled(step, old, factor)
        step.path.require(at_least(old, 1), at_least(new, 1))
        axes.append(_Axis(2 + at, old, new, factor, aligns_corners))
    return axes


def _scaled(step: Step, extent: Index, factor: Scalar | None) -> Index:
    if not isinstance(factor, int | float):
        raise refuse(
            "a scale factor must be known at build time", "Give `size`, or use `constants`."
        )
    return scaled_down(extent, factor) or as_index(math.floor(step.path.pin(extent) * factor))


def _is_gradient(step: Step) -> bool:
    return step.name.endswith("_backward")


def _nearest(
    step: Step, x: View, sizes: Sequence[IndexLike] | None, *factors: Scalar | None
) -> View:
    axes = _axes(step, x, sizes, _listed(factors), False)
    is_exact = "exact" in step.name
    is_small = at_least(_SMALL_IMAGE, total(axis.new for axis in axes)) if len(axes) == 2 else FALSE
    ignores_factor = TRUE if _is_gradient(step) else is_small

    def resampled(x: View, axis: _Axis) -> View:
        def at(index: Position) -> Expr:
            place, times = index[axis.dim], (axis.new // axis.old).constant
            if (
                times in (1, 2, 4, 8)
                and axis.old * times is axis.new
                and axis.factor in (None, times)
            ):
                return x.load(spliced(index, axis.dim, place // times))
            centre = index_value(place, DType.float32) + (0.5 if is_exact else 0)
            source = centre * axis.ratio(DType.float32)
            for times in (1, 2) if axis.factor and not is_exact else ():
                is_plain = ignores_factor & same_index(axis.new, axis.old * times)
                source = select(is_plain, index_value(place // times, source.dtype), source)
            return axis.read(x, index, source)

        return generate(spliced(x.shape, axis.dim, axis.new), at).typed(x.dtype)

    return functools.reduce(resampled, axes, x)


def _listed(factors: Sequence[object]) -> Sequence[Scalar | None] | None:
    """Factors come as one list, or one by one."""
    return factors[0] if len(factors) == 1 and isinstance(factors[0], list | None) else factors  # type: ignore[return-value]


def _triangle(distance: Expr) -> Expr:
    return larger(1 - abs(distance), 0)


def _cubic(sharpness: float, distance: Expr) -> Expr:
    x, a = abs(distance), sharpness
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a
    return select(x < 1, near, select(x < 2, far, 0))


def _interpolated(step: Step, x: View, axis: _Axis) -> View:
    dtype, is_cubic = step.working, "cubic" in step.name

    def at(index: Position) -> Expr:
        centre = axis.centre(index[axis.dim], dtype)
        centre = centre if is_cubic else larger(centre, 0)
        below = clamp(apply(Op.FLOOR, centre), None, index_value(axis.old - 1, dtype))
        past = clamp(centre - below, 0, 1)
        weights = {0: 1 - past, 1: past}
        if is_cubic:
            weights = {tap: _cubic(-0.75, past - tap) for tap in range(-1, 3)}
        terms = (weight * axis.read(x, index, below + tap) for tap, weight in weights.items())
        return functools.reduce(Expr.__add__, terms)

    return generate(spliced(x.shape, axis.dim, axis.new), at)


def _antialiased(step: Step, x: View, axis: _Axis) -> View:
    """The filter widens with the ratio, and its weights are scaled to sum to 1."""
    dtype, radius = step.working, 2 if "cubic" in step.name else 1
    kernel: Callable[[Expr], Expr] = functools.partial(_cubic, -0.5) if radius == 2 else _triangle
    ratio = axis.ratio(dtype)
    width = larger(ratio, 1)
    # The corners or a factor may make the ratio up to twice that of the sizes.
    slack = 2 if axis.aligns_corners or axis.factor is not None else 1
    taps = 2 * radius * slack * ceil_divide(axis.old, axis.new) + 1

    def weighted(at: Index, tap: Index) -> tuple[Expr, Expr]:
        centre = ratio * (index_value(at, dtype) + 0.5)
        place = larger(apply(Op.TRUNC, centre - width * radius + 0.5), 0) + index_value(tap, dtype)
        end = clamp(
            apply(Op.TRUNC, centre + width * radius + 0.5), None, index_value(axis.old, dtype)
        )
        return select(place < end, kernel((place - centre + 0.5) / width), 0), place

    def term(index: Position, inner: Position) -> Expr:
        weight, place = weighted(index[axis.dim], inner[0])
        return select(weight.eq(0), 0, weight * axis.read(x, index, place))

    shape = spliced(x.shape, axis.dim, axis.new)
    totals = fold_with(Op.ADD, dtype, [axis.new], [taps], lambda i, r: weighted(i[0], r[0])[0])
    sums = fold_with(Op.ADD, dtype, shape, [taps], term)
    return generate(shape, lambda index: sums.load(index) / totals.load([index[axis.dim]]))


def _smooth(
    step: Step,
    x: View,
    sizes: Sequence[IndexLike] | None,
    aligns_corners: bool,
    *factors: Scalar | None,
) -> View:
    if not x.dtype.is_float:
        raise refuse(
            f"eager interpolates {x.dtype} in a fixed point of its own",
            "Cast to float, interpolate, then round and cast back.",
        )
    resample = _antialiased if "_aa" in step.name else _interpolated
    axes = _axes(step, x, sizes, _listed(factors), aligns_corners)
    copies = [same_index(axis.new, axis.old) for axis in axes]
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


@rule("grid_sampler_2d")
def _grid_sample(
    step: Step, x: View, grid: View, mode: int, padding: int, aligns_corners: bool
) -> View:
    """Torch's decomposition finds the nearest pixel by other arithmetic, which turns ties."""
    if mode != _NEAREST_MODE:
        return NotImplemented  # type: ignore[no-any-return]
    step.path.require_equal([grid.shape[0], grid.shape[3]], [x.shape[0], 2])
    step.path.require(*(at_least(extent, 1) for extent in x.shape[2:]))
    step.roundings.decide_on([grid])

    def rounded(value: Scalar) -> Expr:
        return convert(value, step.dtype)

    def pixel(coordinate: Expr, extent: Index) -> tuple[Index, Expr]:
        span, low = (rounded(extent - 1), 0.0) if aligns_corners else (rounded(extent), -0.5)
        place = rounded(rounded(rounded(coordinate + 1) * rounded(span / 2)) + low)
        if padding == _REFLECTION_PADDING:
            far, period = abs(rounded(place - low)), rounded(span * 2)
            rest = rounded(far - rounded(apply(Op.TRUNC, rounded(far / period)) * period))
            place = rounded(apply(Op.MIN, rest, rounded(period - rest)) + low)
        if padding != _ZERO_PADDING:
            place = apply(Op.MIN, select(place > 0, place, 0), rounded(extent - 1))
        place = apply(Op.RINT, place)
        whole = cast(select(abs(place) < 2.0**62, place, -1), DType.int64)
        inside = (whole >= 0) & (whole < index_value(extent))
        return as_index(Indirect(select(inside, whole, 0), extent)), inside

    def at(index: Position) -> Expr:
        image, channel, *point = index
        row, has_row = pixel(grid.load((image, *point, 1)), x.shape[2])
        column, has_column = pixel(grid.load((image, *point, 0)), x.shape[3])
        inside = has_row & has_column
        return select(inside, x.load((image, channel, row, column), inside), 0)

    return generate((*x.shape[:2], *grid.shape[1:3]), at).typed(step.dtype)
