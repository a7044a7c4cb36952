"""Sums, extrema, norms and softmax."""

import functools
import math
from collections.abc import Callable, Sequence

from aot.ir.dtypes import DType
from aot.ir.expr import FALSE, Expr, at_least, cast, const, index_value, same_index, select
from aot.ir.index import ravel
from aot.ir.ops import Op
from aot.ir.reduce import Values, arg_extremum, combiner, elementary
from aot.trace.dtypes import Scalar
from aot.trace.refusal import refuse
from aot.trace.rules.build import (
    Dims,
    count_of,
    element,
    elementwise,
    fold_dims,
    reduce_dims,
    scan,
    with_unit_dims,
    without_unit_dims,
    wrap_dim,
    wrap_dims,
)
from aot.trace.rules.movement.views import diagonal
from aot.trace.rules.pointwise.arithmetic import constant_power, is_infinite, is_nan
from aot.trace.rules.pointwise.special import exp, log
from aot.trace.rules.table import Step, rule
from aot.trace.tensors.maps import Position
from aot.trace.tensors.view import View, generate


def _kept(x: View, dims: Sequence[int], keepdim: bool) -> View:
    return x if keepdim else without_unit_dims(x, dims)


def mapped(x: View, function: Callable[[Expr], Expr]) -> View:
    return generate(x.shape, lambda index: function(x.load(index)))


def _reduction(op: Op, step: Step, x: View, dims: Dims = None, keepdim: bool = False) -> View:
    along = wrap_dims(dims, x.rank)
    return _kept(reduce_dims(op, x, along, step.dtype), along, keepdim)


rule("sum")(functools.partial(_reduction, Op.ADD))


@rule("nansum")
def _nansum(step: Step, x: View, dims: Dims, keepdim: bool) -> View:
    numbers = mapped(x, lambda value: select(is_nan(value), 0, value)).typed(x.dtype)
    return _reduction(Op.ADD, step, numbers, dims, keepdim)


@rule("all", "any")
def _truth(step: Step, x: View, dims: Dims = None, keepdim: bool = False) -> View:
    along = [] if dims == [] else wrap_dims(dims, x.rank)
    op = Op.AND if step.name == "all" else Op.OR
    return _kept(reduce_dims(op, x, along, DType.bool), along, keepdim)


@rule("count_nonzero")
def _count_nonzero(step: Step, x: View, dims: Dims) -> View:
    return _reduction(Op.ADD, step, mapped(x, lambda value: value.ne(0)), dims)


@rule("trace")
def _trace(step: Step, x: View) -> View:
    """Eager sums floats in float64 here."""
    dtype = DType.float64 if step.dtype.is_float else step.dtype
    return without_unit_dims(reduce_dims(Op.ADD, diagonal(step, x, 0, 0, 1), [0], dtype), [0])


def mean_over(x: View, dims: Sequence[int], dtype: DType | None = None) -> View:
    sums = reduce_dims(Op.ADD, x, dims, dtype)
    return mapped(sums, lambda value: value / index_value(count_of(x, dims), value.dtype))


@rule("mean")
def _mean(step: Step, x: View, dims: Dims = None, keepdim: bool = False) -> View:
    along = wrap_dims(dims, x.rank)
    return _kept(mean_over(x, along, step.working), along, keepdim)


# Extrema


def _require_elements(step: Step, x: View, dims: Sequence[int]) -> None:
    step.path.require(*(at_least(x.shape[dim], 1) for dim in dims))


def _extremum(op: Op, step: Step, x: View, dims: Dims = None, keepdim: bool = False) -> View:
    _require_elements(step, x, wrap_dims(dims, x.rank))
    return _reduction(op, step, x, dims, keepdim).typed(x.dtype)


def _ordered(x: View, index: Position) -> Expr:
    value = x.load(index)
    return cast(value, DType.uint8) if x.dtype is DType.bool else value


