"""Elementwise arithmetic, comparisons and casts."""

import functools
import math
import operator
from collections.abc import Callable

import torch

from aot.ir.dtypes import DType, Kind, signed
from aot.ir.expr import (
    FALSE,
    TRUE,
    Expr,
    ExprLike,
    Fault,
    apply,
    bitcast,
    cast,
    checked,
    const,
    fma,
    select,
)
from aot.ir.ops import Op
from aot.trace.dtypes import convert, to_torch
from aot.trace.refusal import refuse
from aot.trace.rules.build import (
    Operand,
    broadcast,
    elementwise,
    narrowed,
    operand_dtypes,
    pointwise,
)
from aot.trace.rules.table import Step, rule
from aot.trace.tensors.view import View, generate

# Powers up to this are products, whose error stays within pow's own limit.
_MAX_PRODUCT_POWER = 4


def is_nan(x: Expr) -> Expr:
    return x.ne(x) if x.dtype.is_float else FALSE


def is_infinite(x: Expr) -> Expr:
    return abs(x).eq(math.inf) if x.dtype.is_float else FALSE


def is_finite(x: Expr) -> Expr:
    return abs(x) < math.inf if x.dtype.is_float else TRUE


def plus(a: Expr, b: Expr) -> Expr:
    return a | b if a.dtype is DType.bool else a + b


def times(a: Expr, b: Expr) -> Expr:
    return a & b if a.dtype is DType.bool else a * b


def multiply_add(a: Expr, count: Expr, c: ExprLike) -> Expr:
    """Rounded once, as in eager, also on a target that cannot fuse. The count has up to 26 bits."""
    if a.dtype is DType.float32:
        product = cast(a, DType.float64) * cast(count, DType.float64)
        return cast(product + (cast(c, DType.float64) if isinstance(c, Expr) else c), a.dtype)
    high = bitcast(bitcast(a, DType.int64) & -(1 << 27), a.dtype)  # so both products are exact
    return high * count + c + select(is_finite(a), a - high, 0) * count


@pointwise("maximum", "max.other", "clamp_min", exact=True)
def larger(a: Expr, b: ExprLike) -> Expr:
    return apply(Op.OR if a.dtype is DType.bool else Op.MAX, a, b)


@pointwise("minimum", "min.other", "clamp_max", exact=True)
def smaller(a: Expr, b: ExprLike) -> Expr:
    return apply(Op.AND if a.dtype is DType.bool else Op.MIN, a, b)


@pointwise("clamp", "clip", "hardtanh", exact=True)
def clamp(x: Expr, low: Expr | float | None, high: Expr | float | None) -> Expr:
    x = x if low is None else larger(x, low)
    return x if high is None else smaller(x, high)


@pointwise("add", narrows=3)
def _add(a: Expr, b: Expr, alpha: Expr) -> Expr:
    return fma(b, alpha, a) if a.dtype.is_float else plus(a, times(b, alpha))


@pointwise("sub", narrows=3)
def _sub(a: Expr, b: Expr, alpha: Expr) -> Expr:
    return a - b if alpha is const(1, a.dtype) else fma(b, -alpha, a)


@pointwise("abs", exact=True)
def magnitude(x: Expr) -> Expr:
    return abs(x) if x.dtype.kind in (Kind.SIGNED, Kind.FLOAT) else x


@pointwise("sign", "sgn", exact=True)
def sign(x: Expr) -> Expr:
    return x if x.dtype is DType.bool else cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


@pointwise("lerp")
def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    near_start = abs(weight) < 0.5
    share = select(near_start, weight, weight - 1)
    return fma(share, end - start, select(near_start, start, end))


