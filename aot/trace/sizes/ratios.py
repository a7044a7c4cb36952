"""Floats that are computed from sizes, as exact indices where no rounding can show."""

import math
from fractions import Fraction

from aot.ir.expr import Apply, Const, Expr, IndexValue, at_least
from aot.ir.index import Index, as_index, is_nonnegative
from aot.ir.launch import GPU_PROPERTIES
from aot.ir.node import find
from aot.ir.ops import Op
from aot.trace.sizes.path import Path


def scaled_down(size: Index, factor: float) -> Index | None:
    """`floor(size * factor)`, where the product's rounding in float64 cannot change it."""
    ratio = Fraction(factor).limit_denominator(1 << 10)
    if not -(2.0**-52) < (ratio - Fraction(factor)) / (ratio or 1) <= 2.0**-54:
        return None
    return size * ratio.numerator // ratio.denominator


def as_ratio(value: Expr) -> tuple[Index, int] | None:
    """A float of sizes alone, as an index over a small power of 2, which no step has rounded."""
    match value:
        case IndexValue(_, size):
            return size, 1
        case Const(_, n) if abs(n) < 2**31 and float(n * 1024).is_integer():
            return as_index(Fraction(n).numerator), Fraction(n).denominator
        case Apply(_, Op.DIV, (a, Const(_, n))) if math.frexp(n)[0] == 0.5:
            return as_ratio(a * (1 / n))
        case Apply(_, (Op.ADD | Op.SUB | Op.MUL) as op, (a, b)):
            if (left := as_ratio(a)) and (right := as_ratio(b)):
                (p, q), (r, s) = left, right
                return {Op.ADD: p * s + r * q, Op.SUB: p * s - r * q, Op.MUL: p * r}[op], q * s
    return None


def rounded_integers(*sides: Expr) -> list[Index]:
    """The ints whose rounding may decide a comparison: none, if one meets only small constants."""
    values = find(Expr, *sides)
    operands = [
        *sides,
        *(x for value in values if isinstance(value, Apply) for x in value.operands),
    ]
    indices = [x.index for x in operands if isinstance(x, IndexValue)]
    others = (x for x in operands if not isinstance(x, IndexValue | Apply))
    if len(indices) < 2 and all(isinstance(x, Const) and abs(x.value) < 2**53 for x in others):
        return []
    return [*indices, *(ratio[0] for ratio in map(as_ratio, sides) if ratio)]


def whole_part(value: Expr, rounds_up: bool) -> Index | None:
    """Of a size times, or over, a positive number."""
    match value:
        case Apply(_, Op.DIV, (IndexValue(_, size), Const(_, n))) if n >= 1 and n == int(n):
            return (size + (int(n) - 1) * rounds_up) // int(n) if is_nonnegative(size) else None
        case Apply(
            _, Op.MUL, (IndexValue(_, size), Const(_, n)) | (Const(_, n), IndexValue(_, size))
        ):
            return (
                scaled_down(size, n) if n > 0 and is_nonnegative(size) and not rounds_up else None
            )
    return value.index if isinstance(value, IndexValue) else None


def share_of_gpu(path: Path, value: Expr, rounds_up: bool) -> Index | None:
    """Of a size over a GPU's multiprocessors, say. No size is so large that float64 would err."""
    match value:
        case Apply(_, Op.DIV, (IndexValue(_, size), IndexValue(_, parts))):
            is_gpus = any(x.size in parts.free for x in GPU_PROPERTIES)
            if is_gpus and is_nonnegative(size) and path.knows(at_least(parts, 1)):
                return (size + (parts - 1) * int(rounds_up)) // parts
    return None
