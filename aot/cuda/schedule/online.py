"""Softmax and variance as single reductions, so that a looped row is read once for them."""

import math
from collections.abc import Sequence

from aot.cuda.functions import rough_exp
from aot.ir.dtypes import DType
from aot.ir.expr import (
    Apply,
    Cast,
    Const,
    Expr,
    IndexValue,
    apply,
    at_least,
    cast,
    const,
    fma,
    select,
)
from aot.ir.index import (
    is_nonnegative,
    points_in,
)
from aot.ir.kernel import Kernel
from aot.ir.node import find, replace
from aot.ir.ops import Op
from aot.ir.reduce import Combiner, Reduce, Values, combiner, elementary


def exponential_sum(dtype: DType) -> Combiner:
    """Over (the largest x, the sum of exp(x - that))."""

    def combine(left: Values, right: Values) -> Values:
        (a, a_sum), (b, b_sum) = left, right
        # Equal infinities have no difference.
        ratio = select(a.eq(b), 1, small_exp(-abs(a - b)))
        total = select(a < b, a_sum * ratio + b_sum, b_sum * ratio + a_sum)
        return apply(Op.MAX, a, b), total

    return combiner([const(-math.inf, dtype), const(0, dtype)], combine)


def welford(dtype: DType) -> Combiner:
    """Over (a centre near the mean, the sums of deviations from it and of their squares, count).

    The deviations make up for the centre's rounding, which matters where the mean is far from 0.
    """

    def combine(left: Values, right: Values) -> Values:
        count = left[3] + right[3]
        centre = left[0] + (right[0] - left[0]) * share_of(right[3], count)
        (a, a_squares), (b, b_squares) = _around(centre, left), _around(centre, right)
        return centre, a + b, a_squares + b_squares, count

    return combiner([const(0, dtype)] * 4, combine)


def _around(centre: Expr, moments: Values) -> Values:
    """The sums of deviations and of their squares, from another centre."""
    old, deviations, squares, count = moments
    moved = fma(old - centre, count, deviations)
    return moved, fma(old - centre, deviations + moved, squares)


def small_exp(x: Expr) -> Expr:
    """exp(x) for x <= 0, to add to at least 1: the error grows more slowly than the term falls."""
    if x.dtype is DType.float32:
        return rough_exp(x, subnormals=False)
    return apply(Op.EXP, x)


def share_of(part: Expr, count: Expr) -> Expr:
    return part / apply(Op.MAX, count, 1)


def in_fewer_passes(kernel: Kernel) -> Kernel:
    """Joins each sum of exponentials or of squared deviations to the pass that finds its centre."""
    for reduce in find(Reduce, kernel):
        if joined := _joined(reduce):
            return in_fewer_passes(replace(kernel, joined))
    return kernel


def _joined(reduce: Reduce) -> dict[Expr, Expr] | None:
    term, axes = reduce.operands[0], reduce.axes
    dtype = term.dtype
    if not dtype.is_float or dtype.is_narrow_float:
        return None
    if reduce.combiner is not elementary(Op.ADD, dtype):
        return None
    match term:
        case Apply(_, Op.EXP, (Apply(_, Op.SUB, (x, centre)),)):
            (peak,) = Reduce(axes, (x,), elementary(Op.MAX, dtype)).components
            is_sound = follows_peak(centre, peak)
        case Apply(_, Op.MUL, (Apply(_, Op.SUB, (x, centre)) as left, right)) if left is right:
            summed = (x, cast(x, DType.float64))
            sums = [Reduce(axes, (y,), elementary(Op.ADD, y.dtype)).components[0] for y in summed]
            is_sound = _follows_sum(centre, sums)
        case _:
            return None
    if not (is_sound and centre.free.isdisjoint(axes)):
        return None
    zero, one = const(0, dtype), const(1, dtype)
    new: dict[Expr, Expr] = {}
    if term.op is Op.EXP:
        largest, scaled = Reduce(axes, (x, one), exponential_sum(dtype)).components
        new[peak] = largest
        totals = {reduce: scaled * apply(Op.EXP, largest - replace(centre, new))}
    else:
        moments = Reduce(axes, (x, zero, zero, one), welford(dtype)).components
        deviations = Reduce(axes, (x - centre,), reduce.combiner)
        totals = dict(zip((deviations, reduce), _around(centre, moments), strict=True))
    any_terms = at_least(points_in(axes), 1)
    return new | {old.components[0]: select(any_terms, total, 0) for old, total in totals.items()}


def follows_peak(centre: Expr, peak: Expr) -> bool:
    """Whether the centre is made of the peak, and can be -inf only where the peak is.

    Otherwise a term at -inf would be NaN, and the running sum takes it for 0.
    """
    match centre:
        case Apply(_, Op.MAX, operands):
            return any(follows_peak(x, peak) for x in operands)
        case Apply(_, Op.SELECT, (_, Const(_, value), other)):
            return math.isfinite(value) and follows_peak(other, peak)
    return centre is peak


def _follows_sum(centre: Expr, sums: Sequence[Expr]) -> bool:
    """Whether the centre is one of the sums, times factors that are never negative.

    Only then must an infinite element make the deviations NaN, as it makes the running moments.
    """
    match centre:
        case Cast(dtype, operand) if dtype.is_float:
            return _follows_sum(operand, sums)
        case Apply(_, Op.MUL | Op.DIV, (scaled, factor)) if _is_never_negative(factor):
            return _follows_sum(scaled, sums)
        case Apply(_, Op.MUL, (factor, scaled)) if _is_never_negative(factor):
            return _follows_sum(scaled, sums)
    return centre in sums


def _is_never_negative(factor: Expr) -> bool:
    match factor:
        case Const(_, value):
            return value > 0
        case IndexValue(_, index):
            return is_nonnegative(index)
        case Apply(_, Op.MUL | Op.DIV, operands):
            return all(map(_is_never_negative, operands))
    return False
