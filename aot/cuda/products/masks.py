"""Which keys an attention's mask leaves to a tile of rows, so that other blocks are skipped."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from aot.cuda.products.block import MatrixBlock, Span, matrix_lane
from aot.cuda.products.matmul import Sum
from aot.cuda.schedule.lanes import Cover, Tile
from aot.cuda.schedule.reductions import gather
from aot.ir.dtypes import DType
from aot.ir.expr import (
    TRUE,
    Apply,
    Cast,
    Const,
    Expr,
    IndexValue,
    NonNegative,
    Round,
    all_of,
    apply,
    cast,
    index_value,
    round_to,
    select,
)
from aot.ir.index import ZERO, Axis, Index, ceil_divide, maximum, minimum
from aot.ir.node import find
from aot.ir.ops import Op
from aot.ir.reduce import combiner, elementary
from aot.loops.tiles import Lane

# The keys that one step of a search through a mask looks at.
_SEARCHED = 512


def without_mask(logit: Expr) -> tuple[Expr, Expr]:
    """The logit where a condition holds, and that condition. Elsewhere the logit is -inf."""
    match logit:
        case Apply(_, Op.SELECT, (live, kept, Const(_, number))) if number == -math.inf:
            kept, others = without_mask(kept)
            return kept, live & others
        case Apply(_, Op.SELECT, (dead, Const(_, number), kept)) if number == -math.inf:
            kept, others = without_mask(kept)
            return kept, ~dead & others
        case Apply(_, Op.ADD, operands):
            (left, left_live), (right, right_live) = map(without_mask, operands)
            if (live := left_live & right_live) is not TRUE:
                terms = [x for x in (left, right) if not (isinstance(x, Const) and x.value == 0)]
                return functools.reduce(Expr.__add__, terms or [left]), live
        case Apply(_, Op.MUL, (scaled, factor)) if is_positive(factor):
            scaled, live = without_mask(scaled)
            return scaled * factor, live
        case Round(_, operand, precision):
            operand, live = without_mask(operand)
            return round_to(operand, precision), live
        case Cast(dtype, operand) if operand.dtype.is_float:
            operand, live = without_mask(operand)
            return cast(operand, dtype), live
    return logit, TRUE


def is_positive(factor: Expr) -> bool:
    return 0 < constant_value(factor) < math.inf


def constant_value(value: Expr) -> float:
    """NaN if it is not known."""
    match value:
        case Const(_, number):
            return number
        case Apply(_, Op.RSQRT | Op.SQRT as op, (Const(_, number),)) if number > 0:
            return math.sqrt(number if op is Op.SQRT else 1 / number)
    return math.nan


def conjuncts(condition: Expr) -> Iterator[Expr]:
    match condition:
        case Apply(_, Op.AND, parts):
            for part in parts:
                yield from conjuncts(part)
        case Apply(_, Op.NOT, (Apply(_, Op.OR, parts),)):
            for part in parts:
                yield from conjuncts(~part)
        case Apply(_, Op.NOT, (Apply(_, Op.LT | Op.LE as op, (a, b)),)) if a.dtype.is_integer:
            yield b <= a if op is Op.LT else b < a
        case _ if condition is not TRUE:
            yield condition


@dataclass(frozen=True)
class KeyRanges:
    """Each runs from its first key to the one after its last, within all keys. It may be empty."""

    # No row has a live key outside this one.
    live: tuple[Expr, Expr]
    # For these keys, every row's mask is the rest of it alone.
    whole: tuple[Expr, Expr]
    rest: Expr


def key_ranges(
    out: MatrixBlock, live: Expr, key: Axis, batch: Cover, rows: Span, dtype: DType
) -> KeyRanges:
    """Writes the code that finds them, as integers of that dtype."""
    first, end = index_value(0, dtype), index_value(key.extent, dtype)
    lows, highs, searched, rest = [first], [end], [], []
    for part in conjuncts(live):
        if bound := _bound(part, key):
            (highs if bound[0] else lows).append(cast(bound[1], dtype))
        elif key in part.free and rows.axis not in part.free and not find(Sum, part):
            searched.append(part)
        else:
            rest.append(part)
    tile = Tile(batch, rows.cover())
    low, high = tile(_extreme(Op.MAX, lows)), tile(_extreme(Op.MIN, highs))
    ends = [(Op.MIN, low), (Op.MAX, high), (Op.MAX, low), (Op.MIN, high)]
    low, high, whole_low, whole_high = (_over_rows(*x, rows) for x in ends)
    if searched:
        start, stop, count = _searched(out, all_of(*searched), key, batch, dtype)
        low, high = apply(Op.MAX, low, start), apply(Op.MIN, high, stop)
        whole_low = apply(Op.MAX, whole_low, start)
        whole_high = select(count.eq(stop - start), apply(Op.MIN, whole_high, stop), 0)
    return KeyRanges((low, high), (whole_low, whole_high), all_of(*rest))


def _extreme(op: Op, values: Sequence[Expr]) -> Expr:
    """The bounds are all within the first, so that matters only if it is alone."""
    return functools.reduce(functools.partial(apply, op), values[1:] or values)


def _over_rows(op: Op, bound: Expr, rows: Span) -> Expr:
    if rows.lane not in bound.free:
        return bound
    how = elementary(op, bound.dtype)
    return gather(how, [(select(rows.inside(), bound, how.identity[0]),)], [rows.lane])[0]


def _bound(condition: Expr, key: Axis) -> tuple[bool, Expr] | None:
    """Whether the condition is `key < bound`, or else `key >= bound`, and that bound."""

    def clipped(index: Index) -> Expr:
        return index_value(minimum(maximum(index, 0), key.extent))

    def clipped_value(value: Expr, after: int) -> Expr:
        last = index_value(key.extent - after)
        return apply(Op.MIN, apply(Op.MAX, value, -after), last) + after

    if find(Sum, condition):
        return None
    match condition:
        case NonNegative(_, margin) if step := (margin.stride(key) or ZERO).constant:
            rest = margin - key * step
            return step < 0, clipped(rest // -step + 1 if step < 0 else ceil_divide(-rest, step))
        case Apply(_, Op.LT | Op.LE as op, (left, right)) if left.dtype is DType.int64:
            position = IndexValue(DType.int64, key + 0)
            if left is position and key not in right.free:
                return True, clipped_value(right, op is Op.LE)
            if right is position and key not in left.free:
                return False, clipped_value(left, op is Op.LT)
    return None


def _searched(
    out: MatrixBlock, live: Expr, key: Axis, batch: Cover, dtype: DType
) -> Sequence[Expr]:
    """Of a mask that rows share: the first live key, the one after the last, and their count."""
    lane: Lane = matrix_lane("column", _SEARCHED)
    starts = [index_value(x, dtype) for x in (key.extent, 0, 0)]
    ways = [elementary(op, dtype) for op in (Op.MIN, Op.MAX, Op.ADD)]
    how = combiner(
        [way.identity[0] for way in ways],
        lambda a, b: tuple(way([x], [y])[0] for way, x, y in zip(ways, a, b, strict=True)),
    )
    found = out.declare("found", starts, [lane])
    with out.loop("search", ceil_divide(key.extent, _SEARCHED)) as step:
        keys = Span(key, lane, step * _SEARCHED)
        is_live = Tile(batch, keys.cover())(live) & keys.inside()
        here = (index_value(x, dtype) for x in (keys.position, keys.position + 1, 1))
        terms = [select(is_live, x, start) for x, start in zip(here, starts, strict=True)]
        out.assign(found, how(found, terms))
    return out.hold(gather(how, [found], [lane]))
