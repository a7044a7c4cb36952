"""Running sums and products, which eager takes in float64, and `prod`."""

import math
from collections.abc import Sequence

from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Expr, at_least, cast, const, fma, select
from aot.ir.index import ceil_divide, is_short
from aot.ir.ops import Op
from aot.ir.reduce import Scan, SerialProduct, Values, combiner, elementary
from aot.ir.scaled import MULTIPLYING, as_scaled, most_factors, unscaled
from aot.trace.rules.build import (
    Dims,
    count_of,
    element,
    fold_dims,
    reduce_dims,
    scan,
    without_unit_dims,
    wrap_dim,
    wrap_dims,
)
from aot.trace.rules.pointwise.arithmetic import larger
from aot.trace.rules.pointwise.special import exp, log1p
from aot.trace.rules.table import Step, rule
from aot.trace.tensors.maps import Position, spliced
from aot.trace.tensors.view import View, generate


def _term(step: Step, x: View, index: Position) -> Expr:
    value = element(x, index, step.dtype)
    return cast(value, DType.float64) if step.dtype.is_float else value


@rule("cumsum")
def _cumsum(step: Step, x: View, dim: int) -> View:
    adding = elementary(Op.ADD, DType.float64 if step.dtype.is_float else step.dtype)
    return scan(adding, x.shape, wrap_dim(dim, x.rank), lambda i: (_term(step, x, i),))[0]


def _add_powers(left: Values, right: Values) -> Values:
    """Over (peak, rest), which stands for exp(peak) * (1 + rest). So it needs no logarithm."""
    (a, a_rest), (b, b_rest) = left, right
    ratio = exp(-abs(select(a.eq(b), 0, a - b)))
    kept, scaled = select(a < b, b_rest, a_rest), select(a < b, a_rest, b_rest)
    return larger(a, b), fma(scaled + 1, ratio, kept)


@rule("logcumsumexp", "_logcumsumexp")
def _logcumsumexp(step: Step, x: View, dim: int) -> View:
    zero = const(0, DType.float64)
    how = combiner([const(-math.inf, DType.float64), zero], _add_powers)
    peak, rest = scan(how, x.shape, wrap_dim(dim, x.rank), lambda i: (_term(step, x, i), zero))
    return generate(x.shape, lambda i: peak.load(i) + log1p(rest.load(i)))


def _scaled_product(step: Step, x: View, dims: Sequence[int]) -> View:
    """Rescaling costs more than multiplying, so a term has a factor from each part of a row."""
    parts, dim = most_factors(step.working), max(dims)
    length = ceil_divide(x.shape[dim], parts)

    def factor(index: Position, part: int) -> Expr:
        at = index[dim] + part * length
        inside = at_least(x.shape[dim] - 1, at) if part else TRUE
        value = element(x, spliced(index, dim, at), step.dtype, inside)
        return select(inside, value, 1)

    def term(index: Position) -> Values:
        return as_scaled(*(factor(index, part) for part in range(parts)))

    fraction, exponent = fold_dims(MULTIPLYING, spliced(x.shape, dim, length), dims, term)
    return generate(fraction.shape, lambda i: unscaled(fraction.load(i), exponent.load(i)))


@rule("prod")
def _prod(step: Step, x: View, dims: Dims = None, keepdim: bool = False) -> View:
    along = wrap_dims(dims, x.rank)
    if step.dtype.is_float and not is_short(count_of(x, along)):
        result = _scaled_product(step, x, along)
    else:  # few factors are multiplied in eager's own order
        result = reduce_dims(Op.MUL, x, along, step.dtype)
    return result if keepdim else without_unit_dims(result, along)


@rule("cumprod")
def _cumprod(step: Step, x: View, dim: int) -> View:
    dtype = DType.float64 if step.dtype is DType.float32 else step.dtype.widened

    def factor(index: Position) -> Values:
        return (cast(element(x, index, step.dtype), dtype),)

    kind = SerialProduct if dtype.is_float else Scan
    return scan(elementary(Op.MUL, dtype), x.shape, wrap_dim(dim, x.rank), factor, kind)[0]
