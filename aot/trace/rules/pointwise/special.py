"""Math functions."""

import functools
import math

from aot.ir.dtypes import DType
from aot.ir.expr import Expr, apply, select
from aot.ir.ops import MATH_FUNCTIONS, Op
from aot.trace.rules.build import elementwise, pointwise
from aot.trace.rules.pointwise.arithmetic import clamp, is_infinite, is_nan, larger
from aot.trace.rules.table import Step, rule
from aot.trace.tensors.view import View

for _op in MATH_FUNCTIONS - {Op.POW} | {Op.SQRT}:
    pointwise(str(_op), narrows=2)(functools.partial(apply, _op))

exp = functools.partial(apply, Op.EXP)
log = functools.partial(apply, Op.LOG)
log1p = functools.partial(apply, Op.LOG1P)
sqrt = functools.partial(apply, Op.SQRT)


@pointwise("sigmoid")
def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


@pointwise("logit")
def _logit(x: Expr, eps: Expr | None) -> Expr:
    if eps is not None:
        x = select(eps < 0, x, select(x < eps, eps, select(x > 1 - eps, 1 - eps, x)))
    return log(x / (1 - x))


@pointwise("logit_backward")
def _logit_backward(grad: Expr, x: Expr, eps: Expr | None) -> Expr:
    slope = grad / select(x.eq(0), 0, x * (1 - x))
    unbounded = select((x < 0) | (x > 1), math.nan, slope)
    if eps is None:
        return unbounded
    return select(eps < 0, unbounded, select((x < eps) | (x > 1 - eps), 0, slope))


@pointwise("sinc")
def _sinc(x: Expr) -> Expr:
    angle = x * math.pi
    return select(x.eq(0), 1, apply(Op.SIN, angle) / angle)


@pointwise("logaddexp")
def log_add_exp(a: Expr, b: Expr) -> Expr:
    return select(is_infinite(a) & a.eq(b), a, larger(a, b) + log1p(exp(-abs(a - b))))


@pointwise("logaddexp2")
def _log_add_exp2(a: Expr, b: Expr) -> Expr:
    rest = log1p(apply(Op.EXP2, -abs(a - b))) * math.log2(math.e)
    return select(is_infinite(a) & a.eq(b), a, larger(a, b) + rest)


@pointwise("xlogy", narrows=2)
def x_log_y(x: Expr, y: Expr) -> Expr:
    return select(x.eq(0) & ~is_nan(y), 0, x * log(y))


@pointwise("special_xlog1py", narrows=2)
def _x_log1p_y(x: Expr, y: Expr) -> Expr:
    return select(x.eq(0) & ~is_nan(y), 0, x * log1p(y))


@pointwise("special_entr")
def _entropy(x: Expr) -> Expr:
    return select(x < 0, -math.inf, select(x.eq(0), 0, -x * log(x)))


@rule("ldexp")
def _ldexp(step: Step, x: View, exponent: View) -> View:
    if exponent.dtype.is_float or not x.dtype.is_float:
        return elementwise(step, lambda x, n: x * apply(Op.EXP2, n), x, exponent)

    def scaled(x: Expr, n: Expr) -> Expr:
        # In three factors, none of which overflows unless the result does.
        reach = 3 * (126 if x.dtype is DType.float32 else 1022)
        n = clamp(n, -reach, reach)
        third = apply(Op.TRUNC, n / 3)
        return x * apply(Op.EXP2, n - 2 * third) * apply(Op.EXP2, third) * apply(Op.EXP2, third)

    return elementwise(step, scaled, x, exponent)


@pointwise("erfinv")
def _erfinv(x: Expr) -> Expr:
    """Winitzki's estimate, good to 2e-3, then Halley's steps, each of which triples the digits."""
    size = abs(x)
    spread = select(size < 0.5, log1p(-size * size), log((1 - size) * (1 + size)))
    middle = 2 / (math.pi * 0.147) + spread / 2
    root = sqrt(middle * middle - spread / 0.147)
    y = sqrt(select(middle > 0, -spread / 0.147 / (root + middle), root - middle))
    for _ in range(2 if x.dtype is DType.float32 else 3):
        miss = select(size < 0.5, apply(Op.ERF, y) - size, (1 - size) - apply(Op.ERFC, y))
        slope = exp(-y * y) * (2 / math.sqrt(math.pi))
        y = y - miss / (slope + y * miss)
    return apply(Op.COPYSIGN, select(size.eq(1), math.inf, y), x)