pointwise("mul", narrows=1)(times)
pointwise("rsub", narrows=3)(lambda a, b, alpha: _sub(b, a, alpha))
pointwise("neg", exact=True)(operator.neg)
pointwise("reciprocal")(lambda x: 1 / x)
pointwise("addcmul")(lambda x, a, b, scale: fma(scale * a, b, x))
pointwise("addcdiv")(lambda x, a, b, scale: x + scale * a / b)
pointwise("fmax", exact=True)(lambda a, b: select(is_nan(a), b, select(is_nan(b), a, larger(a, b))))
pointwise("fmin", exact=True)(
    lambda a, b: select(is_nan(a), b, select(is_nan(b), a, smaller(a, b)))
)
pointwise("copysign", exact=True)(functools.partial(apply, Op.COPYSIGN))
pointwise("deg2rad")(lambda x: x * (math.pi / 180))
pointwise("rad2deg")(lambda x: x * (180 / math.pi))
pointwise("frac", exact=True)(lambda x: x - apply(Op.TRUNC, x))
pointwise("heaviside", exact=True)(
    lambda x, at_zero: select(x.eq(0), at_zero, cast(_less(const(0, x.dtype), x), x.dtype))
)


@rule("nan_to_num")
def _nan_to_num(step: Step, x: View, *given: Operand | None) -> View:
    if not x.dtype.is_float:
        return x
    largest = _largest_finite(x.dtype)
    fillers = [a if b is None else b for a, b in zip((0, largest, -largest), given, strict=True)]

    def replaced(x: Expr, nan: Expr, high: Expr, low: Expr) -> Expr:
        return select(is_nan(x), nan, select(x.eq(math.inf), high, select(x.eq(-math.inf), low, x)))

    return elementwise(step, replaced, x, *fillers, dtypes=[x.dtype] * 4).typed(x.dtype)


def _largest_finite(dtype: DType) -> float:
    return float(torch.finfo(to_torch(dtype)).max)


# Rounding


def _rounded(op: Op, x: Expr) -> Expr:
    return apply(op, x) if x.dtype.is_float else x


for _name, _op in {"floor": Op.FLOOR, "ceil": Op.CEIL, "trunc": Op.TRUNC, "round": Op.RINT}.items():
    pointwise(_name, exact=True)(functools.partial(_rounded, _op))


@rule("round.decimals")
def _round_decimals(step: Step, x: View, decimals: int) -> View:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return elementwise(step, lambda x: apply(Op.RINT, x / scale) * scale, x)
    return elementwise(step, lambda x: apply(Op.RINT, x * scale) / scale, x)


# Division


def _truncating(op: Op, a: Expr, b: Expr) -> Expr:
    """C's integer `/` or `%`, made safe where the processor would trap."""
    is_minus_one = b.eq(-1) if b.dtype.kind is Kind.SIGNED else FALSE
    divisor = checked(
        select(b.eq(0) | is_minus_one, const(1, b.dtype), b), b.ne(0), Fault.DIVISION_BY_ZERO
    )
    return select(is_minus_one, -a, a / divisor) if op is Op.DIV else apply(Op.REM, a, divisor)


@pointwise("fmod", exact=True)
def _fmod(a: Expr, b: Expr) -> Expr:
    return apply(Op.REM, a, b) if a.dtype.is_float else _truncating(Op.REM, a, b)


def _has_wrong_sign(rest: Expr, divisor: Expr) -> Expr:
    return FALSE if rest.dtype.kind is Kind.UNSIGNED else rest.ne(0) & (rest < 0).ne(divisor < 0)


@rule("remainder")
def _remainder(step: Step, a: Operand, b: Operand) -> View:
    def remainder(a: Expr, b: Expr) -> Expr:
        rest = _fmod(a, b)
        return select(_has_wrong_sign(rest, b), rest + b, rest)

    return elementwise(step, remainder, a, b, dtypes=[step.dtype] * 2)


def floor_divide(a: Expr, b: Expr) -> Expr:
    rest = _fmod(a, b)
    borrow = cast(_has_wrong_sign(rest, b), a.dtype)
    if not a.dtype.is_float:
        return _truncating(Op.DIV, a, b) - borrow
    quotient = (a - rest) / b - borrow
    whole = apply(Op.FLOOR, quotient)
    whole = select(quotient - whole > 0.5, whole + 1, whole)
    return select(b.eq(0), a / b, select(quotient.eq(0), apply(Op.COPYSIGN, 0, a / b), whole))


