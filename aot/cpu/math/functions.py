"""The math functions, expanded into IR so that they interleave like any other arithmetic.

An `apply` of the function itself, on a rare path, becomes a call to libm in each lane.
"""

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto

from aot.cpu.math import coefficients
from aot.cpu.math.floats import Floats, at_most, no_less_than
from aot.cpu.nodes import Lookup, Native
from aot.ir.dtypes import DType
from aot.ir.expr import Apply, Expr, Leeway, apply, cast, const, select
from aot.ir.ops import Op
from aot.loops.tiles import rarely

# Each constant as a sum of floats. A logarithm's head is short, so its multiples are exact.
_LN2 = {
    DType.float32: (0.693145751953125, 1.428606765330187e-06),
    DType.float64: (0.6931471803691238, 1.9082149292705877e-10),
}
_LOG10_2 = {
    DType.float32: (0.301025390625, 4.605038981195214e-06),
    DType.float64: (0.301029995663157, 8.241712586023572e-13),
}
_HALF_PI = {
    DType.float32: (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
    DType.float64: (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
}
_TWO_THIRDS = {DType.float32: (2 / 3, -(2.0**-24) / 3), DType.float64: (2 / 3, 2.0**-53 / 3)}
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


class Range(Enum):
    """The part of its range in which an exponential has to be right."""

    WHOLE = auto()
    # The argument is never positive.
    UP_TO_ONE = auto()
    # It is added to something ordinary, so a subnormal result may as well be zero.
    NORMAL = auto()


def _clamped(x: Expr, lowest: float, highest: float | None) -> Expr:
    """A negation goes last, where a multiply-add takes it for free."""
    if highest is None:
        return no_less_than(x, lowest)
    if isinstance(x, Apply) and x.op is Op.NEG:
        return -_clamped(x.operands[0], -highest, -lowest)
    return at_most(no_less_than(x, lowest), highest)


class Functions(Floats):
    def expand(self, op: Op, *operands: Expr) -> Expr:
        expansion: Callable[..., Expr] | None = getattr(self, str(op), None)
        return expansion(*operands) if expansion else apply(op, *operands)

    def _table(self, table: dict[str, tuple[float, ...]]) -> tuple[float, ...]:
        return table[self.dtype.name]

    def _fitted(self, x: Expr, table: dict[str, tuple[float, ...]]) -> Expr:
        value, divisor = self.polynomial(x, self._table(table)), table.get(f"{self.dtype} divisor")
        return value / self.polynomial(x, divisor) if divisor else value

    def rsqrt(self, x: Expr) -> Expr:
        return 1 / apply(Op.SQRT, x)

    def exp(self, x: Expr, needed: Range = Range.WHOLE, coarse: bool = False) -> Expr:
        return self._exponential(x, math.log(2), needed, coarse)

    def exp2(self, x: Expr) -> Expr:
        return self._exponential(x, 1, Range.WHOLE, False)

    def _exponential(self, x: Expr, octave: float, needed: Range, coarse: bool) -> Expr:
        """2 ** (x / octave), as 2 ** n times a polynomial."""
        # The power of two is built as 2 ** (n + lift), and the polynomial takes the lift back.
        # At the lower clamp its bits are zero, so that no slow subnormal is ever formed there.
        lift = {Range.WHOLE: self.bias, Range.UP_TO_ONE: 64, Range.NORMAL: -1}[needed]
        highest = None if needed is Range.UP_TO_ONE else (self.bias + 1.25) * octave
        x = _clamped(x, -(self.bias + lift) * octave, highest)
        if self._has_tables and not coarse:
            return self._exponential_by_eighths(x, octave, lift)
        shifted, n, r = self._reduced(x, octave, self.bias + lift, coarse)
        terms = (1, *(coefficients.EXP["coarse"] if coarse else self._table(coefficients.EXP)))
        power = self.bits(shifted) << self.fraction_bits
        if needed is not Range.WHOLE:
            # A power of two scales exactly, so a sum that fuses this product gets the same term.
            factors = self.polynomial(r, [term * 2.0**-lift for term in terms]), self.of_bits(power)
            return Apply(self.dtype, Op.MUL, factors, Leeway.FUSED)
        if self.target.has_avx512:
            return Native(self.dtype, "scale", (self.polynomial(r, terms), n))
        half = self.bits(shifted) << self.fraction_bits - 1 & self.bits(math.inf)
        return self.polynomial(r, terms) * self.of_bits(half) * self.of_bits(power - half)

    @property
    def _has_tables(self) -> bool:
        return self.single and self.target.uses_tables

    def _exponential_by_eighths(self, x: Expr, octave: float, lift: int) -> Expr:
        """As 2 ** (n / 8) times a shorter polynomial. Only the last product of the two rounds."""
        shifter = self.shifter + 8 * (self.bias + lift)
        shifted = self.fma(x, 8 / octave, shifter)
        n, r = shifted - shifter, x
        for part in (1,) if octave == 1 else _LN2[self.dtype]:
            r = self.fma(n, -part / 8, r)
        fitted = (1, *self._table(coefficients.EXP_EIGHTH))
        terms = [x * (math.log(2) / octave) ** degree for degree, x in enumerate(fitted)]
        # The shift leaves the eighths at the top of the fraction, so the table takes them out.
        place, shift = self.bits(shifted), self.fraction_bits - 3
        roots = (round((2 ** (at / 8) - 1 - at / 8) * 2**self.fraction_bits) for at in range(8))
        table = tuple(const(root % 2**32, place.dtype) for root in roots)
        power = (place << shift) + Lookup(place.dtype, place, table)
        if lift != self.bias:
            factors = self.polynomial(r, [term * 2.0**-lift for term in terms]), self.of_bits(power)
            return Apply(self.dtype, Op.MUL, factors, Leeway.FUSED)
        half = place << shift - 1 & self.bits(math.inf)
        return self.polynomial(r, terms) * self.of_bits(half) * self.of_bits(power - half)

    def _reduced(self, x: Expr, octave: float, bias: int, coarse: bool = False) -> tuple[Expr, ...]:
        """(n + bias in the low bits, n, r) such that 2 ** (x / octave) is 2 ** n * exp(r)."""
        shifted = self.fma(x, 1 / octave, self.shifter + bias)
        n = shifted - (self.shifter + bias)
        if octave == 1:
            return shifted, n, (x - n) * math.log(2)
        for part in (octave,) if coarse else _LN2[self.dtype]:
            x = self.fma(n, -part, x)
        return shifted, n, x

    def _half_expm1(self, x: Expr) -> Expr:
        """For x in [-40, the overflow threshold]. Halved, so that its scale is always finite."""
        shifted, _, r = self._reduced(x, math.log(2), self.bias - 1)
        scale = self.of_bits(self.bits(shifted) << self.fraction_bits)
        near_zero = self.fma(r * r, self._fitted(r, coefficients.EXPM1), r)
        return self.fma(scale, near_zero, scale - 0.5)

    def expm1(self, x: Expr) -> Expr:
        half = self._half_expm1(at_most(no_less_than(x, -40), (self.bias + 1.25) * math.log(2)))
        return self.copysign(half + half, x)

    def tanh(self, x: Expr) -> Expr:
        size = at_most(self.abs(x), 20)
        half = self._half_expm1(size + size)
        return self.signed_like(half / (half + 1), x)

    def sinh(self, x: Expr) -> Expr:
        size = self.abs(x)
        half = self._half_expm1(size)
        usual = self.signed_like(half + half / self.fma(half, 2, 1), x)
        return rarely(size > self.bias * math.log(2), apply(Op.SINH, x), usual)

    def cosh(self, x: Expr) -> Expr:
        size = self.abs(x)
        half = self._half_expm1(size) + 0.5
        return rarely(size > self.bias * math.log(2), apply(Op.COSH, x), half + 0.25 / half)

    def _split(self, x: Expr) -> tuple[Expr, Expr]:
        """(e, e in an exponent's place) such that x / 2 ** e is in [sqrt(1/2), sqrt(2))."""
        moved = self.bits(x) + (self._bits_of(1) - self._bits_of(math.sqrt(0.5)))
        biased = self.of_bits(moved >> self.fraction_bits | self.bits(self.shifter))
        return biased - (self.shifter + self.bias), (moved & self.bits(math.inf)) - self.bits(1)

    def _log_near_one(self, f: Expr) -> Expr:
        """log(1 + f)."""
        s = f / (f + 2)
        square = s * s
        return self.fma(s, self.fma(square, self._fitted(square, coefficients.LOG), -f), f)

    def _logarithm(self, op: Op, x: Expr, base: float, octave: Sequence[float]) -> Expr:
        e, exponent = self._split(x)
        fraction = self._log_near_one(self.of_bits(self.bits(x) - exponent) - 1)
        usual = fraction * (1 / math.log(base))
        # The tail first. With one rounding of a large value, log10(1000) is 3 and no less.
        for part in reversed(octave):
            usual = self.fma(e, part, usual)
        smallest = 2.0 ** (1 - self.bias)
        special = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
        rare = rarely((x > 0) & (x < smallest), apply(op, x), special)
        return rarely(self.is_unusual(x, smallest, math.inf), rare, usual)

    def log(self, x: Expr) -> Expr:
        return self._logarithm(Op.LOG, x, math.e, _LN2[self.dtype])

    def log2(self, x: Expr) -> Expr:
        return self._logarithm(Op.LOG2, x, 2, [1])

    def log10(self, x: Expr) -> Expr:
        return self._logarithm(Op.LOG10, x, 10, _LOG10_2[self.dtype])

    def log1p(self, x: Expr) -> Expr:
        e, exponent = self._split(x + 1)
        scale = self.of_bits(self.bits(1) - exponent)
        usual = self.fma(e, math.log(2), self._log_near_one(self.fma(x, scale, scale - 1)))
        unusual = self.is_unusual(x + 1, 2.0**-60, 2.0**100)
        return rarely(unusual, apply(Op.LOG1P, x), self.copysign(usual, x))

    def asinh(self, x: Expr) -> Expr:
        size, square = self.abs(x), x * x
        usual = self.log1p(size + square / (1 + apply(Op.SQRT, square + 1)))
        return rarely(size > 2.0**60, apply(Op.ASINH, x), self.signed_like(usual, x))

    def acosh(self, x: Expr) -> Expr:
        above = x - 1
        usual = self.log1p(above + apply(Op.SQRT, above * (x + 1)))
        return rarely(self.is_unusual(x, 1, 2.0**60), apply(Op.ACOSH, x), usual)

    def atanh(self, x: Expr) -> Expr:
        size = self.abs(x)
        return self.signed_like(self.log1p((size + size) / (1 - size)) * 0.5, x)

    def _circular(self, op: Op, x: Expr) -> Expr:
        if not self.target.has_fma:
            return apply(op, x)
        shifter = self.shifter + (op is Op.COS)
        shifted = self.fma(x, 2 / math.pi, shifter)
        n, r = shifted - shifter, x
        for part in _HALF_PI[self.dtype]:
            r = self.fma(n, -part, r)
        square = r * r
        sine = r * self.fma(square, self._fitted(square, coefficients.SIN), 1)
        cosine = self.polynomial(square, (1, *self._table(coefficients.COS)))
        quadrant = self.bits(shifted)
        odd = self.signed_bits(self.of_bits(quadrant << self.dtype.bits - 1)) < 0
        if op is Op.TAN:
            usual = select(odd, -cosine, sine) / select(odd, sine, cosine)
        else:
            flip = quadrant << self.dtype.bits - 2 & self.sign
            usual = self.of_bits(self.bits(select(odd, cosine, sine)) ^ flip)
        if op is not Op.COS:
            usual = select(x.eq(0), x, usual)
        return rarely(self.abs(x) > (2.0**16 if self.single else 2.0**30), apply(op, x), usual)

    def sin(self, x: Expr) -> Expr:
        return self._circular(Op.SIN, x)

    def cos(self, x: Expr) -> Expr:
        return self._circular(Op.COS, x)

    def tan(self, x: Expr) -> Expr:
        return self._circular(Op.TAN, x)

    def _angle(self, rise: Expr, run: Expr) -> Expr:
        """atan(rise / run) in the first quadrant, where the two are not both 0 or infinite."""
        steep = rise > run
        t = select(steep, run, rise) / select(steep, rise, run)
        square = t * t
        angle = self.fma(t * square, self._fitted(square, coefficients.ATAN), t)
        return select(steep, math.pi / 2 - angle, angle)

    def _mirrored(self, angle: Expr, run: Expr) -> Expr:
        return select(self.signed_bits(run) < 0, math.pi - angle, angle)

    def atan(self, x: Expr) -> Expr:
        return self.signed_like(self._angle(self.abs(x), self.number(1)), x)

    def atan2(self, y: Expr, x: Expr) -> Expr:
        angle = select(y.eq(0) & x.eq(0), 0, self._angle(self.abs(y), self.abs(x)))
        usual = self.signed_like(self._mirrored(angle, x), y)
        return rarely(angle.ne(angle), apply(Op.ATAN2, y, x), usual)

    def _other_leg(self, x: Expr) -> Expr:
        return apply(Op.SQRT, (1 - x) * (1 + x))

    def asin(self, x: Expr) -> Expr:
        return self.signed_like(self._angle(self.abs(x), self._other_leg(x)), x)

    def acos(self, x: Expr) -> Expr:
        return self._mirrored(self._angle(self._other_leg(x), self.abs(x)), x)

    def erf(self, x: Expr) -> Expr:
        """As 1 - 2 ** y, which damps the polynomial's error as the result nears 1."""
        size = at_most(self.abs(x), 4 if self.single else 6)
        if self._has_tables:
            return self.signed_like(self._erf_by_pieces(size), x)
        slope = self._fitted(size, coefficients.LOG2_ERFC)
        shifted = self.fma(size, slope, self.shifter + self.bias)
        r = self.fma(size, slope, self.shifter + self.bias - shifted)
        scale = self.of_bits(self.bits(shifted) << self.fraction_bits)
        rise = self.polynomial(r, [-term for term in self._table(coefficients.EXP2M1)])
        return self.signed_like(self.fma(scale * r, rise, 1 - scale), x)

    def _erf_by_pieces(self, size: Expr) -> Expr:
        shifted = self.fma(size, 1 / coefficients.ERF_STEP, self.shifter)
        t = self.fma(shifted - self.shifter, -coefficients.ERF_STEP, size)
        columns = zip(*coefficients.ERF_PIECES, strict=True)
        tables = (tuple(const(x, self.dtype) for x in column) for column in columns)
        return self.polynomial(t, [Lookup(self.dtype, self.bits(shifted), x) for x in tables])

    def one_plus_erf(self, x: Expr) -> Expr:
        """For 16-bit results: erfc(-x), with a short exponential."""
        size = self.abs(x)
        slope = self._fitted(size, coefficients.LOG2_ERFC_COARSE)
        shifted = self.fma(size, slope, self.shifter + self.bias)
        r = self.fma(size, slope, self.shifter + self.bias - shifted)
        terms = enumerate((1, *coefficients.EXP["coarse"]))
        power = self.polynomial(r, [term * math.log(2) ** degree for degree, term in terms])
        tail = select(size > 4, 0, power * self.of_bits(self.bits(shifted) << self.fraction_bits))
        return select(self.signed_bits(x) < 0, tail, 2 - tail)

    def erfc(self, x: Expr) -> Expr:
        if not self.single:
            return apply(Op.ERFC, x)
        wide = Functions(DType.float64, self.target)
        size = cast(at_most(self.abs(x), 10.25), wide.dtype)
        tail = cast(wide.exp2(size * wide._fitted(size, coefficients.LOG2_ERFC_TAIL)), self.dtype)
        return select(x < 0, 2 - tail, tail)

    def lgamma(self, x: Expr) -> Expr:
        """Stirling's series at x + 8, less the logarithms of the eight factors between."""
        if not self.single:
            return apply(Op.LGAMMA, x)
        wide = Functions(DType.float64, self.target)
        near = cast(x, wide.dtype)
        far, pair = near + 8, near * (near + 7)
        factors = pair * (pair + 6) * ((pair + 10) * (pair + 12))
        series = wide.polynomial(1 / far * (1 / far), _STIRLING) * (1 / far)
        total = (
            (far - 0.5) * wide.log(far)
            - far
            + (series + math.log(math.tau) / 2)
            - wide.log(factors)
        )
        usual = select(x.eq(1) | x.eq(2), 0, cast(total, self.dtype))
        return rarely(self.is_unusual(x, 2.0**-100, 2.0**100), apply(Op.LGAMMA, x), usual)

    def pow(self, x: Expr, y: Expr) -> Expr:
        """y * log(x) needs more digits than the result, so it is kept as a head and a tail."""
        if not self.target.has_fma:
            return self._wide_pow(x, y)
        logarithm, tail = self._long_log(x)
        power, error = self._exact_product(y, logarithm)
        shifted, _, r = self._reduced(power, math.log(2), self.bias)
        r += self.fma(y, tail, error)
        near_one = 1 + self.fma(r * r, self._fitted(r, coefficients.EXPM1), r)
        usual = near_one * self.of_bits(self.bits(shifted) << self.fraction_bits)
        is_plain = self.abs(power) < (self.bias - 2) * math.log(2)
        unusual = self.is_unusual(x, 2.0 ** (1 - self.bias), math.inf) | ~is_plain
        zero = self.bits(x).eq(0) & (y > 0)
        return rarely(unusual, rarely(unusual & ~zero, apply(Op.POW, x, y), self.number(0)), usual)

    def _wide_pow(self, x: Expr, y: Expr) -> Expr:
        if not self.single:
            return apply(Op.POW, x, y)
        wide = Functions(DType.float64, self.target)
        power = cast(y, wide.dtype) * wide.log2(cast(self.abs(x), wide.dtype))
        usual = cast(wide.exp2(power), self.dtype)
        return rarely((self.signed_bits(x) < 0) | usual.ne(usual), apply(Op.POW, x, y), usual)

    def _long_log(self, x: Expr) -> tuple[Expr, Expr]:
        """A head and a tail, from log(m) = 2s + 2s^3/3 + ... where s = (m - 1) / (m + 1)."""
        e, exponent = self._split(x)
        f = self.of_bits(self.bits(x) - exponent) - 1
        inverse = 1 / (f + 2)
        s = f * inverse
        s_tail = self.fma(-s, f, self.fma(s, -2, f)) * inverse
        square, square_tail = self._exact_product(s, s)
        cube, cube_tail = self._exact_product(square, s)
        weight, weight_tail = _TWO_THIRDS[self.dtype]
        third, tail = self._exact_product(cube, self.number(weight))
        tail = self.fma(self.fma(square_tail, s, cube_tail), weight, tail)
        tail = self.fma(cube, weight_tail, tail)
        # The series' slope is 2 / (1 - s^2).
        tail = self.fma(s_tail, self.polynomial(square, (2, 2, 2)), tail)
        tail = self.fma(e, _LN2[self.dtype][1], tail)
        weights = [2 / n for n in range(5, 15 if self.single else 27, 2)]
        rest = cube * square * self.polynomial(square, weights)
        head = e * _LN2[self.dtype][0]
        for smaller in (s + s, third, rest):
            total = head + smaller
            head, tail = total, tail + (head - total + smaller)
        total = head + tail
        return total, head - total + tail

    def _exact_product(self, a: Expr, b: Expr) -> tuple[Expr, Expr]:
        return a * b, self.fma(a, b, -(a * b))

    def hypot(self, x: Expr, y: Expr) -> Expr:
        square = self.fma(x, x, y * y)
        unusual = self.is_unusual(square, 2.0 ** (60 - self.bias), math.inf) & (x.ne(0) | y.ne(0))
        return rarely(unusual, apply(Op.HYPOT, x, y), apply(Op.SQRT, square))

    def rem(self, x: Expr, y: Expr) -> Expr:
        if not self.target.has_fma:
            return apply(Op.REM, x, y)
        size, step = self.abs(x), self.abs(y)
        # If this is in [0, step), the count was right and the one rounding was exact.
        rest = self.fma(-apply(Op.TRUNC, size / step), step, size)
        return rarely(
            ~((rest >= 0) & (rest < step)), apply(Op.REM, x, y), self.signed_like(rest, x)
        )