def located(op: Op, step: Step, x: View, dim: int | None, keepdim: bool) -> tuple[View, View]:
    """The extremum, and its place along one dimension or in the flattened tensor."""
    along = wrap_dims(dim, x.rank)
    _require_elements(step, x, along)

    def at(index: Position) -> Values:
        place = ravel([index[dim] for dim in along], [x.shape[dim] for dim in along])
        return _ordered(x, index), index_value(place)

    dtype = DType.uint8 if x.dtype is DType.bool else x.dtype
    values, places = fold_dims(arg_extremum(op, dtype.widened), x.shape, along, at)
    return _kept(values.typed(dtype), along, keepdim), _kept(places, along, keepdim)


def _running(op: Op, step: Step, x: View, dim: int) -> tuple[View, View]:
    """As eager has it, NaN wins and ties go to the latest place."""
    dim = wrap_dim(dim, x.rank)
    dtype = DType.uint8 if x.dtype is DType.bool else x.dtype

    def combine(left: Values, right: Values) -> Values:
        (a, a_at), (b, b_at) = left, right
        takes_over = (b_at >= 0) & (is_nan(b) | (b >= a if op is Op.MAX else b <= a))
        return select(takes_over, b, a), select(takes_over, b_at, a_at)

    def at(index: Position) -> Values:
        return _ordered(x, index), index_value(index[dim] if index else 0)

    identity = [*elementary(op, dtype.widened).identity, const(-1, DType.int64)]
    values, places = scan(combiner(identity, combine), x.shape, dim, at)
    return values.typed(dtype), places


for _op in (Op.MAX, Op.MIN):
    rule(f"a{_op}", f"{_op}.default")(functools.partial(_extremum, _op))
    rule(f"{_op}.dim")(functools.partial(located, _op))
    rule(f"arg{_op}")(lambda *arguments, op=_op: located(op, *arguments)[1])
    rule(f"cum{_op}")(functools.partial(_running, _op))


@rule("aminmax")
def _aminmax(step: Step, x: View, dim: int | None, keepdim: bool) -> list[View]:
    return [_extremum(op, step, x, dim, keepdim) for op in (Op.MIN, Op.MAX)]


# Norms


@rule("linalg_vector_norm")
def vector_norm(step: Step, x: View, order: Scalar, dims: Dims, keepdim: bool) -> View:
    along = wrap_dims(dims, x.rank)

    def over(op: Op, function: Callable[[Expr], Expr]) -> View:
        how = elementary(op, step.working)
        (total,) = fold_dims(
            how, x.shape, along, lambda i: (function(element(x, i, step.working)),)
        )
        return _kept(total, along, keepdim)

    if not isinstance(order, int | float):
        raise refuse("the order of a norm must be known at build time", "Put it in `constants`.")
    if order < 0 or order == math.inf:
        _require_elements(step, x, along)
    if math.isinf(order):
        return over(Op.MAX if order > 0 else Op.MIN, abs)
    if order == 0:
        return over(Op.ADD, lambda value: cast(value.ne(0), value.dtype))
    # Of a single element eager takes the size, and no power that could overflow or vanish.
    is_single = FALSE if "cdist" in step.name else same_index(count_of(x, along), 1)

    def term(value: Expr) -> Expr:
        if order == 2:
            return value * select(is_single, 1, value)
        return select(is_single, value, constant_power(abs(value), order))

    def root(total: Expr) -> Expr:
        return select(is_single, abs(total), constant_power(total, 1 / order))

    return mapped(over(Op.ADD, term), root)


@rule("norm.Scalar", "norm.ScalarOpt_dim", "norm.ScalarOpt_dtype", "norm.ScalarOpt_dim_dtype")
def _norm(step: Step, x: View, order: Scalar | None, dims: Dims = None, keep: bool = False) -> View:
    return vector_norm(step, x, 2 if order is None else order, dims, keep)


