"""Divisions as multiplications."""

import math

from aot.ir.dtypes import DType
from aot.ir.expr import Apply, Cast, Const, Expr, const, fma, select
from aot.ir.kernel import Kernel
from aot.ir.node import Node, rewrite
from aot.ir.ops import Op

_TINY, _HUGE = 2.0**-100, 2.0**100


def with_exact_reciprocals(kernel: Kernel) -> Kernel:
    """Multiplies in place of each division by a power of two, or of a byte by a constant."""

    def rule(node: Node) -> Node:
        match node:
            case Apply(dtype, Op.DIV, (dividend, Const(_, by))) if dtype.is_float:
                if abs(math.frexp(by)[0]) == 0.5 and _TINY < abs(by) < _HUGE:
                    return dividend * (1 / by)
                if dtype is DType.float32 and (parts := _reciprocal_for_bytes(dividend, by)):
                    return fma(dividend, parts[0], dividend * parts[1])
        return node

    return rewrite(kernel, rule)


def _reciprocal_for_bytes(dividend: Expr, divisor: float) -> tuple[float, float] | None:
    """Two parts of the reciprocal, if they give the true quotient of every value of a byte.

    The first has so few bits that its product is exact, on a target with or without FMA.
    """
    is_byte = isinstance(dividend, Cast) and dividend.operand.dtype in (DType.uint8, DType.int8)
    if not (is_byte and _TINY < divisor < 2.0**50):
        return None
    fraction, exponent = math.frexp(1 / divisor)
    high = math.ldexp(math.floor(fraction * 2**16), exponent - 16)
    low = _single(1 / divisor - high)
    is_exact = all(_single(n * high + _single(n * low)) == _single(n / divisor) for n in range(256))
    return (high, low) if is_exact else None


def _single(value: float) -> float:
    return const(value, DType.float32).value


def times_reciprocal(dividend: Expr, divisor: Expr) -> Expr:
    if isinstance(divisor, Const) and _TINY < abs(divisor.value) < _HUGE:
        return dividend * (1 / divisor)
    # The reciprocal of an extreme divisor would overflow or lose bits, so both sides are scaled.
    size = abs(divisor)
    scale = select(size < _TINY, 2.0**64, select(size > _HUGE, 2.0**-64, const(1, divisor.dtype)))
    return dividend * scale * (1 / (divisor * scale))
