"""Reductions that read a looped row once, and quick ways to reduce one thread's share of a step."""

import math
from collections.abc import Callable, Sequence

from aot.cuda.legalize import LOG2_E, instruction
from aot.ir.dtypes import DType
from aot.ir.expr import Apply, Expr, IndexValue, apply, at_least, cast, const, index_value, select
from aot.ir.index import product
from aot.ir.kernel import Kernel
from aot.ir.node import find, replace
from aot.ir.ops import Op
from aot.ir.reduce import Combiner, Reduce, Values, arg_extremum, combiner, elementary

# A reduce's operands at some points, and where those are inside the domain.
Item = tuple[Values, Expr]
# Combines tuples of values, and then the elements of each vector.
Gather = Callable[[Combiner, Sequence[Values]], Values]


def exponential_sum(dtype: DType) -> Combiner:
    """Over (the largest x, the sum of exp(x - that))."""

    def combine(left: Values, right: Values) -> Values:
        (a, a_sum), (b, b_sum) = left, right
        # Equal infinities have no difference.
        ratio = select(a.eq(b), 1, _small_exp(-abs(a - b)))
        total = select(a < b, a_sum * ratio + b_sum, b_sum * ratio + a_sum)
        return apply(Op.MAX, a, b), total

    return combiner([const(-math.inf, dtype), const(0, dtype)], combine)


def welford(dtype: DType) -> Combiner:
    """Over (mean, sum of squared deviations, count)."""

    def combine(left: Values, right: Values) -> Values:
        (a, a_squares, a_count), (b, b_squares, b_count) = left, right
        count = a_count + b_count
        shift = (b - a) * _share(b_count, count)
        return a + shift, a_squares + b_squares + (b - a) * a_count * shift, count

    return combiner([const(0, dtype)] * 3, combine)


def _small_exp(x: Expr) -> Expr:
    """exp(x) for x <= 0, to add to at least 1: the error grows more slowly than the term falls."""
    if x.dtype is DType.float32:
        return instruction("ex2.approx.ftz.f32", x * LOG2_E)
    return apply(Op.EXP, x)


def _share(part: Expr, count: Expr) -> Expr:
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
            first = Reduce(axes, (x,), elementary(Op.MAX, dtype))
        case Apply(_, Op.MUL, (Apply(_, Op.SUB, (x, centre)) as left, right)) if left is right:
            first = Reduce(axes, (x,), elementary(Op.ADD, dtype))
        case _:
            return None
    if not centre.free.isdisjoint(axes) or first not in find(Reduce, centre):
        return None
    zero, one = const(0, dtype), const(1, dtype)
    new: dict[Expr, Expr] = {}
    if term.op is Op.EXP:
        largest, scaled = Reduce(axes, (x, one), exponential_sum(dtype)).components
        new[first.components[0]] = largest
        total = scaled * apply(Op.EXP, largest - replace(centre, new))
    else:
        mean, squares, count = Reduce(axes, (x, zero, one), welford(dtype)).components
        total = squares + (mean - centre) * (mean - centre) * count
    any_terms = at_least(product(axis.extent for axis in axes), 1)
    return new | {reduce.components[0]: select(any_terms, total, 0)}


def partial(reduce: Reduce, items: Sequence[Item], gather: Gather, wide: bool) -> Values:
    """The items, combined. Knowing the combiner only makes this quicker."""
    dtype = reduce.operands[0].dtype

    def fold(op: Op, values: Sequence[Expr]) -> Expr:
        how = elementary(op, values[0].dtype)
        masked = zip(values, items, strict=True)
        return gather(how, [(select(item[1], x, how.identity[0]),) for x, item in masked])[0]

    xs = [operands[0] for operands, _ in items]
    if dtype in (DType.float32, DType.float64):
        zero, one = const(0, dtype), const(1, dtype)
        if reduce.combiner is exponential_sum(dtype) and reduce.operands[1] is one:
            largest = fold(Op.MAX, xs)
            centre = select(abs(largest).eq(math.inf), 0, largest)
            kept = [select(inside, x, -math.inf) for (x, _), inside in items]
            terms = [(_small_exp(x - centre),) for x in kept]
            return largest, gather(elementary(Op.ADD, dtype), terms)[0]
        if reduce.combiner is welford(dtype) and reduce.operands[1:] == (zero, one):
            count = fold(Op.ADD, [one] * len(items))
            mean = _share(fold(Op.ADD, xs), count)
            return mean, fold(Op.ADD, [(x - mean) * (x - mean) for x in xs]), count
    if not wide and _is_arg_extremum(reduce) and not dtype.is_narrow_float:
        op = Op.MAX if reduce.combiner is arg_extremum(Op.MAX, dtype) else Op.MIN
        best, none = fold(op, xs), DType.int32.highest
        places = [
            select(x.eq(best) | x.ne(x), _narrowed(at), const(none, DType.int32))
            for (x, at), _ in items
        ]
        first = fold(Op.MIN, places)
        return best, select(first.eq(none), DType.int64.highest, cast(first, DType.int64))
    identity = reduce.combiner.identity
    return gather(
        reduce.combiner,
        [
            tuple(map(select, [inside] * len(identity), values, identity))
            for values, inside in items
        ],
    )


def _is_arg_extremum(reduce: Reduce) -> bool:
    dtype = reduce.operands[0].dtype
    if dtype is DType.bool or not isinstance(reduce.operands[-1], IndexValue):
        return False
    return reduce.combiner in (arg_extremum(Op.MAX, dtype), arg_extremum(Op.MIN, dtype))


def _narrowed(position: Expr) -> Expr:
    if isinstance(position, IndexValue):
        return index_value(position.index, DType.int32)
    return cast(position, DType.int32)