@rule("div", "floor_divide")
def _div(step: Step, a: Operand, b: Operand, mode: str | None = None) -> View:
    if mode is None and step.name == "div":
        dtypes = operand_dtypes(step, a, b)
        return elementwise(step, operator.truediv, narrowed(step, a), b, dtypes=dtypes)

    def truncated(a: Expr, b: Expr) -> Expr:
        if not a.dtype.is_float:
            return _truncating(Op.DIV, a, b)
        return apply(Op.TRUNC, a / b if is_scalar else convert(a / b, step.dtype))

    is_scalar = not (isinstance(b, View) and b.rank)
    divide = truncated if mode == "trunc" else floor_divide
    return elementwise(step, divide, a, b, dtypes=[step.dtype, *operand_dtypes(step, b)])


# Powers


@rule("pow")
def _pow(step: Step, base: Operand, exponent: Operand) -> View:
    if step.dtype is DType.bool:
        return elementwise(step, lambda a, b: a | ~b, base, exponent)
    if isinstance(exponent, int | float):
        exponent = narrowed(step, exponent)
    if isinstance(exponent, int | float):
        return elementwise(step, lambda x: constant_power(x, exponent), base, dtypes=[step.dtype])
    power: Callable[..., Expr] = _integer_power
    if step.dtype.is_float:
        power = functools.partial(apply, Op.POW) if isinstance(exponent, View) else _power_by_number
    return elementwise(step, power, base, exponent, dtypes=[step.dtype] * 2)


def _power_by_number(x: Expr, exponent: Expr) -> Expr:
    """Given a half, eager takes a square root, which keeps -0.0 and has no value at -inf."""
    power = apply(Op.POW, x, exponent)
    root = select(x < 0, math.nan, apply(Op.COPYSIGN, power, x))
    return select(abs(exponent).eq(0.5), root, power)


def constant_power(x: Expr, exponent: float) -> Expr:
    if exponent == 0:
        return const(1, x.dtype)
    if x.dtype.is_integer or exponent in range(1, _MAX_PRODUCT_POWER + 1):
        half = constant_power(x * x, exponent // 2)
        return half * x if exponent % 2 else half
    if exponent in (-1, -2):
        return 1 / constant_power(x, -exponent)
    if abs(exponent) == 0.5:
        return apply(Op.SQRT if exponent > 0 else Op.RSQRT, x)
    return apply(Op.POW, x, exponent)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    # Modulo 2**bits, powers repeat, so squaring runs out with the exponent's bits.
    result: Expr = const(1, base.dtype)
    square = base
    for bit in range(base.dtype.bits - (base.dtype.kind is Kind.SIGNED)):
        result = select((exponent >> bit & 1).ne(0), result * square, result)
        square = square * square
    if base.dtype.kind is Kind.UNSIGNED:
        return result
    return select((exponent < 0) & base.ne(1) & base.ne(-1), 0, result)


# Bits

pointwise("bitwise_and", "__and__")(operator.and_)
pointwise("bitwise_or", "__or__")(operator.or_)
pointwise("bitwise_xor", "__xor__")(operator.xor)
pointwise("bitwise_not")(operator.invert)


def _is_shift_in_range(count: Expr) -> Expr:
    return (count >= 0) & (count < count.dtype.bits)


@pointwise("bitwise_left_shift", "__lshift__")
def _shift_left(x: Expr, count: Expr) -> Expr:
    return select(_is_shift_in_range(count), x << (count & x.dtype.bits - 1), 0)


@pointwise("bitwise_right_shift", "__rshift__")
def _shift_right(x: Expr, count: Expr) -> Expr:
    in_range = _is_shift_in_range(count)
    shifted = x >> select(in_range, count, x.dtype.bits - 1)
    return shifted if x.dtype.kind is Kind.SIGNED else select(in_range, shifted, 0)


@rule("nextafter")
def _nextafter(step: Step, x: View, toward: View) -> View:
    def after(x: Expr, toward: Expr) -> Expr:
        bits = bitcast(cast(x, step.dtype), signed(step.dtype.itemsize))
        moved = bitcast(select((x < toward).eq(x > 0), bits + 1, bits - 1), step.dtype)
        tiny = bitcast(const(1, bits.dtype), step.dtype)
        from_zero = apply(Op.COPYSIGN, cast(tiny, x.dtype), toward)
        result = select(x.eq(toward), toward, select(x.eq(0), from_zero, cast(moved, x.dtype)))
        return select(is_nan(x) | is_nan(toward), math.nan, result)

    return elementwise(step, after, x, toward, dtypes=[step.dtype] * 2).typed(step.dtype)


# Comparisons


def _less(a: Expr, b: Expr) -> Expr:
    return ~a & b if a.dtype is DType.bool else a < b


def _at_most(a: Expr, b: Expr) -> Expr:
    return ~a | b if a.dtype is DType.bool else a <= b


def _compare(test: Callable[..., Expr], step: Step, a: Operand, b: Operand) -> View:
    return elementwise(step, test, a, b, dtypes=[step.promoted()] * 2)


def _test(test: Callable[[Expr], Expr], step: Step, x: View) -> View:
    return generate(x.shape, lambda index: test(x.load(index)))


def _sign_bit(x: Expr) -> Expr:
    if x.dtype.is_float:
        return bitcast(x, signed(x.dtype.itemsize)) < 0
    return x < 0 if x.dtype.kind is Kind.SIGNED else FALSE


_COMPARISONS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "eq": Expr.eq,
    "ne": Expr.ne,
    "lt": _less,
    "le": _at_most,
    "gt": lambda a, b: _less(b, a),
    "ge": lambda a, b: _at_most(b, a),
}
_TESTS: dict[str, Callable[[Expr], Expr]] = {
    "isnan": is_nan,
    "isinf": is_infinite,
    "isfinite": is_finite,
    "isposinf": lambda x: x.eq(math.inf) if x.dtype.is_float else FALSE,
    "isneginf": lambda x: x.eq(-math.inf) if x.dtype.is_float else FALSE,
    "signbit": _sign_bit,
}
for _name, _comparison in _COMPARISONS.items():
    rule(_name)(functools.partial(_compare, _comparison))
