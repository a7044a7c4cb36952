"""Small pieces of floating-point arithmetic, in the operations that vector units have."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeVar

from aot.cpu.target import Target
from aot.ir.dtypes import DType, signed, unsigned
from aot.ir.expr import FALSE, Const, Expr, ExprLike, apply, bitcast, cast, const, select
from aot.ir.ops import Op

T = TypeVar("T")


class Floats:
    """Helpers for one of float32 and float64, on one target."""

    def __init__(self, dtype: DType, target: Target) -> None:
        self.dtype = dtype
        self.target = target
        self.single = dtype is DType.float32
        self.fraction_bits = 23 if self.single else 52
        self.bias = 127 if self.single else 1023
        self.sign = 1 << dtype.bits - 1
        # Added to a small number, this rounds it and leaves it as an integer in the low bits.
        self.shifter = 1.5 * 2.0**self.fraction_bits

    def bits(self, x: ExprLike) -> Expr:
        return bitcast(self.number(x), unsigned(self.dtype.itemsize))

    def signed_bits(self, x: Expr) -> Expr:
        return bitcast(x, signed(self.dtype.itemsize))

    def of_bits(self, bits: Expr) -> Expr:
        return bitcast(bits, self.dtype)

    def number(self, x: ExprLike) -> Expr:
        return x if isinstance(x, Expr) else const(x, self.dtype)

    def fma(self, a: ExprLike, b: ExprLike, c: ExprLike) -> Expr:
        return apply(Op.FMA, a, b, c) if self.target.has_fma else self.number(a) * b + c

    def polynomial(self, x: Expr, coefficients: Sequence[ExprLike]) -> Expr:
        value = self.number(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            value = self.fma(value, x, coefficient)
        return value

    def abs(self, x: Expr) -> Expr:
        return self.of_bits(self.bits(x) & self.sign - 1)

    def signed_like(self, size: Expr, sign: Expr) -> Expr:
        """`copysign`, for a size whose sign bit is clear."""
        return self.of_bits(self.bits(size) | self.bits(sign) & self.sign)

    def copysign(self, x: Expr, sign: Expr) -> Expr:
        return self.signed_like(self.abs(x), sign)

    def is_unusual(self, x: Expr, low: float, high: float) -> Expr:
        """Whether x is NaN or outside [low, high), which are positive, in one comparison."""
        start, end = (self._bits_of(bound) for bound in (low, high))
        return (
            self.signed_bits(self.of_bits(self.bits(x) + (self.sign - start)))
            >= end - start - self.sign
        )

    def _bits_of(self, value: float) -> int:
        if math.isinf(value):
            return 2 * self.bias + 1 << self.fraction_bits
        fraction, exponent = math.frexp(value)
        return (exponent + self.bias - 2 << self.fraction_bits) + int(
            fraction * 2 ** (self.fraction_bits + 1)
        )


def at_most(x: Expr, limit: ExprLike) -> Expr:
    """One instruction; a NaN in x is kept, and one in the limit is not."""
    return select(x > limit, limit, x)


def no_less_than(x: Expr, limit: ExprLike) -> Expr:
    return select(x < limit, limit, x)


def extremum(op: Op, left: Expr, *others: Expr) -> Expr:
    """MIN or MAX, in which NaN wins. It may come out with every bit set."""
    if isinstance(left, Const):
        left, others = others[-1], (left, *others[:-1])
    better = at_most if op is Op.MIN else no_less_than
    value = better(left, in_pairs(better, others))
    if not left.dtype.is_float:
        return value
    # One comparison tests two values.
    if (is_nan := in_pairs(operator.or_, [x.ne(x) for x in others])) is FALSE:
        return value
    whole = signed(left.dtype.itemsize)
    return bitcast(bitcast(value, whole) | -cast(is_nan, whole), left.dtype)


def in_pairs(combine: Callable[[T, T], T], parts: Sequence[T]) -> T:
    """A power of two of them, as a tree."""
    while len(parts) > 1:
        parts = [combine(*pair) for pair in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]
