"""float32 math functions that are shorter than libdevice's."""

import math
from collections.abc import Sequence

from aot.cuda.nodes import instruction
from aot.ir.expr import Expr, apply, const, select
from aot.ir.ops import Op

# Minimax fits, with the highest power first.
# erf(x) / x - 1, in x^2, for |x| < 0.875:
_SMALL_ERF = (-6.203326e-4, 5.032197e-3, -2.6791476e-2, 0.11282456, -0.37612551, 0.12837915)
# log2(erfc(x)) beyond that; it gives erfc to within 4e-8:
_LARGE_ERFC = (-1.821797e-3, 2.2617305e-2, -0.13191059, -0.9381038, -1.6166518, -2.5460462e-3)
# log2(erfc(x)) / x for any x >= 0; it gives erfc to within 1e-7:
_WHOLE_ERFC = (
    *(-1.6555545e-5, 2.0342645e-4, -7.034577e-4, -2.0351373e-3),
    *(2.9311283e-2, -0.14893264, -0.91832995, -1.627914),
)


def rough_exp(x: Expr, subnormals: bool) -> Expr:
    """Its relative error grows with |x|, by about one ULP for each unit."""
    name = "ex2.approx.f32" if subnormals else "ex2.approx.ftz.f32"
    return instruction(name, x * math.log2(math.e))


def erf(x: Expr) -> Expr:
    small = apply(Op.FMA, x, _polynomial(_SMALL_ERF, x * x), x)
    large = 1 - instruction("ex2.approx.ftz.f32", _polynomial(_LARGE_ERFC, abs(x)))
    return select(abs(x) < 0.875, small, apply(Op.COPYSIGN, large, x))


def one_plus_erf(x: Expr) -> Expr:
    """For 16-bit results. In the lower tail it is nearer the truth than the sum is."""
    tail = instruction("ex2.approx.ftz.f32", _polynomial(_WHOLE_ERFC, abs(x)) * abs(x))
    return select(x < 0, tail, 2 - tail)


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    value: Expr = const(coefficients[0], x.dtype)
    for coefficient in coefficients[1:]:
        value = apply(Op.FMA, value, x, coefficient)
    return value