for _name, _predicate in _TESTS.items():
    rule(_name)(functools.partial(_test, _predicate))

pointwise("logical_and")(operator.and_)
pointwise("logical_or")(operator.or_)
pointwise("logical_xor")(operator.xor)
pointwise("logical_not")(operator.invert)


@rule("isclose")
def _isclose(step: Step, a: View, b: View, rtol: Operand, atol: Operand, equal_nan: bool) -> View:
    dtype = a.dtype if a.dtype.is_float else DType.float32

    def close(same_a: Expr, same_b: Expr, a: Expr, b: Expr, rtol: Expr, atol: Expr) -> Expr:
        error = convert(abs(a - b), dtype)
        allowed = convert(atol + convert(abs(rtol * b), dtype), dtype)
        both_nan = is_nan(a) & is_nan(b) if equal_nan else FALSE
        # Large integers that differ may be equal as floats.
        is_near = is_finite(error) & (error <= allowed) & (rtol.ne(0) | atol.ne(0))
        return same_a.eq(same_b) | both_nan | is_near

    dtypes = [a.dtype, a.dtype, dtype, dtype, dtype.widened, dtype.widened]
    return elementwise(step, close, a, b, a, b, rtol, atol, dtypes=dtypes)


# Choices and casts


@rule("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def where(step: Step, condition: View, if_true: Operand, if_false: Operand) -> View:
    dtypes = [DType.bool, step.dtype, step.dtype]
    return elementwise(step, select, condition, if_true, if_false, dtypes=dtypes).typed(step.dtype)


@rule("masked_fill")
def _masked_fill(step: Step, x: View, mask: View, value: Operand) -> View:
    return where(step, mask, value, x)


@rule("_to_copy", "to", "type_as")
def _to(step: Step, x: View, *_: object) -> View:
    return step.roundings.cast(x, step.dtype, required=True)


@rule("copy")
def _copy(step: Step, x: View, source: Operand) -> View:
    if not isinstance(source, View):
        return generate(x.shape, lambda _: convert(source, x.dtype)).typed(x.dtype)
    return broadcast(step.path, _to(step, source), x.shape)


@rule("view.dtype")
def _reinterpret(step: Step, x: View) -> View:
    if x.dtype.itemsize != step.dtype.itemsize or step.dtype is DType.bool:
        raise refuse(
            f"viewing {x.dtype} as {step.dtype} depends on memory layout",
            "View it as a number of the same width, then shift and mask.",
        )
    return x.reinterpreted(step.dtype)