@rule("dist")
def _dist(step: Step, a: View, b: View, order: Scalar) -> View:
    return vector_norm(step, elementwise(step, Expr.__sub__, a, b), order, None, False)


@rule("cdist", "_cdist_forward")
def _cdist(step: Step, a: View, b: View, order: Scalar, _: object) -> View:
    step.path.require_equal(a.shape[-1:], b.shape[-1:])
    pairs = with_unit_dims(a, [a.rank - 1]), with_unit_dims(b, [b.rank - 2])
    gaps = elementwise(step, Expr.__sub__, *pairs)
    # Unlike a norm's, eager's largest gap here skips a NaN, and its count of gaps keeps one.
    if order == math.inf:
        sizes = mapped(gaps, lambda gap: select(is_nan(gap), 0, abs(gap)))
        largest = _kept(reduce_dims(Op.MAX, sizes, [gaps.rank - 1]), [gaps.rank - 1], False)
        return mapped(
            largest, lambda size: select(size > 0, size, 0)
        )  # for points of no components
    if order == 0:
        gaps = mapped(gaps, lambda gap: select(is_nan(gap), gap, cast(gap.ne(0), gap.dtype)))
        order = 1
    return vector_norm(step, gaps, order, -1, False)


# Softmax and its kin


def _shifted(step: Step, x: View, dims: Sequence[int]) -> tuple[View, View, View]:
    """`x - max`, its exponential, and the sum of that."""
    x = step.roundings.cast(x, step.dtype, required=True)
    shifted = elementwise(step, Expr.__sub__, x, reduce_dims(Op.MAX, x, dims))
    powers = mapped(shifted, exp)
    return shifted, powers, reduce_dims(Op.ADD, powers, dims)


@rule("softmax.int", "_softmax")
def softmax(step: Step, x: View, dim: int, *_: bool) -> View:
    _shift, powers, sums = _shifted(step, x, wrap_dims(dim, x.rank))
    return elementwise(step, Expr.__truediv__, powers, sums)


@rule("_safe_softmax")
def _safe_softmax(step: Step, x: View, dim: int) -> View:
    """A row that is wholly masked gives zeros."""
    peak = reduce_dims(Op.MAX, x, wrap_dims(dim, x.rank))
    return elementwise(
        step, lambda y, m: select(m.eq(-math.inf), 0, y), softmax(step, x, dim), peak
    )


@rule("log_softmax.int", "_log_softmax")
def log_softmax(step: Step, x: View, dim: int, *_: bool) -> View:
    shifted, _powers, sums = _shifted(step, x, wrap_dims(dim, x.rank))
    return elementwise(step, Expr.__sub__, shifted, mapped(sums, log))


@rule("_softmax_backward_data")
def _softmax_backward(step: Step, grad: View, y: View, dim: int, _: object) -> View:
    sums = reduce_dims(Op.ADD, elementwise(step, Expr.__mul__, grad, y), wrap_dims(dim, y.rank))
    return elementwise(step, lambda grad, y, total: y * (grad - total), grad, y, sums)


@rule("_log_softmax_backward_data")
def _log_softmax_backward(step: Step, grad: View, y: View, dim: int, _: object) -> View:
    sums = reduce_dims(Op.ADD, grad, wrap_dims(dim, y.rank))
    return elementwise(step, lambda grad, y, total: grad - exp(y) * total, grad, y, sums)


@rule("logsumexp")
def _logsumexp(step: Step, x: View, dims: Dims, keepdim: bool) -> View:
    along = wrap_dims(dims, x.rank)
    peak = reduce_dims(Op.MAX, x, along, step.working)
    peak = mapped(peak, lambda value: select(is_infinite(value), 0, value))
    sums = reduce_dims(Op.ADD, elementwise(step, lambda a, b: exp(a - b), x, peak), along)
    return _kept(elementwise(step, lambda total, b: log(total) + b, sums, peak), along, keepdim)
